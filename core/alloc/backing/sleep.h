/* Taking the pages from under an arena's addresses, and putting others there. The arena must be closed. Each needs the
 * slow-path lock, and no lock. */
#pragma once

#include "alloc/backing/arena.h"

/* With captures excluded and the device idle: copies its mapped segments to the host. After a failure the backups that
 * were made are still to be dropped. */
int mp_back_up_arena(mp_arena *arena);

/* How many releases the next two may queue. The caller makes room for them, so that neither can fail. */
size_t mp_count_sleep_releases(const mp_arena *arena);

void mp_drop_backups(mp_arena *arena);

/* Queues the releases of all its pages, on which no work may be left. Gives their bytes. */
size_t mp_put_arena_to_sleep(mp_arena *arena);

/* With captures excluded and no releases queued: makes and maps new pages, and fills them from the backups, which it
 * keeps. A failure leaves it asleep. MOONPOOL_ERROR_OOM has no message. */
int mp_wake_arena(mp_arena *arena);

/* With either lock: the bytes of its pages, in host memory or on the device. */
size_t mp_page_bytes(const mp_arena *arena, bool on_host);
