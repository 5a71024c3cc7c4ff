/* Telling those who watch, the policy's observers and the host's, and then doing the work that they defer. Hold no
 * lock. */
#pragma once

#include "alloc/serve/allocator.h"
#include "alloc/serve/oom.h"

/* After an OOM it leaves the thread's error message set. */
void mp_announce(moonpool *allocator, const mp_miss_report *report);

/* It leaves the thread's error message as it was. */
void mp_notify(moonpool *allocator, const mp_notice *notice);

/* `dump_path`, unless it is NULL, has room for PATH_MAX, and gets that of a dump that was waited for and written. */
void mp_do_deferred_work(moonpool *allocator, const mp_deferred_work *deferred, char *dump_path);
