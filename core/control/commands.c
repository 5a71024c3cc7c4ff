/* Each answer is built in a Lua state of its own, so none waits for the policy's. */
#include "control/commands.h"

#include <lauxlib.h>
#include <stdlib.h>
#include <string.h>

#include "script/policy/snapshot.h"
#include "script/policy/views.h"
#include "script/script.h"
#include "script/vm/prepare.h"
#include "script/vm/tables.h"
#include "support/error.h"

enum { CHANGE_TIMEOUT_S = 5 };

static mp_reply make_reply(const char *word, const char *bytes, size_t size) {
  mp_reply reply = {malloc(MP_HEADER_CHARS + size)};
  if (!reply.bytes) return reply;
  reply.size = mp_format_header(reply.bytes, word, size) + size;
  memcpy(reply.bytes + reply.size - size, bytes, size);
  return reply;
}

mp_reply mp_error_reply(const char *message) { return make_reply("error", message, strlen(message)); }

void mp_sample_reserved(mp_command_context *context) {
  MP_EACH_OPEN_DEVICE (device, context->allocator) {
    context->reserved[device][context->sample_count % MP_SAMPLES] = mp_levels_of(context->allocator, device).reserved;
  }
  context->sample_count++;
}

/* ---- Changes ---- */

static int apply(moonpool *allocator, const mp_command *command) {
  if (command->kind == MP_RELOAD) return mp_reload_script(allocator, command->name);
  if (command->kind == MP_SLEEP_REGION) return moonpool_sleep(allocator, command->name, command->keep);
  if (command->kind == MP_WAKE_REGION) return moonpool_wake(allocator, command->name);
  bool found = false;
  MP_EACH_OPEN_DEVICE (device, allocator) {
    if (command->device >= 0 && command->device != device) continue;
    int status = command->kind == MP_TRIM ? mp_trim(allocator, device, command->bytes)
                                          : moonpool_set_limit(allocator, device, command->bytes);
    if (status) return status;
    found = true;
  }
  return found ? MOONPOOL_OK : MP_MISUSE("it has not used %s device yet", command->device < 0 ? "any" : "that");
}

static int change(mp_command_context *context, const mp_command *command) {
  struct timespec deadline;
  clock_gettime(CLOCK_REALTIME, &deadline);
  deadline.tv_sec += CHANGE_TIMEOUT_S;
  if (pthread_mutex_timedlock(&context->changing, &deadline)) return MP_MISUSE("it is busy with an earlier change");
  int status = apply(context->allocator, command);
  pthread_mutex_unlock(&context->changing);
  return status;
}

/* ---- Neighbours ---- */

static mp_reply figures_reply(const void *figures, size_t size) {
  mp_message message = mp_format_figures(figures, size / sizeof(uint64_t));
  mp_reply reply = {malloc(message.size), message.size};
  if (reply.bytes) memcpy(reply.bytes, message.bytes, message.size);
  return reply;
}

static mp_reply answer_neighbour(moonpool *allocator, const mp_command *command) {
  int device = mp_device_on(allocator, &command->card);
  if (device < 0) return mp_error_reply("it is not on that card");
  if (command->kind == MP_STANDING) {
    mp_standing standing = mp_tell_standing(allocator, device, command->bytes);
    return figures_reply(&standing, sizeof standing);
  }
  int64_t claim = 0;
  mp_given given = mp_answer_ask(allocator, device, &command->ask, &claim);
  mp_reply reply = figures_reply(&given, sizeof given);
  reply.device = device;
  reply.claim = claim;
  return reply;
}

/* ---- Answers ---- */

static void push_device(lua_State *L, const mp_command_context *context, int device, bool with_holders) {
  moonpool_stats stats = {.struct_size = sizeof stats};
  moonpool_get_stats(context->allocator, device, &stats);
  mp_push_stats(L, &stats);
  MP_SET_NUMBER(L, "device", device);
  MP_SET_NUMBER(L, "live", mp_levels_of(context->allocator, device).live);
  if (with_holders) {
    mp_holders holders = mp_holders_of(context->allocator, device);
    mp_card card = mp_card_of(context->allocator, device);
    mp_set_holders(L, &holders);
    mp_set_string(L, "card", card.uuid);
    MP_SET_NUMBER(L, "idle", mp_memory_of(context->allocator, device).releasable);
  }
  lua_newtable(L);
  uint64_t end = context->sample_count, first = mp_excess(end, MP_SAMPLES - 1);
  for (uint64_t at = first; at < end; at++) {
    lua_pushnumber(L, (lua_Number)context->reserved[device][at % MP_SAMPLES]);
    lua_rawseti(L, -2, (int)(at - first) + 1);
  }
  lua_setfield(L, -2, "history");
}

typedef struct {
  const mp_command_context *context;
  const mp_snapshot *snapshot; /* or NULL */
  bool with_holders;
  mp_reply reply;
} answering;

static int answer_protected(lua_State *L) {
  answering *job = lua_touserdata(L, 1);
  moonpool *allocator = job->context->allocator;
  mp_prepare_state(L, NULL, NULL);
  lua_getglobal(L, "require");
  lua_pushliteral(L, "moonpool.live.answer");
  lua_call(L, 1, 1);

  lua_newtable(L);
  mp_push_run(L, allocator);
  lua_setfield(L, -2, "run");
  mp_script_origin origin = mp_origin_of_script(allocator);
  mp_set_string(L, "policy", origin.name);
  mp_set_string(L, "folder", origin.folder);
  lua_newtable(L);
  MP_EACH_OPEN_DEVICE (device, allocator) {
    push_device(L, job->context, device, job->with_holders);
    lua_rawseti(L, -2, (int)lua_objlen(L, -2) + 1);
  }
  lua_setfield(L, -2, "devices");
  if (job->snapshot) {
    mp_push_snapshot(L, job->snapshot, allocator);
    lua_setfield(L, -2, "copies");
  }
  lua_call(L, 1, 1);
  size_t size;
  const char *bytes = luaL_checklstring(L, -1, &size);
  job->reply = make_reply("ok", bytes, size);
  return 0;
}

/* Every command of a person's is answered with the job's status. */
mp_reply mp_perform(mp_command_context *context, const mp_command *command) {
  if (command->kind >= MP_STANDING) return answer_neighbour(context->allocator, command);
  if (command->kind >= MP_RELOAD && change(context, command)) return mp_error_reply(moonpool_last_error());
  mp_snapshot *snapshot = command->kind == MP_SNAPSHOT ? mp_take_snapshot(context->allocator) : NULL;
  mp_budget budget;
  lua_State *L = snapshot || command->kind != MP_SNAPSHOT ? mp_budget_state(&budget) : NULL;
  answering job = {context, snapshot, command->kind == MP_STATUS};
  if (L) lua_gc(L, LUA_GCSTOP, 0); /* All that it makes is needed until the end. */
  if (!L || lua_cpcall(L, answer_protected, &job)) {
    const char *cause = L ? lua_tostring(L, -1) : NULL;
    job.reply = mp_error_reply(cause ? cause : "out of host memory");
  }
  if (L) lua_close(L);
  mp_drop_snapshot(snapshot);
  return job.reply;
}
