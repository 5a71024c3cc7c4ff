/* Tracing a job's file calls, for lua/moonpool/overlay. lua/moonpool/native.lua describes these. */
#pragma once

#include <lauxlib.h>

/* The tracer's name in /proc. */
#define MP_TRACER_NAME "moonpool-files"

int mp_trace(lua_State *L);
void mp_push_disk(lua_State *L);
/* Removes a folder and all that it holds, whatever their modes. */
void mp_remove_tree(const char *folder);
