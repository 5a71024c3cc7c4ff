/* A device's host pages: whether it can have any, their budget, the headroom, and when idle ones go back. */
#include "alloc/serve/host_pages.h"

#include <stdio.h>

#include "alloc/backing/pages.h"
#include "alloc/backing/shrink.h"
#include "alloc/backing/stitches.h"
#include "alloc/streams/away.h"
#include "alloc/sync/gate.h"
#include "support/error.h"

/* Making host pages is slow, so a job that spills again within so many requests finds them cached. */
enum { KEPT_FOR_REQUESTS = 1 << 16 };

/* The default budgets of a node's ranks add up to this part of what it has free. */
enum { HOST_DIVISOR = 2 };

/* CUDA loads a kernel at its first launch, and allocates for each of cuBLAS's handles and NCCL's communicators. All
 * fail on a full card, and a spill would keep it full. lua/moonpool/why/spill.lua counts on these two. */
#define HEADROOM_PER_GIB (32 * MP_MIB)
#define MOST_HEADROOM (512 * MP_MIB)

size_t mp_headroom(const mp_device *device) {
  MP_ASSERT(mp_holds_slow_path(&device->slow_path));
  size_t given = device->view.headroom;
  if (given != SIZE_MAX) return mp_min(given, device->gpu.capacity);
  if (!device->view.spills || !device->host_pages.is_supported) return 0;
  return mp_min(device->gpu.capacity / (1024 * MP_MIB) * HEADROOM_PER_GIB, MOST_HEADROOM);
}

bool mp_has_host_pages(mp_device *device) {
  MP_ASSERT(mp_holds_slow_path(&device->slow_path));
  mp_host_pages *own = &device->host_pages;
  if (own->is_probed || !mp_make_room_for_releases(&device->backing, 1)) return own->is_supported;
  mp_page page = {.size = device->gpu.granularity, .on_host = true};
  mp_outcome outcome =
      page.size ? mp_create_page(&device->gpu, &page) : MP_FAIL(MP_DRIVER_UNSUPPORTED, "the driver cannot map memory");
  own->is_probed = outcome != MP_DRIVER_NO_MEMORY; /* The host may have room later. */
  own->is_supported = !outcome;
  if (outcome) {
    static atomic_flag warned = ATOMIC_FLAG_INIT;
    if (!atomic_flag_test_and_set(&warned))
      fprintf(stderr, "moonpool: GPU %d cannot use host pages%s, so nothing will spill or be placed there: %s\n",
              device->gpu.ordinal, own->is_probed ? "" : " for now", moonpool_last_error());
  } else if (MP_DRIVE_COUNTED(&device->gpu, page_release, page.handle)) {
    mp_defer_release(&device->backing, mp_release_of(&page), 0);
  }
  return own->is_supported;
}

/* Any device that the process can see may have a rank of its own. */
size_t mp_update_host_budget(mp_device *device) {
  MP_ASSERT(mp_holds_slow_path(&device->slow_path));
  const mp_policy *policy = mp_lock_policy(device->view.state);
  size_t given = policy ? policy->host_budget : SIZE_MAX, ranks = policy ? policy->local_ranks : 1;
  mp_unlock_policy(device->view.state);
  mp_host_pages *own = &device->host_pages;
  mp_host_room room;
  if (given == SIZE_MAX && !own->default_budget && !MP_DRIVE(&device->gpu, host_room, &room)) {
    size_t share = room.bytes / HOST_DIVISOR / mp_max(ranks, (size_t)device->gpu.driver->device_count);
    own->default_budget = mp_min(share, room.node_bytes / HOST_DIVISOR);
  }
  return device->backing.host_budget = given == SIZE_MAX ? own->default_budget : given;
}

static void release_from(mp_cache *cache, const mp_heap *heap) {
  mp_index_list(&heap->index, heap->arena->backing->gpu->granularity, &cache->scratch);
  for (size_t i = 0; i < cache->scratch.count; i++) {
    uint32_t epoch;
    mp_extent part = mp_releasable_part(cache->scratch.items[i], true, &epoch);
    if (part.size) mp_release(cache->scratch.items[i], part, SIZE_MAX);
  }
}

int mp_release_idle_host_pages(mp_device *device, int64_t timeout_us) {
  MP_ASSERT(mp_holds_slow_path(&device->slow_path) && device->gpu.excluders > 0);
  mp_lock(&device->cache);
  MP_EACH_UNREFERENCED (pool, &device->pools) {
    MP_EACH (heap, mp_is_closed(&pool->arena) ? NULL : pool->heaps) {
      if (heap->medium == MP_ON_HOST) release_from(&device->cache, heap);
    }
  }
  mp_unlock(&device->cache);
  return mp_flush_releases(&device->backing, timeout_us);
}

/* While it runs, every request takes the slow path. */
static void set_countdown(mp_device *device, uint32_t requests) {
  MP_ASSERT(mp_holds_lock(&device->cache));
  device->cache.slow_path_reasons += (uint32_t)((requests > 0) - (device->host_pages.countdown > 0));
  device->host_pages.countdown = requests;
}

size_t mp_note_host_bytes(mp_device *device, uintptr_t address, bool was_spilled) {
  mp_ledger *ledger = &device->cache.ledger;
  const mp_block *block = *mp_find_live(&device->cache.table, address);
  size_t bytes = block ? mp_host_bytes_of(block) : 0;
  if (!bytes) return 0;
  size_t live = mp_host_live_bytes(&device->pools);
  ledger->peak_host_live = mp_max(ledger->peak_host_live, live);
  mp_ring_push(&ledger->ring, MP_EVENT_ON_HOST, address, bytes, 0);
  device->host_pages.is_used = true;
  if (!was_spilled) return bytes;
  ledger->counts.spills++;
  if (!device->host_pages.countdown) device->host_pages.live_before = live - bytes;
  set_countdown(device, KEPT_FOR_REQUESTS);
  return bytes;
}

/* Nobody has asked for this release, so it looks for unseen captures on every stream that is known to exist. */
static bool may_be_capturing(mp_device *device) {
  mp_lock(&device->cache);
  mp_stream *stream = device->gpu.unseen_captures ? device->streams.lasting : NULL;
  mp_unlock(&device->cache);
  while (stream && !mp_is_capturing(&device->gpu, stream)) stream = stream->next_lasting;
  return stream;
}

static bool release_if_possible(mp_device *device, mp_stream *asking) {
  if (may_be_capturing(device) || !mp_exclude_captures(&device->gpu, asking)) return false;
  mp_release_idle_host_pages(device, MP_FOREVER);
  mp_admit_captures(&device->gpu);
  return true;
}

void mp_age_host_pages(mp_device *device) {
  mp_lock(&device->cache);
  bool is_due = !device->host_pages.is_used && device->cache.ledger.host_bytes;
  if (!device->host_pages.is_used) set_countdown(device, 0);
  device->host_pages.is_used = false;
  mp_unlock(&device->cache);
  if (is_due) release_if_possible(device, NULL);
}

/* It begins again while a block that was spilled is live. */
bool mp_count_down_host_pages(mp_device *device) {
  mp_host_pages *own = &device->host_pages;
  if (!own->countdown) return false;
  bool is_due = own->countdown == 1;
  set_countdown(
      device, is_due && mp_host_live_bytes(&device->pools) > own->live_before ? KEPT_FOR_REQUESTS : own->countdown - 1);
  return is_due;
}

void mp_expire_host_pages(mp_device *device, mp_stream *asking) {
  mp_lock_slow_path(&device->slow_path);
  if (!release_if_possible(device, asking)) {
    mp_lock(&device->cache);
    set_countdown(device, KEPT_FOR_REQUESTS);
    mp_unlock(&device->cache);
  }
  mp_unlock_slow_path(&device->slow_path);
}
