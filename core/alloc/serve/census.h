/* What the host has declared that a device's blocks hold, and a tally of the live ones. */
#pragma once

#include "alloc/policy/explainer.h"
#include "alloc/serve/attribution.h"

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

/* For the latest OOM of this size. False without host memory. `tally` starts as zeros, and must be destroyed. */
bool mp_tally_live(const mp_census *census, const mp_attribution *attribution, size_t request_size,
                   mp_live_tally *tally);

/* This needs no lock. */
void mp_destroy_tally(mp_live_tally *tally);
