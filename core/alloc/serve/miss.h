/* A request that the hot path could not serve: it searches again, grows, and tries remedies until it must give up. */
#pragma once

#include "alloc/serve/notify.h"

/* Hold no lock. The recipe's pool must be pinned. `report` is for mp_announce(), unless this was a cache hit. */
int mp_serve(mp_device *device, const mp_recipe *recipe, uintptr_t *address, mp_miss_report *report);

/* Counts and describes the failure of a request that no device could hold. */
int mp_refuse_absurd(mp_device *device, size_t size);

/* Before mp_serve(), for a recipe that prefers the host. It leaves `address` 0 if the device must serve it after all.
 */
int mp_serve_on_host(mp_device *device, const mp_recipe *recipe, uintptr_t *address);
