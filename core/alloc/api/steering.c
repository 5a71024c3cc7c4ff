/* The public functions that steer an allocator: steps, limits, labels and backing. */
#include "alloc/api/lookup.h"
#include "alloc/policy/labels.h"
#include "alloc/serve/notify.h"
#include "alloc/serve/step.h"

int moonpool_step(moonpool *allocator) {
  MP_REQUIRE_USABLE(allocator);
  return mp_end_step(allocator);
}

static int set_limit(moonpool *allocator, int ordinal, mp_limit limit) {
  MP_OPEN(allocator, ordinal);
  mp_ledger *ledger = &device->cache.ledger;
  mp_lock(&device->cache);
  ledger->host_limit = mp_resolve_limit(limit, device->gpu.capacity);
  mp_ring_push(&ledger->ring, MP_EVENT_LIMIT, 0, ledger->host_limit, 0);
  mp_unlock(&device->cache);
  return MOONPOOL_OK;
}

int moonpool_set_limit(moonpool *allocator, int ordinal, size_t bytes) {
  return set_limit(allocator, ordinal, (mp_limit){bytes, 1});
}

int moonpool_set_limit_fraction(moonpool *allocator, int ordinal, double fraction) {
  if (!(fraction >= 0 && fraction <= 1)) return MP_MISUSE("a memory fraction is from 0 to 1, not %g", fraction);
  return set_limit(allocator, ordinal, (mp_limit){SIZE_MAX, fraction});
}

int moonpool_set_phase(moonpool *allocator, const char *phase) {
  MP_REQUIRE_USABLE(allocator);
  int status = mp_set_phase(&allocator->policy, phase);
  if (!status) mp_notify(allocator, &(mp_notice){MP_ON_PHASE});
  return status;
}

int moonpool_set_tag(moonpool *allocator, const char *tag) {
  MP_REQUIRE_USABLE(allocator);
  return mp_set_tag(&allocator->policy, tag);
}

int moonpool_require_plain(moonpool *allocator, int required) {
  MP_REQUIRE_USABLE(allocator);
  mp_policy_state *state = &allocator->policy;
  mp_lock_policy(state);
  if (state->plain != !!required) mp_clear_memos(state);
  state->plain = required;
  mp_log_mark_on_all(state, MP_EVENT_REQUIRE_PLAIN, state->plain);
  mp_unlock_policy(state);
  return MOONPOOL_OK;
}

int moonpool_set_max_split(moonpool *allocator, size_t bytes) {
  MP_REQUIRE_USABLE(allocator);
  mp_policy_state *state = &allocator->policy;
  bytes = bytes > MP_SIZE_MAX ? 0 : bytes;
  mp_lock_policy(state);
  if (state->max_split != bytes) mp_clear_memos(state);
  state->max_split = bytes;
  mp_log_mark_on_all(state, MP_EVENT_MAX_SPLIT, bytes);
  mp_unlock_policy(state);
  return MOONPOOL_OK;
}

int moonpool_enable_peer(moonpool *allocator, int ordinal, int peer) {
  MP_OPEN(allocator, ordinal);
  if (peer < 0 || peer >= allocator->driver->device_count) return MP_MISUSE("there is no device %d", peer);
  uint64_t bit = 1ULL << peer;
  mp_outcome outcome = MP_DRIVER_OK;
  bool reachable = peer == ordinal;
  if (!reachable) outcome = MP_DRIVE(&device->gpu, serves_peer, peer, &reachable);
  if (outcome) return mp_driver_error(outcome);
  if (!reachable) return MP_MISUSE("device %d cannot reach the memory of device %d", peer, ordinal);
  mp_lock_slow_path(&device->slow_path);
  if (!(device->backing.users & bit)) outcome = mp_pools_set_access(&device->pools, bit);
  if (!outcome) device->backing.users |= bit;
  mp_unlock_slow_path(&device->slow_path);
  return outcome ? mp_driver_error(outcome) : MOONPOOL_OK;
}

int moonpool_declare_stream(moonpool *allocator, int ordinal, void *stream, int kind) {
  MP_OPEN(allocator, ordinal);
  if ((unsigned)kind > MOONPOOL_STREAM_CAPTURED) return MP_MISUSE("%d is no kind of stream", kind);
  if ((uintptr_t)stream == MP_STREAM_PER_THREAD) return MP_MISUSE("a thread's own stream ends with the thread");
  mp_lock(&device->cache);
  bool declared = mp_declare_stream(&device->streams, mp_stream_key(stream), kind);
  mp_unlock(&device->cache);
  return declared ? MOONPOOL_OK : MP_NO_HOST_MEMORY();
}
