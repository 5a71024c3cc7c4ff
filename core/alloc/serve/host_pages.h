/* A device's host pages: whether it can have any, their budget, the headroom, and when idle ones go back. */
#pragma once

#include "alloc/serve/allocator.h"

/* With the slow-path lock. The first call makes a page to find out, and says so on standard error if it cannot. */
bool mp_has_host_pages(mp_device *device);

/* With the slow-path lock: brings the backing's budget up to date with the policy, and gives it. */
size_t mp_update_host_budget(mp_device *device);

/* With the slow-path lock: the bytes of the device that growth leaves free, where a request could spill instead. */
size_t mp_headroom(const mp_device *device);

/* With the slow-path lock, and captures excluded. */
int mp_release_idle_host_pages(mp_device *device, int64_t timeout_us);

/* Under the lock, for a block that has just been handed out. Gives its bytes in host pages. */
size_t mp_note_host_bytes(mp_device *device, uintptr_t address, bool was_spilled);

/* With the slow-path lock, at the end of a step: idle host pages go back if the step used none. */
void mp_age_host_pages(mp_device *device);

/* For a job without steps. Under the lock, for each request: true if mp_expire_host_pages() is due, with no lock. */
bool mp_count_down_host_pages(mp_device *device);
void mp_expire_host_pages(mp_device *device, mp_stream *asking);
