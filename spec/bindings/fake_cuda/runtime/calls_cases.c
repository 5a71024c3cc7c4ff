/* The fake GPU as a job meets it, through the prototypes of the toolkit's own runtime header. */
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <malloc.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "bindings/fake_cuda/fake_cuda.h"
#include "spec/support/harness.h"

/* No library defines these here, so the loader leaves them to the fake. */
#pragma weak cudaMallocManaged
__attribute__((weak)) int cufftPlanMany(void);

#define NEVER "1000000000000"

static void *plain(size_t size) {
  void *block;
  OK(cudaMalloc(&block, size));
  return block;
}

static void *try_malloc(void *unused) { return (void *)(uintptr_t)cudaMalloc(&unused, 1); }

static void map_new_page(int device, CUdeviceptr address) {
  CUmemAllocationProp page = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                              .requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
                              .location = {CU_MEM_LOCATION_TYPE_DEVICE, device},
                              .allocFlags.gpuDirectRDMACapable = 1};
  CUmemGenericAllocationHandle handle;
  OK(cuMemCreate(&handle, 2 * MIB, &page, 0));
  OK(cuMemMap(address, 2 * MIB, 0, handle, 0));
  OK(cuMemSetAccess(address, 2 * MIB, &(CUmemAccessDesc){page.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE}, 1));
}

/* One page that only its own device may use. */
static char *mapped(int device) {
  CUdeviceptr address;
  OK(cudaSetDevice(device));
  OK(cuMemAddressReserve(&address, 2 * MIB, 0, 0, 0));
  map_new_page(device, address);
  return (char *)address;
}

static cudaStream_t new_stream(void) {
  cudaStream_t stream;
  OK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return stream;
}

static cudaEvent_t recorded_on(cudaStream_t stream) {
  cudaEvent_t event;
  OK(cudaEventCreate(&event));
  OK(cudaEventRecord(event, stream));
  return event;
}

static void launch(cudaStream_t stream) {
  OK(cudaLaunchKernel(NULL, (dim3){1, 1, 1}, (dim3){1, 1, 1}, NULL, 0, stream));
}

static cudaError_t launch_one(const void *kernel) {
  return cudaLaunchKernel(kernel, (dim3){1, 1, 1}, (dim3){1, 1, 1}, NULL, 0, NULL);
}

static size_t free_bytes(void) {
  size_t bytes, total;
  OK(cudaMemGetInfo(&bytes, &total));
  return bytes;
}

static char byte_at(const void *address) {
  char byte = -1;
  OK(cudaMemcpy(&byte, address, 1, cudaMemcpyDeviceToHost));
  return byte;
}

/* With NULL, that there was none. */
static void expect_violation(const char *words) {
  char first[256];
  size_t count = fake_cuda_violations(first, sizeof first);
  if (words ? !strstr(first, words) : count != 0) fail_case(__FILE__, __LINE__, count ? first : words);
}

/* Gives a child's exit status, and what it wrote to standard error. */
static int in_child(void (*run)(void), char (*said)[1024]) {
  FILE *log = tmpfile();
  pid_t child = fork();
  if (!child) {
    dup2(fileno(log), STDERR_FILENO);
    run();
    exit(0);
  }
  int status;
  EXPECT(waitpid(child, &status, 0) == child && WIFEXITED(status));
  memset(*said, 0, sizeof *said);
  EXPECT(pread(fileno(log), *said, sizeof *said - 1, 0) >= 0 && !fclose(log));
  return WEXITSTATUS(status);
}

CASE("the properties are where the header has them, and fill no more than the struct") {
  setenv("MOONPOOL_FAKE_BYTES", "3000000000", 1);
  struct cudaDeviceProp two[2];
  memset(two, 1, sizeof two);
  OK(cudaGetDeviceProperties(two, 1));
  EXPECT(two->totalGlobalMem == 3000000000 && two->major == 8 && two->multiProcessorCount == 108 && two->pciBusID == 1);
  EXPECT(two->l2CacheSize == 40 << 20 && two->regsPerMultiprocessor == 65536 && two->maxBlocksPerMultiProcessor == 32);
  EXPECT(((char *)&two[1])[-1] == 0 && two[1].name[0] == 1);
  EXPECT(cudaGetDeviceProperties(two, 2) == cudaErrorInvalidDevice && cudaGetLastError() == cudaErrorInvalidDevice);
  OK(cudaGetLastError());
}

CASE("CUDA_VISIBLE_DEVICES hides devices, and NVML, by its own name, still counts all") {
  setenv("CUDA_VISIBLE_DEVICES", "1,7,0", 1);
  int count, (*count_installed)(int *) = dlsym(dlopen("libnvidia-ml.so.1", RTLD_NOW), "nvmlDeviceGetCount_v2");
  EXPECT(!cudaGetDeviceCount(&count) && count == 1);
  EXPECT(count_installed && !count_installed(&count) && count == 2);
}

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

CASE("without backing, only small copies are kept, and only until a kernel") {
  char *block = plain(2 * MIB);
  OK(cudaMemset(block, 5, MIB));
  OK(cudaMemcpy(block + 8, "abc", 3, cudaMemcpyHostToDevice));
  OK(cudaMemcpy(block + MIB, block + 9, 2, cudaMemcpyDeviceToDevice));
  EXPECT(byte_at(block) == 0 && byte_at(block + 8) == 'a' && byte_at(block + MIB + 1) == 'c');
  launch(NULL);
  EXPECT(byte_at(block + 8) == 0);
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

CASE("work finishes as many launches late as the lag says") {
  setenv("MOONPOOL_FAKE_LAG", "3", 1);
  launch(NULL);
  cudaEvent_t event = recorded_on(NULL);
  for (int i = 0; i < 3; i++) {
    EXPECT(cudaEventQuery(event) == cudaErrorNotReady);
    launch(NULL);
  }
  OK(cudaEventQuery(event));
  OK(cudaGetLastError());
}

CASE("a wait for a stream finishes the work that the stream itself waits for") {
  setenv("MOONPOOL_FAKE_LAG", NEVER, 1);
  cudaStream_t first = new_stream(), second = new_stream();
  launch(first);
  OK(cudaStreamWaitEvent(second, recorded_on(first), 0));
  EXPECT(cudaStreamQuery(first) == cudaErrorNotReady && !cudaStreamSynchronize(second) && !cudaStreamQuery(first));
}

CASE("a stream that waits for a stalled one is held with it") {
  cudaStream_t first = new_stream(), second = new_stream();
  fake_cuda_stall(first, true);
  OK(cudaStreamWaitEvent(second, recorded_on(first), 0));
  launch(second);
  EXPECT(cudaStreamQuery(second) == cudaErrorNotReady);
  fake_cuda_stall(first, false);
  OK(cudaStreamQuery(second));
}

CASE("a million launches that nobody waits for take bounded memory") {
  setenv("MOONPOOL_FAKE_LAG", NEVER, 1);
  launch(NULL);
  cudaEvent_t early = recorded_on(NULL), late = recorded_on(NULL);
  for (int i = 0; i < 1000000; i++) launch(NULL);
  EXPECT(cudaEventQuery(early) == cudaErrorNotReady);
  for (int i = 0; i < 1000000; i++) OK(cudaEventRecord(late, (launch(NULL), NULL)));
  EXPECT(mallinfo2().uordblks < 16 * MIB && cudaEventQuery(late) == cudaErrorNotReady);
}

CASE("cudaFree waits for work on its memory, and the driver's free by symbol does not") {
  setenv("MOONPOOL_FAKE_LAG", NEVER, 1);
  void *first = plain(MIB), *second = plain(MIB);
  OK(cudaMemsetAsync(first, 0, MIB, NULL));
  OK(cudaFree(first));
  expect_violation(NULL);
  OK(cudaMemsetAsync(second, 0, MIB, NULL));
  OK(cuMemFree((CUdeviceptr)second));
  expect_violation("has work on it");
}

CASE("the job may record and wait inside a capture, and the allocator may not") {
  cudaStream_t origin = new_stream(), side = new_stream();
  cudaEvent_t earlier = recorded_on(NULL);
  cudaGraph_t graph;
  CUstreamCaptureStatus status;
  OK(cudaStreamBeginCapture(origin, cudaStreamCaptureModeRelaxed));
  OK(cudaStreamWaitEvent(side, recorded_on(origin), 0));
  EXPECT(!cuStreamIsCapturing(side, &status) && status == CU_STREAM_CAPTURE_STATUS_ACTIVE);
  EXPECT(cudaEventQuery(recorded_on(side)) == cudaErrorCapturedEvent && !cudaEventQuery(earlier));
  OK(cudaStreamWaitEvent(origin, recorded_on(side), 0));
  OK(cudaStreamEndCapture(origin, &graph));
  EXPECT(!cuStreamIsCapturing(side, &status) && status == CU_STREAM_CAPTURE_STATUS_NONE);
  expect_violation(NULL);
  OK(cudaStreamBeginCapture(origin, cudaStreamCaptureModeRelaxed));
  EXPECT(cuEventRecord(earlier, origin) && cudaStreamEndCapture(origin, &graph) == cudaErrorStreamCaptureInvalidated);
  expect_violation("on a stream that is being captured");
}

CASE("events on other streams leave a capture alone, but not a wait for the context") {
  cudaStream_t origin = new_stream(), side = new_stream();
  cudaEvent_t event = recorded_on(side);
  cudaGraph_t graph;
  OK(cudaStreamBeginCapture(origin, cudaStreamCaptureModeRelaxed));
  OK(cuEventRecord(event, side) || cuEventQuery(event) || cudaStreamEndCapture(origin, &graph));
  expect_violation(NULL);
  OK(cudaStreamBeginCapture(origin, cudaStreamCaptureModeRelaxed));
  EXPECT(cuCtxSynchronize() && cudaStreamEndCapture(origin, &graph) == cudaErrorStreamCaptureInvalidated);
}

CASE("the legacy stream cannot be used while a blocking stream is being captured") {
  cudaEvent_t event = recorded_on(NULL);
  for (unsigned flags = cudaStreamDefault; flags <= cudaStreamNonBlocking; flags++) {
    cudaStream_t stream;
    cudaGraph_t graph;
    CUstreamCaptureStatus status;
    CUresult expected = flags == cudaStreamDefault ? CUDA_ERROR_STREAM_CAPTURE_IMPLICIT : CUDA_SUCCESS;
    OK(cudaStreamCreateWithFlags(&stream, flags) || cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed));
    EXPECT(cuStreamIsCapturing(NULL, &status) == expected && cuEventRecord(event, NULL) == expected);
    EXPECT(!cudaStreamEndCapture(stream, &graph) == !expected);
  }
}

CASE("a capture's mode says which threads may allocate") {
  cudaStream_t stream = new_stream();
  cudaGraph_t graph;
  for (int mode = cudaStreamCaptureModeGlobal; mode <= cudaStreamCaptureModeRelaxed; mode++) {
    pthread_t thread;
    void *refused;
    OK(cudaStreamBeginCapture(stream, mode));
    EXPECT(!pthread_create(&thread, NULL, try_malloc, NULL) && !pthread_join(thread, &refused));
    EXPECT(!!refused == (mode == cudaStreamCaptureModeGlobal));
    EXPECT(!try_malloc(NULL) == (mode == cudaStreamCaptureModeRelaxed));
    EXPECT(!cudaStreamEndCapture(stream, &graph) == (mode == cudaStreamCaptureModeRelaxed));
  }
  expect_violation(NULL);
}

CASE("a graph whose memory was freed is reported, even if the address is in use again") {
  cudaStream_t stream = new_stream();
  cudaGraph_t graph;
  cudaGraphExec_t executable;
  void *block = plain(MIB);
  OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  OK(cudaMemsetAsync(block, 9, 4, stream));
  EXPECT(!cudaStreamEndCapture(stream, &graph) && !cudaGraphInstantiateWithFlags(&executable, graph, 0));
  OK(cudaGraphDestroy(graph));
  EXPECT(byte_at(block) == 0 && !cudaGraphLaunch(executable, stream) && byte_at(block) == 9);
  EXPECT(!cudaFree(block) && plain(MIB) == block && !cudaGraphLaunch(executable, stream));
  expect_violation("unmapped after its capture");
}

CASE("a graph's addresses may get other pages, but must be mapped, in the same reservation") {
  cudaStream_t stream = new_stream();
  cudaGraph_t graph;
  cudaGraphExec_t executable;
  char *block = mapped(0);
  CUdeviceptr address = (CUdeviceptr)block;
  OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal) || cudaMemsetAsync(block, 9, 4, stream));
  OK(cudaStreamEndCapture(stream, &graph) || cudaGraphInstantiateWithFlags(&executable, graph, 0));
  OK(cuMemUnmap(address, 2 * MIB) || cudaGraphLaunch(executable, stream));
  expect_violation("unmapped after its capture");
  map_new_page(0, address);
  EXPECT(!cudaGraphLaunch(executable, stream) && byte_at(block) == 9);
  expect_violation(NULL);
  OK(cuMemUnmap(address, 2 * MIB) || cuMemAddressFree(address, 2 * MIB));
  EXPECT(mapped(0) == block && !cudaGraphLaunch(executable, stream));
  expect_violation("unmapped after its capture");
}

static void call_what_is_lacking(void) {
  int (*by_name)(void);
  void *block = plain(1);
  /* Through variables, or the compiler might take the addresses before the fake has set them. */
  cudaError_t (*volatile managed)(void **, size_t, unsigned) = cudaMallocManaged;
  int (*volatile plan)(void) = cufftPlanMany;
  EXPECT(managed(&block, 1, 1) == cudaErrorNotSupported && cudaGetLastError() == cudaErrorNotSupported);
  EXPECT(plan() == 16 && cuMemAllocManaged((CUdeviceptr *)&block, 1, 1) == CUDA_ERROR_NOT_SUPPORTED);
  OK(cudaGetDriverEntryPointByVersion("cuNotInventedYet", (void **)&by_name, 12000, 0, NULL));
  EXPECT(by_name() == CUDA_ERROR_NOT_SUPPORTED);
}

CASE("an unimplemented call fails by name, with its own library's error") {
  char said[1024];
  OK(in_child(call_what_is_lacking, &said));
  EXPECT(!strcmp(said,
                 "moonpool: the fake GPU lacks cudaMallocManaged\nmoonpool: the fake GPU lacks cufftPlanMany\n"
                 "moonpool: the fake GPU lacks cuMemAllocManaged\nmoonpool: the fake GPU lacks cuNotInventedYet\n"));
}

static void free_nothing_twice(void) {
  CUdeviceptr inside = (CUdeviceptr)plain(MIB) + 512;
  EXPECT(cuMemFree(inside) && cuMemFree(inside));
}

CASE("a violation is told once, and fails the process at exit only in strict mode") {
  char said[1024];
  EXPECT(in_child(free_nothing_twice, &said) == 0 && strstr(said, "which is no segment"));
  EXPECT(strchr(said, '\n') == strrchr(said, '\n'));
  setenv("MOONPOOL_FAKE_STRICT", "1", 1);
  EXPECT(in_child(free_nothing_twice, &said) == 70);
}

static void use_runtime(void) { EXPECT(cudaDeviceSynchronize() == cudaErrorInitializationError); }

static void use_driver(void) { EXPECT(cuCtxSynchronize() == CUDA_ERROR_NOT_INITIALIZED); }

CASE("in a forked child the job's calls fail, and the allocator's are violations too") {
  char said[1024];
  setenv("MOONPOOL_FAKE_STRICT", "1", 1);
  plain(1);
  EXPECT(in_child(use_runtime, &said) == 0 && !*said);
  EXPECT(in_child(use_driver, &said) == 70 && strstr(said, "forked"));
}

CASE("a kernel takes memory at its first launch on each device, and on a full one that launch fails") {
  static const char kernels[2];
  setenv("MOONPOOL_FAKE_KERNEL_BYTES", "2097152", 1);
  size_t at_first = free_bytes();
  for (int times = 0; times < 2; times++) OK(launch_one(&kernels[0]));
  EXPECT(free_bytes() == at_first - 2 * MIB);
  void *rest = plain(free_bytes());
  OK(launch_one(&kernels[0]));
  EXPECT(launch_one(&kernels[1]) == cudaErrorMemoryAllocation);
  OK(cudaFree(rest));
  OK(launch_one(&kernels[1]));
  OK(cudaSetDevice(1));
  OK(launch_one(&kernels[0]));
  EXPECT(free_bytes() == at_first - 2 * MIB);
}

CASE("the kernels of modules are told apart by module and name") {
  setenv("MOONPOOL_FAKE_KERNEL_BYTES", "1000", 1);
  size_t at_first = free_bytes();
  for (int modules = 0; modules < 2; modules++) {
    CUmodule module;
    CUfunction kernel;
    OK(cuModuleLoadData(&module, ""));
    for (int launches = 0; launches < 3; launches++) {
      OK(cuModuleGetFunction(&kernel, module, launches == 1 ? "add" : "mul"));
      OK(cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, NULL, NULL, NULL));
    }
  }
  EXPECT(free_bytes() == at_first - 4000);
}
