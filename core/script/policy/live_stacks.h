/* A device's live bytes by stack, for mp.sites(). */
#pragma once

#include "script/policy/state.h"

/* Pushes a list of {key, size, count, frames}. At 2 on the stack is a table of the keys whose frames are not wanted. */
int mp_push_live_stacks(lua_State *L, mp_script *script, int device, bool on_host);
