/* Turning a Lua string into UTF-8. */
#include "script/vm/encoding.h"

#include <lauxlib.h>

#include "support/utf8.h"

int mp_to_utf8(lua_State *L) {
  size_t size;
  const char *bytes = luaL_checklstring(L, 1, &size), *encoding = luaL_checkstring(L, 2);
  size_t unit_bytes = (size_t)luaL_checkinteger(L, 3);
  luaL_argcheck(L, unit_bytes > 0, 3, "a code unit has at least one byte");
  lua_settop(L, 2);
  if (unit_bytes == 1 && mp_is_ascii(bytes, size)) return lua_pushvalue(L, 1), 1;

  /* Two bytes of UTF-16 make at most three. */
  size_t room = size + size / 2 + 1;
  char *text = lua_newuserdata(L, room);
  mp_conversion c = {.in = (char *)bytes, .out = text, .in_bytes = size, .out_bytes = room};
  if (!mp_convert_to_utf8(&c, encoding, unit_bytes))
    return luaL_error(L, "this machine's iconv cannot read %s", encoding);
  lua_pushlstring(L, text, room - c.out_bytes);
  if (c.first_invalid) lua_pushinteger(L, c.first_invalid - bytes + 1);
  return c.first_invalid ? 2 : 1;
}
