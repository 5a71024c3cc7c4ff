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
  mp_stream *stream;
  uint32_t stream_index;
  mp_kind kind;
  mp_medium medium;
  bool is_needed;         /* only during a sweep */
  uint64_t pool_id;       /* 0 in the default pool, and in a region's own */
  size_t borrowed_bytes;  /* less what it has lent since */
  struct mp_arena *arena; /* its pool's */
  struct mp_heap *next;
  mp_index index;
} mp_heap;
