/* What a device counts and logs, and the limits that it is held to. All under the device lock. */
#pragma once

#include "alloc/base/stats.h"
#include "history/oom.h"
#include "history/ring.h"
#include "history/steps.h"
#include "moonpool.h"

/* The host's function that hears of each event. */
typedef struct {
  moonpool_tracker_fn *call;
  void *context;
} mp_tracker;

typedef struct {
  int64_t retries, ooms, syncs, device_allocs, device_frees, spills;
} mp_counts;

typedef struct {
  mp_tracker tracker; /* The hot path touches the first three. */
  mp_ring ring;
  mp_stats stats;

  int ordinal;
  mp_counts counts;
  size_t stitched_bytes, borrows;  /* ever */
  size_t peak_live;                /* up to the last step */
  size_t step_peak, tick_peak;     /* up to when the gauge that they share was last reset */
  size_t taken_peak;               /* likewise, for moonpool_take_peak */
  size_t host_limit, policy_limit; /* SIZE_MAX for none */
  size_t host_bytes, asleep_bytes; /* what is reserved, but not on the device */
  size_t peak_host_live;
  mp_oom_info last_oom;
  mp_step_log steps;
  char lost[256]; /* the sticky error, once there has been one */
} mp_ledger;

static inline size_t mp_limit_bytes(const mp_ledger *ledger) {
  return mp_min(ledger->host_limit, ledger->policy_limit);
}

/* On the device itself. */
static inline size_t mp_reserved_bytes(const mp_ledger *ledger) {
  return mp_current_bytes(&ledger->stats, MP_RESERVED) - ledger->host_bytes - ledger->asleep_bytes;
}

/* The most active bytes since the last step. */
size_t mp_step_peak(const mp_ledger *ledger);
size_t mp_peak_live(const mp_ledger *ledger); /* ever */
void mp_begin_step(mp_ledger *ledger);

/* Gives the same since the last tick. */
size_t mp_begin_tick(mp_ledger *ledger);

/* Gives the same since it was last called. */
size_t mp_take_peak(mp_ledger *ledger);

/* Fails if the context is lost. */
int mp_require_context(const mp_ledger *ledger);

/* `event` has all but its size, device and action. */
void mp_tell_tracker(const mp_ledger *ledger, mp_action action, moonpool_event event);
