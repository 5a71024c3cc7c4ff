/* Asking the policy: each function takes the policy lock, offers the core's own answer, and returns one that is safe to
 * act on. No device lock may be held. */
#pragma once

#include "alloc/policy/state.h"

/* Asks `round` and `split`, and remembers the answers. `pool` must be pinned. */
int mp_ask_recipe(mp_policy_view *view, mp_pool *pool, mp_request_key key, mp_recipe *out);

/* A recipe's request as hooks see it. It needs no lock. */
mp_request mp_request_of(const mp_policy_view *view, mp_request_key key, size_t rounded);

/* With `needs_pages`, the answer is a segment only if the miss is plain. */
mp_growth mp_ask_grow(mp_policy_view *view, const mp_miss *miss, bool needs_pages);

size_t mp_ask_gc_target(mp_policy_view *view, const mp_gc_question *question);

/* `idle` comes oldest first. An index may be repeated in the answer. */
void mp_ask_gc(mp_policy_view *view, const mp_gc_question *question, const mp_idle *idle, size_t count,
               mp_victims *out);

mp_remedy mp_ask_oom(mp_policy_view *view, const mp_oom_question *question);

mp_gift mp_ask_give(mp_policy_view *view, const mp_give_question *question);
