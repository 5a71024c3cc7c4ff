/* Loading a Lua policy into a state of its own, and putting it in charge. */
#include "script/script.h"

#include <dlfcn.h>
#include <lauxlib.h>
#include <luajit.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "script/explainer.h"
#include "script/policy/hooks.h"
#include "script/policy/services.h"
#include "script/vm/tables.h"
#include "script/writer/writer.h"
#include "support/error.h"

static void set_environment(lua_State *L, const char *const *environment) {
  lua_newtable(L);
  for (; *environment; environment++) {
    size_t name_size = strcspn(*environment, "=");
    lua_pushlstring(L, *environment, name_size);
    lua_pushstring(L, *environment + name_size + ((*environment)[name_size] == '='));
    lua_rawset(L, -3);
  }
  lua_setfield(L, -2, "environment");
}

static void install_core(lua_State *L, mp_script *script, const mp_script_options *options) {
  mp_push_services(L, script);
  mp_set_string(L, "out", options->out);
  mp_set_string(L, "folder", script->origin.folder);
  lua_pushboolean(L, mp_origin_of_script(script->allocator).name[0]);
  lua_setfield(L, -2, "replaces");
  if (options->environment) set_environment(L, options->environment);
  lua_pop(L, 1);
}

typedef struct {
  mp_script *script;
  const mp_script_options *options;
} loading;

static int load_protected(lua_State *L) {
  const loading *job = lua_touserdata(L, 1);
  install_core(L, job->script, job->options);

  mp_push_function(L, "moonpool.policy.runner", "start");
  lua_pushstring(L, job->options->policy);
  if (job->options->source) lua_pushlstring(L, job->options->source, job->options->source_size);
  lua_call(L, job->options->source ? 2 : 1, 1);
  job->script->runner = luaL_ref(L, LUA_REGISTRYINDEX);
  mp_script_connect(job->script);
  return 0;
}

static void destroy(mp_policy *policy) {
  mp_script *script = (mp_script *)policy;
  if (script->L) lua_close(script->L);
  free(policy->deferred.metrics);
  free(policy->deferred.regions);
  free(script);
}

static void log_to_stderr(void *unused, const char *line) { fprintf(stderr, "moonpool: %s\n", line); }

/* A Lua that the process loaded globally before us supplies some of our lua_* symbols, and calling that mix crashes. */
static int require_luajit(void) {
  Dl_info state, jit;
  if (!dladdr((void *)lua_newstate, &state) || !dladdr((void *)luaJIT_setmode, &jit)) return MOONPOOL_OK;
  if (state.dli_fbase == jit.dli_fbase) return MOONPOOL_OK;
  return MP_FAIL(MOONPOOL_ERROR_POLICY, "another Lua (%s) hides LuaJIT in this process: load moonpool before it",
                 state.dli_fname);
}

int mp_load_script(moonpool *allocator, const mp_script_options *options) {
  int status = require_luajit();
  if (status) return status;
  mp_script *script = calloc(1, sizeof *script);
  if (!script) return MP_NO_HOST_MEMORY();
  script->allocator = allocator;
  snprintf(script->origin.name, sizeof script->origin.name, "%s", options->policy);
  snprintf(script->origin.folder, sizeof script->origin.folder, "%s", options->folder ? options->folder : "");
  if (!options->folder && !getcwd(script->origin.folder, sizeof script->origin.folder))
    memcpy(script->origin.folder, ".", 2);
  script->policy.destroy = destroy;
  script->policy.oversize = script->policy.max_pending = script->policy.host_budget = script->policy.headroom =
      SIZE_MAX;
  for (int device = 0; device < MP_MAX_DEVICES; device++) script->policy.limits[device] = MP_NO_LIMIT;
  script->origin.log = options->log ? options->log : log_to_stderr;
  script->origin.log_context = options->log_context;
  script->L =
      mp_start_explainer(allocator) && mp_start_writer(allocator, script->origin.log, script->origin.log_context)
          ? mp_budget_state(&script->budget)
          : NULL;

  int failure = script->L ? lua_cpcall(script->L, load_protected, &(loading){script, options}) : LUA_ERRMEM;
  if (!failure) {
    mp_set_policy(allocator, &script->policy);
    return MOONPOOL_OK;
  }
  status =
      failure == LUA_ERRMEM ? MP_NO_HOST_MEMORY() : MP_FAIL(MOONPOOL_ERROR_POLICY, "%s", lua_tostring(script->L, -1));
  mp_file_writer *writer = mp_writer_of(allocator);
  if (script->policy.deferred.receipt) writer->await_urgent(writer, script->policy.deferred.receipt, NULL);
  destroy(&script->policy);
  return status;
}

static int describe_protected(lua_State *L) {
  const mp_script *script = lua_touserdata(L, 1);
  lua_rawgeti(L, LUA_REGISTRYINDEX, script->runner);
  lua_getfield(L, -1, "describe");
  lua_call(L, 0, 1);
  return lua_error(L); /* the only way for a value to leave lua_cpcall() */
}

void mp_describe_script(moonpool *allocator, char *text, size_t room) {
  mp_script *script = (mp_script *)mp_acquire_policy(allocator);
  bool described = script && lua_cpcall(script->L, describe_protected, script) == LUA_ERRRUN;
  snprintf(text, room, "%s", described ? lua_tostring(script->L, -1) : "");
  if (script) lua_settop(script->L, 0);
  mp_release_policy(allocator);
}

mp_script_origin mp_origin_of_script(moonpool *allocator) {
  const mp_script *script = (mp_script *)mp_acquire_policy(allocator);
  mp_script_origin origin = script ? script->origin : (mp_script_origin){0};
  mp_release_policy(allocator);
  return origin;
}

int mp_reload_script(moonpool *allocator, const char *policy) {
  mp_script_origin old = mp_origin_of_script(allocator);
  mp_script_options options = {policy, .folder = old.folder[0] ? old.folder : NULL, old.log, old.log_context};
  return mp_load_script(allocator, &options);
}
