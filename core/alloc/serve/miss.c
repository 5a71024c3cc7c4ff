/* A request that the hot path could not serve: it searches again, grows, and tries remedies until it must give up. */
#include "alloc/serve/miss.h"

#include "alloc/backing/mapping.h"
#include "alloc/backing/pages.h"
#include "alloc/backing/segments.h"
#include "alloc/backing/stitches.h"
#include "alloc/blocks/blocks.h"
#include "alloc/blocks/holes.h"
#include "alloc/policy/ask.h"
#include "alloc/policy/labels.h"
#include "alloc/policy/usage.h"
#include "alloc/serve/asking.h"
#include "alloc/serve/collect.h"
#include "alloc/serve/host_pages.h"
#include "alloc/serve/remedies.h"
#include "alloc/serve/spill.h"
#include "alloc/streams/borrow.h"
#include "alloc/streams/pending.h"
#include "alloc/sync/gate.h"
#include "support/error.h"

enum { MOST_REMEDIES = 16 };

/* Under the lock, which it lets go of meanwhile. */
static void poll_pending(mp_device *device, mp_stream *stream) {
  MP_ASSERT(mp_holds_lock(&device->cache));
  mp_unlock(&device->cache);
  mp_poll_uses(&device->streams, stream);
  mp_lock(&device->cache);
  size_t excess = mp_excess(device->streams.pending_bytes, device->view.max_pending);
  if (!excess) return;
  mp_unlock(&device->cache);
  mp_await_uses(&device->streams, stream, excess, MP_FOREVER);
  mp_lock(&device->cache);
}

static int require_awake(const mp_device *device, const mp_arena *arena) {
  if (!arena->region || !(arena->region->offer || mp_is_closed(arena))) return MOONPOOL_OK;
  return MP_MISUSE("region \"%.200s\" is %s: wake it before allocating in it",
                   mp_read_name(&device->view.state->names, arena->region->label),
                   mp_is_closed(arena) ? "asleep" : "on offer");
}

/* MOONPOOL_ERROR_OOM, with no message, if nothing cached fits. */
static int search(mp_device *device, const mp_recipe *recipe, uintptr_t *address) {
  mp_lock(&device->cache);
  if (device->streams.pending_bytes && !device->cache.ledger.lost[0]) poll_pending(device, recipe->heap->stream);
  int status = mp_require_context(&device->cache.ledger);
  if (!status) status = require_awake(device, recipe->heap->arena);
  if (!status && !mp_reserve_nodes(&device->cache.table, 1)) status = MP_NO_HOST_MEMORY();
  if (!status) {
    mp_block *block = mp_find_idle(&device->cache, recipe);
    *address = block ? mp_hand_out(&device->cache, recipe, block) : mp_take_common_or_stitch(recipe);
  }
  mp_unlock(&device->cache);
  return status || *address ? status : MOONPOOL_ERROR_OOM;
}

/* Gives the device's free bytes, or 0 if the driver does not say. */
static size_t describe_miss(mp_device *device, const mp_recipe *recipe, bool was_refused, mp_miss *miss) {
  size_t free_bytes;
  bool knows_free = !MP_DRIVE(&device->gpu, available, &free_bytes);
  mp_lock(&device->cache);
  bool with_totals = was_refused || device->view.grow_reads_totals;
  miss->memory = with_totals ? mp_usage(&device->view) : mp_brief_usage(&device->view);
  miss->open_end = mp_should_stitch_own(&device->cache, recipe) ? 0 : mp_open_end(recipe->heap).size;
  miss->borrowable = with_totals ? mp_borrowable(&device->pools, recipe) : 0;
  mp_unlock(&device->cache);
  miss->usable =
      knows_free ? free_bytes + miss->memory.reserved + mp_deferred_bytes(&device->backing) : miss->memory.capacity;
  return knows_free ? free_bytes : 0;
}

static int grow_plain(mp_device *device, const mp_recipe *recipe, const mp_growth *growth, mp_refusal *refusal,
                      uintptr_t *address) {
  size_t size = growth->segment;
  mp_lock(&device->cache);
  size_t reserved =
      mp_reserved_bytes(&device->cache.ledger) + mp_deferred_bytes(&device->backing) + device->backing.awaited_bytes;
  moonpool_pool_options source = mp_pool_of(recipe->heap)->options;
  *refusal = (mp_refusal){size, reserved + size > mp_limit_bytes(&device->cache.ledger)};
  mp_unlock(&device->cache);
  if (refusal->by_limit || !mp_leaves_headroom(&device->gpu, size, growth->headroom)) return MOONPOOL_ERROR_OOM;
  return mp_grow_plain(recipe, &source, size, address);
}

static void choose_lane(mp_device *device, mp_heap *heap, const mp_growth *growth) {
  mp_lock(&device->cache);
  heap->lane = growth->apart ? heap->stream_index % MP_LANES : 0;
  mp_unlock(&device->cache);
}

/* What cannot spill has nowhere else to go. */
static size_t headroom_for(const mp_device *device, const mp_heap *heap, const mp_oom_question *oom) {
  bool cannot_spill = heap->pool_id || heap->medium == MP_PLAIN || oom->capturing || device->backing.mapping_refused;
  return cannot_spill || oom->may_use_headroom ? 0 : mp_headroom(device);
}

/* The backing is plain while a release is unfinished, since a gap is not free until it has been unmapped. So it is for
 * the default pool during a capture, when no old stitch could make room for a new one. */
static int grow(mp_device *device, const mp_recipe *recipe, mp_oom_question *oom, uintptr_t *address) {
  MP_ASSERT(mp_holds_slow_path(&device->slow_path));
  oom->capturing = !mp_exclude_captures(&device->gpu, recipe->heap->stream);
  const mp_heap *heap = recipe->heap;
  bool needs_pages = heap->arena->region; /* A plain segment could not sleep. */
  if (!oom->capturing) mp_flush_releases(&device->backing, needs_pages ? MP_FOREVER : 0);
  mp_refusal refusal = {0};
  mp_growth growth;
  int status;
  do {
    oom->miss.plain = heap->medium == MP_PLAIN || (oom->capturing && !recipe->key.pool) ||
                      device->backing.mapping_refused || refusal.is_unmappable || device->backing.releases.count;
    describe_miss(device, recipe, false, &oom->miss);
    growth = mp_ask_grow(&device->view, &oom->miss, needs_pages);
    growth.may_unmap = !heap->pool_id && !oom->capturing && (!device->gpu.unseen_captures || oom->miss.attempt);
    growth.capturing = oom->capturing;
    growth.headroom = oom->headroom = headroom_for(device, heap, oom);
    choose_lane(device, recipe->heap, &growth);
    mp_share_at_miss(&device->pools, recipe->heap, &growth);
    status = growth.borrow ? search(device, recipe, address) : MOONPOOL_ERROR_OOM;
    if (status == MOONPOOL_ERROR_OOM && !growth.segment) status = mp_grow_mapped(recipe, &growth, &refusal, address);
  } while (status == MOONPOOL_ERROR_OOM && !growth.segment && refusal.is_unmappable);
  if (!oom->capturing) mp_admit_captures(&device->gpu);
  if (!oom->capturing && !recipe->key.pool && !device->view.state->plain) device->backing.chose_plain = growth.segment;

  /* A plain segment spoils no capture, and a pool's own source of them may wait for a thread that is beginning one. */
  if (status == MOONPOOL_ERROR_OOM && growth.segment) status = grow_plain(device, recipe, &growth, &refusal, address);
  oom->needed = refusal.bytes;
  oom->by_limit = refusal.by_limit;
  return status;
}

static void describe_refusal(mp_device *device, const mp_recipe *recipe, mp_oom_question *oom) {
  oom->free = describe_miss(device, recipe, true, &oom->miss);
  const mp_memory *memory = &oom->miss.memory;
  size_t most = mp_excess(oom->miss.usable, oom->headroom);
  oom->room = mp_excess(mp_min(most, memory->limit), mp_excess(memory->live, memory->host_live + memory->asleep_live));
  size_t over_limit = mp_excess(memory->reserved + oom->needed, memory->limit);
  /* The driver can refuse what it says is free. */
  oom->shortfall = mp_max(mp_max(over_limit, mp_excess(oom->needed + oom->headroom, oom->free)), MP_SEGMENT_UNIT);
}

static int give_up(mp_device *device, const mp_recipe *recipe, const mp_oom_question *oom, mp_miss_report *report) {
  mp_lock(&device->cache);
  int status = mp_require_context(&device->cache.ledger);
  if (!status) {
    device->cache.ledger.counts.ooms++;
    mp_log_event(&device->cache, MP_EVENT_OOM, oom->free, recipe->key.size, recipe->heap);
    *report = (mp_miss_report){MP_ON_OOM, mp_usage(&device->view), mp_gather_oom(&device->pools, oom)};
    report->oom.info.by_pool_allocator =
        mp_pool_of(recipe->heap)->options.alloc && !oom->by_limit && oom->needed + oom->headroom <= oom->free;
    device->cache.ledger.last_oom = report->oom.info;
  }
  mp_unlock(&device->cache);
  return status ? status : MOONPOOL_ERROR_OOM;
}

int mp_refuse_absurd(mp_device *device, size_t size) {
  mp_lock(&device->cache);
  int status = mp_require_context(&device->cache.ledger);
  mp_unlock(&device->cache);
  if (status) return status;
  size_t free_bytes;
  mp_lock_slow_path(&device->slow_path);
  mp_outcome outcome = MP_DRIVE(&device->gpu, available, &free_bytes);
  mp_unlock_slow_path(&device->slow_path);
  if (outcome == MP_DRIVER_STICKY) return mp_driver_error(outcome);
  if (outcome) free_bytes = 0;
  mp_lock(&device->cache);
  device->cache.ledger.counts.ooms++;
  mp_unlock(&device->cache);
  char message[MP_ERROR_CHARS];
  mp_describe_refusal(size, device->gpu.ordinal, device->gpu.capacity, free_bytes, message, sizeof message);
  return MP_FAIL(MOONPOOL_ERROR_OOM, "%s", message);
}

/* A spill has not served the request, or the policy has given up. Neither a collection's time nor the headroom is worth
 * an OOM. False if there is nothing more to try. */
static bool try_last_resort(mp_device *device, mp_oom_question *oom, mp_remedy_kind kind) {
  if (kind != MP_REMEDY_SPILL && kind != MP_REMEDY_FAIL) return false;
  if (mp_collect_put_off_garbage(device, oom)) return true;
  if (kind != MP_REMEDY_FAIL) return false;
  if (!oom->headroom) return !oom->by_limit && mp_plan_last_ask(oom->asking);
  oom->may_use_headroom = true;
  oom->spills_again = oom->spill_refusal == MP_OVER_BUDGET;
  return true;
}

static mp_remedy choose_remedy(mp_device *device, mp_oom_question *oom) {
  if (oom->asking->is_under_way) return (mp_remedy){MP_REMEDY_ASK};
  oom->miss.attempt++;
  if (!oom->spills_again)
    return oom->miss.attempt > MOST_REMEDIES ? (mp_remedy){MP_REMEDY_FAIL} : mp_ask_oom(&device->view, oom);
  oom->spills_again = false;
  return (mp_remedy){MP_REMEDY_SPILL};
}

/* With the slow-path lock. Growth and remedies alternate, and the cache is searched again after each remedy. */
static int grow_or_recover(mp_device *device, const mp_recipe *recipe, uintptr_t *address, mp_miss_report *report) {
  MP_ASSERT(mp_holds_slow_path(&device->slow_path));
  mp_stream *stream = recipe->heap->stream;
  mp_request request = mp_request_of(&device->view, recipe->key, recipe->rounded);
  MP_ASKING(asking, device);
  mp_oom_question oom = {.miss.request = &request, .asking = &asking};
  if (device->view.spills) mp_has_host_pages(device);
  int status = mp_collect_by_policy(device, stream, MP_GC_MISS, &request);
  while (!status) {
    mp_flush_returns(&device->slow_path);
    mp_honour_claim(device, &oom);
    status = require_awake(device, recipe->heap->arena);
    if (!status) status = grow(device, recipe, &oom, address);
    if (status != MOONPOOL_ERROR_OOM) return status;
    *address = oom.capturing ? 0 : mp_take_from_lender(&device->pools, recipe);
    if (*address) return MOONPOOL_OK;

    describe_refusal(device, recipe, &oom);
    mp_remedy remedy = choose_remedy(device, &oom);
    oom.tried[remedy.kind]++;
    status = remedy.kind == MP_REMEDY_SPILL ? mp_spill(device, recipe, &oom, address)
                                            : mp_apply_remedy(device, recipe, &oom, remedy);
    if (*address) mp_note_spill(device, &oom);
    if (*address) *report = (mp_miss_report){MP_ON_SPILL, .oom = {request, .host_budget = oom.host_budget}};
    if (status || *address) return status;

    bool goes_on = try_last_resort(device, &oom, remedy.kind);
    status = search(device, recipe, address);
    if (status != MOONPOOL_ERROR_OOM) return status;
    status = remedy.kind == MP_REMEDY_FAIL && !goes_on ? give_up(device, recipe, &oom, report) : MOONPOOL_OK;
  }
  return status;
}

/* Observers hear of it if more is reserved than ever before. */
static void report_growth(mp_device *device, mp_miss_report *report) {
  mp_lock(&device->cache);
  if (device->view.has_on_watermark && mp_reserved_bytes(&device->cache.ledger) > device->view.watermark) {
    *report = (mp_miss_report){MP_ON_WATERMARK, mp_usage(&device->view)};
    device->view.watermark = report->memory.reserved;
  }
  mp_unlock(&device->cache);
}

static int share_and_search(mp_device *device, const mp_recipe *recipe, uintptr_t *address) {
  mp_lock(&device->cache);
  mp_heap *common = mp_worth_sharing(&device->pools, recipe->heap);
  mp_unlock(&device->cache);
  if (common) mp_share(&device->pools, common, recipe->heap->stream);
  return common ? search(device, recipe, address) : MOONPOOL_ERROR_OOM;
}

int mp_serve(mp_device *device, const mp_recipe *recipe, uintptr_t *address, mp_miss_report *report) {
  MP_ASSERT(mp_holds_none_from(MP_OPEN_LOCK) && recipe->rounded >= recipe->key.size);
  int status = search(device, recipe, address);
  if (status == MOONPOOL_ERROR_OOM) status = share_and_search(device, recipe, address);
  if (status != MOONPOOL_ERROR_OOM) return status;
  if (device->allocator->host.on_miss) device->allocator->host.on_miss(device->gpu.ordinal);
  mp_lock_slow_path(&device->slow_path);
  status = search(device, recipe, address); /* The thread before may have grown for the same miss. */
  if (status == MOONPOOL_ERROR_OOM) status = grow_or_recover(device, recipe, address, report);
  if (!status && report->kind != MP_ON_SPILL) report_growth(device, report);
  mp_unlock_slow_path(&device->slow_path);
  return status;
}

int mp_serve_on_host(mp_device *device, const mp_recipe *own, uintptr_t *address) {
  mp_recipe recipe;
  mp_lock(&device->cache);
  bool has_heap = mp_recipe_on_host(&device->pools, own, &recipe), in_capture = device->cache.in_capture;
  mp_unlock(&device->cache);
  if (!has_heap || in_capture) return has_heap ? MOONPOOL_OK : MP_NO_HOST_MEMORY();
  int status = search(device, &recipe, address);
  if (status != MOONPOOL_ERROR_OOM) return status;
  mp_request request = mp_request_of(&device->view, recipe.key, recipe.rounded);
  mp_miss miss = {.request = &request};
  mp_lock_slow_path(&device->slow_path);
  describe_miss(device, &recipe, false, &miss);
  status = mp_place_on_host(device, &recipe, &miss, address);
  mp_unlock_slow_path(&device->slow_path);
  return status;
}
