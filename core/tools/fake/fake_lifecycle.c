/* Creating and destroying a fake GPU. */
#include <stdlib.h>
#include <unistd.h>

#include "tools/fake/fake_state.h"

mp_fake *mp_fake_create(const mp_fake_options *options) {
  mp_fake *fake = fake_check_alloc(calloc(1, sizeof *fake));
  fake->options = *options;
  if (!options->granularity) fake->options.granularity = MP_SEGMENT_UNIT;
  if (!options->host_bytes) fake->options.host_bytes = (size_t)1 << 40;
  fake->process = getpid();
  if (!options->card_serial) fake->options.card_serial = (uint64_t)fake->process;
  fake->driver.device_count = options->devices;
  pthread_mutex_init(&fake->mutex, NULL);
  pthread_cond_init(&fake->changed, NULL);
  fake_memory_init(fake);
  fake_backups_init(fake);
  fake_events_init(fake);
  return fake;
}

void mp_fake_destroy(mp_fake *fake) {
  fake_streams_destroy(fake);
  fake_owners_destroy(fake);
  fake_backups_destroy(fake);
  fake_memory_destroy(fake);
  pthread_cond_destroy(&fake->changed);
  pthread_mutex_destroy(&fake->mutex);
  free(fake);
}

mp_driver *mp_fake_driver(mp_fake *fake) { return &fake->driver; }
