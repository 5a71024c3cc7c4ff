/* Readings of a ledger. */
#include "alloc/base/ledger.h"

#include "support/error.h"

static size_t recent_peak(const mp_ledger *ledger) {
  return (size_t)ledger->stats.of[MP_BOTH].peak[MP_REQUESTED][MP_STEP_BYTES];
}

size_t mp_step_peak(const mp_ledger *ledger) { return mp_max(ledger->step_peak, recent_peak(ledger)); }

size_t mp_peak_live(const mp_ledger *ledger) { return mp_max(ledger->peak_live, mp_step_peak(ledger)); }

/* Ends one of the three spans that share the gauge, and gives its peak. */
static size_t end_span(mp_ledger *ledger, size_t *span_peak) {
  ledger->step_peak = mp_step_peak(ledger);
  ledger->tick_peak = mp_max(ledger->tick_peak, recent_peak(ledger));
  ledger->taken_peak = mp_max(ledger->taken_peak, recent_peak(ledger));
  mp_stats_reset_step_peak(&ledger->stats);
  size_t peak = *span_peak;
  *span_peak = 0;
  return peak;
}

void mp_begin_step(mp_ledger *ledger) {
  ledger->peak_live = mp_peak_live(ledger);
  end_span(ledger, &ledger->step_peak);
}

size_t mp_begin_tick(mp_ledger *ledger) { return end_span(ledger, &ledger->tick_peak); }

size_t mp_take_peak(mp_ledger *ledger) { return end_span(ledger, &ledger->taken_peak); }

int mp_require_context(const mp_ledger *ledger) {
  if (!ledger->lost[0]) return MOONPOOL_OK;
  return MP_FAIL(MOONPOOL_ERROR_STICKY, "device %d is unusable until the process restarts: %s", ledger->ordinal,
                 ledger->lost);
}
