/* The idle memory that may go back to the driver. */
#include "alloc/serve/candidates.h"

#include <stdlib.h>

#include "alloc/backing/pages.h"
#include "alloc/backing/shrink.h"
#include "alloc/sync/fence.h"

static void consider(mp_pools *pools, mp_block *block, bool forced, mp_candidates *list) {
  uint32_t epoch;
  mp_extent part = mp_releasable_part(block, forced, &epoch);
  if (!part.size || !MP_MAKE_ROOM(list, 1)) return;
  const mp_heap *heap = block->heap;
  mp_idle idle = {.address = part.address,
                  .stream = heap->stream->key,
                  .size = part.size,
                  .pool = heap->pool_id,
                  .age = mp_allocations(heap->tally) - block->stamp.allocations,
                  .small = heap->kind == MP_SMALL,
                  .mapped = mp_is_mapped(heap->arena, part.address),
                  .settled = mp_is_settled(pools->cache, epoch)};
  list->items[list->count++] = (mp_candidate){idle, block};
}

static bool is_in_scope(const mp_pool *pool, mp_scope scope) {
  if ((scope.only && pool->id != scope.only) || mp_is_closed(&pool->arena)) return false;
  return !mp_pool_is_held(pool) || (pool->id == scope.requester && !pool->captured && !pool->options.alloc);
}

/* The default pool comes first, then the released ones, and last the requester if it is neither. */
static mp_pool *next_unheld_or_requester(mp_pools *pools, mp_pool *pool, mp_scope scope) {
  if (!pool) return &pools->default_pool;
  if (pool->references) return NULL;
  mp_pool *next = mp_next_unreferenced(pools, pool);
  return next ? next : mp_retained_pool(pools, scope.requester);
}

mp_pool *mp_next_in_scope(mp_pools *pools, mp_pool *pool, mp_scope scope) {
  do {
    pool = next_unheld_or_requester(pools, pool, scope);
  } while (pool && !is_in_scope(pool, scope));
  return pool;
}

void mp_list_candidates(mp_pools *pools, mp_scope scope, mp_candidates *list) {
  MP_ASSERT(mp_holds_both_locks(&pools->default_pool.arena));
  size_t granularity = pools->streams->gpu->granularity;
  size_t least = granularity ? mp_min(granularity, MP_SEGMENT_UNIT) : MP_SEGMENT_UNIT;
  list->count = 0;
  MP_EACH_IN_SCOPE (pool, pools, scope) {
    MP_EACH (heap, pool->heaps) {
      if (heap->medium == MP_ON_HOST && !scope.with_host_pages) continue;
      mp_index_list(&heap->index, least, &pools->cache->scratch);
      for (size_t i = 0; i < pools->cache->scratch.count; i++)
        consider(pools, pools->cache->scratch.items[i], scope.forced, list);
    }
  }
}
