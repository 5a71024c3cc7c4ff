/* Releasing a wholly idle segment, or a run of idle pages. */
#include "alloc/backing/shrink.h"

#include <stdlib.h>

#include "alloc/backing/pages.h"
#include "alloc/backing/segments.h"
#include "alloc/backing/stitches.h"
#include "alloc/blocks/blocks.h"

mp_extent mp_releasable_part(const mp_block *block, bool forced, uint32_t *epoch) {
  MP_ASSERT(mp_holds_both_locks(block->heap->arena) && block->state == MP_IDLE);
  const mp_arena *arena = block->heap->arena;
  *epoch = block->stamp.epoch;
  if (!mp_is_mapped(arena, block->address))
    return (mp_extent){block->address, mp_is_whole_segment(block) ? block->size : 0};
  mp_extent pages = mp_whole_pages(block);
  if (!pages.size) return pages;
  mp_aliases aliases = mp_aliases_of(arena, pages);
  if (aliases.epoch > *epoch) *epoch = aliases.epoch;
  if (forced || !aliases.pinned_end) return pages;
  return (mp_extent){aliases.pinned_end, mp_excess(MP_END(&pages), aliases.pinned_end)};
}

static size_t release_segment(mp_arena *arena, mp_block *block) {
  if (!mp_make_room_for_releases(arena->backing, 1)) return 0;
  mp_segment *segment = (mp_segment *)block->prev;
  mp_extent extent = {block->address, block->size};
  mp_withdraw(arena->cache, block);
  mp_release_call release = {segment->give_back ? MP_RETURN : MP_FREE,
                             segment->give_back ? (uintptr_t)segment : block->address, block->size};
  mp_defer_release(arena->backing, release, block->stamp.epoch);
  mp_count_release(arena->cache, block->heap, MP_EVENT_SEGMENT_FREE, extent);
  mp_unlink_segment(arena, segment);
  mp_give_node(&arena->cache->table, block);
  if (release.call == MP_FREE) free(segment);
  return extent.size;
}

static size_t release_pages(mp_arena *arena, mp_block *block, mp_extent pages, size_t wanted) {
  size_t end = mp_page_index(arena, MP_END(&pages));
  size_t first = mp_page_index(arena, MP_END(&pages) - mp_min(wanted, pages.size));
  pages = (mp_extent){arena->pages.items[first].address, MP_END(&pages) - arena->pages.items[first].address};
  mp_segment *spare = malloc(sizeof *spare);
  bool ready = spare && mp_reserve_nodes(&arena->cache->table, 2) &&
               mp_make_room_for_releases(arena->backing, end - first + 1 + 2 * arena->stitches.count);
  if (ready) {
    mp_unstitch(arena, pages);
    mp_remove_pages(arena, block, pages, &spare);
  }
  free(spare);
  return ready ? pages.size : 0;
}

size_t mp_release(mp_block *block, mp_extent part, size_t wanted) {
  MP_ASSERT(mp_holds_both_locks(block->heap->arena) && block->state == MP_IDLE);
  mp_arena *arena = block->heap->arena;
  return mp_is_mapped(arena, part.address) ? release_pages(arena, block, part, wanted) : release_segment(arena, block);
}
