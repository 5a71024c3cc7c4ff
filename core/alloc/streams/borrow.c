/* Moving idle memory of the default pool from other streams to a request's own. */
#include "alloc/streams/borrow.h"

#include "alloc/backing/pages.h"
#include "alloc/backing/plan.h"
#include "alloc/blocks/blocks.h"
#include "alloc/streams/stream_fence.h"
#include "alloc/sync/fence.h"
#include "alloc/sync/gate.h"

static void hand_over(mp_pools *pools, mp_block *block, mp_heap *heap) {
  /* The new stream has only just been made to wait, so its earlier fences say nothing of these bytes. */
  uint32_t epoch = block->stamp.epoch;
  if (heap->stream->lasts && epoch > mp_max(block->heap->stream->settled_epoch, pools->cache->settled_epoch))
    block->stamp.epoch = pools->cache->epoch;
  block->heap = heap;
  mp_deposit(pools->cache, block);
}

static void move(mp_pools *pools, mp_block *block, mp_heap *heap) {
  mp_withdraw(pools->cache, block);
  hand_over(pools, block, heap);
}

/* A plain segment changes stream only as a whole. */
static bool could_serve(const mp_block *block, bool is_mapped, const mp_recipe *recipe) {
  return block->size >= recipe->rounded &&
         (is_mapped || (mp_is_whole_segment(block) && block->size <= recipe->max_block));
}

/* A stream that has had to borrow is the likeliest to need its blocks again. */
static bool is_better(const mp_block *block, const mp_block *best) {
  bool owes = block->heap->borrowed_bytes, best_owes = best->heap->borrowed_bytes;
  return owes == best_owes ? mp_sorts_before(block, best) : best_owes;
}

typedef struct {
  const mp_recipe *recipe;
  uint32_t epoch;      /* Blocks that became idle after it are passed over. */
  bool only_lasting;   /* and so are streams that may be destroyed */
  size_t least_size;   /* and smaller blocks */
  size_t wanted_bytes; /* to move */
  size_t found_bytes;  /* in mapped blocks */
  mp_block *best;      /* the smallest block that could serve the request */
} gathering;

static void take(mp_pools *pools, mp_block *block, gathering *g) {
  mp_heap *own = g->recipe->heap, *lender = block->heap;
  size_t size = block->size;
  if (!mp_is_mapped(own->arena, block->address)) {
    block->prev->heap = own;
  } else if (size > g->wanted_bytes && mp_reserve_nodes(&pools->cache->table, 2)) {
    size = g->wanted_bytes;
    hand_over(pools, mp_carve(pools->cache, block, (mp_extent){block->address, size}), own);
    block = NULL;
  }
  if (block) move(pools, block, own);
  g->wanted_bytes = mp_excess(g->wanted_bytes, size);
  lender->borrowed_bytes = mp_excess(lender->borrowed_bytes, size);
}

static void gather_from(mp_pools *pools, mp_heap *heap, gathering *g) {
  mp_heap *own = g->recipe->heap;
  if (!heap || heap == own || heap->kind != own->kind || heap->medium != own->medium || heap->stream->serves_graph)
    return;
  mp_block_list *idle = &pools->cache->scratch;
  mp_index_list(&heap->index, own->medium == MP_PLAIN || !own->arena->pages.count ? g->recipe->rounded : g->least_size,
                idle);
  for (size_t i = 0; i < idle->count; i++) {
    mp_block *block = idle->items[i];
    if (block->stamp.epoch > mp_max(g->epoch, heap->stream->settled_epoch)) continue;
    bool is_mapped = mp_is_mapped(own->arena, block->address);
    g->found_bytes += is_mapped ? block->size : 0;
    if (is_mapped && g->wanted_bytes) {
      take(pools, block, g);
    } else if (could_serve(block, is_mapped, g->recipe) && (!g->best || is_better(block, g->best))) {
      g->best = block;
    }
  }
}

/* Counts other streams' idle mapped blocks, and moves as many bytes of them as are wanted. */
static gathering gather(mp_pools *pools, gathering g) {
  MP_ASSERT(mp_holds_lock(pools->cache));
  mp_heap *own = g.recipe->heap;
  if (own->arena != &pools->default_pool.arena) return g;
  for (mp_stream *stream = g.only_lasting ? pools->streams->lasting : NULL; stream; stream = stream->next_lasting)
    gather_from(pools, stream->heaps[own->kind][own->medium], &g);
  MP_EACH (heap, g.only_lasting ? NULL : pools->default_pool.heaps) gather_from(pools, heap, &g);
  return g;
}

static size_t borrowable(mp_pools *pools, const mp_recipe *recipe, bool only_lasting) {
  gathering all = gather(pools, (gathering){recipe, UINT32_MAX, only_lasting});
  return all.found_bytes + (all.best && !mp_is_mapped(recipe->heap->arena, all.best->address) ? all.best->size : 0);
}

size_t mp_borrowable(mp_pools *pools, const mp_recipe *recipe) { return borrowable(pools, recipe, false); }

/* It takes no more than the request. A surplus would merge with the stream's next frees, and could not be lent again
 * until the GPU had caught up with those. */
static bool take_enough(mp_pools *pools, const mp_recipe *recipe, uint32_t epoch, bool only_lasting) {
  gathering g = gather(pools, (gathering){recipe, epoch, only_lasting, recipe->rounded});
  if (!g.best) return false;
  mp_heap *own = recipe->heap;
  size_t wanted = g.wanted_bytes = mp_max(recipe->rounded, MP_SEGMENT_UNIT);
  bool is_mapped = mp_is_mapped(own->arena, g.best->address);
  take(pools, g.best, &g);
  if (is_mapped && g.wanted_bytes) g = gather(pools, g);
  own->borrowed_bytes += wanted - g.wanted_bytes;
  return true;
}

/* Each mapped block may merge or be stitched. */
static void take_all(mp_pools *pools, const mp_recipe *recipe, uint32_t epoch, bool only_lasting) {
  gathering g = gather(pools, (gathering){recipe, epoch, only_lasting, .wanted_bytes = SIZE_MAX});
  if (g.best) take(pools, g.best, &g);
}

int mp_borrow(mp_pools *pools, const mp_recipe *recipe, bool urgent) {
  MP_ASSERT(mp_holds_slow_path(recipe->heap->arena->backing->slow_path));
  mp_slow_path *slow_path = recipe->heap->arena->backing->slow_path;
  slow_path->borrows = true;
  mp_lock(pools->cache);
  bool only_lasting = !urgent && slow_path->gpu->unseen_captures;
  size_t bytes = borrowable(pools, recipe, only_lasting);
  mp_unlock(pools->cache);
  if (!bytes || !mp_exclude_captures(slow_path->gpu, recipe->heap->stream)) return MOONPOOL_OK;
  mp_outcome outcome = MP_DRIVER_OK;
  if (!urgent) mp_settle_for_borrowing(pools->streams, slow_path);
  uint32_t epoch = pools->cache->settled_epoch;
  if (urgent) outcome = mp_fence_stream(slow_path, recipe->heap->stream, &epoch);
  mp_lock(pools->cache);
  pools->cache->ledger.borrows++;
  if (!outcome && (urgent || !take_enough(pools, recipe, epoch, only_lasting)))
    take_all(pools, recipe, epoch, only_lasting);
  mp_unlock(pools->cache);
  mp_admit_captures(slow_path->gpu);
  return outcome ? mp_driver_error(outcome) : MOONPOOL_OK;
}

static bool is_settled_idle(const mp_pools *pools, const mp_block *block) {
  return block->state == MP_IDLE && mp_is_settled(pools->cache, block->stamp.epoch);
}

/* The bytes of `block` in its first page, if they and the rest of that page are idle; or NULL. */
static mp_block *carve_shared_page(mp_pools *pools, mp_block *block) {
  mp_extent page = mp_pages_under(block->heap->arena, (mp_extent){block->address, 1});
  const mp_block *first = block, *last = block;
  while (first->address > page.address && is_settled_idle(pools, first->prev)) first = first->prev;
  while (MP_END(last) < MP_END(&page) && is_settled_idle(pools, last->next)) last = last->next;
  bool is_shared = first != block && first->address <= page.address && MP_END(last) >= MP_END(&page);
  if (!is_shared || !mp_reserve_nodes(&pools->cache->table, 2)) return NULL;
  return mp_carve(pools->cache, block,
                  (mp_extent){block->address, mp_min(block->size, MP_END(&page) - block->address)});
}

/* A stream that serves a graph gives up nothing but its part of a page that can then go. Returns the joined block. */
static mp_block *join_with_next(mp_pools *pools, mp_block *block) {
  mp_block *next = block->next;
  mp_heap *heap = block->heap;
  if (!heap->stream->serves_graph) {
    move(pools, block, next->heap);
    return block;
  }
  if (!next->heap->stream->serves_graph) {
    move(pools, next, heap);
    return next;
  }
  mp_block *part = carve_shared_page(pools, next);
  if (!part) return NULL;
  part->heap = heap;
  mp_deposit(pools->cache, part);
  return part;
}

void mp_merge_settled(mp_pools *pools, mp_arena *arena) {
  MP_ASSERT(mp_holds_both_locks(arena));
  MP_EACH (segment, arena->segments) {
    if (!segment->range) continue;
    MP_EACH_BLOCK (block, &segment->edge) {
      for (mp_block *joined; is_settled_idle(pools, block) && is_settled_idle(pools, block->next); block = joined) {
        joined = join_with_next(pools, block);
        if (!joined) break;
      }
    }
  }
}
