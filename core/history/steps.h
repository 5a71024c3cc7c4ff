/* A small record of each step, which outlives the ring, and the pattern that a request makes beside them. */
#pragma once

#include "support/base.h"

enum { MP_STEP_RECORDS = 256 };

/* It stands for all the steps since the record before it. */
typedef struct {
  int64_t step; /* the steps that had ended */
  size_t floor; /* what was live then */
  size_t peak;
  size_t swing; /* the most that one of those steps added to the floor before it; 0 for the first record */
} mp_step_record;

/* The first step and the latest have a record each. Those between share, more and more as the job goes on. */
typedef struct {
  mp_step_record records[MP_STEP_RECORDS];
  size_t count;
  size_t first_state; /* the optimiser state that had been declared when the first step ended */
} mp_step_log;

void mp_log_step(mp_step_log *log, int64_t step, size_t floor, size_t peak);

typedef enum { MP_PATTERN_FIRST_STEP, MP_PATTERN_STEADY, MP_PATTERN_GROWTH, MP_PATTERN_SPIKE, MP_PATTERNS } mp_pattern;

extern const char *const mp_pattern_names[MP_PATTERNS];

typedef struct {
  mp_pattern pattern;
  int64_t first_step;   /* of the first record */
  size_t growth;        /* how far the floor has risen since then */
  size_t swing;         /* what this step wants above its floor */
  size_t earlier_swing; /* the most that an earlier one did */
} mp_trend;

/* `needed` is what this step wants in all. `made_once` is what a first step adds to the floor for good, and
 * `later_state` what other optimisers have added since, which is no growth. */
mp_trend mp_trend_of(const mp_step_record *records, size_t count, size_t needed, size_t made_once, size_t later_state);
