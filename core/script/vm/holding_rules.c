/* Kinds, steps and trends, to and from Lua. */
#include "script/vm/holding_rules.h"

#include <lauxlib.h>
#include <string.h>

#include "script/vm/tables.h"

enum { DEEPEST = 512 };

/* The string stays in the table. NULL if the field is none. */
static const char *string_field(lua_State *L, int table, const char *key) {
  lua_getfield(L, table, key);
  const char *value = lua_type(L, -1) == LUA_TSTRING ? lua_tostring(L, -1) : NULL;
  lua_pop(L, 1);
  return value;
}

/* 0 for a name that is none of them. */
static int index_of(const char *name, const char *const *names, int count) {
  while (--count && (!name || strcmp(name, names[count]) != 0)) continue;
  return count;
}

void mp_set_kinds(lua_State *L, const char *key, const size_t bytes[MP_HOLDING_KINDS]) {
  lua_newtable(L);
  for (int kind = 0; kind < MP_HOLDING_KINDS; kind++) MP_SET_NUMBER(L, mp_holding_names[kind], bytes[kind]);
  lua_setfield(L, -2, key);
}

void mp_set_steps(lua_State *L, const mp_step_log *log) {
  lua_createtable(L, (int)log->count, 0);
  for (size_t at = 0; at < log->count; at++) {
    lua_createtable(L, 0, 4);
    MP_SET_NUMBER(L, "step", log->records[at].step);
    MP_SET_NUMBER(L, "floor", log->records[at].floor);
    MP_SET_NUMBER(L, "peak", log->records[at].peak);
    MP_SET_NUMBER(L, "swing", log->records[at].swing);
    lua_rawseti(L, -2, (int)at + 1);
  }
  lua_setfield(L, -2, "steps");
}

void mp_set_trend(lua_State *L, const mp_trend *trend) {
  mp_set_string(L, "pattern", mp_pattern_names[trend->pattern]);
  MP_SET_NUMBER(L, "first_step", trend->first_step);
  MP_SET_NUMBER(L, "growth", trend->growth);
  MP_SET_NUMBER(L, "swing", trend->swing);
  MP_SET_NUMBER(L, "earlier_swing", trend->earlier_swing);
}

mp_trend mp_to_trend(lua_State *L, int table) {
  return (mp_trend){index_of(string_field(L, table, "pattern"), mp_pattern_names, MP_PATTERNS),
                    .growth = mp_size_field(L, table, "growth", 0), .swing = mp_size_field(L, table, "swing", 0),
                    .earlier_swing = mp_size_field(L, table, "earlier_swing", 0)};
}

/* (frames) */
static int origin(lua_State *L) {
  moonpool_frame frames[DEEPEST];
  size_t depth = lua_istable(L, 1) ? mp_min(lua_objlen(L, 1), DEEPEST) : 0;
  for (size_t at = 0; at < depth; at++) {
    lua_settop(L, 1);
    lua_rawgeti(L, 1, (int)at + 1);
    frames[at] = lua_istable(L, 2) ? (moonpool_frame){string_field(L, 2, "filename"), string_field(L, 2, "name")}
                                   : (moonpool_frame){0};
  }
  lua_pushstring(L, mp_origin_names[mp_origin_of(frames, depth)]);
  lua_pushboolean(L, mp_is_in_backward(frames, depth));
  return 2;
}

/* (origin, birth, in_private_pool) */
static int undeclared_kind(lua_State *L) {
  static const char *const births[] = {"unknown", "this_step", "earlier", NULL};
  mp_origin from = index_of(luaL_checkstring(L, 1), mp_origin_names, MP_ORIGINS);
  mp_birth birth = luaL_checkoption(L, 2, NULL, births);
  lua_pushstring(L, mp_holding_names[mp_undeclared_kind(from, birth, lua_toboolean(L, 3))]);
  return 1;
}

/* (records, needed, made_once, later_state) */
static int trend(lua_State *L) {
  enum { RECORDS = 1, NEEDED, MADE_ONCE, LATER_STATE, ROOM, RECORD };
  luaL_checktype(L, RECORDS, LUA_TTABLE);
  lua_settop(L, LATER_STATE);
  size_t count = lua_objlen(L, RECORDS);
  mp_step_record *records = lua_newuserdata(L, (count + 1) * sizeof *records);
  for (size_t at = 0; at < count; at++) {
    lua_settop(L, ROOM);
    lua_rawgeti(L, RECORDS, (int)at + 1);
    luaL_checktype(L, RECORD, LUA_TTABLE);
    records[at] = (mp_step_record){(int64_t)mp_min(mp_size_field(L, RECORD, "step", 0), (size_t)1 << 53),
                                   mp_size_field(L, RECORD, "floor", 0), mp_size_field(L, RECORD, "peak", 0),
                                   mp_size_field(L, RECORD, "swing", 0)};
  }
  mp_trend found = mp_trend_of(records, count, mp_to_size(lua_tonumber(L, NEEDED)),
                               mp_to_size(lua_tonumber(L, MADE_ONCE)), mp_to_size(lua_tonumber(L, LATER_STATE)));
  lua_newtable(L);
  mp_set_trend(L, &found);
  return 1;
}

void mp_add_holding_rules(lua_State *L) {
  luaL_setfuncs(
      L, (const luaL_Reg[]){{"origin", origin}, {"undeclared_kind", undeclared_kind}, {"trend", trend}, {NULL, NULL}},
      0);
  lua_newtable(L);
  for (int kind = 0; kind < MP_HOLDING_KINDS; kind++) mp_set_string(L, mp_holding_names[kind], mp_holding_labels[kind]);
  lua_setfield(L, -2, "KINDS");
}
