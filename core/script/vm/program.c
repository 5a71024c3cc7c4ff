/* Running another program, such as rclone, without a shell. */
#include "script/vm/program.h"

#include <errno.h>
#include <fcntl.h>
#include <lauxlib.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "script/vm/tables.h"
#include "support/clock.h"

enum { TAIL_BYTES = 2048 };

static int start(pid_t *child, const char *const *words, int errors) {
  posix_spawn_file_actions_t files;
  posix_spawnattr_t attributes;
  sigset_t none;
  sigemptyset(&none);
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setsigmask(&attributes, &none); /* Our threads block them all. */
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&files, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);
  posix_spawn_file_actions_adddup2(&files, errors, STDERR_FILENO);
  int error = posix_spawnp(child, words[0], &files, &attributes, (char *const *)words, environ);
  posix_spawn_file_actions_destroy(&files);
  posix_spawnattr_destroy(&attributes);
  return error;
}

/* Keeps the last of the child's errors until it ends; gives false at the deadline. A forked worker of the job may hold
 * the pipe open, so its end says nothing. */
static bool watch(pid_t child, int errors, int64_t deadline_ns, char *tail, int *status) {
  size_t size = 0;
  for (bool ended = false; mp_now_ns() < deadline_ns;) {
    ssize_t count = poll(&(struct pollfd){errors, POLLIN}, 1, ended ? 0 : 20) > 0
                        ? read(errors, tail + size, TAIL_BYTES - 1 - size)
                        : -1;
    if (count <= 0 && ended) return true;
    if (count == 0) mp_sleep_us(1000);
    if (count > 0) size += (size_t)count;
    if (size > TAIL_BYTES / 2) {
      memmove(tail, tail + size - TAIL_BYTES / 2, TAIL_BYTES / 2);
      size = TAIL_BYTES / 2;
    }
    tail[size] = 0;
    if (!ended) ended = waitpid(child, status, WNOHANG) != 0;
  }
  return false;
}

int mp_run_program(lua_State *L) {
  char tail[TAIL_BYTES] = "";
  int64_t deadline_ns = mp_now_ns() + (int64_t)(luaL_checknumber(L, 2) * 1e9);
  const char *const *words = mp_check_strings(L, 1);
  if (!words[0]) return luaL_argerror(L, 1, "a command expected");

  int errors[2], status = -1; /* It stays so if the host reaps its children itself. */
  pid_t child = 0;
  int error = pipe2(errors, O_CLOEXEC) ? errno : 0;
  if (!error) {
    error = start(&child, words, errors[1]);
    close(errors[1]);
    if (!error && !watch(child, errors[0], deadline_ns, tail, &status)) {
      error = ETIMEDOUT;
      if (status == -1 && !kill(child, SIGKILL)) waitpid(child, NULL, 0);
    }
    close(errors[0]);
  }
  if (error) {
    lua_pushnil(L);
  } else {
    lua_pushinteger(L, status != -1 && WIFEXITED(status) ? WEXITSTATUS(status) : -1);
  }
  lua_pushstring(L, error == ETIMEDOUT ? "it ran out of time" : error ? strerror(error) : tail);
  return 2;
}
