/* Checking the arguments of the module's functions, and returning a status from them. */
#include "tools/module/native.h"

mp_machine *mp_check_machine(lua_State *L) {
  mp_machine *machine = luaL_checkudata(L, 1, MP_MACHINE_TYPE);
  if (!machine->allocator) luaL_error(L, "the device is closed");
  return machine;
}

uint64_t mp_check_whole(lua_State *L, int at) {
  lua_Number n = luaL_checknumber(L, at);
  if (n >= 0x1p64) return UINT64_MAX;
  if (!(n >= 0) || (lua_Number)(uint64_t)n != n) luaL_argerror(L, at, "a whole number of 0 or more expected");
  return (uint64_t)n;
}

int mp_check_device(lua_State *L, int at) {
  uint64_t device = mp_check_whole(L, at);
  if (device >= (uint64_t)mp_check_machine(L)->devices) luaL_argerror(L, at, "no such device");
  return (int)device;
}

int mp_push_status(lua_State *L, int status) {
  static const char *const names[] = {"ok",          "oom",    "sticky",  "misuse", "driver",
                                      "host_memory", "policy", "corrupt", "file"};
  if (!status) {
    lua_pushboolean(L, true);
    return 1;
  }
  lua_pushnil(L);
  lua_pushstring(L, moonpool_last_error());
  lua_pushstring(L, names[status]);
  return 3;
}
