/* An allocator on a fake GPU, for the cases that are linked with the core's internals. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "alloc/host.h"
#include "harness.h"
#include "script/script.h"
#include "support/clock.h"
#include "tools/fake/fake.h"

#define STREAM(n) ((void *)((uintptr_t)(n)*0x1000))

typedef struct {
  mp_fake *fake;
  moonpool *allocator;
} testbed;

/* Twenty frames, of which the first has a line that never repeats on its thread. */
static inline size_t varied_stack(void *unused, moonpool_frame *frames, size_t room) {
  static _Thread_local int64_t line;
  for (int i = 0; i < 20; i++) frames[i] = (moonpool_frame){"train.py", "step", i ? i : ++line};
  return 20;
}

static inline testbed open_bed(mp_fake_options options, const char *policy) {
  if (!options.devices) options.devices = 1;
  if (!options.capacity_bytes) options.capacity_bytes = 1024 * MIB;
  options.patience_us = 20000000;
  mp_fake *fake = mp_fake_create(&options);
  moonpool *allocator = mp_create(mp_fake_driver(fake));
  EXPECT(allocator);
  setenv("MOONPOOL_OUT", "none", 1);
  if (policy) OK(moonpool_load_policy(allocator, policy));
  return (testbed){fake, allocator};
}

static inline void expect_no_violation(mp_fake *fake) {
  char first[256];
  if (mp_fake_take_violations(fake, first, sizeof first)) fail_case(__FILE__, __LINE__, first);
}

/* The fake has reported something with these words, and is clean again. */
static inline bool reported(mp_fake *fake, const char *words) {
  char first[256];
  return mp_fake_take_violations(fake, first, sizeof first) && strstr(first, words);
}

static inline void close_bed(testbed bed) {
  OK(moonpool_check(bed.allocator));
  mp_destroy(bed.allocator);
  expect_no_violation(bed.fake);
  mp_fake_reading left = mp_fake_read(bed.fake, 0);
  EXPECT(left.used_bytes == 0 && left.host_bytes == 0 && left.events == 0 && left.reservations == 0);
  mp_fake_destroy(bed.fake);
}
