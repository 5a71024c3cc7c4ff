/* Keeping the steps' records. */
#include "history/steps.h"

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
