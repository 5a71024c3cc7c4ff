/* The thread that calls a policy's on_tick. Hold no lock. */
#pragma once

#include "alloc/serve/allocator.h"

/* For an allocator that is never destroyed. */
bool mp_ticker_start(moonpool *allocator);

/* Calls on_tick, if that is due. Gives when it is due next, on the run's clock, or MP_FOREVER. */
int64_t mp_ticker_tick(moonpool *allocator);

/* For when the policy has been replaced. */
void mp_ticker_reschedule(mp_ticker *ticker);

/* Waits a while for a tick that is under way, and for the host's metrics function, which that may be in. */
void mp_ticker_await(mp_ticker *ticker);

/* The same, and no other tick begins. */
void mp_ticker_stop(mp_ticker *ticker);
