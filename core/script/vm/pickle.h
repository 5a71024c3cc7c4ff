/* The Lua module moonpool.snapshot.pickle, which lua/moonpool/snapshot/pickle.lua describes. */
#pragma once

#include <lua.h>

int mp_open_pickle(lua_State *L);
