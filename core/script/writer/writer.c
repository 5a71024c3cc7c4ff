/* The queues and threads for files and uploads. */
#include "script/writer/writer.h"

#include <lauxlib.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "script/policy/snapshot.h"
#include "script/vm/budget.h"
#include "script/vm/prepare.h"
#include "script/vm/tables.h"
#include "script/writer/latest.h"
#include "support/clock.h"
#include "support/error.h"
#include "support/thread.h"

enum { MOST_TASKS = 256, MOST_SNAPSHOTS = 8, MOST_UNWRITTEN = 4, MOST_URGENT = 64 };
enum { URGENT_DEADLINE_S = 60, DRAIN_DEADLINE_S = 120 };

typedef struct mp_writer mp_writer;

typedef struct task {
  struct task *next;
  mp_snapshot *snapshot;
  bool urgent;
  mp_file_receipt receipt;
  uint64_t number;      /* They rise. A task for reports has that of its dump. */
  uint64_t oldest_kept; /* The first task that some thread had yet to hear of when this one came, or else itself. */
  int64_t interval_ns;  /* how long after it the next kept task is due */
  size_t size;
  char text[];
} task;

typedef struct waiter {
  struct waiter *next;
  mp_file_receipt receipt; /* the number of its first task */
  int tasks;               /* that are not done */
  char dump_path[PATH_MAX];
} waiter;

typedef struct {
  mp_writer *writer;
  pthread_t thread;
  bool started, stuck;          /* stuck: a wait for it has run out, and it has finished nothing since */
  task *queue;                  /* the urgent first */
  int tasks, snapshots, urgent; /* queued or running */
  task *kept;                   /* until it is due or the job ends, unless another takes its place */
  int64_t due_ns;
  lua_State *L;
  mp_budget budget;
} worker;

struct mp_writer {
  mp_file_writer file_writer; /* first */
  moonpool *allocator;
  void (*log)(void *context, const char *line);
  void *log_context;
  mp_latest latest;
  pthread_mutex_t mutex; /* guards the rest */
  pthread_cond_t changed;
  bool stopping;
  bool drain_failed; /* and no task has come or ended since. A flush and then exit() must not wait twice in vain. */
  uint64_t dropped, last_number;
  waiter *waiters; /* the oldest first */
  worker files, reports, uploads;
};

static void free_task(task *done) {
  if (!done) return;
  mp_drop_snapshot(done->snapshot);
  free(done);
}

/* Under the mutex. The link that leads to it, or the last if there is none. */
static waiter **find_waiter(mp_writer *writer, mp_file_receipt receipt) {
  waiter **link = &writer->waiters;
  while (*link && (*link)->receipt != receipt) link = &(*link)->next;
  return link;
}

/* Under the mutex. */
static void enqueue(worker *to, task *added) {
  task **link = &to->queue;
  while (*link && (!added->urgent || (*link)->urgent)) link = &(*link)->next;
  added->next = *link;
  *link = added;
  to->writer->drain_failed = false;
  to->tasks++;
  to->snapshots += added->snapshot != NULL;
  to->urgent += added->urgent;
  pthread_cond_broadcast(&to->writer->changed);
}

/* Under the mutex. */
static void enqueue_kept(worker *own) {
  if (!own->kept) return;
  if (own->due_ns != MP_FOREVER) own->due_ns = mp_now_ns() + own->kept->interval_ns;
  enqueue(own, own->kept);
  own->kept = NULL;
}

/* ---- On a worker's thread ---- */

static bool submit(worker *to, const mp_file_task *wanted, uint64_t number, int64_t interval_ns);

static worker *worker_of(lua_State *L) { return lua_touserdata(L, lua_upvalueindex(1)); }

static const task *task_of(lua_State *L) { return lua_touserdata(L, lua_upvalueindex(2)); }

static int lua_log(lua_State *L) {
  const mp_writer *writer = worker_of(L)->writer;
  writer->log(writer->log_context, luaL_checkstring(L, 1));
  return 0;
}

/* lua/moonpool/writer/init.lua describes these. */

static int lua_report(lua_State *L) {
  mp_file_task wanted = {.snapshot = task_of(L)->snapshot, .at_exit = lua_isnumber(L, 2)};
  wanted.text = luaL_checklstring(L, 1, &wanted.size);
  lua_Number interval_ns = lua_tonumber(L, 2) * 1e9;
  submit(&worker_of(L)->writer->reports, &wanted, task_of(L)->number,
         interval_ns < 0x1p62 ? (int64_t)interval_ns : INT64_C(1) << 62);
  return 0;
}

static int lua_upload(lua_State *L) {
  size_t size;
  const char *text = luaL_checklstring(L, 1, &size);
  submit(&worker_of(L)->writer->uploads, &(mp_file_task){text, size, .urgent = lua_toboolean(L, 2)}, 0, 0);
  return 0;
}

static int lua_tell_path(lua_State *L) {
  const char *path = luaL_checkstring(L, 1);
  mp_writer *writer = worker_of(L)->writer;
  pthread_mutex_lock(&writer->mutex);
  waiter *waiting = *find_waiter(writer, task_of(L)->receipt);
  if (waiting) snprintf(waiting->dump_path, sizeof waiting->dump_path, "%s", path);
  pthread_mutex_unlock(&writer->mutex);
  return 0;
}

static int lua_add_latest(lua_State *L) {
  mp_latest_add(&worker_of(L)->writer->latest, task_of(L)->number, luaL_checkstring(L, 1));
  return 0;
}

static int lua_replace_latest(lua_State *L) {
  mp_latest_replace_before(&worker_of(L)->writer->latest, task_of(L)->oldest_kept);
  return 0;
}

static int lua_is_replaced(lua_State *L) {
  lua_pushboolean(L, mp_latest_is_replaced(&worker_of(L)->writer->latest, task_of(L)->number));
  return 1;
}

typedef struct {
  worker *own;
  task *running;
  bool fresh;
} attempt;

static int perform_protected(lua_State *L) {
  const attempt *t = lua_touserdata(L, 1);
  if (t->fresh) mp_prepare_state(L, lua_log, t->own);
  mp_push_function(L, "moonpool.writer", "perform");
  lua_pushlstring(L, t->running->text, t->running->size);
  lua_newtable(L);
  lua_pushlightuserdata(L, t->own);
  lua_pushlightuserdata(L, t->running);
  static const luaL_Reg services[] = {{"report", lua_report},
                                      {"upload", lua_upload},
                                      {"tell_path", lua_tell_path},
                                      {"add_latest", lua_add_latest},
                                      {"replace_latest", lua_replace_latest},
                                      {"is_replaced", lua_is_replaced},
                                      {0}};
  luaL_setfuncs(L, services, 2);
  if (t->running->snapshot) mp_push_snapshot_reader(L, t->running->snapshot, t->own->writer->allocator);
  lua_call(L, t->running->snapshot ? 3 : 2, 0);
  return 0;
}

static void perform(worker *own, task *running) {
  attempt t = {own, running, !own->L};
  if (t.fresh) own->L = mp_budget_state(&own->budget);
  /* Only reports run a policy's code, and counting instructions slows the interpreter. */
  if (own->L && own != &own->writer->reports) lua_sethook(own->L, NULL, 0, 0);
  bool failed = !own->L || lua_cpcall(own->L, perform_protected, &t);
  if (failed) {
    char line[MP_ERROR_CHARS];
    const char *cause = own->L ? lua_tostring(own->L, -1) : NULL;
    snprintf(line, sizeof line, "a file was not written: %s", cause ? cause : "out of host memory");
    own->writer->log(own->writer->log_context, line);
  }
  if (own->L && (failed || running->snapshot)) { /* A snapshot's tables are large, and this gives them back at once. */
    lua_close(own->L);
    own->L = NULL;
  }
}

/* Under the mutex. */
static void await_work(worker *own) {
  mp_writer *writer = own->writer;
  if (!own->kept || own->due_ns == MP_FOREVER) {
    pthread_cond_wait(&writer->changed, &writer->mutex);
  } else if (mp_now_ns() < own->due_ns) {
    mp_cond_wait_until(&writer->changed, &writer->mutex, own->due_ns);
  } else {
    enqueue_kept(own);
  }
}

static void *work(void *argument) {
  worker *own = argument;
  mp_writer *writer = own->writer;
  pthread_mutex_lock(&writer->mutex);
  while (own->queue || !writer->stopping) {
    task *running = own->queue;
    if (!running) {
      await_work(own);
      continue;
    }
    own->queue = running->next;
    pthread_mutex_unlock(&writer->mutex);
    perform(own, running);
    bool had_snapshot = running->snapshot, urgent = running->urgent;
    mp_file_receipt receipt = running->receipt;
    free_task(running);
    pthread_mutex_lock(&writer->mutex);
    waiter *waiting = *find_waiter(writer, receipt);
    if (waiting) waiting->tasks--;
    own->stuck = writer->drain_failed = false;
    own->tasks--;
    own->snapshots -= had_snapshot;
    own->urgent -= urgent;
    pthread_cond_broadcast(&writer->changed);
  }
  pthread_mutex_unlock(&writer->mutex);
  if (own->L) lua_close(own->L);
  return NULL;
}

/* ---- On any thread ---- */

static bool start(worker *own) { return own->started = mp_start_thread(&own->thread, work, own); }

static task *new_task(const mp_file_task *wanted, int64_t interval_ns) {
  task *made = malloc(sizeof *made + wanted->size);
  if (!made) return NULL;
  *made = (task){NULL, wanted->snapshot, wanted->urgent, .interval_ns = interval_ns, .size = wanted->size};
  memcpy(made->text, wanted->text, wanted->size);
  if (made->snapshot) made->snapshot->references++;
  return made;
}

/* Under the mutex. False without host memory. */
static bool join_receipt(mp_writer *writer, task *added, mp_file_receipt *receipt) {
  waiter **link = find_waiter(writer, *receipt);
  if (!*link) {
    if (!(*link = calloc(1, sizeof **link))) return false;
    *receipt = (*link)->receipt = added->number;
  }
  (*link)->tasks++;
  added->receipt = *receipt;
  return true;
}

/* `number` is 0 for a task that follows from no other. */
static bool submit(worker *to, const mp_file_task *wanted, uint64_t number, int64_t interval_ns) {
  mp_writer *writer = to->writer;
  task *added = new_task(wanted, interval_ns), *superseded = NULL;
  pthread_mutex_lock(&writer->mutex);
  if (added) {
    added->number = number ? number : ++writer->last_number;
    added->oldest_kept = writer->waiters ? writer->waiters->receipt : added->number;
  }
  bool has_room = wanted->at_exit || (wanted->urgent && to->urgent < MOST_URGENT) ||
                  (to->tasks < MOST_TASKS && (!wanted->snapshot || to->snapshots < MOST_SNAPSHOTS));
  bool is_awaited = wanted->receipt && wanted->urgent && !wanted->at_exit;
  bool taken =
      added && has_room && (to->started || start(to)) && (!is_awaited || join_receipt(writer, added, wanted->receipt));
  if (taken && (wanted->supersedes || wanted->at_exit)) {
    superseded = to->kept;
    to->kept = wanted->at_exit ? added : NULL;
    pthread_cond_broadcast(&writer->changed);
  }
  if (taken && !wanted->at_exit) enqueue(to, added);
  uint64_t dropped = taken ? 0 : ++writer->dropped;
  pthread_mutex_unlock(&writer->mutex);
  free_task(taken ? superseded : added);
  if (taken) return true;
  char line[96];
  snprintf(line, sizeof line, "the writer cannot keep up: %llu of its jobs dropped so far",
           (unsigned long long)dropped);
  if (!(dropped & (dropped - 1))) writer->log(writer->log_context, line);
  return false;
}

static bool submit_file(mp_file_writer *file_writer, const mp_file_task *wanted) {
  return submit(&((mp_writer *)file_writer)->files, wanted, 0, 0);
}

/* Under the mutex. False once the deadline has passed. */
static bool await_change(mp_writer *writer, int64_t began_ns, int seconds) {
  return mp_cond_wait_until(&writer->changed, &writer->mutex, began_ns + seconds * INT64_C(1000000000));
}

static void end_wait(mp_writer *writer, bool in_time) {
  pthread_mutex_unlock(&writer->mutex);
  if (!in_time) writer->log(writer->log_context, "gave up waiting for files or uploads");
}

static void await_urgent(mp_file_writer *file_writer, mp_file_receipt receipt, char *dump_path) {
  mp_writer *writer = (mp_writer *)file_writer;
  worker *files = &writer->files;
  int64_t began_ns = mp_now_ns();
  pthread_mutex_lock(&writer->mutex);
  waiter *own = *find_waiter(writer, receipt);
  bool in_time = true;
  while (in_time && !files->stuck && (own ? own->tasks : files->urgent > MOST_UNWRITTEN))
    in_time = await_change(writer, began_ns, URGENT_DEADLINE_S);
  files->stuck |= !in_time;
  if (own) {
    if (dump_path) memcpy(dump_path, own->dump_path, sizeof own->dump_path);
    *find_waiter(writer, receipt) = own->next;
    free(own);
  }
  end_wait(writer, in_time);
}

static void drain(mp_file_writer *file_writer) {
  mp_writer *writer = (mp_writer *)file_writer;
  int64_t began_ns = mp_now_ns();
  bool in_time = true;
  pthread_mutex_lock(&writer->mutex);
  enqueue_kept(&writer->files);
  while (in_time && !writer->drain_failed && writer->files.tasks)
    in_time = await_change(writer, began_ns, DRAIN_DEADLINE_S);
  if (!writer->files.tasks) enqueue_kept(&writer->reports); /* Until now a later dump could take its place. */
  while (in_time && !writer->drain_failed && writer->files.tasks + writer->reports.tasks + writer->uploads.tasks)
    in_time = await_change(writer, began_ns, DRAIN_DEADLINE_S);
  writer->drain_failed |= !in_time;
  end_wait(writer, in_time);
}

static void destroy(mp_file_writer *file_writer) {
  mp_writer *writer = (mp_writer *)file_writer;
  pthread_mutex_lock(&writer->mutex);
  while (writer->files.tasks + writer->reports.tasks)
    pthread_cond_wait(&writer->changed, &writer->mutex); /* They may add uploads. */
  writer->stopping = true;
  pthread_cond_broadcast(&writer->changed);
  pthread_mutex_unlock(&writer->mutex);
  if (writer->files.started) pthread_join(writer->files.thread, NULL);
  if (writer->reports.started) pthread_join(writer->reports.thread, NULL);
  if (writer->uploads.started) pthread_join(writer->uploads.thread, NULL);
  free_task(writer->files.kept);
  free_task(writer->reports.kept);
  for (waiter *left = writer->waiters, *next; left; left = next) {
    next = left->next;
    free(left);
  }
  mp_latest_destroy(&writer->latest);
  pthread_cond_destroy(&writer->changed);
  pthread_mutex_destroy(&writer->mutex);
  free(writer);
}

bool mp_start_writer(moonpool *allocator, void (*log)(void *context, const char *line), void *log_context) {
  if (mp_writer_of(allocator)) return true;
  mp_writer *writer = malloc(sizeof *writer);
  if (!writer) return false;
  *writer = (mp_writer){{submit_file, await_urgent, drain, destroy},
                        allocator,
                        log,
                        log_context,
                        .latest.mutex = PTHREAD_MUTEX_INITIALIZER,
                        .mutex = PTHREAD_MUTEX_INITIALIZER,
                        .changed = PTHREAD_COND_INITIALIZER,
                        .files = {writer, .due_ns = MP_FOREVER},
                        .reports.writer = writer,
                        .uploads.writer = writer};
  if (mp_install_writer(allocator, &writer->file_writer) != &writer->file_writer) destroy(&writer->file_writer);
  return true;
}
