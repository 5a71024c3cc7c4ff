/* The Lua modules, shipped policies and files of pages that are built into the library. */
#include "script/vm/embedded.h"

#include <lauxlib.h>

#include "script/vm/files.h"
#include "script/vm/pickle.h"

/* Its header is in a package of its own, beside another Lua's. */
int luaopen_cjson(lua_State *L);

static int load_module(lua_State *L) {
  const mp_embedded *module = lua_touserdata(L, lua_upvalueindex(1));
  const char *chunk = lua_pushfstring(L, "=%s", module->name); /* Only a policy's chunks begin with "@". */
  if (luaL_loadbuffer(L, module->source, module->size, chunk)) return lua_error(L);
  lua_call(L, 0, 1);
  return 1;
}

void mp_add_modules(lua_State *L, const mp_embedded *module) {
  for (; module->name; module++) {
    lua_pushlightuserdata(L, (void *)module);
    lua_pushcclosure(L, load_module, 1);
    lua_setfield(L, -2, module->name);
  }
}

int mp_preload_modules(lua_State *L) {
  lua_getglobal(L, "package");
  lua_pushliteral(L, "");
  lua_setfield(L, -2, "path");
  lua_pushliteral(L, "");
  lua_setfield(L, -2, "cpath");
  lua_getfield(L, -1, "preload");
  mp_add_modules(L, mp_job_modules);
  lua_pushcfunction(L, luaopen_cjson);
  lua_setfield(L, -2, "cjson");
  lua_pushcfunction(L, mp_open_files);
  lua_setfield(L, -2, "moonpool.files");
  lua_pushcfunction(L, mp_open_pickle);
  lua_setfield(L, -2, "moonpool.snapshot.pickle");
  lua_pushcfunction(L, mp_push_assets);
  lua_setfield(L, -2, "moonpool.report.assets");
  lua_pop(L, 2);
  return 0;
}

static int push_sources(lua_State *L, const mp_embedded *file) {
  lua_newtable(L);
  for (; file->name; file++) {
    lua_pushlstring(L, file->source, file->size);
    lua_setfield(L, -2, file->name);
  }
  return 1;
}

int mp_push_shipped(lua_State *L) { return push_sources(L, mp_job_policies); }
int mp_push_assets(lua_State *L) { return push_sources(L, mp_job_assets); }
