/* Two jobs that are each half-way up their peaks can wait only for each other. So a job that makes way stays at the end
 * of its step, where it holds least, until there is room for the whole of its next. */
#include "alloc/serve/turns.h"

#include <stdlib.h>

#include "alloc/serve/giving.h"
#include "alloc/serve/survey.h"

enum { NAP_US = 100, PAUSE_US = 10000 };
#define LINGER_NS 200000000

static bool is_wanted(mp_device *device) {
  const mp_dealings *dealings = &device->dealings;
  if (!dealings->wanted_until_ns) return false;
  int64_t now_ns = mp_now_ns();
  return now_ns < dealings->wanted_until_ns && now_ns >= dealings->rests_until_ns &&
         mp_standing_of(device, 0).spare >= dealings->wanted;
}

/* For one ask. */
static void linger(mp_device *device) {
  mp_dealings *dealings = &device->dealings;
  uint64_t answers = dealings->answers;
  int64_t end_ns = mp_now_ns() + LINGER_NS;
  while (dealings->answers == answers && mp_now_ns() < end_ns) mp_sleep_us(NAP_US);
  if (dealings->answers == answers && !mp_is_claimed(device)) dealings->rests_until_ns = end_ns + MP_REST_NS;
}

/* What the neighbours have been doing, and when each thing was last seen. */
typedef struct {
  size_t reserved, allocations;
  int64_t grew_ns, worked_ns;
} activity;

/* One that is about to be given memory, or has been out of turn for longer, counts as growing. */
static void watch_neighbours(mp_device *device, const mp_survey *survey, activity *seen) {
  mp_standing own = mp_standing_of(device, 0);
  size_t reserved = 0, allocations = 0;
  bool is_first = true;
  MP_EACH_JOB(job, survey) {
    const mp_standing *other = &job->standing;
    reserved += other->reserved;
    allocations += other->allocations;
    is_first &= !(other->short_since_ns && other->lacks <= own.spare);
    is_first &= !(other->yields_since_ns && other->yields_since_ns < own.yields_since_ns);
  }
  int64_t now_ns = mp_now_ns();
  if (!is_first || reserved > seen->reserved) seen->grew_ns = now_ns;
  if (allocations != seen->allocations) seen->worked_ns = now_ns;
  seen->reserved = reserved;
  seen->allocations = allocations;
}

/* The ranks of a job may make way a step apart. The later one then waits in a collective, and gives only once it is
 * quiet. A turn must outlast that, or two such jobs would do little but wait. */
static int64_t least_turn_ns(void) {
  const char *ranks = getenv("WORLD_SIZE");
  return ranks && strtol(ranks, NULL, 10) > 1 ? 3LL * MP_QUIET_NS : MP_QUIET_NS;
}

/* It ends early if this job's policy refuses an ask. */
static void await_turn(mp_device *device) {
  mp_dealings *dealings = &device->dealings;
  mp_interrupt_watch watch = {0};
  mp_begin_watch(&watch);
  int64_t now_ns = mp_now_ns(), end_ns = now_ns + 1000 * device->view.ask_wait_us, turn_ns = least_turn_ns();
  activity seen = {.grew_ns = now_ns, .worked_ns = now_ns};
  mp_survey survey;
  for (size_t lacks = 0; now_ns < end_ns && now_ns >= dealings->rests_until_ns && !mp_is_interrupted(&watch);) {
    mp_take_survey(device, (mp_survey_terms){lacks, true, (end_ns - now_ns) / 1000, &watch}, &survey);
    watch_neighbours(device, &survey, &seen);
    now_ns = mp_now_ns();
    bool is_due = now_ns - seen.grew_ns >= turn_ns;
    lacks = is_due ? mp_excess(dealings->step_need, survey.reserved + survey.free + survey.spare) : 0;
    if (!survey.count || (is_due && (!lacks || now_ns - seen.worked_ns >= MP_QUIET_NS))) break;
    mp_sleep_us(PAUSE_US);
  }
  mp_end_watch(&watch);
}

static void make_way(mp_device *device, bool takes_turns) {
  if (!is_wanted(device)) return;
  device->dealings.yields_since_ns = mp_now_ns();
  (takes_turns ? await_turn : linger)(device);
  device->dealings.wanted_until_ns = 0;
  device->dealings.worked_ns = device->dealings.step_began_ns = mp_now_ns();
  device->dealings.yields_since_ns = 0;
}

void mp_make_way_after_step(moonpool *allocator) {
  MP_EACH_DEVICE (device, allocator) make_way(device, allocator->neighbours && device->view.ask_wait_us > 0);
}

void mp_make_way_after_offer(moonpool *allocator) {
  MP_EACH_DEVICE (device, allocator) make_way(device, false);
}
