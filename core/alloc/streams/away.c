/* Counting the live bytes that are not on the device, which the hot path does not do. */
#include "alloc/streams/away.h"

static size_t busy_bytes(const mp_arena *arena) {
  size_t bytes = 0;
  MP_EACH (segment, arena->segments) {
    if (!mp_is_away(segment)) continue;
    MP_EACH_BLOCK (block, &segment->edge) bytes += block->state == MP_IDLE ? 0 : block->size;
  }
  return bytes;
}

size_t mp_host_live_bytes(mp_pools *pools) {
  MP_ASSERT(mp_holds_lock(pools->cache));
  size_t bytes = 0;
  if (!pools->cache->ledger.host_bytes) return 0;
  MP_EACH_UNREFERENCED (pool, pools) bytes += pool->arena.is_asleep ? 0 : busy_bytes(&pool->arena);
  return bytes;
}

size_t mp_asleep_live_bytes(const mp_pools *pools) {
  MP_ASSERT(mp_holds_lock(pools->cache));
  size_t bytes = 0;
  if (!pools->cache->ledger.asleep_bytes) return 0;
  MP_EACH_POOL (pool, pools) bytes += pool->arena.is_asleep ? busy_bytes(&pool->arena) : 0;
  return bytes;
}
