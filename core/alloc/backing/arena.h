/* An arena: the memory behind one pool. It has plain segments, and ranges of addresses with their pages, open ends and
 * stitches. Pages are stitched only within one arena. */
#pragma once

#include "alloc/backing/releases.h"

/* What sleeps and wakes together, on all devices. It outlasts its pools. */
typedef struct {
  uint32_t label;
  atomic_bool is_closed; /* from the start of a sleep to the end of a wake */
  _Atomic enum { MP_NOT_OFFERED, MP_OFFERED_DROPPING, MP_OFFERED_KEEPING } offer; /* set under the sleep lock */
} mp_region;

/* A copy of a sleeping segment's bytes. */
typedef struct {
  mp_extent extent;
  void *bytes;
} mp_backup;

/* A *lane* is a set of ranges with one open end. All streams grow in lane 0, unless the policy keeps them apart, so
 * that the blocks of each lie side by side and leave fewer holes. */
enum { MP_LANES = 16 };

/* Reserved addresses, in which the pages of one kind and medium have their home. */
typedef struct mp_range {
  uintptr_t address;
  size_t size;
  struct mp_range *next;
  mp_kind kind;
  bool on_host;
  unsigned lane;
  size_t segments;
  uint32_t serial; /* of them all */
} mp_range;

typedef struct {
  uintptr_t address; /* its home */
  size_t size;
  uint64_t handle;
  bool on_host;
  mp_segment *segment;
} mp_page;

static inline mp_release_call mp_release_of(const mp_page *page) {
  return (mp_release_call){MP_RELEASE_PAGE, page->handle, page->on_host ? 0 : page->size};
}

/* A second mapping, side by side, of pages that lie apart at home. It outlives the block that it was made for. */
typedef struct {
  mp_block edge;         /* first: the bytes that a block can have; its ring holds the block that does, if any */
  mp_extent reservation; /* Before the edge's address it maps the rest of the first page. */
  mp_block *lent;        /* that block's bytes at home, linked through `chain` */
  uint64_t last_use;
  bool captured; /* a graph may hold its address */
  size_t run_count;
  mp_extent runs[]; /* at home; all but the first begin with a page */
} mp_stitch;

/* What the search for a stitch reads, kept close together. */
typedef struct {
  size_t size;
  mp_extent first_run;
  mp_stitch *stitch;
  uint64_t serial; /* It decides between stitches of one size. */
} mp_stitch_entry;

/* Under the device lock. Segments, ranges, pages and the table of stitches change only under the slow-path lock too, so
 * either is enough to read them. */
typedef struct mp_arena {
  mp_cache *cache;
  mp_backing *backing;
  mp_segment *segments;
  size_t plain_segments;
  mp_range *ranges;
  mp_segment *open[2][MP_BOTH][MP_LANES]; /* by whether on the host, by kind and by lane: where new pages go */
  MP_ARRAY(mp_page) pages;                /* by address */
  MP_ARRAY(mp_stitch_entry) stitches;     /* by the address of the first run */
  size_t stitch_bytes, least_first_run;
  uint64_t stitch_uses, stitch_entries; /* ever */
  uint32_t last_serial;
  bool has_claim; /* A thread that is growing it holds lent blocks. */

  const mp_region *region;         /* or NULL */
  bool is_asleep;                  /* Its pages and stitches are on the books, but the driver has none of them. */
  MP_ARRAY(mp_backup) backups;     /* under the slow-path lock alone */
  struct mp_arena *next_in_region; /* under the allocator's sleep lock */
} mp_arena;

/* It then serves no request, and only sleeping and waking change its shape. */
static inline bool mp_is_closed(const mp_arena *arena) { return arena->region && arena->region->is_closed; }

static inline mp_segment **mp_open_segment(const mp_heap *heap) {
  return &heap->arena->open[heap->medium == MP_ON_HOST][heap->kind][heap->lane];
}

static inline mp_segment **mp_open_segment_in(mp_arena *arena, const mp_range *range) {
  return &arena->open[range->on_host][range->kind][range->lane];
}

/* For assertions: what a function needs that changes the arena's shape. */
static inline bool mp_holds_both_locks(const mp_arena *arena) {
  return mp_holds_slow_path(arena->backing->slow_path) && mp_holds_lock(arena->cache);
}

static inline mp_block *mp_stitch_user(const mp_stitch *stitch) {
  return stitch->edge.next == &stitch->edge ? NULL : stitch->edge.next;
}

static inline mp_extent mp_stitch_mapping(const mp_stitch *stitch) {
  return (mp_extent){stitch->reservation.address, MP_END(&stitch->edge) - stitch->reservation.address};
}

/* As mp_defer_release(). */
static inline void mp_defer_unmap(const mp_arena *arena, mp_extent mapped, uint32_t epoch) {
  if (!arena->is_asleep)
    mp_defer_release(arena->backing, (mp_release_call){MP_UNMAP, mapped.address, mapped.size}, epoch);
}

/* Under the slow-path lock: lets the devices whose bits are set use all that is mapped now. */
mp_outcome mp_arena_set_access(mp_arena *arena, uint64_t devices);

/* Gives everything back, live blocks too. The device must have finished with them. One that is empty calls nothing. */
void mp_arena_destroy(mp_arena *arena);
