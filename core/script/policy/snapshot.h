/* A snapshot as the core holds it, before Lua makes a tree of it. */
#pragma once

#include <lua.h>
#include <stdatomic.h>

#include "alloc/host.h"

/* Copies of the open devices, shared by whoever has a reference. */
typedef struct mp_snapshot {
  atomic_int references;
  int device_count; /* of the machine */
  size_t count;
  mp_copy copies[];
} mp_snapshot;

/* NULL, with a message, without host memory. */
mp_snapshot *mp_take_snapshot(moonpool *allocator);
void mp_drop_snapshot(mp_snapshot *snapshot);

/* A list of its copies, with device_count. */
void mp_push_snapshot(lua_State *L, const mp_snapshot *snapshot, const moonpool *allocator);

/* A function of (only_to_pickle, device or nil) that gives such a list. The state must be closed afterwards, before
 * the snapshot is dropped. */
void mp_push_snapshot_reader(lua_State *L, const mp_snapshot *snapshot, const moonpool *allocator);
