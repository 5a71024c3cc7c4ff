/* Copies and memsets. Their bytes move at once; only their work on the stream lags. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "bindings/fake_cuda/driver/driver.h"

enum { HOST = -1 };

/* Gives the device that holds one side of a copy, or HOST. */
static CUresult find_owner(uintptr_t address, size_t size, int *owner) {
  *owner = HOST;
  if (!on_device(address)) return address ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
  *owner = mp_fake_locate(gpu, address).device;
  if (mp_fake_can_access(gpu, *owner, address, size)) return CUDA_SUCCESS;
  mp_fake_report(gpu, "a copy or memset of %zu bytes at %#" PRIxPTR ", to which there is no access", size, address);
  return CUDA_ERROR_INVALID_VALUE;
}

/* For a memset, or a copy that has neither side on the host. */
static CUresult move_through_buffer(operation work) {
  if (on_device(work.to) && !backed && work.size > SMALL_BYTES) {
    store_bytes(work.to, NULL, work.size, FAKE_CUDA_BYTES, FAKE_CUDA_KERNEL);
    return CUDA_SUCCESS;
  }
  size_t room = mp_min(work.size, SMALL_BYTES), words = (room + 3) / 4;
  uint32_t *buffer = malloc(words * sizeof *buffer);
  if (!buffer) return CUDA_ERROR_OUT_OF_MEMORY;
  for (size_t i = 0; work.kind == FILL && i < words; i++) buffer[i] = (uint32_t)work.from;
  for (size_t done = 0; done < work.size; done += room) {
    size_t size = mp_min(room, work.size - done);
    fake_cuda_basis basis = FAKE_CUDA_DATA;
    if (work.kind != FILL) basis = load_bytes(work.from + done, buffer, size, FAKE_CUDA_BYTES);
    store_bytes(work.to + done, buffer, size, FAKE_CUDA_BYTES, basis);
  }
  free(buffer);
  return CUDA_SUCCESS;
}

static bool stays_on_device(operation work) {
  return on_device(work.to) && (work.kind == FILL || on_device(work.from));
}

static CUresult move_bytes(operation work) {
  if (work.is_followed) return CUDA_SUCCESS;
  if (work.kind == FILL || stays_on_device(work)) return move_through_buffer(work);
  if (on_device(work.to)) {
    if (!is_followed()) store_bytes(work.to, (void *)work.from, work.size, FAKE_CUDA_BYTES, FAKE_CUDA_DATA);
  } else {
    copy_to_host(work.from, (void *)work.to, work.size);
  }
  return CUDA_SUCCESS;
}

static CUresult transfer(CUstream stream, stream_state *capturing, operation work) {
  int device = stream_device(stream), target, source = HOST;
  if (!work.size) return CUDA_SUCCESS;
  TRY(find_owner(work.to, work.size, &target));
  if (work.kind != FILL) TRY(find_owner(work.from, work.size, &source));
  /* Only the peer call finds its own way to mapped memory that the stream's device has no access to. */
  if (work.kind == COPY && source != HOST && target != HOST && source != target &&
      !(mp_fake_can_access(gpu, device, work.to, work.size) && mp_fake_can_access(gpu, device, work.from, work.size))) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  if (work.kind == FILL && target != HOST && !mp_fake_can_access(gpu, device, work.to, work.size)) {
    mp_fake_report(gpu, "work on %#" PRIxPTR ", to which device %d has no access", work.to, device);
    return CUDA_ERROR_INVALID_VALUE;
  }
  /* A graph reads and writes the host's memory anew at each launch, which the host cannot work out beforehand. */
  work.is_followed |= stays_on_device(work) && is_followed();
  if (capturing) return capture_work(capturing, work);
  /* A wait for the owner does not cover another device's streams, so those queue no work on its memory. */
  if (work_is_async) {
    if (source == device) mp_fake_launch(gpu, device, (uintptr_t)stream, work.from, work.size);
    if (target == device || source != device)
      mp_fake_launch(gpu, device, (uintptr_t)stream, work.to, target == device ? work.size : 0);
  }
  return move_bytes(work);
}

CUresult submit(CUstream stream, operation work) {
  stream_state *state = state_of(stream), *capturing = state && state->capture ? state : NULL;
  if (work.kind == KERNEL) return run_kernel(stream);
  if (work.kind != HOST_CALL && work.kind != OVERWRITE) return transfer(stream, capturing, work);
  if (capturing) return capture_work(capturing, work);
  if (work.kind == HOST_CALL) {
    ((CUhostFn)work.to)((void *)work.from);
  } else {
    store_bytes(work.to, NULL, work.size, FAKE_CUDA_BYTES, FAKE_CUDA_KERNEL);
  }
  return CUDA_SUCCESS;
}

static CUresult queue(const char *function, CUstream stream, operation work) {
  int device;
  TRY(check_context(function, &device));
  return submit(stream, work);
}

static CUresult complete(const char *function, operation work) {
  TRY(queue(function, NULL, work));
  return result_of(mp_fake_wait_stream(gpu, current_device(), 0, MP_FOREVER));
}

static operation fill_bytes(CUdeviceptr to, unsigned char byte, size_t size) {
  return (operation){FILL, to, byte * 0x01010101U, size};
}

CUresult cuMemcpy(CUdeviceptr to, CUdeviceptr from, size_t size) {
  return complete(__func__, (operation){COPY, to, from, size});
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t size) {
  return complete(__func__, (operation){COPY, to, (uintptr_t)from, size});
}

CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t size) {
  return complete(__func__, (operation){COPY, (uintptr_t)to, from, size});
}

CUresult cuMemcpyDtoD(CUdeviceptr to, CUdeviceptr from, size_t size) {
  return queue(__func__, NULL, (operation){COPY, to, from, size});
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  return queue(__func__, stream, (operation){COPY, to, from, size});
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t size, CUstream stream) {
  return queue(__func__, stream, (operation){COPY, to, (uintptr_t)from, size});
}

CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t size, CUstream stream) {
  return queue(__func__, stream, (operation){COPY, (uintptr_t)to, from, size});
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  return queue(__func__, stream, (operation){COPY, to, from, size});
}

CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext target, CUdeviceptr from, CUcontext source, size_t size,
                           CUstream stream) {
  return queue(__func__, stream, (operation){PEER_COPY, to, from, size});
}

CUresult cuMemsetD8(CUdeviceptr to, unsigned char byte, size_t size) {
  return queue(__func__, NULL, fill_bytes(to, byte, size));
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char byte, size_t size, CUstream stream) {
  return queue(__func__, stream, fill_bytes(to, byte, size));
}

CUresult cuMemsetD32Async(CUdeviceptr to, unsigned word, size_t count, CUstream stream) {
  return queue(__func__, stream, (operation){FILL, to, word, count * sizeof word});
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void *argument) {
  return queue(__func__, stream, (operation){HOST_CALL, (uintptr_t)function, (uintptr_t)argument});
}
