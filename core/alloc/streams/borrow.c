/* Moving idle memory of the default pool between streams. */
#include "alloc/streams/borrow.h"

#include "alloc/backing/pages.h"
#include "alloc/backing/plan.h"
#include "alloc/blocks/blocks.h"
#include "alloc/streams/stream_fence.h"
#include "alloc/sync/fence.h"
#include "alloc/sync/gate.h"

/* A turn is worth a fence if it held this part of the peak, or the smaller part once stitching has not died down. While
 * fences are in vain, ever fewer turns are. */
enum { TURNS_PER_PEAK = 64, FINE_TURNS_PER_PEAK = 1024, MOST_SKIPPED_TURNS = 1023 };

static bool has_settled(const mp_pools *pools, const mp_block *block) {
  return block->stamp.epoch <= mp_max(block->heap->stream->settled_epoch, pools->cache->settled_epoch);
}

/* Whether a heap has idle blocks like those of `own`, and may part with them. */
static bool may_lend(const mp_heap *heap, const mp_heap *own) {
  return heap && heap->index.used_words && heap->kind == own->kind && heap->medium == own->medium &&
         heap != own->common && !heap->stream->serves_graph;
}

/* The lender after this one, or with NULL the first. A job may have thousands of streams that do not last. */
static mp_heap *next_lender(const mp_pools *pools, const mp_heap *own, bool only_lasting, mp_heap *heap) {
  if (own->arena != &pools->default_pool.arena) return NULL;
  if (only_lasting) {
    const mp_stream *stream = heap ? heap->stream->next_lasting : pools->streams->lasting;
    while (stream && !may_lend(stream->heaps[own->kind][own->medium], own)) stream = stream->next_lasting;
    return stream ? stream->heaps[own->kind][own->medium] : NULL;
  }
  heap = heap ? heap->next : pools->default_pool.heaps;
  while (heap && !may_lend(heap, own)) heap = heap->next;
  return heap;
}

#define EACH_LENDER(heap, pools, own, only_lasting)                            \
  for (mp_heap * (heap) = next_lender(pools, own, only_lasting, NULL); (heap); \
       (heap) = next_lender(pools, own, only_lasting, heap))

/* A plain segment changes stream only as a whole. */
static bool can_move(const mp_block *block) {
  const mp_arena *arena = block->heap->arena;
  return !arena->plain_segments || mp_is_whole_segment(block) || mp_is_mapped(arena, block->address);
}

/* A stream that has freed since the fence is at work, and would soon miss what it gave up. False if it gives nothing.
 */
static bool give_if_all_settled(mp_pools *pools, mp_heap *heap, mp_heap *common) {
  mp_block_list *idle = &pools->cache->scratch;
  mp_index_list(&heap->index, 0, idle);
  for (size_t i = 0; i < idle->count; i++) {
    if (!has_settled(pools, idle->items[i])) return false;
  }
  size_t held_before = heap->held_bytes;
  heap->common = common;
  for (size_t i = 0; i < idle->count; i++) {
    if (can_move(idle->items[i])) mp_move_block(pools->cache, idle->items[i], common);
  }
  return heap->held_bytes < held_before;
}

static bool gives(const mp_pools *pools, const mp_heap *heap) {
  return !pools->cache->sharing.spares_busy_streams || mp_is_resting(heap) || heap->held_bytes > mp_working_set(heap);
}

static void share(mp_pools *pools, mp_heap *common, mp_stream *asking) {
  mp_slow_path *slow_path = common->arena->backing->slow_path;
  MP_ASSERT(mp_holds_slow_path(slow_path));
  if (!mp_exclude_captures(slow_path->gpu, asking)) return;
  bool has_caught_up = mp_settle_for_borrowing(pools->streams, slow_path);
  mp_sharing *sharing = &pools->cache->sharing;
  mp_lock(pools->cache);
  pools->cache->ledger.borrows++;
  bool has_gained = false;
  EACH_LENDER (heap, pools, common, slow_path->gpu->unseen_captures) {
    if (heap != common && gives(pools, heap))
      has_gained |= give_if_all_settled(pools, heap, common) && heap->stream != asking;
  }
  sharing->gpu_is_behind = !has_caught_up;
  sharing->joins_common = sharing->keeps_apart && has_caught_up;
  sharing->back_off = has_caught_up && has_gained ? 0 : mp_min(2 * sharing->back_off + 1, MOST_SKIPPED_TURNS);
  sharing->turns_to_skip = sharing->back_off;
  mp_unlock(pools->cache);
  mp_admit_captures(slow_path->gpu);
}

void mp_share_at_miss(mp_pools *pools, mp_heap *own, const mp_growth *growth) {
  if (own->arena != &pools->default_pool.arena) return;
  mp_slow_path *slow_path = own->arena->backing->slow_path;
  mp_cache *cache = pools->cache;
  slow_path->borrows |= growth->borrow;
  mp_lock(cache);
  bool has_lender = false;
  if (growth->borrow) {
    if (pools->streams->common) own->common = pools->streams->common->heaps[own->kind][own->medium];
    mp_heap *first = next_lender(pools, own, slow_path->gpu->unseen_captures, NULL);
    has_lender = first && (first != own || next_lender(pools, own, slow_path->gpu->unseen_captures, own));
  }
  if (has_lender) own->common = mp_common_heap(pools, own->kind, own->medium);
  bool shares = growth->borrow && pools->streams->common;
  mp_sharing *sharing = &cache->sharing;
  size_t turns = own->arena->stitch_bytes > growth->remember / 4 ? FINE_TURNS_PER_PEAK : TURNS_PER_PEAK;
  sharing->least_turn_bytes = shares ? mp_peak_live(&cache->ledger) / turns : SIZE_MAX;
  sharing->spares_busy_streams = !growth->may_unmap && own->arena->stitch_bytes > growth->remember / 2;
  sharing->needs_lasting = slow_path->gpu->unseen_captures;
  sharing->keeps_apart = shares && growth->apart && !sharing->spares_busy_streams;
  sharing->joins_common = sharing->keeps_apart && !sharing->gpu_is_behind;
  mp_unlock(cache);
  if (has_lender && own->common) share(pools, own->common, own->stream);
}

/* The common heap, if another stream would give it something. */
static mp_heap *if_others_give(mp_pools *pools, mp_heap *common, uintptr_t stream) {
  EACH_LENDER (heap, pools, common, pools->streams->gpu->unseen_captures) {
    if (heap != common && heap->stream->key != stream && gives(pools, heap)) return common;
  }
  return NULL;
}

mp_heap *mp_take_ended_turn(mp_pools *pools, uintptr_t stream) {
  MP_ASSERT(mp_holds_lock(pools->cache));
  mp_heap *common = pools->cache->sharing.ended_turn;
  if (!common) return NULL;
  pools->cache->sharing.ended_turn = NULL;
  pools->cache->slow_path_reasons--;
  return if_others_give(pools, common, stream);
}

mp_heap *mp_worth_sharing(mp_pools *pools, const mp_heap *own) {
  MP_ASSERT(mp_holds_lock(pools->cache));
  const mp_sharing *sharing = &pools->cache->sharing;
  bool goes_on = own->common && sharing->least_turn_bytes != SIZE_MAX && !sharing->gpu_is_behind;
  return goes_on ? if_others_give(pools, own->common, own->stream->key) : NULL;
}

void mp_share(mp_pools *pools, mp_heap *common, mp_stream *asking) {
  mp_slow_path *slow_path = common->arena->backing->slow_path;
  mp_lock_slow_path(slow_path);
  share(pools, common, asking);
  mp_unlock_slow_path(slow_path);
}

/* ---- Under pressure ---- */

/* Each mapped block may merge or be stitched. */
static bool could_serve(const mp_block *block, const mp_recipe *recipe) {
  return mp_is_plain_segment(block) ? block->size >= recipe->rounded && block->size <= recipe->max_block
                                    : can_move(block);
}

static void hand_over(mp_pools *pools, mp_block *block, mp_heap *heap) {
  /* The new stream has only just been made to wait, so its earlier fences say nothing of these bytes. */
  if (heap->stream->lasts && !has_settled(pools, block)) block->stamp.epoch = pools->cache->epoch;
  mp_move_block(pools->cache, block, heap);
}

/* Counts the other streams' bytes that could serve, and takes those that became idle before epoch `until`. */
static size_t gather(mp_pools *pools, const mp_recipe *recipe, uint32_t until) {
  MP_ASSERT(mp_holds_lock(pools->cache));
  mp_heap *own = recipe->heap;
  mp_block_list *idle = &pools->cache->scratch;
  size_t bytes = 0;
  EACH_LENDER (heap, pools, own, false) {
    if (heap == own) continue;
    mp_index_list(&heap->index, own->medium == MP_PLAIN || !own->arena->pages.count ? recipe->rounded : 0, idle);
    for (size_t i = 0; i < idle->count; i++) {
      mp_block *block = idle->items[i];
      if (!could_serve(block, recipe)) continue;
      bytes += block->size;
      if (block->stamp.epoch < until) hand_over(pools, block, own);
    }
  }
  return bytes;
}

size_t mp_borrowable(mp_pools *pools, const mp_recipe *recipe) { return gather(pools, recipe, 0); }

int mp_borrow_all(mp_pools *pools, const mp_recipe *recipe) {
  mp_slow_path *slow_path = recipe->heap->arena->backing->slow_path;
  MP_ASSERT(mp_holds_slow_path(slow_path));
  slow_path->borrows = true;
  mp_lock(pools->cache);
  size_t bytes = mp_borrowable(pools, recipe);
  mp_unlock(pools->cache);
  if (!bytes || !mp_exclude_captures(slow_path->gpu, recipe->heap->stream)) return MOONPOOL_OK;
  uint32_t epoch;
  mp_outcome outcome = mp_fence_stream(slow_path, recipe->heap->stream, &epoch);
  mp_lock(pools->cache);
  pools->cache->ledger.borrows++;
  if (!outcome) gather(pools, recipe, epoch + 1);
  mp_unlock(pools->cache);
  mp_admit_captures(slow_path->gpu);
  return outcome ? mp_driver_error(outcome) : MOONPOOL_OK;
}

/* ---- Before a release ---- */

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
    mp_move_block(pools->cache, block, next->heap);
    return block;
  }
  if (!next->heap->stream->serves_graph) {
    mp_move_block(pools->cache, next, heap);
    return next;
  }
  mp_block *part = carve_shared_page(pools, next);
  if (!part) return NULL;
  mp_change_heap(part, heap);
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
