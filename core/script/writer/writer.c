/* The queues and threads for files and uploads. */
#include "script/writer/writer.h"

#include <errno.h>
#include <lauxlib.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "script/policy/claim.h"
#include "script/policy/snapshot.h"
#include "script/vm/budget.h"
#include "script/vm/prepare.h"
#include "support/clock.h"
#include "support/error.h"
#include "support/thread.h"

enum { MOST_TASKS = 256, MOST_SNAPSHOTS = 8, MOST_UNWRITTEN = 4, MOST_URGENT = 64 };
enum { BRIEF_DEADLINE_S = 1, URGENT_DEADLINE_S = 60, DRAIN_DEADLINE_S = 120 };

typedef struct mp_writer mp_writer;

typedef struct task {
  struct task *next;
  mp_snapshot *snapshot;
  bool urgent, overwrites;
  size_t size;
  char claimed_path[PATH_MAX]; /* or empty */
  char text[];
} task;

typedef struct {
  mp_writer *writer;
  pthread_t thread;
  bool started, stuck;          /* stuck: a wait for it has run out, and it has finished nothing since */
  bool writing;                 /* a report's file is half-written */
  task *queue;                  /* the urgent first */
  int tasks, snapshots, urgent; /* queued or running */
  lua_State *L;
  mp_budget budget;
} worker;

struct mp_writer {
  mp_file_writer file_writer; /* first */
  moonpool *allocator;
  void (*log)(void *context, const char *line);
  void *log_context;
  pthread_mutex_t mutex;
  pthread_cond_t changed;
  bool stopping, hurried;
  bool drain_failed; /* and no task has come or ended since. A flush and then exit() must not wait twice in vain. */
  uint64_t dropped;
  task *kept; /* for the exit */
  worker files, reports, uploads;
};

static void free_task(task *done) {
  if (!done) return;
  mp_drop_snapshot(done->snapshot);
  free(done);
}

/* ---- On a worker's thread ---- */

static bool submit(worker *to, const mp_file_task *wanted);

static worker *worker_of(lua_State *L) { return lua_touserdata(L, lua_upvalueindex(1)); }

static int lua_log(lua_State *L) {
  const mp_writer *writer = worker_of(L)->writer;
  writer->log(writer->log_context, luaL_checkstring(L, 1));
  return 0;
}

/* Queues a task for the reports' worker, with the running task's snapshot. */
static int lua_report(lua_State *L) {
  size_t size;
  const char *text = luaL_checklstring(L, 1, &size);
  const task *running = lua_touserdata(L, lua_upvalueindex(2));
  submit(&worker_of(L)->writer->reports, &(mp_file_task){text, size, running->snapshot});
  return 0;
}

static void unclaim(task *running) {
  if (running->claimed_path[0]) mp_unclaim_path(running->claimed_path);
  running->claimed_path[0] = 0;
}

/* Gives false if the path is another's. Any other trouble is left for the write to report. */
static int lua_claim(lua_State *L) {
  task *running = lua_touserdata(L, lua_upvalueindex(2));
  const char *path = luaL_checkstring(L, 1);
  unclaim(running);
  int error = mp_claim_path(path);
  if (!error) snprintf(running->claimed_path, sizeof running->claimed_path, "%s", path);
  lua_pushboolean(L, error != EEXIST);
  return 1;
}

static int lua_writing(lua_State *L) {
  worker *own = worker_of(L);
  mp_writer *writer = own->writer;
  bool writing = lua_toboolean(L, 1);
  pthread_mutex_lock(&writer->mutex);
  while (writing && writer->hurried) pthread_cond_wait(&writer->changed, &writer->mutex);
  own->writing = writing;
  pthread_cond_broadcast(&writer->changed);
  pthread_mutex_unlock(&writer->mutex);
  return 0;
}

static int lua_upload(lua_State *L) {
  size_t size;
  const char *text = luaL_checklstring(L, 1, &size);
  submit(&worker_of(L)->writer->uploads, &(mp_file_task){text, size, .urgent = lua_toboolean(L, 2)});
  return 0;
}

typedef struct {
  worker *own;
  task *running;
  bool fresh;
} attempt;

static int perform_protected(lua_State *L) {
  const attempt *t = lua_touserdata(L, 1);
  if (t->fresh) mp_prepare_state(L, lua_log, t->own);
  lua_getglobal(L, "require");
  lua_pushliteral(L, "moonpool.writer");
  lua_call(L, 1, 1);
  lua_getfield(L, -1, "perform");
  lua_pushlstring(L, t->running->text, t->running->size);
  lua_newtable(L);
  lua_pushlightuserdata(L, t->own);
  lua_pushlightuserdata(L, t->running);
  static const luaL_Reg services[] = {
      {"report", lua_report}, {"upload", lua_upload}, {"claim", lua_claim}, {"writing", lua_writing}, {0}};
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

static void *work(void *argument) {
  worker *own = argument;
  mp_writer *writer = own->writer;
  pthread_mutex_lock(&writer->mutex);
  while (own->queue || !writer->stopping) {
    task *running = own->queue;
    if (!running || (writer->hurried && !running->urgent)) {
      pthread_cond_wait(&writer->changed, &writer->mutex);
      continue;
    }
    own->queue = running->next;
    pthread_mutex_unlock(&writer->mutex);
    perform(own, running);
    bool had_snapshot = running->snapshot, urgent = running->urgent;
    unclaim(running);
    free_task(running);
    pthread_mutex_lock(&writer->mutex);
    own->stuck = own->writing = writer->drain_failed = false;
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

static task *new_task(const mp_file_task *wanted) {
  task *made = malloc(sizeof *made + wanted->size);
  if (!made) return NULL;
  *made = (task){NULL, wanted->snapshot, wanted->urgent, wanted->overwrites, wanted->size};
  if (wanted->claimed_path) snprintf(made->claimed_path, sizeof made->claimed_path, "%s", wanted->claimed_path);
  memcpy(made->text, wanted->text, wanted->size);
  if (made->snapshot) made->snapshot->references++;
  return made;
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

static bool submit(worker *to, const mp_file_task *wanted) {
  mp_writer *writer = to->writer;
  task *added = new_task(wanted), *superseded = NULL;
  pthread_mutex_lock(&writer->mutex);
  bool has_room = wanted->at_exit || (wanted->urgent && to->urgent < MOST_URGENT) ||
                  (to->tasks < MOST_TASKS && (!wanted->snapshot || to->snapshots < MOST_SNAPSHOTS));
  bool taken = added && has_room && (to->started || start(to));
  if (taken && (wanted->supersedes || wanted->at_exit)) {
    superseded = writer->kept;
    writer->kept = wanted->at_exit ? added : NULL;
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

static void announce_urgent(mp_file_writer *file_writer) {
  void (*on_urgent)(mp_file_writer *) = file_writer->on_urgent;
  if (on_urgent) on_urgent(file_writer);
}

static bool submit_file(mp_file_writer *file_writer, const mp_file_task *wanted) {
  if (wanted->urgent) announce_urgent(file_writer);
  return submit(&((mp_writer *)file_writer)->files, wanted);
}

/* Under the mutex. */
static void enqueue_kept(mp_writer *writer) {
  if (writer->kept) enqueue(&writer->files, writer->kept);
  writer->kept = NULL;
}

/* Under the mutex. False once the deadline has passed. */
static bool await_change(mp_writer *writer, int64_t began_ns, int seconds) {
  return mp_cond_wait_until(&writer->changed, &writer->mutex, began_ns + seconds * INT64_C(1000000000));
}

static void end_wait(mp_writer *writer, bool in_time) {
  pthread_mutex_unlock(&writer->mutex);
  if (!in_time) writer->log(writer->log_context, "gave up waiting for files or uploads");
}

static bool await_urgent(mp_file_writer *file_writer, mp_file_wait wait) {
  mp_writer *writer = (mp_writer *)file_writer;
  worker *files = &writer->files;
  int64_t began_ns = mp_now_ns();
  pthread_mutex_lock(&writer->mutex);
  for (bool waits = wait == MP_WAIT_BRIEFLY; waits && files->urgent && !files->stuck;)
    waits = await_change(writer, began_ns, BRIEF_DEADLINE_S);
  bool in_time = true;
  while (in_time && files->urgent > (wait == MP_WAIT_FOR_FILES ? 0 : MOST_UNWRITTEN) && !files->stuck)
    in_time = await_change(writer, began_ns, URGENT_DEADLINE_S);
  files->stuck |= !in_time;
  bool done = !files->urgent;
  end_wait(writer, in_time);
  return done;
}

static bool has_urgent(mp_file_writer *file_writer) {
  mp_writer *writer = (mp_writer *)file_writer;
  pthread_mutex_lock(&writer->mutex);
  bool found = writer->kept || writer->files.urgent || writer->uploads.urgent;
  pthread_mutex_unlock(&writer->mutex);
  return found;
}

static void drain(mp_file_writer *file_writer) {
  mp_writer *writer = (mp_writer *)file_writer;
  if (has_urgent(file_writer)) announce_urgent(file_writer);
  int64_t began_ns = mp_now_ns();
  bool in_time = true;
  pthread_mutex_lock(&writer->mutex);
  enqueue_kept(writer);
  while (in_time && !writer->drain_failed &&
         (writer->hurried || writer->files.tasks + writer->reports.tasks + writer->uploads.tasks))
    in_time = await_change(writer, began_ns, DRAIN_DEADLINE_S);
  writer->drain_failed |= !in_time;
  end_wait(writer, in_time);
}

/* Under the mutex. There may not be time for all, and the newest is the one that the job dies of. */
static void put_newest_first(worker *own) {
  task **newest = &own->queue;
  if (!*newest || !(*newest)->urgent) return;
  while ((*newest)->next && (*newest)->next->urgent) newest = &(*newest)->next;
  task *moved = *newest;
  if (moved->overwrites) return;
  *newest = moved->next;
  moved->next = own->queue;
  own->queue = moved;
}

/* It logs nothing, since the thread that the signal stopped may hold stderr's lock. */
static void hurry(mp_file_writer *file_writer, int seconds) {
  mp_writer *writer = (mp_writer *)file_writer;
  int64_t began_ns = mp_now_ns();
  pthread_mutex_lock(&writer->mutex);
  writer->hurried = true;
  enqueue_kept(writer);
  put_newest_first(&writer->files);
  for (bool in_time = true; in_time && writer->files.urgent + writer->uploads.urgent + writer->reports.writing;)
    in_time = await_change(writer, began_ns, seconds);
  pthread_mutex_unlock(&writer->mutex);
}

static void resume(mp_file_writer *file_writer) {
  mp_writer *writer = (mp_writer *)file_writer;
  pthread_mutex_lock(&writer->mutex);
  writer->hurried = false;
  pthread_cond_broadcast(&writer->changed);
  pthread_mutex_unlock(&writer->mutex);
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
  free_task(writer->kept);
  pthread_cond_destroy(&writer->changed);
  pthread_mutex_destroy(&writer->mutex);
  free(writer);
}

bool mp_start_writer(moonpool *allocator, void (*log)(void *context, const char *line), void *log_context) {
  if (mp_writer_of(allocator)) return true;
  mp_writer *writer = malloc(sizeof *writer);
  if (!writer) return false;
  *writer = (mp_writer){{submit_file, await_urgent, has_urgent, drain, hurry, resume, destroy},
                        allocator,
                        log,
                        log_context,
                        .files.writer = writer,
                        .reports.writer = writer,
                        .uploads.writer = writer};
  pthread_mutex_init(&writer->mutex, NULL);
  mp_cond_init_monotonic(&writer->changed);
  if (mp_install_writer(allocator, &writer->file_writer) != &writer->file_writer) destroy(&writer->file_writer);
  return true;
}
