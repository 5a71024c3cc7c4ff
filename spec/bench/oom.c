/* How long an OOM holds the thread that fails, which waits for its dump. */
#include <unistd.h>

#include "quantile.h"
#include "spec/support/bed.h"

enum { JOBS = 5, LIVE_BLOCKS = 5000, SMALL_RING = 1600, FULL_RING = 1 << 17 };

static double ms_since(int64_t began_ns) { return (double)(mp_now_ns() - began_ns) / 1e6; }

/* Half of the events are allocations, and a tenth of the first of those stay live. */
static void fill_ring(moonpool *allocator, int device, int events) {
  for (int i = 0; i < events / 2; i++) {
    void *block = must_alloc(allocator, device, 512, NULL);
    if (i % 10 || i >= 10 * LIVE_BLOCKS) OK(moonpool_free(allocator, block));
  }
}

enum { STACKS = 2000, STACK_DEPTH = 40 };

static size_t one_of_many_stacks(void *unused, moonpool_frame *frames, size_t room) {
  static int calls;
  int line = calls++ % STACKS;
  for (int i = 0; i < STACK_DEPTH; i++) frames[i] = (moonpool_frame){"train.py", "step", i ? i : line};
  return STACK_DEPTH;
}

static double time_an_oom(moonpool *allocator) {
  void *block;
  int64_t began_ns = mp_now_ns();
  EXPECT(moonpool_alloc(allocator, 0, 2048 * MIB, NULL, &block) == MOONPOOL_ERROR_OOM);
  return ms_since(began_ns);
}

static void drop_line(void *unused, const char *line) {}

/* Each job's first dump stays, its second is the latest, and its third replaces that. */
static void report(int devices, int events) {
  double first_ms[JOBS], later_ms[JOBS];
  for (int job = 0; job < JOBS; job++) {
    testbed bed = open_bed((mp_fake_options){.devices = devices}, NULL);
    OK(mp_load_script(bed.allocator, &(mp_script_options){"oom_observer:folder=,filename=oom,burst=1,reports=",
                                                          .out = ".", .log = drop_line}));
    OK(moonpool_set_stack_source(bed.allocator, one_of_many_stacks, NULL));
    for (int device = 0; device < devices; device++) fill_ring(bed.allocator, device, events);
    first_ms[job] = time_an_oom(bed.allocator);
    time_an_oom(bed.allocator);
    later_ms[job] = time_an_oom(bed.allocator);
    close_bed(bed);
    OK(unlink("oom_snapshot.pickle") || unlink("oom_3_snapshot.pickle"));
  }
  double first = quantile(first_ms, JOBS, 0.5), later = quantile(later_ms, JOBS, 0.5);
  printf("| %d | %s | %.0f (%.0f) | %.0f (%.0f) |\n", devices, events > FULL_RING ? "full" : "small", first,
         first_ms[JOBS - 1], later, later_ms[JOBS - 1]);
}

CASE("oom") {
  char folder[] = "/tmp/moonpool-bench-XXXXXX";
  EXPECT(mkdtemp(folder) && !chdir(folder));
  printf("\nAn OOM holds its thread for this long: the median of %d jobs, and the longest.\n\n", JOBS);
  puts("| Devices | Rings | One of the first, ms | A later one, ms |\n| --- | --- | --- | --- |");
  report(1, SMALL_RING);
  report(1, 2 * FULL_RING);
  report(8, 2 * FULL_RING);
  OK(rmdir(folder));
}
