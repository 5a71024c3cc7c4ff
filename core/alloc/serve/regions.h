/* Putting a region to sleep, and waking it, on all devices or on none. Hold no lock. */
#pragma once

#include "alloc/serve/oom.h"

int mp_sleep_region(moonpool *allocator, const char *name, bool keep);
int mp_wake_region(moonpool *allocator, const char *name, mp_announcer *announce);
