/* Addresses, copies and legacy IPC. */
#include <sys/wait.h>
#include <unistd.h>

#include "spec/bindings/fake_cuda/job.h"

CASE("addresses are first fit, and a reading counts each device's bytes and calls") {
  char *first = plain(1), *second = plain(3 * MIB);
  OK(cudaFree(first));
  EXPECT(second == first + 2 * MIB && plain(MIB) == first);
  OK(cudaFree(second));
  mapped(1);
  uint64_t used, peak, calls;
  EXPECT(!fake_cuda_reading(0, &used, &peak, &calls) && used == 2 * MIB && peak == 6 * MIB && calls == 5);
  EXPECT(!fake_cuda_reading(1, &used, &peak, &calls) && used == 2 * MIB && calls == 3);
  EXPECT(fake_cuda_reading(2, &used, &peak, &calls));
}

CASE("addresses run out before they reach the host's") {
  CUdeviceptr address;
  OK(cudaSetDevice(0));
  OK(cuMemAddressReserve(&address, (size_t)47 << 40, 0, 0, 0));
  EXPECT(cuMemAddressReserve(&address, (size_t)2 << 40, 0, 0, 0) == CUDA_ERROR_OUT_OF_MEMORY);
  OK(cuMemAddressReserve(&address, (size_t)1 << 40, 0, 0, 0));
  EXPECT(try_malloc(NULL) == (void *)cudaErrorMemoryAllocation);
}

CASE("without backing, or a host that gives values, memory reads as zeros") {
  char *block = plain(2 * MIB);
  OK(cudaMemset(block, 5, MIB));
  OK(cudaMemcpy(block + 8, "abc", 3, cudaMemcpyHostToDevice));
  EXPECT(byte_at(block) == 0 && byte_at(block + 8) == 0);
}

CASE("between devices, mapped memory needs access or the peer call") {
  setenv("MOONPOOL_FAKE_BACKED", "1", 1);
  char *target = mapped(1), *source = mapped(0);
  OK(cudaDeviceEnablePeerAccess(1, 0));
  EXPECT(cudaDeviceEnablePeerAccess(1, 0) == cudaErrorPeerAccessAlreadyEnabled);
  OK(cudaMemset(source, 7, 2 * MIB));
  EXPECT(cudaMemcpyAsync(target, source, MIB, cudaMemcpyDeviceToDevice, NULL) == cudaErrorInvalidValue);
  OK(cudaMemcpyPeerAsync(target, 1, source, 0, MIB, NULL));
  EXPECT(byte_at(target + MIB - 1) == 7 && byte_at(target + MIB) == 0);
  CUmemAccessDesc grant = {{CU_MEM_LOCATION_TYPE_DEVICE, 0}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  OK(cuMemSetAccess((CUdeviceptr)target, 2 * MIB, &grant, 1));
  OK(cudaMemcpyAsync(target, source, 2 * MIB, cudaMemcpyDeviceToDevice, NULL));
  EXPECT(byte_at(target + MIB) == 7);
  expect_violation(NULL);
}

CASE("IPC takes only the base of a plain segment, and shares its bytes with another process") {
  setenv("MOONPOOL_FAKE_BACKED", "1", 1);
  int channel[2], status;
  cudaIpcMemHandle_t handle;
  void *opened, *again;
  OK(pipe(channel));
  if (!fork()) {
    close(channel[1]);
    EXPECT(read(channel[0], &handle, sizeof handle) == sizeof handle);
    OK(cudaIpcOpenMemHandle(&opened, handle, cudaIpcMemLazyEnablePeerAccess));
    OK(cudaIpcOpenMemHandle(&again, handle, cudaIpcMemLazyEnablePeerAccess));
    EXPECT(again == opened && byte_at((char *)opened + MIB) == 3 && cudaFree(opened));
    OK(cudaMemset(opened, 4, 1));
    EXPECT(!cudaIpcCloseMemHandle(opened) && !cudaIpcCloseMemHandle(opened) && cudaIpcCloseMemHandle(opened));
    _exit(0);
  }
  char *block = plain(2 * MIB);
  OK(cudaMemset(block, 3, 2 * MIB));
  EXPECT(cudaIpcGetMemHandle(&handle, mapped(0)) && cudaIpcGetMemHandle(&handle, block + 512));
  OK(cudaIpcGetMemHandle(&handle, block));
  EXPECT(cudaIpcOpenMemHandle(&opened, handle, cudaIpcMemLazyEnablePeerAccess));
  EXPECT(write(channel[1], &handle, sizeof handle) == sizeof handle && wait(&status) > 0 && status == 0);
  EXPECT(byte_at(block) == 4 && byte_at(block + 1) == 3);
}
