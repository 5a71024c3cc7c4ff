/* A snapshot that the host asks for. Its own thread writes it, since it waits anyway and wants to hear of a failure. */
#include "script/writer/save.h"

#include <lauxlib.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>

#include "script/policy/snapshot.h"
#include "script/policy/views.h"
#include "script/vm/budget.h"
#include "script/vm/pickle.h"
#include "script/vm/prepare.h"
#include "script/vm/tables.h"
#include "support/error.h"

typedef struct {
  moonpool *allocator;
  const mp_snapshot *snapshot;
  const char *path, *policy;
  char *written;
} saving;

static int next_sequence(lua_State *L) {
  lua_pushnumber(L, (lua_Number)mp_next_sequence(lua_touserdata(L, lua_upvalueindex(1))));
  return 1;
}

static int save_protected(lua_State *L) {
  const saving *job = lua_touserdata(L, 1);
  mp_prepare_state(L, NULL, NULL);
  mp_push_function(L, "moonpool.writer", job->written ? "save_named_for_host" : "save_for_host");
  lua_pushstring(L, job->path);
  mp_push_snapshot_reader(L, job->snapshot, job->allocator);
  mp_push_run(L, job->allocator);
  lua_pushstring(L, job->policy);
  lua_pushlightuserdata(L, job->allocator);
  lua_pushcclosure(L, next_sequence, 1);
  lua_call(L, 5, 1);
  if (job->written) snprintf(job->written, PATH_MAX, "%s", lua_tostring(L, -1));
  return 0;
}

/* A limit on the size of files must be an error, and not a signal that ends the job. */
static int save_without_signal(lua_State *L, saving *job) {
  sigset_t too_large, old;
  sigemptyset(&too_large);
  sigaddset(&too_large, SIGXFSZ);
  pthread_sigmask(SIG_BLOCK, &too_large, &old);
  int failure = lua_cpcall(L, save_protected, job);
  if (failure) sigtimedwait(&too_large, NULL, &(struct timespec){0});
  pthread_sigmask(SIG_SETMASK, &old, NULL);
  return failure;
}

int mp_save_snapshot(moonpool *allocator, const char *path, const char *policy, char *written) {
  int status = MOONPOOL_OK;
  mp_snapshot *snapshot = mp_take_snapshot(allocator);
  mp_budget budget;
  lua_State *L = snapshot ? mp_budget_state(&budget) : NULL;
  int failure = L ? save_without_signal(L, &(saving){allocator, snapshot, path, policy, written}) : LUA_ERRMEM;
  if (failure == LUA_ERRRUN && !strcmp(lua_tostring(L, -1), MP_LUA_NO_MEMORY)) failure = LUA_ERRMEM;
  if (failure)
    status = failure == LUA_ERRMEM ? MP_NO_HOST_MEMORY() : MP_FAIL(MOONPOOL_ERROR_FILE, "%s", lua_tostring(L, -1));
  if (L) lua_close(L);
  mp_drop_snapshot(snapshot);
  return status;
}
