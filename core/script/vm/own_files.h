/* A job on the fake GPU changes no real file, apart from moonpool's own. These tell its tracer which those are. */
#pragma once

#include <lua.h>

#include "support/base.h"

/* The files that this function of the table on top of the stack works on are moonpool's own. */
void mp_mark_own_files(lua_State *L, const char *name);

bool mp_is_traced(void);
