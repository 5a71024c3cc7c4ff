/* Keeping the steps' records, and comparing a step with them. */
#include "history/steps.h"

const char *const mp_pattern_names[] = {"first_step", "steady", "growth", "spike"};

/* A change below this share of what is needed is noise. */
enum { NOISE_DIVISOR = 200 };

/* Merges neighbours that together span few steps. Two of them always span more afterwards, so half the room is won. */
static void thin(mp_step_log *log) {
  mp_step_record *all = log->records;
  size_t kept = 2, old = log->count - MP_STEP_RECORDS / 4;
  int64_t span = (all[old - 1].step - all[0].step) / (MP_STEP_RECORDS / 8) + 1;
  for (size_t at = kept; at < log->count; at++) {
    mp_step_record record = all[at];
    if (at < old && record.step - all[kept - 2].step <= span) {
      kept--;
      record.peak = mp_max(record.peak, all[kept].peak);
      record.swing = mp_max(record.swing, all[kept].swing);
    }
    all[kept++] = record;
  }
  log->count = kept;
}

void mp_log_step(mp_step_log *log, int64_t step, size_t floor, size_t peak) {
  if (log->count && step <= log->records[log->count - 1].step) return; /* Two threads ended steps at once. */
  if (log->count == MP_STEP_RECORDS) thin(log);
  size_t swing = log->count ? mp_excess(peak, log->records[log->count - 1].floor) : 0;
  log->records[log->count++] = (mp_step_record){step, floor, peak, swing};
}

/* A floor holds the last batch's outputs, so it wavers. It has risen if it has stayed above the whole first half. */
static bool has_risen(const mp_step_record *records, size_t count, size_t noise) {
  const mp_step_record *last = &records[count - 1];
  int64_t half = records->step + (last->step - records->step - 1) / 2;
  size_t early = 0, late = count > 2 ? mp_min(last->floor, last[-1].floor) : last->floor;
  for (const mp_step_record *r = records; r < last && r->step <= half; r++) early = mp_max(early, r->floor);
  return count > 1 && late > early && last->floor - early > noise;
}

mp_trend mp_trend_of(const mp_step_record *records, size_t count, size_t needed, size_t made_once, size_t later_state) {
  if (!count) return (mp_trend){MP_PATTERN_FIRST_STEP};
  size_t floor = records[count - 1].floor, noise = needed / NOISE_DIVISOR;
  mp_trend trend = {MP_PATTERN_STEADY, records->step, mp_excess(floor, records->floor + later_state),
                    mp_excess(needed, floor)};
  /* The floor before the first record is not known, so its swing is a guess, for want of any other. */
  if (count == 1) trend.earlier_swing = mp_excess(records->peak, mp_excess(floor, made_once));
  for (size_t at = 1; at < count; at++) trend.earlier_swing = mp_max(trend.earlier_swing, records[at].swing);
  size_t spike = mp_excess(trend.swing, trend.earlier_swing);
  if (spike > noise) trend.pattern = MP_PATTERN_SPIKE;
  if (trend.growth > mp_max(spike, noise) && has_risen(records, count, noise)) trend.pattern = MP_PATTERN_GROWTH;
  return trend;
}
