/* A thread speaks to a tracer by asking for a path that cannot exist. lua/moonpool/overlay/init.lua listens. */
#include "script/vm/own_files.h"

#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#define TRACER "/dev/null/moonpool"

static bool ask(const char *path) { return !syscall(SYS_faccessat, AT_FDCWD, path, F_OK); }

bool mp_is_traced(void) { return ask(TRACER); }

static int call_marked(lua_State *L) {
  lua_pushvalue(L, lua_upvalueindex(1));
  lua_insert(L, 1);
  ask(TRACER "/begin");
  int failed = lua_pcall(L, lua_gettop(L) - 1, LUA_MULTRET, 0);
  ask(TRACER "/end");
  return failed ? lua_error(L) : lua_gettop(L);
}

void mp_mark_own_files(lua_State *L, const char *name) {
  lua_getfield(L, -1, name);
  lua_pushcclosure(L, call_marked, 1);
  lua_setfield(L, -2, name);
}
