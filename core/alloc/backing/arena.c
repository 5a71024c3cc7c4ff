/* What is done to a whole arena: opening it to peers, and its end. */
#include "alloc/backing/arena.h"

#include <stdlib.h>

mp_outcome mp_arena_set_access(mp_arena *arena, uint64_t devices) {
  MP_ASSERT(mp_holds_slow_path(arena->backing->slow_path));
  mp_gpu *gpu = arena->backing->gpu;
  mp_outcome outcome = MP_DRIVER_OK;
  MP_EACH (segment, arena->segments) {
    if (!outcome && segment->range)
      outcome = MP_DRIVE_COUNTED(gpu, set_access, segment->edge.address, segment->edge.size, devices);
  }
  for (size_t at = 0; !outcome && at < arena->stitches.count; at++) {
    mp_extent mapped = mp_stitch_mapping(arena->stitches.items[at].stitch);
    outcome = MP_DRIVE_COUNTED(gpu, set_access, mapped.address, mapped.size, devices);
  }
  return outcome;
}

void mp_arena_destroy(mp_arena *arena) {
  mp_gpu *gpu = arena->backing->gpu;
  for (size_t at = 0; at < arena->stitches.count; at++) {
    mp_stitch *stitch = arena->stitches.items[at].stitch;
    if (!arena->is_asleep) MP_DRIVE(gpu, unmap, stitch->reservation.address, mp_stitch_mapping(stitch).size);
    MP_DRIVE(gpu, unreserve, stitch->reservation.address, stitch->reservation.size);
    free(stitch);
  }
  for (mp_segment *segment = arena->segments, *next; segment; segment = next) {
    next = segment->next;
    if (segment->range && !arena->is_asleep) MP_DRIVE(gpu, unmap, segment->edge.address, segment->edge.size);
    if (segment->give_back) segment->give_back(segment->context, gpu->ordinal, (void *)segment->edge.address);
    if (!segment->range && !segment->give_back) MP_DRIVE(gpu, free, segment->edge.address);
    free(segment);
  }
  for (size_t at = 0; !arena->is_asleep && at < arena->pages.count; at++)
    MP_DRIVE(gpu, page_release, arena->pages.items[at].handle);
  for (size_t at = 0; at < arena->backups.count; at++) MP_DRIVE(gpu, backup_destroy, arena->backups.items[at].bytes);
  for (mp_range *range = arena->ranges, *next; range; range = next) {
    next = range->next;
    MP_DRIVE(gpu, unreserve, range->address, range->size);
    free(range);
  }
  free(arena->backups.items);
  free(arena->stitches.items);
  free(arena->pages.items);
}
