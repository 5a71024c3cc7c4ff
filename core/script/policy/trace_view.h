/* A copy's stacks, trace and marks as Lua tables. */
#pragma once

#include <lua.h>

#include "alloc/host.h"

typedef enum {
  MP_TRACE_AS_COLUMNS,
  MP_TRACE_IN_CORE, /* Only the pickler can read it, and only while the copy lasts. */
} mp_trace_form;

void mp_push_frame(lua_State *L, const moonpool_frame *frame);
void mp_push_stack(lua_State *L, const mp_stacks *stacks, const mp_stack *stack);

/* Sets `stacks`, `trace` and `marks` in the table on top of the stack. The trace has a `count`, and either `columns`,
 * in which a stack is its number, or the copy as its `source`. `allocator` names labels. */
void mp_set_history_of(lua_State *L, const mp_copy *copy, const moonpool *allocator, mp_trace_form form);
