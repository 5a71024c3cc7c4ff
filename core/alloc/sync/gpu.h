/* A device as the driver knows it. Every driver call of an open device goes through here, to be timed and to have a
 * sticky error noticed. */
#pragma once

#include "alloc/blocks/cache.h"
#include "device/driver.h"

/* Under no lock: each member is constant or atomic. */
typedef struct mp_gpu {
  mp_cache *cache;
  mp_driver *driver;
  int ordinal;
  size_t capacity, granularity;
  bool unseen_captures; /* see moonpool_host */
  _Atomic int64_t driver_calls, driver_ns, host_waits;

  /* The capture gate; see gate.h. */
  atomic_int captures;      /* declared by the host */
  atomic_int *all_captures; /* the same, on all devices */
  atomic_int undeclared;    /* streams that have a capture_route */
  atomic_int excluders;     /* threads making calls that a capture forbids */
  atomic_int host_frees;    /* threads in a pool's own free function */

  mp_card card;
} mp_gpu;

#define MP_DRIVE(gpu, call, ...)                                                                     \
  __extension__({                                                                                    \
    MP_ASSERT(mp_holds_none_from(MP_POLICY_LOCK));                                                   \
    int64_t began_ns = mp_now_ns();                                                                  \
    mp_call_ended(gpu, began_ns, (gpu)->driver->call((gpu)->driver, (gpu)->ordinal, ##__VA_ARGS__)); \
  })

/* For a call that neither waits nor changes memory. Two readings of the clock would cost as much as it does. */
#define MP_DRIVE_UNTIMED(gpu, call, ...)                                                     \
  __extension__({                                                                            \
    MP_ASSERT(mp_holds_none_from(MP_POLICY_LOCK));                                           \
    mp_note_outcome(gpu, (gpu)->driver->call((gpu)->driver, (gpu)->ordinal, ##__VA_ARGS__)); \
  })

/* For the calls that statistics count. */
#define MP_DRIVE_COUNTED(gpu, ...) \
  __extension__({                  \
    (gpu)->driver_calls += 1;      \
    MP_DRIVE(gpu, __VA_ARGS__);    \
  })

mp_outcome mp_note_outcome(mp_gpu *gpu, mp_outcome outcome);
mp_outcome mp_call_ended(mp_gpu *gpu, int64_t began_ns, mp_outcome outcome);

/* Whether the device would have `headroom` bytes free after giving `size`. If the driver does not say, it would. */
bool mp_leaves_headroom(mp_gpu *gpu, size_t size, size_t headroom);

/* The public error code for a failed call, whose message is already set. */
int mp_driver_error(mp_outcome outcome);
