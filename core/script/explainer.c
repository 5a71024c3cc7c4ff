/* Handing an OOM's facts to Lua. The state is the explainer's own, so no policy can reach it or use up its memory. */
#include "script/explainer.h"

#include <lauxlib.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "script/policy/views.h"
#include "script/vm/budget.h"
#include "script/vm/prepare.h"
#include "script/vm/tables.h"

typedef struct {
  mp_explainer explainer; /* first */
  pthread_mutex_t mutex;  /* guards the rest, and is never held with another lock */
  lua_State *L;           /* from the first OOM on */
  mp_budget budget;
} lua_explainer;

typedef struct {
  const mp_oom_facts *facts;
  char *message, *findings;
  bool is_first;
} question;

static int format_size(lua_State *L) {
  lua_pushstring(L, mp_format_size(mp_to_size(luaL_checknumber(L, 1))).text);
  return 1;
}

/* As much of it as a double holds. */
static void push_hash(lua_State *L, uint64_t hash) { lua_pushnumber(L, (lua_Number)(hash >> 11)); }

/* Stacks have most of their frames in common, so the second upvalue keeps each frame's table by its hash. */
static int frames_of(lua_State *L) {
  const mp_stacks *stacks = lua_touserdata(L, lua_upvalueindex(1));
  size_t number = mp_to_size(luaL_checknumber(L, 1));
  luaL_argcheck(L, number && number <= stacks->list.count, 1, "no such stack");
  const mp_stack *stack = &stacks->list.items[number - 1];
  lua_createtable(L, (int)stack->depth, 0);
  for (uint32_t depth = 0; depth < stack->depth; depth++) {
    const moonpool_frame *frame = &stacks->frames.items[stack->first + depth];
    uint64_t hash = mp_stack_hash(frame, 1);
    push_hash(L, hash);
    lua_rawget(L, lua_upvalueindex(2));
    if (lua_isnil(L, -1)) {
      lua_pop(L, 1);
      mp_push_frame(L, frame);
      push_hash(L, hash);
      lua_pushvalue(L, -2);
      lua_rawset(L, lua_upvalueindex(2));
    }
    lua_rawseti(L, -2, (int)depth + 1);
  }
  return 1;
}

static void set_tally(lua_State *L, const mp_live_tally *tally, const mp_census_facts *census) {
  lua_newtable(L);
  mp_set_kinds(L, "declared", tally->declared);
  mp_set_kinds(L, "expected", census->expected);
  MP_SET_NUMBER(L, "allocations_since", census->allocations);
  mp_set_string(L, "code", census->code);
  mp_set_boolean(L, "has_whole_step", tally->has_whole_step);
  MP_SET_NUMBER(L, "request_stack", tally->request_stack);
  lua_createtable(L, (int)tally->undeclared.count, 0);
  for (size_t at = 0; at < tally->undeclared.count; at++) {
    const mp_live_group *group = &tally->undeclared.items[at];
    lua_createtable(L, 0, 4);
    MP_SET_NUMBER(L, "stack", group->stack);
    MP_SET_NUMBER(L, "bytes", group->bytes);
    mp_set_boolean(L, "is_of_this_step", group->is_of_this_step);
    mp_set_boolean(L, "is_in_private_pool", group->is_in_private_pool);
    lua_rawseti(L, -2, (int)at + 1);
  }
  lua_setfield(L, -2, "undeclared");
  lua_createtable(L, (int)tally->stacks.list.count, 0);
  for (size_t at = 0; at < tally->stacks.list.count; at++) {
    push_hash(L, tally->stacks.list.items[at].hash);
    lua_rawseti(L, -2, (int)at + 1);
  }
  lua_setfield(L, -2, "hashes");
  lua_pushlightuserdata(L, (void *)&tally->stacks);
  lua_newtable(L);
  lua_pushcclosure(L, frames_of, 2);
  lua_setfield(L, -2, "frames_of");
  lua_setfield(L, -2, "tally");
}

static void push_facts(lua_State *L, const mp_oom_facts *facts) {
  static const char *const refusals[] = {
      [MP_OVER_BUDGET] = "over_budget",   [MP_HOST_IS_FULL] = "host_is_full", [MP_NOT_MAPPABLE] = "not_mappable",
      [MP_NOT_IN_PLAIN] = "not_in_plain", [MP_NOT_IN_POOL] = "not_in_pool",   [MP_NOT_IN_CAPTURE] = "not_in_capture"};
  const mp_oom_report *report = facts->report;
  lua_newtable(L);
  mp_set_oom(L, "oom", &report->info);
  MP_SET_NUMBER(L, "capacity", facts->memory->capacity);
  MP_SET_NUMBER(L, "pending", facts->memory->pending);
  MP_SET_NUMBER(L, "pools_live", report->pools_live);
  MP_SET_NUMBER(L, "pools_idle", report->pools_idle);
  mp_set_string(L, "spill_refusal", refusals[report->spill_refusal]);
  MP_SET_NUMBER(L, "host_budget", report->host_budget);
  mp_set_steps(L, &facts->steps);
  MP_SET_NUMBER(L, "first_state", facts->steps.first_state);
  if (facts->tally) set_tally(L, facts->tally, &facts->census);
}

static int explain_protected(lua_State *L) {
  const question *q = lua_touserdata(L, 1);
  if (q->is_first) {
    lua_sethook(L, NULL, 0, 0); /* Only our own code runs here, and counting its instructions is slow. */
    mp_prepare_state(L, NULL, NULL);
  }
  mp_push_function(L, "moonpool.why.message", "explain");
  push_facts(L, q->facts);
  lua_pushcfunction(L, format_size);
  lua_call(L, 2, 2);
  size_t used = strlen(q->message), findings_size;
  const char *sentences = luaL_checkstring(L, -2), *findings = luaL_checklstring(L, -1, &findings_size);
  snprintf(q->message + used, MP_ERROR_CHARS - used, " %s", sentences);
  if (findings_size < MP_FINDINGS_CHARS) memcpy(q->findings, findings, findings_size + 1);
  return 0;
}

static void explain(mp_explainer *explainer, const mp_oom_facts *facts, char message[MP_ERROR_CHARS],
                    char findings[MP_FINDINGS_CHARS]) {
  lua_explainer *own = (lua_explainer *)explainer;
  pthread_mutex_lock(&own->mutex);
  question q = {facts, .is_first = !own->L};
  q.message = message;
  q.findings = findings;
  if (q.is_first) own->L = mp_budget_state(&own->budget);
  if (own->L && lua_cpcall(own->L, explain_protected, &q)) {
    lua_close(own->L); /* A module may be half loaded, so the next OOM starts afresh. */
    own->L = NULL;
  }
  pthread_mutex_unlock(&own->mutex);
}

static void destroy(mp_explainer *explainer) {
  lua_explainer *own = (lua_explainer *)explainer;
  if (own->L) lua_close(own->L);
  pthread_mutex_destroy(&own->mutex);
  free(own);
}

bool mp_start_explainer(moonpool *allocator) {
  lua_explainer *own = malloc(sizeof *own);
  if (!own) return false;
  *own = (lua_explainer){{explain, destroy}, PTHREAD_MUTEX_INITIALIZER};
  if (!mp_install_explainer(allocator, &own->explainer)) destroy(&own->explainer);
  return true;
}
