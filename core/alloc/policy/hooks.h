/* The questions that the allocator asks of a policy, as a table of C functions. */
#pragma once

#include "alloc/base/request.h"
#include "alloc/policy/file_writer.h"
#include "alloc/policy/neighbours.h"
#include "moonpool.h"
#include "support/error.h"

typedef struct {
  size_t size;
  size_t rounded; /* 0 until `round` has answered */
  int device;
  uintptr_t stream;
  uint64_t pool;
  uint32_t phase, tag; /* the ids of their names, or 0 */
} mp_request;

typedef struct {
  size_t max_block, min_remainder;
  bool plain, on_host;
} mp_split;

/* One device's memory at one moment, in bytes. */
typedef struct {
  int device;
  size_t capacity, limit;            /* SIZE_MAX for no limit */
  size_t reserved, idle, releasable; /* on the device itself */
  size_t live, pending;
  size_t host_live, asleep_live; /* in the blocks of those two */
  size_t peak_live, step_peak;   /* ever, and since the last step */
  size_t allocated, stitched;    /* ever */
  size_t allocations, borrows;   /* ever, as numbers */
  uint32_t phase;                /* the id of its name, or 0 */
} mp_memory;

typedef struct {
  mp_memory memory;
  const mp_request *request;
  int attempt;
  bool plain;        /* only a plain segment will do */
  size_t open_end;   /* idle bytes that new pages would follow */
  size_t borrowable; /* idle bytes of other streams that could serve it */
  size_t usable;     /* what is reserved, and what is free on the device */
} mp_miss;

typedef enum { MP_GC_MISS, MP_GC_STEP, MP_GC_OOM, MP_GC_TRIM, MP_GC_ASK } mp_gc_reason;

typedef struct {
  mp_gc_reason reason;
  mp_memory memory;
  const mp_request *request; /* NULL at a step */
  size_t target;             /* for `gc` alone */
} mp_gc_question;

/* A wholly idle segment, or a run of idle pages, that may go back to the driver. */
typedef struct {
  uintptr_t address, stream;
  size_t size;
  uint64_t pool, age;
  bool small, mapped, settled;
} mp_idle;

typedef struct {
  size_t *order; /* indices into the idle segments, with room for all of them */
  size_t count;
  bool all; /* go on past the target */
} mp_victims;

typedef enum {
  MP_REMEDY_FAIL,
  MP_REMEDY_RETRY,
  MP_REMEDY_WAIT,
  MP_REMEDY_BORROW,
  MP_REMEDY_COLLECT,
  MP_REMEDY_RELEASE,
  MP_REMEDY_HOST,
  MP_REMEDY_SPILL,
  MP_REMEDY_ASK,
  MP_REMEDIES
} mp_remedy_kind;

typedef struct {
  mp_remedy_kind kind;
  size_t bytes;
  int64_t timeout_us;
} mp_remedy;

/* Why a spill did not serve a request. */
typedef enum {
  MP_NO_SPILL_TO_TELL, /* None was tried, or the device has no host pages. */
  MP_OVER_BUDGET,
  MP_HOST_IS_FULL,
  MP_NOT_MAPPABLE,
  MP_NOT_IN_PLAIN,
  MP_NOT_IN_POOL,
  MP_NOT_IN_CAPTURE,
} mp_spill_refusal;

typedef struct {
  mp_miss miss;
  size_t needed, free; /* what was refused, and what the driver says is left */
  size_t shortfall, room;
  size_t headroom;                     /* that the refused growth had to leave free */
  bool may_use_headroom, spills_again; /* as a last resort */
  enum { MP_GARBAGE_LEFT, MP_GARBAGE_PUT_OFF, MP_GARBAGE_COLLECTED } garbage; /* the host's, for this request */
  bool by_limit, capturing;
  int tried[MP_REMEDIES];
  mp_spill_refusal spill_refusal;
  size_t host_budget; /* with that */
  struct mp_asking *asking;
} mp_oom_question;

enum { MP_MOST_OFFERS = 16 };

typedef struct {
  const mp_ask *ask;
  mp_memory memory;
  size_t offer_count;
  struct {
    uint32_t label; /* the id of a region's name */
    size_t bytes;
  } offers[MP_MOST_OFFERS];
} mp_give_question;

typedef struct {
  size_t trim;
  bool sleeps[MP_MOST_OFFERS];
} mp_gift;

typedef struct {
  size_t bytes;
  double fraction;
} mp_limit;
#define MP_NO_LIMIT ((mp_limit){SIZE_MAX, 1})

/* SIZE_MAX if there is none. */
static inline size_t mp_resolve_limit(mp_limit limit, size_t capacity) {
  return limit.fraction < 1 ? mp_min(limit.bytes, (size_t)(limit.fraction * (double)capacity)) : limit.bytes;
}

typedef enum {
  MP_ON_START,
  MP_ON_STEP,
  MP_ON_TICK,
  MP_ON_PHASE,
  MP_ON_WATERMARK,
  MP_ON_SPILL,
  MP_ON_OOM,
  MP_ON_EXIT,
  MP_NOTICES
} mp_notice_kind;

typedef struct {
  mp_notice_kind kind;
  const mp_memory *memory;   /* for a watermark, a spill or an OOM */
  const mp_request *request; /* for the last two */
  size_t free;               /* for an OOM, as is the message */
  const char *message;
  uintptr_t address; /* for a spill, as are the rest */
  size_t spilled, host_budget;
} mp_notice;

typedef enum { MP_WAKE, MP_SLEEP_DROPPING, MP_SLEEP_KEEPING } mp_region_order;

/* What observers have asked for that needs the slow-path lock, may wait, or calls the host. */
typedef struct {
  size_t trims[MP_MAX_DEVICES];
  moonpool_history history; /* if its size is set */
  char *metrics;            /* from malloc: strings, one after another */
  size_t metrics_size;
  char *regions; /* the same: each is an mp_region_order as a digit, and a name */
  size_t regions_size;
  bool has_urgent_files;
  mp_file_receipt receipt; /* of those that the job waits for */
} mp_deferred_work;

/* Each hook is called under the policy lock, with the core's own answer in its last argument, and overwrites that if it
 * has a better one. The core checks whatever comes back. A NULL hook is not called. */
typedef struct mp_policy mp_policy;
struct mp_policy {
  void (*round)(mp_policy *, const mp_request *, size_t *rounded);
  void (*split)(mp_policy *, const mp_request *, mp_split *);
  void (*grow)(mp_policy *, const mp_miss *, mp_growth *);
  void (*gc_target)(mp_policy *, const mp_gc_question *, size_t *bytes);
  void (*gc)(mp_policy *, const mp_gc_question *, const mp_idle *, size_t count, mp_victims *);
  void (*oom)(mp_policy *, const mp_oom_question *, mp_remedy *);
  void (*give)(mp_policy *, const mp_give_question *, mp_gift *);
  void (*observe)(mp_policy *, const mp_notice *);
  void (*destroy)(mp_policy *);

  size_t oversize, max_pending; /* SIZE_MAX for none */
  bool plain;                   /* the environment forbids mapped pages */
  bool host_gc;
  bool spills;        /* It has said so, and wants to hear at once if it cannot. */
  size_t host_budget; /* SIZE_MAX for a share of what is free */
  size_t headroom;    /* SIZE_MAX for none, or if it spills for a share of the device */
  bool asks;          /* its neighbours, before a failure */
  int64_t ask_wait_us;
  size_t local_ranks;
  bool grow_is_shipped; /* No shipped `grow` reads `releasable` or `borrowable`. */

  /* What the policy has asked for. The core acts on it, and clears the flags, after the hook returns. */
  mp_limit limits[MP_MAX_DEVICES];
  bool limits_changed, forget;
  int64_t new_faults;
  mp_deferred_work deferred;
  unsigned notices;     /* a bit for each kind that it observes */
  int64_t next_tick_ns; /* on the run's clock. Each tick sets it. */
};
