/* Putting a region to sleep, and waking it. Each has a first round over the devices, which may fail and loses nothing,
 * and a second that finishes or undoes that and cannot fail. */
#include "alloc/serve/regions.h"

#include <stdio.h>

#include "alloc/backing/pages.h"
#include "alloc/backing/shrink.h"
#include "alloc/backing/sleep.h"
#include "alloc/backing/stitches.h"
#include "alloc/policy/labels.h"
#include "alloc/serve/collect.h"
#include "alloc/serve/host_pages.h"
#include "alloc/streams/borrow.h"
#include "alloc/streams/pending.h"
#include "alloc/streams/walk.h"
#include "alloc/sync/fence.h"
#include "alloc/sync/gate.h"
#include "support/error.h"

#define SIZE(bytes) mp_format_size(bytes).text

/* A region's pools on one device, pinned. Only those that have pages: the region is closed, so no other gets any. */
typedef struct {
  mp_device *device;
  const mp_region *region;
  const char *name;
  mp_shortage *shortage;
  mp_arena *arenas;
  size_t bytes; /* that have gone to sleep, or woken */
} share;

#define EACH_ARENA(arena, s) for (mp_arena * (arena) = (s)->arenas; (arena); (arena) = (arena)->next_in_region)

static void gather_pools(share *s) {
  mp_lock(&s->device->cache);
  MP_EACH_POOL (pool, &s->device->pools) {
    if (pool->arena.region != s->region || !(pool->arena.pages.count || pool->arena.is_asleep)) continue;
    pool->arena.next_in_region = s->arenas;
    s->arenas = &pool->arena;
    pool->pins++;
  }
  mp_unlock(&s->device->cache);
}

static int promise_releases(share *s) {
  size_t count = 0;
  EACH_ARENA (arena, s) count += mp_count_sleep_releases(arena);
  if (!mp_make_room_for_releases(&s->device->backing, count)) return MP_NO_HOST_MEMORY();
  s->device->backing.promised_releases = count;
  return MOONPOOL_OK;
}

/* Under both locks. Blocks that nobody holds need neither be saved nor be woken. */
static void drop_idle_pages(mp_pools *pools, mp_pool *pool) {
  if (pool->references) return;
  mp_forget_idle_stitches(&pool->arena);
  mp_merge_settled(pools, &pool->arena);
  mp_block_list *idle = &pools->cache->scratch;
  MP_EACH (heap, pool->heaps) {
    mp_index_list(&heap->index, pools->streams->gpu->granularity, idle);
    for (size_t i = 0; i < idle->count; i++) {
      mp_extent pages = mp_whole_pages(idle->items[i]);
      if (pages.size) mp_release(idle->items[i], pages, SIZE_MAX);
    }
  }
}

/* With captures excluded. */
static int settle_and_trim(share *s) {
  mp_device *device = s->device;
  int status = mp_await_uses(&device->streams, NULL, SIZE_MAX, MP_FOREVER);
  mp_outcome outcome = status ? MP_DRIVER_OK : mp_fence_settle(&device->slow_path, UINT32_MAX, MP_FOREVER);
  if (status || outcome) return status ? status : mp_driver_error(outcome);
  mp_lock(&device->cache);
  EACH_ARENA (arena, s) drop_idle_pages(&device->pools, (mp_pool *)arena);
  mp_unlock(&device->cache);
  return mp_flush_releases(&device->backing, MP_FOREVER);
}

/* ---- Sleeping ---- */

static int require_sleepable(const share *s) {
  bool is_shared = false;
  size_t plain_bytes = 0;
  mp_lock(&s->device->cache);
  MP_EACH_SEGMENT (at, &s->device->pools) {
    if (at.pool->arena.region != s->region) continue;
    MP_EACH_BLOCK (block, at.edge) {
      is_shared |= block->state == MP_LIVE && block->marks & MP_SHARED;
      plain_bytes += !at.mapped && (block->state == MP_LIVE || at.pool->references) ? block->size : 0;
    }
  }
  mp_unlock(&s->device->cache);
  if (is_shared)
    return MP_MISUSE("region \"%.200s\" cannot sleep: one of its blocks is shared with another process", s->name);
  if (!plain_bytes) return MOONPOOL_OK;
  bool can_map = s->device->gpu.granularity && !s->device->backing.has_refused;
  return MP_MISUSE("region \"%.200s\" cannot sleep: %s of it is in plain segments, %s", s->name, SIZE(plain_bytes),
                   can_map ? "as the policy or a pool's options have asked"
                           : "since the driver does not map memory, or had no addresses for it");
}

/* A peer's work may use the pages too. */
static int await_peers(mp_device *device) {
  MP_EACH_DEVICE (peer, device->allocator) {
    if (peer == device || !(device->backing.users >> peer->gpu.ordinal & 1)) continue;
    if (!mp_exclude_captures(&peer->gpu, NULL)) return MP_MISUSE("no region can sleep during a graph capture");
    mp_outcome outcome = MP_DRIVE(&peer->gpu, synchronize);
    mp_admit_captures(&peer->gpu);
    if (outcome) return mp_driver_error(outcome);
  }
  return MOONPOOL_OK;
}

/* Pinning more than a container has would get the job killed. */
static int back_up(share *s) {
  size_t bytes = 0;
  EACH_ARENA (arena, s) bytes += mp_page_bytes(arena, false) + mp_page_bytes(arena, true);
  mp_host_room room;
  mp_outcome outcome = MP_DRIVE(&s->device->gpu, host_room, &room);
  if (outcome) return mp_driver_error(outcome == MP_DRIVER_NO_MEMORY ? MP_DRIVER_FAILED : outcome);
  int status = bytes > room.bytes ? MP_FAIL(MOONPOOL_ERROR_HOST_MEMORY, "only %s is free", SIZE(room.bytes)) : 0;
  EACH_ARENA (arena, s) status = status ? status : mp_back_up_arena(arena);
  if (status != MOONPOOL_ERROR_HOST_MEMORY) return status;
  return MP_FAIL(status, "region \"%.200s\" stays awake: keeping it takes %s of host memory (%s)", s->name, SIZE(bytes),
                 moonpool_last_error());
}

static int prepare_sleep(share *s, bool keep) {
  int status = require_sleepable(s);
  if (status || !s->arenas) return status;
  status = await_peers(s->device);
  if (!status) status = settle_and_trim(s);
  if (!status) status = promise_releases(s);
  return status || !keep ? status : back_up(s);
}

static void finish_sleep(share *s, bool succeeded) {
  EACH_ARENA (arena, s) {
    if (succeeded) s->bytes += mp_put_arena_to_sleep(arena);
    if (!succeeded) mp_drop_backups(arena);
  }
}

/* ---- Waking ---- */

static int wake_arenas(share *s) {
  mp_device *device = s->device;
  size_t bytes = 0;
  EACH_ARENA (arena, s) bytes += arena->is_asleep ? mp_page_bytes(arena, false) : 0;
  mp_lock(&device->cache);
  const mp_ledger *ledger = &device->cache.ledger;
  bool fits = mp_reserved_bytes(ledger) + device->backing.awaited_bytes + bytes <= mp_limit_bytes(ledger);
  mp_unlock(&device->cache);
  s->shortage->by_limit = !fits;
  int status = fits ? MOONPOOL_OK : MOONPOOL_ERROR_OOM;
  EACH_ARENA (arena, s) {
    if (!status) status = mp_flush_releases(&device->backing, MP_FOREVER);
    if (!status && device->backing.releases.count)
      status = MP_FAIL(MOONPOOL_ERROR_DRIVER, "the driver is shutting down");
    if (!status && arena->is_asleep) status = mp_wake_arena(arena);
  }
  return status;
}

/* The cache goes first if the driver says that there is too little, and otherwise only once it has refused. */
static int prepare_wake(share *s, bool unused) {
  mp_device *device = s->device;
  int status = s->arenas ? settle_and_trim(s) : MOONPOOL_OK;
  if (!status) status = promise_releases(s);
  if (status || !s->arenas) return status;
  size_t bytes = 0, free_bytes = 0;
  EACH_ARENA (arena, s) bytes += mp_page_bytes(arena, false);
  *s->shortage = (mp_shortage){device, bytes};
  bool is_short = !MP_DRIVE(&device->gpu, available, &free_bytes) && free_bytes < bytes + mp_headroom(device);
  status = is_short ? MOONPOOL_ERROR_OOM : wake_arenas(s);
  if (status != MOONPOOL_ERROR_OOM) return status;
  status = mp_release_cache(device, NULL, (mp_scope){.forced = true}, false);
  return status ? status : wake_arenas(s);
}

static void finish_wake(share *s, bool succeeded) {
  EACH_ARENA (arena, s) {
    s->bytes += mp_page_bytes(arena, false) + mp_page_bytes(arena, true);
    if (succeeded) mp_drop_backups(arena);
    if (!succeeded && !arena->is_asleep) mp_put_arena_to_sleep(arena);
  }
}

/* ---- Both ---- */

typedef struct {
  const char *verb;
  mp_action event;
  int (*prepare)(share *, bool keep);
  void (*finish)(share *, bool succeeded);
} change;

static int first_round(share *s, const change *how, bool keep) {
  mp_device *device = s->device;
  mp_lock_slow_path(&device->slow_path);
  int status = mp_unless_lost(&device->cache, MOONPOOL_OK);
  bool excluded = !status && mp_exclude_captures(&device->gpu, NULL);
  if (!status && !excluded) status = MP_MISUSE("no region can %s during a graph capture", how->verb);
  if (!status) gather_pools(s);
  if (!status) status = how->prepare(s, keep);
  if (excluded) mp_admit_captures(&device->gpu);
  mp_unlock_slow_path(&device->slow_path);
  return status;
}

/* What cannot be released now stays queued. */
static void second_round(share *s, const change *how, bool succeeded) {
  mp_device *device = s->device;
  mp_lock_slow_path(&device->slow_path);
  how->finish(s, succeeded);
  device->backing.promised_releases = 0;
  if (device->backing.releases.count && mp_exclude_captures(&device->gpu, NULL)) {
    mp_flush_releases(&device->backing, MP_FOREVER);
    mp_admit_captures(&device->gpu);
  }
  mp_lock(&device->cache);
  if (succeeded) mp_ring_push(&device->cache.ledger.ring, how->event, s->bytes, s->region->label, 0);
  mp_unlock(&device->cache);
  for (mp_arena *arena = s->arenas, *next; arena; arena = next) {
    next = arena->next_in_region;
    mp_pool_unpin(&device->pools, (mp_pool *)arena);
  }
  mp_unlock_slow_path(&device->slow_path);
}

static int change_all(moonpool *allocator, const mp_region *region, const char *name, const change *how, bool keep,
                      mp_shortage *last) {
  share shares[MP_MAX_DEVICES];
  size_t count = 0;
  int status = MOONPOOL_OK;
  MP_EACH_DEVICE (device, allocator) {
    if (status) break;
    shares[count] = (share){device, region, name, last};
    status = first_round(&shares[count++], how, keep);
  }
  char error[MP_ERROR_CHARS];
  snprintf(error, sizeof error, "%s", status ? moonpool_last_error() : "");
  for (size_t i = 0; i < count; i++) second_round(&shares[i], how, !status);
  return status ? MP_FAIL(status, "%s", error) : MOONPOOL_OK;
}

/* Under the sleep lock. */
static int put_to_sleep(moonpool *allocator, mp_region *region, const char *name, bool keep) {
  static const change sleeping = {"sleep", MP_EVENT_SLEEP, prepare_sleep, finish_sleep};
  int status = atomic_exchange(&region->is_closed, true) ? MOONPOOL_OK
                                                         : change_all(allocator, region, name, &sleeping, keep, NULL);
  if (status) region->is_closed = false;
  return status;
}

typedef enum { SLEEP, OFFER, SLEEP_IF_OFFERED } order;

static int carry_out(moonpool *allocator, order what, const char *name, bool keep) {
  MP_ASSERT(mp_holds_none_from(MP_OPEN_LOCK));
  mp_name *held = mp_hold_region(&allocator->policy, name);
  if (!held) return MOONPOOL_ERROR_MISUSE;
  mp_region *region = &held->region;
  int status = MOONPOOL_OK;
  pthread_mutex_lock(&allocator->sleep_lock);
  if (what == OFFER) region->offer = keep ? MP_OFFERED_KEEPING : MP_OFFERED_DROPPING;
  if (what == SLEEP) status = put_to_sleep(allocator, region, name, keep);
  if (what == SLEEP_IF_OFFERED && region->offer) {
    status = put_to_sleep(allocator, region, name, region->offer == MP_OFFERED_KEEPING);
    if (status && !allocator->captures) region->offer = MP_NOT_OFFERED; /* It would fail at every ask. */
  }
  pthread_mutex_unlock(&allocator->sleep_lock);
  mp_release_name(held);
  return status;
}

int mp_sleep_region(moonpool *allocator, const char *name, bool keep) {
  return carry_out(allocator, SLEEP, name, keep);
}
int mp_offer_region(moonpool *allocator, const char *name, bool keep) {
  return carry_out(allocator, OFFER, name, keep);
}
int mp_sleep_offered_region(moonpool *allocator, const char *name) {
  return carry_out(allocator, SLEEP_IF_OFFERED, name, true);
}

void mp_withdraw_offer(moonpool *allocator, mp_region *region) {
  pthread_mutex_lock(&allocator->sleep_lock);
  region->offer = MP_NOT_OFFERED;
  pthread_mutex_unlock(&allocator->sleep_lock);
}

int mp_try_to_wake(moonpool *allocator, mp_region *region, const char *name, mp_shortage *last) {
  static const change waking = {"wake", MP_EVENT_WAKE, prepare_wake, finish_wake};
  pthread_mutex_lock(&allocator->sleep_lock);
  int status = region->is_closed ? change_all(allocator, region, name, &waking, false, last) : MOONPOOL_OK;
  if (!status) region->is_closed = false;
  pthread_mutex_unlock(&allocator->sleep_lock);
  return status;
}
