/* A wake that does not fit has remedies like a request's, and then an OOM that is counted, logged and announced. */
#pragma once

#include "alloc/serve/oom.h"

/* Hold no lock. */
int mp_wake_region(moonpool *allocator, const char *name, mp_announcer *announce);
