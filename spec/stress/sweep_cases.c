/* The fault sweep: fail the first call of some kind, then the second, and so on, once and then for good. */
#include <dirent.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>

#include "alloc/host.h"
#include "alloc/serve/allocator.h"
#include "faults.h"
#include "job.h"
#include "spec/support/harness.h"
#include "trial.h"

/* The whole sweep takes minutes. Unless SWEEP is "all", only the first few and a sample of the rest fail, of Lua's
 * allocations and of the driver's calls. The driver may still run out of memory at each, except under a sanitizer. */
enum { FIRST_FEW = 24, SAMPLE = 60 };

/* cjson loses its buffer if Lua runs out of memory while it decodes. */
// NOLINTNEXTLINE(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)
const char *__lsan_default_suppressions(void);
__attribute__((visibility("default"))) const char *__lsan_default_suppressions(void) { return "leak:strbuf_"; }

#define BY_DRIVER FAULT_KINDS

static struct {
  int kind; /* a fault_kind, or BY_DRIVER */
  mp_outcome outcome;
  uint64_t skip, times;
  uint64_t calls; /* that the last run made while it was armed */
} fault;

static struct {
  const char *policy;
  mp_fake_options device;
} setting;

static uint64_t driver_calls[MP_CALL_ANY + 1];

/* A refusal by the driver, or a list of idle memory cut short for want of host memory, may end in a true OOM. */
static void arm(void) {
  if (fault.kind == BY_DRIVER) {
    job.excused = fault.outcome == MP_DRIVER_STICKY ? ERROR_BIT(STICKY) : ERROR_BIT(DRIVER);
    if (fault.outcome == MP_DRIVER_NO_MEMORY) job.excused |= ERROR_BIT(OOM);
    mp_fake_fail(job.fake, MP_CALL_ANY, fault.outcome, fault.skip, fault.times);
  } else {
    job.excused = fault.kind == FAULT_FILE ? ERROR_BIT(FILE) : ERROR_BIT(HOST_MEMORY);
    fault_arm((fault_kind)fault.kind, fault.skip, fault.times);
  }
}

static void disarm(void) {
  mp_fake_fail(job.fake, MP_CALL_ANY, MP_DRIVER_OK, 0, 0);
  mp_fake_reading reading = mp_fake_read(job.fake, 0);
  for (int call = 0; call <= MP_CALL_ANY; call++) driver_calls[call] += reading.calls[call];
  fault.calls = fault.kind == BY_DRIVER ? reading.calls[MP_CALL_ANY] : fault_disarm((fault_kind)fault.kind);
  if (fault.outcome != MP_DRIVER_STICKY) job.excused = 0;
}

static bool is_faultless(void) { return fault.skip == UINT64_MAX; }

static void attempt(const char *what, void (*scenario)(void), uint64_t skip, uint64_t times) {
  fault.skip = skip;
  fault.times = times;
  trial_begin("%s under %s, where call %" PRIu64 " fails %s (outcome %d)\n", what, setting.policy, skip + 1,
              times == 1 ? "once" : "for good", fault.outcome);
  scenario();
}

static void sweep_over(const char *what, void (*scenario)(void), int kind, mp_outcome outcome) {
  fault.kind = kind;
  fault.outcome = outcome;
  attempt(what, scenario, UINT64_MAX, 1);
  const char *extent = getenv("SWEEP");
  uint64_t calls = fault.calls, runs = 0;
  bool is_long = kind == FAULT_LUA || (kind == BY_DRIVER && (SANITIZED || outcome != MP_DRIVER_NO_MEMORY));
  uint64_t stride = !is_long || (extent && !strcmp(extent, "all")) ? 1 : calls / SAMPLE + 1;
  EXPECT(calls > 0);
  for (uint64_t skip = 0; skip < calls; skip += skip < FIRST_FEW ? 1 : stride, runs++) {
    attempt(what, scenario, skip, 1);
    EXPECT(kind == FAULT_LUA || fault.calls > skip); /* Lua's count varies a little with its hashing. */
    if (outcome != MP_DRIVER_STICKY) attempt(what, scenario, skip, UINT64_MAX);
  }
  printf("%s under %s: failed %" PRIu64 " of %" PRIu64 " calls\n", what, setting.policy, runs, calls);
}

#define SWEEP(scenario, kind, outcome) sweep_over(#scenario, scenario, kind, outcome)

/* ---- A tour of the allocator ---- */

static size_t two_frames(void *unused, moonpool_frame *frames, size_t room) {
  frames[0] = (moonpool_frame){"train.py", "step", (int64_t)trial_steps};
  frames[1] = (moonpool_frame){"train.py", "main", 1};
  return 2;
}

static void ignore_oom(void *unused, int device, size_t request, size_t bound, size_t free_bytes) {}

static void stitch_and_share(void) {
  job_alloc(0, 0, 0, 1000);
  job_alloc(1, 0, 0, 40 * MIB);
  job_alloc(2, 0, 0, 20 * MIB);
  job_alloc(3, 0, 0, 20 * MIB);
  job_free(1);
  job_alloc(1, 0, 0, 60 * MIB); /* from the hole and a new page */
  job_enable_peer(0);
  job_free(1);
  job_alloc(1, 0, 0, 80 * MIB); /* the same stitch, made longer */
  job_use(1, 0, 1);
  job_use(2, 1, 0);
  job_free(1);
  job_free(2);
  job_did(moonpool_step(job.allocator), 0);
}

static void run_short(void) {
  job_did(moonpool_set_tag(job.allocator, "cache"), 0);
  job_alloc(1, 0, 2, 80 * MIB); /* It needs what is pending, and then what another stream has. */
  job_did(moonpool_set_tag(job.allocator, NULL), 0);
  job_free(1);
  job_require_plain(true);
  job_alloc(SLOTS - 1, 0, 0, 70 * MIB); /* It needs pages to be released. */
  job_require_plain(false);
  job_alloc(1, 0, 0, 70 * MIB); /* It needs the host's cache. */
  EXPECT(!is_faultless() || (job.blocks[1].address && !job.blocks[SLOTS - 1].address));
  size_t too_much = (strncmp(setting.policy, "spill", 5) ? 150 : 192) * MIB;
  EXPECT(!job_alloc(2, 0, 0, too_much) && !job_alloc(2, 0, 0, SIZE_MAX));
  job_free(1);
}

static void use_pools(void) {
  job_retain(0, 1);
  job_route(0, 1);
  job_capture(0, true);
  job_alloc(1, 0, CAPTURED_STREAM, 3 * MIB);
  job_use(3, 0, CAPTURED_STREAM);
  job_free(3);
  job_capture(0, false);
  job_retain(0, 2);
  job_configure(0, 2, false, true, true, false);
  job_route(0, 2);
  job_alloc(2, 0, 0, MIB);
  job_route(0, 0);
  job_free(2);
  job_release(0, 2);
}

/* On both devices, with a stitch, a graph's pool, and under `spill` a block that is partly in host pages. */
static void sleep_and_wake(void) {
  job_region(1);
  job_alloc(5, 0, 0, 40 * MIB);
  job_alloc(6, 0, 0, 20 * MIB);
  job_free(5);
  job_alloc(5, 0, 0, 60 * MIB);
  job_alloc(7, 1, 0, 100 * MIB);
  job_alloc(8, 1, 0, 70 * MIB);
  job_retain(0, 3);
  job_route(0, 3);
  job_alloc(9, 0, 0, MIB);
  job_route(0, 0);
  job_region(0);
  EXPECT(job_sleep(1, true, fault.skip % 16 == 0) || !is_faultless());
  job_free(6);
  job_alloc(6, 1, 0, 100 * MIB);
  EXPECT(!job_wake(1) || !is_faultless());
  job_free(6);
  EXPECT(job_wake(1) || !is_faultless());
  for (int slot = 5; slot <= 9; slot++) job_free(slot);
  job_release(0, 3);
}

static void tour(void) {
  if (fault.kind == FAULT_HOST) arm();
  bool began = job_begin(setting.device);
  if (began) {
    job_did(job_load_with_large_pages(setting.policy), 0);
    if (fault.kind != FAULT_HOST) arm();
    job_did(moonpool_set_stack_source(job.allocator, two_frames, NULL), 0);
    job_did(moonpool_attach_oom_observer(job.allocator, ignore_oom, NULL), 0);
    job_did(moonpool_set_phase(job.allocator, "forward"), 0);
    stitch_and_share();
    run_short();
    use_pools();
    sleep_and_wake();
    job_snapshot();
    job_did(moonpool_set_history(job.allocator, &(moonpool_history){sizeof(moonpool_history), 8, 2000}), 0);
    job_did(moonpool_empty_cache(job.allocator, 0), 0);
  }
  disarm();
  if (began && !job.excused) EXPECT(job_alloc(4, 0, 0, 10 * MIB)); /* It works again when the trouble is over. */
  job_end();
}

static void choose(const char *policy, bool old_driver) {
  setting.policy = policy;
  setting.device = (mp_fake_options){.devices = 2, .capacity_bytes = 150 * MIB, .lag = 100, .old_driver = old_driver};
}

static void sweep_driver(mp_outcome outcome) {
  choose("default:page=20MiB", false);
  SWEEP(tour, BY_DRIVER, outcome);
  choose("pytorch", true);
  SWEEP(tour, BY_DRIVER, outcome);
  choose("spill:budget=40MiB", false);
  SWEEP(tour, BY_DRIVER, outcome);
  for (int call = 0; call < MP_CALL_ANY; call++) {
    if (!driver_calls[call] && call != MP_CALL_EVENT_DESTROY) trial_fail("the tour leaves out", mp_call_names[call]);
  }
}

CASE("any driver call may fail") { sweep_driver(MP_DRIVER_FAILED); }
CASE("any driver call may run out of memory") { sweep_driver(MP_DRIVER_NO_MEMORY); }
CASE("any driver call may be unsupported") { sweep_driver(MP_DRIVER_UNSUPPORTED); }
CASE("any driver call may lose the context, which is never taken for an OOM") { sweep_driver(MP_DRIVER_STICKY); }

static mp_outcome nothing_available(mp_driver *driver, int device, size_t *free_bytes) {
  *free_bytes = 0;
  return MP_DRIVER_OK;
}

/* The allocator then tries for the whole amount in one page, and releases that again. */
static void grow_on_a_card_that_seems_full(void) {
  job_begin(setting.device);
  mp_fake_driver(job.fake)->available = nothing_available;
  job_did(job_load(setting.policy, "none"), 0);
  arm();
  EXPECT(job_alloc(0, 0, 0, 60 * MIB) || !is_faultless());
  disarm();
  job_end();
}

CASE("a context that is lost in a trial for room is reported as lost") {
  choose("default:page=20MiB", false);
  SWEEP(grow_on_a_card_that_seems_full, BY_DRIVER, MP_DRIVER_STICKY);
}

static void ask_a_lost_device(void) {
  job_begin(setting.device);
  job.excused = ERROR_BIT(STICKY);
  mp_fake_fail(job.fake, MP_CALL_ALLOC, MP_DRIVER_STICKY, 0, 1);
  EXPECT(!job_alloc(0, 0, 0, MIB));
  arm();
  void *block;
  EXPECT(moonpool_alloc(job.allocator, 0, MIB, (void *)stream_handles[1], &block) == MOONPOOL_ERROR_STICKY);
  disarm();
  job_end();
}

CASE("a lost context is reported as lost even without host memory") {
  choose("no policy", false);
  SWEEP(ask_a_lost_device, FAULT_HOST, MP_DRIVER_OK);
}

CASE("any host allocation may fail") {
  choose("spill:budget=40MiB", false);
  SWEEP(tour, FAULT_HOST, MP_DRIVER_OK);
}

CASE("any Lua allocation in a hook may fail") {
  choose("leak_watch", false);
  SWEEP(tour, FAULT_LUA, MP_DRIVER_OK);
}

/* ---- Beside a neighbour ---- */

static void give_and_ask(void) {
  job_begin(setting.device);
  job_did(job_load(setting.policy, "none"), 0);
  job_region(1);
  job_alloc(0, 0, 0, 40 * MIB);
  job_region(0);
  job_alloc(1, 0, 0, 60 * MIB);
  job_use(1, 0, 1);
  job_free(1);
  arm();
  EXPECT(job_be_asked(0, 60 * MIB) == 60 * MIB || !is_faultless());
  EXPECT(job_offer(1, true, true) || !is_faultless());
  mp_fake_neighbour_hold(&job.neighbour, 0, 130 * MIB, 0, 50000000);
  EXPECT(job_wake(1) || !is_faultless());
  EXPECT(job_alloc(1, 0, 0, 80 * MIB) || !is_faultless());
  disarm();
  job_end();
}

CASE("any call may fail in giving to a neighbour, or in asking one") {
  choose("share:wait=1", false);
  SWEEP(give_and_ask, BY_DRIVER, MP_DRIVER_FAILED);
  SWEEP(give_and_ask, BY_DRIVER, MP_DRIVER_NO_MEMORY);
  SWEEP(give_and_ask, BY_DRIVER, MP_DRIVER_STICKY);
  SWEEP(give_and_ask, FAULT_HOST, MP_DRIVER_OK);
  SWEEP(give_and_ask, FAULT_LUA, MP_DRIVER_OK);
}

/* ---- Loading ---- */

static void reload(void) {
  job_begin(setting.device);
  arm();
  int status = job_load(setting.policy, "none");
  job_did(status, ERROR_BIT(POLICY));
  disarm();
  EXPECT(job_alloc(0, 0, 0, 3 * MIB));
  EXPECT(!status == !!job.allocator->policy.policy && (!status || !is_faultless()));
  EXPECT(stats_of(job.allocator, 0).reserved_bytes.all.current ==
         (int64_t)((status ? 4 : 20) * MIB)); /* the core's, or a page */
  job_end();
}

CASE("any Lua allocation in loading a policy may fail, and then the old one stays") {
  choose("default:page=20MiB", false);
  SWEEP(reload, FAULT_LUA, MP_DRIVER_OK);
}

/* ---- Files ---- */

static char folder[] = "/tmp/moonpool-sweep-XXXXXX";

static bool ends_with(const char *text, size_t size, const char *end) {
  return size >= strlen(end) && !memcmp(text + size - strlen(end), end, strlen(end));
}

/* zlib reads plain files too. */
static bool is_whole(const char *path) {
  static const char *const endings[][2] = {
      {".pickle", "u."}, {".json.gz", "}"}, {".jsonl", "}\n"}, {".svg", "</svg>\n"}};
  static char bytes[1 << 18];
  gzFile file = gzopen(path, "rb");
  int size = file ? gzread(file, bytes, sizeof bytes) : -1;
  EXPECT(size >= 0 && size < (int)sizeof bytes && gzclose(file) == Z_OK);
  for (size_t i = 0; i < MP_COUNT(endings); i++) {
    if (ends_with(path, strlen(path), endings[i][0])) return ends_with(bytes, (size_t)size, endings[i][1]);
  }
  return false;
}

/* Removes what was written, of which nothing may be a part or a temporary file, and counts it. */
static int collect_files(void) {
  int count = 0;
  DIR *listing = opendir("out");
  for (const struct dirent *entry; listing && (entry = readdir(listing));) {
    if (!strcmp(entry->d_name, ".") || !strcmp(entry->d_name, "..")) continue;
    char path[300];
    snprintf(path, sizeof path, "out/%s", entry->d_name);
    struct stat facts;
    bool no_lines = ends_with(path, strlen(path), ".jsonl") && !stat(path, &facts) && !facts.st_size;
    if (!no_lines && !is_whole(path)) trial_fail("a file is not whole", path);
    count += !no_lines;
    OK(unlink(path));
  }
  if (listing) EXPECT(!closedir(listing) && !rmdir("out"));
  return count;
}

static int count_descriptors(void) {
  int count = 0;
  DIR *listing = opendir("/proc/self/fd");
  EXPECT(listing);
  while (readdir(listing)) count++;
  closedir(listing);
  return count;
}

static void save_as(const char *path) {
  job_begin(setting.device);
  job_alloc(0, 0, 0, MIB);
  arm();
  bool saved = job_did(moonpool_save_snapshot(job.allocator, path), fault.kind == FAULT_LUA ? ERROR_BIT(FILE) : 0);
  disarm();
  int count = collect_files();
  EXPECT(saved ? count == 1 : !is_faultless() && (!count || fault.kind == FAULT_LUA));
  job_end();
}

static void save_pickle(void) { save_as("out/a.pickle"); }
static void save_gzip(void) { save_as("out/a.json.gz"); }

/* Whatever is not written is complained of. */
static void await_files(int expected) {
  mp_file_writer *writer = mp_writer_of(job.allocator);
  writer->drain(writer);
  disarm();
  int count = collect_files();
  REQUIRE(count == expected || (count < expected && job.complaints && !is_faultless()), "a file is missing in silence");
  job_end();
}

static void dump_an_oom(void) {
  job_begin(setting.device);
  job_did(job_load(setting.policy, "out"), 0);
  job_alloc(0, 0, 0, MIB);
  arm();
  void *block;
  int status = moonpool_alloc(job.allocator, 0, 200 * MIB, NULL, &block);
  EXPECT(status == MOONPOOL_ERROR_OOM || (fault.kind == FAULT_HOST && status == MOONPOOL_ERROR_HOST_MEMORY));
  const char *hint = strstr(moonpool_last_error(), "`moonpool why` on ");
  REQUIRE(hint ? is_whole(strchr(hint, '/')) : !is_faultless(), "the message names a dump exactly if there is one");
  await_files(status == MOONPOOL_ERROR_OOM ? 2 : 0);
}

static void append_a_line(void) {
  job_begin(setting.device);
  job_did(job_load(setting.policy, "out"), 0);
  job_alloc(0, 0, 0, MIB);
  arm();
  OK(moonpool_step(job.allocator));
  await_files(1);
}

static void sweep_files(fault_kind kind) {
  EXPECT(mkdtemp(folder) && !chdir(folder));
  int descriptors = count_descriptors();
  choose("no policy", false);
  SWEEP(save_pickle, kind, MP_DRIVER_OK);
  if (kind == FAULT_FILE) SWEEP(save_gzip, kind, MP_DRIVER_OK);
  choose("oom_observer:folder=,reports=[memory_flamegraph.svg]", false);
  SWEEP(dump_an_oom, kind, MP_DRIVER_OK);
  choose("memory_monitor:file=memory.jsonl", false);
  SWEEP(append_a_line, kind, MP_DRIVER_OK);
  EXPECT(count_descriptors() == descriptors && !rmdir(folder));
}

CASE("any call that writes a file may fail, and leaves a whole file or none") { sweep_files(FAULT_FILE); }
CASE("any host allocation on the way to a file may fail") { sweep_files(FAULT_HOST); }
CASE("any Lua allocation on the way to a file may fail") { sweep_files(FAULT_LUA); }
