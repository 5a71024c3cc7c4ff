/* Splitting a device's memory into parts, and naming the one that is to blame. */
#include "history/diagnosis.h"

const char *const mp_part_names[] = {"live",          "rounding",      "pending",   "split",
                                     "other_streams", "private_pools", "releasable"};
const char *const mp_cause_names[] = {"fragmentation", "other_streams", "pending", "private_pools",
                                      "live",          "limit",         "foreign"};

enum { SLIGHT_DIVISOR = 100 };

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

mp_diagnosis mp_diagnose(const mp_oom_info *oom, size_t capacity) {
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
  mp_diagnosis diagnosis = {largest, largest, idle[largest], mp_excess(needed, mp_min(ours, oom->limit)),
                            mp_excess(capacity, ours)};
  if (diagnosis.shortfall)
    diagnosis.cause = needed > capacity ? MP_CAUSE_LIVE : oom->limit <= ours ? MP_CAUSE_LIMIT : MP_CAUSE_FOREIGN;

  /* A full card always has some idle bytes, and CUDA's own, that would have served the last request. They are not to
   * blame if they are that few, or fewer than what a leak or a spike has added. */
  size_t excuse = diagnosis.cause == MP_CAUSE_FOREIGN ? diagnosis.foreign : ours - oom->free - parts[MP_PART_LIVE];
  bool is_slight = excuse < mp_max(parts[MP_PART_LIVE] / SLIGHT_DIVISOR, mp_trend_bytes(&oom->trend));
  if (!diagnosis.shortfall && oom->update_need > mp_min(ours, oom->limit)) diagnosis.cause = MP_CAUSE_LIVE;
  if (is_slight && diagnosis.cause != MP_CAUSE_LIMIT && (diagnosis.shortfall || oom->size > oom->free))
    diagnosis.cause = MP_CAUSE_LIVE;
  return diagnosis;
}
