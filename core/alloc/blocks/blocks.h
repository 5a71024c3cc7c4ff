/* Handing out a block and taking it back: splitting and merging. All under the device lock. */
#pragma once

#include "alloc/blocks/cache.h"

MP_HOT bool mp_is_idle_in(const mp_block *block, const mp_heap *heap) {
  return (block->state == MP_IDLE) & (block->heap == heap);
}

/* Whether what it takes from the common heap goes back there only under pressure, if at all. */
MP_HOT bool mp_never_lends(const mp_cache *cache, const mp_heap *heap) {
  return heap->stream->serves_graph || (cache->sharing.needs_lasting && (!heap->stream->lasts || heap->stream->varies));
}

/* Whether a heap treats the common blocks as its own; see holes.h. */
MP_HOT bool mp_joins_common(const mp_cache *cache, const mp_heap *heap) {
  return MP_UNLIKELY(cache->sharing.joins_common) && heap->kind == MP_LARGE && heap->common &&
         !mp_never_lends(cache, heap);
}

MP_HOT bool mp_may_take(const mp_recipe *recipe, const mp_block *block) {
  return MP_LIKELY(block->size <= recipe->max_block) || block->size_class == MP_OPEN_CLASS;
}

/* The best of the heap's own blocks, unless a common one is to serve instead. */
MP_HOT mp_block *mp_find_idle(const mp_cache *cache, const mp_recipe *recipe) {
  const mp_heap *heap = recipe->heap;
  mp_block *block = mp_index_best_fit(&heap->index, recipe->rounded, recipe->size_class);
  if (MP_UNLIKELY(!block)) return NULL;
  if (mp_joins_common(cache, heap) &&
      mp_index_has_closer_fit(&heap->common->index, recipe->rounded, recipe->size_class, block))
    return NULL;
  return mp_may_take(recipe, block) ? block : NULL;
}

/* What an idle block adds to the inactive_split statistics. */
MP_HOT mp_amount mp_split_share(const mp_block *block) {
  return mp_amount_of(1, block->size) & ((int64_t)mp_is_whole_segment(block) - 1);
}

void mp_count_oversize(mp_cache *cache, mp_block *block, mp_gauge gauge);

/* `split_change` is what the caller has done to the inactive_split statistics. */
MP_HOT uintptr_t mp_make_live(mp_cache *cache, const mp_recipe *recipe, mp_block *block, mp_amount split_change) {
  MP_ASSERT(mp_holds_lock(cache));
  MP_ASSERT(block->heap == recipe->heap && block->size >= recipe->key.size);
  MP_ASSERT(!*mp_find_live(&cache->table, block->address));
  mp_block **bucket = mp_bucket(&cache->table, block->address);
  block->chain = *bucket;
  *bucket = block;
  block->uses = NULL;
  block->stack = 0;
  block->requested = recipe->key.size;
  block->state = MP_LIVE;
  recipe->heap->active_bytes += block->size;

  mp_stats *stats = &cache->ledger.stats;
  mp_tally *tally = recipe->heap->tally;
  mp_amount whole = mp_amount_of(1, block->size);
  mp_stats_update_peaks(
      stats, mp_stats_rise(stats, tally, MP_ALLOCATED, whole) | mp_stats_rise(stats, tally, MP_ACTIVE, whole) |
                 mp_stats_rise(stats, tally, MP_REQUESTED, mp_amount_of((int64_t)block->size, recipe->key.size)) |
                 mp_stats_shift(stats, tally, MP_INACTIVE_SPLIT, split_change));
  if (MP_UNLIKELY(block->size >= cache->oversize)) mp_count_oversize(cache, block, MP_OVERSIZE_BLOCKS);
  mp_log_event(cache, MP_EVENT_ALLOC, block->address, recipe->key.size, recipe->heap);
  return block->address;
}

/* Cuts a block that is in no index after `size` bytes, and returns the rest. Needs a spare node. */
MP_HOT mp_block *mp_cut_block(mp_cache *cache, mp_block *block, size_t size) {
  MP_ASSERT(mp_holds_lock(cache));
  MP_ASSERT(size && size < block->size && size % MP_BLOCK_UNIT == 0);
  mp_block *rest = mp_take_node(&cache->table);
  rest->address = block->address + size;
  rest->size = block->size - size;
  rest->prev = block;
  rest->next = block->next;
  rest->heap = block->heap;
  rest->stamp = block->stamp;
  rest->serial = block->serial;
  rest->state = MP_IDLE;
  rest->next->prev = block->next = rest;
  block->size = size;
  return rest;
}

/* Takes the low end of an idle block out of its index. The result is for mp_make_live(). Needs a spare node. */
MP_HOT mp_amount mp_split_off(mp_cache *cache, const mp_recipe *recipe, mp_block *block) {
  MP_ASSERT(mp_holds_lock(cache));
  MP_ASSERT(block->state == MP_IDLE && block->size >= recipe->rounded);
  mp_index *index = &block->heap->index;
  size_t remainder = block->size - recipe->rounded;
  mp_amount split_change = -mp_split_share(block);
  mp_index_remove(index, block);
  if (remainder >= recipe->min_remainder) {
    mp_index_insert(index, mp_cut_block(cache, block, recipe->rounded));
    split_change += mp_amount_of(1, remainder);
  }
  return split_change;
}

/* Makes the low end of one of the heap's own idle blocks live, and returns its address. Needs a spare node. */
MP_HOT uintptr_t mp_hand_out(mp_cache *cache, const mp_recipe *recipe, mp_block *block) {
  return mp_make_live(cache, recipe, block, mp_split_off(cache, recipe, block));
}

/* The first part of a free: the block stops being the caller's. */
MP_HOT void mp_take_back(mp_cache *cache, mp_block **link, mp_action action) {
  MP_ASSERT(mp_holds_lock(cache));
  MP_ASSERT((*link)->state == MP_LIVE);
  mp_block *block = *link;
  *link = block->chain;
  mp_stats_fall(&cache->ledger.stats, block->heap->tally, MP_ALLOCATED, mp_amount_of(1, block->size));
  mp_log_event(cache, action, block->address, block->requested, block->heap);
}

/* Sends the next request down the slow path, which shares the heap's blocks. */
void mp_end_turn(mp_cache *cache, const mp_heap *heap);

/* The second: no other stream's work is left on it. */
MP_HOT void mp_deactivate(mp_cache *cache, const mp_block *block) {
  MP_ASSERT(mp_holds_lock(cache));
  MP_ASSERT(mp_is_active(block) && !block->uses);
  mp_stats_fall(&cache->ledger.stats, block->heap->tally, MP_ACTIVE, mp_amount_of(1, block->size));
  mp_stats_fall(&cache->ledger.stats, block->heap->tally, MP_REQUESTED,
                mp_amount_of((int64_t)block->size, block->requested));
  mp_heap *heap = block->heap;
  heap->active_bytes -= block->size;
  if (MP_UNLIKELY(heap->held_bytes >= cache->sharing.least_turn_bytes) && mp_is_resting(heap)) mp_end_turn(cache, heap);
}

MP_HOT bool mp_can_merge(const mp_block *block, const mp_block *neighbour) {
  return mp_is_idle_in(neighbour, block->heap);
}

MP_HOT void mp_absorb(mp_cache *cache, mp_block *block, mp_block *neighbour) {
  MP_ASSERT(mp_can_merge(block, neighbour));
  mp_index_remove(&block->heap->index, neighbour);
  block->size += neighbour->size;
  neighbour->prev->next = neighbour->next;
  neighbour->next->prev = neighbour->prev;
  mp_give_node(&cache->table, neighbour);
}

/* Puts a block in the cache, merged with its heap's idle neighbours. Its stamp is left as it is. */
MP_HOT void mp_merge_and_index(mp_cache *cache, mp_block *block) {
  MP_ASSERT(mp_holds_lock(cache));
  MP_ASSERT(block->prev->next == block && block->next->prev == block);
  mp_amount split_change = {0, 0};
  if (mp_can_merge(block, block->prev)) {
    split_change -= mp_amount_of(1, block->prev->size);
    block->address = block->prev->address;
    mp_absorb(cache, block, block->prev);
  }
  if (mp_can_merge(block, block->next)) {
    split_change -= mp_amount_of(1, block->next->size);
    mp_absorb(cache, block, block->next);
  }
  split_change += mp_split_share(block);
  mp_stats_update_peaks(&cache->ledger.stats,
                        mp_stats_shift(&cache->ledger.stats, block->heap->tally, MP_INACTIVE_SPLIT, split_change));
  block->state = MP_IDLE;
  mp_index_insert(&block->heap->index, block);
}

MP_HOT mp_stamp mp_stamp_now(const mp_cache *cache, const mp_heap *heap) {
  return (mp_stamp){mp_allocations(heap->tally), cache->epoch};
}

/* Gives a heap the common neighbours of one of its blocks, as far as it has needed that much. */
void mp_adopt_neighbours(mp_cache *cache, mp_block *block);

/* The last part of a free, for bytes that have just been in use. */
MP_HOT void mp_make_idle(mp_cache *cache, mp_block *block) {
  const mp_heap *heap = block->heap;
  if (mp_joins_common(cache, heap) &&
      (mp_is_idle_in(block->prev, heap->common) || mp_is_idle_in(block->next, heap->common)))
    mp_adopt_neighbours(cache, block);
  block->stamp = mp_stamp_now(cache, block->heap);
  mp_merge_and_index(cache, block);
}

/* ---- For the slow paths ---- */

/* For a block that is in use during a capture. A private pool lends nothing, so there it needs no mark. */
static inline void mp_mark_in_graph(mp_block *block) {
  if (block->state == MP_LIVE && !block->heap->pool_id) block->marks |= MP_IN_GRAPH;
}

/* Takes an idle block out of the cache, as lent. */
void mp_withdraw(mp_cache *cache, mp_block *block);

/* Puts back a block that was not used meanwhile. It may absorb its neighbours. */
void mp_deposit(mp_cache *cache, mp_block *block);

/* The same, for a list that is linked through `chain`. */
void mp_deposit_all(mp_cache *cache, mp_block *list);

/* For a block that is in no index. */
static inline void mp_change_heap(mp_block *block, mp_heap *heap) {
  block->heap->held_bytes -= block->size;
  heap->held_bytes += block->size;
  block->heap = heap;
}

/* Gives an idle block to another heap, where it may absorb its neighbours. A plain one must be a whole segment. */
void mp_move_block(mp_cache *cache, mp_block *block, mp_heap *heap);

/* Withdraws part of an idle block, whose node stays with its lowest bytes. Needs two spare nodes. */
mp_block *mp_carve(mp_cache *cache, mp_block *block, mp_extent part);
