/* The part of a device that the hot path touches, and the device lock. */
#pragma once

#include "alloc/base/ledger.h"
#include "alloc/blocks/heap.h"
#include "alloc/blocks/memo.h"
#include "alloc/blocks/table.h"
#include "support/array.h"
#include "support/lock.h"

typedef MP_ARRAY(mp_hole) mp_hole_list;

/* How streams share idle memory at the moment; see streams/borrow.h. */
typedef struct {
  size_t least_turn_bytes; /* A heap that holds so many ends a turn when it comes to rest. SIZE_MAX for none. */
  mp_heap *ended_turn;     /* the common heap of one that has, until the next request */
  uint32_t turns_to_skip, back_off;
  bool gpu_is_behind; /* The last fence had not completed when it was asked about. */
  bool keeps_apart;   /* as the policy last answered */
  bool joins_common;  /* That, while the GPU keeps up; see holes.h. */
  bool spares_busy_streams;
  bool needs_lasting; /* Only streams that last can lend. */
} mp_sharing;

/* Under the device lock. What a cache hit needs comes first. */
typedef struct {
  mp_spinlock lock;
  uint32_t slow_path_reasons; /* routes and pending blocks, and one each for a capture, a turn and a lost context */
  uint32_t labels;            /* see policy/labels.h */
  uint32_t epoch;             /* see sync/fence.h */
  bool wants_stacks;
  mp_memo memo;
  mp_block_table table;
  size_t oversize;
  mp_sharing sharing;
  mp_ledger ledger;

  uint32_t settled_epoch; /* It changes only under the slow-path lock too, so either is enough to read it. */
  atomic_bool in_capture; /* on this device or a peer; read without the lock too */
  mp_block_list scratch;
  mp_hole_list holes;
} mp_cache;

/* For zeroed memory. False without host memory; it must be destroyed either way. */
bool mp_cache_init(mp_cache *cache, int ordinal);
void mp_cache_destroy(mp_cache *cache);

MP_HOT bool mp_try_lock(mp_cache *cache) { return mp_spin_try(&cache->lock, MP_DEVICE_LOCK); }
static inline void mp_lock(mp_cache *cache) { mp_spin_lock(&cache->lock, MP_DEVICE_LOCK); }
static inline void mp_unlock(mp_cache *cache) { mp_spin_unlock(&cache->lock, MP_DEVICE_LOCK); }

/* For assertions. */
MP_HOT bool mp_holds_lock(const mp_cache *cache) { return mp_holds(MP_DEVICE_LOCK, &cache->lock); }

void mp_track_event(const mp_cache *cache, mp_action action, uintptr_t address, size_t size, const mp_heap *heap);

/* Under the lock: an event of a block or a segment goes into the ring, and to the host's tracker. */
MP_HOT void mp_log_event(mp_cache *cache, mp_action action, uintptr_t address, size_t size, const mp_heap *heap) {
  MP_ASSERT(mp_holds_lock(cache));
  mp_ring_push(&cache->ledger.ring, action, address, size, heap->stream_index);
  if (MP_UNLIKELY(cache->ledger.tracker.call)) mp_track_event(cache, action, address, size, heap);
}

/* These take the lock. A mark is an event of no block, such as a step. */
void mp_log_mark(mp_cache *cache, mp_action action, uint64_t value);

/* A lost context outranks any other failure, even one that came first. */
int mp_unless_lost(mp_cache *cache, int status);
