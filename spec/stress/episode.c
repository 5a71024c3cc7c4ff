/* One random job, on a random device and under random policies, all from a seed. */
#include "episode.h"

#include <stdio.h>

#include "alloc/api/lookup.h"
#include "alloc/host.h"
#include "alloc/serve/allocator.h"
#include "alloc/serve/collect.h"
#include "dice.h"
#include "faults.h"
#include "job.h"
#include "shipped.h"
#include "trial.h"
#include "wild.h"

enum { FAVOURITE_SIZES = 12 };

static struct {
  uint64_t dice;
  episode_totals *totals;
  size_t capacity, largest, favourites[FAVOURITE_SIZES];
  int slots, streams;
  uint64_t novelty; /* One size in this many is no favourite. */
  bool faulty;
  bool blameless; /* The policy is a shipped one, and no fault has been injected. */
  int64_t policy_faults;
  int device, stream, slot, pool; /* what the next operation works on */
} e;

static int below(int count) { return (int)roll(&e.dice, (uint64_t)count); }
static bool rarely(uint64_t count) { return one_in(&e.dice, count); }

/* ---- Policies ---- */

static void load_shipped(const char *policy) {
  int status = rarely(3) ? job_load(policy, "none") : job_load_with_large_pages(policy);
  e.blameless = job_did(status, 0) && !job.excused;
}

static void load_hostile(void) {
  char policy[64];
  snprintf(policy, sizeof policy, "spec/stress/hostile.lua:seed=%d", below(INT32_MAX));
  bool loaded = job_did(job_load(policy, "none"), ERROR_BIT(POLICY));
  e.totals->refused_policies += !loaded;
  e.blameless &= !loaded;
}

static void load(uint64_t choice) {
  e.totals->policies++;
  if (choice % 2 == 0) {
    load_shipped(shipped_policy(choice / 2 % shipped_count()));
    if (rarely(6)) load_shipped(rarely(3) ? "share:wait=0.1" : "spill");
  } else if (choice % 4 == 1) {
    load_hostile();
  } else {
    load_wild_policy(job.allocator, roll(&e.dice, UINT64_MAX));
    e.blameless = false;
  }
  e.policy_faults = job.allocator->policy.faults; /* The old policy's last word may have been one. */
}

static void reload(void) { load(roll(&e.dice, UINT32_MAX)); }

/* ---- Blocks ---- */

static size_t new_size(void) {
  if (rarely(4)) return 1 + roll(&e.dice, (size_t)1 << below(21));
  size_t size = 1 + roll(&e.dice, e.largest >> below(3));
  return rarely(3) ? mp_round_up(size, PICK(&e.dice, 512, MP_MIB, 2 * MP_MIB)) : size;
}

static size_t next_size(void) {
  if (rarely(1000)) return PICK(&e.dice, e.capacity, e.capacity + 1, MP_SIZE_MAX, MP_SIZE_MAX + 1, SIZE_MAX);
  size_t *favourite = &e.favourites[below(FAVOURITE_SIZES)];
  if (!rarely(e.novelty)) return *favourite;
  return *favourite =
             rarely(2) || *favourite > e.largest ? new_size() : *favourite + *favourite / 16; /* as a KV cache */
}

/* Or else an episode could spend itself on being refused. */
static void back_off(void) {
  e.largest = mp_max(e.largest - e.largest / 16, 8 * MP_MIB);
  for (int i = 0; i < FAVOURITE_SIZES; i++)
    e.favourites[i] = e.favourites[i] > e.largest ? new_size() : e.favourites[i];
  if (rarely(4)) mp_fake_set_foreign(job.fake, e.device, 0);
  if (rarely(4)) job_limit(e.device, SIZE_MAX);
  for (int slot = 0; slot < SLOTS; slot++) {
    if (rarely(3)) job_free(slot);
  }
}

static void alloc_or_free(void) {
  const job_block *block = &job.blocks[e.slot];
  if (block->address) {
    e.totals->pending_frees += block->users != 0;
    job_free(e.slot);
    return;
  }
  const mp_device *device = mp_device_at(job.allocator, (unsigned)e.device);
  uint64_t stitch_uses = device ? device->pools.default_pool.arena.stitch_uses : 0;
  int stream = job.devices[e.device].capturing && !rarely(4) ? CAPTURED_STREAM : e.stream;
  if (job_alloc(e.slot, e.device, stream, next_size())) {
    e.largest = mp_min(e.largest + e.largest / 2048, e.capacity);
  } else {
    back_off();
  }
  if (device) e.totals->stitched_blocks += device->pools.default_pool.arena.stitch_uses - stitch_uses;
}

static void use(void) { job_use(e.slot, rarely(4) ? e.device : job.blocks[e.slot].device, e.stream); }

static void note_idle(void *chosen, const moonpool_block *block) {
  if (block && block->state == MOONPOOL_IDLE && rarely(3)) *(moonpool_block *)chosen = *block;
}

static void place(void) {
  moonpool_block idle = {0};
  job_did(moonpool_walk(job.allocator, e.device, note_idle, &idle), 0);
  if (!idle.size || job.blocks[e.slot].address) return;
  size_t offset = roll(&e.dice, idle.size / 512) * 512;
  job_alloc_at(e.slot, &idle, offset, 1 + roll(&e.dice, idle.size - offset));
}

static void misuse(void) {
  char *address = job.blocks[e.slot].address;
  if (address && rarely(2)) {
    job_free(e.slot);
  } else {
    address += 256;
  }
  int status =
      rarely(2) ? moonpool_free(job.allocator, address) : moonpool_record_stream(job.allocator, address, 0, NULL);
  REQUIRE(status, "a pointer that is not live is taken for one that is");
  job_did(status, ERROR_BIT(MISUSE));
}

/* ---- Streams and the device ---- */

static void pass_time(void) {
  for (int launches = below(20); launches >= 0; launches--) mp_fake_launch(job.fake, e.device, 0, 0, 0);
  job_did(MOONPOOL_OK, 0);
}

static void change_pace(void) {
  job.patience = below(6);
  job_stall(e.device, e.stream, rarely(4));
  mp_fake_set_lag(job.fake, e.device, stream_handles[e.stream], PICK(&e.dice, 0, 3, 20, 60));
  mp_fake_delay_queries(job.fake, roll(&e.dice, 16));
  job_did(MOONPOOL_OK, 0);
}

static void declare_stream(void) {
  int kind = rarely(40) ? MOONPOOL_STREAM_VARIES : MOONPOOL_STREAM_LASTS;
  bool ends = stream_handles[e.stream] == MP_STREAM_PER_THREAD;
  job_did(moonpool_declare_stream(job.allocator, e.device, (void *)stream_handles[e.stream], kind),
          ends ? ERROR_BIT(MISUSE) : 0);
}

static void squeeze(void) {
  mp_fake_set_foreign(job.fake, e.device, rarely(4) ? roll(&e.dice, e.capacity / 2) : 0);
  job_limit(e.device, rarely(3) ? e.capacity - roll(&e.dice, e.capacity) / 2 : SIZE_MAX);
}

static void meet_neighbour(void) {
  if (rarely(2)) {
    job_be_asked(e.device, 1 + roll(&e.dice, e.capacity / 2));
    return;
  }
  mp_fake_neighbour_hold(&job.neighbour, e.device, roll(&e.dice, e.capacity / 4), roll(&e.dice, e.capacity / 2),
                         (int64_t)roll(&e.dice, 200000000));
  job.neighbour.refuses = rarely(8);
}

static void inject(void) {
  if (e.faulty) {
    uint64_t skip = roll(&e.dice, 12), times = PICK(&e.dice, 1, 1, 2, 30);
    mp_outcome outcome = (mp_outcome)PICK(&e.dice, MP_DRIVER_NO_MEMORY, MP_DRIVER_FAILED, MP_DRIVER_UNSUPPORTED);
    if (rarely(200)) outcome = MP_DRIVER_STICKY;
    if (rarely(3)) {
      fault_arm(FAULT_HOST, skip, times);
    } else {
      mp_fake_fail(job.fake, (mp_call)below(MP_CALL_ANY + 1), outcome, skip, times);
    }
    job.excused = ERROR_BIT(OOM) | ERROR_BIT(DRIVER) | ERROR_BIT(STICKY) | ERROR_BIT(HOST_MEMORY);
    e.blameless = false;
    e.totals->faults++;
  }
  job_did(MOONPOOL_OK, 0);
}

/* ---- Steering ---- */

static void step(void) { job_did(moonpool_step(job.allocator), 0); }
static void tick(void) {
  mp_pass_time(job.allocator, (int64_t)roll(&e.dice, 100) * 1000000000);
  job_did(MOONPOOL_OK, 0);
}
static void empty_cache(void) { job_did(moonpool_empty_cache(job.allocator, e.device), 0); }

static void trim(void) {
  mp_device *device;
  int status = mp_open(job.allocator, e.device, &device);
  job_did(status ? status : mp_trim_device(device, 1 + roll(&e.dice, e.capacity / 4)), 0);
}

static size_t random_stack(void *unused, moonpool_frame *frames, size_t room) {
  size_t depth = roll(&e.dice, 8);
  for (size_t i = 0; i < depth; i++) frames[i] = (moonpool_frame){"train.py", "step", below(3)};
  return depth;
}

static void set_history(void) {
  moonpool_history history = {sizeof history, roll(&e.dice, 300)};
  history.max_bytes = roll(&e.dice, 30000);
  history.stacks = below(MOONPOOL_STACKS_ALL + 1);
  job_did(moonpool_set_history(job.allocator, &history), 0);
  job_did(moonpool_set_stack_source(job.allocator, rarely(2) ? random_stack : NULL, NULL), 0);
}

static void change_setting(void) {
  switch (below(7)) {
    case 0:
      job_require_plain(rarely(8));
      job_did(moonpool_set_max_split(job.allocator, rarely(4) ? (size_t)20 << 20 : 0), 0);
      break;
    case 1:
      job_did(moonpool_set_phase(job.allocator, rarely(2) ? "forward" : NULL), 0);
      break;
    case 2:
      job_did(moonpool_set_tag(job.allocator, rarely(4) ? "cache" : NULL), 0);
      break;
    case 3:
      job_enable_peer(e.device);
      break;
    case 4:
      job_did((rarely(2) ? moonpool_reset_peak_stats : moonpool_reset_accumulated_stats)(job.allocator, e.device), 0);
      break;
    case 5:
      set_history();
      break;
    default:
      job_snapshot();
  }
}

static void take_census(void) {
  moonpool_holding holdings[SLOTS];
  for (int at = 0; at < SLOTS; at++) {
    const job_block *block = &job.blocks[below(SLOTS)];
    holdings[at] = (moonpool_holding){block->address, 1, "Linear", block->device, 1 + below(MOONPOOL_COMMUNICATION)};
  }
  job_did(moonpool_set_census(job.allocator, &(moonpool_census){sizeof(moonpool_census), holdings, SLOTS, "{}"}), 0);
}

/* ---- Pools and captures ---- */

static void change_pool(void) {
  int options = below(16);
  switch (below(5)) {
    case 0:
      job_retain(e.device, e.pool);
      if (options & 8) job_configure(e.device, e.pool, false, false, false, true);
      break;
    case 1:
      job_configure(e.device, e.pool, options & 1, options & 2, options & 4, options & 8);
      break;
    case 2:
      job_did(moonpool_pool_empty(job.allocator, e.device, (uint64_t)e.pool), 0);
      break;
    default:
      job_release(e.device, e.pool);
  }
}

static void enter_pool_or_capture(void) {
  bool captures = rarely(2);
  if (!captures || !rarely(4)) {
    if (!job.devices[e.device].pools[e.pool].references && !rarely(8)) job_retain(e.device, e.pool);
    job_route(e.device, e.pool);
  }
  if (captures) job_capture(e.device, true);
  e.totals->captures += captures;
}

/* ---- Regions ---- */

static void enter_region(void) { job_region(1 + below(REGIONS)); }

static void sleep_or_wake(void) {
  int region = 1 + below(REGIONS);
  if (rarely(8)) job_share(e.slot);
  if (job.is_asleep[region] == rarely(8)) {
    (rarely(3) ? job_offer : job_sleep)(region, !rarely(4), rarely(16));
  } else {
    job_wake(region);
  }
}

static void leave_pool_and_capture(void) {
  if (job.is_asleep[job.region] || rarely(8)) job_region(0);
  job_capture(e.device, false);
  job_route(e.device, 0);
}

/* ---- The episode ---- */

/* Each episode leaves out some that are not `always` there, which lets the others reach states that those would undo.
 */
static const struct {
  void (*run)(void);
  int weight;
  bool always;
} operations[] = {
    {alloc_or_free, 8000, true},
    {leave_pool_and_capture, 500, true},
    {reload, 2, true},
    {use, 700},
    {pass_time, 150},
    {step, 100},
    {tick, 20},
    {change_pace, 100},
    {change_setting, 80},
    {change_pool, 100},
    {enter_pool_or_capture, 40},
    {inject, 60},
    {trim, 30},
    {place, 30},
    {misuse, 20},
    {squeeze, 20},
    {meet_neighbour, 60},
    {declare_stream, 40},
    {empty_cache, 15},
    {take_census, 15},
    {enter_region, 80},
    {sleep_or_wake, 40},
};

static void operate(const int *weights, int total) {
  e.device = below(job.device_count);
  e.stream = below(e.streams);
  e.slot = SLOTS - 1 - below(e.slots);
  e.pool = 1 + below(POOLS);
  size_t at = 0;
  for (int left = below(total); left >= weights[at]; at++) left -= weights[at];
  operations[at].run();
  REQUIRE(!e.blameless || job.allocator->policy.faults == e.policy_faults, "a shipped policy has a fault");
}

static mp_fake_options choose_device(void) {
  mp_fake_options options = {.devices = rarely(5) ? 2 : 1, .queue_depth = 64};
  options.capacity_bytes = e.capacity = PICK(&e.dice, 200, 320, 511, 700, 1000) * MP_MIB;
  options.lag = PICK(&e.dice, 0, 5, 30);
  options.granularity = PICK(&e.dice, 2, 2, 2, 2, 2, 2, 1, 4) * MP_MIB;
  options.no_mapping = rarely(16);
  options.old_driver = rarely(8);
  options.no_host_pages = rarely(16);
  options.host_bytes = PICK(&e.dice, 100, 2000, 2000) * MP_MIB;
  return options;
}

/* Half the slots are full on average, so this goes from a roomy card to one that is often too small. */
static void choose_demand(void) {
  e.slots = (int)PICK(&e.dice, 6, 10, 16, 24, SLOTS);
  e.streams = (int)PICK(&e.dice, 1, 1, 2, 2, 3, STREAMS);
  e.largest = e.capacity / (size_t)e.slots * PICK(&e.dice, 2, 3, 4, 5);
  e.novelty = PICK(&e.dice, 2, 10, 10, 100, 100);
  e.faulty = rarely(4);
  for (int i = 0; i < FAVOURITE_SIZES; i++) e.favourites[i] = new_size();
}

void run_episode(uint64_t seed, uint64_t count, episode_totals *totals) {
  e = (__typeof__(e)){.dice = seed, .totals = totals};
  job_begin(choose_device());
  if (rarely(3)) job_set_host();
  choose_demand();
  int weights[MP_COUNT(operations)], total = 0;
  for (size_t at = 0; at < MP_COUNT(operations); at++)
    total += weights[at] = operations[at].always || !rarely(3) ? operations[at].weight : 0;
  load(seed);
  while (trial_steps < count) operate(weights, total);
  totals->operations += trial_steps;
  totals->policy_faults += (uint64_t)job.allocator->policy.faults;
  totals->driver_calls += mp_fake_read(job.fake, 0).calls[MP_CALL_ANY];
  totals->lost_contexts += job_lost_context(0) || job_lost_context(1);
  totals->ooms += job.ooms;
  totals->host_blocks += job.host_blocks;
  totals->slept_blocks += job.slept_blocks;
  totals->digest = totals->digest * MP_GOLDEN_RATIO + job.digest;
  job_end();
}
