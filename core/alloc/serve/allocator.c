/* Opening and closing a device. */
#include "alloc/serve/allocator.h"

#include <stdlib.h>

#include "alloc/policy/labels.h"
#include "alloc/streams/pending.h"
#include "alloc/sync/fence.h"
#include "support/error.h"

static void connect_parts(mp_device *device, moonpool *allocator, int ordinal, mp_device_facts facts) {
  mp_cache *cache = &device->cache;
  mp_gpu *gpu = &device->gpu;
  *device =
      (mp_device){.gpu = {cache, allocator->driver, ordinal, facts.capacity_bytes, facts.granularity,
                          allocator->host.unseen_captures, .all_captures = &allocator->captures, .card = facts.card},
                  .slow_path = {PTHREAD_MUTEX_INITIALIZER, cache, gpu},
                  .backing = {&device->slow_path, gpu, .users = 1ULL << ordinal},
                  .streams = {cache, gpu},
                  .pools = {cache, &device->streams, .default_pool.arena = {cache, &device->backing}},
                  .router = {PTHREAD_RWLOCK_INITIALIZER, &device->pools},
                  .view = {&allocator->policy, cache, gpu, &device->pools},
                  .attribution = {cache, &device->pools, &allocator->policy.names},
                  .census = {cache},
                  .allocator = allocator};
}

static void free_device(mp_device *device) {
  mp_stacks_destroy(&device->attribution.stacks);
  free(device->census.holdings);
  mp_router_destroy(&device->router);
  free(device->backing.releases.items);
  pthread_mutex_destroy(&device->slow_path.lock);
  mp_cache_destroy(&device->cache);
  free(device);
}

static int open_device(moonpool *allocator, int ordinal) {
  mp_device_facts facts;
  mp_outcome outcome = allocator->driver->open(allocator->driver, ordinal, &facts);
  if (outcome) return mp_driver_error(outcome);
  mp_device *device = aligned_alloc(64, mp_round_up(sizeof *device, 64));
  if (!device) return MP_NO_HOST_MEMORY();
  connect_parts(device, allocator, ordinal, facts);
  if (!mp_cache_init(&device->cache, ordinal) || !mp_adopt_history(&device->attribution, &allocator->history)) {
    free_device(device);
    return MP_NO_HOST_MEMORY();
  }

  mp_lock_policy(&allocator->policy);
  mp_add_view(&device->view);
  mp_adopt_labels(&device->view);
  atomic_store_explicit(&allocator->devices[ordinal], device, memory_order_release);
  mp_unlock_policy(&allocator->policy);
  if (allocator->neighbours && facts.card.uuid[0]) allocator->neighbours->join(allocator->neighbours, &facts.card);
  return MOONPOOL_OK;
}

int mp_open_device(moonpool *allocator, int ordinal) {
  if (mp_device_at(allocator, (unsigned)ordinal)) return MOONPOOL_OK;
  mp_mutex_lock(&allocator->open_lock, MP_OPEN_LOCK);
  int status = mp_device_at(allocator, (unsigned)ordinal) ? MOONPOOL_OK : open_device(allocator, ordinal);
  mp_mutex_unlock(&allocator->open_lock, MP_OPEN_LOCK);
  return status;
}

mp_device *mp_next_device(moonpool *allocator, int ordinal) {
  mp_device *device = NULL;
  for (; !device && ordinal < allocator->driver->device_count; ordinal++)
    device = mp_device_at(allocator, (unsigned)ordinal);
  return device;
}

void mp_close_streams(mp_device *device) {
  mp_pending_destroy(&device->pools);
  mp_streams_destroy(&device->streams);
}

void mp_close_device(mp_device *device) {
  mp_flush_last_releases(&device->backing);
  mp_return_to_host(&device->gpu, device->slow_path.returns);
  mp_pools_destroy(&device->pools);
  mp_fence_destroy(&device->slow_path);
  free_device(device);
}
