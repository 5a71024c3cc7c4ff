/* Finding out who else holds a card's memory. Hold no lock. */
#pragma once

#include "alloc/serve/allocator.h"

/* It makes no call to CUDA. */
mp_holders mp_find_holders(mp_device *device);

/* The same, for a job that may catch one OOM after another. `foreign` is all that others and CUDA hold. */
mp_holders mp_recall_holders(mp_device *device, size_t foreign);
