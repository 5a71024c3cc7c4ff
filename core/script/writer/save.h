/* A snapshot that the host asks for. */
#pragma once

#include "moonpool.h"

/* `policy` is the name that the file gives for it. */
/* With `written`, which has room for PATH_MAX, the path may be a name to fill in. */
int mp_save_snapshot(moonpool *allocator, const char *path, const char *policy, char *written);
