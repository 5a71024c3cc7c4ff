/* What the host has said about the run. */
#pragma once

#include "moonpool.h"

typedef struct {
  char name[256];
  int64_t step, started_unix_ns;
  int64_t clock_ns;           /* in a copy: when that was made */
  moonpool_progress progress; /* Its size is 0 until the host gives any. */
} mp_run;
