/* The allocator's locks, and their order. A debug build checks the order, and knows which locks a thread holds. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "support/debug.h"

/* A thread takes a lock only if it holds none of that rank or a later one. */
typedef enum {
  MP_OPEN_LOCK,
  MP_SLOW_PATH_LOCK,
  MP_ROUTES_LOCK,
  MP_POLICY_LOCK,
  MP_DEVICE_LOCK,
  MP_RUN_LOCK,
  MP_NAMES_LOCK,
  MP_LOCK_RANKS
} mp_lock_rank;

/* Kept only in debug builds, and so these are for assertions alone. */
extern _Thread_local const void *mp_held_locks[MP_LOCK_RANKS];
bool mp_holds_none_from(mp_lock_rank rank);
MP_HOT bool mp_holds(mp_lock_rank rank, const void *lock) { return mp_held_locks[rank] == lock; }

MP_HOT void mp_note_locked(mp_lock_rank rank, const void *lock) {
  MP_ASSERT(mp_holds_none_from(rank));
  if (MP_DEBUGGING) mp_held_locks[rank] = lock;
}

MP_HOT void mp_note_unlocked(mp_lock_rank rank, const void *lock) {
  MP_ASSERT(mp_holds(rank, lock));
  if (MP_DEBUGGING) mp_held_locks[rank] = NULL;
}

static inline void mp_mutex_lock(pthread_mutex_t *mutex, mp_lock_rank rank) {
  mp_note_locked(rank, mutex);
  pthread_mutex_lock(mutex);
}

static inline void mp_mutex_unlock(pthread_mutex_t *mutex, mp_lock_rank rank) {
  mp_note_unlocked(rank, mutex);
  pthread_mutex_unlock(mutex);
}

/* For a lock that is held for nanoseconds, and never across a call that can block. So a waiter spins and then naps, and
 * unlocking is a plain store with nobody to wake. */
typedef atomic_int mp_spinlock;

void mp_spin_contended(mp_spinlock *lock);

MP_HOT bool mp_spin_exchange(mp_spinlock *lock) { return !atomic_exchange_explicit(lock, 1, memory_order_acquire); }

MP_HOT bool mp_spin_try(mp_spinlock *lock, mp_lock_rank rank) {
  bool taken = mp_spin_exchange(lock);
  if (taken) mp_note_locked(rank, lock);
  return taken;
}

MP_HOT void mp_spin_lock(mp_spinlock *lock, mp_lock_rank rank) {
  mp_note_locked(rank, lock);
  if (MP_UNLIKELY(!mp_spin_exchange(lock))) mp_spin_contended(lock);
}

MP_HOT void mp_spin_unlock(mp_spinlock *lock, mp_lock_rank rank) {
  mp_note_unlocked(rank, lock);
  atomic_store_explicit(lock, 0, memory_order_release);
}
