/* Work that lags or stalls. */
#include <malloc.h>

#include "spec/bindings/fake_cuda/job.h"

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
