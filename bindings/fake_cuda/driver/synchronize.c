/* Waiting for a stream or a context, which a capture may prohibit. */
#include "bindings/fake_cuda/driver/driver.h"

static CUresult wait_for(const char *function, CUstream stream, int64_t timeout_us) {
  int device;
  TRY(check_context(function, &device));
  if (state_of(stream)) TRY(check_wait(device, state_of(stream)));
  TRY(check_unsafe_call(function));
  return result_of(mp_fake_wait_stream(gpu, stream_device(stream), (uintptr_t)stream, timeout_us));
}

CUresult cuStreamQuery(CUstream stream) { return wait_for(__func__, stream, 0); }

CUresult cuStreamSynchronize(CUstream stream) { return wait_for(__func__, stream, MP_FOREVER); }

CUresult cuCtxSynchronize(void) {
  IN_CONTEXT();
  TRY(check_unsafe_call(__func__));
  if (mp_fake_for_job) TRY(check_wait(device, NULL));
  return result_of(driver->synchronize(driver, device));
}
