/* Giving blocks and events their stacks, pools and tags. */
#include "alloc/serve/attribution.h"

#include <stdlib.h>

#include "alloc/policy/labels.h"
#include "alloc/streams/walk.h"

/* ---- Keeping stacks within their budget; under the lock ---- */

typedef struct {
  mp_stacks from, to;
  uint32_t *numbers; /* new by old */
} sweep;

static uint32_t carry_over(sweep *s, uint32_t number) {
  if (number && !s->numbers[number]) {
    const mp_stack *stack = &s->from.list.items[number - 1];
    s->numbers[number] = mp_stacks_add(&s->to, s->from.frames.items + stack->first, stack->depth, stack->hash);
  }
  return s->numbers[number];
}

static void carry_blocks(sweep *s, const mp_block *edge, size_t budget) {
  MP_EACH_BLOCK (block, edge) {
    if (!mp_is_active(block)) continue;
    block->stack =
        s->numbers[block->stack] || mp_stacks_bytes(&s->to, MP_STACK_DEPTH) <= budget ? carry_over(s, block->stack) : 0;
  }
}

/* Keeps the stacks of live blocks, and then the newest events whose stacks fit. Room is left, so that this is rare. */
static void sweep_stacks(mp_attribution *attribution) {
  MP_ASSERT(mp_holds_lock(attribution->cache));
  mp_cache *cache = attribution->cache;
  sweep s = {.from = attribution->stacks, .numbers = calloc(attribution->stacks.list.count + 1, sizeof(uint32_t))};
  if (!s.numbers) return;
  size_t budget = attribution->stack_budget / 4 * 3;
  MP_EACH_SEGMENT (at, attribution->pools) carry_blocks(&s, at.edge, budget);
  size_t kept = 0;
  for (size_t count = mp_ring_count(&cache->ledger.ring); kept < count; kept++) {
    mp_event *event = mp_ring_back(&cache->ledger.ring, kept);
    if (event->stack && !s.numbers[event->stack] && mp_stacks_bytes(&s.to, MP_STACK_DEPTH) > budget) break;
    event->stack = carry_over(&s, event->stack);
  }
  cache->ledger.ring.oldest = cache->ledger.ring.written - kept;
  attribution->stacks = s.to;
  mp_stacks_destroy(&s.from);
  free(s.numbers);
}

/* Asks the host, and then takes the lock. */
static uint32_t lock_with_stack(mp_attribution *attribution, mp_stack_source source) {
  MP_ASSERT(mp_holds_none_from(MP_OPEN_LOCK));
  mp_cache *cache = attribution->cache;
  moonpool_frame frames[MP_STACK_DEPTH];
  size_t depth = source.level ? mp_min(source.source(source.context, frames, MP_STACK_DEPTH), MP_STACK_DEPTH) : 0;
  uint64_t hash = depth ? mp_stack_hash(frames, depth) : 0;
  mp_lock(cache);
  uint32_t number = depth ? mp_stacks_find(&attribution->stacks, frames, depth, hash) : 0;
  if (number || !depth || mp_stacks_bytes(&(mp_stacks){0}, depth) > attribution->stack_budget / 4) return number;
  if (mp_stacks_bytes(&attribution->stacks, depth) > attribution->stack_budget) sweep_stacks(attribution);
  return mp_stacks_bytes(&attribution->stacks, depth) > attribution->stack_budget
             ? 0
             : mp_stacks_add(&attribution->stacks, frames, depth, hash);
}

/* ---- Requests and frees ---- */

/* Its own entry, and the growth that led straight to it. */
static void stamp_request(mp_ring *ring, mp_request_key key, uintptr_t address, uint64_t events_before,
                          uint32_t stack) {
  bool found = false;
  for (size_t age = 0; age < mp_min(mp_ring_count(ring), ring->written - events_before); age++) {
    mp_event *event = mp_ring_back(ring, age);
    bool is_growth = event->action == MP_EVENT_SEGMENT_ALLOC || event->action == MP_EVENT_SEGMENT_MAP;
    if (found && event->action == MP_EVENT_ALLOC) return;
    bool is_own = address ? event->action == MP_EVENT_ALLOC && event->address == address
                          : event->action == MP_EVENT_OOM && event->size == key.size;
    if (found ? is_growth : is_own) event->stack = stack;
    found |= is_own;
  }
}

void mp_attribute_request(mp_attribution *attribution, mp_stack_source source, mp_request_key key,
                          const mp_region *region, uintptr_t address, uint64_t events_before) {
  mp_cache *cache = attribution->cache;
  uint32_t tag = mp_tag_of(attribution->names, key.labels);
  if (!source.level && !key.pool && !tag) return;
  uint32_t stack = lock_with_stack(attribution, source);
  mp_block *block = *mp_find_live(&cache->table, address);
  if (block) block->stack = stack;
  if (block && source.level == MOONPOOL_STACKS_ALL) block->marks |= MP_WANTS_FREE_STACK;
  if (source.level >= MOONPOOL_STACKS_ALLOC) stamp_request(&cache->ledger.ring, key, address, events_before, stack);
  if (mp_private_id(key.pool)) mp_ring_push(&cache->ledger.ring, MP_EVENT_POOL, address, key.pool, 0);
  if (region) mp_ring_push(&cache->ledger.ring, MP_EVENT_REGION, address, region->label, 0);
  if (tag) mp_ring_push(&cache->ledger.ring, MP_EVENT_TAG, address, tag, 0);
  mp_unlock(cache);
}

uintptr_t mp_attribute_hit(mp_attribution *attribution, uintptr_t address) {
  MP_ASSERT(mp_holds_lock(attribution->cache));
  mp_stack_source source = attribution->source;
  uint64_t event = attribution->cache->ledger.ring.written - 1;
  mp_unlock(attribution->cache);
  mp_attribute_request(attribution, source, (mp_request_key){0}, NULL, address, event);
  return address;
}

void mp_attribute_event(mp_attribution *attribution, mp_stack_source source, uint64_t event) {
  mp_cache *cache = attribution->cache;
  uint32_t stack = lock_with_stack(attribution, source);
  size_t age = cache->ledger.ring.written - 1 - event;
  if (age < mp_ring_count(&cache->ledger.ring)) mp_ring_back(&cache->ledger.ring, age)->stack = stack;
  mp_unlock(cache);
}

/* ---- Settings ---- */

/* The ring gets at most half of the bytes, and its storage is a power of two. */
static size_t entries_within(const moonpool_history *history) {
  size_t affordable = history->max_bytes / 2 / sizeof(mp_event);
  return affordable ? mp_min(history->max_entries, (size_t)1 << (63 - __builtin_clzll(affordable))) : 0;
}

bool mp_adopt_history(mp_attribution *attribution, const mp_history_settings *settings) {
  MP_ASSERT(mp_held_locks[MP_OPEN_LOCK]);
  mp_cache *cache = attribution->cache;
  size_t most = entries_within(&settings->bounds);
  bool resize = !cache->ledger.ring.events || most != cache->ledger.ring.most;
  mp_event *storage = resize ? mp_ring_storage(most) : NULL;
  if (resize && !storage) return false;

  mp_lock(cache);
  if (!cache->ledger.ring.events) {
    mp_ring_init(&cache->ledger.ring, storage, most);
    storage = NULL;
  } else if (resize) {
    storage = mp_ring_resize(&cache->ledger.ring, storage, most);
  }
  attribution->stack_budget = mp_excess(settings->bounds.max_bytes, (cache->ledger.ring.mask + 1) * sizeof(mp_event));
  if (mp_stacks_bytes(&attribution->stacks, 0) > attribution->stack_budget) sweep_stacks(attribution);
  cache->ledger.tracker = settings->tracker;
  attribution->source = (mp_stack_source){settings->stack_source ? settings->bounds.stacks : MOONPOOL_STACKS_NONE,
                                          settings->stack_source, settings->stack_context};
  cache->wants_stacks = attribution->source.level != MOONPOOL_STACKS_NONE;
  mp_unlock(cache);
  free(storage);
  return true;
}
