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

/* A table with device, capacity, limit, dropped, last_oom, census, steps, peak_live, segments, stacks, trace and marks.
 * `allocator` names labels. */
void mp_push_copy(lua_State *L, const mp_copy *copy, const moonpool *allocator, mp_trace_form form);
