/* Marking the blocks that the host declares, and adding up all live blocks by kind. */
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

/* Marks the live blocks that the ring shows to be born since the last step, and gives the birth of the others. A block
 * keeps no date of its own, which every allocation would have to write. */
static mp_birth mark_this_step(mp_cache *cache) {
  const mp_ring *ring = &cache->ledger.ring;
  for (size_t age = 0; cache->ledger.steps.count && age < mp_ring_count(ring); age++) {
    const mp_event *event = mp_ring_back(ring, age);
    if (event->action == MP_EVENT_STEP) return MP_BORN_EARLIER;
    mp_block *block = event->action == MP_EVENT_ALLOC ? live_block(cache, event->address) : NULL;
    if (block) block->marks |= MP_OF_THIS_STEP;
  }
  return MP_BORN_UNKNOWN;
}

static mp_origin origin_of(const mp_stacks *stacks, uint32_t number, bool of_request) {
  if (!number) return MP_IN_OTHER;
  const mp_stack *stack = &stacks->list.items[number - 1];
  const moonpool_frame *frames = stacks->frames.items + stack->first;
  return of_request && mp_is_in_backward(frames, stack->depth) ? MP_IN_BACKWARD : mp_origin_of(frames, stack->depth);
}

static uint32_t stack_of_request(const mp_ring *ring, size_t size) {
  for (size_t age = 0; age < mp_ring_count(ring); age++) {
    const mp_event *event = mp_ring_back(ring, age);
    if (event->action == MP_EVENT_OOM && event->size == size) return event->stack;
  }
  return 0;
}

void mp_sum_kinds(const mp_census *census, const mp_attribution *attribution, mp_oom_info *oom) {
  mp_cache *cache = census->cache;
  MP_ASSERT(mp_holds_lock(cache));
  const mp_stacks *stacks = &attribution->stacks;
  uint8_t *origins = census->facts.taken ? calloc(stacks->list.count + 1, 1) : NULL; /* by stack, plus 1 */
  if (!origins) return;
  oom->has_kinds = true;
  oom->origin = origin_of(stacks, stack_of_request(&cache->ledger.ring, oom->size), true);
  mp_birth others = mark_this_step(cache);
  MP_EACH_SEGMENT (at, attribution->pools) {
    MP_EACH_BLOCK (block, at.edge) {
      if (block->state != MP_LIVE) continue;
      mp_birth birth = block->marks & MP_OF_THIS_STEP ? MP_BORN_THIS_STEP : others;
      block->marks &= (uint8_t)~MP_OF_THIS_STEP;
      if (at.mapped && at.pool->arena.is_asleep) continue;
      const moonpool_holding *holding = mp_holding_of(census, block);
      uint8_t *origin = &origins[block->stack];
      if (!holding && !*origin) *origin = (uint8_t)(origin_of(stacks, block->stack, false) + 1);
      oom->kinds[holding ? (mp_holding_kind)holding->kind
                         : mp_undeclared_kind(*origin - 1, birth, block->heap->pool_id)] += block->requested;
    }
  }
  free(origins);
  const size_t *expected = census->facts.expected, *kinds = oom->kinds;
  size_t to_come =
      expected[MP_HOLDS_GRADIENTS] + expected[MP_HOLDS_OPTIMIZER] + expected[MP_HOLDS_OPTIMIZER_TEMPORARIES];
  size_t passing = kinds[MP_HOLDS_ACTIVATIONS] + kinds[MP_HOLDS_OPTIMIZER_TEMPORARIES];
  bool is_fresh = census->facts.allocations == allocations(cache);
  oom->update_need = to_come && is_fresh ? mp_excess(oom->parts[MP_PART_LIVE], passing) + to_come : 0;
}
