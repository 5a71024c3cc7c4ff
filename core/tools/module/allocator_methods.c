/* A machine's methods that drive its allocator. They play the job too: they tell the fake GPU who owns what. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "alloc/host.h"
#include "script/script.h"
#include "script/vm/tables.h"
#include "tools/module/native.h"

enum { MOST_LOG_BYTES = 1 << 22 };

static moonpool *allocator_of(lua_State *L) { return mp_check_machine(L)->allocator; }
static int ordinal_at(lua_State *L, int at) { return (int)luaL_checkinteger(L, at); }
static void *pointer_at(lua_State *L, int at) { return (void *)(uintptr_t)mp_check_whole(L, at); }

static void keep_line(void *context, const char *line) {
  mp_machine *machine = context;
  size_t size = strlen(line);
  pthread_mutex_lock(&machine->log_lock);
  char *log = machine->log_size < MOST_LOG_BYTES ? realloc(machine->log, machine->log_size + size + 1) : NULL;
  machine->lost_lines += !log;
  if (log) {
    memcpy(log + machine->log_size, line, size + 1);
    machine->log = log;
    machine->log_size += size + 1;
  }
  pthread_mutex_unlock(&machine->log_lock);
}

static int take_log(lua_State *L) {
  mp_machine *machine = mp_check_machine(L);
  pthread_mutex_lock(&machine->log_lock);
  char *log = machine->log;
  size_t size = machine->log_size;
  int count = 0, lost = machine->lost_lines;
  machine->log = NULL;
  machine->log_size = 0;
  machine->lost_lines = 0;
  pthread_mutex_unlock(&machine->log_lock);
  lua_newtable(L);
  for (size_t at = 0; at < size; at += strlen(log + at) + 1) {
    lua_pushstring(L, log + at);
    lua_rawseti(L, -2, ++count);
  }
  free(log);
  if (!lost) return 1;
  lua_pushfstring(L, "%d more lines of the policy's log were dropped", lost);
  lua_rawseti(L, -2, ++count);
  return 1;
}

static int finish(lua_State *L) {
  mp_finish(allocator_of(L));
  return 0;
}

static int pass_time(lua_State *L) {
  int64_t left_ns = mp_pass_time(allocator_of(L), (int64_t)(luaL_checknumber(L, 2) * 1e9 + 0.5));
  lua_pushnumber(L, left_ns == MP_FOREVER ? HUGE_VAL : (double)left_ns / 1e9);
  return 1;
}

static int await_files(lua_State *L) {
  mp_file_writer *writer = mp_writer_of(allocator_of(L));
  if (writer) writer->drain(writer);
  return 0;
}

static int log_metrics(lua_State *L) {
  return mp_push_status(L, moonpool_set_metrics(allocator_of(L), keep_line, mp_check_machine(L)));
}

static int load(lua_State *L) {
  mp_machine *machine = mp_check_machine(L);
  mp_script_options options = {.policy = luaL_checkstring(L, 2), .log = keep_line, .log_context = machine};
  options.source = luaL_optlstring(L, 3, NULL, &options.source_size);
  options.out = luaL_optstring(L, 5, "none");
  if (!lua_isnoneornil(L, 4)) options.environment = mp_check_strings(L, 4);
  return mp_push_status(L, mp_load_script(machine->allocator, &options));
}

static int describe(lua_State *L) {
  char text[1 << 15];
  mp_describe_script(allocator_of(L), text, sizeof text);
  lua_pushstring(L, text);
  return 1;
}

/* Runs inside alloc() or wake(), whose first argument is the machine. An error is left on the stack for them to raise.
 */
static void call_reclaim(void *context, int device, size_t wanted_bytes) {
  mp_machine *machine = context;
  lua_State *L = machine->caller;
  if (machine->reclaim_failed || !L) return;
  lua_getfenv(L, 1);
  lua_rawgeti(L, -1, 1);
  lua_remove(L, -2);
  lua_pushnumber(L, (lua_Number)wanted_bytes);
  lua_pushinteger(L, device);
  machine->reclaim_failed = lua_pcall(L, 2, 0, 0) != 0;
}

static int set_reclaim(lua_State *L) {
  mp_machine *machine = mp_check_machine(L);
  lua_settop(L, 2);
  lua_getfenv(L, 1);
  lua_pushvalue(L, 2);
  lua_rawseti(L, -2, 1);
  return mp_push_status(L, moonpool_set_reclaim(machine->allocator, lua_isnil(L, 2) ? NULL : call_reclaim, machine));
}

/* A private pool stays in a region after the thread has left it. */
static bool may_sleep(const mp_machine *machine, void *ptr) {
  moonpool_block block = {sizeof block};
  return machine->region_depth ||
         (machine->has_regions && !moonpool_find_block(machine->allocator, ptr, &block) && block.pool);
}

static int region_begin(lua_State *L) {
  mp_machine *machine = mp_check_machine(L);
  int status = moonpool_region_begin(machine->allocator, luaL_optstring(L, 2, NULL));
  machine->region_depth += !status;
  machine->has_regions = true;
  return mp_push_status(L, status);
}

static int region_end(lua_State *L) {
  mp_machine *machine = mp_check_machine(L);
  int status = moonpool_region_end(machine->allocator);
  machine->region_depth -= !status;
  return mp_push_status(L, status);
}

static int sleep_region(lua_State *L) {
  return mp_push_status(L, moonpool_sleep(allocator_of(L), luaL_checkstring(L, 2), lua_toboolean(L, 3)));
}

/* set_neighbour(device, live, idle, peak_s, refuses) */
static int set_neighbour(lua_State *L) {
  mp_machine *machine = mp_check_machine(L);
  lua_Number peak_ns = luaL_checknumber(L, 5) * 1e9;
  mp_fake_neighbour_hold(&machine->neighbour, mp_check_device(L, 2), mp_check_whole(L, 3), mp_check_whole(L, 4),
                         peak_ns < 1e18 ? (int64_t)peak_ns : MP_FOREVER);
  machine->neighbour.refuses = lua_toboolean(L, 6);
  mp_set_neighbours(machine->allocator, &machine->neighbour.neighbours);
  return 0;
}

static int neighbour(lua_State *L) {
  const mp_fake_neighbour *job = &mp_check_machine(L)->neighbour;
  lua_newtable(L);
  MP_SET_NUMBER(L, "live", job->live);
  MP_SET_NUMBER(L, "idle", job->idle);
  MP_SET_NUMBER(L, "asks", job->asks);
  MP_SET_NUMBER(L, "waited", (double)job->clock_ns / 1e9);
  return 1;
}

/* ask(device, bytes, run_name, waited_s) gives the bytes that were given. */
static int ask(lua_State *L) {
  moonpool *allocator = allocator_of(L);
  int device = mp_check_device(L, 2);
  mp_ask details = {mp_check_whole(L, 3), .timeout_us = 1000000, .pid = 1};
  snprintf(details.run_name, sizeof details.run_name, "%s", luaL_optstring(L, 4, ""));
  details.waited_us = (int64_t)mp_min(mp_to_size(luaL_optnumber(L, 5, 0) * 1e6), MP_LONGEST_ASK_US);
  int64_t claim = 0;
  mp_given given = mp_is_open(allocator, device) ? mp_answer_ask(allocator, device, &details, &claim) : (mp_given){0};
  if (claim) mp_drop_claim(allocator, device, claim);
  lua_pushnumber(L, (lua_Number)given.bytes);
  return 1;
}

static int wake(lua_State *L) {
  mp_machine *machine = mp_check_machine(L);
  lua_State *outer = machine->caller;
  const char *name = luaL_checkstring(L, 2);
  machine->caller = L;
  int status = moonpool_wake(machine->allocator, name);
  machine->caller = outer;
  if (!machine->reclaim_failed) return mp_push_status(L, status);
  machine->reclaim_failed = false;
  return lua_error(L);
}

static int alloc(lua_State *L) {
  mp_machine *machine = mp_check_machine(L);
  int device = ordinal_at(L, 2);
  size_t size = mp_check_whole(L, 3);
  void *stream = pointer_at(L, 4), *block;
  lua_State *outer = machine->caller;
  machine->caller = L;
  int status = moonpool_alloc(machine->allocator, device, size, stream, &block);
  machine->caller = outer;
  if (machine->reclaim_failed) {
    machine->reclaim_failed = false;
    moonpool_free(machine->allocator, block);
    return lua_error(L);
  }
  if (status) return mp_push_status(L, status);
  if (block) {
    mp_fake_claim(machine->fake, device, (uintptr_t)stream, (uintptr_t)block, size);
    if (may_sleep(machine, block)) mp_fake_allow_sleep(machine->fake, (uintptr_t)block);
    mp_fake_launch(machine->fake, device, (uintptr_t)stream, (uintptr_t)block, size);
  }
  lua_pushnumber(L, (lua_Number)(uintptr_t)block);
  return 1;
}

static int free_block(lua_State *L) {
  mp_machine *machine = mp_check_machine(L);
  void *block = pointer_at(L, 2);
  mp_fake_unclaim(machine->fake, (uintptr_t)block);
  return mp_push_status(L, moonpool_free(machine->allocator, block));
}

static int is_same_stream(void *context, void *stream) { return context == stream; }

static int route_begin(lua_State *L) {
  bool by_stream = !lua_isnoneornil(L, 4);
  return mp_push_status(L,
                        moonpool_route_begin(allocator_of(L), ordinal_at(L, 2), mp_check_whole(L, 3),
                                             by_stream ? is_same_stream : NULL, by_stream ? pointer_at(L, 4) : NULL));
}

#define METHOD(name, ...) \
  static int name(lua_State *L) { return mp_push_status(L, moonpool_##name(allocator_of(L), ##__VA_ARGS__)); }

METHOD(record_stream, pointer_at(L, 2), ordinal_at(L, 3), pointer_at(L, 4))
METHOD(set_phase, luaL_optstring(L, 2, NULL))
METHOD(set_tag, luaL_optstring(L, 2, NULL))
METHOD(require_plain, lua_toboolean(L, 2))
METHOD(set_max_split, (size_t)luaL_checknumber(L, 2))
METHOD(enable_peer, ordinal_at(L, 2), ordinal_at(L, 3))
METHOD(empty_cache, ordinal_at(L, 2))
METHOD(step)
METHOD(set_limit, ordinal_at(L, 2), mp_check_whole(L, 3))
METHOD(set_limit_fraction, ordinal_at(L, 2), luaL_checknumber(L, 3))
METHOD(pool_retain, ordinal_at(L, 2), mp_check_whole(L, 3))
METHOD(pool_release, ordinal_at(L, 2), mp_check_whole(L, 3))
METHOD(pool_configure, ordinal_at(L, 2), mp_check_whole(L, 3),
       &(moonpool_pool_options){sizeof(moonpool_pool_options), lua_toboolean(L, 4), lua_toboolean(L, 5),
                                .mapped = lua_toboolean(L, 6)})
METHOD(pool_empty, ordinal_at(L, 2), mp_check_whole(L, 3))
METHOD(route_end, ordinal_at(L, 2), mp_check_whole(L, 3))
METHOD(capture_begin, ordinal_at(L, 2))
METHOD(capture_end, ordinal_at(L, 2))
METHOD(reset_peak_stats, ordinal_at(L, 2))
METHOD(reset_accumulated_stats, ordinal_at(L, 2))
METHOD(declare_shared, pointer_at(L, 2))
METHOD(offer, luaL_checkstring(L, 2), lua_toboolean(L, 3))
METHOD(check)
METHOD(save_snapshot, luaL_checkstring(L, 2))

const luaL_Reg mp_allocator_methods[] = {{"load", load},
                                         {"take_log", take_log},
                                         {"describe", describe},
                                         {"alloc", alloc},
                                         {"free", free_block},
                                         {"record_stream", record_stream},
                                         {"empty_cache", empty_cache},
                                         {"step", step},
                                         {"set_phase", set_phase},
                                         {"set_tag", set_tag},
                                         {"require_plain", require_plain},
                                         {"set_max_split", set_max_split},
                                         {"enable_peer", enable_peer},
                                         {"set_limit", set_limit},
                                         {"set_limit_fraction", set_limit_fraction},
                                         {"set_reclaim", set_reclaim},
                                         {"pool_retain", pool_retain},
                                         {"pool_release", pool_release},
                                         {"pool_configure", pool_configure},
                                         {"pool_empty", pool_empty},
                                         {"route_begin", route_begin},
                                         {"route_end", route_end},
                                         {"capture_begin", capture_begin},
                                         {"capture_end", capture_end},
                                         {"reset_peak_stats", reset_peak_stats},
                                         {"reset_accumulated_stats", reset_accumulated_stats},
                                         {"region_begin", region_begin},
                                         {"region_end", region_end},
                                         {"sleep", sleep_region},
                                         {"wake", wake},
                                         {"offer", offer},
                                         {"ask", ask},
                                         {"set_neighbour", set_neighbour},
                                         {"neighbour", neighbour},
                                         {"declare_shared", declare_shared},
                                         {"check", check},
                                         {"save_snapshot", save_snapshot},
                                         {"finish", finish},
                                         {"pass_time", pass_time},
                                         {"await_files", await_files},
                                         {"log_metrics", log_metrics},
                                         {NULL, NULL}};
