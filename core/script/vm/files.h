/* The Lua module moonpool.files, which lua/moonpool/files.lua describes. */
#pragma once

#include <lua.h>

int mp_open_files(lua_State *L);
