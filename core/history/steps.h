/* A small record of each step, which outlives the ring. */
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
