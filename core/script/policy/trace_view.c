/* A copy's stacks, trace and marks as Lua tables. docs/snapshots.md describes the marks. */
#include "script/policy/trace_view.h"

#include <string.h>

#include "history/trace.h"
#include "script/vm/tables.h"

/* ---- Stacks ---- */

enum { FRAME_SLOT_BITS = 14 };

void mp_push_frame(lua_State *L, const moonpool_frame *frame) {
  lua_createtable(L, 0, 3);
  mp_set_string(L, "filename", frame->filename ? frame->filename : "??");
  mp_set_string(L, "name", frame->name ? frame->name : "??");
  MP_SET_NUMBER(L, "line", frame->line);
}

void mp_push_stack(lua_State *L, const mp_stacks *stacks, const mp_stack *stack) {
  lua_createtable(L, (int)stack->depth, 0);
  for (uint32_t depth = 0; depth < stack->depth; depth++) {
    mp_push_frame(L, &stacks->frames.items[stack->first + depth]);
    lua_rawseti(L, -2, (int)depth + 1);
  }
}

/* Stacks have most of their frames in common, so the last frame with each hash is remembered, and its table shared. */
static void set_stacks(lua_State *L, const mp_stacks *stacks) {
  size_t slots_size = sizeof(moonpool_frame *) << FRAME_SLOT_BITS;
  const moonpool_frame **slots = memset(lua_newuserdata(L, slots_size), 0, slots_size);
  lua_newtable(L);
  int tables = lua_gettop(L);
  lua_createtable(L, (int)stacks->list.count, 0);
  for (size_t i = 0; i < stacks->list.count; i++) {
    const mp_stack *stack = &stacks->list.items[i];
    lua_createtable(L, (int)stack->depth, 0);
    for (uint32_t depth = 0; depth < stack->depth; depth++) {
      const moonpool_frame *frame = &stacks->frames.items[stack->first + depth];
      int slot = (int)(mp_stack_hash(frame, 1) >> (64 - FRAME_SLOT_BITS));
      if (!slots[slot] || memcmp(slots[slot], frame, sizeof *frame) != 0) {
        slots[slot] = frame;
        mp_push_frame(L, frame);
        lua_rawseti(L, tables, slot);
      }
      lua_rawgeti(L, tables, slot);
      lua_rawseti(L, -2, (int)depth + 1);
    }
    lua_rawseti(L, -2, (int)i + 1);
  }
  lua_setfield(L, -4, "stacks");
  lua_pop(L, 2);
}

/* ---- The trace ---- */

static void set_cell(lua_State *L, int column, int row, uint64_t value) {
  lua_pushnumber(L, (lua_Number)value);
  lua_rawseti(L, column, row);
}

static void set_columns(lua_State *L, const mp_copy *copy, int count) {
  enum { ACTION, ADDR, DEVICE_FREE, SIZE, STREAM, TIME_US, FRAMES, COLUMNS };
  static const char *const names[] = {"action", "addr", "device_free", "size", "stream", "time_us", "frames"};
  lua_newtable(L);
  int first = lua_gettop(L) + 1, row = 0;
  for (int column = 0; column < COLUMNS; column++) lua_createtable(L, column == DEVICE_FREE ? 0 : count, 0);
  for (const mp_event *event = copy->events; row < count; event++) {
    for (size_t part = 0; part < mp_count_entries(event); part++) {
      mp_entry entry = mp_entry_of(copy, event, part);
      lua_pushstring(L, mp_action_names[entry.action]);
      lua_rawseti(L, first + ACTION, ++row);
      set_cell(L, first + (entry.action == MP_EVENT_OOM ? DEVICE_FREE : ADDR), row, entry.address);
      set_cell(L, first + SIZE, row, entry.size);
      set_cell(L, first + STREAM, row, entry.stream);
      set_cell(L, first + TIME_US, row, entry.time_us);
      if (entry.has_frames) set_cell(L, first + FRAMES, row, entry.stack);
    }
  }
  for (int column = COLUMNS; column--;) lua_setfield(L, first - 1, names[column]);
  lua_setfield(L, -2, "columns");
}

static void set_trace(lua_State *L, const mp_copy *copy, mp_trace_form form) {
  size_t count = 0;
  for (size_t i = 0; i < copy->event_count; i++) count += mp_count_entries(&copy->events[i]);
  lua_newtable(L);
  MP_SET_NUMBER(L, "count", count);
  if (form == MP_TRACE_AS_COLUMNS) {
    set_columns(L, copy, (int)count);
  } else {
    lua_pushlightuserdata(L, (void *)copy);
    lua_setfield(L, -2, "source");
  }
  lua_setfield(L, -2, "trace");
}

/* ---- Marks ---- */

typedef struct {
  lua_State *L;
  const mp_copy *copy;
  const moonpool *allocator;
  int count;
} mark_list;

/* Leaves the mark on the stack, above the list. */
static void add_mark(mark_list *list, const char *kind, size_t at) {
  lua_createtable(list->L, 0, 4);
  mp_set_string(list->L, "kind", kind);
  MP_SET_NUMBER(list->L, "at", at);
  lua_pushvalue(list->L, -1);
  lua_rawseti(list->L, -3, ++list->count);
}

static void set_value(const mark_list *list, mp_action action, uint64_t value) {
  if (action == MP_EVENT_PHASE || action == MP_EVENT_TAG || action >= MP_EVENT_REGION) {
    const char *label = mp_label_name(list->allocator, (uint32_t)value);
    mp_set_string(list->L, "value", label ? label : "");
  } else {
    MP_SET_NUMBER(list->L, "value", value == SIZE_MAX ? -1 : (lua_Number)value);
  }
}

/* For a setting that is older than the trace. */
static void add_lasting_mark(mark_list *list, mp_action action, uint64_t value) {
  for (size_t i = 0; i < list->copy->event_count; i++) {
    if (list->copy->events[i].action == action) return;
  }
  add_mark(list, mp_action_names[action], 0);
  set_value(list, action, value);
  lua_pop(list->L, 1);
}

/* The request is the event just before, unless other threads' have come between or the ring has lost it. */
static void add_request_mark(mark_list *list, const mp_event *event, size_t at) {
  for (const mp_event *request = event; request > list->copy->events;) {
    at -= mp_count_entries(--request);
    if (event->address ? request->action == MP_EVENT_ALLOC && request->address == event->address
                       : request->action == MP_EVENT_OOM) {
      add_mark(list, mp_action_names[event->action], at);
      set_value(list, event->action, event->size);
      lua_pop(list->L, 1);
      return;
    }
  }
}

static void add_timed_mark(mark_list *list, const mp_event *event, size_t at) {
  lua_State *L = list->L;
  bool is_use = event->action == MP_EVENT_RECORD_STREAM;
  add_mark(list, mp_action_names[event->action], at);
  set_value(list, event->action, is_use ? list->copy->streams[event->stream] : event->size);
  MP_SET_NUMBER(L, "time_us", event->ticks);
  if (is_use) MP_SET_NUMBER(L, "addr", event->address);
  if (event->action == MP_EVENT_SLEEP || event->action == MP_EVENT_WAKE) MP_SET_NUMBER(L, "size", event->address);
  if (event->action == MP_EVENT_POOL_CONFIGURE) {
    mp_set_boolean(L, "no_split", event->address & 1);
    mp_set_boolean(L, "lend_on_oom", event->address & 2);
    mp_set_boolean(L, "mapped", event->address & 4);
  }
  lua_pop(L, 1);
}

static void set_marks(lua_State *L, const mp_copy *copy, const moonpool *allocator) {
  mark_list list = {L, copy, allocator};
  lua_newtable(L);
  if (copy->host_limit != SIZE_MAX) add_lasting_mark(&list, MP_EVENT_LIMIT, copy->host_limit);
  if (mp_label_name(allocator, copy->phase)) add_lasting_mark(&list, MP_EVENT_PHASE, copy->phase);
  if (copy->plain) add_lasting_mark(&list, MP_EVENT_REQUIRE_PLAIN, 1);
  if (copy->max_split) add_lasting_mark(&list, MP_EVENT_MAX_SPLIT, copy->max_split);
  size_t at = 0;
  for (size_t i = 0; i < copy->event_count; i++) {
    const mp_event *event = &copy->events[i];
    mp_action action = event->action;
    if (action == MP_EVENT_ALIAS_MAP || action == MP_EVENT_ALIAS_UNMAP) {
      add_mark(&list, "alias", at);
      lua_pop(L, 1);
    } else if (action == MP_EVENT_POOL || action == MP_EVENT_TAG || action == MP_EVENT_REGION ||
               action == MP_EVENT_ON_HOST) {
      add_request_mark(&list, event, at);
    } else if (!mp_count_entries(event)) {
      add_timed_mark(&list, event, at);
    }
    at += mp_count_entries(event);
  }
  lua_setfield(L, -2, "marks");
}

void mp_set_history_of(lua_State *L, const mp_copy *copy, const moonpool *allocator, mp_trace_form form) {
  set_stacks(L, &copy->stacks);
  set_trace(L, copy, form);
  set_marks(L, copy, allocator);
}
