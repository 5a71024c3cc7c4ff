/* Warning of a job of `moonpool run` in which no process used moonpool.
 *
 * `run` becomes the job, so a watcher stands beside it, as nobody's child. The watcher leaves as soon as any process
 * starts the allocator, or else with the job. It shares the job's process group, so Ctrl-C ends it too. Whenever it
 * cannot be sure, it says nothing. */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "control/started.h"
#include "support/clock.h"
#include "tools/module/native.h"

enum { CHECK_MS = 100, WRITE_MS = 1000, EXEC_TRIES = 25, EXEC_US = 2000, PATH_CHARS = 300 };
enum { SURVIVOR_TRIES = 12, SURVIVOR_US = 25000 };

typedef struct {
  pid_t job;
  int job_end, reports; /* a pidfd, and the socket */
  char name[64];
  const char *warning, *note; /* for a job that may have escaped, and for one that cannot have */
} watch;

/* The auxiliary vector, which is new with each exec. It is all zeros if it cannot be read. */
typedef struct {
  char bytes[512];
} program_mark;

static bool is_ready(int descriptor, short events, int timeout_ms) {
  return poll(&(struct pollfd){descriptor, events}, 1, timeout_ms) > 0;
}

static void close_the_rest(const watch *w) {
  DIR *descriptors = opendir("/proc/self/fd");
  if (!descriptors) _exit(0);
  for (const struct dirent *entry; (entry = readdir(descriptors));) {
    int each = (int)strtol(entry->d_name, NULL, 10);
    if (each != STDERR_FILENO && each != w->job_end && each != w->reports && each != dirfd(descriptors) &&
        entry->d_name[0] != '.')
      close(each);
  }
  closedir(descriptors);
}

/* Whether a reader waits for the end of our standard error, which the job has let go of. */
static bool holds_up_reader(const watch *w) {
  struct stat ours, theirs;
  if (fstat(STDERR_FILENO, &ours) || !(S_ISFIFO(ours.st_mode) || S_ISSOCK(ours.st_mode))) return false;
  char path[PATH_CHARS];
  snprintf(path, sizeof path, "/proc/%d/fd", w->job);
  DIR *descriptors = opendir(path);
  if (!descriptors) return true;
  bool is_shared = false;
  for (const struct dirent *entry; !is_shared && (entry = readdir(descriptors));) {
    is_shared = !fstatat(dirfd(descriptors), entry->d_name, &theirs, 0) && theirs.st_dev == ours.st_dev &&
                theirs.st_ino == ours.st_ino;
  }
  closedir(descriptors);
  return !is_shared;
}

/* In the middle of an exec, a process has a program and no environment. */
static bool is_of_job(const watch *w, const char *process) {
  char environment[PATH_CHARS], program[PATH_CHARS], *entry = NULL;
  snprintf(environment, sizeof environment, "/proc/%s/environ", process);
  snprintf(program, sizeof program, "/proc/%s/exe", process);
  bool found = false, is_empty = true;
  size_t room = 0;
  for (int tries = 0; is_empty && tries < EXEC_TRIES && !access(program, F_OK); tries++) {
    if (tries) mp_sleep_us(EXEC_US);
    FILE *file = fopen(environment, "re");
    if (!file) break;
    for (; !found && getdelim(&entry, &room, 0, file) > 0; is_empty = false) found = strstr(entry, w->name);
    fclose(file);
  }
  free(entry);
  return found;
}

/* What the job has put in the background may yet use moonpool. */
static bool has_survivor(const watch *w) {
  DIR *processes = opendir("/proc");
  if (!processes) return true;
  bool found = false;
  for (const struct dirent *entry; !found && (entry = readdir(processes));)
    found = strtol(entry->d_name, NULL, 10) > 0 && is_of_job(w, entry->d_name);
  closedir(processes);
  return found;
}

/* A `tee` of the job's output ends a moment after the job. */
static bool has_lasting_survivor(const watch *w) {
  for (int tries = 0; has_survivor(w); mp_sleep_us(SURVIVOR_US)) {
    if (++tries == SURVIVOR_TRIES) return true;
  }
  return false;
}

static program_mark mark_of_job(const watch *w) {
  char path[PATH_CHARS];
  snprintf(path, sizeof path, "/proc/%d/auxv", w->job);
  program_mark mark = {0};
  int file = open(path, O_RDONLY | O_CLOEXEC);
  if (file < 0) return mark;
  ssize_t length = read(file, mark.bytes, sizeof mark.bytes);
  close(file);
  return length > 0 ? mark : (program_mark){0};
}

static bool has_left_program(const watch *w, const program_mark *before) {
  program_mark now = mark_of_job(w);
  return now.bytes[0] && memcmp(&now, before, sizeof now) != 0;
}

/* Gives the latest report, which is `last` if there is no new one. */
static char take_reports(const watch *w, char last, program_mark *hooked) {
  while (recv(w->reports, &last, 1, MSG_DONTWAIT) > 0) {
    if (last == MP_WATCHER_LEAVE) _exit(0);
    if (last == MP_WATCHER_HOOKED) *hooked = mark_of_job(w);
  }
  return last;
}

static _Noreturn void be_watcher(const watch *w) {
  close_the_rest(w);
  prctl(PR_SET_NAME, "moonpool-watch");
  struct pollfd either[] = {{w->reports, POLLIN}, {w->job_end, POLLIN}};
  program_mark hooked = {0};
  char last = MP_WATCHER_DELEGATED;
  while (!either[1].revents) {
    /* A job that is exiting closes its files a moment before it ends. */
    if (poll(either, MP_COUNT(either), CHECK_MS) <= 0 && holds_up_reader(w) && !is_ready(w->job_end, POLLIN, CHECK_MS))
      _exit(0);
    last = take_reports(w, last, &hooked);
    if (last == MP_WATCHER_HOOKED && has_left_program(w, &hooked)) last = MP_WATCHER_DELEGATED;
  }
  if (last == MP_WATCHER_HOOKED || has_lasting_survivor(w)) _exit(0);
  const char *text = take_reports(w, last, &hooked) == MP_WATCHER_FINISHED ? w->note : w->warning;
  _exit(is_ready(STDERR_FILENO, POLLOUT, WRITE_MS) && write(STDERR_FILENO, text, strlen(text)) < 0);
}

/* A subreaper would adopt the orphan, and a job that waits for all its children would then wait for it. */
static void start_orphan(const watch *w) {
  int is_subreaper = 0;
  prctl(PR_GET_CHILD_SUBREAPER, &is_subreaper);
  prctl(PR_SET_CHILD_SUBREAPER, 0);
  pid_t parent = fork();
  if (!parent && !fork()) be_watcher(w);
  if (!parent) _exit(0);
  while (parent > 0 && waitpid(parent, NULL, 0) < 0 && errno == EINTR) continue;
  prctl(PR_SET_CHILD_SUBREAPER, is_subreaper);
}

void mp_start_watcher(const char *warning, const char *note) {
  mp_tell_watcher(); /* That of an outer `run` leaves the matter to this one. */
  unsetenv(MP_WATCHER_VARIABLE);
  watch w = {.job = getpid(), .warning = warning, .note = note};
  uint64_t token;
  /* Process 1 adopts every orphan, and all die with it. */
  if (!warning || w.job == 1 || fcntl(STDERR_FILENO, F_GETFD) < 0) return;
  if (getrandom(&token, sizeof token, GRND_NONBLOCK) != sizeof token) return;
  snprintf(w.name, sizeof w.name, "moonpool-run-%d-%016" PRIx64, w.job, token);
  struct sockaddr_un address;
  socklen_t size = mp_watcher_address(w.name, &address);
  w.job_end = (int)syscall(SYS_pidfd_open, w.job, 0);
  if (w.job_end < 0) return;
  w.reports = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
  if (w.reports >= 0) {
    if (!bind(w.reports, (struct sockaddr *)&address, size) && !setenv(MP_WATCHER_VARIABLE, w.name, 1))
      start_orphan(&w);
    close(w.reports);
  }
  close(w.job_end);
}
