/* Running a job that must leave nothing behind, for `moonpool fit` and the probes of `moonpool doctor`.
 *
 * Launchers give their workers sessions of their own, so no signal to a group reaches them all. Instead a keeper
 * process stands above the job and inherits every orphan. It also cleans up if this program is killed. */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "script/vm/tables.h"
#include "support/clock.h"
#include "tools/module/native.h"
#include "tools/tracer/tracer.h"

#define JOB_TYPE "moonpool.kept_job"
enum { CHECK_MS = 20, STOPPED = -1, CANNOT_RUN = 127, BY_SIGNAL = 128, PIPE_BYTES = 65536 };

typedef struct {
  pid_t keeper;
  int line;   /* A byte asks the keeper to stop the job; it answers with the status; the line's end dismisses it. */
  int output; /* the job's, through a pipe, so that it takes no room on a disk */
} kept_job;

/* ---- The keeper ---- */

/* The tracer of the job's files is spared: it ends by itself after the job, and then says what the job wrote. */
static bool is_child_to_kill(const char *process) {
  char path[300], text[512] = "";
  snprintf(path, sizeof path, "/proc/%s/stat", process);
  int file = open(path, O_RDONLY | O_CLOEXEC);
  if (file < 0) return false;
  const char *name_end = read(file, text, sizeof text - 1) > 0 ? strrchr(text, ')') : NULL;
  close(file);
  return name_end && strtol(name_end + strlen(") S "), NULL, 10) == getpid() && !strstr(text, "(" MP_TRACER_NAME ")");
}

/* Only children are signalled, since their ids cannot be reused before they are reaped. Their own children then become
 * ours. It is SIGKILL because many jobs answer SIGTERM by saving a checkpoint. */
static void kill_descendants(void) {
  for (pid_t reaped = 0; reaped >= 0; mp_sleep_us(1000)) {
    DIR *processes = opendir("/proc");
    if (!processes) return;
    for (const struct dirent *entry; (entry = readdir(processes));) {
      pid_t process = (pid_t)strtol(entry->d_name, NULL, 10);
      if (process > 0 && is_child_to_kill(entry->d_name)) kill(process, SIGKILL);
    }
    closedir(processes);
    while ((reaped = waitpid(-1, NULL, WNOHANG)) > 0) continue;
  }
}

static int await_job(pid_t job, int line) {
  do {
    int status;
    for (pid_t ended; (ended = waitpid(-1, &status, WNOHANG)) > 0;) {
      if (ended == job) return WIFEXITED(status) ? WEXITSTATUS(status) : BY_SIGNAL + WTERMSIG(status);
    }
  } while (poll(&(struct pollfd){line, POLLIN}, 1, CHECK_MS) <= 0);
  return STOPPED;
}

static _Noreturn void become_job(const char *const *words, int output, const sigset_t *signals) {
  int input = open("/dev/null", O_RDONLY | O_CLOEXEC);
  setsid();
  sigprocmask(SIG_SETMASK, signals, NULL);
  if (dup2(input, STDIN_FILENO) >= 0 && dup2(output, STDOUT_FILENO) >= 0 && dup2(output, STDERR_FILENO) >= 0)
    execvp(words[0], (char *const *)words);
  fprintf(stderr, "%s: %s\n", words[0], strerror(errno));
  _exit(CANNOT_RUN);
}

static _Noreturn void be_keeper(int line, const char *const *words, const char *folder, int output) {
  sigset_t all, before;
  sigfillset(&all);
  sigprocmask(SIG_SETMASK, &all, &before);
  signal(SIGCHLD, SIG_DFL);
  setsid();
  pid_t job = prctl(PR_SET_CHILD_SUBREAPER, 1) ? -1 : fork();
  if (!job) become_job(words, output, &before);
  int status = job < 0 ? CANNOT_RUN : await_job(job, line);
  kill_descendants();
  send(line, &status, sizeof status, MSG_NOSIGNAL);
  for (char byte; read(line, &byte, 1) > 0;) continue;
  mp_remove_tree(folder);
  _exit(0);
}

/* ---- Lua's side ---- */

/* Gives the status if there is one yet, and what the job has printed. All that comes before the status does. */
static int wait_for_job(lua_State *L) {
  const kept_job *job = luaL_checkudata(L, 1, JOB_TYPE);
  struct pollfd either[] = {{job->line, POLLIN}, {job->output, POLLIN}};
  poll(either, MP_COUNT(either), (int)(luaL_checknumber(L, 2) * 1000));
  char bytes[PIPE_BYTES];
  ssize_t count = read(job->output, bytes, sizeof bytes);
  int status = CANNOT_RUN;
  if (count > 0 || !either[0].revents) {
    lua_pushnil(L);
  } else if (read(job->line, &status, sizeof status) == sizeof status) {
    lua_pushinteger(L, status);
  } else {
    return luaL_error(L, "the job's keeper has died");
  }
  lua_pushlstring(L, bytes, count > 0 ? (size_t)count : 0);
  return 2;
}

static int keeper_id(lua_State *L) {
  lua_pushinteger(L, ((const kept_job *)luaL_checkudata(L, 1, JOB_TYPE))->keeper);
  return 1;
}

static int stop_job(lua_State *L) {
  const kept_job *job = luaL_checkudata(L, 1, JOB_TYPE);
  send(job->line, "", 1, MSG_NOSIGNAL);
  return 0;
}

static int close_job(lua_State *L) {
  kept_job *job = luaL_checkudata(L, 1, JOB_TYPE);
  if (job->line < 0) return 0;
  shutdown(job->line, SHUT_RDWR); /* A later keeper has a copy. */
  close(job->line);
  close(job->output);
  job->line = -1;
  waitpid(job->keeper, NULL, 0);
  return 0;
}

int mp_make_folder(lua_State *L) {
  const char *pattern = lua_pushfstring(L, "%sXXXXXX", luaL_checkstring(L, 1));
  char *path = memcpy(lua_newuserdata(L, strlen(pattern) + 1), pattern, strlen(pattern) + 1);
  if (!mkdtemp(path)) return luaL_fileresult(L, false, NULL);
  lua_pushstring(L, path);
  return 1;
}

/* The dot makes a file fail as no folder. */
int mp_can_write_in(lua_State *L) {
  return luaL_fileresult(L, !access(lua_pushfstring(L, "%s/.", luaL_checkstring(L, 1)), W_OK | X_OK), NULL);
}

/* start_job(words, variables, folder). The variables become this program's too. */
int mp_start_job(lua_State *L) {
  static const luaL_Reg methods[] = {
      {"wait", wait_for_job}, {"stop", stop_job}, {"close", close_job}, {"keeper_id", keeper_id}, {NULL, NULL}};
  const char *folder = luaL_checkstring(L, 3);
  if (!mp_set_variables(L, 2)) return luaL_fileresult(L, false, NULL);
  const char *const *words = mp_check_strings(L, 1);
  if (!words[0]) return luaL_argerror(L, 1, "a command expected");
  kept_job *job = lua_newuserdata(L, sizeof *job);
  int ends[2], output[2];
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) || pipe2(output, O_CLOEXEC))
    return luaL_fileresult(L, false, NULL);
  fcntl(output[0], F_SETFL, O_NONBLOCK);
  fflush(NULL);
  *job = (kept_job){fork(), ends[0], output[0]};
  if (job->keeper <= 0) close(ends[0]);
  if (!job->keeper) be_keeper(ends[1], words, folder, output[1]);
  close(ends[1]);
  close(output[1]);
  if (job->keeper < 0) return luaL_fileresult(L, false, NULL);
  if (luaL_newmetatable(L, JOB_TYPE)) {
    lua_newtable(L);
    luaL_setfuncs(L, methods, 0);
    lua_setfield(L, -2, "__index");
  }
  lua_setmetatable(L, -2);
  return 1;
}
