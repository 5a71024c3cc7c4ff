/* The text of a thread's last failure in NCCL. */
#include <stdarg.h>
#include <stdio.h>

#include "bindings/fake_cuda/nccl/communicator.h"

static _Thread_local char last_error[256];

nccl_result nccl_fail(nccl_result result, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(last_error, sizeof last_error, format, arguments);
  va_end(arguments);
  return result;
}

const char *nccl_last_error(void) { return last_error; }

EXPORT_AS(const char *, ncclGetLastError, void) { return last_error; }
