/* A policy in C that answers at random. */
#include "wild.h"

#include <stdlib.h>

#include "alloc/host.h"
#include "dice.h"
#include "script/policy/state.h"
#include "trial.h"

typedef struct {
  mp_script script; /* first: the loader takes any policy that it replaces for one of its own */
  uint64_t dice, madness;
  size_t page;
} wild;

static uint64_t *dice_of(mp_policy *policy) { return &((wild *)policy)->dice; }

/* Mostly the sensible answer, so that the job gets somewhere. */
static size_t or_nonsense(mp_policy *policy, size_t sensible) {
  uint64_t *dice = dice_of(policy);
  if (!one_in(dice, ((wild *)policy)->madness)) return sensible;
  if (one_in(dice, 2)) return roll(dice, 2ULL << roll(dice, 32));
  return PICK(dice, 0, 1, 511, 513, MP_SIZE_MAX, MP_SIZE_MAX + 512, SIZE_MAX / 2, SIZE_MAX - 511, SIZE_MAX - 1,
              SIZE_MAX);
}

static void on_round(mp_policy *policy, const mp_request *request, size_t *rounded) {
  *rounded = or_nonsense(policy, mp_round_up(request->size, PICK(dice_of(policy), 512, 512, 4096, MP_MIB)));
  if (one_in(dice_of(policy), ((wild *)policy)->madness)) *rounded -= 512;
}

static void on_split(mp_policy *policy, const mp_request *request, mp_split *split) {
  uint64_t *dice = dice_of(policy);
  split->max_block = or_nonsense(policy, one_in(dice, 4) ? 2 * request->rounded : SIZE_MAX);
  split->min_remainder = or_nonsense(policy, one_in(dice, 4) ? MP_MIB : 0);
  split->plain = one_in(dice, 16);
  split->on_host = one_in(dice, 16);
}

static void on_grow(mp_policy *policy, const mp_miss *miss, mp_growth *growth) {
  uint64_t *dice = dice_of(policy);
  growth->segment = one_in(dice, 12) ? or_nonsense(policy, miss->request->rounded + roll(dice, 8 * MP_MIB)) : 0;
  growth->page = or_nonsense(policy, ((wild *)policy)->page);
  growth->unit = or_nonsense(policy, one_in(dice, 2) ? growth->page : 1);
  growth->stitch = or_nonsense(policy, PICK(dice, 0, 0, 8 * MP_MIB, SIZE_MAX));
  growth->remember = or_nonsense(policy, miss->memory.reserved * PICK(dice, 1, 4, 4));
  growth->borrow = one_in(dice, 2);
  growth->apart = one_in(dice, 2);
}

static void on_gc_target(mp_policy *policy, const mp_gc_question *question, size_t *bytes) {
  *bytes = one_in(dice_of(policy), 8) ? or_nonsense(policy, roll(dice_of(policy), question->memory.idle + 1)) : 0;
}

static void on_gc(mp_policy *policy, const mp_gc_question *question, const mp_idle *idle, size_t count,
                  mp_victims *victims) {
  for (size_t i = 0; i < count; i++) victims->order[i] = or_nonsense(policy, roll(dice_of(policy), count));
  victims->count = or_nonsense(policy, count);
  victims->all = one_in(dice_of(policy), 4);
}

static void on_oom(mp_policy *policy, const mp_oom_question *question, mp_remedy *remedy) {
  uint64_t *dice = dice_of(policy);
  remedy->kind = (mp_remedy_kind)or_nonsense(policy, roll(dice, MP_REMEDIES));
  remedy->bytes = or_nonsense(policy, 0);
  remedy->timeout_us = (int64_t)or_nonsense(policy, PICK(dice, 0, 1, 3000, MP_FOREVER));
}

static void on_give(mp_policy *policy, const mp_give_question *question, mp_gift *gift) {
  gift->trim = or_nonsense(policy, question->ask->bytes);
  for (size_t at = 0; at < MP_MOST_OFFERS; at++) gift->sleeps[at] = one_in(dice_of(policy), 2);
}

static void observe(mp_policy *policy, const mp_notice *notice) {
  uint64_t *dice = dice_of(policy);
  if (one_in(dice, 8)) policy->deferred.trims[roll(dice, 3)] = or_nonsense(policy, 30 * MP_MIB);
  policy->forget = one_in(dice, 4);
}

static void destroy(mp_policy *policy) { free(policy); }

void load_wild_policy(moonpool *allocator, uint64_t seed) {
  wild *made = calloc(1, sizeof *made);
  REQUIRE(made, "there is no memory for a policy");
  made->madness = PICK(&seed, 3, 20, 200, UINT64_MAX);
  made->page = PICK(&seed, 2, 2, 4, 6, 20) * MP_MIB;
  mp_policy *policy = &made->script.policy;
  *policy =
      (mp_policy){on_round, on_split, on_grow, on_gc_target, on_gc, on_oom, on_give, observe, destroy, .notices = ~0U};
  policy->oversize = PICK(&seed, 0, 20 * MP_MIB, SIZE_MAX);
  policy->max_pending = PICK(&seed, 0, 30 * MP_MIB, SIZE_MAX, SIZE_MAX);
  policy->headroom = PICK(&seed, 0, 1, 30 * MP_MIB, SIZE_MAX - 1, SIZE_MAX);
  policy->asks = one_in(&seed, 2);
  policy->host_budget = PICK(&seed, 0, 50 * MP_MIB, SIZE_MAX, SIZE_MAX);
  for (int device = 0; device < MP_MAX_DEVICES; device++) policy->limits[device] = MP_NO_LIMIT;
  made->dice = seed;
  mp_set_policy(allocator, policy);
}
