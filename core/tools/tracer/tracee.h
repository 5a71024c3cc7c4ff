/* A thread that has stopped at a system call: its arguments and memory, and what becomes of the call. */
#pragma once

#include <lauxlib.h>
#include <sys/types.h>
#include <sys/user.h>

#include "support/base.h"

typedef struct {
  pid_t thread;
  struct user_regs_struct before, now;
  uint64_t stack; /* the lowest address that has been pushed */
  bool is_changed, is_skipped, has_result;
  long result;
  uint64_t patch_address; /* where `patch` goes if the call succeeds, or 0 */
  char patch[16];
  size_t patch_size;
} mp_tracee;

/* False if the thread has died meanwhile. */
bool mp_begin_call(mp_tracee *tracee, pid_t thread);
void mp_answer_call(mp_tracee *tracee, long result);
/* Gives the thread its changes. True if mp_end_call must follow, when the kernel has made the call. */
bool mp_commit_call(mp_tracee *tracee);
void mp_end_call(const mp_tracee *tracee);

/* Pushes a table of functions that act on whatever call `tracee` holds at the time. */
void mp_push_tracee(lua_State *L, mp_tracee *tracee);
