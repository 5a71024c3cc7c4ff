/* One random job, on a random device and under random policies, all from a seed. */
#pragma once

#include <stdint.h>

typedef struct {
  uint64_t operations, policies, refused_policies, policy_faults, ooms, host_blocks, slept_blocks, stitched_blocks,
      pending_frees, captures;
  uint64_t driver_calls, faults, lost_contexts, digest;
} episode_totals;

/* Adds to the totals. Seeds that follow one another begin under each shipped policy in turn, and hostile ones between.
 */
void run_episode(uint64_t seed, uint64_t operations, episode_totals *totals);
