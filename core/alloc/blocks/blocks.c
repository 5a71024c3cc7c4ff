/* The edits of blocks that slow paths make. */
#include "alloc/blocks/blocks.h"

void mp_withdraw(mp_cache *cache, mp_block *block) {
  MP_ASSERT(mp_holds_lock(cache));
  MP_ASSERT(block->state == MP_IDLE);
  mp_index_remove(&block->heap->index, block);
  mp_stats_fall(&cache->ledger.stats, block->heap->tally, MP_INACTIVE_SPLIT, mp_split_share(block));
  block->state = MP_LENT;
}

void mp_deposit(mp_cache *cache, mp_block *block) {
  MP_ASSERT(mp_holds_lock(cache));
  MP_ASSERT(block->state == MP_LENT);
  const mp_block *neighbours[] = {block->prev, block->next};
  for (size_t i = 0; i < MP_COUNT(neighbours); i++) {
    if (mp_can_merge(block, neighbours[i]) && neighbours[i]->stamp.epoch > block->stamp.epoch)
      block->stamp = neighbours[i]->stamp;
  }
  mp_merge_and_index(cache, block);
}

void mp_deposit_all(mp_cache *cache, mp_block *list) {
  for (mp_block *next; list; list = next) {
    next = list->chain;
    mp_deposit(cache, list);
  }
}

void mp_move_block(mp_cache *cache, mp_block *block, mp_heap *heap) {
  mp_withdraw(cache, block);
  if (mp_is_plain_segment(block)) block->prev->heap = heap;
  mp_change_heap(block, heap);
  mp_deposit(cache, block);
}

void mp_adopt_neighbours(mp_cache *cache, mp_block *block) {
  mp_heap *heap = block->heap;
  mp_block *neighbours[] = {block->prev, block->next};
  for (size_t i = 0; i < MP_COUNT(neighbours); i++) {
    if (mp_is_idle_in(neighbours[i], heap->common) && heap->held_bytes + neighbours[i]->size <= mp_working_set(heap))
      mp_move_block(cache, neighbours[i], heap);
  }
}

mp_block *mp_carve(mp_cache *cache, mp_block *block, mp_extent part) {
  MP_ASSERT(mp_holds_lock(cache));
  MP_ASSERT(block->state == MP_IDLE && block->address <= part.address && MP_END(&part) <= MP_END(block));
  mp_index *index = &block->heap->index;
  mp_amount split_change = -mp_split_share(block);
  mp_index_remove(index, block);
  if (block->address < part.address) {
    mp_block *below = block;
    block = mp_cut_block(cache, below, part.address - below->address);
    mp_index_insert(index, below);
    split_change += mp_amount_of(1, below->size);
  }
  if (block->size > part.size) {
    mp_block *above = mp_cut_block(cache, block, part.size);
    mp_index_insert(index, above);
    split_change += mp_amount_of(1, above->size);
  }
  block->state = MP_LENT;
  mp_stats_update_peaks(&cache->ledger.stats,
                        mp_stats_shift(&cache->ledger.stats, block->heap->tally, MP_INACTIVE_SPLIT, split_change));
  return block;
}

void mp_end_turn(mp_cache *cache, const mp_heap *heap) {
  mp_sharing *sharing = &cache->sharing;
  if (sharing->ended_turn || !heap->common) return;
  if (sharing->turns_to_skip) {
    sharing->turns_to_skip--;
  } else {
    sharing->ended_turn = heap->common;
    cache->slow_path_reasons++;
  }
}

/* The mark lets the count come down again even if a reload has moved the threshold. */
MP_COLD void mp_count_oversize(mp_cache *cache, mp_block *block, mp_gauge gauge) {
  MP_ASSERT(mp_holds_lock(cache));
  block->marks |= MP_OVERSIZE;
  mp_stats_update_peaks(&cache->ledger.stats,
                        mp_stats_rise(&cache->ledger.stats, block->heap->tally, gauge, mp_amount_of(1, 0)));
}
