/* A machine's methods that command its fake GPU. */
#include <string.h>

#include "script/vm/tables.h"
#include "tools/module/native.h"

static mp_fake *fake_of(lua_State *L) { return mp_check_machine(L)->fake; }

/* Most methods begin with a device and a stream. */
#define STREAM(L) fake_of(L), mp_check_device(L, 2), mp_check_whole(L, 3)

static int launch(lua_State *L) {
  mp_fake_launch(STREAM(L), mp_check_whole(L, 4), mp_check_whole(L, 5));
  return 0;
}

static int set_lag(lua_State *L) {
  mp_fake_set_lag(STREAM(L), mp_min(mp_check_whole(L, 4), INT64_MAX));
  return 0;
}

static int stall(lua_State *L) {
  mp_fake_stall(STREAM(L), lua_toboolean(L, 4));
  return 0;
}

static int destroy_stream(lua_State *L) {
  mp_fake_destroy_stream(STREAM(L));
  return 0;
}

static int stream_begin_capture(lua_State *L) {
  mp_fake_begin_capture(STREAM(L));
  return 0;
}

static int stream_end_capture(lua_State *L) {
  lua_pushboolean(L, mp_fake_end_capture(STREAM(L)));
  return 1;
}

static int launch_graph(lua_State *L) {
  mp_fake_launch_graph(STREAM(L));
  return 0;
}

static int delay_queries(lua_State *L) {
  mp_fake_delay_queries(fake_of(L), mp_check_whole(L, 2));
  return 0;
}

static int share(lua_State *L) {
  mp_fake_share(fake_of(L), mp_check_whole(L, 2));
  return 0;
}

static int write_bytes(lua_State *L) {
  size_t size;
  const char *bytes = luaL_checklstring(L, 3, &size);
  mp_fake_write(fake_of(L), mp_check_whole(L, 2), bytes, size);
  return 0;
}

static int read_bytes(lua_State *L) {
  size_t size = mp_check_whole(L, 3);
  char *bytes = memset(lua_newuserdata(L, size), 0, size);
  mp_fake_read_back(fake_of(L), mp_check_whole(L, 2), bytes, size);
  lua_pushlstring(L, bytes, size);
  return 1;
}

static int set_foreign(lua_State *L) {
  mp_fake_set_foreign(fake_of(L), mp_check_device(L, 2), mp_min(mp_check_whole(L, 3), INT64_MAX));
  return 0;
}

static int fail(lua_State *L) {
  static const char *const names[] = {"oom", "driver", "sticky", "shutdown", NULL};
  static const mp_outcome outcomes[] = {MP_DRIVER_NO_MEMORY, MP_DRIVER_FAILED, MP_DRIVER_STICKY, MP_DRIVER_SHUTDOWN};
  mp_fake_fail(fake_of(L), luaL_checkoption(L, 2, NULL, mp_call_names), outcomes[luaL_checkoption(L, 3, NULL, names)],
               mp_check_whole(L, 4), mp_check_whole(L, 5));
  return 0;
}

static int read_fake(lua_State *L) {
  mp_fake_reading reading = mp_fake_read(fake_of(L), mp_check_device(L, 2));
  lua_newtable(L);
  MP_SET_NUMBER(L, "used_bytes", reading.used_bytes);
  MP_SET_NUMBER(L, "peak_bytes", reading.peak_bytes);
  MP_SET_NUMBER(L, "host_bytes", reading.host_bytes);
  MP_SET_NUMBER(L, "events", reading.events);
  MP_SET_NUMBER(L, "reservations", reading.reservations);
  MP_SET_NUMBER(L, "pages_opened", reading.pages_opened);
  MP_SET_NUMBER(L, "pages_unmapped", reading.pages_unmapped);

  lua_newtable(L);
  for (size_t call = 0; call < MP_COUNT(reading.calls); call++)
    MP_SET_NUMBER(L, mp_call_names[call], reading.calls[call]);
  lua_setfield(L, -2, "calls");
  return 1;
}

static int take_violation(lua_State *L) {
  char first[256];
  if (!mp_fake_take_violations(fake_of(L), first, sizeof first)) return 0;
  lua_pushstring(L, first);
  return 1;
}

const luaL_Reg mp_fake_methods[] = {{"launch", launch},
                                    {"set_lag", set_lag},
                                    {"stall", stall},
                                    {"destroy_stream", destroy_stream},
                                    {"stream_begin_capture", stream_begin_capture},
                                    {"stream_end_capture", stream_end_capture},
                                    {"set_foreign", set_foreign},
                                    {"fail", fail},
                                    {"launch_graph", launch_graph},
                                    {"share", share},
                                    {"delay_queries", delay_queries},
                                    {"write", write_bytes},
                                    {"read", read_bytes},
                                    {"read_fake", read_fake},
                                    {"take_violation", take_violation},
                                    {NULL, NULL}};
