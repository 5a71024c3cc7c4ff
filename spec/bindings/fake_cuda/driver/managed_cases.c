/* Managed memory. */
#include "spec/bindings/fake_cuda/job.h"

CASE("managed memory can exceed the card, takes none of it, and is shared with the host") {
  setenv("MOONPOOL_FAKE_BYTES", "67108864", 1);
  size_t before, after, total;
  char *bytes;
  OK(cudaMemGetInfo(&before, &total));
  OK(cudaMallocManaged((void **)&bytes, 2 * total, cudaMemAttachGlobal));
  EXPECT(!cudaMemGetInfo(&after, &total) && after == before);
  bytes[total] = 7;
  EXPECT(byte_at(bytes + total) == 7);
  EXPECT(!cudaMemset(bytes, 9, 1) && bytes[0] == 9);
  struct cudaPointerAttributes info;
  EXPECT(!cudaPointerGetAttributes(&info, bytes + 1) && info.type == cudaMemoryTypeManaged);
  EXPECT(cudaFreeHost(bytes) == cudaErrorInvalidValue && cudaFree(bytes + 1) == cudaErrorInvalidValue);
  OK(cudaFree(bytes));
  EXPECT(!cudaPointerGetAttributes(&info, bytes) && info.type == cudaMemoryTypeUnregistered);
}

#if CUDA_VERSION >= 13000
#define PREFETCH(bytes, size) \
  cudaMemPrefetchAsync(bytes, size, (struct cudaMemLocation){cudaMemLocationTypeDevice}, 0, 0)
#else
#define PREFETCH(bytes, size) cudaMemPrefetchAsync(bytes, size, 0, 0)
#endif

CASE("only a range of managed memory can be prefetched") {
  void *bytes;
  EXPECT(cudaMallocManaged(&bytes, 0, cudaMemAttachGlobal) == cudaErrorInvalidValue);
  OK(cudaMallocManaged(&bytes, MIB, cudaMemAttachGlobal));
  OK(PREFETCH(bytes, MIB));
  EXPECT(PREFETCH(bytes, MIB + 1) == cudaErrorInvalidValue && PREFETCH(plain(MIB), MIB) == cudaErrorInvalidValue);
}
