/* Phases, tags and regions. */
#include "alloc/policy/labels.h"

#include <stdlib.h>

#include "support/error.h"

#define SOMEONE_IS_TAGGED (1U << 31)

/* A region that a thread has begun. */
typedef struct scope {
  mp_policy_state *state;
  mp_name *name; /* NULL outside all regions */
  struct scope *outer;
} scope;

void mp_adopt_labels(mp_policy_view *view) {
  MP_ASSERT(mp_holds_policy(view->state));
  mp_lock(view->cache);
  view->cache->labels = mp_slot_of(view->state->phase) | (view->state->tagged_threads ? SOMEONE_IS_TAGGED : 0);
  mp_unlock(view->cache);
}

static void update_devices(mp_policy_state *state) {
  MP_EACH (view, state->views) mp_adopt_labels(view);
}

static void untag(mp_policy_state *state, mp_name *name) {
  if (state->abandoned) return;
  mp_lock_policy(state);
  mp_release_name(name);
  state->tagged_threads--;
  update_devices(state);
  mp_unlock_policy(state);
}

static void drop_tag(void *tag) {
  char *table = (char *)((mp_name *)tag)->table;
  untag((mp_policy_state *)(table - offsetof(mp_policy_state, names)), tag);
}

static void drop_scopes(void *innermost) {
  for (scope *own = innermost, *outer; own; own = outer) {
    outer = own->outer;
    untag(own->state, own->name);
    free(own);
  }
}

void mp_labels_destroy(mp_policy_state *state) {
  state->abandoned = true; /* Its devices have gone. */
  if (state->has_keys) {
    drop_scopes(pthread_getspecific(state->region_key));
    pthread_key_delete(state->tag_key);
    pthread_key_delete(state->region_key);
  }
  mp_names_destroy(&state->names);
}

bool mp_own_region(const mp_policy_view *view, const mp_region **region) {
  MP_ASSERT(mp_holds_lock(view->cache));
  const scope *own = view->cache->labels & SOMEONE_IS_TAGGED ? pthread_getspecific(view->state->region_key) : NULL;
  *region = own && own->name ? &own->name->region : NULL;
  return own;
}

uint32_t mp_own_labels(const mp_policy_view *view) {
  MP_ASSERT(mp_holds_lock(view->cache));
  const mp_name *tag = view->cache->labels & SOMEONE_IS_TAGGED ? pthread_getspecific(view->state->tag_key) : NULL;
  return view->cache->labels % MP_NAME_SLOTS + (tag ? mp_slot_of(tag->id) * MP_NAME_SLOTS : 0);
}

/* A process has few keys, so they are made at the first need. */
static bool make_keys(mp_policy_state *state) {
  if (state->has_keys || pthread_key_create(&state->tag_key, drop_tag)) return state->has_keys;
  state->has_keys = !pthread_key_create(&state->region_key, drop_scopes);
  if (!state->has_keys) pthread_key_delete(state->tag_key);
  return state->has_keys;
}

/* A region that has a pool is in use. Recipes go by slot, so they go too. */
static void make_room(mp_policy_state *state) {
  MP_EACH (view, state->views) {
    mp_lock(view->cache);
    MP_EACH_POOL (pool, view->pools) {
      if (pool->arena.region) mp_touch_name(&state->names, pool->arena.region->label);
    }
    mp_unlock(view->cache);
  }
  mp_forget_old_names(&state->names);
  mp_clear_memos(state);
}

/* The caller holds the name, if it is not NULL. */
static int intern(mp_policy_state *state, const char *text, mp_name **out) {
  MP_ASSERT(mp_holds_policy(state));
  *out = text ? mp_hold_name(&state->names, text) : NULL;
  if (*out || !text || !*text) return MOONPOOL_OK;
  if (mp_names_are_full(&state->names)) make_room(state);
  if (mp_names_are_full(&state->names))
    return MP_MISUSE("too many regions have memory or are asleep: free some, and empty the cache");
  *out = make_keys(state) ? mp_add_name(&state->names, text) : NULL;
  return *out ? MOONPOOL_OK : MP_NO_HOST_MEMORY();
}

/* Each of these keeps the hold on its name if it succeeds. */

static int set_phase(mp_policy_state *state, mp_name *phase) {
  mp_release_name(state->phase_name);
  state->phase_name = phase;
  state->phase = phase ? phase->id : 0;
  mp_log_mark_on_all(state, MP_EVENT_PHASE, state->phase);
  return MOONPOOL_OK;
}

static int set_tag(mp_policy_state *state, mp_name *tag) {
  if (!state->has_keys) return MOONPOOL_OK;
  mp_name *before = pthread_getspecific(state->tag_key);
  if (pthread_setspecific(state->tag_key, tag)) return MP_NO_HOST_MEMORY();
  state->tagged_threads += (uint32_t)((tag != NULL) - (before != NULL));
  mp_release_name(before);
  return MOONPOOL_OK;
}

static int begin_region(mp_policy_state *state, mp_name *name) {
  scope *own = make_keys(state) ? malloc(sizeof *own) : NULL;
  if (own) *own = (scope){state, name, pthread_getspecific(state->region_key)};
  if (!own || pthread_setspecific(state->region_key, own)) {
    free(own);
    return MP_NO_HOST_MEMORY();
  }
  if (name && !name->region.label) name->region.label = name->id;
  state->tagged_threads++;
  return MOONPOOL_OK;
}

static int end_region(mp_policy_state *state, mp_name *unused) {
  scope *own = state->has_keys ? pthread_getspecific(state->region_key) : NULL;
  if (!own) return MP_MISUSE("this thread has begun no region");
  pthread_setspecific(state->region_key, own->outer);
  state->tagged_threads--;
  mp_release_name(own->name);
  free(own);
  return MOONPOOL_OK;
}

static int change(mp_policy_state *state, const char *text, int (*set)(mp_policy_state *, mp_name *)) {
  mp_name *name;
  mp_lock_policy(state);
  int status = intern(state, text, &name);
  if (!status) status = set(state, name);
  if (status) mp_release_name(name);
  update_devices(state);
  mp_unlock_policy(state);
  return status;
}

int mp_set_phase(mp_policy_state *state, const char *phase) { return change(state, phase, set_phase); }

int mp_set_tag(mp_policy_state *state, const char *tag) { return change(state, tag, set_tag); }

int mp_begin_region(mp_policy_state *state, const char *name) { return change(state, name, begin_region); }

int mp_end_region(mp_policy_state *state) { return change(state, NULL, end_region); }

mp_name *mp_hold_region(mp_policy_state *state, const char *text) {
  mp_lock_policy(state);
  mp_name *name = mp_hold_name(&state->names, text);
  bool is_region = name && name->region.label;
  mp_unlock_policy(state);
  if (is_region) return name;
  mp_release_name(name);
  return MP_FAIL(NULL, "no region is named \"%.200s\"", text);
}
