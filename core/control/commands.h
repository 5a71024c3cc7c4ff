/* What a job does for its clients. */
#pragma once

#include <pthread.h>

#include "control/protocol.h"
#include "moonpool.h"

enum { MP_SAMPLES = 60 };

typedef struct {
  moonpool *allocator;
  pthread_mutex_t changing; /* One change runs at a time. */
  _Atomic size_t reserved[MP_MAX_DEVICES][MP_SAMPLES];
  _Atomic uint64_t sample_count;
} mp_command_context;

/* A whole message, from malloc. `bytes` is NULL without host memory. */
typedef struct {
  char *bytes;
  size_t size;
  int device;
  int64_t claim; /* on that device, if memory was given. It lasts while the client stays. */
} mp_reply;

/* On any thread but the job's. All but MP_STANDING may take long. */
mp_reply mp_perform(mp_command_context *context, const mp_command *command);

mp_reply mp_error_reply(const char *message);

/* Notes what each device has reserved, for the graph in `top`. */
void mp_sample_reserved(mp_command_context *context);
