/* A snapshot as the core holds it, before Lua makes a tree of it. */
#pragma once

#include <lua.h>
#include <stdatomic.h>

#include "alloc/host.h"
#include "script/policy/trace_view.h"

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

/* Its events, blocks and stacks: a measure of the work of writing it. */
size_t mp_count_items(const mp_snapshot *snapshot);

/* A list of its copies, with device_count. */
void mp_push_snapshot(lua_State *L, const mp_snapshot *snapshot, const moonpool *allocator, mp_trace_form form);

/* A function that gives that list; with the argument true, only to be pickled. The state must be closed afterwards, and
 * before the snapshot is dropped. */
void mp_push_snapshot_reader(lua_State *L, const mp_snapshot *snapshot, const moonpool *allocator);
