/* Why a request ran out of memory: the parts into which reserved memory falls, and which is to blame. The error's
 * message applies these rules to a device, and `why` applies them to a snapshot. */
#pragma once

#include "history/holdings.h"
#include "history/steps.h"

/* They add up to what is reserved on the device itself. */
typedef enum {
  MP_PART_LIVE,
  MP_PART_ROUNDING,
  MP_PART_PENDING,
  MP_PART_SPLIT,
  MP_PART_OTHER_STREAMS,
  MP_PART_PRIVATE_POOLS,
  MP_PART_RELEASABLE,
  MP_PARTS
} mp_part;

extern const char *const mp_part_names[MP_PARTS];

/* A request that ran out of memory, and its device at that moment. */
typedef struct {
  size_t size; /* 0 if there has been none */
  uintptr_t stream;
  uint64_t pool;
  int64_t time_us;
  bool capturing, waking; /* The second: it was a region's pages, and no request. */
  size_t free, limit;
  size_t parts[MP_PARTS];
  size_t host_live, asleep_live; /* in blocks that are off the device, and so in no part */

  int64_t step; /* the steps that had ended */
  mp_trend trend;
  bool has_kinds; /* and an origin: the host has taken a census */
  mp_origin origin;
  size_t kinds[MP_HOLDING_KINDS];
  size_t update_need; /* what will be live in the first step of an optimiser, if one has yet to take it */
} mp_oom_info;

/* Adds a block to the parts, as the request sees it. `releasable` is how much of an idle one could go to the driver. */
void mp_add_to_parts(mp_oom_info *oom, const moonpool_block *block, size_t releasable);

typedef enum {
  MP_CAUSE_FRAGMENTATION,
  MP_CAUSE_OTHER_STREAMS,
  MP_CAUSE_PENDING,
  MP_CAUSE_PRIVATE_POOLS, /* Up to here, the bytes were there but could not be used. */
  MP_CAUSE_LIVE,
  MP_CAUSE_LIMIT,
  MP_CAUSE_FOREIGN,
  MP_CAUSES
} mp_cause;

extern const char *const mp_cause_names[MP_CAUSES];

typedef struct {
  mp_cause cause;
  mp_cause largest_idle; /* one of the first four */
  size_t largest_idle_bytes;
  size_t shortfall; /* what would be missing with every idle byte recovered */
  size_t foreign;   /* what other processes and CUDA hold */
} mp_diagnosis;

/* `step_need` is the most that the whole step would have had live on the device, or 0 if that is unknown. */
mp_diagnosis mp_diagnose(const mp_oom_info *oom, size_t capacity, size_t step_need);
