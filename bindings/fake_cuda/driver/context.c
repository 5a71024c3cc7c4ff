/* Contexts: one for each device, a stack of them for each thread, and peer access between them. */
#include "bindings/fake_cuda/driver/driver.h"

enum { CONTEXT_DEPTH = 16 };

struct CUctx_st {
  atomic_bool active;
  _Atomic uint64_t peers; /* a bit for each device whose memory it has asked for */
};

static struct CUctx_st contexts[2 * MP_MAX_DEVICES]; /* the primary ones, and one that stands for all green ones */
static _Thread_local struct {
  CUcontext stack[CONTEXT_DEPTH];
  int depth;
} thread;

int device_of(CUcontext context) { return (int)(context - contexts) % MP_MAX_DEVICES; }
CUcontext green_context_of(int device) { return &contexts[MP_MAX_DEVICES + device]; }

CUcontext context_of(int device) { return &contexts[device]; }
bool has_context(int device) { return contexts[device].active; }

int current_device(void) { return thread.depth ? device_of(thread.stack[thread.depth - 1]) : 0; }

CUresult check_context(const char *function, int *device) {
  TRY(check_call(function));
  *device = current_device();
  if (thread.depth || mp_fake_for_job) return CUDA_SUCCESS;
  mp_fake_report(gpu, "%s on a thread with no current context", function);
  return CUDA_ERROR_INVALID_CONTEXT;
}

CUresult check_device(const char *function, int device) {
  TRY(check_call(function));
  return device >= 0 && device < driver->device_count ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

static void replace_current(CUcontext context) {
  thread.depth += !thread.depth;
  thread.stack[thread.depth - 1] = context;
}

CUresult make_context(int device) {
  if (MP_LIKELY(contexts[device].active)) return CUDA_SUCCESS;
  LISTS_LOCKED();
  if (!contexts[device].active) contexts[device].active = charge(device, CONTEXT_PART, this_card()->context_bytes);
  return contexts[device].active ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult select_device(int device) {
  TRY(ensure_started());
  if (device < 0 || device >= driver->device_count) return CUDA_ERROR_INVALID_DEVICE;
  TRY(make_context(device));
  replace_current(&contexts[device]);
  return CUDA_SUCCESS;
}

CUresult ensure_context(void) { return thread.depth ? ensure_started() : select_device(0); }

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  TRY(check_device(__func__, device));
  TRY(make_context(device));
  *context = &contexts[device];
  return CUDA_SUCCESS;
}

/* A context lasts as long as the process. */
CUresult cuDevicePrimaryCtxRelease(CUdevice device) { return check_device(__func__, device); }

/* PyTorch asks this in forked children too, to learn whether it may touch the device. */
CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
  TRY(AS_JOB(check_device(__func__, device)));
  *flags = 0;
  *active = contexts[device].active;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
  TRY(check_call(__func__));
  *context = thread.depth ? thread.stack[thread.depth - 1] : NULL;
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  TRY(check_call(__func__));
  if (context) {
    replace_current(context);
  } else if (thread.depth) {
    thread.depth--;
  }
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  TRY(check_call(__func__));
  if (!context || thread.depth == CONTEXT_DEPTH) return CUDA_ERROR_INVALID_CONTEXT;
  thread.stack[thread.depth++] = context;
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context) {
  TRY(check_call(__func__));
  if (!thread.depth) return CUDA_ERROR_INVALID_CONTEXT;
  thread.depth--;
  if (context) *context = thread.stack[thread.depth];
  return CUDA_SUCCESS;
}

/* Callers use this to find out whether they have a context, so having none is no violation. */
CUresult cuCtxGetDevice(CUdevice *device) {
  TRY(check_call(__func__));
  *device = current_device();
  return thread.depth ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuCtxGetStreamPriorityRange(int *least, int *greatest) {
  IN_CONTEXT();
  if (least) *least = 0;
  if (greatest) *greatest = HIGHEST_PRIORITY;
  return CUDA_SUCCESS;
}

CUresult cuDeviceCanAccessPeer(int *can, CUdevice user, CUdevice owner) {
  TRY(check_device(__func__, user));
  TRY(check_device(__func__, owner));
  bool reachable = false;
  mp_outcome outcome = driver->serves_peer(driver, owner, user, &reachable);
  *can = reachable && user != owner;
  return result_of(outcome);
}

/* This covers plain segments only. Mapped memory needs cuMemSetAccess, as on a real GPU. */
CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned flags) {
  IN_CONTEXT();
  int can = 0;
  TRY(cuDeviceCanAccessPeer(&can, device, device_of(peer)));
  if (!can) return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
  uint64_t bit = 1ULL << device_of(peer);
  return atomic_fetch_or(&contexts[device].peers, bit) & bit ? CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED : CUDA_SUCCESS;
}

CUresult cuCtxDisablePeerAccess(CUcontext peer) {
  IN_CONTEXT();
  TRY(check_device(__func__, device_of(peer)));
  uint64_t bit = 1ULL << device_of(peer);
  return atomic_fetch_and(&contexts[device].peers, ~bit) & bit ? CUDA_SUCCESS : CUDA_ERROR_PEER_ACCESS_NOT_ENABLED;
}
