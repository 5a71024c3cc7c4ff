/* The table of names. */
#include "alloc/policy/names.h"

#include <search.h>
#include <stdlib.h>
#include <string.h>

enum { RECENT_USES = MP_NAME_SLOTS / 2 };

static void lock(mp_names *names) { mp_mutex_lock(&names->lock, MP_NAMES_LOCK); }
static void unlock(mp_names *names) { mp_mutex_unlock(&names->lock, MP_NAMES_LOCK); }

static int by_text(const void *left, const void *right) {
  return strcmp(((const mp_name *)left)->text, ((const mp_name *)right)->text);
}

static mp_name *with_id(const mp_names *names, uint32_t id) {
  mp_name *name = names->by_slot[mp_slot_of(id)];
  return name && name->id == id ? name : NULL;
}

static bool is_full(const mp_names *names) { return names->count == MP_NAME_SLOTS - 1; }

mp_name *mp_hold_name(mp_names *names, const char *text) {
  lock(names);
  mp_name **found = tfind(&(mp_name){text}, &names->by_text, by_text), *name = found ? *found : NULL;
  if (name) name->holders++;
  unlock(names);
  return name;
}

void mp_release_name(mp_name *name) {
  if (!name || name->table->abandoned) return;
  mp_names *names = name->table;
  lock(names);
  name->holders--;
  name->used_at = ++names->uses;
  unlock(names);
}

static void release_at_thread_exit(void *name) { mp_release_name(name); }

static bool enter(mp_names *names, mp_name *name) {
  /* A process has few keys, so it is made at the first need. */
  if (!names->has_key) names->has_key = !pthread_key_create(&names->reader_key, release_at_thread_exit);
  if (!names->has_key || is_full(names) || !tsearch(name, &names->by_text, by_text)) return false;
  uint32_t slot = names->last_slot;
  do slot = slot % (MP_NAME_SLOTS - 1) + 1;
  while (names->by_slot[slot]);
  uint32_t last_id = names->ids[slot];
  name->id = last_id ? last_id + MP_NAME_SLOTS : slot;
  names->ids[slot] = name->id;
  names->by_slot[names->last_slot = slot] = name;
  names->count++;
  return true;
}

mp_name *mp_add_name(mp_names *names, const char *text) {
  size_t size = strlen(text) + 1;
  mp_name *name = malloc(sizeof *name + size);
  if (!name) return NULL;
  *name = (mp_name){memcpy(name + 1, text, size), names, .holders = 1};
  lock(names);
  bool entered = enter(names, name);
  unlock(names);
  if (entered) return name;
  free(name);
  return NULL;
}

const char *mp_read_name(mp_names *names, uint32_t id) {
  if (!id) return NULL;
  lock(names);
  mp_name *name = with_id(names, id), *before = name ? pthread_getspecific(names->reader_key) : NULL;
  bool is_held = name && !pthread_setspecific(names->reader_key, name);
  if (is_held) name->holders++;
  if (is_held && before) before->holders--;
  unlock(names);
  return is_held ? name->text : NULL;
}

bool mp_names_are_full(mp_names *names) {
  lock(names);
  bool full = is_full(names);
  unlock(names);
  return full;
}

void mp_touch_name(mp_names *names, uint32_t id) {
  lock(names);
  mp_name *name = with_id(names, id);
  if (name) name->used_at = names->uses;
  unlock(names);
}

static void forget(mp_names *names, mp_name *name) {
  tdelete(name, &names->by_text, by_text);
  names->by_slot[mp_slot_of(name->id)] = NULL;
  names->count--;
  free(name);
}

static void forget_old(mp_names *names, bool regions_too) {
  for (uint32_t slot = 1; slot < MP_NAME_SLOTS; slot++) {
    mp_name *name = names->by_slot[slot];
    bool is_old = name && !name->holders && names->uses - name->used_at >= RECENT_USES;
    if (is_old && (!name->region.label || (regions_too && !name->region.is_closed && !name->region.offer)))
      forget(names, name);
  }
}

void mp_forget_old_names(mp_names *names) {
  lock(names);
  forget_old(names, false);
  if (is_full(names)) forget_old(names, true);
  unlock(names);
}

void mp_names_destroy(mp_names *names) {
  if (names->has_key) pthread_key_delete(names->reader_key);
  for (uint32_t slot = 1; names->count; slot++) {
    if (names->by_slot[slot]) forget(names, names->by_slot[slot]);
  }
  pthread_mutex_destroy(&names->lock);
}
