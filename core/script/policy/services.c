/* What the core offers a policy: limits, figures, snapshots, the writer, and work that is deferred. */
#include "script/policy/services.h"

#include <lauxlib.h>
#include <stdlib.h>

#include "script/policy/live_stacks.h"
#include "script/policy/snapshot.h"
#include "script/policy/views.h"
#include "script/vm/prepare.h"
#include "script/vm/tables.h"

#define HANDLE "moonpool.snapshot"

/* Lua's budget cannot see a copy's memory, so their number has a bound of its own. */
enum { MOST_HANDLES = 8, SHIPPED_HANDLES = 4, MOST_LIST_BYTES = 1 << 20 };

static mp_script *script_of(lua_State *L) { return lua_touserdata(L, lua_upvalueindex(1)); }

/* -1 for a number that is none. */
static int device_at(lua_State *L, int at) {
  lua_Number device = luaL_checknumber(L, at);
  return device >= 0 && device < MP_MAX_DEVICES ? (int)device : -1;
}

static int log_line(lua_State *L) {
  mp_script *script = script_of(L);
  script->origin.log(script->origin.log_context, luaL_checkstring(L, 1));
  return 0;
}

/* set_limit(bytes, fraction, device or nil) */
static int set_limit(lua_State *L) {
  mp_policy *policy = &script_of(L)->policy;
  mp_limit limit = {mp_to_size(luaL_checknumber(L, 1)), luaL_checknumber(L, 2)};
  for (int device = 0; device < MP_MAX_DEVICES; device++) {
    if (lua_isnoneornil(L, 3) || lua_tonumber(L, 3) == device) policy->limits[device] = limit;
  }
  policy->limits_changed = true;
  return 0;
}

static int forget(lua_State *L) {
  script_of(L)->policy.forget = true;
  return 0;
}

static int count_fault(lua_State *L) {
  script_of(L)->policy.new_faults++;
  return 0;
}

static int run(lua_State *L) {
  moonpool *allocator = script_of(L)->allocator;
  mp_push_run(L, allocator);
  mp_set_string(L, "phase", mp_current_phase(allocator));
  lua_newtable(L);
  MP_EACH_OPEN_DEVICE (device, allocator) {
    lua_pushinteger(L, device);
    lua_rawseti(L, -2, (int)lua_objlen(L, -2) + 1);
  }
  lua_setfield(L, -2, "devices");
  return 1;
}

static int run_folder(lua_State *L) {
  char folder[PATH_MAX];
  mp_run_folder_of(script_of(L)->allocator, folder);
  lua_pushstring(L, folder[0] ? folder : NULL);
  return 1;
}

static int wants_metrics(lua_State *L) {
  lua_pushboolean(L, mp_wants_metrics(script_of(L)->allocator));
  return 1;
}

static int next_sequence(lua_State *L) {
  lua_pushnumber(L, (lua_Number)mp_next_sequence(script_of(L)->allocator));
  return 1;
}

/* A device that is not in use reads 0. Opening it would be a driver call under the policy lock. */
static int stats(lua_State *L) {
  moonpool *allocator = script_of(L)->allocator;
  moonpool_stats figures = {.struct_size = sizeof figures};
  if (mp_is_open(allocator, device_at(L, 1))) moonpool_get_stats(allocator, device_at(L, 1), &figures);
  mp_push_stats(L, &figures);
  return 1;
}

static int memory(lua_State *L) {
  moonpool *allocator = script_of(L)->allocator;
  mp_memory figures = {.device = (int)lua_tointeger(L, 1), .limit = SIZE_MAX};
  if (mp_is_open(allocator, device_at(L, 1))) figures = mp_memory_of(allocator, device_at(L, 1));
  lua_newtable(L);
  mp_set_memory(L, &figures, allocator);
  return 1;
}

static int live_stacks(lua_State *L) {
  return mp_push_live_stacks(L, script_of(L), device_at(L, 1), lua_toboolean(L, 3));
}

static int close_snapshot(lua_State *L) {
  mp_snapshot **handle = luaL_checkudata(L, 1, HANDLE);
  script_of(L)->snapshots -= *handle != NULL;
  mp_drop_snapshot(*handle);
  *handle = NULL;
  return 0;
}

/* snapshot(for_shipped_layer): those have some in reserve, so that no other can cost an OOM its dump. */
static int snapshot(lua_State *L) {
  mp_script *script = script_of(L);
  int most = MOST_HANDLES + (lua_toboolean(L, 1) ? SHIPPED_HANDLES : 0);
  /* The first collection frees a handle's table, and the second its userdata. */
  for (int pass = 0; pass < 2 && script->snapshots >= most; pass++) lua_gc(L, LUA_GCCOLLECT, 0);
  if (script->snapshots >= most) return luaL_error(L, "a policy may keep only %d snapshots", MOST_HANDLES);
  mp_snapshot **handle = lua_newuserdata(L, sizeof(mp_snapshot *));
  *handle = NULL;
  luaL_setmetatable(L, HANDLE);
  *handle = mp_take_snapshot(script->allocator);
  script->snapshots += *handle != NULL;
  return *handle ? 1 : luaL_error(L, "%s", moonpool_last_error());
}

/* submit(task, handle or nil, moonpool.Sending) gives whether the task was taken. */
static int submit(lua_State *L) {
  mp_script *script = script_of(L);
  mp_deferred_work *deferred = &script->policy.deferred;
  mp_file_task task = {0};
  task.text = luaL_checklstring(L, 1, &task.size);
  task.snapshot = lua_isnoneornil(L, 2) ? NULL : *(mp_snapshot **)luaL_checkudata(L, 2, HANDLE);
  task.urgent = mp_flag_field(L, 3, "urgent");
  task.supersedes = mp_flag_field(L, 3, "supersedes");
  task.at_exit = mp_flag_field(L, 3, "at_exit");
  task.receipt = mp_flag_field(L, 3, "waits") ? &deferred->receipt : NULL;
  mp_file_writer *writer = mp_writer_of(script->allocator);
  bool taken = writer->submit(writer, &task);
  deferred->has_urgent_files |= taken && task.urgent && !task.at_exit;
  lua_pushboolean(L, taken);
  return 1;
}

/* trim(bytes, device or nil) */
static int trim(lua_State *L) {
  for (int device = 0; device < MP_MAX_DEVICES; device++) {
    if (lua_isnoneornil(L, 2) || lua_tonumber(L, 2) == device)
      script_of(L)->policy.deferred.trims[device] = mp_to_size(lua_tonumber(L, 1));
  }
  return 0;
}

static int set_history(lua_State *L) {
  script_of(L)->policy.deferred.history =
      (moonpool_history){sizeof(moonpool_history), mp_to_size(luaL_checknumber(L, 1)),
                         mp_to_size(luaL_checknumber(L, 2)), (int)luaL_checkinteger(L, 3)};
  return 0;
}

/* Adds the first argument to a list of strings. */
static int enlist(lua_State *L, char **list, size_t *list_size, const char *what) {
  const char *text = luaL_checkstring(L, 1);
  size_t size = strlen(text) + 1;
  char *all = *list_size < MOST_LIST_BYTES ? realloc(*list, *list_size + size) : NULL;
  if (!all) return luaL_error(L, "one call may send only 1 MiB of %s", what);
  memcpy(all + *list_size, text, size);
  *list = all;
  *list_size += size;
  return 0;
}

static int metrics(lua_State *L) {
  mp_deferred_work *deferred = &script_of(L)->policy.deferred;
  return enlist(L, &deferred->metrics, &deferred->metrics_size, "metrics");
}

static int change_region(lua_State *L) {
  mp_deferred_work *deferred = &script_of(L)->policy.deferred;
  return enlist(L, &deferred->regions, &deferred->regions_size, "regions' names");
}

void mp_push_services(lua_State *L, mp_script *script) {
  static const luaL_Reg services[] = {{"set_limit", set_limit},
                                      {"forget", forget},
                                      {"count_fault", count_fault},
                                      {"run", run},
                                      {"run_folder", run_folder},
                                      {"wants_metrics", wants_metrics},
                                      {"next_sequence", next_sequence},
                                      {"stats", stats},
                                      {"memory", memory},
                                      {"live_stacks", live_stacks},
                                      {"snapshot", snapshot},
                                      {"close_snapshot", close_snapshot},
                                      {"submit", submit},
                                      {"trim", trim},
                                      {"set_history", set_history},
                                      {"metrics", metrics},
                                      {"change_region", change_region},
                                      {NULL, NULL}};
  mp_prepare_state(L, log_line, script);
  lua_pushlightuserdata(L, script);
  luaL_setfuncs(L, services, 1);
  luaL_newmetatable(L, HANDLE);
  lua_getfield(L, -2, "close_snapshot");
  lua_setfield(L, -2, "__gc");
  lua_pop(L, 1);
}
