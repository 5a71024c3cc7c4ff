/* CUPTI, which declines. PyTorch's profiler subscribes even when it is to watch only the CPU, and then does without. */
#include "bindings/fake_cuda/state/state.h"

enum { NOT_SUPPORTED = 27 };

EXPORT(cuptiSubscribe, void) { return NOT_SUPPORTED; }

/* Without the driver's private interface, the real one recurses until the stack ends. */
EXPORT(cuptiGetVersion, uint32_t *version) {
  *version = 0;
  return NOT_SUPPORTED;
}

EXPORT(cuptiGetResultString, int code, const char **text) {
  *text = code ? "CUPTI_ERROR_NOT_SUPPORTED" : "CUPTI_SUCCESS";
  return 0;
}
