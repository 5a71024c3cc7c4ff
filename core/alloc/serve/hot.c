/* What is left when a request or a free leaves the hot path. */
#include "alloc/serve/hot.h"

#include "alloc/policy/ask.h"
#include "alloc/policy/labels.h"
#include "alloc/serve/miss.h"
#include "alloc/streams/pending.h"
#include "alloc/streams/sweep.h"

static void mark_in_graph(mp_cache *cache, uintptr_t address) {
  mp_lock(cache);
  mp_block *block = *mp_find_live(&cache->table, address);
  if (block) mp_mark_in_graph(block);
  mp_unlock(cache);
}

int mp_alloc_slowly(mp_device *device, size_t size, void *stream, uintptr_t *address) {
  MP_ASSERT(mp_holds_none_from(MP_OPEN_LOCK));
  *address = 0;
  if (size > MP_SIZE_MAX) return mp_refuse_absurd(device, size);
  mp_pool *pool = mp_pool_route(&device->router, stream);
  mp_request_key key = {size, mp_stream_key(stream), pool->id};
  mp_lock(&device->cache);
  mp_sweep_streams(&device->pools);
  device->streams.requests++;
  key.labels = mp_own_labels(&device->view);
  mp_recipe recipe = *mp_memo_slot(&device->cache.memo, key);
  mp_stack_source source = device->attribution.source;
  uint64_t events_before = device->cache.ledger.ring.written;
  mp_unlock(&device->cache);
  int status = recipe.heap ? MOONPOOL_OK : mp_ask_recipe(&device->view, pool, key, &recipe);
  mp_miss_report report;
  report.kind = MP_NOTICES;
  if (!status) status = mp_serve(device, &recipe, address, &report);
  if (status && report.kind != MP_ON_OOM) status = mp_unless_lost(&device->cache, status);
  if (*address && !key.pool && device->cache.in_capture) mark_in_graph(&device->cache, *address);
  device->streams.requests--;
  mp_pool_unpin(&device->pools, pool);
  if (*address || report.kind == MP_ON_OOM)
    mp_attribute_request(&device->attribution, source, key, *address, events_before);
  if (report.kind == MP_ON_OOM) mp_explain_oom(device, &report.oom.info);
  if (report.kind != MP_NOTICES) mp_announce(device->allocator, &report);
  return status;
}

int mp_free_marked(mp_device *device, mp_block **link) {
  MP_ASSERT(mp_holds_lock(&device->cache));
  mp_block *block = *link;
  bool has_uses = block->marks & MP_HAS_USES;
  mp_stack_source source = block->marks & MP_WANTS_FREE_STACK ? device->attribution.source : (mp_stack_source){0};
  uint64_t event = device->cache.ledger.ring.written;
  mp_take_back(&device->cache, link, has_uses ? MP_EVENT_FREE_REQUESTED : MP_EVENT_FREE);
  if (block->marks & MP_OVERSIZE)
    mp_stats_fall(&device->cache.ledger.stats, block->heap->tally, MP_OVERSIZE_BLOCKS, mp_amount_of(1, 0));
  mp_use *uses = has_uses ? mp_make_pending(&device->streams, block) : NULL;
  if (!has_uses) mp_retire(block);
  mp_unlock(&device->cache);
  if (has_uses) mp_record_uses(&device->streams, uses);
  if (source.level == MOONPOOL_STACKS_ALL) mp_attribute_event(&device->attribution, source, event);
  return MOONPOOL_OK;
}

mp_device *mp_lock_owner(moonpool *allocator, uintptr_t address, mp_block ***link) {
  unsigned count = (unsigned)allocator->driver->device_count;
  unsigned hint = atomic_load_explicit(mp_hint_for(allocator, address), memory_order_relaxed);
  for (unsigned i = 0; i < count; i++) {
    mp_device *device = mp_device_at(allocator, (hint + i) % count);
    if (!device) continue;
    mp_lock(&device->cache);
    *link = mp_find_live(&device->cache.table, address);
    if (**link) {
      if (i) atomic_store_explicit(mp_hint_for(allocator, address), (uint8_t)device->gpu.ordinal, memory_order_relaxed);
      return device;
    }
    mp_unlock(&device->cache);
  }
  return NULL;
}
