/* Turning a Lua string into UTF-8. */
#pragma once

#include <lua.h>

/* lua_CFunction: to_utf8(bytes, encoding, unit_bytes) gives the text, with "?" for each code unit that is not valid,
 * and the place of the first such unit, from 1. */
int mp_to_utf8(lua_State *L);
