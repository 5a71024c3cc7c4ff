/* The rules of history/holdings.h and history/steps.h, as members of the Lua module moonpool.report.oom_rules. */
#pragma once

#include <lua.h>

#include "history/holdings.h"
#include "history/steps.h"

/* Each of these adds fields to the table on top of the stack. */
void mp_add_holding_rules(lua_State *L);
void mp_set_kinds(lua_State *L, const char *key, const size_t bytes[MP_HOLDING_KINDS]);
void mp_set_steps(lua_State *L, const mp_step_log *log);
void mp_set_trend(lua_State *L, const mp_trend *trend);

/* From a table that has those fields. */
mp_trend mp_to_trend(lua_State *L, int table);
