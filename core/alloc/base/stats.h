/* The counters behind PyTorch's statistics, laid out for the hot path.
 *
 * A gauge is a count and a number of bytes, changed together. It stores its room below the peak in place of its value,
 * so that a change is one subtraction, and one test of signs tells whether any peak was passed. */
#pragma once

#include "moonpool.h"
#include "support/base.h"

typedef int64_t mp_amount __attribute__((vector_size(16)));
enum { MP_NUMBER, MP_BYTES };

/* MP_REQUESTED has no use for a count. That half holds the active bytes again, with a peak that steps and ticks reset
 * and the job cannot, for the policy. */
enum { MP_STEP_BYTES = MP_NUMBER };

typedef enum { MP_LARGE, MP_SMALL, MP_BOTH } mp_kind;

typedef enum {
  MP_ALLOCATED,
  MP_ACTIVE,
  MP_REQUESTED,
  MP_INACTIVE_SPLIT,
  MP_RESERVED,
  MP_OVERSIZE_BLOCKS,
  MP_OVERSIZE_SEGMENTS,
  MP_GAUGES
} mp_gauge;

typedef struct {
  mp_amount room[MP_GAUGES];  /* peak - current */
  mp_amount added[MP_GAUGES]; /* ever; not kept for MP_BOTH */
  mp_amount peak[MP_GAUGES];
  mp_amount added_at_reset[MP_GAUGES], current_at_reset[MP_GAUGES];
} mp_tally;

typedef struct {
  mp_tally of[MP_BOTH + 1];
} mp_stats;

MP_HOT mp_amount mp_amount_of(int64_t number, size_t bytes) { return (mp_amount){number, (int64_t)bytes}; }

/* Adds `change`, of which `rise` is the part that counts as allocated. The result goes to mp_stats_update_peaks(). */
MP_HOT mp_amount mp_stats_change(mp_stats *stats, mp_tally *own, mp_gauge gauge, mp_amount change, mp_amount rise) {
  own->added[gauge] += rise;
  return (own->room[gauge] -= change) | (stats->of[MP_BOTH].room[gauge] -= change);
}

MP_HOT mp_amount mp_stats_rise(mp_stats *stats, mp_tally *own, mp_gauge gauge, mp_amount amount) {
  return mp_stats_change(stats, own, gauge, amount, amount);
}

MP_HOT void mp_stats_fall(mp_stats *stats, mp_tally *own, mp_gauge gauge, mp_amount amount) {
  own->room[gauge] += amount;
  stats->of[MP_BOTH].room[gauge] += amount;
}

/* A change whose two halves may have either sign. */
MP_HOT mp_amount mp_stats_shift(mp_stats *stats, mp_tally *own, mp_gauge gauge, mp_amount change) {
  return mp_stats_change(stats, own, gauge, change, change & ~(change >> 63));
}

void mp_stats_raise_peaks(mp_stats *stats);

MP_HOT void mp_stats_update_peaks(mp_stats *stats, mp_amount rooms) {
  if (MP_UNLIKELY((rooms[MP_NUMBER] | rooms[MP_BYTES]) < 0)) mp_stats_raise_peaks(stats);
}

static inline mp_amount mp_current(const mp_tally *tally, mp_gauge gauge) {
  return tally->peak[gauge] - tally->room[gauge];
}

static inline size_t mp_current_bytes(const mp_stats *stats, mp_gauge gauge) {
  return (size_t)mp_current(&stats->of[MP_BOTH], gauge)[MP_BYTES];
}

/* The clock by which idle blocks age: allocations of one kind, ever. */
MP_HOT uint32_t mp_allocations(const mp_tally *tally) { return (uint32_t)tally->added[MP_ALLOCATED][MP_NUMBER]; }

void mp_stats_reset_peaks(mp_stats *stats);
void mp_stats_reset_step_peak(mp_stats *stats);
void mp_stats_reset_accumulated(mp_stats *stats);

/* Fills in the members of `out` that are gauges. */
void mp_stats_export(const mp_stats *stats, moonpool_stats *out);
