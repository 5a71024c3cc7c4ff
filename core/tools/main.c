/* The moonpool program: it starts the command line, which is written in Lua. */
#include <lualib.h>
#include <stdio.h>
#include <stdlib.h>

#include "script/vm/tables.h"
#include "tools/module/native.h"

enum { EXIT_INTERNAL_ERROR = 70 };

static int run(lua_State *L) {
  char **arguments = lua_touserdata(L, 1);
  luaL_openlibs(L);
  luaopen_moonpool_native(L);
  lua_getfield(L, -1, "preload");
  lua_call(L, 0, 0);

  mp_push_function(L, "moonpool.cli", "main");
  lua_newtable(L);
  for (int i = 1; arguments[0] && arguments[i]; i++) {
    lua_pushstring(L, arguments[i]);
    lua_rawseti(L, -2, i);
  }
  lua_call(L, 1, 1);
  return 1;
}

/* The state is left open: closing it would only spend time on a large snapshot. */
int main(int argc, char **argv) {
  atexit(mp_flush_output);
  lua_State *L = luaL_newstate();
  if (L) {
    lua_pushcfunction(L, run);
    lua_pushlightuserdata(L, argv);
    if (!lua_pcall(L, 1, 1, 0)) return (int)lua_tointeger(L, -1);
  }
  fprintf(stderr, "moonpool: %s\n", L ? lua_tostring(L, -1) : "out of host memory");
  return EXIT_INTERNAL_ERROR;
}
