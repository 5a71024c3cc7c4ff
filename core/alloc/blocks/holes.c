/* Finding and taking the idle bytes that a heap may use. */
#include "alloc/blocks/holes.h"

#include "alloc/blocks/blocks.h"

static bool has_common_blocks(const mp_heap *heap) { return heap->common && heap->common->index.used_words; }

static mp_hole hole_from(mp_block *first, const mp_heap *heap) {
  const mp_block *last = first;
  while (mp_is_idle_for(last->next, heap)) last = last->next;
  return (mp_hole){first->address, MP_END(last) - first->address, first, last->next->state == MP_OPEN_EDGE};
}

mp_hole mp_hole_around(mp_block *block, const mp_heap *heap) {
  MP_ASSERT(mp_is_idle_for(block, heap));
  while (mp_is_idle_for(block->prev, heap)) block = block->prev;
  return hole_from(block, heap);
}

mp_block *mp_find_in_holes(const mp_heap *heap, mp_extent bytes) {
  if (!has_common_blocks(heap)) return mp_index_find(&heap->index, bytes);
  mp_extent start = {bytes.address, MP_BLOCK_UNIT};
  mp_block *block = mp_index_find(&heap->common->index, start);
  if (!block) block = mp_index_find(&heap->index, start);
  return block && block->address + hole_from(block, heap).size >= MP_END(&bytes) ? block : NULL;
}

static void add_holes(mp_cache *cache, const mp_index *index, const mp_heap *heap, size_t size) {
  mp_index_list(index, has_common_blocks(heap) ? 0 : size, &cache->scratch);
  if (!MP_MAKE_ROOM(&cache->holes, cache->scratch.count)) return;
  for (size_t i = 0; i < cache->scratch.count; i++) {
    mp_block *block = cache->scratch.items[i];
    if (mp_is_idle_for(block->prev, heap)) continue;
    mp_hole hole = hole_from(block, heap);
    if (hole.size >= size) cache->holes.items[cache->holes.count++] = hole;
  }
}

mp_hole_list *mp_list_holes(mp_cache *cache, const mp_heap *heap, size_t size) {
  MP_ASSERT(mp_holds_lock(cache));
  cache->holes.count = 0;
  add_holes(cache, &heap->index, heap, size);
  if (has_common_blocks(heap)) add_holes(cache, &heap->common->index, heap, size);
  return &cache->holes;
}

static bool fits_closer(const mp_hole *hole, const mp_hole *best) {
  if (!best->size) return true;
  if (hole->is_open_end != best->is_open_end) return best->is_open_end;
  return hole->size == best->size ? hole->address < best->address : hole->size < best->size;
}

typedef struct {
  const mp_heap *heap;
  size_t size;
  mp_hole best;
} search;

/* Looks at the holes around the blocks of at least `least` bytes. */
static void weigh_tree(search *s, const mp_index *index, mp_block *node, size_t least) {
  for (; node != &index->none; node = node->right) {
    if (node->size < least) continue;
    if (node->left != &index->none) weigh_tree(s, index, node->left, least);
    mp_hole hole = mp_hole_around(node, s->heap);
    if (hole.size >= s->size && fits_closer(&hole, &s->best)) s->best = hole;
  }
}

static void weigh(search *s, const mp_index *index, size_t least) {
  for (unsigned at = mp_first_used_class(index, mp_size_class(least)); at < MP_CLASSES;
       at = mp_first_used_class(index, at + 1)) {
    if (s->best.size && !s->best.is_open_end && at > mp_size_class(s->best.size)) return;
    weigh_tree(s, index, index->roots[at], least);
  }
}

static int count_classes(const mp_index *index) {
  int count = 0;
  for (uint64_t words = index->used_words; words; words &= words - 1)
    count += __builtin_popcountll(index->used[__builtin_ctzll(words)]);
  return count;
}

/* A hole of several blocks has one of each heap, so the small blocks of one heap are enough to find them all. */
mp_hole mp_best_hole(const mp_heap *heap, size_t size) {
  if (!has_common_blocks(heap)) {
    mp_block *block = mp_index_best_fit(&heap->index, size, mp_size_class(size));
    return block ? hole_from(block, heap) : (mp_hole){0};
  }
  search s = {heap, size};
  bool own_has_fewer = count_classes(&heap->index) < count_classes(&heap->common->index);
  weigh(&s, &heap->index, own_has_fewer ? 0 : size);
  weigh(&s, &heap->common->index, own_has_fewer ? size : 0);
  return s.best;
}

mp_block *mp_carve_hole(mp_cache *cache, mp_heap *heap, mp_block *block, mp_extent bytes) {
  MP_ASSERT(mp_is_idle_for(block, heap));
  block = mp_carve(cache, block, (mp_extent){bytes.address, mp_min(bytes.size, MP_END(block) - bytes.address)});
  mp_change_heap(block, heap);
  while (block->size < bytes.size) {
    mp_block *next = block->next;
    MP_ASSERT(mp_is_idle_for(next, heap));
    mp_carve(cache, next, (mp_extent){next->address, mp_min(next->size, bytes.size - block->size)});
    mp_change_heap(next, heap);
    if (next->stamp.epoch > block->stamp.epoch) block->stamp = next->stamp;
    block->size += next->size;
    block->next = next->next;
    block->next->prev = block;
    mp_give_node(&cache->table, next);
  }
  return block;
}

uintptr_t mp_hand_out_hole(mp_cache *cache, const mp_recipe *recipe, mp_hole hole) {
  if (mp_is_plain_segment(hole.first)) {
    mp_move_block(cache, hole.first, recipe->heap);
    return mp_hand_out(cache, recipe, hole.first);
  }
  mp_extent bytes = {hole.address, hole.size - recipe->rounded < recipe->min_remainder ? hole.size : recipe->rounded};
  return mp_make_live(cache, recipe, mp_carve_hole(cache, recipe->heap, hole.first, bytes), mp_amount_of(0, 0));
}

bool mp_should_stitch_own(const mp_cache *cache, const mp_recipe *recipe) {
  const mp_heap *heap = recipe->heap;
  bool keeps = cache->sharing.gpu_is_behind || mp_never_lends(cache, heap);
  return keeps && has_common_blocks(heap) && heap->kind == MP_LARGE && heap->medium != MP_PLAIN &&
         heap->held_bytes >= heap->active_bytes + recipe->rounded;
}

uintptr_t mp_take_common(mp_cache *cache, const mp_recipe *recipe) {
  mp_heap *heap = recipe->heap;
  heap->needed_bytes = mp_max(heap->needed_bytes, heap->active_bytes + recipe->rounded);
  if (!has_common_blocks(heap) || mp_should_stitch_own(cache, recipe)) return 0;
  mp_block *block = mp_index_best_fit(&heap->common->index, recipe->rounded, recipe->size_class);
  if (block && !mp_may_take(recipe, block)) return 0;
  if (block && !mp_is_plain_segment(block)) {
    mp_amount split_change = mp_split_off(cache, recipe, block);
    mp_change_heap(block, heap);
    return mp_make_live(cache, recipe, block, split_change);
  }
  mp_hole hole = block ? hole_from(block, heap) : mp_best_hole(heap, recipe->rounded);
  return hole.size && (hole.size <= recipe->max_block || hole.is_open_end) ? mp_hand_out_hole(cache, recipe, hole) : 0;
}
