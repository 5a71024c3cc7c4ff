/* Telling those who watch, the policy's observers and the host's, and then doing the work that they defer. Hold no
 * lock. */
#pragma once

#include "alloc/serve/allocator.h"
#include "alloc/serve/oom.h"

/* What a miss has to tell, gathered at one moment and told when it holds no lock. */
typedef struct {
  mp_notice_kind kind; /* a watermark, a spill, an OOM, or MP_NOTICES if there is nothing */
  mp_memory memory;
  mp_oom_report oom; /* For a spill it has only the request and the budget. */
  uintptr_t address;
  size_t spilled;
} mp_miss_report;

/* After an OOM it leaves the thread's error message set. */
void mp_announce(moonpool *allocator, const mp_miss_report *report);

/* It leaves the thread's error message as it was. */
void mp_notify(moonpool *allocator, const mp_notice *notice);

void mp_do_deferred_work(moonpool *allocator, const mp_deferred_work *deferred);
