/* The list of segments, and growth by a plain one. */
#include "alloc/backing/segments.h"

#include <stdlib.h>

#include "alloc/blocks/blocks.h"
#include "support/error.h"

void mp_link_segment(mp_arena *arena, mp_segment *segment) {
  MP_ASSERT(mp_holds_both_locks(arena));
  mp_heap *heap = segment->edge.heap;
  segment->link = &arena->segments;
  segment->next = arena->segments;
  if (segment->next) segment->next->link = &segment->next;
  arena->segments = segment;
  if (heap->pool_id && !segment->range) segment->edge.serial = ++arena->last_serial % MP_SERIALS;
  ++*(segment->range ? &segment->range->segments : &arena->plain_segments);
  mp_stats_update_peaks(&arena->cache->ledger.stats,
                        mp_stats_rise(&arena->cache->ledger.stats, heap->tally, MP_RESERVED, mp_amount_of(1, 0)));
}

void mp_unlink_segment(mp_arena *arena, mp_segment *segment) {
  MP_ASSERT(mp_holds_both_locks(arena));
  mp_tally *tally = segment->edge.heap->tally;
  *segment->link = segment->next;
  if (segment->next) segment->next->link = segment->link;
  --*(segment->range ? &segment->range->segments : &arena->plain_segments);
  mp_stats_fall(&arena->cache->ledger.stats, tally, MP_RESERVED, mp_amount_of(1, 0));
  if (segment->edge.marks & MP_OVERSIZE)
    mp_stats_fall(&arena->cache->ledger.stats, tally, MP_OVERSIZE_SEGMENTS, mp_amount_of(1, 0));
}

void mp_count_growth(mp_cache *cache, const mp_heap *heap, mp_action action, mp_extent extent) {
  MP_ASSERT(mp_holds_both_locks(heap->arena));
  mp_stats_update_peaks(&cache->ledger.stats,
                        mp_stats_rise(&cache->ledger.stats, heap->tally, MP_RESERVED, mp_amount_of(0, extent.size)));
  cache->ledger.host_bytes += heap->medium == MP_ON_HOST ? extent.size : 0;
  cache->ledger.counts.device_allocs++;
  mp_log_event(cache, action, extent.address, extent.size, heap);
}

void mp_count_release(mp_cache *cache, mp_heap *heap, mp_action action, mp_extent extent) {
  MP_ASSERT(mp_holds_both_locks(heap->arena));
  heap->held_bytes -= extent.size;
  mp_stats_fall(&cache->ledger.stats, heap->tally, MP_RESERVED, mp_amount_of(0, extent.size));
  if (action == MP_EVENT_SEGMENT_UNMAP && heap->arena->is_asleep) {
    cache->ledger.asleep_bytes -= extent.size;
  } else if (heap->medium == MP_ON_HOST) {
    cache->ledger.host_bytes -= extent.size;
  }
  cache->ledger.counts.device_frees++;
  mp_log_event(cache, action, extent.address, extent.size, heap);
}

mp_block *mp_append_memory(mp_cache *cache, mp_segment *segment, mp_heap *heap, size_t size) {
  MP_ASSERT(mp_holds_both_locks(heap->arena));
  mp_block *edge = &segment->edge, *last = edge->prev, *block = mp_take_node(&cache->table);
  bool last_is_idle = last->state == MP_IDLE; /* It stops being the open end, and perhaps the whole segment. */
  if (last_is_idle) mp_withdraw(cache, last);
  *block = (mp_block){.address = MP_END(edge),
                      .size = size,
                      .prev = last,
                      .next = edge,
                      .heap = heap,
                      .stamp = {mp_allocations(heap->tally), 0},
                      .state = MP_LENT,
                      .serial = edge->serial};
  last->next = edge->prev = block;
  edge->size += size;
  heap->held_bytes += size;
  if (last_is_idle) mp_deposit(cache, last);
  mp_deposit(cache, block);
  return block;
}

/* The host's function may take Python's GIL, so the slow-path lock is given up meanwhile. */
static mp_outcome ask_host(mp_arena *arena, const mp_recipe *recipe, const moonpool_pool_options *host, size_t size,
                           uintptr_t *address) {
  uintptr_t stream = 0;
  mp_stream_handle(recipe->heap->stream, &stream);
  arena->backing->awaited_bytes += size;
  mp_unlock_slow_path(arena->backing->slow_path);
  MP_ASSERT(mp_holds_none_from(MP_OPEN_LOCK));
  *address = (uintptr_t)host->alloc(host->context, arena->backing->gpu->ordinal, size, (void *)stream);
  mp_lock_slow_path(arena->backing->slow_path);
  arena->backing->awaited_bytes -= size;
  return *address ? MP_DRIVER_OK : MP_DRIVER_NO_MEMORY;
}

int mp_grow_plain(const mp_recipe *recipe, const moonpool_pool_options *host, size_t segment_size, uintptr_t *address) {
  MP_ASSERT(mp_holds_slow_path(recipe->heap->arena->backing->slow_path));
  MP_ASSERT(segment_size >= recipe->rounded);
  mp_arena *arena = recipe->heap->arena;
  /* All host memory comes first: once the driver has answered, a capture may forbid undoing that. */
  mp_segment *segment = malloc(sizeof *segment);
  mp_block *aside = NULL;
  mp_lock(arena->cache);
  bool ready = segment && mp_set_nodes_aside(&arena->cache->table, 2, &aside);
  mp_unlock(arena->cache);
  if (!ready) {
    free(segment);
    return MP_NO_HOST_MEMORY();
  }

  mp_block *edge = &segment->edge;
  *segment = (mp_segment){.edge = {.prev = edge, .next = edge, .heap = recipe->heap, .state = MP_EDGE},
                          .give_back = host->free,
                          .context = host->context};
  mp_outcome outcome = host->alloc ? ask_host(arena, recipe, host, segment_size, &edge->address)
                                   : MP_DRIVE_COUNTED(arena->backing->gpu, alloc, segment_size, &edge->address);

  mp_lock(arena->cache);
  mp_put_nodes_back(&arena->cache->table, aside);
  if (!outcome) {
    mp_link_segment(arena, segment);
    mp_count_growth(arena->cache, recipe->heap, MP_EVENT_SEGMENT_ALLOC, (mp_extent){edge->address, segment_size});
    if (segment_size >= arena->cache->oversize) mp_count_oversize(arena->cache, edge, MP_OVERSIZE_SEGMENTS);
    *address = mp_hand_out(arena->cache, recipe, mp_append_memory(arena->cache, segment, recipe->heap, segment_size));
  }
  mp_unlock(arena->cache);
  if (!outcome) return MOONPOOL_OK;
  free(segment);
  return outcome == MP_DRIVER_NO_MEMORY ? MOONPOOL_ERROR_OOM : mp_driver_error(outcome);
}
