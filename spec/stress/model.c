/* main() for the model-based test. It runs from the project's top folder, and with no argument lists the policies. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "episode.h"
#include "shipped.h"
#include "trial.h"

enum { OPERATIONS_PER_REPORT = 10000000 };

#define SHOW(total) printf(#total " %" PRIu64 "\n", totals.total)

static bool read_number(const char *text, uint64_t *number) {
  char *end;
  *number = strtoull(text, &end, 10);
  return *text >= '0' && *text <= '9' && !*end;
}

int main(int argc, char **argv) {
  if (argc == 1) {
    for (size_t number = 0; number < shipped_count(); number++) puts(shipped_policy(number));
    return 0;
  }
  uint64_t first, episodes, operations;
  if (argc != 4 || !read_number(argv[1], &first) || !read_number(argv[2], &episodes) ||
      !read_number(argv[3], &operations)) {
    fprintf(stderr, "usage: %s FIRST_SEED EPISODES OPERATIONS_EACH\n", argv[0]);
    return 2;
  }
  episode_totals totals = {0};
  for (uint64_t seed = first; seed - first < episodes; seed++) {
    uint64_t reports = totals.operations / OPERATIONS_PER_REPORT;
    trial_begin("seed %" PRIu64 ". To repeat it: %s %" PRIu64 " 1 %" PRIu64 "\n", seed, argv[0], seed, operations);
    run_episode(seed, operations, &totals);
    if (totals.operations / OPERATIONS_PER_REPORT > reports)
      fprintf(stderr, "%" PRIu64 " operations, to seed %" PRIu64 "\n", totals.operations, seed);
  }
  SHOW(operations), SHOW(policies), SHOW(refused_policies), SHOW(policy_faults), SHOW(ooms), SHOW(stitched_blocks);
  SHOW(pending_frees), SHOW(captures), SHOW(driver_calls), SHOW(faults), SHOW(lost_contexts), SHOW(host_blocks),
      SHOW(slept_blocks), SHOW(digest);
  return 0;
}
