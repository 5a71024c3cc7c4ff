/* The C side of each Lua hook: it makes tables of the question, and reads the answer that the runner has checked. */
#include "script/policy/hooks.h"

#include <lauxlib.h>
#include <stdio.h>

#include "script/policy/views.h"
#include "script/vm/tables.h"

static const char *const remedy_names[] = {"fail",    "retry", "wait",  "borrow", "collect",
                                           "release", "host",  "spill", "ask",    NULL};
static const char *const reason_names[] = {"miss", "step", "oom", "trim", "trim"};

enum { MOST_RESULTS = 4 };

/* A question, and where its answer goes. */
typedef struct question {
  const char *hook;
  int (*push)(lua_State *, const struct question *);
  void (*read)(lua_State *, const struct question *); /* The results are from 1 on. */
  mp_script *script;
  const mp_request *request;
  const void *details;
  const mp_idle *idle;
  size_t number;
  void *answer;
} question;

static int ask_protected(lua_State *L) {
  const question *q = lua_touserdata(L, 1);
  lua_settop(L, 0);
  lua_rawgeti(L, LUA_REGISTRYINDEX, q->script->runner);
  lua_getfield(L, 1, q->hook);
  lua_replace(L, 1);
  lua_call(L, q->push(L, q), MOST_RESULTS);
  q->read(L, q);
  if (q->script->policy.new_faults) mp_script_connect(q->script);
  return 0;
}

/* The runner contains a policy's own faults, so this fails only without host memory. The core's answer then stands. */
static void ask(mp_policy *policy, question q) {
  mp_script *script = q.script = (mp_script *)policy;
  if (!lua_cpcall(script->L, ask_protected, &q)) return;
  char line[256];
  const char *reason = lua_type(script->L, -1) == LUA_TSTRING ? lua_tostring(script->L, -1) : "unknown error";
  snprintf(line, sizeof line, "cannot ask the policy's %s hook: %s", q.hook, reason);
  script->origin.log(script->origin.log_context, line);
  lua_settop(script->L, 0);
}

static void set_request(lua_State *L, const mp_request *request, const moonpool *allocator) {
  MP_SET_NUMBER(L, "size", request->size);
  MP_SET_NUMBER(L, "device", request->device);
  MP_SET_NUMBER(L, "stream", request->stream);
  MP_SET_NUMBER(L, "pool", request->pool);
  if (request->tag) mp_set_string(L, "tag", mp_label_name(allocator, request->tag));
  mp_set_string(L, "phase", mp_label_name(allocator, request->phase));
  if (!request->rounded) return;
  MP_SET_NUMBER(L, "rounded", request->rounded);
  mp_set_boolean(L, "small", request->rounded <= MP_SMALL_MAX);
}

static void read_size_at(lua_State *L, int at, size_t *out) {
  if (lua_type(L, at) == LUA_TNUMBER) *out = mp_to_size(lua_tonumber(L, at));
}

static void read_size(lua_State *L, const question *q) { read_size_at(L, 1, q->answer); }

static int push_request(lua_State *L, const question *q) {
  lua_createtable(L, 0, 8);
  set_request(L, q->request, q->script->allocator);
  return 1;
}

static void hook_round(mp_policy *policy, const mp_request *request, size_t *rounded) {
  ask(policy, (question){"round", push_request, read_size, .request = request, .answer = rounded});
}

static void read_split(lua_State *L, const question *q) {
  mp_split *split = q->answer;
  read_size_at(L, 1, &split->max_block);
  read_size_at(L, 2, &split->min_remainder);
  split->plain = lua_toboolean(L, 3);
  split->on_host = lua_toboolean(L, 4);
}

static void hook_split(mp_policy *policy, const mp_request *request, mp_split *split) {
  ask(policy, (question){"split", push_request, read_split, .request = request, .answer = split});
}

static int push_miss(lua_State *L, const question *q) {
  const mp_miss *miss = q->details;
  lua_createtable(L, 0, 32);
  mp_set_memory(L, &miss->memory, q->script->allocator);
  set_request(L, miss->request, q->script->allocator);
  MP_SET_NUMBER(L, "attempt", miss->attempt);
  MP_SET_NUMBER(L, "open_end", miss->open_end);
  MP_SET_NUMBER(L, "borrowable", miss->borrowable);
  MP_SET_NUMBER(L, "usable", miss->usable);
  mp_set_boolean(L, "plain", miss->plain);
  return 1;
}

static void read_growth(lua_State *L, const question *q) {
  if (!lua_istable(L, 1)) return;
  mp_growth *growth = q->answer;
  growth->segment = mp_size_field(L, 1, "segment", 0);
  growth->page = mp_size_field(L, 1, "page", growth->page);
  growth->unit = mp_size_field(L, 1, "unit", growth->unit);
  growth->stitch = mp_size_field(L, 1, "stitch", growth->stitch);
  growth->remember = mp_size_field(L, 1, "remember", growth->remember);
  growth->borrow = mp_flag_field(L, 1, "borrow");
  growth->apart = mp_flag_field(L, 1, "apart");
}

static void hook_grow(mp_policy *policy, const mp_miss *miss, mp_growth *growth) {
  ask(policy, (question){"grow", push_miss, read_growth, .details = miss, .answer = growth});
}

static int push_occasion(lua_State *L, const question *q) {
  const mp_gc_question *gc = q->details;
  lua_createtable(L, 0, 16);
  mp_set_memory(L, &gc->memory, q->script->allocator);
  mp_set_string(L, "reason", reason_names[gc->reason]);
  if (gc->request) {
    push_request(L, &(question){.script = q->script, .request = gc->request});
    lua_setfield(L, -2, "request");
  }
  return 1;
}

static void hook_gc_target(mp_policy *policy, const mp_gc_question *gc, size_t *bytes) {
  ask(policy, (question){"gc_target", push_occasion, read_size, .details = gc, .answer = bytes});
}

static int push_collection(lua_State *L, const question *q) {
  lua_createtable(L, (int)q->number, 0);
  for (size_t i = 0; i < q->number; i++) {
    const mp_idle *idle = &q->idle[i];
    lua_createtable(L, 0, 8);
    MP_SET_NUMBER(L, "address", idle->address);
    MP_SET_NUMBER(L, "size", idle->size);
    MP_SET_NUMBER(L, "age", idle->age);
    MP_SET_NUMBER(L, "stream", idle->stream);
    MP_SET_NUMBER(L, "pool", idle->pool);
    mp_set_boolean(L, "small", idle->small);
    mp_set_boolean(L, "mapped", idle->mapped);
    mp_set_boolean(L, "settled", idle->settled);
    lua_rawseti(L, -2, (int)i + 1);
  }
  push_occasion(L, q);
  MP_SET_NUMBER(L, "target", ((const mp_gc_question *)q->details)->target);
  return 2;
}

static void read_victims(lua_State *L, const question *q) {
  if (!lua_istable(L, 1)) return;
  mp_victims *victims = q->answer;
  victims->count = mp_min(lua_objlen(L, 1), q->number);
  victims->all = lua_toboolean(L, 2);
  for (size_t i = 0; i < victims->count; i++) {
    lua_rawgeti(L, 1, (int)i + 1);
    victims->order[i] = mp_to_size(lua_tonumber(L, -1)) - 1;
    lua_pop(L, 1);
  }
}

static void hook_gc(mp_policy *policy, const mp_gc_question *gc, const mp_idle *idle, size_t count,
                    mp_victims *victims) {
  ask(policy,
      (question){"gc", push_collection, read_victims, .details = gc, .idle = idle, .number = count, .answer = victims});
}

static int push_oom(lua_State *L, const question *q) {
  const mp_oom_question *oom = q->details;
  push_miss(L, &(question){.script = q->script, .details = &oom->miss});
  MP_SET_NUMBER(L, "needed", oom->needed);
  MP_SET_NUMBER(L, "free", oom->free);
  MP_SET_NUMBER(L, "shortfall", oom->shortfall);
  MP_SET_NUMBER(L, "room", oom->room);
  mp_set_string(L, "refused_by", oom->by_limit ? "limit" : "device");
  mp_set_boolean(L, "capturing", oom->capturing);
  lua_createtable(L, 0, MP_REMEDIES);
  for (int kind = MP_REMEDY_FAIL + 1; kind < MP_REMEDIES; kind++)
    MP_SET_NUMBER(L, remedy_names[kind], oom->tried[kind]);
  lua_setfield(L, -2, "tried");
  return 1;
}

static void read_remedy(lua_State *L, const question *q) {
  if (lua_isnil(L, 1)) return;
  mp_remedy *remedy = q->answer;
  remedy->kind = luaL_checkoption(L, 1, NULL, remedy_names);
  read_size_at(L, 2, &remedy->bytes);
  if (lua_isnumber(L, 3)) remedy->timeout_us = (int64_t)mp_min(mp_to_size(lua_tonumber(L, 3) * 1000), MP_FOREVER);
}

static void hook_oom(mp_policy *policy, const mp_oom_question *oom, mp_remedy *remedy) {
  ask(policy, (question){"oom", push_oom, read_remedy, .details = oom, .answer = remedy});
}

static int push_ask(lua_State *L, const question *q) {
  const mp_give_question *give = q->details;
  lua_createtable(L, 0, 32);
  mp_set_memory(L, &give->memory, q->script->allocator);
  MP_SET_NUMBER(L, "bytes", give->ask->bytes);
  MP_SET_NUMBER(L, "waited", (double)give->ask->waited_us / 1e6);
  MP_SET_NUMBER(L, "pid", give->ask->pid);
  if (give->ask->run_name[0]) mp_set_string(L, "asker", give->ask->run_name);
  MP_SET_NUMBER(L, "clock", (double)mp_run_of(q->script->allocator).clock_ns / 1e9);
  lua_newtable(L);
  for (size_t at = 0; at < give->offer_count; at++) {
    const char *name = mp_label_name(q->script->allocator, give->offers[at].label);
    lua_newtable(L);
    mp_set_string(L, "name", name ? name : "");
    MP_SET_NUMBER(L, "size", give->offers[at].bytes);
    lua_rawseti(L, -2, (int)at + 1);
  }
  lua_setfield(L, -2, "offered");
  return 1;
}

static void read_gift(lua_State *L, const question *q) {
  mp_gift *gift = q->answer;
  read_size_at(L, 1, &gift->trim);
  for (int at = 0; lua_istable(L, 2) && at < MP_MOST_OFFERS; at++) {
    lua_rawgeti(L, 2, at + 1);
    gift->sleeps[at] = lua_toboolean(L, -1);
    lua_pop(L, 1);
  }
}

static void hook_give(mp_policy *policy, const mp_give_question *give, mp_gift *gift) {
  ask(policy, (question){"give", push_ask, read_gift, .details = give, .answer = gift});
}

static const char *const notice_names[] = {"on_start",     "on_step",  "on_tick", "on_phase",
                                           "on_watermark", "on_spill", "on_oom",  "on_exit"};

static int push_notice(lua_State *L, const question *q) {
  const mp_notice *notice = q->details;
  lua_newtable(L);
  if (notice->memory) mp_set_memory(L, notice->memory, q->script->allocator);
  if (notice->request) set_request(L, notice->request, q->script->allocator);
  if (notice->memory && notice->kind == MP_ON_SPILL) {
    moonpool_frame frames[MP_STACK_DEPTH];
    size_t depth = mp_stack_of(q->script->allocator, notice->memory->device, notice->address, frames);
    mp_push_stack(L, &(mp_stacks){.frames.items = frames}, &(mp_stack){.depth = (uint32_t)depth});
    lua_setfield(L, -2, "frames");
    MP_SET_NUMBER(L, "spilled", notice->spilled);
    MP_SET_NUMBER(L, "host_budget", notice->host_budget);
  } else if (notice->kind == MP_ON_OOM) {
    MP_SET_NUMBER(L, "free", notice->free);
    mp_set_string(L, "message", notice->message);
  }
  return 1;
}

static void read_nothing(lua_State *L, const question *q) {}

static int push_tick(lua_State *L, const question *q) {
  lua_newtable(L);
  lua_newtable(L);
  MP_EACH_OPEN_DEVICE (device, q->script->allocator) {
    lua_pushnumber(L, (lua_Number)mp_take_tick_peak(q->script->allocator, device));
    lua_rawseti(L, -2, device);
  }
  lua_setfield(L, -2, "peaks");
  MP_SET_NUMBER(L, "clock", (double)mp_run_of(q->script->allocator).clock_ns / 1e9);
  return 1;
}

static void read_next_tick(lua_State *L, const question *q) {
  q->script->policy.next_tick_ns = (int64_t)mp_min(mp_to_size(lua_tonumber(L, 1) * 1e9), MP_FOREVER);
}

static void tick(mp_policy *policy) {
  enum { RETRY_NS = 1000000000 }; /* should it not answer */
  policy->next_tick_ns = mp_run_of(((mp_script *)policy)->allocator).clock_ns + RETRY_NS;
  ask(policy, (question){notice_names[MP_ON_TICK], push_tick, read_next_tick});
}

static void observe(mp_policy *policy, const mp_notice *notice) {
  if (notice->kind == MP_ON_TICK)
    tick(policy);
  else
    ask(policy, (question){notice_names[notice->kind], push_notice, read_nothing, .details = notice});
}

static bool has(lua_State *L, const char *hook) {
  lua_getfield(L, -1, hook);
  bool present = lua_isfunction(L, -1);
  lua_pop(L, 1);
  return present;
}

void mp_script_connect(mp_script *script) {
  lua_State *L = script->L;
  mp_policy *policy = &script->policy;
  lua_rawgeti(L, LUA_REGISTRYINDEX, script->runner);
  policy->round = has(L, "round") ? hook_round : NULL;
  policy->split = has(L, "split") ? hook_split : NULL;
  policy->grow = has(L, "grow") ? hook_grow : NULL;
  policy->gc_target = has(L, "gc_target") ? hook_gc_target : NULL;
  policy->gc = has(L, "gc") ? hook_gc : NULL;
  policy->oom = has(L, "oom") ? hook_oom : NULL;
  policy->give = has(L, "give") ? hook_give : NULL;
  policy->observe = observe;
  policy->notices = 0;
  for (unsigned kind = 0; kind < MP_NOTICES; kind++) policy->notices |= (unsigned)has(L, notice_names[kind]) << kind;
  policy->oversize = mp_size_field(L, -1, "oversize", policy->oversize);
  policy->max_pending = mp_size_field(L, -1, "max_pending", policy->max_pending);
  policy->plain = mp_flag_field(L, -1, "plain");
  policy->grow_is_shipped = mp_flag_field(L, -1, "grow_is_shipped");
  policy->host_budget = mp_size_field(L, -1, "host_budget", policy->host_budget);
  policy->local_ranks = mp_size_field(L, -1, "local_ranks", policy->local_ranks);
  policy->headroom = mp_size_field(L, -1, "headroom", policy->headroom);
  size_t ask_wait_us = mp_size_field(L, -1, "ask_wait_us", SIZE_MAX);
  policy->asks = ask_wait_us != SIZE_MAX;
  policy->ask_wait_us = (int64_t)mp_min(ask_wait_us, MP_LONGEST_ASK_US);
  policy->spills = policy->notices >> MP_ON_SPILL & 1;
  lua_getfield(L, -1, "host_gc");
  policy->host_gc = lua_isnil(L, -1) || lua_toboolean(L, -1);
  lua_pop(L, 2);
}
