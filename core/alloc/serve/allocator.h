/* An allocator, and its devices. Each is a few parts, which the layers below declare. */
#pragma once

#include <limits.h>

#include "alloc/policy/file_writer.h"
#include "alloc/policy/neighbours.h"
#include "alloc/policy/state.h"
#include "alloc/serve/census.h"
#include "alloc/serve/run.h"
#include "alloc/streams/routes.h"
#include "support/clock.h"

/* See host_pages.h. */
typedef struct {
  /* Under the slow-path lock. */
  bool is_probed, is_supported, has_refused;
  size_t default_budget;
  uint32_t collections_to_put_off; /* of the host's garbage; see remedies.c */

  /* Under the device lock. */
  bool is_used;       /* in this step */
  uint32_t countdown; /* the requests until idle ones go back, after a spill */
  size_t live_before; /* what was live in them before it */
} mp_host_pages;

/* With its neighbours. Under no lock. */
typedef struct {
  /* See giving.h. */
  _Atomic int64_t claimed_until_ns;
  _Atomic uint64_t answers;
  _Atomic size_t step_need;                    /* about the most that a recent step has had live */
  _Atomic int64_t step_began_ns, step_took_ns; /* this step, and the last */
  _Atomic uint64_t allocations;                /* as last seen, */
  _Atomic int64_t worked_ns;                   /* and when they were first seen to be so many */

  /* See turns.h. */
  _Atomic size_t wanted; /* by a neighbour that waits */
  _Atomic int64_t wanted_until_ns, yields_since_ns;
  _Atomic int64_t rests_until_ns; /* after making way in vain */

  /* See asking.h. */
  _Atomic int64_t short_since_ns;
  _Atomic size_t lacks;
} mp_dealings;

/* See holders.h. Under the device lock. */
typedef struct {
  mp_holders holders;
  size_t foreign;
  int64_t good_until_ns;
} mp_last_holders;

typedef struct {
  mp_cache cache; /* first, for the hot path */
  mp_gpu gpu;
  mp_slow_path slow_path;
  mp_backing backing;
  mp_streams streams;
  mp_pools pools;
  mp_router router;
  mp_policy_view view;
  mp_attribution attribution;
  mp_census census;
  mp_host_pages host_pages;
  moonpool *allocator;
  mp_dealings dealings;
  mp_last_holders last_holders;
} mp_device;

/* See ticker.h. All under its mutex, which is never held with another. */
typedef struct {
  pthread_mutex_t mutex;
  pthread_cond_t changed;
  bool is_rescheduled, is_stopped;
  uint64_t begun, ended;
} mp_ticker;

enum { MP_HINTS = 4096 };

struct moonpool {
  /* Constant or atomic. */
  _Atomic(mp_device *) devices[MP_MAX_DEVICES]; /* each is opened by its first use, under the open lock */
  _Atomic uint8_t hints[MP_HINTS];              /* by address: the device that `free` tries first */
  mp_driver *driver;
  moonpool_host host;        /* set before any device is open */
  mp_neighbours *neighbours; /* likewise, or NULL */
  bool forked;
  atomic_int captures;       /* declared, on all devices */
  _Atomic uint64_t sequence; /* of files' names */
  _Atomic(mp_file_writer *) file_writer;
  _Atomic(mp_explainer *) explainer;

  pthread_mutex_t sleep_lock; /* One region sleeps or wakes at a time. */

  pthread_mutex_t open_lock;
  mp_history_settings history;

  mp_policy_state policy;

  mp_spinlock run_lock;
  mp_run run;
  char run_folder[PATH_MAX];
  _Atomic int64_t spec_clock_ns; /* 0 until a spec takes the run's clock in hand */

  mp_ticker ticker;
};

static inline int64_t mp_run_clock_ns(moonpool *allocator) {
  int64_t own_ns = allocator->spec_clock_ns;
  return own_ns ? own_ns : mp_now_ns();
}

/* Takes the lock. */
static inline size_t mp_reserved_on(mp_device *device) {
  mp_lock(&device->cache);
  size_t bytes = mp_reserved_bytes(&device->cache.ledger);
  mp_unlock(&device->cache);
  return bytes;
}

/* Opens a device of the driver's, unless it is open. */
int mp_open_device(moonpool *allocator, int ordinal);

/* For a device that has been synchronised, and that no other device's streams or threads need any more. */
void mp_close_device(mp_device *device);

/* The first half of that: it ends what refers to other devices. */
void mp_close_streams(mp_device *device);

/* The first open device from this number on, or NULL. */
mp_device *mp_next_device(moonpool *allocator, int ordinal);

#define MP_EACH_DEVICE(device, allocator)                        \
  for (mp_device *device = mp_next_device(allocator, 0); device; \
       device = mp_next_device(allocator, device->gpu.ordinal + 1))

/* NULL unless it is open. */
MP_HOT mp_device *mp_device_at(moonpool *allocator, unsigned ordinal) {
  return atomic_load_explicit(&allocator->devices[ordinal], memory_order_acquire);
}
