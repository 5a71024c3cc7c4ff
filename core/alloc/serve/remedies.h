/* The remedies that a policy can name when the driver or the limit refuses memory. */
#pragma once

#include "alloc/serve/allocator.h"

/* Under the slow-path lock. Success says only that nothing went wrong; the caller looks for the memory again. */
int mp_apply_remedy(mp_device *device, const mp_recipe *recipe, const mp_oom_question *oom, mp_remedy remedy);

/* Hold no lock: the remedy "host", for what is no request. */
void mp_appeal_to_host(mp_device *device, size_t bytes);
