/* Memory that is reserved but is not on the device: host pages, and regions that are asleep. Under the device lock. */
#pragma once

#include "alloc/streams/pools.h"

/* The bytes of live and pending blocks. Neither costs anything while there are none. */
size_t mp_host_live_bytes(mp_pools *pools);
size_t mp_asleep_live_bytes(const mp_pools *pools);

/* Whether a segment is such memory. */
static inline bool mp_is_away(const mp_segment *segment) {
  return segment->range && (segment->range->on_host || segment->edge.heap->arena->is_asleep);
}
