/* The rules of history/diagnosis.h, for reports on snapshots. */
#include "script/vm/oom_rules.h"

#include <lauxlib.h>

#include "script/vm/holding_rules.h"
#include "script/vm/tables.h"

void mp_set_parts(lua_State *L, const mp_oom_info *oom) {
  for (mp_part part = 0; part < MP_PARTS; part++) MP_SET_NUMBER(L, mp_part_names[part], oom->parts[part]);
}

static moonpool_block to_block(lua_State *L, int table) {
  static const char *const names[] = {"idle", "live", "pending", NULL};
  static const int states[] = {MOONPOOL_IDLE, MOONPOOL_LIVE, MOONPOOL_PENDING};
  luaL_checktype(L, table, LUA_TTABLE);
  lua_getfield(L, table, "state");
  int state = states[luaL_checkoption(L, -1, NULL, names)];
  lua_pop(L, 1);
  return (moonpool_block){
      .size = mp_size_field(L, table, "size", 0), .requested = mp_size_field(L, table, "requested", 0), .state = state};
}

/* (segments, stream, pool, releasable) */
static int split_up(lua_State *L) {
  enum { SEGMENTS = 1, STREAM, POOL, RELEASABLE, SEGMENT, BLOCKS, BLOCK };
  luaL_checktype(L, SEGMENTS, LUA_TTABLE);
  mp_oom_info oom = {.stream = mp_to_size(lua_tonumber(L, STREAM)), .pool = mp_to_size(lua_tonumber(L, POOL))};
  for (int s = 1; s <= (int)lua_objlen(L, SEGMENTS); s++) {
    lua_settop(L, RELEASABLE);
    lua_rawgeti(L, SEGMENTS, s);
    lua_getfield(L, SEGMENT, "blocks");
    luaL_checktype(L, BLOCKS, LUA_TTABLE);
    for (int b = 1; b <= (int)lua_objlen(L, BLOCKS); b++) {
      lua_settop(L, BLOCKS);
      lua_rawgeti(L, BLOCKS, b);
      moonpool_block block = to_block(L, BLOCK);
      block.stream = (void *)mp_size_field(L, SEGMENT, "stream", 0);
      block.pool = mp_size_field(L, SEGMENT, "pool", 0);
      lua_pushvalue(L, RELEASABLE);
      lua_pushvalue(L, SEGMENT);
      lua_pushvalue(L, BLOCK);
      lua_call(L, 2, 1);
      mp_add_to_parts(&oom, &block, mp_to_size(lua_tonumber(L, -1)));
    }
  }
  lua_newtable(L);
  mp_set_parts(L, &oom);
  return 1;
}

/* (parts, {size, free, limit, capacity, update_need, step_need}, trend or nil) */
static int diagnose(lua_State *L) {
  mp_oom_info oom = {.size = mp_size_field(L, 2, "size", 0),
                     .free = mp_size_field(L, 2, "free", 0),
                     .limit = mp_size_field(L, 2, "limit", SIZE_MAX),
                     .update_need = mp_size_field(L, 2, "update_need", 0),
                     .trend = lua_istable(L, 3) ? mp_to_trend(L, 3) : (mp_trend){0}};
  for (mp_part part = 0; part < MP_PARTS; part++) oom.parts[part] = mp_size_field(L, 1, mp_part_names[part], 0);
  mp_diagnosis found =
      mp_diagnose(&oom, mp_size_field(L, 2, "capacity", SIZE_MAX), mp_size_field(L, 2, "step_need", 0));
  lua_newtable(L);
  mp_set_string(L, "cause", mp_cause_names[found.cause]);
  MP_SET_NUMBER(L, "largest_idle_bytes", found.largest_idle_bytes);
  MP_SET_NUMBER(L, "shortfall", found.shortfall);
  MP_SET_NUMBER(L, "foreign", found.foreign);
  return 1;
}

int mp_open_oom_rules(lua_State *L) {
  lua_newtable(L);
  luaL_setfuncs(L, (const luaL_Reg[]){{"split_up", split_up}, {"diagnose", diagnose}, {NULL, NULL}}, 0);
  lua_newtable(L);
  for (mp_part part = 0; part < MP_PARTS; part++) {
    lua_pushstring(L, mp_part_names[part]);
    lua_rawseti(L, -2, (int)part + 1);
  }
  lua_setfield(L, -2, "PARTS");
  mp_add_holding_rules(L);
  return 1;
}
