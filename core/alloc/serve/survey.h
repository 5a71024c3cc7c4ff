/* A card at one moment, as a job that wants memory sees it. */
#pragma once

#include "alloc/serve/allocator.h"

typedef struct {
  size_t free, reserved, live; /* The last two are this job's. */
  size_t count, spare;
  mp_neighbour jobs[MP_MOST_NEIGHBOURS]; /* those with the most idle first */
} mp_survey;

typedef struct {
  size_t wanted;   /* as for `find` in neighbours.h */
  bool is_patient; /* It counts nothing as spare that a neighbour's step needs. */
  int64_t timeout_us;
  const mp_interrupt_watch *watch;
} mp_survey_terms;

/* Hold no lock. The allocator must have neighbours. */
void mp_take_survey(mp_device *device, mp_survey_terms terms, mp_survey *out);

#define MP_EACH_JOB(job, survey) \
  for (const mp_neighbour *job = (survey)->jobs; job < (survey)->jobs + (survey)->count; job++)
