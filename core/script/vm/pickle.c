/* A snapshot's tree as a pickle of protocol 4, with only the opcodes that PyTorch's viewer reads. Strings, stacks and
 * frames are written once. An OOM's error waits for this, so a device's events are read where they lie. */
#include "script/vm/pickle.h"

#include <endian.h>
#include <lauxlib.h>
#include <stdlib.h>

#include "history/trace.h"
#include "script/vm/encoding.h"
#include "script/vm/tables.h"
#include "support/array.h"

enum {
  PROTO = 0x80,
  STOP = '.',
  MARK = '(',
  NONE = 'N',
  NEWTRUE = 0x88,
  NEWFALSE = 0x89,
  BININT1 = 'K',
  BININT = 'J',
  LONG1 = 0x8a,
  BINFLOAT = 'G',
  SHORT_BINUNICODE = 0x8c,
  BINUNICODE = 'X',
  EMPTY_LIST = ']',
  APPENDS = 'e',
  EMPTY_DICT = '}',
  SETITEMS = 'u',
  TUPLE = 't',
  TUPLE2 = 0x86,
  MEMOIZE = 0x94,
  BINGET = 'h',
  LONG_BINGET = 'j',
};

enum {
  BATCH = 1000, /* The viewer spreads a batch into the arguments of one call. */
  DEEPEST = 100,
  MOST_BYTES = 0x7f000000, /* LuaJIT's strings end at 2 GiB. */
};

enum { TREE = 1, KINDS, MEMO }; /* on the Lua stack */

typedef struct {
  lua_State *L;
  MP_ARRAY(uint8_t) out;
  uint32_t memo_count;
  const void *tuple_kind, *trace_kind, *core_trace_kind;
  const char *frames_key, *traces_key; /* Lua has one copy of each string. */
} pickler;

/* ---- Bytes ---- */

static void enlarge(pickler *p, size_t size) {
  if (p->out.count + size > MOST_BYTES) luaL_error(p->L, "the result would pass 2 GiB; keep fewer events");
  if (!MP_MAKE_ROOM(&p->out, size)) luaL_error(p->L, MP_LUA_NO_MEMORY);
  p->out.room = mp_min(p->out.room, MOST_BYTES);
}

/* Gives the end of the output, with room for so many more bytes. */
MP_HOT uint8_t *make_room(pickler *p, size_t size) {
  if (p->out.count + size > p->out.room) enlarge(p, size);
  return p->out.items + p->out.count;
}

/* The argument's low byte comes first. */
MP_HOT void put(pickler *p, uint8_t opcode, uint64_t argument, size_t argument_size) {
  uint8_t *end = make_room(p, 1 + sizeof argument);
  p->out.count += 1 + argument_size;
  *end = opcode;
  argument = htole64(argument);
  if (argument_size) memcpy(end + 1, &argument, sizeof argument);
}

MP_HOT void put_opcode(pickler *p, uint8_t opcode) { put(p, opcode, 0, 0); }

MP_HOT void put_reference(pickler *p, uint32_t index) {
  index < 256 ? put(p, BINGET, index, 1) : put(p, LONG_BINGET, index, 4);
}

MP_HOT void put_integer(pickler *p, int64_t number) {
  if (number >= 0 && number < 256) {
    put(p, BININT1, (uint64_t)number, 1);
  } else if (number == (int32_t)number) {
    put(p, BININT, (uint64_t)number, 4);
  } else {
    uint8_t size = (uint8_t)(8 - __builtin_clrsbll(number) / 8);
    put_opcode(p, LONG1);
    put(p, size, (uint64_t)number, size);
  }
}

static void put_number(pickler *p, double number) {
  if (number > -0x1p63 && number < 0x1p63 && number == (double)(int64_t)number) {
    put_integer(p, (int64_t)number);
  } else if ((number <= -0x1p63 && number >= -0x1p64) || (number >= 0x1p63 && number <= 0x1p64)) {
    unsigned __int128 bits = (unsigned __int128)(__int128)number;
    put_opcode(p, LONG1);
    put(p, 9, (uint64_t)bits, 8);
    put_opcode(p, (uint8_t)(bits >> 64));
  } else {
    uint64_t bits;
    memcpy(&bits, &number, sizeof bits);
    put(p, BINFLOAT, __builtin_bswap64(bits), 8);
  }
}

/* Before the item of a list or a dict that has this many before it. */
MP_HOT void begin_item(pickler *p, size_t count, uint8_t closer) {
  if (count % BATCH) return;
  if (count) put_opcode(p, closer);
  put_opcode(p, MARK);
}

static void end_items(pickler *p, size_t count, uint8_t closer) {
  if (count) put_opcode(p, closer);
}

/* ---- The memo ---- */

/* The index of the value on top of the stack, plus 1; or 0 if it has none. */
static uint32_t look_up(const pickler *p) {
  lua_pushvalue(p->L, -1);
  lua_rawget(p->L, MEMO);
  uint32_t found = (uint32_t)lua_tointeger(p->L, -1);
  lua_pop(p->L, 1);
  return found;
}

static void memoize(pickler *p) {
  lua_pushvalue(p->L, -1);
  lua_pushnumber(p->L, ++p->memo_count);
  lua_rawset(p->L, MEMO);
  put_opcode(p, MEMOIZE);
}

/* ---- Values. Each function writes the one on top of the stack; only write_value pops it. ---- */

static void write_value(pickler *p, bool is_shared, int depth);

/* Python refuses a whole file for one byte that is not UTF-8. */
static void write_string(pickler *p) {
  lua_State *L = p->L;
  lua_pushcfunction(L, mp_to_utf8);
  lua_pushvalue(L, -2);
  lua_pushliteral(L, "UTF-8");
  lua_pushinteger(L, 1);
  lua_call(L, 3, 1);
  size_t size;
  const char *text = lua_tolstring(L, -1, &size);
  size < 256 ? put(p, SHORT_BINUNICODE, size, 1) : put(p, BINUNICODE, size, 4);
  memcpy(make_room(p, size), text, size);
  p->out.count += size;
  lua_pop(L, 1);
  memoize(p);
}

static bool push_item(lua_State *L, size_t index) {
  lua_rawgeti(L, -1, (int)index + 1);
  if (!lua_isnil(L, -1)) return true;
  lua_pop(L, 1);
  return false;
}

static void write_tuple(pickler *p, int depth) {
  bool is_pair = lua_objlen(p->L, -1) == 2;
  if (!is_pair) put_opcode(p, MARK);
  for (size_t count = 0; push_item(p->L, count); count++) write_value(p, false, depth);
  put_opcode(p, is_pair ? TUPLE2 : TUPLE);
}

static void write_items(pickler *p, bool is_shared, int depth) {
  size_t count = 0;
  for (; push_item(p->L, count); count++) {
    begin_item(p, count, APPENDS);
    write_value(p, is_shared, depth);
  }
  end_items(p, count, APPENDS);
}

static bool is_key(lua_State *L, const char *name) {
  return lua_type(L, -2) == LUA_TSTRING && lua_tostring(L, -2) == name;
}

/* A key and its value are on the stack, and the key stays. */
static void write_pair(pickler *p, size_t count, bool is_shared, int depth) {
  is_shared |= is_key(p->L, p->frames_key);
  begin_item(p, count, SETITEMS);
  lua_pushvalue(p->L, -2);
  write_value(p, false, depth);
  write_value(p, is_shared, depth);
}

static void write_pairs(pickler *p, bool is_shared, int depth) {
  lua_State *L = p->L;
  size_t count = 0;
  /* The traces go first, so that their entries' keys get references of one byte. */
  bool is_root = depth == 1;
  if (is_root) {
    lua_pushstring(L, p->traces_key);
    lua_pushvalue(L, -1);
    lua_rawget(L, -3);
    lua_isnil(L, -1) ? lua_pop(L, 1) : write_pair(p, count++, false, depth);
    lua_pop(L, 1);
  }
  for (lua_pushnil(L); lua_next(L, -2);)
    is_root &&is_key(L, p->traces_key) ? lua_pop(L, 1) : write_pair(p, count++, is_shared, depth);
  end_items(p, count, SETITEMS);
}

static void write_rows(pickler *p, int depth) {
  lua_State *L = p->L;
  size_t count = mp_size_field(L, -1, "count", 0);
  lua_getfield(L, -1, "columns");
  luaL_checktype(L, -1, LUA_TTABLE);
  for (size_t row = 0; row < count; row++) {
    begin_item(p, row, APPENDS);
    put_opcode(p, EMPTY_DICT);
    size_t keys = 0;
    for (lua_pushnil(L); lua_next(L, -2);) {
      lua_rawgeti(L, -1, (int)row + 1);
      lua_replace(L, -2);
      lua_isnil(L, -1) ? lua_pop(L, 1) : write_pair(p, keys++, false, depth + 1);
    }
    end_items(p, keys, SETITEMS);
  }
  end_items(p, count, APPENDS);
  lua_pop(L, 1);
}

/* ---- A trace that is still in the core ---- */

/* What look_up() gives for each value that entries share, once it has been written. */
typedef struct {
  uint32_t action, addr, device_free, size, stream, time_us, frames;
  uint32_t actions[MP_ACTIONS];
  uint32_t stacks[];
} references;

static uint32_t write_first(pickler *p, int depth) {
  lua_pushvalue(p->L, -1);
  write_value(p, true, depth);
  uint32_t reference = look_up(p);
  lua_pop(p->L, 1);
  return reference;
}

MP_HOT void put_word(pickler *p, uint32_t *reference, const char *word) {
  if (*reference) {
    put_reference(p, *reference - 1);
  } else {
    lua_pushstring(p->L, word);
    *reference = write_first(p, 0);
  }
}

/* A figure beyond 53 bits goes by way of a double, as it does in the rest of the tree. */
MP_HOT void put_figure(pickler *p, uint32_t *reference, const char *key, uint64_t figure) {
  put_word(p, reference, key);
  figure >> 53 ? put_number(p, (double)figure) : put_integer(p, (int64_t)figure);
}

#define PUT_FIGURE(key, figure) put_figure(p, &known->key, #key, figure)

/* The stacks are on top of the Lua stack. */
static void put_entry(pickler *p, references *known, const mp_entry *entry, int depth) {
  put_opcode(p, EMPTY_DICT);
  put_opcode(p, MARK);
  put_word(p, &known->action, "action");
  put_word(p, &known->actions[entry->action], mp_action_names[entry->action]);
  entry->action == MP_EVENT_OOM ? PUT_FIGURE(device_free, entry->address) : PUT_FIGURE(addr, entry->address);
  PUT_FIGURE(size, entry->size), PUT_FIGURE(stream, entry->stream), PUT_FIGURE(time_us, entry->time_us);
  if (entry->has_frames) {
    put_word(p, &known->frames, "frames");
    if (known->stacks[entry->stack]) {
      put_reference(p, known->stacks[entry->stack] - 1);
    } else {
      lua_rawgeti(p->L, -1, (int)entry->stack);
      known->stacks[entry->stack] = write_first(p, depth + 1);
    }
  }
  put_opcode(p, SETITEMS);
}

static void write_events(pickler *p, int depth) {
  lua_State *L = p->L;
  size_t count = mp_size_field(L, -1, "count", 0), skipped = mp_size_field(L, -1, "skipped", 0), seen = 0;
  lua_getfield(L, -1, "source");
  const mp_copy *copy = lua_touserdata(L, -1);
  size_t size = sizeof(references) + (copy->stacks.list.count + 1) * sizeof(uint32_t);
  references *known = memset(lua_newuserdata(L, size), 0, size);
  lua_getfield(L, -3, "stacks");
  for (size_t i = 0; i < copy->event_count; i++) {
    for (size_t part = 0; part < mp_count_entries(&copy->events[i]); part++, seen++) {
      if (seen < skipped || seen - skipped >= count) continue;
      mp_entry entry = mp_entry_of(copy, &copy->events[i], part);
      begin_item(p, seen - skipped, APPENDS);
      put_entry(p, known, &entry, depth);
    }
  }
  end_items(p, count, APPENDS);
  lua_pop(L, 3);
}

/* ---- The tree ---- */

static void write_table(pickler *p, bool is_shared, int depth) {
  lua_State *L = p->L;
  if (depth > DEEPEST) luaL_error(L, "the data is nested too deeply, or contains itself");
  luaL_checkstack(L, LUA_MINSTACK, "for a pickle");
  const void *kind = NULL;
  if (lua_getmetatable(L, -1)) {
    kind = lua_topointer(L, -1);
    lua_pop(L, 1);
  }
  if (kind == p->tuple_kind) {
    write_tuple(p, depth + 1);
    return;
  }
  put_opcode(p, kind ? EMPTY_LIST : EMPTY_DICT);
  if (is_shared) memoize(p);
  if (!kind) {
    write_pairs(p, is_shared, depth + 1);
  } else if (kind == p->trace_kind) {
    write_rows(p, depth + 1);
  } else if (kind == p->core_trace_kind) {
    write_events(p, depth + 1);
  } else {
    write_items(p, is_shared, depth + 1);
  }
}

static void write_value(pickler *p, bool is_shared, int depth) {
  lua_State *L = p->L;
  int type = lua_type(L, -1);
  uint32_t reference = type == LUA_TSTRING || type == LUA_TTABLE ? look_up(p) : 0;
  if (reference) {
    put_reference(p, reference - 1);
  } else if (type == LUA_TNUMBER) {
    put_number(p, lua_tonumber(L, -1));
  } else if (type == LUA_TSTRING) {
    write_string(p);
  } else if (type == LUA_TTABLE) {
    write_table(p, is_shared, depth);
  } else {
    put_opcode(p, type != LUA_TBOOLEAN ? NONE : lua_toboolean(L, -1) ? NEWTRUE : NEWFALSE);
  }
  lua_pop(L, 1);
}

static const void *find_kind(lua_State *L, const char *name) {
  lua_getfield(L, KINDS, name);
  const void *kind = lua_topointer(L, -1);
  lua_pop(L, 1);
  return kind;
}

/* (tree, kinds, pickler) */
static int encode_protected(lua_State *L) {
  pickler *p = lua_touserdata(L, MEMO);
  lua_newtable(L);
  lua_replace(L, MEMO);
  p->tuple_kind = find_kind(L, "TUPLE");
  p->trace_kind = find_kind(L, "TRACE");
  p->core_trace_kind = find_kind(L, "CORE_TRACE");
  p->frames_key = lua_pushfstring(L, "frames");
  p->traces_key = lua_pushfstring(L, "device_traces");
  put(p, PROTO, 4, 1);
  lua_pushvalue(L, TREE);
  write_value(p, false, 0);
  put_opcode(p, STOP);
  lua_pushlstring(L, (const char *)p->out.items, p->out.count);
  return 1;
}

static int encode(lua_State *L) {
  luaL_checktype(L, KINDS, LUA_TTABLE);
  pickler p = {L};
  lua_pushcfunction(L, encode_protected);
  lua_pushvalue(L, TREE);
  lua_pushvalue(L, KINDS);
  lua_pushlightuserdata(L, &p);
  int failed = lua_pcall(L, 3, 1, 0);
  free(p.out.items);
  return failed ? lua_error(L) : 1;
}

int mp_open_pickle(lua_State *L) {
  lua_newtable(L);
  luaL_setfuncs(L, (const luaL_Reg[]){{"encode", encode}, {NULL, NULL}}, 0);
  return 1;
}
