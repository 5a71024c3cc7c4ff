/* The Lua module moonpool.files, which lua/moonpool/files.lua describes, and the removal of files that it wrote. */
#pragma once

#include <lua.h>

#include "support/base.h"

int mp_open_files(lua_State *L);

/* What tells a file from another that takes its name, and from itself after a change. */
typedef struct {
  uint64_t inode, size;
  int64_t modified_ns;
} mp_file_stamp;

/* False if there is no such file. */
bool mp_stamp_file(const char *path, mp_file_stamp *stamp);

void mp_remove_unchanged_file(const char *path, const mp_file_stamp *stamp);
