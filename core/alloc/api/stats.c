/* The public functions that read and reset statistics. */
#include "alloc/api/lookup.h"
#include "alloc/streams/away.h"

static int64_t or_none(size_t bytes) { return bytes > INT64_MAX ? -1 : (int64_t)bytes; }

static size_t largest_free_block(const mp_pools *pools) {
  size_t largest = 0;
  MP_EACH_POOL (pool, pools) {
    MP_EACH (heap, pool->arena.is_asleep ? NULL : pool->heaps) {
      if (heap->medium != MP_ON_HOST) largest = mp_max(largest, mp_index_largest(&heap->index));
    }
  }
  return largest;
}

static bool is_mapping(const mp_device *device) {
  bool chosen = device->pools.default_pool.arena.pages.count || !device->backing.chose_plain;
  return chosen && device->gpu.granularity && !device->view.state->plain;
}

static void read_stats(moonpool *allocator, mp_device *device, bool wants_largest, moonpool_stats *out) {
  mp_lock(&device->cache);
  *out = (moonpool_stats){.struct_size = sizeof *out,
                          .num_alloc_retries = device->cache.ledger.counts.retries,
                          .num_ooms = device->cache.ledger.counts.ooms,
                          .num_sync_all_streams = device->cache.ledger.counts.syncs,
                          .num_device_alloc = device->cache.ledger.counts.device_allocs,
                          .num_device_free = device->cache.ledger.counts.device_frees,
                          .max_split_size = or_none(device->cache.oversize),
                          .capacity_bytes = (int64_t)device->gpu.capacity,
                          .limit_bytes = or_none(mp_limit_bytes(&device->cache.ledger)),
                          .largest_free_block_bytes = wants_largest ? (int64_t)largest_free_block(&device->pools) : 0,
                          .pending_bytes = (int64_t)device->streams.pending_bytes,
                          .driver_calls = device->gpu.driver_calls,
                          .driver_ns = device->gpu.driver_ns,
                          .host_waits = device->gpu.host_waits,
                          .policy_faults = allocator->policy.faults,
                          .is_mapping = is_mapping(device),
                          .host_reserved_bytes = (int64_t)device->cache.ledger.host_bytes,
                          .host_live_bytes = (int64_t)mp_host_live_bytes(&device->pools),
                          .peak_host_live_bytes = (int64_t)device->cache.ledger.peak_host_live,
                          .asleep_bytes = (int64_t)device->cache.ledger.asleep_bytes,
                          .num_spills = device->cache.ledger.counts.spills,
                          .max_live_bytes = (int64_t)mp_peak_live(&device->cache.ledger)};
  mp_stats_export(&device->cache.ledger.stats, out);
  mp_unlock(&device->cache);
}

int moonpool_get_stats(moonpool *allocator, int ordinal, moonpool_stats *out) {
  MP_OPEN(allocator, ordinal);
  MP_REQUIRE_STRUCT(out);
  read_stats(allocator, device, true, out);
  return MOONPOOL_OK;
}

int moonpool_get_counters(moonpool *allocator, int ordinal, moonpool_stats *out) {
  MP_OPEN(allocator, ordinal);
  MP_REQUIRE_STRUCT(out);
  read_stats(allocator, device, false, out);
  return MOONPOOL_OK;
}

int moonpool_reset_peak_stats(moonpool *allocator, int ordinal) {
  MP_OPEN(allocator, ordinal);
  mp_lock(&device->cache);
  mp_stats_reset_peaks(&device->cache.ledger.stats);
  device->cache.ledger.peak_host_live = mp_host_live_bytes(&device->pools);
  mp_unlock(&device->cache);
  return MOONPOOL_OK;
}

int moonpool_take_peak(moonpool *allocator, int ordinal, size_t *out) {
  MP_OPEN(allocator, ordinal);
  if (!out) return MP_MISUSE("moonpool_take_peak needs somewhere to put the number");
  mp_lock(&device->cache);
  *out = mp_take_peak(&device->cache.ledger);
  mp_unlock(&device->cache);
  return MOONPOOL_OK;
}

int moonpool_reset_accumulated_stats(moonpool *allocator, int ordinal) {
  MP_OPEN(allocator, ordinal);
  mp_lock(&device->cache);
  mp_stats_reset_accumulated(&device->cache.ledger.stats);
  device->cache.ledger.counts = (mp_counts){0};
  device->gpu.driver_calls = device->gpu.driver_ns = device->gpu.host_waits = 0;
  mp_unlock(&device->cache);
  return MOONPOOL_OK;
}

int moonpool_pending_bytes(moonpool *allocator, int ordinal, void *handle, size_t *out) {
  MP_OPEN(allocator, ordinal);
  if (!out) return MP_MISUSE("moonpool_pending_bytes needs somewhere to put the number");
  mp_lock(&device->cache);
  const mp_stream *stream = mp_stream_find(&device->streams, &device->gpu, mp_stream_key(handle));
  *out = stream ? stream->pending_bytes : 0;
  mp_unlock(&device->cache);
  return MOONPOOL_OK;
}
