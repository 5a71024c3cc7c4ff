/* Becoming another program, for `moonpool run`. */
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "script/vm/tables.h"
#include "tools/module/native.h"

int mp_push_program_path(lua_State *L) {
  char path[PATH_MAX];
  lua_pushstring(L, realpath("/proc/self/exe", path));
  return 1;
}

int mp_push_environment(lua_State *L) {
  lua_newtable(L);
  for (int i = 0; environ[i]; i++) {
    lua_pushstring(L, environ[i]);
    lua_rawseti(L, -2, i + 1);
  }
  return 1;
}

bool mp_set_variables(lua_State *L, int at) {
  luaL_checktype(L, at, LUA_TTABLE);
  for (lua_pushnil(L); lua_next(L, at); lua_pop(L, 1)) {
    if (setenv(luaL_checkstring(L, -2), luaL_checkstring(L, -1), 1)) return false;
  }
  return true;
}

/* exec(words, variables) returns only the reason why it could not. */
int mp_exec(lua_State *L) {
  if (!mp_set_variables(L, 2)) return luaL_error(L, "%s", strerror(errno));
  const char *const *words = mp_check_strings(L, 1);
  fflush(NULL);
  if (words[0]) execvp(words[0], (char *const *)words);
  lua_pushstring(L, strerror(errno));
  return 1;
}
