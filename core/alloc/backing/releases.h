/* Deferred releases: the driver calls that give memory back. They are queued under the device lock, in the step that
 * takes the memory off the books, and made after it. One that fails stays queued, so nothing is lost. */
#pragma once

#include "alloc/sync/slow_path.h"
#include "support/array.h"

/* A driver call that gives something back. */
typedef struct {
  enum {
    MP_FREE,
    MP_UNMAP,
    MP_RELEASE_PAGE,
    MP_UNRESERVE,
    MP_RETURN /* a segment, to the host */,
    MP_DESTROY_BACKUP
  } call;
  uint64_t what;
  size_t size; /* 0 for host memory */
} mp_release_call;

/* What all the arenas of a device share. Under the slow-path lock, as is each function here. */
typedef struct {
  mp_slow_path *slow_path;
  mp_gpu *gpu;
  MP_ARRAY(mp_release_call) releases;
  size_t promised_releases; /* Room is kept for these, for a region that is between two steps of sleeping or waking. */
  uint32_t releases_epoch;  /* They wait until this is settled. */
  size_t awaited_bytes;     /* that threads have asked a pool's own source for, and not yet got */
  size_t range_count;
  size_t host_budget;           /* the bound on host pages */
  bool has_mapped, has_refused; /* the driver, ever: a page; and addresses or a mapping */
  bool mapping_refused;         /* It has never mapped a page and says that it cannot, so it is not asked again. */
  atomic_bool chose_plain; /* at the default pool's last growth that the host left free; read without the lock too */
  _Atomic uint64_t users;  /* a bit for each device that may use the pages; read without the lock too */
} mp_backing;

static inline bool mp_has_peers(const mp_backing *backing) { return backing->users != 1ULL << backing->gpu->ordinal; }

/* False if there is no host memory. */
static inline bool mp_make_room_for_releases(mp_backing *backing, size_t count) {
  return MP_MAKE_ROOM(&backing->releases, backing->promised_releases + count);
}

/* There must be room. `epoch` is when the memory was last in use, or 0. */
void mp_defer_release(mp_backing *backing, mp_release_call release, uint32_t epoch);

/* With captures excluded, and no lock: waits for the device if it must, and makes the calls. If the time runs out they
 * stay queued. */
int mp_flush_releases(mp_backing *backing, int64_t timeout_us);

/* For a device that has been synchronised and is being destroyed: a call that fails holds up no other. */
void mp_flush_last_releases(mp_backing *backing);

/* The device memory that queued releases have yet to give back. */
size_t mp_deferred_bytes(const mp_backing *backing);
