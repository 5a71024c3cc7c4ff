/* A made-up job on one device of a fake GPU, for specs of the side that asks. Waiting for it takes no real time. */
#pragma once

#include "alloc/host.h"
#include "tools/fake/fake.h"

typedef struct {
  mp_neighbours neighbours; /* first */
  mp_fake *fake;
  int device;
  size_t live, idle;
  int64_t clock_ns, peak_ends_ns; /* Then its live bytes become idle. */
  bool refuses;
  int asks, claims; /* ever, and now */
} mp_fake_neighbour;

/* Both leave what it holds as the device's foreign bytes. At first that is nothing. */
void mp_fake_neighbour_init(mp_fake_neighbour *neighbour, mp_fake *fake);
void mp_fake_neighbour_hold(mp_fake_neighbour *neighbour, int device, size_t live, size_t idle, int64_t peak_ns);
