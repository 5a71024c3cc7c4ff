/* A machine's methods that give its allocator's statistics, blocks and events as tables. */
#include "alloc/host.h"
#include "script/policy/views.h"
#include "tools/module/native.h"

static int get_stats(lua_State *L) {
  moonpool_stats stats = {.struct_size = sizeof stats};
  int status = moonpool_get_stats(mp_check_machine(L)->allocator, mp_check_device(L, 2), &stats);
  if (status) return mp_push_status(L, status);
  mp_push_stats(L, &stats);
  return 1;
}

static int pending_bytes(lua_State *L) {
  size_t bytes;
  void *stream = (void *)(uintptr_t)mp_check_whole(L, 3);
  int status = moonpool_pending_bytes(mp_check_machine(L)->allocator, mp_check_device(L, 2), stream, &bytes);
  if (status) return mp_push_status(L, status);
  lua_pushnumber(L, (lua_Number)bytes);
  return 1;
}

static int push_protected(lua_State *L) {
  mp_push_copy(L, lua_touserdata(L, 1), lua_touserdata(L, 2), MP_TRACE_AS_COLUMNS);
  return 1;
}

/* copy(device, with_events) */
static int copy_device(lua_State *L) {
  moonpool *allocator = mp_check_machine(L)->allocator;
  mp_copy copy;
  int device = mp_check_device(L, 2);
  int status = moonpool_get_counters(allocator, device, &(moonpool_stats){sizeof(moonpool_stats)}); /* It opens it. */
  bool with_events = lua_toboolean(L, 3);
  lua_pushcfunction(L, push_protected);
  lua_pushlightuserdata(L, &copy);
  lua_pushlightuserdata(L, allocator);
  if (!status) status = mp_copy_of(allocator, device, with_events, &copy);
  if (status) return mp_push_status(L, status);
  int failed = lua_pcall(L, 2, 1, 0);
  mp_copy_destroy(&copy);
  return failed ? lua_error(L) : 1;
}

const luaL_Reg mp_inspection_methods[] = {
    {"stats", get_stats}, {"pending_bytes", pending_bytes}, {"copy", copy_device}, {NULL, NULL}};
