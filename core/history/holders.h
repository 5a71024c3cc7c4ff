/* Who holds a card's memory besides this allocator, as far as that is known. */
#pragma once

#include "support/processes.h"

enum { MP_MOST_HOLDERS = 8 };

typedef struct {
  int pid;
  char name[MP_PROCESS_NAME_CHARS];
  bool is_job, is_stopped; /* The first: it is a moonpool job of this user's. */
  bool has_answered;       /* The rest is known only then, but for bytes that NVML gives. */
  bool gives, capturing;
  size_t bytes, idle;
} mp_holder;

/* Each list has the largest, in order. */
typedef struct {
  size_t outside; /* what this process holds outside the allocator, or 0 if that is unknown */
  bool asks;      /* This job's policy does. */
  size_t count, unlisted;
  mp_holder others[MP_MOST_HOLDERS];

  /* NVML's entries, if its process ids are not those seen here. This process and those above may be among them. */
  size_t unmatched_count, unmatched_unlisted, unmatched[MP_MOST_HOLDERS];
} mp_holders;
