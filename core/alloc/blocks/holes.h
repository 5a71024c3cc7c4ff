/* Holes: the idle bytes, side by side, that one heap may use. They are its own blocks and those of its common heap.
 *
 * A merged block has the newer stamp, so one small free could keep a large neighbour from all other streams. The two
 * kinds therefore merge only while the GPU keeps up, when a fence soon gives that back, and only up to the heap's
 * working set. Best fit then also weighs both kinds, so that the layout does not depend on when blocks were shared. All
 * under the device lock. */
#pragma once

#include "alloc/blocks/cache.h"

static inline bool mp_is_idle_for(const mp_block *block, const mp_heap *heap) {
  return block->state == MP_IDLE && (block->heap == heap || block->heap == heap->common);
}

/* For a block that is idle for the heap. */
mp_hole mp_hole_around(mp_block *block, const mp_heap *heap);

/* The block in which these bytes begin, if all of them are idle for the heap; or NULL. */
mp_block *mp_find_in_holes(const mp_heap *heap, mp_extent bytes);

/* Lists the holes of at least this size, or as many as there is host memory for. The next call reuses the list. */
mp_hole_list *mp_list_holes(mp_cache *cache, const mp_heap *heap, size_t size);

/* The smallest that has this size, with the open end last; or one of no bytes. */
mp_hole mp_best_hole(const mp_heap *heap, size_t size);

/* Withdraws bytes of a hole, which begin in `block`, as one block of the heap. Needs two spare nodes. */
mp_block *mp_carve_hole(mp_cache *cache, mp_heap *heap, mp_block *block, mp_extent bytes);

/* Makes the low end of a hole live, and returns its address. Needs a spare node. */
uintptr_t mp_hand_out_hole(mp_cache *cache, const mp_recipe *recipe, mp_hole hole);

/* Whether a request should leave the common heap alone if it can. A stream that never lends does not give back what it
 * takes, nor does a busy one while the GPU is behind. It would come to hold far more than it needs, in pieces. */
bool mp_should_stitch_own(const mp_cache *cache, const mp_recipe *recipe);

/* Serves a request that its own heap cannot, with the common heap's help. Gives the address, or 0. Needs a spare node.
 */
uintptr_t mp_take_common(mp_cache *cache, const mp_recipe *recipe);
