/* The process's own allocator under load: snapshots and reloads, forks, and an exit. The linker gives it a fake GPU. */
#include <dirent.h>
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#include "control/client.h"
#include "spec/support/bed.h"
#include "support/clock.h"

enum { WORKERS = 3, SLOTS = 16 };

static mp_fake *fake;
static moonpool *allocator;
static char folder[] = "/tmp/moonpool-load-XXXXXX";
static pthread_t workers[WORKERS];
static atomic_bool stop;
static atomic_long allocations;

mp_driver *fake_driver(void) __asm__("__wrap_mp_cuda_driver");
mp_driver *fake_driver(void) {
  fake = mp_fake_create(
      &(mp_fake_options){.devices = 2, .capacity_bytes = 4096 * MIB, .lag = 20, .patience_us = 20000000});
  return mp_fake_driver(fake);
}

static void *work(void *stream) {
  void *slots[SLOTS] = {0};
  for (uint64_t seed = (uintptr_t)stream; !stop; allocations++) {
    size_t at = next_random(&seed) % SLOTS, size = 1 + next_random(&seed) % ((size_t)64 << next_random(&seed) % 21);
    int device = (int)(at % 2);
    mp_fake_unclaim(fake, (uintptr_t)slots[at]);
    OK(moonpool_free(allocator, slots[at]));
    slots[at] = must_alloc(allocator, device, size, stream);
    mp_fake_claim(fake, device, (uintptr_t)stream, (uintptr_t)slots[at], size);
    void *user = next_random(&seed) % 4 ? stream : STREAM(9);
    OK(moonpool_record_stream(allocator, slots[at], device, user));
    mp_fake_launch(fake, device, (uintptr_t)user, (uintptr_t)slots[at], size);
    if (next_random(&seed) % 200 == 0) OK(moonpool_step(allocator));
    if (next_random(&seed) % 200 == 0) OK(moonpool_set_tag(allocator, seed >> 40 & 1 ? "cache" : NULL));
    if (next_random(&seed) % 8 == 0) mp_sleep_us(200); /* The other threads need a core too. */
  }
  for (size_t at = 0; at < SLOTS; at++) {
    mp_fake_unclaim(fake, (uintptr_t)slots[at]);
    OK(moonpool_free(allocator, slots[at]));
  }
  return NULL;
}

static void await_work(void) {
  for (long until = allocations + 100; allocations < until;) mp_sleep_us(200);
}

static void enter_folder(void) {
  EXPECT(mkdtemp(folder) && !chdir(folder) && !setenv("MOONPOOL_SOCKETS", folder, 1) &&
         !setenv("MOONPOOL_OUT", "out", 1));
}

static void start_job(const char *policy) {
  OK(setenv("MOONPOOL_POLICY", policy, 1));
  EXPECT((allocator = moonpool_default()));
  OK(moonpool_set_history(allocator, &(moonpool_history){sizeof(moonpool_history), 500, MIB / 8, MOONPOOL_STACKS_ALL}));
  OK(moonpool_set_stack_source(allocator, varied_stack, NULL));
  for (int i = 0; i < WORKERS; i++) OK(pthread_create(&workers[i], NULL, work, STREAM(i + 1)));
  await_work();
}

static void stop_job(void) {
  stop = true;
  for (int i = 0; i < WORKERS; i++) OK(pthread_join(workers[i], NULL));
  OK(moonpool_check(allocator));
  expect_no_violation(fake);
  for (int device = 0; device < 2; device++) {
    OK(moonpool_empty_cache(allocator, device));
    EXPECT(!mp_fake_read(fake, device).used_bytes && !stats_of(allocator, device).policy_faults);
  }
}

static void expect_success(pid_t child) {
  int status;
  EXPECT(child > 0 && waitpid(child, &status, 0) == child && status == 0);
}

/* Runs a job to its exit, and gives the number of its files. Each must be a whole pickle, and no socket may be left. */
static int run_job(void (*job)(void)) {
  enter_folder();
  pid_t child = fork();
  if (!child) {
    alarm(100);
    job();
    exit(0);
  }
  expect_success(child);
  int count = 0;
  DIR *listing = opendir("out");
  for (const struct dirent *entry; listing && (entry = readdir(listing));) {
    if (!strcmp(entry->d_name, ".") || !strcmp(entry->d_name, "..")) continue;
    char path[300];
    snprintf(path, sizeof path, "out/%s", entry->d_name);
    FILE *file = fopen(path, "rb");
    EXPECT(strstr(path, ".pickle") && file && !fseek(file, -1, SEEK_END) && fgetc(file) == '.');
    EXPECT(!fclose(file) && !unlink(path));
    count++;
  }
  EXPECT((!listing || (!closedir(listing) && !rmdir("out"))) && !rmdir(folder));
  return count;
}

static void ask(const char *command, const char *policy) {
  size_t size;
  char *reply = mp_ask_job(getpid(), command, policy ? policy : "", policy ? strlen(policy) + 1 : 0, 60000, &size);
  EXPECT(reply);
  free(reply);
}

enum { ROUNDS = 12 };

static void *take_snapshots(void *unused) {
  for (int round = 0; round < ROUNDS; round++) {
    OK(moonpool_save_snapshot(allocator, "out/host.pickle"));
    ask("snapshot", NULL);
    OK(moonpool_check(allocator));
  }
  return NULL;
}

static void *reload_by_socket(void *unused) {
  for (int round = 0; round < ROUNDS; round++) {
    ask("reload", round % 2 ? "pytorch" : "leak_watch:rises=1000,seconds=0.01");
    ask("status", NULL);
    await_work();
  }
  return NULL;
}

static void snapshot_and_reload(void) {
  start_job("default");
  pthread_t snapshots, reloads;
  OK(pthread_create(&snapshots, NULL, take_snapshots, NULL));
  OK(pthread_create(&reloads, NULL, reload_by_socket, NULL));
  for (int round = 0; round < ROUNDS; round++) {
    OK(moonpool_load_policy(allocator, round % 2 ? "compact:steps=0" : "serving"));
    OK(moonpool_set_phase(allocator, round % 2 ? "forward" : "backward"));
    OK(moonpool_empty_cache(allocator, round % 2));
    await_work();
  }
  EXPECT(!pthread_join(snapshots, NULL) && !pthread_join(reloads, NULL));
  stop_job();
}

CASE("threads allocate, take snapshots and reload all at once") { EXPECT(run_job(snapshot_and_reload) == 1); }

static void fork_often(void) {
  start_job("default");
  void *block = must_alloc(allocator, 0, MIB, NULL), *refused;
  for (int round = 0; round < 40; round++) {
    pid_t child = fork();
    if (!child) { /* Whichever locks the other threads held are held for good here. */
      alarm(20);
      OK(moonpool_free(allocator, block));
      EXPECT(moonpool_alloc(allocator, 0, 1, NULL, &refused) == MOONPOOL_ERROR_MISUSE &&
             moonpool_default() == allocator);
      EXPECT(moonpool_step(allocator) == MOONPOOL_ERROR_MISUSE && moonpool_check(allocator) == MOONPOOL_ERROR_MISUSE);
      EXPECT(moonpool_load_policy(allocator, "pytorch") == MOONPOOL_ERROR_MISUSE);
      EXPECT(moonpool_save_snapshot(allocator, "out/child.pickle") == MOONPOOL_ERROR_MISUSE);
      if (SANITIZED) _exit(0); /* A sanitizer's checks at exit need the threads that the child has lost. */
      exit(0);
    }
    expect_success(child);
    await_work();
  }
  ask("status", NULL);
  OK(moonpool_free(allocator, block));
  stop_job();
}

CASE("a child forked under load neither hangs nor harms its parent") { EXPECT(run_job(fork_often) == 0); }

typedef struct {
  pthread_t job_thread;
  atomic_int entered, left;
} ticks;

static void count_slowly(void *context, const char *json) {
  ticks *seen = context;
  EXPECT(!pthread_equal(pthread_self(), seen->job_thread));
  seen->entered++;
  mp_sleep_us(20000);
  seen->left++;
}

static void tick_under_load(void) {
  ticks seen = {pthread_self()};
  start_job("serving");
  OK(moonpool_load_policy(allocator, "memory_monitor:seconds=0.01,file="));
  OK(moonpool_set_metrics(allocator, count_slowly, &seen));
  while (seen.entered < 5) mp_sleep_us(1000);
  OK(moonpool_set_metrics(allocator, NULL, NULL));
  int entered = seen.entered;
  EXPECT(seen.left == entered);
  await_work();
  EXPECT(seen.entered == entered);
  stop_job();
}

CASE("ticks come on a thread of their own, and none is in a metrics function that has been replaced") {
  EXPECT(run_job(tick_under_load) == 0);
}

static void exit_in_mid_work(void) {
  static const char source[] =
      "local mp = require 'moonpool' local function save() "
      "for _ = 1, 3 do assert(mp.snapshot():save '{seq}.pickle') end end return { on_phase = save, on_exit = save }";
  start_job("default");
  OK(mp_load_script(allocator, &(mp_script_options){"saver.lua", source, strlen(source)}));
  OK(moonpool_set_phase(allocator, "last"));
}

CASE("an exit while threads allocate and the writer is busy loses no file") {
  EXPECT(run_job(exit_in_mid_work) == 3 + 3);
}

static void *run_out_often(void *unused) {
  for (int round = 0; round < ROUNDS; round++) {
    void *block;
    EXPECT(moonpool_alloc(allocator, round % 2, 8192 * MIB, NULL, &block) == MOONPOOL_ERROR_OOM);
    EXPECT(strstr(moonpool_last_error(), "_snapshot.pickle"));
  }
  return NULL;
}

static void run_out_on_threads(void) {
  start_job("oom_observer:folder=,burst=2,reports=");
  pthread_t threads[4];
  for (size_t i = 0; i < MP_COUNT(threads); i++) OK(pthread_create(&threads[i], NULL, run_out_often, NULL));
  for (size_t i = 0; i < MP_COUNT(threads); i++) OK(pthread_join(threads[i], NULL));
  run_out_often(NULL);
  stop_job();
}

CASE("threads that run out at once are each told of a dump, and only the first and the latest stay") {
  EXPECT(run_job(run_out_on_threads) == 2 + 1);
}
