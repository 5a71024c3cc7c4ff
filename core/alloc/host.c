/* The allocator as the folders after core/alloc see it: its life, its policy, and readings. */
#include "alloc/host.h"

#include <stdlib.h>

#include "alloc/policy/labels.h"
#include "alloc/policy/observers.h"
#include "alloc/policy/usage.h"
#include "alloc/serve/collect.h"
#include "alloc/serve/copy.h"
#include "alloc/serve/giving.h"
#include "alloc/serve/holders.h"
#include "alloc/serve/notify.h"
#include "alloc/serve/ticker.h"
#include "support/error.h"

/* ---- Its life ---- */

moonpool *mp_create(mp_driver *driver) {
  moonpool *allocator = calloc(1, sizeof *allocator);
  if (!allocator) return MP_FAIL(NULL, "out of host memory");
  allocator->driver = driver;
  allocator->history.bounds = MP_DEFAULT_HISTORY;
  allocator->run.started_unix_ns = mp_clock_ns(CLOCK_REALTIME);
  pthread_mutex_init(&allocator->sleep_lock, NULL);
  pthread_mutex_init(&allocator->open_lock, NULL);
  pthread_mutex_init(&allocator->policy.lock, NULL);
  pthread_mutex_init(&allocator->policy.names.lock, NULL);
  allocator->ticker = (mp_ticker){PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER};
  return allocator;
}

bool mp_start_ticks(moonpool *allocator) { return mp_ticker_start(allocator); }

int64_t mp_pass_time(moonpool *allocator, int64_t ns) {
  allocator->spec_clock_ns = mp_run_clock_ns(allocator) + ns;
  int64_t due_ns = mp_ticker_tick(allocator);
  return due_ns == MP_FOREVER ? due_ns : due_ns - allocator->spec_clock_ns;
}

void mp_finish(moonpool *allocator) {
  if (allocator->forked) return;
  mp_ticker_stop(&allocator->ticker);
  mp_notify(allocator, &(mp_notice){MP_ON_EXIT});
  mp_file_writer *writer = allocator->file_writer;
  if (writer) writer->drain(writer);
}

void mp_destroy(moonpool *allocator) {
  mp_file_writer *writer = allocator->file_writer;
  if (writer) writer->destroy(writer);
  mp_explainer *explainer = allocator->explainer;
  if (explainer) explainer->destroy(explainer);
  MP_EACH_DEVICE (device, allocator) MP_DRIVE(&device->gpu, synchronize);
  MP_EACH_DEVICE (device, allocator) mp_close_streams(device);
  MP_EACH_OPEN_DEVICE (ordinal, allocator) mp_close_device(allocator->devices[ordinal]);
  mp_policy *policy = allocator->policy.policy;
  if (policy) policy->destroy(policy);
  mp_labels_destroy(&allocator->policy);
  pthread_mutex_destroy(&allocator->policy.lock);
  pthread_mutex_destroy(&allocator->open_lock);
  pthread_mutex_destroy(&allocator->sleep_lock);
  pthread_mutex_destroy(&allocator->ticker.mutex);
  pthread_cond_destroy(&allocator->ticker.changed);
  free(allocator);
}

void mp_abandon(moonpool *allocator) {
  allocator->forked = allocator->policy.abandoned = allocator->policy.names.abandoned = true;
  for (int ordinal = 0; ordinal < MP_MAX_DEVICES; ordinal++) allocator->devices[ordinal] = NULL;
}

/* ---- The policy ---- */

void mp_set_policy(moonpool *allocator, mp_policy *policy) {
  mp_deferred_work of_old, of_new;
  mp_swap_policy(&allocator->policy, policy, &of_old, &of_new);
  mp_do_deferred_work(allocator, &of_old, NULL);
  mp_do_deferred_work(allocator, &of_new, NULL);
  mp_ticker_reschedule(&allocator->ticker);
}

mp_policy *mp_acquire_policy(moonpool *allocator) { return mp_lock_policy(&allocator->policy); }

void mp_release_policy(moonpool *allocator) { mp_unlock_policy(&allocator->policy); }

mp_file_writer *mp_install_writer(moonpool *allocator, mp_file_writer *writer) {
  mp_file_writer *existing = NULL;
  return atomic_compare_exchange_strong(&allocator->file_writer, &existing, writer) ? writer : existing;
}

bool mp_install_explainer(moonpool *allocator, mp_explainer *explainer) {
  return atomic_compare_exchange_strong(&allocator->explainer, &(mp_explainer *){NULL}, explainer);
}

int mp_trim(moonpool *allocator, int ordinal, size_t bytes) {
  return mp_trim_device(allocator->devices[ordinal], bytes);
}

/* ---- Sharing a card ---- */

void mp_set_neighbours(moonpool *allocator, mp_neighbours *neighbours) { allocator->neighbours = neighbours; }

int mp_device_on(moonpool *allocator, const mp_card *card) {
  MP_EACH_DEVICE (device, allocator) {
    if (card->uuid[0] && !strcmp(device->gpu.card.uuid, card->uuid)) return device->gpu.ordinal;
  }
  return -1;
}

mp_standing mp_tell_standing(moonpool *allocator, int ordinal, size_t wanted) {
  return mp_standing_of(allocator->devices[ordinal], wanted);
}

mp_given mp_answer_ask(moonpool *allocator, int ordinal, const mp_ask *ask, int64_t *claim) {
  return mp_give(allocator->devices[ordinal], ask, claim);
}

void mp_drop_claim(moonpool *allocator, int ordinal, int64_t claim) {
  mp_end_claim(allocator->devices[ordinal], claim);
}

mp_card mp_card_of(moonpool *allocator, int ordinal) { return mp_device_at(allocator, (unsigned)ordinal)->gpu.card; }

mp_holders mp_holders_of(moonpool *allocator, int ordinal) { return mp_find_holders(allocator->devices[ordinal]); }

/* ---- Looking ---- */

int mp_device_count(const moonpool *allocator) { return allocator->driver->device_count; }

bool mp_is_open(moonpool *allocator, int ordinal) {
  return (unsigned)ordinal < MP_MAX_DEVICES && mp_device_at(allocator, (unsigned)ordinal);
}

mp_memory mp_memory_of(moonpool *allocator, int ordinal) {
  mp_device *device = allocator->devices[ordinal];
  mp_lock(&device->cache);
  mp_memory memory = mp_usage(&device->view);
  mp_unlock(&device->cache);
  return memory;
}

mp_levels mp_levels_of(moonpool *allocator, int ordinal) {
  mp_device *device = allocator->devices[ordinal];
  mp_lock(&device->cache);
  mp_levels levels = {mp_reserved_bytes(&device->cache.ledger), mp_live_bytes(&device->streams)};
  mp_unlock(&device->cache);
  return levels;
}

int mp_copy_of(moonpool *allocator, int ordinal, bool with_events, mp_copy *out) {
  return mp_copy_device(allocator->devices[ordinal], with_events, out);
}

size_t mp_stack_of(moonpool *allocator, int ordinal, uintptr_t address, moonpool_frame frames[MP_STACK_DEPTH]) {
  mp_device *device = allocator->devices[ordinal];
  const mp_stacks *stacks = &device->attribution.stacks;
  mp_lock(&device->cache);
  const mp_block *block = *mp_find_live(&device->cache.table, address);
  mp_stack stack = block && block->stack ? stacks->list.items[block->stack - 1] : (mp_stack){0};
  if (stack.depth) memcpy(frames, stacks->frames.items + stack.first, stack.depth * sizeof *frames);
  mp_unlock(&device->cache);
  return stack.depth;
}

void mp_log_snapshot(moonpool *allocator, int ordinal) {
  mp_device *device = allocator->devices[ordinal];
  mp_lock(&device->cache);
  mp_ring_push(&device->cache.ledger.ring, MP_EVENT_SNAPSHOT, 0,
               mp_current_bytes(&device->cache.ledger.stats, MP_ACTIVE), 0);
  mp_unlock(&device->cache);
}

const char *mp_label_name(const moonpool *allocator, uint32_t number) {
  return mp_read_name((mp_names *)&allocator->policy.names, number);
}

const char *mp_current_phase(const moonpool *allocator) { return mp_label_name(allocator, allocator->policy.phase); }

mp_run mp_run_of(moonpool *allocator) {
  mp_spin_lock(&allocator->run_lock, MP_RUN_LOCK);
  mp_run run = allocator->run;
  mp_spin_unlock(&allocator->run_lock, MP_RUN_LOCK);
  run.clock_ns = mp_run_clock_ns(allocator);
  return run;
}

void mp_run_folder_of(moonpool *allocator, char folder[PATH_MAX]) {
  mp_spin_lock(&allocator->run_lock, MP_RUN_LOCK);
  memcpy(folder, allocator->run_folder, strlen(allocator->run_folder) + 1);
  mp_spin_unlock(&allocator->run_lock, MP_RUN_LOCK);
}

size_t mp_take_tick_peak(moonpool *allocator, int ordinal) {
  mp_device *device = allocator->devices[ordinal];
  mp_lock(&device->cache);
  size_t peak = mp_begin_tick(&device->cache.ledger);
  mp_unlock(&device->cache);
  return peak;
}

bool mp_wants_metrics(moonpool *allocator) { return allocator->policy.callbacks.metrics; }

uint64_t mp_next_sequence(moonpool *allocator) { return allocator->sequence++; }

mp_file_writer *mp_writer_of(moonpool *allocator) { return allocator->file_writer; }

bool mp_holds_inner_lock(moonpool *allocator) {
  if (pthread_mutex_trylock(&allocator->policy.lock)) return true;
  pthread_mutex_unlock(&allocator->policy.lock);
  MP_EACH_DEVICE (device, allocator) {
    if (device->cache.lock) return true;
  }
  return false;
}
