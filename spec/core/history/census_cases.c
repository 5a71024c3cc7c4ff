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

CASE("the records of steps keep the first, the latest and the highest peak, however many steps there are") {
  static mp_step_log log;
  enum { STEPS = 1000000, TALL = 4321 };
  for (int64_t step = 1; step <= STEPS; step++) {
    mp_log_step(&log, step, 1000 * MIB, (step == TALL ? 1900 : 1500) * MIB);
    EXPECT(log.count <= MP_STEP_RECORDS);
  }
  EXPECT(log.records[0].step == 1 && log.records[log.count - 2].step == STEPS - 1);
  EXPECT(mp_trend_of(log.records, log.count, 1900 * MIB, 0, 0).pattern == MP_PATTERN_STEADY);
  mp_trend trend = mp_trend_of(log.records, log.count, 2000 * MIB, 0, 0);
  EXPECT(trend.pattern == MP_PATTERN_SPIKE && trend.swing - trend.earlier_swing == 100 * MIB);
}

CASE("a floor that wavers is no growth, and one that creeps up is") {
  static mp_step_log wavering, creeping;
  for (size_t step = 1; step <= 5000; step++) {
    mp_log_step(&wavering, (int64_t)step, (1000 + step % 2 * 300) * MIB, 2000 * MIB);
    mp_log_step(&creeping, (int64_t)step, 1000 * MIB + step * 65536, 2000 * MIB + step * 65536);
  }
  EXPECT(mp_trend_of(wavering.records, wavering.count, 2000 * MIB, 0, 0).pattern == MP_PATTERN_STEADY);
  mp_trend trend = mp_trend_of(creeping.records, creeping.count, 2000 * MIB + 5001 * (size_t)65536, 0, 0);
  EXPECT(trend.pattern == MP_PATTERN_GROWTH && trend.growth == 4999 * (size_t)65536);
}
