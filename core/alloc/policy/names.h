/* The names of phases, tags and regions, by number. A full table forgets those that have long been unused.
 *
 * A name's *slot* is its place in the table, and is later given to another. Its *id* is its own for good. Each function
 * takes the table's lock, which comes after all others. */
#pragma once

#include "alloc/backing/arena.h"
#include "support/lock.h"

enum { MP_NAME_SLOTS = 1 << 15 }; /* Slot 0 and id 0 stand for no name. */

typedef struct {
  const char *text;
  struct mp_names *table;
  uint32_t id;
  mp_region region; /* Its label is 0 until the name is used for one. That is set under the policy lock. */
  uint32_t holders;
  uint64_t used_at; /* the table's count of uses */
} mp_name;

typedef struct mp_names {
  pthread_mutex_t lock;
  mp_name *by_slot[MP_NAME_SLOTS];
  _Atomic uint32_t ids[MP_NAME_SLOTS]; /* of each slot's latest name; read without the lock too */
  void *by_text;                       /* a tsearch tree */
  uint32_t count, last_slot;
  uint64_t uses;
  pthread_key_t reader_key; /* the name that the thread has read last, which it holds */
  bool has_key;
  bool abandoned; /* in the child of a fork, where the lock may never be let go */
} mp_names;

static inline uint32_t mp_slot_of(uint32_t id) { return id % MP_NAME_SLOTS; }

/* Both give a name that stays until it is released. NULL if it is unknown; or if there is no room or no host memory. */
mp_name *mp_hold_name(mp_names *names, const char *text);
mp_name *mp_add_name(mp_names *names, const char *text);
void mp_release_name(mp_name *name);

/* NULL if the name is forgotten. The text is good until this thread reads another. */
const char *mp_read_name(mp_names *names, uint32_t id);

bool mp_names_are_full(mp_names *names);

/* Counts as a use. */
void mp_touch_name(mp_names *names, uint32_t id);

/* Under the policy lock. A region that is asleep stays, and the others go last, since they can be put to sleep. */
void mp_forget_old_names(mp_names *names);

void mp_names_destroy(mp_names *names);
