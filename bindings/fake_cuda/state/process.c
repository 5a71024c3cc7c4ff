/* The fake's life in a process: settings, start, fork, exit, violations and injected faults. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "bindings/fake_cuda/fake_cuda.h"
#include "bindings/fake_cuda/state/ledger.h"
#include "bindings/fake_cuda/state/state.h"
#include "bindings/fake_cuda/state/unimplemented.h"

enum { PATIENCE_US = 20000000, QUEUE_DEPTH = 1 << 16, MOST_RULES = 64, EXIT_VIOLATED = 70, KERNEL_BYTES = 256 << 10 };
enum { OLDEST_VERSION = 12000, DEFAULT_VERSION = 13020, LARGEST_VERSION = 99990 };

_Atomic stage process_stage;
mp_fake *gpu;
mp_driver *driver;
size_t kernel_bytes;
bool backed, can_map, nccl_takes_memory, least_workspaces;
atomic_bool work_is_async;
pthread_mutex_t lists_mutex = PTHREAD_MUTEX_INITIALIZER;

static bool strict;
static atomic_bool violated, exiting;
static atomic_size_t calls_after_fork;
static const char fork_rule[] = "a driver call in a child that was forked after CUDA started";

static struct {
  char function[64];
  int code;
  atomic_int times;
} fault;

/* A number too large to hold is as good as endless, and leaves room to add to it. */
static uint64_t setting(const char *name, uint64_t otherwise) {
  const char *text = getenv(name);
  if (!text || !*text) return otherwise;
  if (!text[strspn(text, "0123456789")]) return mp_min(strtoull(text, NULL, 10), (size_t)1 << 62);
  fprintf(stderr, "moonpool: %s=%s is no whole number, and is ignored\n", name, text);
  return otherwise;
}

int driver_version(void) {
  static atomic_int known;
  if (known) return known;
  uint64_t version = setting("MOONPOOL_FAKE_DRIVER_VERSION", DEFAULT_VERSION);
  if (version < OLDEST_VERSION || version > LARGEST_VERSION) {
    fputs("moonpool: MOONPOOL_FAKE_DRIVER_VERSION is ignored: give one from CUDA 12.0 on, such as 12080 for 12.8\n",
          stderr);
    version = DEFAULT_VERSION;
  }
  known = (int)version;
  return (int)version;
}

static card_facts card;
static bool is_named;

static void choose_card(void) {
  const char *key = getenv("MOONPOOL_FAKE_CARD");
  const card_facts *found = known_cards;
  while (key && found->key && strcasecmp(found->key, key) != 0) found++;
  if (!found->key) fprintf(stderr, "moonpool: MOONPOOL_FAKE_CARD=%s is no known card, and is ignored\n", key);
  is_named = found->key && found != known_cards;
  card = is_named ? *found : known_cards[0];
  card.bytes = setting("MOONPOOL_FAKE_BYTES", card.bytes);
  card.context_bytes = setting("MOONPOOL_FAKE_CONTEXT_BYTES", is_named ? card.context_bytes : 0);
}

const card_facts *this_card(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, choose_card);
  return &card;
}

int installed_devices(void) { return (int)mp_min(setting("MOONPOOL_FAKE_DEVICES", 1), MP_MAX_DEVICES); }

/* As in CUDA, the list ends at the first entry that is wrong, and one that names a device twice names none. */
static int visible_devices(void) {
  int installed = installed_devices(), count = 0;
  const char *list = getenv("CUDA_VISIBLE_DEVICES");
  if (!list) return installed;
  uint64_t seen = 0;
  for (char *end; count < installed; list = end + (*end == ','), count++) {
    long ordinal = strtol(list, &end, 10);
    if (end == list || ordinal < 0 || ordinal >= installed) break;
    if (seen >> ordinal & 1) return 0;
    seen |= 1ULL << ordinal;
  }
  return count;
}

/* As they were when CUDA started. The job may change the variable later, for its children. */
static int ordinals[MP_MAX_DEVICES];

int installed_ordinal(int device) {
  if (process_stage == RUNNING) return ordinals[device];
  const char *list = getenv("CUDA_VISIBLE_DEVICES");
  for (int skipped = 0; list && skipped < device; skipped++) list = strchr(list, ',') ? strchr(list, ',') + 1 : NULL;
  return list ? (int)strtol(list, NULL, 10) : device;
}

uint64_t this_job(void) { return setting("MOONPOOL_FAKE_JOB", 0); }
uint64_t this_machine(void) { return setting("MOONPOOL_FAKE_MACHINE", 0); }

/* Processes have the same UUIDs only if they compete for the same cards. */
void installed_uuid(int ordinal, char bytes[16]) {
  uint64_t job = this_job() ? this_job() : (uint64_t)getpid();
  memcpy(bytes, (char[]){'f', 'a', 'k', 'e', (char)!this_job()}, 5);
  memcpy(bytes + 5, &job, sizeof job);
  memcpy(bytes + 13, (char[]){(char)(this_machine() >> 8), (char)this_machine(), (char)ordinal}, 3);
}

static size_t share_device(int device, size_t own_bytes) { return post_to_ledger(ordinals[device], own_bytes); }

static void exit_if_violated(void) {
  if (!strict || !violated || !exiting) return;
  fputs("moonpool: the fake GPU saw a violation, and MOONPOOL_FAKE_STRICT is set\n", stderr);
  fflush(NULL);
  _exit(EXIT_VIOLATED);
}

/* Destructors run after the handlers of atexit, so this sees what those did. */
__attribute__((destructor)) static void finish(void) {
  exiting = true;
  exit_if_violated();
}

static void print_violation(const char *rule, const char *text) {
  static const char *reported[MOST_RULES];
  size_t at = 0;
  while (at < MOST_RULES && reported[at] && reported[at] != rule) at++;
  bool fresh = at < MOST_RULES && !reported[at];
  if (fresh) reported[at] = rule;
  if (fresh || strict) fprintf(stderr, "moonpool: violation on the fake GPU: %s\n", text);
  violated = true;
  exit_if_violated();
}

/* From here on every call fails before it takes a lock, which another thread of the parent may hold. */
static void enter_child(void) {
  process_stage = FORKED;
  violated = false;
}

static void start(void) {
  mp_fake_options options = {.devices = visible_devices(),
                             .capacity_bytes = this_card()->bytes,
                             .host_bytes = setting("MOONPOOL_HOST_BYTES", 0),
                             .lag = setting("MOONPOOL_FAKE_LAG", 0),
                             .no_mapping = setting("MOONPOOL_FAKE_NO_MAPPING", 0),
                             .old_driver = !has_function(driver_version(), "cuCtxRecordEvent"),
                             .unseen_captures = true,
                             .patience_us = PATIENCE_US,
                             .queue_depth = QUEUE_DEPTH,
                             .on_violation = print_violation,
                             .share_device = this_job() ? share_device : NULL};
  if (options.devices && this_job() && !join_ledger(this_job(), this_machine())) options.devices = 0;
  for (int device = 0; device < options.devices; device++) ordinals[device] = installed_ordinal(device);
  /* A card's context is measured with its kernels loaded. */
  kernel_bytes = setting("MOONPOOL_FAKE_KERNEL_BYTES", card.context_bytes ? 0 : KERNEL_BYTES);
  nccl_takes_memory = setting("MOONPOOL_FAKE_NCCL_BUFFERS", is_named);
  least_workspaces = setting("MOONPOOL_FAKE_LEAST_WORKSPACES", 0);
  can_map = !options.no_mapping;
  work_is_async = options.lag;
  backed = setting("MOONPOOL_FAKE_BACKED", 0);
  strict = setting("MOONPOOL_FAKE_STRICT", 0);
  gpu = mp_fake_create(&options);
  driver = mp_fake_driver(gpu);
  pthread_atfork(NULL, NULL, enter_child);
  process_stage = options.devices ? RUNNING : NO_DEVICE;
}

CUresult cuInit(unsigned flags) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  if (process_stage == UNSTARTED) patch_unimplemented_imports();
  pthread_once(&once, start);
  return process_stage == NO_DEVICE ? CUDA_ERROR_NO_DEVICE : check_call(__func__);
}

static CUresult injected_fault(const char *function) {
  size_t length = strcspn(function, "_");
  LISTS_LOCKED();
  bool fails = fault.times > 0 && strlen(fault.function) == length && !strncmp(fault.function, function, length);
  fault.times -= fails;
  return fails ? (CUresult)fault.code : CUDA_SUCCESS;
}

CUresult check_call(const char *function) {
  if (MP_LIKELY(process_stage == RUNNING)) {
    if (driver_version() < DEFAULT_VERSION && !has_function(driver_version(), function))
      return CUDA_ERROR_NOT_SUPPORTED;
    return fault.times > 0 ? injected_fault(function) : CUDA_SUCCESS;
  }
  if (process_stage == FORKED && !mp_fake_for_job) {
    calls_after_fork++;
    print_violation(fork_rule, fork_rule);
  }
  return CUDA_ERROR_NOT_INITIALIZED;
}

CUresult result_of(mp_outcome outcome) {
  static const CUresult results[] = {[MP_DRIVER_OK] = CUDA_SUCCESS,
                                     [MP_DRIVER_NOT_READY] = CUDA_ERROR_NOT_READY,
                                     [MP_DRIVER_NO_MEMORY] = CUDA_ERROR_OUT_OF_MEMORY,
                                     [MP_DRIVER_UNSUPPORTED] = CUDA_ERROR_NOT_SUPPORTED,
                                     [MP_DRIVER_FAILED] = CUDA_ERROR_INVALID_VALUE,
                                     [MP_DRIVER_STICKY] = CUDA_ERROR_ILLEGAL_ADDRESS,
                                     [MP_DRIVER_SHUTDOWN] = CUDA_ERROR_DEINITIALIZED};
  return results[outcome];
}

void fake_cuda_fail(const char *function, int code, int times) {
  LISTS_LOCKED();
  snprintf(fault.function, sizeof fault.function, "%s", function);
  fault.code = code;
  fault.times = times;
}

size_t fake_cuda_violations(char *first, size_t room) {
  if (process_stage == RUNNING) return mp_fake_take_violations(gpu, first, room);
  size_t count = atomic_exchange(&calls_after_fork, 0);
  snprintf(first, room, "%s", count ? fork_rule : "");
  return count;
}

int fake_cuda_reading(int device, uint64_t *used_bytes, uint64_t *peak_bytes, uint64_t *driver_calls) {
  bool running = process_stage == RUNNING;
  if (device < 0 || device >= (running ? driver->device_count : visible_devices())) return 1;
  if (running) mp_fake_collect_exports(gpu);
  mp_fake_reading reading = running ? mp_fake_read(gpu, device) : (mp_fake_reading){0};
  *used_bytes = reading.used_bytes;
  *peak_bytes = reading.peak_bytes;
  *driver_calls = reading.memory_calls;
  return 0;
}
