/* For mp.sites(): a device's live bytes by stack, at a cost that a hook can pay on every step. */
#include "script/policy/live_stacks.h"

#include <lauxlib.h>
#include <stdlib.h>

#include "script/policy/views.h"
#include "script/vm/tables.h"

enum { KNOWN_AT = 2, COPY_AT, RESULT_AT };
enum { MOST_NEW_FRAMES = 20000, INSTRUCTIONS_PER_STACK = 1000, INSTRUCTIONS_PER_FRAME = 1000 };
#define COPY "moonpool.copy"

static int destroy_copy(lua_State *L) {
  mp_copy *copy = lua_touserdata(L, 1);
  mp_copy_destroy(copy);
  *copy = (mp_copy){0};
  return 0;
}

static int by_stack(const void *a, const void *b) {
  return (int)((const mp_block_copy *)a)->stack - (int)((const mp_block_copy *)b)->stack;
}

/* Leaves the live blocks at the front of the copy, in order of stack; or only their bytes in host pages. */
static size_t sort_live(mp_copy *copy, bool on_host) {
  size_t all = 0, live = 0;
  for (size_t i = 0; i < copy->segment_count; i++) all += copy->segments[i].block_count;
  for (size_t i = 0; i < all; i++) {
    mp_block_copy *block = &copy->blocks[i];
    if (on_host) block->requested = mp_excess(block->requested, block->size - block->host_bytes);
    if (block->state == MP_COPY_LIVE && block->requested) copy->blocks[live++] = *block;
  }
  qsort(copy->blocks, live, sizeof *copy->blocks, by_stack);
  return live;
}

/* Sets `key`, and `frames` unless the key is known or this call has given too many. Returns the frames given. */
static size_t name_stack(lua_State *L, const mp_stacks *stacks, uint32_t number, size_t frames_left) {
  const mp_stack *stack = number ? &stacks->list.items[number - 1] : NULL;
  lua_pushnumber(L, stack ? (lua_Number)(stack->hash >> 11) : 0);
  lua_pushvalue(L, -1);
  lua_setfield(L, -3, "key");
  lua_rawget(L, KNOWN_AT);
  bool known = !lua_isnil(L, -1);
  lua_pop(L, 1);
  if (known || !stack || stack->depth > frames_left) return 0;
  mp_push_stack(L, stacks, stack);
  lua_setfield(L, -2, "frames");
  return stack->depth;
}

int mp_push_live_stacks(lua_State *L, mp_script *script, int device, bool on_host) {
  luaL_checktype(L, KNOWN_AT, LUA_TTABLE);
  lua_settop(L, KNOWN_AT);
  mp_copy *copy = lua_newuserdata(L, sizeof *copy), made; /* It is freed even if Lua runs out of memory below. */
  *copy = (mp_copy){0};
  if (luaL_newmetatable(L, COPY)) luaL_setfuncs(L, (const luaL_Reg[]){{"__gc", destroy_copy}, {NULL, NULL}}, 0);
  lua_setmetatable(L, COPY_AT);
  lua_newtable(L);
  if (!mp_is_open(script->allocator, device)) return 1;
  if (mp_copy_of(script->allocator, device, false, &made)) return luaL_error(L, "%s", moonpool_last_error());
  *copy = made;

  size_t live = sort_live(copy, on_host), frames = 0;
  int count = 0;
  for (size_t first = 0, next = 0; first < live; first = next) {
    size_t bytes = 0;
    while (next < live && copy->blocks[next].stack == copy->blocks[first].stack)
      bytes += copy->blocks[next++].requested;
    lua_createtable(L, 0, 4);
    MP_SET_NUMBER(L, "size", bytes);
    MP_SET_NUMBER(L, "count", next - first);
    frames += name_stack(L, &copy->stacks, copy->blocks[first].stack, MOST_NEW_FRAMES - frames);
    lua_rawseti(L, RESULT_AT, ++count);
  }
  mp_copy_destroy(copy);
  *copy = (mp_copy){0};
  /* The hook is not to blame for how many stacks the job has. */
  script->budget.instructions_left +=
      (int64_t)count * INSTRUCTIONS_PER_STACK + (int64_t)frames * INSTRUCTIONS_PER_FRAME;
  return 1;
}
