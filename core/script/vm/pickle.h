/* The Lua module moonpool.snapshot.pickle, which lua/moonpool/snapshot/pickle.lua describes. */
#pragma once

#include <lua.h>

/* LuaJIT's own message, which `encode` raises as an ordinary error. */
#define MP_LUA_NO_MEMORY "not enough memory"

int mp_open_pickle(lua_State *L);
