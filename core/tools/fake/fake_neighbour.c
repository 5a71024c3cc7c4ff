/* It gives just what it is asked for. */
#include "tools/fake/fake_neighbour.h"

#include <stdlib.h>
#include <string.h>

enum { PID = 1 << 22 /* which Linux gives to no process */, DEVICE_DIGITS = 12 };

static void join(mp_neighbours *unused, const mp_card *card) {}

static size_t find(mp_neighbours *self, const mp_card *card, size_t wanted, int64_t timeout_us,
                   const mp_interrupt_watch *watch, mp_neighbour out[MP_MOST_NEIGHBOURS]) {
  mp_fake_neighbour *job = (mp_fake_neighbour *)self;
  job->clock_ns += 100000;
  if (job->clock_ns >= job->peak_ends_ns) job->idle += job->live, job->live = 0;
  *out = (mp_neighbour){PID, true, .standing = {job->live + job->idle, job->idle, job->idle, .gives = true}};
  long device = strtol(card->uuid + strlen(card->uuid) - DEVICE_DIGITS, NULL, 16);
  return device == job->device && job->live + job->idle;
}

static mp_given ask(mp_neighbours *self, int pid, const mp_card *card, const mp_ask *details,
                    const mp_interrupt_watch *watch, int *claim) {
  mp_fake_neighbour *job = (mp_fake_neighbour *)self;
  size_t bytes = job->refuses ? 0 : mp_min(job->idle, details->bytes);
  job->idle -= bytes;
  mp_fake_set_foreign(job->fake, job->device, job->live + job->idle);
  job->asks++;
  if (bytes) *claim = job->claims++;
  return (mp_given){bytes};
}

static void end_claim(mp_neighbours *self, int claim) { ((mp_fake_neighbour *)self)->claims--; }
static int64_t now_ns(mp_neighbours *self) { return ((mp_fake_neighbour *)self)->clock_ns; }
static void pause_for(mp_neighbours *self, int64_t us) { ((mp_fake_neighbour *)self)->clock_ns += 1000 * us; }

void mp_fake_neighbour_init(mp_fake_neighbour *neighbour, mp_fake *fake) {
  *neighbour = (mp_fake_neighbour){{join, find, ask, end_claim, now_ns, pause_for}, fake, .clock_ns = 1};
}

void mp_fake_neighbour_hold(mp_fake_neighbour *neighbour, int device, size_t live, size_t idle, int64_t peak_ns) {
  if (neighbour->live + neighbour->idle) mp_fake_set_foreign(neighbour->fake, neighbour->device, 0);
  neighbour->device = device;
  neighbour->live = live;
  neighbour->idle = idle;
  neighbour->peak_ends_ns = peak_ns == MP_FOREVER ? peak_ns : neighbour->clock_ns + peak_ns;
  mp_fake_set_foreign(neighbour->fake, device, live + idle);
}
