/* What the kernel shows of another process. Its command line may hold secrets, and is never read. */
#pragma once

#include "support/base.h"

enum { MP_PROCESS_NAME_CHARS = 16 };

typedef struct {
  bool exists, is_stopped;
  char name[MP_PROCESS_NAME_CHARS]; /* with "?" for all but printable ASCII; empty if it is hidden */
} mp_process;

mp_process mp_read_process(int pid);
