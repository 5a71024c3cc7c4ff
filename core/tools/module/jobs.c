/* Finding live jobs, and asking them. */
#include <stdlib.h>

#include "control/client.h"
#include "control/sockets.h"
#include "tools/module/native.h"

static void add_job(void *L, pid_t job) {
  lua_pushinteger(L, job);
  lua_rawseti(L, -2, (int)lua_objlen(L, -2) + 1);
}

int mp_lua_find_jobs(lua_State *L) {
  lua_newtable(L);
  return mp_find_jobs(add_job, L) ? 1 : mp_push_status(L, MOONPOOL_ERROR_FILE);
}

int mp_lua_socket_folder(lua_State *L) {
  char path[sizeof(mp_listener){0}.path];
  if (!mp_make_socket_folder(path, sizeof path)) return mp_push_status(L, MOONPOOL_ERROR_FILE);
  lua_pushstring(L, path);
  return 1;
}

/* ask_job(pid, command, arguments, timeout_s) */
int mp_lua_ask_job(lua_State *L) {
  size_t size, reply_size;
  pid_t job = (pid_t)mp_min(mp_check_whole(L, 1), INT32_MAX);
  const char *command = luaL_checkstring(L, 2), *arguments = luaL_checklstring(L, 3, &size);
  char *reply = mp_ask_job(job, command, arguments, size, (int)(luaL_checknumber(L, 4) * 1000), &reply_size);
  if (!reply) return mp_push_status(L, MOONPOOL_ERROR_FILE);
  lua_pushlstring(L, reply, reply_size);
  free(reply);
  return 1;
}
