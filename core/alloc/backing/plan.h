/* Choosing the idle pages that serve a miss, and how many new ones it needs besides. */
#pragma once

#include "alloc/backing/stitches.h"

typedef struct {
  /* The idle bytes to stitch, in order. With none, the block lies at the open end. */
  mp_extent parts[MP_MOST_RUNS];
  size_t part_count;
  size_t host_parts; /* In a spill, so many of them are the host heap's. They come last. */
  mp_stitch *base;   /* a stitch to lengthen, whose runs are the first parts; or NULL */
  size_t fresh;      /* the bytes of new pages, which come last */
} mp_plan;

/* With the slow-path lock and the lock. It leaves the blocks as they were. */
void mp_plan_growth(mp_arena *arena, const mp_recipe *recipe, const mp_growth *growth, mp_plan *plan);

/* The same, for a spill: all the whole idle pages of the request's heap, and the rest from `growth->spill_to`. */
void mp_plan_spill(mp_arena *arena, const mp_recipe *recipe, const mp_growth *growth, mp_plan *plan);

/* The bytes of a plan's first `count` parts. */
size_t mp_size_of_parts(const mp_plan *plan, size_t count);

/* The pages that some mapped bytes touch. */
mp_extent mp_pages_under(const mp_arena *arena, mp_extent part);

/* The bytes that a plan with parts has to map into its stitch. */
size_t mp_plan_stitches(const mp_arena *arena, const mp_plan *plan);
