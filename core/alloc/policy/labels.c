/* Phases, tags and regions. */
#include "alloc/policy/labels.h"

#include <stdlib.h>
#include <string.h>

#include "support/error.h"

#define SOMEONE_IS_TAGGED (1U << 31)

typedef struct mp_label {
  mp_policy_state *state;
  uint32_t number;
  mp_region region; /* Its label is 0 until the name is used for one. */
  char name[];
} mp_label;

/* A region that a thread has begun. */
typedef struct scope {
  mp_policy_state *state;
  const mp_region *region;
  struct scope *outer;
} scope;

void mp_adopt_labels(mp_policy_view *view) {
  MP_ASSERT(mp_holds_policy(view->state));
  mp_lock(view->cache);
  view->cache->labels = view->state->phase | (view->state->tagged_threads ? SOMEONE_IS_TAGGED : 0);
  mp_unlock(view->cache);
}

static void update_devices(mp_policy_state *state) {
  MP_EACH (view, state->views) mp_adopt_labels(view);
}

static void untag(mp_policy_state *state) {
  if (state->abandoned) return;
  mp_lock_policy(state);
  state->tagged_threads--;
  update_devices(state);
  mp_unlock_policy(state);
}

static void drop_tag(void *tag) { untag(((mp_label *)tag)->state); }

static void drop_scopes(void *innermost) {
  for (scope *own = innermost, *outer; own; own = outer) {
    outer = own->outer;
    untag(own->state);
    free(own);
  }
}

void mp_labels_destroy(mp_policy_state *state) {
  if (!state->has_keys) return;
  state->abandoned = true; /* Its devices have gone. */
  drop_scopes(pthread_getspecific(state->region_key));
  pthread_key_delete(state->tag_key);
  pthread_key_delete(state->region_key);
  for (uint32_t number = 1; number <= state->label_count; number++) free(state->labels[number]);
}

bool mp_own_region(const mp_policy_view *view, const mp_region **region) {
  MP_ASSERT(mp_holds_lock(view->cache));
  const scope *own = view->cache->labels & SOMEONE_IS_TAGGED ? pthread_getspecific(view->state->region_key) : NULL;
  *region = own ? own->region : NULL;
  return own;
}

uint32_t mp_own_labels(const mp_policy_view *view) {
  MP_ASSERT(mp_holds_lock(view->cache));
  const mp_label *tag = view->cache->labels & SOMEONE_IS_TAGGED ? pthread_getspecific(view->state->tag_key) : NULL;
  return view->cache->labels % MP_LABELS + (tag ? tag->number * MP_LABELS : 0);
}

static const char *name_of(const mp_policy_state *state, uint32_t number) {
  return number ? state->labels[number]->name : NULL;
}

const char *mp_phase_name(const mp_policy_state *state, uint32_t labels) { return name_of(state, labels % MP_LABELS); }

const char *mp_tag_name(const mp_policy_state *state, uint32_t labels) {
  return name_of(state, labels / MP_LABELS % MP_LABELS);
}

/* A process has few keys, so they are made at the first need. */
static bool make_keys(mp_policy_state *state) {
  if (state->has_keys || pthread_key_create(&state->tag_key, drop_tag)) return state->has_keys;
  state->has_keys = !pthread_key_create(&state->region_key, drop_scopes);
  if (!state->has_keys) pthread_key_delete(state->tag_key);
  return state->has_keys;
}

static mp_label *find(const mp_policy_state *state, const char *name) {
  for (uint32_t number = 1; number <= state->label_count; number++) {
    if (!strcmp(state->labels[number]->name, name)) return state->labels[number];
  }
  return NULL;
}

static int intern(mp_policy_state *state, const char *name, mp_label **out) {
  MP_ASSERT(mp_holds_policy(state));
  *out = name ? find(state, name) : NULL;
  if (*out || !name || !*name) return MOONPOOL_OK;
  if (state->label_count == MP_LABELS - 1) return MP_MISUSE("there are already %d phases and tags", MP_LABELS - 1);
  size_t size = strlen(name) + 1;
  mp_label *label = malloc(sizeof *label + size);
  if (!label || !make_keys(state)) {
    free(label);
    return MP_NO_HOST_MEMORY();
  }
  *label = (mp_label){state, ++state->label_count};
  memcpy(label->name, name, size);
  *out = state->labels[label->number] = label;
  return MOONPOOL_OK;
}

static int set_phase(mp_policy_state *state, mp_label *phase) {
  state->phase = phase ? phase->number : 0;
  mp_log_mark_on_all(state, MP_EVENT_PHASE, state->phase);
  return MOONPOOL_OK;
}

static int set_tag(mp_policy_state *state, mp_label *tag) {
  if (!state->label_count) return MOONPOOL_OK;
  bool had_one = pthread_getspecific(state->tag_key) != NULL;
  if (pthread_setspecific(state->tag_key, tag)) return MP_NO_HOST_MEMORY();
  state->tagged_threads += (uint32_t)((tag != NULL) - had_one);
  return MOONPOOL_OK;
}

static int begin_region(mp_policy_state *state, mp_label *label) {
  scope *own = make_keys(state) ? malloc(sizeof *own) : NULL;
  if (own) *own = (scope){state, label ? &label->region : NULL, pthread_getspecific(state->region_key)};
  if (!own || pthread_setspecific(state->region_key, own)) {
    free(own);
    return MP_NO_HOST_MEMORY();
  }
  if (label && !label->region.label) label->region.label = label->number;
  state->tagged_threads++;
  return MOONPOOL_OK;
}

static int end_region(mp_policy_state *state, mp_label *unused) {
  scope *own = state->has_keys ? pthread_getspecific(state->region_key) : NULL;
  if (!own) return MP_MISUSE("this thread has begun no region");
  pthread_setspecific(state->region_key, own->outer);
  state->tagged_threads--;
  free(own);
  return MOONPOOL_OK;
}

static int change(mp_policy_state *state, const char *name, int (*set)(mp_policy_state *, mp_label *)) {
  mp_label *label;
  mp_lock_policy(state);
  int status = intern(state, name, &label);
  if (!status) status = set(state, label);
  update_devices(state);
  mp_unlock_policy(state);
  return status;
}

int mp_set_phase(mp_policy_state *state, const char *phase) { return change(state, phase, set_phase); }

int mp_set_tag(mp_policy_state *state, const char *tag) { return change(state, tag, set_tag); }

int mp_begin_region(mp_policy_state *state, const char *name) { return change(state, name, begin_region); }

int mp_end_region(mp_policy_state *state) { return change(state, NULL, end_region); }

mp_region *mp_find_region(mp_policy_state *state, const char *name) {
  mp_lock_policy(state);
  mp_label *label = find(state, name);
  bool is_region = label && label->region.label;
  mp_unlock_policy(state);
  return is_region ? &label->region : MP_FAIL(NULL, "no region is named \"%.200s\"", name);
}
