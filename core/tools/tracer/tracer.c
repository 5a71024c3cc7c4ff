/* A process that stands beside a job, as nobody's child, and shows Lua each call that the filter stops.
 *
 * It is ptrace because nothing less sees every call: safetensors renames without the C library, the dynamic linker
 * opens without it, and a static program has none to replace. It needs no privileges and no namespaces. */
#include "tools/tracer/tracer.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "support/array.h"
#include "tools/tracer/filter.h"
#include "tools/tracer/tracee.h"

enum {
  OPTIONS = PTRACE_O_TRACESECCOMP | PTRACE_O_TRACESYSGOOD | PTRACE_O_TRACEFORK | PTRACE_O_TRACEVFORK |
            PTRACE_O_TRACECLONE | PTRACE_O_TRACEEXEC | PTRACE_O_EXITKILL,
  CALL_ENDED = SIGTRAP | 0x80,
  BY_SIGNAL = 128,
  HANDLERS = 1, /* on Lua's stack, and then the tracee's functions */
  TRACEE = 2,
};

typedef struct {
  lua_State *L;
  mp_tracee current;
  MP_ARRAY(mp_tracee) open_calls; /* which the kernel is making with changed arguments */
} tracer;

static void push_handler(lua_State *L, const char *name, pid_t thread) {
  lua_getfield(L, HANDLERS, name);
  lua_pushinteger(L, thread);
}

/* Leaves one value on the stack. */
static bool run_handler(lua_State *L, int count) {
  if (!lua_pcall(L, count, 1, 0)) return true;
  fprintf(stderr, "moonpool: internal error in tracing the job's files: %s\n", lua_tostring(L, -1));
  return false;
}

static void tell(lua_State *L, const char *name, pid_t thread, long value) {
  push_handler(L, name, thread);
  lua_pushinteger(L, value);
  run_handler(L, 2);
  lua_pop(L, 1);
}

/* Gives how the thread goes on. A call that cannot be judged fails. */
static int begin_call(tracer *t, pid_t thread, const char *name) {
  if (!mp_begin_call(&t->current, thread)) return PTRACE_CONT;
  push_handler(t->L, "call", thread);
  lua_pushstring(t->L, name);
  lua_pushvalue(t->L, TRACEE);
  if (!run_handler(t->L, 3) || !MP_MAKE_ROOM(&t->open_calls, 1)) {
    mp_answer_call(&t->current, -EIO);
  } else if (lua_isnumber(t->L, -1)) {
    mp_answer_call(&t->current, lua_tointeger(t->L, -1));
  }
  lua_pop(t->L, 1);
  if (!mp_commit_call(&t->current)) return PTRACE_CONT;
  t->open_calls.items[t->open_calls.count++] = t->current;
  return PTRACE_SYSCALL;
}

static void close_call(tracer *t, pid_t thread, bool has_returned) {
  for (size_t i = 0; i < t->open_calls.count; i++) {
    if (t->open_calls.items[i].thread != thread) continue;
    if (has_returned) mp_end_call(&t->open_calls.items[i]);
    t->open_calls.items[i] = t->open_calls.items[--t->open_calls.count];
    return;
  }
}

static void on_stop(tracer *t, pid_t thread, int status) {
  int event = status >> 8, number = status & 0xff, request = PTRACE_CONT, passed_on = 0;
  unsigned long message = 0;
  if (event && ptrace(PTRACE_GETEVENTMSG, thread, 0, &message)) return; /* It has been killed. */
  if (event == PTRACE_EVENT_SECCOMP) {
    request = begin_call(t, thread, mp_filtered_call(message));
  } else if (event == PTRACE_EVENT_STOP) {
    if (number != SIGTRAP) request = PTRACE_LISTEN; /* as after Ctrl-Z */
  } else if (event == PTRACE_EVENT_EXEC) {
    close_call(t, thread, false);
    close_call(t, (pid_t)message, false);
    if ((pid_t)message != thread) tell(t->L, "ended", (pid_t)message, 0); /* It has taken its process's id. */
  } else if (event) {
    tell(t->L, "started", (pid_t)message, thread);
  } else if (number == CALL_ENDED) {
    close_call(t, thread, true);
  } else {
    passed_on = number;
  }
  ptrace(request, thread, 0, passed_on);
}

/* A parent hears of a death only when the tracer has let it, so Lua has its say first. */
static void follow(tracer *t) {
  for (siginfo_t info; !waitid(P_ALL, 0, &info, WEXITED | WNOWAIT | __WALL);) {
    if (info.si_code == CLD_TRAPPED) {
      on_stop(t, info.si_pid, info.si_status);
      continue;
    }
    close_call(t, info.si_pid, false);
    tell(t->L, "ended", info.si_pid, info.si_status + (info.si_code == CLD_EXITED ? 0 : BY_SIGNAL));
    waitpid(info.si_pid, NULL, __WALL);
  }
}

/* Whoever reads the job's output must not wait for the tracer. */
static void close_all_but(int line) {
  DIR *descriptors = opendir("/proc/self/fd");
  for (const struct dirent *entry; descriptors && (entry = readdir(descriptors));) {
    int each = (int)strtol(entry->d_name, NULL, 10);
    if (each > STDERR_FILENO && each != line && each != dirfd(descriptors)) close(each);
  }
  if (descriptors) closedir(descriptors);
  int nothing = open("/dev/null", O_RDWR);
  dup2(nothing, STDIN_FILENO);
  dup2(nothing, STDOUT_FILENO);
}

static int let_go_of_errors(lua_State *L) {
  dup2(STDOUT_FILENO, STDERR_FILENO);
  return 0;
}

static bool send_int(int line, int value) { return send(line, &value, sizeof value, MSG_NOSIGNAL) == sizeof value; }
static bool receive_int(int line, int *value) { return read(line, value, sizeof *value) == sizeof *value; }

static _Noreturn void be_tracer(lua_State *L, pid_t job, int line) {
  sigset_t all;
  sigfillset(&all);
  sigprocmask(SIG_SETMASK, &all, NULL);
  signal(SIGCHLD, SIG_DFL);
  setsid();
  prctl(PR_SET_NAME, MP_TRACER_NAME);
  close_all_but(line);
  int error;
  if (!send_int(line, getpid()) || !receive_int(line, &error)) _exit(1);
  error = ptrace(PTRACE_SEIZE, job, 0, OPTIONS) ? errno : 0;
  if (!send_int(line, error) || error) _exit(1);
  close(line);
  tracer t = {L};
  mp_push_tracee(L, &t.current);
  push_handler(L, "attached", job);
  lua_pushcfunction(L, let_go_of_errors);
  run_handler(L, 2);
  lua_pop(L, 1);
  follow(&t);
  tell(L, "finished", job, 0);
  _exit(0);
}

/* Gives an errno. Yama lets only an ancestor trace a process, unless that names another. */
static int submit(int line) {
  int tracer_id, error = ECHILD;
  if (!receive_int(line, &tracer_id)) return error;
  prctl(PR_SET_PTRACER, tracer_id);
  if (!send_int(line, 0) || !receive_int(line, &error) || error) return error;
  setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0}); /* A core file is written by no call. */
  return mp_install_filter() ? 0 : errno;
}

int mp_trace(lua_State *L) {
  luaL_checktype(L, HANDLERS, LUA_TTABLE);
  lua_settop(L, HANDLERS);
  int ends[2], error = socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) ? errno : 0;
  if (!error) {
    fflush(NULL);
    pid_t job = getpid(), parent = fork();
    if (!parent && !fork()) be_tracer(L, job, ends[1]);
    if (!parent) _exit(0);
    close(ends[1]);
    if (parent > 0) waitpid(parent, NULL, 0);
    error = submit(ends[0]);
    close(ends[0]);
  }
  lua_pushboolean(L, !error);
  lua_pushstring(L, error ? strerror(error) : NULL);
  return 2;
}
