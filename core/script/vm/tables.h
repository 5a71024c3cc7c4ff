/* Setting a field of the table on top of a Lua stack, and reading from tables and modules. */
#pragma once

#include <lauxlib.h>

#include "support/base.h"

#define MP_SET_NUMBER(L, key, value) (lua_pushnumber(L, (lua_Number)(value)), lua_setfield(L, -2, key))

static inline void mp_set_boolean(lua_State *L, const char *key, bool value) {
  lua_pushboolean(L, value);
  lua_setfield(L, -2, key);
}

static inline void mp_set_string(lua_State *L, const char *key, const char *value) {
  lua_pushstring(L, value);
  lua_setfield(L, -2, key);
}

/* Saturates, and takes NaN for 0. */
static inline size_t mp_to_size(lua_Number n) { return n >= 0x1p63 ? SIZE_MAX : n > 0 ? (size_t)n : 0; }

static inline size_t mp_size_field(lua_State *L, int table, const char *key, size_t otherwise) {
  lua_getfield(L, table, key);
  size_t size = lua_type(L, -1) == LUA_TNUMBER ? mp_to_size(lua_tonumber(L, -1)) : otherwise;
  lua_pop(L, 1);
  return size;
}

static inline bool mp_flag_field(lua_State *L, int table, const char *key) {
  lua_getfield(L, table, key);
  bool flag = lua_toboolean(L, -1);
  lua_pop(L, 1);
  return flag;
}

/* Pushes a module, and then one of its functions. */
static inline void mp_push_function(lua_State *L, const char *module, const char *name) {
  lua_getglobal(L, "require");
  lua_pushstring(L, module);
  lua_call(L, 1, 1);
  lua_getfield(L, -1, name);
}

/* A list of strings, ending in NULL. It lasts while what this pushes stays on the stack. */
static inline const char *const *mp_check_strings(lua_State *L, int at) {
  luaL_checktype(L, at, LUA_TTABLE);
  size_t count = lua_objlen(L, at);
  const char **strings = lua_newuserdata(L, (count + 1) * sizeof *strings);
  for (size_t i = 0; i < count; i++) {
    lua_rawgeti(L, at, (int)i + 1);
    luaL_argcheck(L, lua_type(L, -1) == LUA_TSTRING, at, "a list of strings expected");
    strings[i] = lua_tostring(L, -1);
    lua_pop(L, 1);
  }
  strings[count] = NULL;
  return strings;
}
