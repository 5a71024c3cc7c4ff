/* A heap: the blocks of one pool, stream, kind and medium. */
#pragma once

#include "alloc/base/stats.h"
#include "alloc/base/stream.h"
#include "alloc/blocks/index.h"

typedef enum {
  MP_ON_DEVICE, /* in pages or plain segments, as the policy chooses */
  MP_PLAIN,     /* on the device, for requests that pages will not do for */
  MP_ON_HOST,   /* in host pages */
} mp_medium;

typedef struct mp_heap {
  mp_tally *tally;
  size_t active_bytes, held_bytes; /* of its live and pending blocks; and of all that it has in segments */
  size_t needed_bytes;             /* the most that were active with a request which its own blocks did not fit */
  mp_stream *stream;
  uint32_t stream_index;
  mp_kind kind;
  mp_medium medium;
  unsigned lane;          /* where it grows; see backing/arena.h. It changes only under the slow-path lock too. */
  bool is_needed;         /* only during a sweep */
  uint64_t pool_id;       /* 0 in the default pool, and in a region's own */
  struct mp_heap *common; /* whose blocks it may take as well, or NULL; see streams/borrow.h */
  struct mp_arena *arena; /* its pool's */
  struct mp_heap *next;
  mp_index index;
} mp_heap;

/* What it would hold if streams shared nothing, with a margin for holes. */
static inline size_t mp_working_set(const mp_heap *heap) { return heap->needed_bytes + heap->needed_bytes / 8; }

/* Nearly all of it is idle. What is left may be a library's workspace. */
MP_HOT bool mp_is_resting(const mp_heap *heap) { return heap->active_bytes * 9 <= heap->held_bytes; }
