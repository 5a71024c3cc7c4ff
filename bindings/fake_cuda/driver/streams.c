/* Streams. A handle is an index into a table, so that looking at a stream takes no lock. */
#include "bindings/fake_cuda/driver/driver.h"
#include "bindings/fake_cuda/fake_cuda.h"

enum { MOST_STREAMS = 1 << 16, HANDLE_STEP = 0x1000 };

static stream_state streams[MOST_STREAMS]; /* from 1; never reused, so that a destroyed stream stays known as one */
static atomic_size_t last_stream;

stream_state *state_of(CUstream stream) {
  size_t index = (uintptr_t)stream / HANDLE_STEP;
  return index && index <= last_stream && !((uintptr_t)stream % HANDLE_STEP) ? &streams[index] : NULL;
}

CUstream handle_of(const stream_state *state) { return (CUstream)((state - streams) * HANDLE_STEP); }

int stream_device(CUstream stream) {
  const stream_state *state = state_of(stream);
  return state ? state->device : current_device();
}

CUresult cuStreamCreateWithPriority(CUstream *stream, unsigned flags, int priority) {
  IN_CONTEXT();
  LISTS_LOCKED();
  if (last_stream + 1 == MOST_STREAMS) return CUDA_ERROR_OUT_OF_MEMORY;
  stream_state *state = &streams[last_stream + 1];
  state->device = device;
  state->flags = flags;
  state->priority = priority > 0 ? 0 : priority < HIGHEST_PRIORITY ? HIGHEST_PRIORITY : priority;
  last_stream++;
  *stream = handle_of(state);
  return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) { return cuStreamCreateWithPriority(stream, flags, 0); }

CUresult cuStreamDestroy(CUstream stream) {
  IN_CONTEXT();
  if (!state_of(stream)) return CUDA_ERROR_INVALID_HANDLE;
  mp_fake_destroy_stream(gpu, stream_device(stream), (uintptr_t)stream);
  return CUDA_SUCCESS;
}

CUresult cuStreamGetPriority(CUstream stream, int *priority) {
  IN_CONTEXT();
  *priority = state_of(stream) ? state_of(stream)->priority : 0;
  return CUDA_SUCCESS;
}

CUresult cuStreamGetFlags(CUstream stream, unsigned *flags) {
  IN_CONTEXT();
  *flags = state_of(stream) ? state_of(stream)->flags : 0;
  return CUDA_SUCCESS;
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext *context) {
  IN_CONTEXT();
  *context = context_of(stream_device(stream));
  return CUDA_SUCCESS;
}

CUresult cuStreamGetId(CUstream stream, unsigned long long *id) {
  IN_CONTEXT();
  *id = state_of(stream) ? (uintptr_t)stream : (uintptr_t)device + 1;
  return CUDA_SUCCESS;
}

void fake_cuda_stall(void *stream, int stalled) {
  if (ensure_started()) return;
  work_is_async = true;
  mp_fake_stall(gpu, stream_device(stream), (uintptr_t)stream, stalled);
}
