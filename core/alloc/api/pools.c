/* The public functions for private pools, routes and captures. */
#include <inttypes.h>

#include "alloc/api/lookup.h"
#include "alloc/serve/collect.h"
#include "alloc/streams/pending.h"
#include "alloc/sync/gate.h"

#define LAST_POOL_ID (1ULL << 53) /* Policies see ids as doubles. */

static int require_pool_number(uint64_t id) {
  return id && id <= LAST_POOL_ID ? MOONPOOL_OK : MP_MISUSE("a pool's number is from 1 to 2^53, not %" PRIu64, id);
}

static int not_retained(int ordinal, uint64_t id) {
  return MP_MISUSE("pool %" PRIu64 " is not retained on device %d", id, ordinal);
}

int moonpool_pool_retain(moonpool *allocator, int ordinal, uint64_t id) {
  MP_OPEN(allocator, ordinal);
  if (require_pool_number(id)) return MOONPOOL_ERROR_MISUSE;
  mp_lock(&device->cache);
  bool retained = mp_pool_retain(&device->pools, id);
  mp_unlock(&device->cache);
  if (retained) mp_log_mark(&device->cache, MP_EVENT_POOL_RETAIN, id);
  return retained ? MOONPOOL_OK : MP_NO_HOST_MEMORY();
}

int moonpool_pool_release(moonpool *allocator, int ordinal, uint64_t id) {
  MP_OPEN(allocator, ordinal);
  mp_lock(&device->cache);
  mp_pool *pool = mp_retained_pool(&device->pools, id);
  bool retained = pool != NULL;
  if (retained) mp_pool_release(&device->pools, pool);
  mp_unlock(&device->cache);
  if (retained) mp_log_mark(&device->cache, MP_EVENT_POOL_RELEASE, id);
  return retained ? MOONPOOL_OK : not_retained(ordinal, id);
}

/* Recipes are made under the policy lock, so none can be stored that has the old options. */
int moonpool_pool_configure(moonpool *allocator, int ordinal, uint64_t id, const moonpool_pool_options *options) {
  MP_OPEN(allocator, ordinal);
  MP_REQUIRE_STRUCT(options);
  if (!options->alloc != !options->free)
    return MP_MISUSE("moonpool_pool_configure needs both alloc and free, or neither");
  mp_lock_policy(&allocator->policy);
  mp_lock(&device->cache);
  mp_pool *pool = mp_retained_pool(&device->pools, id);
  if (pool) {
    if (pool->heaps) mp_memo_clear(&device->cache.memo);
    pool->options = *options;
    device->pools.has_lenders |= options->lend_on_oom != 0;
    unsigned bits = !!options->no_split + 2U * !!options->lend_on_oom + 4U * !!options->mapped;
    mp_ring_push(&device->cache.ledger.ring, MP_EVENT_POOL_CONFIGURE, bits, id, 0);
  }
  mp_unlock(&device->cache);
  mp_unlock_policy(&allocator->policy);
  return pool ? MOONPOOL_OK : not_retained(ordinal, id);
}

int moonpool_pool_empty(moonpool *allocator, int ordinal, uint64_t id) {
  if (require_pool_number(id)) return MOONPOOL_ERROR_MISUSE;
  MP_OPEN(allocator, ordinal);
  return mp_empty_cache(device, id);
}

int moonpool_route_begin(moonpool *allocator, int ordinal, uint64_t id, moonpool_filter_fn *filter, void *context) {
  MP_OPEN(allocator, ordinal);
  int status = mp_route_begin(&device->router, id, filter, context);
  return status == MOONPOOL_ERROR_MISUSE ? not_retained(ordinal, id) : status;
}

int moonpool_route_end(moonpool *allocator, int ordinal, uint64_t id) {
  MP_OPEN(allocator, ordinal);
  if (mp_route_end(&device->router, id)) return MOONPOOL_OK;
  return MP_MISUSE("no route leads to pool %" PRIu64 " on device %d", id, ordinal);
}

/* Blocks that are handed out while a graph may take their address need a mark, which the hot path does not give. */
static void note_captures(moonpool *allocator) {
  MP_EACH_DEVICE (device, allocator) {
    mp_cache *cache = &device->cache;
    mp_lock(cache);
    cache->slow_path_reasons -= cache->in_capture;
    cache->in_capture = device->gpu.captures || (mp_has_peers(&device->backing) && allocator->captures);
    cache->slow_path_reasons += cache->in_capture;
    mp_unlock(cache);
  }
}

int moonpool_capture_begin(moonpool *allocator, int ordinal) {
  MP_OPEN(allocator, ordinal);
  mp_declare_capture(&device->gpu);
  mp_log_mark(&device->cache, MP_EVENT_CAPTURE_BEGIN, 0);
  note_captures(allocator);
  MP_EACH_DEVICE (owner, allocator) {
    if (!(owner->backing.users >> ordinal & 1)) continue;
    mp_lock(&owner->cache);
    mp_pin_for_capture(&owner->pools);
    mp_unlock(&owner->cache);
  }
  return MOONPOOL_OK;
}

int moonpool_capture_end(moonpool *allocator, int ordinal) {
  MP_OPEN(allocator, ordinal);
  bool was_open = mp_end_declared_capture(&device->gpu);
  if (was_open) mp_log_mark(&device->cache, MP_EVENT_CAPTURE_END, 0);
  note_captures(allocator);
  mp_lock(&device->cache);
  bool has_unrecorded = device->streams.unrecorded != NULL;
  mp_unlock(&device->cache);
  if (has_unrecorded) mp_record_uses(&device->streams, NULL);
  return was_open ? MOONPOOL_OK : MP_MISUSE("no capture has begun on device %d", ordinal);
}
