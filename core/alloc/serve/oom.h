/* What is known of a request that ran out of memory, and the message that says it. */
#pragma once

#include "alloc/policy/hooks.h"
#include "alloc/serve/allocator.h"

typedef struct {
  mp_request request;
  mp_oom_info info;
  size_t pools_live, pools_idle; /* in private pools */
  mp_spill_refusal spill_refusal;
  size_t host_budget;
} mp_oom_report;

/* Under the device lock, and the slow-path lock, so that no bytes are on their way into a stitch. */
mp_oom_report mp_gather_oom(const mp_pools *pools, const mp_oom_question *question);

/* Hold no lock. Asks the host for a census, and adds the kinds and the trend. The request must have its stack. */
void mp_explain_oom(mp_device *device, mp_oom_info *oom);

/* `host` is its name, or NULL. */
void mp_describe_oom(const mp_oom_report *oom, const mp_memory *memory, const char *host, char *message, size_t room);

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
