/* Phases, tags and regions. A request's *labels* are the slots of its phase's name and its tag's, in one word.
 *
 * The word that a device keeps for the hot path has the phase alone. While any thread has a tag or a region it also has
 * a bit that no recipe has, so that every request takes the slow path, where the thread is asked. */
#pragma once

#include "alloc/policy/state.h"

/* These take the policy lock. NULL is none, and a tag is the calling thread's. */
int mp_set_phase(mp_policy_state *state, const char *phase);
int mp_set_tag(mp_policy_state *state, const char *tag);

int mp_begin_region(mp_policy_state *state, const char *name);
int mp_end_region(mp_policy_state *state);

/* NULL, with a message, if no thread has ever been in it. The caller releases the name. */
mp_name *mp_hold_region(mp_policy_state *state, const char *text);

/* Under the policy lock. */
void mp_adopt_labels(mp_policy_view *view);

/* Under the device lock: the labels of this thread's requests. */
uint32_t mp_own_labels(const mp_policy_view *view);

/* The same: false if the thread has begun no region. A NULL one is outside them all. */
bool mp_own_region(const mp_policy_view *view, const mp_region **region);

/* The ids of the names, or 0 for none. They need no lock. */
static inline uint32_t mp_phase_of(const mp_names *names, uint32_t labels) {
  return names->ids[labels % MP_NAME_SLOTS];
}
static inline uint32_t mp_tag_of(const mp_names *names, uint32_t labels) {
  return names->ids[labels / MP_NAME_SLOTS % MP_NAME_SLOTS];
}

void mp_labels_destroy(mp_policy_state *state);
