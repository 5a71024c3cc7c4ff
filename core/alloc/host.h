/* All that the folders after core/alloc may see of the allocator, besides the public header. Hold none of its locks,
 * except where a function says that a hook may call it. */
#pragma once

#include <limits.h>

#include "alloc/api/arguments.h"
#include "alloc/policy/explainer.h"
#include "alloc/policy/file_writer.h"
#include "alloc/policy/hooks.h"
#include "alloc/serve/run.h"
#include "device/driver.h"
#include "history/copy.h"

/* ---- Its life ---- */

/* It starts with the core's own answers for a policy. NULL, with a message, on failure. */
moonpool *mp_create(mp_driver *driver);

/* Starts the thread for on_tick. The allocator must then never be destroyed. */
bool mp_start_ticks(moonpool *allocator);

/* In place of that thread: moves the run's clock on, and ticks if that is due. From then on nothing else moves the
 * clock. Gives the time until the next tick, or MP_FOREVER. */
int64_t mp_pass_time(moonpool *allocator, int64_t ns);

/* Tells the policy that the job is ending, and waits a while for its files. In the child of a fork it does nothing. */
void mp_finish(moonpool *allocator);

/* Waits for the devices and gives everything back, live blocks too. No other thread may be using the allocator. */
void mp_destroy(moonpool *allocator);

/* For the child of a fork: from now on `free` does nothing and all else fails, without touching a lock. */
void mp_abandon(moonpool *allocator);

/* ---- The policy ---- */

/* Puts a policy in charge, and destroys the old one. Each is told. */
void mp_set_policy(moonpool *allocator, mp_policy *policy);

/* Gives the policy in charge, or NULL. No hook runs, and no other policy takes over, until it is given back. */
mp_policy *mp_acquire_policy(moonpool *allocator);
void mp_release_policy(moonpool *allocator);

/* Gives the allocator a writer, unless it has one. Returns the one that it has. */
mp_file_writer *mp_install_writer(moonpool *allocator, mp_file_writer *writer);

/* Gives the allocator an explainer of OOMs. False if it has one already. */
bool mp_install_explainer(moonpool *allocator, mp_explainer *explainer);

/* Has the policy choose idle memory to give back. The device must be open. */
int mp_trim(moonpool *allocator, int device, size_t bytes);

/* ---- Sharing a card ---- */

/* Before any device is open. They must outlast the allocator. */
void mp_set_neighbours(moonpool *allocator, mp_neighbours *neighbours);

/* The open device that is this card, or -1. */
int mp_device_on(moonpool *allocator, const mp_card *card);

/* What a neighbour calls for, on an open device; see serve/giving.h. Only the second can take long. */
mp_standing mp_tell_standing(moonpool *allocator, int device, size_t wanted);
mp_given mp_answer_ask(moonpool *allocator, int device, const mp_ask *ask, int64_t *claim);
void mp_drop_claim(moonpool *allocator, int device, int64_t claim);

mp_card mp_card_of(moonpool *allocator, int device);
mp_holders mp_holders_of(moonpool *allocator, int device);

/* ---- Looking. A hook may call these. ---- */

int mp_device_count(const moonpool *allocator);

/* Whether the job has used the device. The functions below take only such a one: opening it is a driver call. */
bool mp_is_open(moonpool *allocator, int device);

#define MP_EACH_OPEN_DEVICE(device, allocator)                        \
  for (int device = 0; device < mp_device_count(allocator); device++) \
    if (mp_is_open(allocator, device))

mp_memory mp_memory_of(moonpool *allocator, int device);

/* Two of those figures, which cost no walk over the idle blocks. */
typedef struct {
  size_t reserved, live;
} mp_levels;
mp_levels mp_levels_of(moonpool *allocator, int device);

/* On success the copy must be destroyed. */
int mp_copy_of(moonpool *allocator, int device, bool with_events, mp_copy *out);

/* A live block's stack, innermost first. Gives its depth. */
size_t mp_stack_of(moonpool *allocator, int device, uintptr_t address, moonpool_frame frames[MP_STACK_DEPTH]);

/* Enters in the ring that a snapshot is being taken. */
void mp_log_snapshot(moonpool *allocator, int device);

/* The name of a phase, tag or region by its id, and that of the current phase. NULL for none, or for one that has been
 * forgotten. It is good until this thread asks for another. */
const char *mp_label_name(const moonpool *allocator, uint32_t number);
const char *mp_current_phase(const moonpool *allocator);

mp_run mp_run_of(moonpool *allocator);

/* Empty unless the host has set one. */
void mp_run_folder_of(moonpool *allocator, char folder[PATH_MAX]);

/* The most active bytes since the last call. */
size_t mp_take_tick_peak(moonpool *allocator, int device);

/* Whether the host has a metrics function. Only a hook may call it. */
bool mp_wants_metrics(moonpool *allocator);

/* Counts up from 0, for the names of files. */
uint64_t mp_next_sequence(moonpool *allocator);

/* NULL until one is installed. */
mp_file_writer *mp_writer_of(moonpool *allocator);

/* For a fake device that one thread drives: whether a lock is held under which no driver call may be made. */
bool mp_holds_inner_lock(moonpool *allocator);
