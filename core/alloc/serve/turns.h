/* A busy job's memory may be spare for only a moment, as a step ends or a region is offered. If a neighbour is waiting
 * for it, these stay there for a while. Hold no lock. */
#pragma once

#include "alloc/serve/allocator.h"

void mp_make_way_after_step(moonpool *allocator);
void mp_make_way_after_offer(moonpool *allocator);
