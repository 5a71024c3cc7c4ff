/* Taking and sharing copies of every open device. */
#include "script/policy/snapshot.h"

#include <lauxlib.h>
#include <stdlib.h>

#include "script/policy/views.h"
#include "support/error.h"

mp_snapshot *mp_take_snapshot(moonpool *allocator) {
  int count = mp_device_count(allocator);
  mp_snapshot *snapshot = calloc(1, sizeof *snapshot + (size_t)count * sizeof(mp_copy));
  if (!snapshot) return MP_FAIL(NULL, "out of host memory");
  snapshot->references = 1;
  snapshot->device_count = count;
  MP_EACH_OPEN_DEVICE (device, allocator) {
    if (mp_copy_of(allocator, device, true, &snapshot->copies[snapshot->count])) {
      mp_drop_snapshot(snapshot);
      return NULL;
    }
    mp_log_snapshot(allocator, device); /* As in PyTorch, only later snapshots show it. */
    snapshot->count++;
  }
  return snapshot;
}

void mp_drop_snapshot(mp_snapshot *snapshot) {
  if (!snapshot || --snapshot->references) return;
  for (size_t i = 0; i < snapshot->count; i++) mp_copy_destroy(&snapshot->copies[i]);
  free(snapshot);
}

/* `device` is -1 for all. */
static void push_copies(lua_State *L, const mp_snapshot *snapshot, const moonpool *allocator, mp_trace_form form,
                        lua_Number device) {
  lua_newtable(L);
  for (size_t i = 0; i < snapshot->count; i++) {
    if (device >= 0 && device != snapshot->copies[i].device) continue;
    mp_push_copy(L, &snapshot->copies[i], allocator, form);
    lua_rawseti(L, -2, (int)lua_objlen(L, -2) + 1);
  }
  lua_pushinteger(L, snapshot->device_count);
  lua_setfield(L, -2, "device_count");
}

void mp_push_snapshot(lua_State *L, const mp_snapshot *snapshot, const moonpool *allocator) {
  push_copies(L, snapshot, allocator, MP_TRACE_AS_COLUMNS, -1);
}

static int read_snapshot(lua_State *L) {
  bool is_for_pickle = lua_toboolean(L, 1);
  if (is_for_pickle) lua_gc(L, LUA_GCSTOP, 0); /* Nearly all that is made is needed until the state is closed. */
  push_copies(L, lua_touserdata(L, lua_upvalueindex(1)), lua_touserdata(L, lua_upvalueindex(2)),
              is_for_pickle ? MP_TRACE_IN_CORE : MP_TRACE_AS_COLUMNS, luaL_optnumber(L, 2, -1));
  return 1;
}

void mp_push_snapshot_reader(lua_State *L, const mp_snapshot *snapshot, const moonpool *allocator) {
  lua_pushlightuserdata(L, (void *)snapshot);
  lua_pushlightuserdata(L, (void *)allocator);
  lua_pushcclosure(L, read_snapshot, 2);
}
