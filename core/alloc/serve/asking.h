/* The side of a job that asks its neighbours for memory. */
#pragma once

#include "alloc/serve/allocator.h"

/* One request's or wake's dealings with them. It begins as zeros, with its device. */
typedef struct mp_asking {
  mp_device *device;
  int64_t since_ns;      /* of its first ask */
  int64_t wait_us;       /* from then */
  size_t lacks;          /* on the card, as last seen */
  bool is_under_way;     /* The last ask has found room, or this job has freed memory. If that fails, it goes on. */
  bool has_had_last_ask; /* the one that the policy's `ask_wait` is for */
  int false_alarms;      /* refusals while enough seemed free */
  size_t claim_count;
  int claims[MP_MOST_NEIGHBOURS];
  mp_interrupt_watch watch;
} mp_asking;

/* Hold no lock. Tries to have `bytes` of the card free, and sets `is_under_way`. It fails only at Ctrl-C, as an OOM
 * that is not announced: the host's callbacks would swallow the interrupt. */
int mp_ask_neighbours(mp_asking *asking, size_t bytes);

/* True the first time, if the policy wants an ask before a failure. It sets the wait for that. */
bool mp_plan_last_ask(mp_asking *asking);

/* Lets those that have given grow again. */
void mp_end_asking(mp_asking *asking);

#define MP_ASKING(name, device) mp_asking name __attribute__((cleanup(mp_end_asking))) = {device}
