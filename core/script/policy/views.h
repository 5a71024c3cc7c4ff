/* The allocator's figures and copies as Lua tables. */
#pragma once

#include <lua.h>

#include "alloc/host.h"
#include "script/policy/trace_view.h"

void mp_push_stats(lua_State *L, const moonpool_stats *stats);

/* Sets the fields of a Memory in the table on top of the stack. */
void mp_set_memory(lua_State *L, const mp_memory *memory, const moonpool *allocator);

/* What is known of the run and the process. */
void mp_push_run(lua_State *L, moonpool *allocator);

/* Sets `holders` in the table on top of the stack, unless nothing is known. */
void mp_set_holders(lua_State *L, const mp_holders *holders);

/* Each sets one field of the table on top of the stack. The last one's is `steps`. */
void mp_set_oom(lua_State *L, const char *key, const mp_oom_info *oom);
void mp_set_kinds(lua_State *L, const char *key, const size_t bytes[MP_DECLARED_KINDS]);
void mp_set_steps(lua_State *L, const mp_step_log *log);

/* A table with device, capacity, limit, dropped, last_oom, census, steps, peak_live, segments, stacks, trace and marks.
 * `allocator` names labels. */
void mp_push_copy(lua_State *L, const mp_copy *copy, const moonpool *allocator, mp_trace_form form);
