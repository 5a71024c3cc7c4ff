/* Creating and closing a machine. */
#include <stdlib.h>

#include "alloc/host.h"
#include "script/vm/tables.h"
#include "tools/module/native.h"

static int close_machine(lua_State *L) {
  mp_machine *machine = luaL_checkudata(L, 1, MP_MACHINE_TYPE);
  if (machine->caller) return luaL_error(L, "a device cannot be closed while it allocates");
  if (machine->fake) mp_fake_watch_locks(machine->fake, NULL, NULL);
  if (machine->allocator) mp_destroy(machine->allocator);
  if (machine->fake) mp_fake_destroy(machine->fake);
  free(machine->log);
  *machine = (mp_machine){0};
  return 0;
}

static void push_metatable(lua_State *L) {
  if (!luaL_newmetatable(L, MP_MACHINE_TYPE)) return;
  lua_pushcfunction(L, close_machine);
  lua_setfield(L, -2, "__gc");
  lua_newtable(L);
  lua_pushcfunction(L, close_machine);
  lua_setfield(L, -2, "close");
  luaL_setfuncs(L, mp_allocator_methods, 0);
  luaL_setfuncs(L, mp_inspection_methods, 0);
  luaL_setfuncs(L, mp_fake_methods, 0);
  lua_setfield(L, -2, "__index");
}

static uint64_t whole_field(lua_State *L, const char *key, uint64_t most) {
  lua_getfield(L, 1, key);
  return lua_isnil(L, -1) ? 0 : mp_min(mp_check_whole(L, lua_gettop(L)), most);
}

static bool holds_lock(void *allocator) { return mp_holds_inner_lock(allocator); }

/* machine { devices, capacity, host_memory, no_host_pages, lag, granularity, no_mapping, old_driver } */
int mp_new_machine(lua_State *L) {
  luaL_checktype(L, 1, LUA_TTABLE);
  mp_fake_options options = {.devices = (int)whole_field(L, "devices", MP_MAX_DEVICES + 1),
                             .capacity_bytes = whole_field(L, "capacity", 1ULL << 53),
                             .host_bytes = whole_field(L, "host_memory", 1ULL << 53),
                             .no_host_pages = mp_flag_field(L, 1, "no_host_pages"),
                             .lag = whole_field(L, "lag", INT64_MAX),
                             .granularity = whole_field(L, "granularity", MP_SIZE_MAX),
                             .no_mapping = mp_flag_field(L, 1, "no_mapping"),
                             .old_driver = mp_flag_field(L, 1, "old_driver")};
  luaL_argcheck(L, options.devices >= 1 && options.devices <= MP_MAX_DEVICES, 1, "1 to 64 devices expected");
  luaL_argcheck(L, options.granularity % MP_BLOCK_UNIT == 0, 1, "the granularity must be a multiple of 512");
  mp_machine *machine = lua_newuserdata(L, sizeof *machine);
  *machine = (mp_machine){.devices = options.devices, .log_lock = PTHREAD_MUTEX_INITIALIZER};
  lua_newtable(L); /* Its environment holds the reclaim function. */
  lua_setfenv(L, -2);
  push_metatable(L);
  lua_setmetatable(L, -2);
  machine->fake = mp_fake_create(&options);
  machine->allocator = mp_create(mp_fake_driver(machine->fake));
  if (!machine->allocator) return luaL_error(L, "%s", moonpool_last_error());
  mp_fake_neighbour_init(&machine->neighbour, machine->fake);
  mp_fake_watch_locks(machine->fake, holds_lock, machine->allocator);
  return 1;
}
