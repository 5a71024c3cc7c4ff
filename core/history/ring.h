/* The event ring: a device's latest actions, oldest overwritten first. Its owner's lock guards it. */
#pragma once

#include "support/base.h"
#include "support/clock.h"

typedef enum {
  MP_EVENT_ALLOC,
  MP_EVENT_FREE, /* requested and completed at once */
  MP_EVENT_FREE_REQUESTED,
  MP_EVENT_FREE_COMPLETED,
  MP_EVENT_SEGMENT_ALLOC,
  MP_EVENT_SEGMENT_FREE,
  MP_EVENT_SEGMENT_MAP,
  MP_EVENT_SEGMENT_UNMAP,
  MP_EVENT_OOM, /* `address` holds the device's free bytes */
  MP_EVENT_SNAPSHOT,

  /* How a stitch moves bytes between their home and itself. No driver call stands behind these. */
  MP_EVENT_ALIAS_MAP,
  MP_EVENT_ALIAS_UNMAP,

  /* What PyTorch's traces lack. For the first two, `address` is that of the block just handed out, or 0 after an OOM.
   */
  MP_EVENT_POOL, /* From here on, `size` holds the event's value. */
  MP_EVENT_TAG,
  MP_EVENT_RECORD_STREAM,
  MP_EVENT_STEP,
  MP_EVENT_PHASE,
  MP_EVENT_CAPTURE_BEGIN,
  MP_EVENT_CAPTURE_END,
  MP_EVENT_POOL_RETAIN,
  MP_EVENT_POOL_RELEASE,
  MP_EVENT_POOL_CONFIGURE, /* `address` has 1 for no_split, 2 for lend_on_oom and 4 for mapped */
  MP_EVENT_EMPTY_CACHE,
  MP_EVENT_FENCE, /* whether the GPU had passed it, when asked */
  MP_EVENT_LIMIT,
  MP_EVENT_REQUIRE_PLAIN,
  MP_EVENT_MAX_SPLIT,
  MP_EVENT_ON_HOST, /* the bytes of the block at `address` that lie in host pages */
  MP_EVENT_REGION,  /* that of the block at `address`. From here on, the value is a region's label. */
  MP_EVENT_SLEEP,   /* For these two, `address` holds the bytes that went or came. */
  MP_EVENT_WAKE,
} mp_action;

typedef struct {
  uint64_t ticks;
  uint64_t address;
  uint64_t size;
  uint32_t stream; /* an index into the device's streams */
  uint32_t action : 8, stack : 24;
} mp_event;

typedef struct {
  mp_event *events;
  uint64_t mask;                  /* capacity - 1 */
  uint64_t written;               /* ever */
  uint64_t ticks;                 /* the last reading of the clock */
  uint64_t read_at, next_read_at; /* counts of events */
  uint64_t oldest;                /* Earlier events were cleared. */
  size_t most;                    /* the events that count as kept: at most the capacity */
  uint64_t first_ticks;
  int64_t first_ns, first_unix_ns;
} mp_ring;

/* Room for a number of events, its pages touched so that none faults under the lock. NULL without host memory. */
mp_event *mp_ring_storage(size_t most);

/* Takes the storage over. */
void mp_ring_init(mp_ring *ring, mp_event *storage, size_t most);

/* Moves the newest events to new storage, and returns the old. */
mp_event *mp_ring_resize(mp_ring *ring, mp_event *storage, size_t most);

static inline size_t mp_ring_count(const mp_ring *ring) { return mp_min(ring->written - ring->oldest, ring->most); }

/* The event that is `age` before the newest. */
static inline mp_event *mp_ring_back(const mp_ring *ring, size_t age) {
  return &ring->events[(ring->written - 1 - age) & ring->mask];
}

void mp_ring_destroy(mp_ring *ring);

/* Reading the clock is a quarter of a cache hit. So while allocations and frees come in a burst, up to MP_BURST_EVENTS
 * share one reading. MP_BURST_TICKS is the longest mean gap between them that counts as a burst. */
enum { MP_BURST_EVENTS = 16, MP_BURST_TICKS = 500 };

MP_HOT void mp_ring_read_clock(mp_ring *ring) {
  uint64_t ticks = mp_ticks();
  bool in_burst = ticks - ring->ticks < (ring->written - ring->read_at) * MP_BURST_TICKS;
  ring->ticks = ticks;
  ring->read_at = ring->written;
  ring->next_read_at = ring->written + (in_burst ? MP_BURST_EVENTS : 1);
}

enum { MP_EVENTS_AHEAD = 16 }; /* A full ring is larger than the nearer caches. */

MP_HOT void mp_ring_push(mp_ring *ring, mp_action action, uint64_t address, uint64_t size, uint32_t stream) {
  if (action > MP_EVENT_FREE || MP_UNLIKELY(ring->written >= ring->next_read_at)) mp_ring_read_clock(ring);
  __builtin_prefetch(&ring->events[(ring->written + MP_EVENTS_AHEAD) & ring->mask], 1);
  ring->events[ring->written++ & ring->mask] = (mp_event){ring->ticks, address, size, stream, action};
}

/* Copies the events, oldest first, into room for mp_ring_count(), and returns their number. */
size_t mp_ring_copy(const mp_ring *ring, mp_event *out);

/* Rewrites the ticks of copied events as Unix microseconds that never go back. Needs no lock. */
void mp_ring_date(const mp_ring *ring, mp_event *events, size_t count);
