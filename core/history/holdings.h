/* The kind of a live block: what the job holds in it. The host declares some, and the rest follow from a block's stack
 * and from when it was born. The OOM message and `why` both go by these rules. */
#pragma once

#include "moonpool.h"
#include "support/base.h"

typedef enum {
  MP_HOLDS_OTHER,
  MP_HOLDS_PARAMETERS = MOONPOOL_PARAMETERS,
  MP_HOLDS_BUFFERS = MOONPOOL_BUFFERS,
  MP_HOLDS_GRADIENTS = MOONPOOL_GRADIENTS,
  MP_HOLDS_OPTIMIZER = MOONPOOL_OPTIMIZER,
  MP_HOLDS_OPTIMIZER_TEMPORARIES = MOONPOOL_OPTIMIZER_TEMPORARIES,
  MP_HOLDS_COMMUNICATION = MOONPOOL_COMMUNICATION, /* Up to here, the host may declare them. */
  MP_HOLDS_ACTIVATIONS,
  MP_HOLDS_GRAPH_POOLS,
  MP_HOLDING_KINDS
} mp_holding_kind;

/* For files, and for people. */
extern const char *const mp_holding_names[MP_HOLDING_KINDS], *const mp_holding_labels[MP_HOLDING_KINDS];

/* The part of a job that a stack is in. */
typedef enum {
  MP_IN_OTHER,
  MP_IN_FORWARD,
  MP_IN_BACKWARD,
  MP_IN_OPTIMIZER,
  MP_IN_OPTIMIZER_STATE,
  MP_IN_COMMUNICATION,
  MP_IN_LOADING,
  MP_ORIGINS
} mp_origin;

extern const char *const mp_origin_names[MP_ORIGINS];

mp_origin mp_origin_of(const moonpool_frame *frames, size_t depth);

/* Checkpointing and FSDP do work of other origins within the backward pass. */
bool mp_is_in_backward(const moonpool_frame *frames, size_t depth);

/* Unknown: no step has ended, or the history does not reach back to the last that did. */
typedef enum { MP_BORN_UNKNOWN, MP_BORN_THIS_STEP, MP_BORN_EARLIER } mp_birth;

/* For a block that the host has not declared. */
mp_holding_kind mp_undeclared_kind(mp_origin origin, mp_birth birth, bool in_private_pool);
