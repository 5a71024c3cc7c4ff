/* The idle memory that may go back to the driver. Under both locks. */
#pragma once

#include "alloc/policy/hooks.h"
#include "alloc/streams/pools.h"

typedef struct {
  mp_idle idle; /* first */
  mp_block *block;
} mp_candidate;

typedef MP_ARRAY(mp_candidate) mp_candidates;

typedef struct {
  bool forced;          /* pages that a graph may reach through a stitch count too */
  uint64_t requester;   /* a pool whose own request was refused, or 0 */
  uint64_t only;        /* the one pool to look at, or 0 for all */
  bool with_host_pages; /* which make no room on the device */
} mp_scope;

/* The pool after this one, or with NULL the first, whose idle memory may go. */
mp_pool *mp_next_in_scope(mp_pools *pools, mp_pool *pool, mp_scope scope);

#define MP_EACH_IN_SCOPE(pool, pools, scope) \
  for (mp_pool * (pool) = mp_next_in_scope(pools, NULL, scope); (pool); (pool) = mp_next_in_scope(pools, pool, scope))

/* Lists wholly idle segments and runs of idle pages, as far as host memory allows. */
void mp_list_candidates(mp_pools *pools, mp_scope scope, mp_candidates *list);
