/* A function of the runtime is a call of the driver that is made for the job. */
#pragma once

#include "bindings/fake_cuda/driver/driver.h"

/* Defines a call that needs CUDA started, and one that needs a context too. */
#define DEFINE(name, parameters, prepare, call)          \
  EXPORT(name, UNWRAP parameters) {                      \
    CUresult ready = prepare();                          \
    return set_last_error(ready ? ready : AS_JOB(call)); \
  }
#define UNWRAP(...) __VA_ARGS__
#define QUERY(name, parameters, call) DEFINE(name, parameters, ensure_started, call)
#define CALL(name, parameters, call) DEFINE(name, parameters, ensure_context, call)

/* Architectures, such as 86. CUB fails unless the first is one that it was compiled for. */
typedef struct {
  int ptx_version, binary_version;
} kernel_build;

/* A card runs the newest cubin of its own major version that is not newer than itself, or else compiles PTX. */
kernel_build build_of(const void *function);
