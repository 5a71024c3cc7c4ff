/* The facts of an OOM, and who turns them into words. No policy has a part in that. */
#pragma once

#include "alloc/policy/hooks.h"
#include "history/copy.h"

/* What is gathered at the moment that a request fails. */
typedef struct {
  mp_request request;
  mp_oom_info info;
  size_t pools_live, pools_idle; /* in private pools */
  mp_spill_refusal spill_refusal;
  size_t host_budget;
} mp_oom_report;

/* Live blocks that the host has not declared, and that are alike in these respects. */
typedef struct {
  uint32_t stack;
  bool is_of_this_step, is_in_private_pool;
  size_t bytes;
} mp_live_group;

/* A device's live bytes, as requested, less those that are asleep. */
typedef struct {
  size_t declared[MP_DECLARED_KINDS];
  MP_ARRAY(mp_live_group) undeclared;
  bool has_whole_step; /* The ring reaches back to the end of the last step, so all other blocks are older. */
  uint32_t request_stack;
  mp_stacks stacks; /* only those that are named here */
} mp_live_tally;

typedef struct {
  const mp_oom_report *report;
  const mp_memory *memory;
  mp_step_log steps;
  mp_census_facts census;
  const mp_live_tally *tally; /* NULL without a census, or without host memory */
} mp_oom_facts;

typedef struct mp_explainer mp_explainer;
struct mp_explainer {
  /* Hold no lock. Adds its sentences to the message and writes the findings, or leaves both as they are. */
  void (*explain)(mp_explainer *, const mp_oom_facts *, char message[MP_ERROR_CHARS], char findings[MP_FINDINGS_CHARS]);
  void (*destroy)(mp_explainer *);
};
