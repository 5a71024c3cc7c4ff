/* The policy lock, and carrying a policy's settings to the devices. */
#include "alloc/policy/state.h"

static void adopt_settings(mp_policy_view *view) {
  const mp_policy *policy = view->state->policy;
  mp_cache *cache = view->cache;
  mp_lock(cache);
  cache->ledger.policy_limit =
      policy ? mp_resolve_limit(policy->limits[view->gpu->ordinal], view->gpu->capacity) : SIZE_MAX;
  cache->oversize = policy ? policy->oversize : SIZE_MAX;
  view->max_pending = policy ? policy->max_pending : SIZE_MAX;
  view->grow_reads_totals = policy && policy->grow && !policy->grow_is_shipped;
  view->has_gc_target = policy && policy->gc_target;
  view->has_on_watermark = policy && policy->notices >> MP_ON_WATERMARK & 1;
  view->spills = policy && policy->spills;
  view->headroom = policy ? policy->headroom : SIZE_MAX;
  view->gives = policy && policy->give;
  view->ask_wait_us = policy && policy->asks ? policy->ask_wait_us : -1;
  view->watermark = 0;
  mp_unlock(cache);
}

void mp_add_view(mp_policy_view *view) {
  MP_ASSERT(mp_holds_policy(view->state));
  mp_policy_state *state = view->state;
  view->next = state->views;
  state->views = view;
  adopt_settings(view);
  if (state->phase) mp_log_mark(view->cache, MP_EVENT_PHASE, state->phase);
  if (state->plain) mp_log_mark(view->cache, MP_EVENT_REQUIRE_PLAIN, true);
  if (state->max_split) mp_log_mark(view->cache, MP_EVENT_MAX_SPLIT, state->max_split);
}

void mp_clear_memos(mp_policy_state *state) {
  MP_ASSERT(mp_holds_policy(state));
  MP_EACH (view, state->views) {
    mp_lock(view->cache);
    mp_memo_clear(&view->cache->memo);
    mp_unlock(view->cache);
  }
}

void mp_log_mark_on_all(mp_policy_state *state, mp_action action, uint64_t value) {
  MP_ASSERT(mp_holds_policy(state));
  MP_EACH (view, state->views) mp_log_mark(view->cache, action, value);
}

void mp_apply_policy_changes(mp_policy_state *state) {
  MP_ASSERT(mp_holds_policy(state));
  mp_policy *policy = state->policy;
  if (!policy) return;
  if (policy->forget) mp_clear_memos(state);
  MP_EACH (view, policy->limits_changed ? state->views : NULL) adopt_settings(view);
  if (policy->new_faults) state->faults += policy->new_faults;
  policy->limits_changed = policy->forget = false;
  policy->new_faults = 0;
}

mp_policy *mp_lock_policy(mp_policy_state *state) {
  mp_mutex_lock(&state->lock, MP_POLICY_LOCK);
  return state->policy;
}

void mp_unlock_policy(mp_policy_state *state) {
  mp_apply_policy_changes(state);
  mp_mutex_unlock(&state->lock, MP_POLICY_LOCK);
}

mp_callbacks mp_copy_callbacks(mp_policy_state *state) {
  mp_lock_policy(state);
  mp_callbacks callbacks = state->callbacks;
  mp_unlock_policy(state);
  return callbacks;
}
