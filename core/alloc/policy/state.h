/* What the policy lock guards, and a device as the policy sees it. */
#pragma once

#include "alloc/policy/hooks.h"
#include "alloc/policy/names.h"
#include "alloc/streams/pools.h"

enum { MP_MOST_OOM_OBSERVERS = 32 };

typedef struct {
  moonpool_oom_fn *call;
  void *context;
} mp_oom_observer;

/* The host's functions. They are copied out, and called under no lock. */
typedef struct {
  moonpool_reclaim_fn *reclaim;
  moonpool_metrics_fn *metrics;
  void *reclaim_context, *metrics_context;
  mp_oom_observer oom_observers[MP_MOST_OOM_OBSERVERS];
  size_t oom_observer_count;
} mp_callbacks;

/* One for the whole allocator. Under the policy lock; the atomic members are read without it too. */
typedef struct {
  pthread_mutex_t lock;
  mp_policy *policy;            /* or NULL, for the core's own answers */
  struct mp_policy_view *views; /* of the open devices */
  _Atomic int64_t faults;
  atomic_size_t max_split;  /* the host's limit on plain blocks that are split, or 0 */
  atomic_bool plain;        /* the host forbids mapped pages */
  bool host_reads_settings; /* and so says itself whether the environment forbids mapped pages */
  bool abandoned;           /* in the child of a fork, where the lock may never be let go */
  mp_callbacks callbacks;

  uint32_t tagged_threads; /* A thread counts for its tag, and for each region that it is in. */
  mp_name *phase_name;
  _Atomic uint32_t phase; /* its id */
  pthread_key_t tag_key, region_key;
  bool has_keys;
  mp_names names; /* under its own lock */
} mp_policy_state;

/* One for each device. Under the device lock, but for its place in the list. */
typedef struct mp_policy_view {
  mp_policy_state *state;
  mp_cache *cache;
  mp_gpu *gpu;
  mp_pools *pools;
  struct mp_policy_view *next;
  size_t max_pending;
  bool grow_reads_totals, has_gc_target, has_on_watermark; /* so that a miss works out no figure in vain */
  atomic_bool spills;                                      /* The policy has said so, or has asked for one. */
  _Atomic size_t headroom;                                 /* the policy's */
  atomic_bool gives;                                       /* It has that hook. */
  _Atomic int64_t ask_wait_us;                             /* negative if it does not ask */
  size_t watermark;                                        /* the most reserved that observers have been told of */
} mp_policy_view;

/* Gives the policy, which is good until the lock is let go. */
mp_policy *mp_lock_policy(mp_policy_state *state);

/* First it applies what the policy has asked for meanwhile. */
void mp_unlock_policy(mp_policy_state *state);

/* For assertions. */
static inline bool mp_holds_policy(const mp_policy_state *state) { return mp_holds(MP_POLICY_LOCK, &state->lock); }

/* Takes the lock. */
mp_callbacks mp_copy_callbacks(mp_policy_state *state);

/* The rest are under the policy lock. */

/* Brings the devices up to date with the policy's limits and settings. */
void mp_apply_policy_changes(mp_policy_state *state);

/* Enters a device that is being opened. */
void mp_add_view(mp_policy_view *view);

/* Forgets the answers of `round` and `split`. */
void mp_clear_memos(mp_policy_state *state);

void mp_log_mark_on_all(mp_policy_state *state, mp_action action, uint64_t value);
