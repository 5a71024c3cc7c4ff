/* What the host has declared that a device's blocks hold, and the sums by kind that follow. */
#pragma once

#include "alloc/serve/attribution.h"
#include "history/copy.h"

/* Under the device lock. A live block that is marked MP_DECLARED has its place among the holdings. */
typedef struct {
  mp_cache *cache;
  moonpool_holding *holdings;
  size_t count;
  mp_census_facts facts;
} mp_census;

/* Takes the lock, and replaces the last census with this device's part of a new one. False without host memory. */
bool mp_adopt_census(mp_census *census, const moonpool_census *given);

/* The rest are under the device lock. */

/* NULL unless the block is live and declared. */
const moonpool_holding *mp_holding_of(const mp_census *census, const mp_block *block);

mp_census_facts mp_copy_census_facts(const mp_census *census);

/* Fills in the kinds of an OOM and the origin of its request, if there has been a census. */
void mp_sum_kinds(const mp_census *census, const mp_attribution *attribution, mp_oom_info *oom);
