/* A copy's events as the entries of a trace in PyTorch's snapshots. */
#pragma once

#include "history/copy.h"

enum { MP_ACTIONS = MP_EVENT_WAKE + 1 };

extern const char *const mp_action_names[MP_ACTIONS];

typedef struct {
  mp_action action;
  uint64_t address; /* An OOM's is its "device_free". */
  uint64_t size, stream, time_us;
  bool has_frames;
  uint32_t stack;
} mp_entry;

/* 0 for an event that PyTorch's traces lack. */
static inline size_t mp_count_entries(const mp_event *event) {
  return event->action == MP_EVENT_FREE ? 2 : event->action <= MP_EVENT_ALIAS_UNMAP;
}

/* `part` is less than that count. */
mp_entry mp_entry_of(const mp_copy *copy, const mp_event *event, size_t part);
