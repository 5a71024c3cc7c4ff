/* A device's blocks and events at one moment, as plain arrays. */
#pragma once

#include "history/oom.h"
#include "history/ring.h"
#include "history/stacks.h"
#include "history/steps.h"

typedef enum { MP_COPY_IDLE, MP_COPY_LIVE, MP_COPY_PENDING, MP_COPY_LENT } mp_copy_state;

typedef struct {
  uintptr_t address, stream;
  size_t size, requested;
  mp_copy_state state;
  uint32_t stack;
  int kind; /* as the host has declared it, or 0 */
  const char *owner;
  size_t host_bytes;
} mp_block_copy;

/* A stitch appears only while a block uses it, and with that block's size. */
typedef enum { MP_COPY_PLAIN, MP_COPY_MAPPED, MP_COPY_STITCH } mp_copy_backing;

typedef struct {
  mp_copy_backing backing;
  uintptr_t address;
  size_t size, block_count; /* Its blocks follow those of the segment before. */
  uint64_t pool;
  bool small, asleep;
  uint32_t region; /* a label, or 0 */
} mp_segment_copy;

enum { MP_DECLARED_KINDS = MOONPOOL_COMMUNICATION + 1 }; /* with 0, which is none */

typedef struct {
  bool taken;
  uint32_t allocations; /* the device's count at the census, or in a copy, how many it has made since */
  const char *code;
  size_t expected[MP_DECLARED_KINDS];
} mp_census_facts;

typedef struct {
  mp_segment_copy *segments;
  mp_block_copy *blocks;
  mp_event *events;   /* with Unix microseconds for ticks */
  uintptr_t *streams; /* by an event's index */
  size_t segment_count, event_count;
  uint64_t dropped_events;
  mp_stacks stacks; /* without an index */
  mp_oom_info last_oom;
  mp_census_facts census;
  mp_step_log steps;
  size_t peak_live;
  int device;
  size_t capacity, limit;
  size_t host_limit; /* These three are what the marks of their kinds last said. */
  uint32_t phase;
  size_t max_split;
  bool plain;
} mp_copy;

void mp_copy_destroy(mp_copy *copy);
