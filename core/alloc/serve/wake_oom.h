/* A wake that does not fit is an OOM like a request's: it is counted, logged, explained and announced. */
#pragma once

#include "alloc/serve/oom.h"

/* Hold no lock. Gives the error. */
int mp_fail_to_wake(mp_device *device, size_t bytes, mp_announcer *announce);
