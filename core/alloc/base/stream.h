/* A stream that a device has seen, and the numbers by which streams are told apart. */
#pragma once

#include <stdatomic.h>

#include "support/base.h"

/* Under the device lock. One that nothing refers to is retired, and later reused for another stream. */
typedef struct mp_stream {
  uintptr_t key;
  struct mp_gpu *home; /* another device's, if its stream uses a block of this one */
  uint32_t index;
  /* If it was capturing at its last routed request, the outermost route that matched. Read without the lock too. */
  const struct mp_route *_Atomic capture_route;
  struct mp_use *first, *last; /* recorded and unfinished */
  size_t pending_bytes;
  struct mp_heap *heaps[2][3]; /* in the default pool: by kind and medium */
  struct mp_stream *next_awaited, *next_retired;
  bool is_awaited, is_needed; /* the last only during a sweep */
  uint64_t retired_at;        /* the ring's count of events */
  uint32_t settled_epoch; /* Its own idle blocks of up to this epoch may change stream; see streams/stream_fence.h. */

  /* These are only ever set, and need no lock. */
  atomic_bool lasts, varies, captured; /* as the host has declared */
  atomic_bool serves_graph; /* A graph may hold addresses in its idle memory, which therefore stays with it. */

  struct mp_stream *next_lasting; /* constant once it lasts */
  void *fence;                    /* under the slow-path lock */
} mp_stream;

/* One number for each stream, where CUDA has two handles for the legacy stream and one for all threads' own. */
uintptr_t mp_stream_key(void *handle);

/* False if this thread cannot name the stream: it is another thread's own, or its handle varies. */
bool mp_stream_handle(const mp_stream *stream, uintptr_t *handle);
