/* A device's memory in the figures that hooks see. */
#include "alloc/policy/usage.h"

#include "alloc/backing/pages.h"
#include "alloc/policy/labels.h"
#include "alloc/streams/away.h"

static size_t whole_idle_segments(const mp_pool *pool, bool only_away) {
  size_t bytes = 0;
  MP_EACH (segment, pool->arena.segments) {
    const mp_block *block = segment->edge.next;
    if (block->state == MP_IDLE && mp_is_whole_segment(block) && (!only_away || mp_is_away(segment)))
      bytes += block->size;
  }
  return bytes;
}

static size_t idle_pages_in_split_segments(mp_policy_view *view, const mp_pool *pool) {
  mp_block_list *holes = &view->cache->scratch;
  size_t bytes = 0;
  MP_EACH (heap, pool->arena.pages.count ? pool->heaps : NULL) {
    if (heap->medium == MP_ON_HOST) continue;
    mp_index_list(&heap->index, view->gpu->granularity, holes);
    for (size_t i = 0; i < holes->count; i++) {
      if (!mp_is_whole_segment(holes->items[i])) bytes += mp_whole_pages(holes->items[i]).size;
    }
  }
  return bytes;
}

/* Wholly idle segments are known from the statistics, without a walk over them all. */
static size_t releasable(mp_policy_view *view) {
  const mp_ledger *ledger = &view->cache->ledger;
  size_t idle = mp_current_bytes(&ledger->stats, MP_RESERVED) - mp_current_bytes(&ledger->stats, MP_ACTIVE);
  size_t bytes = mp_excess(idle, mp_current_bytes(&ledger->stats, MP_INACTIVE_SPLIT));
  MP_EACH_POOL (pool, view->pools) {
    bool is_held = mp_pool_is_held(pool) || mp_is_closed(&pool->arena);
    if (!is_held) bytes += idle_pages_in_split_segments(view, pool);
    if (is_held || ledger->host_bytes) bytes -= whole_idle_segments(pool, !is_held);
  }
  return bytes;
}

mp_memory mp_brief_usage(mp_policy_view *view) {
  MP_ASSERT(mp_holds_lock(view->cache));
  const mp_ledger *ledger = &view->cache->ledger;
  const mp_stats *stats = &ledger->stats;
  mp_amount allocated = stats->of[MP_SMALL].added[MP_ALLOCATED] + stats->of[MP_LARGE].added[MP_ALLOCATED];
  mp_memory memory = {.device = ledger->ordinal,
                      .capacity = view->gpu->capacity,
                      .limit = mp_limit_bytes(ledger),
                      .reserved = mp_reserved_bytes(ledger),
                      .live = mp_live_bytes(view->pools->streams),
                      .pending = view->pools->streams->pending_bytes,
                      .host_live = mp_host_live_bytes(view->pools),
                      .asleep_live = mp_asleep_live_bytes(view->pools),
                      .peak_live = mp_peak_live(ledger),
                      .step_peak = mp_step_peak(ledger),
                      .allocated = (size_t)allocated[MP_BYTES],
                      .allocations = (size_t)allocated[MP_NUMBER],
                      .stitched = ledger->stitched_bytes,
                      .borrows = ledger->borrows,
                      .phase = mp_phase_of(&view->state->names, view->cache->labels)};
  memory.idle = mp_excess(memory.reserved + memory.host_live + memory.asleep_live, mp_current_bytes(stats, MP_ACTIVE));
  return memory;
}

mp_memory mp_usage(mp_policy_view *view) {
  mp_memory memory = mp_brief_usage(view);
  memory.releasable = releasable(view);
  return memory;
}
