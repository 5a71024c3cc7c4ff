/* Captures, and the graphs that come of them. */
#include <pthread.h>

#include "spec/bindings/fake_cuda/job.h"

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
  setenv("MOONPOOL_FAKE_BACKED", "1", 1);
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
  setenv("MOONPOOL_FAKE_BACKED", "1", 1);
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
