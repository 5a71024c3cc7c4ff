/* The remedies that a policy can name when the driver or the limit refuses memory. */
#pragma once

#include "alloc/serve/allocator.h"

/* Under the slow-path lock. Success says only that nothing went wrong; the caller looks for the memory again. */
int mp_apply_remedy(mp_device *device, const mp_recipe *recipe, mp_oom_question *oom, mp_remedy remedy);

/* With the slow-path lock. While a job spills, the remedy `host` may put off collecting the host's garbage. The first
 * makes up for that, and is false if there is nothing to make up for. The second hears of each spill. */
bool mp_collect_put_off_garbage(mp_device *device, mp_oom_question *oom);
void mp_note_spill(mp_device *device, const mp_oom_question *oom);

/* With the slow-path lock, before growing: lets a neighbour take what it was given. */
void mp_honour_claim(mp_device *device, const mp_oom_question *oom);

/* Hold no lock: the remedy "host", for what is no request. */
void mp_appeal_to_host(mp_device *device, size_t bytes);
