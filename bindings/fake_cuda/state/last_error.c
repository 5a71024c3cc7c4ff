/* The runtime's last error, which an unimplemented call sets too. */
#include "bindings/fake_cuda/state/state.h"

static _Thread_local int last_error;

int set_last_error(CUresult result) {
  if (result && result != CUDA_ERROR_NOT_READY) last_error = (int)result;
  return (int)result;
}

int read_last_error(bool clear) {
  int last = last_error;
  if (clear) last_error = 0;
  return last;
}
