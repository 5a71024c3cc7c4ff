/* Serving a miss with mapped pages: new ones at the open end, or idle and new ones stitched together. */
#pragma once

#include "alloc/backing/arena.h"

/* With the slow-path lock, captures excluded, no releases queued and no lock. MOONPOOL_ERROR_OOM comes with a refusal
 * and no message. A failure leaves things as they were. */
int mp_grow_mapped(const mp_recipe *recipe, const mp_growth *growth, mp_refusal *refusal, uintptr_t *address);

/* The same, to add `size` idle bytes at a heap's open end. */
int mp_add_idle_pages(mp_heap *heap, size_t size, size_t page);
