/* Splitting a device's memory into parts, and naming the one that is to blame. */
#include "history/diagnosis.h"

const char *const mp_part_names[] = {"live",          "rounding",      "pending",   "split",
                                     "other_streams", "private_pools", "releasable"};
const char *const mp_cause_names[] = {"fragmentation", "other_streams", "pending", "private_pools",
                                      "live",          "limit",         "foreign"};

/* Shares of the room that the allocator has. */
enum { SLIGHT_DIVISOR = 100, LARGE_DIVISOR = 10 };

static void divide(mp_oom_info *oom, size_t size, mp_part part, size_t bytes, mp_part rest) {
  oom->parts[part] += mp_min(bytes, size);
  oom->parts[rest] += mp_excess(size, bytes);
}

void mp_add_to_parts(mp_oom_info *oom, const moonpool_block *block, size_t releasable) {
  if (block->state == MOONPOOL_LIVE) {
    divide(oom, block->size, MP_PART_LIVE, block->requested, MP_PART_ROUNDING);
  } else if (block->state == MOONPOOL_PENDING) {
    oom->parts[MP_PART_PENDING] += block->size;
  } else if (block->pool && block->pool != oom->pool) {
    oom->parts[MP_PART_PRIVATE_POOLS] += block->size;
  } else if (block->pool == oom->pool && (uintptr_t)block->stream != oom->stream) {
    oom->parts[MP_PART_OTHER_STREAMS] += block->size;
  } else {
    divide(oom, block->size, MP_PART_RELEASABLE, releasable, MP_PART_SPLIT);
  }
}

/* A full card always has some idle bytes, and CUDA's own, that would have served the last request. Such bytes are to
 * blame only if the step would have finished with them, and a leak has not taken more. Where the rest of the step is
 * unknown, idle bytes must be a large share instead, and so must foreign ones beside a spike. */
static bool is_to_blame(const mp_oom_info *oom, const mp_diagnosis *found, size_t room, size_t capacity,
                        size_t step_need) {
  bool is_foreign = found->cause == MP_CAUSE_FOREIGN;
  size_t reserved = 0;
  for (mp_part part = 0; part < MP_PARTS; part++) reserved += oom->parts[part];
  size_t unreserved = mp_excess(room, reserved); /* If the request would have fitted there, its segment did not. */
  size_t bytes =
      is_foreign ? found->foreign : reserved - oom->parts[MP_PART_LIVE] + (oom->size <= unreserved ? unreserved : 0);
  if (mp_max(step_need, oom->update_need) > (is_foreign ? capacity : room)) return false;
  if (oom->trend.pattern == MP_PATTERN_GROWTH && oom->trend.growth > bytes) return false;
  bool must_be_large = is_foreign ? oom->trend.pattern == MP_PATTERN_SPIKE : !step_need;
  return bytes >= room / (must_be_large ? LARGE_DIVISOR : SLIGHT_DIVISOR);
}

mp_diagnosis mp_diagnose(const mp_oom_info *oom, size_t capacity, size_t step_need) {
  const size_t *parts = oom->parts;
  const size_t idle[] = {[MP_CAUSE_FRAGMENTATION] = parts[MP_PART_SPLIT] + parts[MP_PART_ROUNDING],
                         [MP_CAUSE_OTHER_STREAMS] = parts[MP_PART_OTHER_STREAMS],
                         [MP_CAUSE_PENDING] = parts[MP_PART_PENDING],
                         [MP_CAUSE_PRIVATE_POOLS] = parts[MP_PART_PRIVATE_POOLS]};
  mp_cause largest = MP_CAUSE_FRAGMENTATION;
  for (mp_cause cause = largest; cause < MP_COUNT(idle); cause++)
    largest = idle[cause] > idle[largest] ? cause : largest;

  size_t needed = parts[MP_PART_LIVE] + oom->size, ours = oom->free;
  for (mp_part part = 0; part < MP_PARTS; part++) ours += parts[part];
  size_t room = mp_min(ours, oom->limit);
  mp_diagnosis diagnosis = {largest, largest, idle[largest], mp_excess(needed, room), mp_excess(capacity, ours)};
  if (diagnosis.shortfall)
    diagnosis.cause = needed > capacity ? MP_CAUSE_LIVE : oom->limit <= ours ? MP_CAUSE_LIMIT : MP_CAUSE_FOREIGN;
  if (diagnosis.cause != MP_CAUSE_LIMIT && !is_to_blame(oom, &diagnosis, room, capacity, step_need))
    diagnosis.cause = MP_CAUSE_LIVE;
  return diagnosis;
}
