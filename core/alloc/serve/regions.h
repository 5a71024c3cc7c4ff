/* Putting a region to sleep, and waking it, on all devices or on none. Hold no lock. */
#pragma once

#include "alloc/serve/allocator.h"

int mp_sleep_region(moonpool *allocator, const char *name, bool keep);

/* From an offer to the next wake the program does not use the region, so a neighbour's ask may put it to sleep. */
int mp_offer_region(moonpool *allocator, const char *name, bool keep);
int mp_sleep_offered_region(moonpool *allocator, const char *name);
void mp_withdraw_offer(moonpool *allocator, mp_region *region);

/* The device that a wake last tried, and what it wanted there. */
typedef struct {
  mp_device *device;
  size_t bytes;
  bool by_limit;
} mp_shortage;

/* One attempt, for wake.h. */
int mp_try_to_wake(moonpool *allocator, mp_region *region, const char *name, mp_shortage *last);
