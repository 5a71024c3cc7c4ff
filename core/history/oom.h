/* What is recorded of a request that ran out of memory, and of its device at that moment. */
#pragma once

#include "history/holders.h"

enum { MP_FINDINGS_CHARS = 640 };

typedef struct {
  size_t size; /* 0 if there has been none */
  uintptr_t stream;
  uint64_t pool;
  int64_t time_us;
  bool capturing, waking; /* The second: it was a region's pages, and no request. */
  bool by_pool_allocator; /* Its pool's own source of segments refused, though the device had room. */
  size_t free, limit;

  /* The parts, which add up to what is reserved on the device itself. lua/moonpool/why/parts.lua describes them. */
  size_t live, rounding, pending, split, other_streams, private_pools, releasable;
  size_t host_live, asleep_live; /* in blocks that are off the device, and so in no part */

  size_t lacked; /* what others would have had to free; 0 if that would not have helped */
  mp_holders holders;

  char findings[MP_FINDINGS_CHARS]; /* what the explainer made of it, as JSON that is kept for snapshots; or empty */
} mp_oom_info;
