/* The side of a job that its neighbours ask. Hold no lock for any of these. */
#pragma once

#include "alloc/serve/allocator.h"

#define MP_QUIET_NS 1000000000 /* A job that makes no request for so long is taken to have stopped working. */
#define MP_REST_NS 2000000000

/* It takes only the device lock. `wanted` is as for `find` in neighbours.h. */
mp_standing mp_standing_of(mp_device *device, size_t wanted);

/* Gives what the policy agrees to, unless that cannot be enough. If any bytes go, it sets a claim. */
mp_given mp_give(mp_device *device, const mp_ask *ask, int64_t *claim);
void mp_end_claim(mp_device *device, int64_t claim);

static inline bool mp_is_claimed(const mp_device *device) {
  int64_t until_ns = device->dealings.claimed_until_ns;
  return until_ns && mp_now_ns() < until_ns;
}

/* Before growing: waits a while for an asker to take what it was given. */
void mp_await_claim(const mp_device *device);

/* As a step ends, with the most that it had live. */
void mp_note_step_need(mp_device *device, size_t peak);
