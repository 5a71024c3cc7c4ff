/* Reading the neighbours' standings, and bounding what they say. */
#include "alloc/serve/survey.h"

#include <stdlib.h>

enum { LONGEST_TIMEOUT_US = 1000000 };

static int most_idle_first(const void *left, const void *right) {
  const mp_standing *a = &((const mp_neighbour *)left)->standing, *b = &((const mp_neighbour *)right)->standing;
  return (a->releasable < b->releasable) - (a->releasable > b->releasable);
}

/* What is free is read first. Bytes that are given to another after that show as a claim. */
void mp_take_survey(mp_device *device, mp_survey_terms terms, mp_survey *out) {
  MP_ASSERT(mp_holds_none_from(MP_OPEN_LOCK));
  if (MP_DRIVE(&device->gpu, available, &out->free)) out->free = 0;
  mp_lock(&device->cache);
  out->reserved = mp_reserved_bytes(&device->cache.ledger);
  out->live = mp_live_bytes(&device->streams);
  mp_unlock(&device->cache);
  mp_neighbours *neighbours = device->allocator->neighbours;
  int64_t timeout_us = (int64_t)mp_min(LONGEST_TIMEOUT_US, (size_t)terms.timeout_us);
  out->count = neighbours->find(neighbours, &device->gpu.card, terms.wanted, timeout_us, terms.watch, out->jobs);
  out->spare = 0;
  for (size_t at = 0; at < out->count; at++) {
    mp_standing *said = &out->jobs[at].standing;
    said->reserved = mp_min(said->reserved, device->gpu.capacity);
    said->spare = said->gives ? mp_min(said->spare, said->reserved) : 0;
    if (terms.is_patient) said->spare = mp_excess(said->spare, said->for_step);
    out->spare += said->spare;
  }
  qsort(out->jobs, out->count, sizeof *out->jobs, most_idle_first);
}
