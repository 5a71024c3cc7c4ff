/* The allocator's figures and copies as Lua tables. */
#include "script/policy/views.h"

#include <errno.h>
#include <lauxlib.h>
#include <unistd.h>

#include "script/vm/tables.h"

static void set_stat(lua_State *L, const char *key, const moonpool_stat *stat) {
  lua_createtable(L, 0, 4);
  MP_SET_NUMBER(L, "current", stat->current);
  MP_SET_NUMBER(L, "peak", stat->peak);
  MP_SET_NUMBER(L, "allocated", stat->allocated);
  MP_SET_NUMBER(L, "freed", stat->freed);
  lua_setfield(L, -2, key);
}

static void set_family(lua_State *L, const char *key, const moonpool_stat_family *family) {
  lua_createtable(L, 0, 3);
  set_stat(L, "all", &family->all);
  set_stat(L, "small_pool", &family->small_pool);
  set_stat(L, "large_pool", &family->large_pool);
  lua_setfield(L, -2, key);
}

#define FAMILY(name) set_family(L, #name, &stats->name)
#define STAT(name) set_stat(L, #name, &stats->name)
#define SCALAR(name) MP_SET_NUMBER(L, #name, stats->name)

void mp_push_stats(lua_State *L, const moonpool_stats *stats) {
  lua_newtable(L);
  FAMILY(allocation), FAMILY(segment), FAMILY(active), FAMILY(inactive_split);
  FAMILY(allocated_bytes), FAMILY(reserved_bytes), FAMILY(active_bytes), FAMILY(inactive_split_bytes);
  FAMILY(requested_bytes), STAT(oversize_allocations), STAT(oversize_segments);
  SCALAR(num_alloc_retries), SCALAR(num_ooms), SCALAR(num_sync_all_streams), SCALAR(num_device_alloc);
  SCALAR(num_device_free), SCALAR(max_split_size), SCALAR(capacity_bytes), SCALAR(limit_bytes);
  SCALAR(largest_free_block_bytes), SCALAR(pending_bytes), SCALAR(driver_calls), SCALAR(driver_ns);
  SCALAR(host_waits), SCALAR(policy_faults), SCALAR(is_mapping), SCALAR(host_reserved_bytes), SCALAR(host_live_bytes);
  SCALAR(peak_host_live_bytes), SCALAR(asleep_bytes), SCALAR(num_spills), SCALAR(max_live_bytes);
}

void mp_set_memory(lua_State *L, const mp_memory *memory, const moonpool *allocator) {
  MP_SET_NUMBER(L, "device", memory->device);
  MP_SET_NUMBER(L, "capacity", memory->capacity);
  if (memory->limit != SIZE_MAX) MP_SET_NUMBER(L, "limit", memory->limit);
  MP_SET_NUMBER(L, "reserved", memory->reserved);
  MP_SET_NUMBER(L, "live", memory->live);
  MP_SET_NUMBER(L, "host_live", memory->host_live);
  MP_SET_NUMBER(L, "asleep_live", memory->asleep_live);
  MP_SET_NUMBER(L, "pending", memory->pending);
  MP_SET_NUMBER(L, "idle", memory->idle);
  MP_SET_NUMBER(L, "releasable", memory->releasable);
  MP_SET_NUMBER(L, "peak_live", memory->peak_live);
  MP_SET_NUMBER(L, "step_peak", memory->step_peak);
  MP_SET_NUMBER(L, "allocated", memory->allocated);
  MP_SET_NUMBER(L, "allocations", memory->allocations);
  MP_SET_NUMBER(L, "stitched", memory->stitched);
  MP_SET_NUMBER(L, "borrows", memory->borrows);
  if (memory->phase) mp_set_string(L, "phase", mp_label_name(allocator, memory->phase));
}

#define PROGRESS(name) MP_SET_NUMBER(L, #name, run.progress.name)

void mp_push_run(lua_State *L, moonpool *allocator) {
  mp_run run = mp_run_of(allocator);
  char host[256] = "";
  gethostname(host, sizeof host - 1);
  lua_createtable(L, 0, 32);
  if (run.name[0]) mp_set_string(L, "run_name", run.name);
  mp_set_string(L, "host", host);
  mp_set_string(L, "program", program_invocation_short_name);
  mp_set_string(L, "version", MOONPOOL_VERSION);
  MP_SET_NUMBER(L, "pid", getpid());
  MP_SET_NUMBER(L, "device_count", mp_device_count(allocator));
  MP_SET_NUMBER(L, "step", run.step);
  MP_SET_NUMBER(L, "started", (double)run.started_unix_ns / 1e9);
  MP_SET_NUMBER(L, "now", (double)mp_clock_ns(CLOCK_REALTIME) / 1e9);
  MP_SET_NUMBER(L, "clock", (double)run.clock_ns / 1e9);
  if (!run.progress.struct_size) return;
  PROGRESS(epoch), PROGRESS(batch), PROGRESS(batch_in_epoch), PROGRESS(sample), PROGRESS(sample_in_epoch);
  PROGRESS(token), PROGRESS(token_in_epoch), PROGRESS(total_wct), PROGRESS(epoch_wct), PROGRESS(batch_wct);
}

static const char *const kind_names[MP_DECLARED_KINDS] = {[MOONPOOL_PARAMETERS] = "parameters",
                                                          [MOONPOOL_BUFFERS] = "buffers",
                                                          [MOONPOOL_GRADIENTS] = "gradients",
                                                          [MOONPOOL_OPTIMIZER] = "optimizer",
                                                          [MOONPOOL_OPTIMIZER_TEMPORARIES] = "optimizer_temporaries",
                                                          [MOONPOOL_COMMUNICATION] = "communication"};

void mp_set_kinds(lua_State *L, const char *key, const size_t bytes[MP_DECLARED_KINDS]) {
  lua_newtable(L);
  for (int kind = 1; kind < MP_DECLARED_KINDS; kind++) MP_SET_NUMBER(L, kind_names[kind], bytes[kind]);
  lua_setfield(L, -2, key);
}

static void push_block(lua_State *L, const mp_block_copy *block) {
  static const char *const states[] = {"idle", "live", "pending", "lent"};
  lua_createtable(L, 0, 4);
  MP_SET_NUMBER(L, "address", block->address);
  MP_SET_NUMBER(L, "size", block->size);
  MP_SET_NUMBER(L, "requested", block->requested);
  MP_SET_NUMBER(L, "stream", block->stream);
  MP_SET_NUMBER(L, "stack", block->stack);
  mp_set_string(L, "state", states[block->state]);
  if (block->kind) mp_set_string(L, "kind", kind_names[block->kind]);
  if (block->host_bytes) MP_SET_NUMBER(L, "host_bytes", block->host_bytes);
  if (block->owner) mp_set_string(L, "owner", block->owner);
}

static void push_segments(lua_State *L, const mp_copy *copy, const moonpool *allocator) {
  static const char *const backings[] = {"plain", "mapped", "stitch"};
  const mp_block_copy *block = copy->blocks;
  lua_createtable(L, (int)copy->segment_count, 0);
  for (size_t i = 0; i < copy->segment_count; i++) {
    const mp_segment_copy *segment = &copy->segments[i];
    lua_createtable(L, 0, 6);
    MP_SET_NUMBER(L, "address", segment->address);
    MP_SET_NUMBER(L, "size", segment->size);
    mp_set_string(L, "backing", backings[segment->backing]);
    MP_SET_NUMBER(L, "pool", segment->pool);
    mp_set_boolean(L, "small", segment->small);
    mp_set_string(L, "region", mp_label_name(allocator, segment->region));
    if (segment->asleep) mp_set_boolean(L, "asleep", true);
    lua_createtable(L, (int)segment->block_count, 0);
    for (size_t j = 0; j < segment->block_count; j++) {
      push_block(L, block++);
      lua_rawseti(L, -2, (int)j + 1);
    }
    lua_setfield(L, -2, "blocks");
    lua_rawseti(L, -2, (int)i + 1);
  }
}

static void push_holder(lua_State *L, const mp_holder *holder) {
  lua_newtable(L);
  MP_SET_NUMBER(L, "pid", holder->pid);
  mp_set_string(L, "name", holder->name);
  MP_SET_NUMBER(L, "bytes", holder->bytes);
  mp_set_boolean(L, "is_job", holder->is_job);
  mp_set_boolean(L, "is_stopped", holder->is_stopped);
  if (!holder->has_answered) return;
  MP_SET_NUMBER(L, "idle", holder->idle);
  mp_set_boolean(L, "gives", holder->gives);
  mp_set_boolean(L, "capturing", holder->capturing);
}

void mp_set_holders(lua_State *L, const mp_holders *holders) {
  if (!holders->outside && !holders->count && !holders->unmatched_count) return;
  lua_newtable(L);
  MP_SET_NUMBER(L, "outside", holders->outside);
  MP_SET_NUMBER(L, "unlisted", holders->unlisted);
  MP_SET_NUMBER(L, "unmatched_unlisted", holders->unmatched_unlisted);
  mp_set_boolean(L, "asks", holders->asks);
  lua_newtable(L);
  for (size_t at = 0; at < holders->count; at++) {
    push_holder(L, &holders->others[at]);
    lua_rawseti(L, -2, (int)at + 1);
  }
  lua_setfield(L, -2, "others");
  lua_newtable(L);
  for (size_t at = 0; at < holders->unmatched_count; at++) {
    lua_pushnumber(L, (lua_Number)holders->unmatched[at]);
    lua_rawseti(L, -2, (int)at + 1);
  }
  lua_setfield(L, -2, "unmatched");
  lua_setfield(L, -2, "holders");
}

#define FIGURE(name) MP_SET_NUMBER(L, #name, oom->name)

void mp_set_oom(lua_State *L, const char *key, const mp_oom_info *oom) {
  lua_newtable(L);
  FIGURE(size), FIGURE(stream), FIGURE(pool), FIGURE(time_us), FIGURE(free);
  FIGURE(live), FIGURE(rounding), FIGURE(pending), FIGURE(split), FIGURE(other_streams), FIGURE(private_pools);
  FIGURE(releasable);
  if (oom->limit != SIZE_MAX) FIGURE(limit);
  if (oom->host_live) FIGURE(host_live);
  if (oom->asleep_live) FIGURE(asleep_live);
  mp_set_boolean(L, "capturing", oom->capturing);
  if (oom->waking) mp_set_boolean(L, "waking", true);
  if (oom->by_pool_allocator) mp_set_boolean(L, "by_pool_allocator", true);
  if (oom->lacked) FIGURE(lacked);
  mp_set_holders(L, &oom->holders);
  if (oom->findings[0]) mp_set_string(L, "findings", oom->findings);
  lua_setfield(L, -2, key);
}

void mp_set_steps(lua_State *L, const mp_step_log *log) {
  lua_createtable(L, (int)log->count, 0);
  for (size_t at = 0; at < log->count; at++) {
    lua_createtable(L, 0, 4);
    MP_SET_NUMBER(L, "step", log->records[at].step);
    MP_SET_NUMBER(L, "floor", log->records[at].floor);
    MP_SET_NUMBER(L, "peak", log->records[at].peak);
    MP_SET_NUMBER(L, "swing", log->records[at].swing);
    lua_rawseti(L, -2, (int)at + 1);
  }
  lua_setfield(L, -2, "steps");
}

static void set_census(lua_State *L, const mp_census_facts *census) {
  lua_newtable(L);
  MP_SET_NUMBER(L, "allocations_since", census->allocations);
  mp_set_string(L, "code", census->code);
  mp_set_kinds(L, "expected", census->expected);
  lua_setfield(L, -2, "census");
}

void mp_push_copy(lua_State *L, const mp_copy *copy, const moonpool *allocator, mp_trace_form form) {
  luaL_checkstack(L, LUA_MINSTACK, "for a snapshot");
  lua_newtable(L);
  MP_SET_NUMBER(L, "device", copy->device);
  MP_SET_NUMBER(L, "capacity", copy->capacity);
  if (copy->limit != SIZE_MAX) MP_SET_NUMBER(L, "limit", copy->limit);
  MP_SET_NUMBER(L, "dropped", copy->dropped_events);
  if (copy->last_oom.size) mp_set_oom(L, "last_oom", &copy->last_oom);
  if (copy->census.taken) set_census(L, &copy->census);
  mp_set_steps(L, &copy->steps);
  MP_SET_NUMBER(L, "peak_live", copy->peak_live);
  push_segments(L, copy, allocator);
  lua_setfield(L, -2, "segments");
  mp_set_history_of(L, copy, allocator, form);
}
