/* Marking the blocks that the host declares, and adding up all live blocks for an OOM. */
#include "alloc/serve/census.h"

#include <stdlib.h>

#include "alloc/streams/walk.h"

static uint32_t allocations(const mp_cache *cache) {
  return mp_allocations(&cache->ledger.stats.of[MP_SMALL]) + mp_allocations(&cache->ledger.stats.of[MP_LARGE]);
}

static mp_block *live_block(const mp_cache *cache, uintptr_t address) { return *mp_find_live(&cache->table, address); }

static void declare(mp_census *census, const moonpool_holding *holding) {
  mp_block *block = live_block(census->cache, (uintptr_t)holding->address);
  if (!holding->address) census->facts.expected[holding->kind] += holding->expected_bytes;
  if (!block || block->marks & MP_DECLARED) return;
  block->marks |= MP_DECLARED;
  mp_step_log *log = &census->cache->ledger.steps;
  if (!log->count && holding->kind == MOONPOOL_OPTIMIZER) log->first_state += block->requested;
  block->holding = (uint32_t)census->count;
  census->holdings[census->count++] = *holding;
}

bool mp_adopt_census(mp_census *census, const moonpool_census *given) {
  mp_cache *cache = census->cache;
  moonpool_holding *room = calloc(given->count + 1, sizeof *room);
  if (!room) return false;
  mp_lock(cache);
  moonpool_holding *old = census->holdings;
  for (size_t at = 0; at < census->count; at++) {
    mp_block *block = live_block(cache, (uintptr_t)old[at].address);
    if (block) block->marks &= (uint8_t)~MP_DECLARED;
  }
  if (!cache->ledger.steps.count) cache->ledger.steps.first_state = 0;
  *census = (mp_census){cache, room, .facts = {true, allocations(cache), given->code}};
  for (size_t at = 0; at < given->count; at++) {
    if (given->holdings[at].device == cache->ledger.ordinal) declare(census, &given->holdings[at]);
  }
  mp_unlock(cache);
  free(old);
  return true;
}

const moonpool_holding *mp_holding_of(const mp_census *census, const mp_block *block) {
  return block->state == MP_LIVE && block->marks & MP_DECLARED ? &census->holdings[block->holding] : NULL;
}

mp_census_facts mp_copy_census_facts(const mp_census *census) {
  MP_ASSERT(mp_holds_lock(census->cache));
  mp_census_facts facts = census->facts;
  facts.allocations = allocations(census->cache) - facts.allocations;
  return facts;
}

/* Marks the live blocks that the ring shows to be born since the last step, and says whether that is all of them. A
 * block keeps no date of its own, which every allocation would have to write. */
static bool mark_this_step(mp_cache *cache) {
  const mp_ring *ring = &cache->ledger.ring;
  for (size_t age = 0; cache->ledger.steps.count && age < mp_ring_count(ring); age++) {
    const mp_event *event = mp_ring_back(ring, age);
    if (event->action == MP_EVENT_STEP) return true;
    mp_block *block = event->action == MP_EVENT_ALLOC ? live_block(cache, event->address) : NULL;
    if (block) block->marks |= MP_OF_THIS_STEP;
  }
  return false;
}

static uint32_t stack_of_request(const mp_ring *ring, size_t size) {
  for (size_t age = 0; age < mp_ring_count(ring); age++) {
    const mp_event *event = mp_ring_back(ring, age);
    if (event->action == MP_EVENT_OOM && event->size == size) return event->stack;
  }
  return 0;
}

/* Gives the stack its number in the tally. False without host memory. */
static bool copy_stack(mp_live_tally *tally, const mp_stacks *stacks, uint32_t number, uint32_t *copy) {
  if (!number || *copy) return true;
  const mp_stack *stack = &stacks->list.items[number - 1];
  *copy = mp_stacks_add(&tally->stacks, stacks->frames.items + stack->first, stack->depth, stack->hash);
  return *copy;
}

/* Where one of the device's stacks, and each of its groups, is in the tally. They count from 1. */
typedef struct {
  uint32_t stack, groups[2][2];
} places;

static bool add_undeclared(mp_live_tally *tally, const mp_stacks *stacks, const mp_block *block, places *of_stack) {
  bool is_of_this_step = block->marks & MP_OF_THIS_STEP, is_in_private_pool = block->heap->pool_id;
  uint32_t *group = &of_stack->groups[is_of_this_step][is_in_private_pool];
  if (!*group) {
    if (!copy_stack(tally, stacks, block->stack, &of_stack->stack) || !MP_MAKE_ROOM(&tally->undeclared, 1))
      return false;
    tally->undeclared.items[tally->undeclared.count++] =
        (mp_live_group){of_stack->stack, is_of_this_step, is_in_private_pool};
    *group = (uint32_t)tally->undeclared.count;
  }
  tally->undeclared.items[*group - 1].bytes += block->requested;
  return true;
}

bool mp_tally_live(const mp_census *census, const mp_attribution *attribution, size_t request_size,
                   mp_live_tally *tally) {
  mp_cache *cache = census->cache;
  MP_ASSERT(mp_holds_lock(cache));
  const mp_stacks *stacks = &attribution->stacks;
  places *by_stack = calloc(stacks->list.count + 1, sizeof *by_stack);
  if (!by_stack) return false;
  bool is_whole = copy_stack(tally, stacks, stack_of_request(&cache->ledger.ring, request_size), &tally->request_stack);
  tally->has_whole_step = mark_this_step(cache);
  MP_EACH_SEGMENT (at, attribution->pools) {
    bool is_asleep = at.mapped && at.pool->arena.is_asleep;
    MP_EACH_BLOCK (block, at.edge) {
      if (block->state != MP_LIVE) continue;
      const moonpool_holding *holding = mp_holding_of(census, block);
      if (!is_asleep && holding) tally->declared[holding->kind] += block->requested;
      if (!is_asleep && !holding) is_whole = is_whole && add_undeclared(tally, stacks, block, &by_stack[block->stack]);
      block->marks &= (uint8_t)~MP_OF_THIS_STEP;
    }
  }
  free(by_stack);
  return is_whole;
}

void mp_destroy_tally(mp_live_tally *tally) {
  free(tally->undeclared.items);
  mp_stacks_destroy(&tally->stacks);
}
