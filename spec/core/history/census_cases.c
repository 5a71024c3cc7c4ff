/* The host's census, and the records of steps. */
#include "alloc/serve/allocator.h"
#include "spec/support/bed.h"

static testbed bed;
static moonpool_holding holdings[3];

static int set_census(size_t count) {
  return moonpool_set_census(bed.allocator, &(moonpool_census){sizeof(moonpool_census), holdings, count});
}

static const char *run_out(void) {
  void *block;
  EXPECT(moonpool_alloc(bed.allocator, 0, 4096 * MIB, NULL, &block) == MOONPOOL_ERROR_OOM);
  return moonpool_last_error();
}

CASE("a block keeps its first declared kind until it is freed, and the next block at its address has none") {
  bed = open_bed((mp_fake_options){0}, "default");
  void *weights = must_alloc(bed.allocator, 0, 60 * MIB, NULL), *state = must_alloc(bed.allocator, 0, 40 * MIB, NULL);
  holdings[0] = (moonpool_holding){weights, .kind = MOONPOOL_PARAMETERS};
  holdings[1] = (moonpool_holding){weights, .kind = MOONPOOL_GRADIENTS};
  holdings[2] = (moonpool_holding){state, .kind = MOONPOOL_OPTIMIZER};
  OK(set_census(3));
  EXPECT(strstr(run_out(), "Live: parameters 60.00 MiB, optimiser state 40.00 MiB."));
  OK(moonpool_free(bed.allocator, state));
  EXPECT(must_alloc(bed.allocator, 0, 40 * MIB, NULL) == state);
  EXPECT(strstr(run_out(), "Live: parameters 60.00 MiB, other tensors 40.00 MiB."));
  OK(set_census(0));
  EXPECT(!strstr(run_out(), "parameters"));
  holdings[0].kind = 0;
  EXPECT(set_census(1) == MOONPOOL_ERROR_MISUSE);
  close_bed(bed);
}

static const char *function;

static size_t in_function(void *unused, moonpool_frame *frames, size_t room) {
  frames[0] = (moonpool_frame){"train.py", function, 1};
  return 1;
}

static void alloc_in(const char *name, size_t size) {
  function = name;
  must_alloc(bed.allocator, 0, size, NULL);
}

CASE("an OOM's message tells blocks that are not declared by their stacks and their steps, again and again") {
  bed = open_bed((mp_fake_options){0}, "default");
  OK(moonpool_set_stack_source(bed.allocator, in_function, NULL));
  alloc_in("_init_group", 80 * MIB);
  OK(set_census(0));
  alloc_in("forward", 20 * MIB);
  OK(moonpool_step(bed.allocator));
  alloc_in("forward", 60 * MIB);
  alloc_in("forward", 60 * MIB);
  function = "backward";
  for (int time = 0; time < 2; time++) {
    EXPECT(strstr(run_out(), "It ran out in backward in step 2"));
    EXPECT(strstr(run_out(), "Live: activations 120.00 MiB, optimiser state 80.00 MiB, other tensors 20.00 MiB."));
  }
  OK(moonpool_step(bed.allocator));
  EXPECT(strstr(run_out(), "Live: other tensors 140.00 MiB, optimiser state 80.00 MiB."));
  close_bed(bed);
}

CASE("without Lua, an OOM's message is PyTorch's own sentences") {
  bed = open_bed((mp_fake_options){0}, NULL);
  EXPECT(!strcmp(run_out(),
                 "CUDA out of memory. Tried to allocate 4.00 GiB. GPU 0 has a total capacity of 1024.00 MiB of "
                 "which 1024.00 MiB is free. Of the allocated memory 0 bytes is allocated by moonpool, and 0 "
                 "bytes is reserved by moonpool but unallocated."));
  close_bed(bed);
}

CASE("the records of steps keep the first, the latest and the highest peak, however many steps there are") {
  static mp_step_log log;
  enum { STEPS = 1000000, TALL = 4321 };
  for (int64_t step = 1; step <= STEPS; step++) {
    mp_log_step(&log, step, 1000 * MIB, (step == TALL ? 1900 : 1500) * MIB);
    EXPECT(log.count <= MP_STEP_RECORDS);
  }
  EXPECT(log.records[0].step == 1 && log.records[log.count - 2].step == STEPS - 1);
  size_t peak = 0, swing = 0;
  for (size_t at = 0; at < log.count; at++) {
    peak = mp_max(peak, log.records[at].peak);
    swing = mp_max(swing, log.records[at].swing);
  }
  EXPECT(peak == 1900 * MIB && swing == 900 * MIB);
}
