/* Serving a request from host pages: in part, as a remedy, or wholly, where the policy has placed it there.
 *
 * Host pages belong to heaps of their own, which no other request searches. So they serve only while the device cannot.
 * A block that lies on both sides is a stitch, with the device's pages first. */
#pragma once

#include "alloc/serve/allocator.h"

/* These need the slow-path lock. They leave `address` 0 if they cannot, which is no error. */

/* It puts the reason for that in `oom`. */
int mp_spill(mp_device *device, const mp_recipe *recipe, mp_oom_question *oom, uintptr_t *address);

int mp_place_on_host(mp_device *device, const mp_recipe *recipe, const mp_miss *miss, uintptr_t *address);

/* Under the lock: the same request, for the host heap beside its own. False if there is no host memory. */
bool mp_recipe_on_host(mp_pools *pools, const mp_recipe *recipe, mp_recipe *out);
