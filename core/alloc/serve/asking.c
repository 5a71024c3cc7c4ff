/* An ask goes in rounds. Each reads the neighbours' standings, and asks them only if they could spare enough together,
 * so that nobody loses a cache in vain. No job holds anything while it waits, so one that stops holds up no other. */
#include "alloc/serve/asking.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "alloc/serve/giving.h"
#include "alloc/serve/holders.h"
#include "alloc/serve/survey.h"
#include "support/error.h"

enum { PAUSE_US = 10000, LONGEST_PAUSE_US = 100000, MOST_FALSE_ALARMS = 3 };
#define OVERTIME_NS 5000000000 /* beyond the wait, for neighbours that are slow to answer */
#define HEAD_START_NS 50000000 /* for each that has been short for longer, and could be served too */
#define DEADLOCK_NS 1000000000
#define UNUSABLE_BYTES (64 * MP_MIB)
#define USUAL_CONTEXT_BYTES (1280 * MP_MIB) /* at most, where NVML does not tell */

static int64_t now_ns(const mp_asking *asking) {
  mp_neighbours *neighbours = asking->device->allocator->neighbours;
  return neighbours->now_ns(neighbours);
}

static int64_t deadline_ns(const mp_asking *asking) { return asking->since_ns + 1000 * asking->wait_us; }

static int64_t left_us(const mp_asking *asking) {
  return (int64_t)mp_excess((size_t)(deadline_ns(asking) + OVERTIME_NS), (size_t)now_ns(asking)) / 1000;
}

static void end_claims(mp_asking *asking) {
  mp_neighbours *neighbours = asking->device->allocator->neighbours;
  while (asking->claim_count) neighbours->end_claim(neighbours, asking->claims[--asking->claim_count]);
}

/* Of this job's threads that are short, the others see the one that has been so for longest. */
static void publish(const mp_asking *asking) {
  mp_dealings *dealings = &asking->device->dealings;
  int64_t shown_ns = dealings->short_since_ns;
  bool is_first = !shown_ns || asking->since_ns <= shown_ns;
  if (is_first && atomic_compare_exchange_strong(&dealings->short_since_ns, &shown_ns, asking->since_ns))
    dealings->lacks = asking->lacks;
}

static void withdraw(const mp_asking *asking) {
  atomic_compare_exchange_strong(&asking->device->dealings.short_since_ns, &(int64_t){asking->since_ns}, 0);
}

/* For the first half of its wait, a job lets its neighbours finish their steps. */
static bool is_patient(const mp_asking *asking) {
  int64_t policys_us = asking->device->view.ask_wait_us;
  return now_ns(asking) - asking->since_ns < 500 * (asking->wait_us > policys_us ? asking->wait_us : policys_us);
}

static bool is_older(const mp_asking *asking, const mp_standing *other) {
  return other->short_since_ns && other->short_since_ns < (uint64_t)asking->since_ns;
}

/* Those that have been short for longer, and lack no more than `bytes`. */
static size_t count_older(const mp_asking *asking, const mp_survey *s, size_t bytes) {
  size_t count = 0;
  for (size_t at = 0; at < s->count; at++)
    count += is_older(asking, &s->jobs[at].standing) && s->jobs[at].standing.lacks <= bytes;
  return count;
}

static bool has_claims(const mp_asking *asking, const mp_survey *s) {
  bool found = mp_is_claimed(asking->device);
  for (size_t at = 0; at < s->count; at++) found |= s->jobs[at].standing.is_claimed != 0;
  return found;
}

/* Jobs that each wait for another's live bytes would all fail at their deadlines. So the last to come fails first, if
 * its bytes would let another go on. `context` is what each job holds outside its allocator. */
static bool must_break_deadlock(const mp_asking *asking, const mp_survey *s, size_t context) {
  size_t stuck = s->reserved + context, least = SIZE_MAX;
  MP_EACH_JOB(job, s) {
    if (!job->standing.short_since_ns) continue;
    stuck += job->standing.reserved - job->standing.spare + context;
    least = mp_min(least, job->standing.lacks);
  }
  size_t may_come = mp_excess(asking->device->gpu.capacity, s->free + stuck);
  if (may_come >= mp_min(least, asking->lacks) || s->reserved + may_come < least) return false;
  MP_EACH_JOB(job, s) {
    const mp_standing *other = &job->standing;
    if (other->short_since_ns > (uint64_t)asking->since_ns &&
        other->reserved + may_come >= mp_min(least, asking->lacks))
      return false;
  }
  return true;
}

static mp_ask introduce(const mp_asking *asking) {
  moonpool *allocator = asking->device->allocator;
  mp_ask ask = {
      .waited_us = (now_ns(asking) - asking->since_ns) / 1000, .pid = getpid(), .is_patient = is_patient(asking)};
  const char *name = getenv("MOONPOOL_RUN_NAME");
  mp_spin_lock(&allocator->run_lock, MP_RUN_LOCK);
  snprintf(ask.run_name, sizeof ask.run_name, "%.63s", name && *name ? name : allocator->run.name);
  mp_spin_unlock(&allocator->run_lock, MP_RUN_LOCK);
  return ask;
}

typedef enum { LACKING, IN_LINE, REFUSED, SERVED } progress;

/* Each but the last gets half of the time that is left, so that a slow one leaves some for the rest. */
static progress ask_in_turn(mp_asking *asking, const mp_survey *s) {
  mp_neighbours *neighbours = asking->device->allocator->neighbours;
  mp_ask ask = introduce(asking);
  ask.bytes = asking->lacks;
  ask.elsewhere = s->spare;
  for (const mp_neighbour *job = s->jobs; ask.bytes && ask.elsewhere >= ask.bytes; job++) {
    if (!job->standing.spare) continue;
    ask.elsewhere -= job->standing.spare;
    ask.timeout_us = (int64_t)mp_min((size_t)left_us(asking), OVERTIME_NS / 1000) / (ask.elsewhere ? 2 : 1);
    int *claim = &asking->claims[asking->claim_count];
    mp_given given = neighbours->ask(neighbours, job->pid, &asking->device->gpu.card, &ask, &asking->watch, claim);
    asking->claim_count += given.bytes > 0;
    if (given.is_busy && !given.bytes) return IN_LINE;
    ask.bytes = mp_excess(ask.bytes, given.bytes);
  }
  return ask.bytes ? REFUSED : SERVED;
}

/* What each job is taken to hold outside its allocator. */
static size_t context_bytes(mp_device *device, const mp_survey *s) {
  mp_holders holders = mp_recall_holders(device, mp_excess(device->gpu.capacity, s->free + s->reserved));
  return holders.outside || holders.count ? holders.outside : USUAL_CONTEXT_BYTES;
}

static bool is_optional(const mp_device *device) {
  const moonpool_host *host = &device->allocator->host;
  return host->is_optional && host->is_optional();
}

static bool take_rounds(mp_asking *asking, size_t bytes) {
  mp_device *device = asking->device;
  mp_neighbours *neighbours = device->allocator->neighbours;
  mp_survey s;
  size_t context = SIZE_MAX, first_live = SIZE_MAX, spare = 0;
  int64_t lacked_ns = now_ns(asking), unstuck_ns = lacked_ns; /* when that last held */
  while (left_us(asking) && !mp_is_interrupted(&asking->watch)) {
    size_t wanted = asking->wait_us ? mp_excess(asking->lacks, spare) : 0;
    mp_take_survey(device, (mp_survey_terms){wanted, is_patient(asking), left_us(asking), &asking->watch}, &s);
    asking->lacks = mp_excess(bytes, s.free);
    spare = s.spare;
    publish(asking);
    bool could_do = s.spare >= asking->lacks;
    if (!could_do) lacked_ns = now_ns(asking);
    int64_t turn_ns = lacked_ns + (int64_t)count_older(asking, &s, s.spare) * HEAD_START_NS;
    bool must_queue = has_claims(asking, &s) || (could_do && now_ns(asking) < turn_ns);
    progress round = must_queue ? IN_LINE : could_do ? ask_in_turn(asking, &s) : LACKING;
    if (round == SERVED) return true;
    end_claims(asking);
    if (round != IN_LINE) {
      if (now_ns(asking) >= deadline_ns(asking)) return false;
      if (context == SIZE_MAX && is_optional(device)) return false;
      if (context == SIZE_MAX) context = context_bytes(device, &s);
      if (bytes + s.reserved + context > device->gpu.capacity) return false; /* No neighbour's peak is in the way. */
      if (!must_break_deadlock(asking, &s, context)) unstuck_ns = now_ns(asking);
      if (now_ns(asking) - unstuck_ns > DEADLOCK_NS) return false;
      if (first_live != SIZE_MAX && s.live + MP_SEGMENT_UNIT <= first_live) return true; /* Another thread has freed. */
      first_live = first_live == SIZE_MAX ? s.live : first_live;
    }
    size_t pause_us = round == REFUSED ? LONGEST_PAUSE_US : PAUSE_US * (1 + count_older(asking, &s, SIZE_MAX));
    neighbours->pause(neighbours, (int64_t)mp_min(pause_us, LONGEST_PAUSE_US));
  }
  return false;
}

int mp_ask_neighbours(mp_asking *asking, size_t bytes) {
  MP_ASSERT(mp_holds_none_from(MP_OPEN_LOCK));
  mp_device *device = asking->device;
  asking->is_under_way = false;
  if (!device->allocator->neighbours || !device->gpu.card.uuid[0]) return MOONPOOL_OK;
  end_claims(asking);
  mp_begin_watch(&asking->watch);
  if (!asking->since_ns) asking->since_ns = now_ns(asking);
  /* Another process may have freed since the refusal. But the driver cannot give quite all that it says is free, and
   * what is refused beside far more than that is no shortage. */
  size_t free_bytes;
  if (MP_DRIVE(&device->gpu, available, &free_bytes)) free_bytes = 0;
  if (free_bytes >= bytes && ++asking->false_alarms > MOST_FALSE_ALARMS) {
    bytes += UNUSABLE_BYTES;
    if (free_bytes >= bytes) return MOONPOOL_OK;
  }
  asking->is_under_way = take_rounds(asking, bytes);
  if (!asking->is_under_way) end_claims(asking);
  if (!mp_is_interrupted(&asking->watch)) return MOONPOOL_OK;
  return MP_FAIL(MOONPOOL_ERROR_OOM,
                 "CUDA out of memory. The wait for other jobs to free %s of GPU %d was interrupted.",
                 mp_format_size(bytes).text, device->gpu.ordinal);
}

bool mp_plan_last_ask(mp_asking *asking) {
  int64_t wait_us = asking->device->view.ask_wait_us;
  if (wait_us < 0 || asking->has_had_last_ask) return false;
  asking->wait_us = wait_us;
  return asking->has_had_last_ask = asking->is_under_way = true;
}

void mp_end_asking(mp_asking *asking) {
  if (!asking->since_ns) return;
  withdraw(asking);
  end_claims(asking);
  mp_end_watch(&asking->watch);
}
