/* The module's table. */
#include <lualib.h>
#include <unistd.h>

#include "script/vm/embedded.h"
#include "script/vm/files.h"
#include "script/vm/own_files.h"
#include "script/vm/pickle.h"
#include "script/vm/tables.h"
#include "support/clock.h"
#include "tools/module/native.h"
#include "tools/tracer/tracer.h"

extern const mp_embedded mp_tool_modules[]; /* written by embed.lua */

static int preload(lua_State *L) {
  mp_preload_modules(L);
  lua_getglobal(L, "package");
  lua_getfield(L, -1, "preload");
  mp_add_modules(L, mp_tool_modules);
  lua_pushcfunction(L, luaopen_moonpool_native);
  lua_setfield(L, -2, "moonpool.native");
  return 0;
}

/* package.path and package.cpath as LuaJIT sets them, since `preload` empties this state's. */
static int search_paths(lua_State *L) {
  lua_State *fresh = luaL_newstate();
  if (!fresh) return luaL_error(L, "out of host memory");
  luaL_openlibs(fresh);
  bool failed = luaL_dostring(fresh, "return package.path, package.cpath");
  for (int i = 1; i <= 2; i++) lua_pushstring(L, failed ? "" : lua_tostring(fresh, i));
  lua_close(fresh);
  return 2;
}

static int now(lua_State *L) {
  lua_pushnumber(L, (lua_Number)mp_now_ns() / 1e9);
  return 1;
}

static int is_traced(lua_State *L) {
  lua_pushboolean(L, mp_is_traced());
  return 1;
}

static int process_id(lua_State *L) {
  lua_pushinteger(L, getpid());
  return 1;
}

static int is_terminal(lua_State *L) {
  lua_pushboolean(L, isatty((int)luaL_checkinteger(L, 1)));
  return 1;
}

int luaopen_moonpool_native(lua_State *L) {
  static const luaL_Reg functions[] = {{"machine", mp_new_machine},
                                       {"program_path", mp_push_program_path},
                                       {"environment", mp_push_environment},
                                       {"exec", mp_exec},
                                       {"make_folder", mp_make_folder},
                                       {"can_write_in", mp_can_write_in},
                                       {"start_job", mp_start_job},
                                       {"trace", mp_trace},
                                       {"is_traced", is_traced},
                                       {"process_id", process_id},
                                       {"signal", mp_signal_process},
                                       {"received_bytes", mp_push_received_bytes},
                                       {"read_file", mp_read_file},
                                       {"read_bytes", mp_read_bytes},
                                       {"shipped", mp_push_shipped},
                                       {"preload", preload},
                                       {"search_paths", search_paths},
                                       {"now", now},
                                       {"is_terminal", is_terminal},
                                       {"terminal_width", mp_push_terminal_width},
                                       {"write", mp_lua_write},
                                       {"flush", mp_lua_flush},
                                       {"sleep", mp_sleep},
                                       {"interruptible", mp_interruptible},
                                       {"open_editor", mp_open_editor},
                                       {"read_line", mp_read_line},
                                       {"find_jobs", mp_lua_find_jobs},
                                       {"socket_folder", mp_lua_socket_folder},
                                       {"ask_job", mp_lua_ask_job},
                                       {NULL, NULL}};
  lua_newtable(L);
  luaL_setfuncs(L, functions, 0);
  mp_open_files(L);
  lua_setfield(L, -2, "files");
  mp_push_disk(L);
  lua_setfield(L, -2, "disk");
  mp_open_pickle(L);
  lua_setfield(L, -2, "pickle");
  mp_push_assets(L);
  lua_setfield(L, -2, "assets");
  mp_set_string(L, "TRACER_NAME", MP_TRACER_NAME);
  mp_set_string(L, "version", MOONPOOL_VERSION);
  return 1;
}
