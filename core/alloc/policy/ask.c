/* Asking the policy, and the answers of last resort. */
#include "alloc/policy/ask.h"

#include "alloc/policy/labels.h"
#include "support/error.h"

enum { DEFAULT_WAIT_US = 1000000, STITCHES_PER_BYTE = 32, DEFAULT_PAGE_BYTES = 20 * MP_MIB };

mp_request mp_request_of(const mp_policy_view *view, mp_request_key key, size_t rounded) {
  return (mp_request){key.size,
                      rounded,
                      view->gpu->ordinal,
                      key.stream,
                      mp_private_id(key.pool),
                      mp_phase_of(&view->state->names, key.labels),
                      mp_tag_of(&view->state->names, key.labels)};
}

static size_t ask_round(mp_policy *policy, const mp_request *request) {
  size_t least = mp_round_up(request->size, MP_BLOCK_UNIT), rounded = least;
  if (policy && policy->round) policy->round(policy, request, &rounded);
  return rounded >= least && rounded <= MP_SIZE_MAX && rounded % MP_BLOCK_UNIT == 0 ? rounded : least;
}

static mp_split ask_split(mp_policy *policy, const mp_request *request) {
  mp_split split = {.max_block = SIZE_MAX, .min_remainder = MP_BLOCK_UNIT};
  if (policy && policy->split) policy->split(policy, request, &split);
  return (mp_split){mp_max(split.max_block, request->rounded), mp_max(split.min_remainder, MP_BLOCK_UNIT), split.plain,
                    split.on_host};
}

static void obey_max_split(mp_recipe *recipe, size_t max_split) {
  enum { MOST_UNUSED_BYTES = 20 * MP_MIB }; /* PyTorch's max_non_split_rounding_mb */
  if (!max_split || recipe->rounded <= MP_SMALL_MAX) return;
  bool is_oversize = recipe->rounded >= max_split;
  recipe->max_block = mp_min(recipe->max_block, (is_oversize ? recipe->rounded + MOST_UNUSED_BYTES : max_split) - 1);
  if (is_oversize) recipe->min_remainder = SIZE_MAX;
}

/* The policy lock is held until the recipe is stored, so that a reload cannot come between. */
int mp_ask_recipe(mp_policy_view *view, mp_pool *pool, mp_request_key key, mp_recipe *out) {
  mp_policy *policy = mp_lock_policy(view->state);
  mp_request request = mp_request_of(view, key, 0);
  request.rounded = ask_round(policy, &request);
  mp_split split = ask_split(policy, &request);
  bool forbidden = view->state->plain || (policy && policy->plain && !view->state->host_reads_settings);
  *out = (mp_recipe){key, mp_size_class(request.rounded), NULL, request.rounded, split.max_block, split.min_remainder};
  mp_lock(view->cache);
  bool plain = split.plain || !mp_pool_may_map(pool) || (forbidden && !pool->arena.region) || !view->gpu->granularity;
  if (split.on_host && !plain && !mp_private_id(pool->id)) out->key.pool |= MP_PREFERS_HOST;
  if (plain) obey_max_split(out, view->state->max_split);
  if (pool->options.no_split) out->min_remainder = SIZE_MAX;
  out->heap = mp_heap_of(view->pools, pool, key.stream, request.rounded <= MP_SMALL_MAX ? MP_SMALL : MP_LARGE,
                         plain ? MP_PLAIN : MP_ON_DEVICE);
  if (out->heap) mp_memo_put(&view->cache->memo, out);
  mp_unlock(view->cache);
  mp_unlock_policy(view->state);
  return out->heap ? MOONPOOL_OK : MP_NO_HOST_MEMORY();
}

static size_t in_units(size_t bytes, size_t unit) { return mp_round_up(mp_max(mp_min(bytes, MP_SIZE_MAX), 1), unit); }

mp_growth mp_ask_grow(mp_policy_view *view, const mp_miss *miss, bool needs_pages) {
  size_t rounded = miss->request->rounded;
  mp_growth growth = {.segment = rounded, .stitch = SIZE_MAX, .remember = STITCHES_PER_BYTE * miss->memory.reserved};
  mp_policy *policy = mp_lock_policy(view->state);
  if (policy && policy->grow) policy->grow(policy, miss, &growth);
  mp_unlock_policy(view->state);
  if (needs_pages && growth.segment && !miss->plain) {
    growth.page = rounded <= MP_SMALL_MAX ? 1 : DEFAULT_PAGE_BYTES;
    growth.segment = 0;
  }
  if (growth.segment || miss->plain) {
    growth.segment = in_units(mp_max(growth.segment, rounded), MP_SEGMENT_UNIT);
  } else {
    growth.page = in_units(growth.page, view->gpu->granularity);
    growth.unit = in_units(growth.unit, view->gpu->granularity);
    growth.stitch = mp_max(growth.stitch, view->gpu->granularity);
  }
  return growth;
}

size_t mp_ask_gc_target(mp_policy_view *view, const mp_gc_question *question) {
  size_t bytes = 0;
  mp_policy *policy = mp_lock_policy(view->state);
  if (policy && policy->gc_target) policy->gc_target(policy, question, &bytes);
  mp_unlock_policy(view->state);
  return bytes;
}

void mp_ask_gc(mp_policy_view *view, const mp_gc_question *question, const mp_idle *idle, size_t count,
               mp_victims *out) {
  for (size_t i = 0; i < count; i++) out->order[i] = i;
  out->count = count;
  out->all = false;
  mp_policy *policy = mp_lock_policy(view->state);
  if (policy && policy->gc) policy->gc(policy, question, idle, count, out);
  mp_unlock_policy(view->state);

  size_t kept = 0;
  for (size_t i = 0; i < mp_min(out->count, count); i++) {
    if (out->order[i] < count) out->order[kept++] = out->order[i];
  }
  out->count = kept;
}

static mp_remedy_kind last_resort(const mp_oom_question *question) {
  const int *tried = question->tried;
  if (tried[MP_REMEDY_RELEASE] <= tried[MP_REMEDY_HOST]) return MP_REMEDY_RELEASE;
  return tried[MP_REMEDY_HOST] ? MP_REMEDY_FAIL : MP_REMEDY_HOST;
}

mp_remedy mp_ask_oom(mp_policy_view *view, const mp_oom_question *question) {
  mp_remedy remedy = {.kind = last_resort(question), .timeout_us = -1};
  mp_policy *policy = mp_lock_policy(view->state);
  if (policy && policy->oom) policy->oom(policy, question, &remedy);
  mp_unlock_policy(view->state);
  if ((unsigned)remedy.kind >= MP_REMEDIES) remedy.kind = last_resort(question);
  if (!remedy.bytes)
    remedy.bytes = remedy.kind == MP_REMEDY_WAIT ? question->miss.request->rounded : question->shortfall;
  if (remedy.timeout_us < 0 && remedy.kind == MP_REMEDY_ASK) remedy.timeout_us = 0;
  if (remedy.timeout_us < 0) remedy.timeout_us = remedy.kind == MP_REMEDY_WAIT ? DEFAULT_WAIT_US : MP_FOREVER;
  return remedy;
}

mp_gift mp_ask_give(mp_policy_view *view, const mp_give_question *question) {
  mp_gift gift = {0};
  mp_policy *policy = mp_lock_policy(view->state);
  if (policy && policy->give) policy->give(policy, question, &gift);
  mp_unlock_policy(view->state);
  return gift;
}
