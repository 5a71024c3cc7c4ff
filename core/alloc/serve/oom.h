/* Gathering the facts of a request that ran out of memory, and the plain start of its message. */
#pragma once

#include "alloc/policy/explainer.h"
#include "alloc/serve/allocator.h"

/* Under the device lock, and the slow-path lock, so that no bytes are on their way into a stitch. */
mp_oom_report mp_gather_oom(const mp_pools *pools, const mp_oom_question *question);

/* Hold no lock. Asks the host for a census, and the explainer for all but PyTorch's own sentences. The request must
 * have its stack. */
void mp_explain_oom(mp_device *device, const mp_oom_report *oom, const mp_memory *memory, char message[MP_ERROR_CHARS]);

/* The first sentences alone. Programs match them, so they are PyTorch's to the letter. */
void mp_describe_refusal(size_t size, int device, size_t capacity, size_t free_bytes, char *text, size_t room);

/* What a miss has to tell, gathered at one moment and told when it holds no lock. */
typedef struct {
  mp_notice_kind kind; /* a watermark, a spill, an OOM, or MP_NOTICES if there is nothing */
  mp_memory memory;
  mp_oom_report oom; /* For a spill it has only the request and the budget. */
  uintptr_t address;
  size_t spilled;
} mp_miss_report;

/* mp_announce(). A wake is handed it, since an observer that it tells may itself ask for a wake. */
typedef void mp_announcer(moonpool *allocator, const mp_miss_report *report);
