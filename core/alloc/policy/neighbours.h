/* A job's *neighbours* are the same user's other jobs on one of its cards. A later layer supplies the way to them. */
#pragma once

#include "device/driver.h"
#include "support/interrupts.h"

enum { MP_MOST_NEIGHBOURS = 64, MP_ASKER_CHARS = 64 };
#define MP_LONGEST_ASK_US 1000000000000

/* A job's state on one card. Its policy has no part in that. Each member is one number on the wire. */
typedef struct {
  uint64_t reserved, releasable;
  uint64_t spare;       /* the most that it could give, with its pending frees and the regions on offer */
  uint64_t for_step;    /* the part of that which the step under way is likely to need */
  uint64_t allocations; /* ever */
  uint64_t gives, capturing;
  uint64_t is_claimed;            /* It has given, and the asker has yet to take that. */
  uint64_t short_since_ns, lacks; /* of a request of its own that is asking; or 0 */
  uint64_t yields_since_ns;       /* while it makes way for others; or 0 */
} mp_standing;

typedef struct {
  int pid;
  bool has_answered;
  bool is_elsewhere; /* Its pid is another container's. */
  mp_standing standing;
} mp_neighbour;

typedef struct {
  size_t bytes;
  size_t elsewhere; /* what the neighbours that are yet to be asked could spare */
  int64_t waited_us, timeout_us;
  int pid;
  bool is_patient; /* It leaves the giver what its step needs. */
  char run_name[MP_ASKER_CHARS];
} mp_ask;

typedef struct {
  uint64_t bytes;
  uint64_t is_busy; /* with another's ask */
} mp_given;

/* Hold no lock for any of these. Those with a watch end early at Ctrl-C. */
typedef struct mp_neighbours mp_neighbours;
struct mp_neighbours {
  /* Lets others find this job on a card. */
  void (*join)(mp_neighbours *, const mp_card *);

  /* Gives their number. Unless `wanted` is 0, a job makes way once it could spare that many bytes more. */
  size_t (*find)(mp_neighbours *, const mp_card *, size_t wanted, int64_t timeout_us, const mp_interrupt_watch *,
                 mp_neighbour out[MP_MOST_NEIGHBOURS]);

  /* If any bytes are given, it sets a *claim*: the giver does not grow until that is ended. */
  mp_given (*ask)(mp_neighbours *, int pid, const mp_card *, const mp_ask *, const mp_interrupt_watch *, int *claim);
  void (*end_claim)(mp_neighbours *, int claim);

  /* Time, which for a spec's neighbours takes none. */
  int64_t (*now_ns)(mp_neighbours *);
  void (*pause)(mp_neighbours *, int64_t us);
};
