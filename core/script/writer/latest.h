/* The files of dumps that are kept only until a later one replaces them. Dumps are numbered in order. */
#pragma once

#include <pthread.h>

#include "support/base.h"

typedef struct {
  pthread_mutex_t mutex; /* No other is taken under it. */
  struct mp_latest_file *files;
  uint64_t oldest_kept;
} mp_latest;

/* The files stay. */
void mp_latest_destroy(mp_latest *latest);

/* For a file that has just been written. It is removed at once if its dump has been replaced meanwhile. */
void mp_latest_add(mp_latest *latest, uint64_t dump, const char *path);

/* Removes the files of all earlier dumps, but none that somebody has since changed or written over. */
void mp_latest_replace_before(mp_latest *latest, uint64_t dump);

bool mp_latest_is_replaced(mp_latest *latest, uint64_t dump);
