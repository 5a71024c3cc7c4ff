/* The memory that NCCL takes, with one thread standing for all ranks. The amounts are those in docs/fit.md. */
#include "spec/bindings/fake_cuda/job.h"

enum { RANKS = 3, CUDA_FAILED = 1 };

int ncclCommInitAll(void **communicators, int size, const int *devices);
int ncclCommDestroy(void *communicator);
int ncclGroupStart(void);
int ncclGroupEnd(void);
int ncclAlltoAll(const void *input, void *output, size_t count, int type, void *communicator, cudaStream_t stream);
int ncclSend(const void *input, size_t count, int type, int peer, void *communicator, cudaStream_t stream);
int ncclRecv(void *output, size_t count, int type, int peer, void *communicator, cudaStream_t stream);
const char *ncclGetLastError(void *communicator);

static size_t used_mib(int device) {
  size_t free_bytes, total_bytes;
  OK(cudaSetDevice(device));
  OK(cudaMemGetInfo(&free_bytes, &total_bytes));
  return (total_bytes - free_bytes) / MIB;
}

static int exchange_all(void **ranks) {
  OK(ncclGroupStart());
  for (int rank = 0; rank < RANKS; rank++) OK(ncclAlltoAll(NULL, NULL, 0, 0, ranks[rank], NULL));
  return ncclGroupEnd();
}

static void use_card(const char *name) {
  setenv("MOONPOOL_FAKE_DEVICES", "3", 1);
  setenv("MOONPOOL_FAKE_CARD", name, 1);
}

CASE("a communicator and its connections take memory until it is destroyed") {
  void *all[RANKS], *pair[2];
  use_card("h100");
  OK(ncclCommInitAll(all, RANKS, NULL));
  EXPECT(used_mib(0) == 1521);
  OK(ncclCommInitAll(pair, 2, NULL));
  EXPECT(used_mib(1) == 1521 + 544 && used_mib(2) == 1521);
  OK(ncclSend(NULL, 0, 0, 2, all[0], NULL));
  OK(ncclRecv(NULL, 0, 0, 0, all[2], NULL));
  EXPECT(used_mib(2) == 1521 + 235);
  for (int times = 0; times < 2; times++) OK(exchange_all(all));
  EXPECT(used_mib(2) == 1521 + 4 * 235);
  OK(ncclCommDestroy(all[2]));
  EXPECT(used_mib(2) == 1521 - 688);
}

CASE("NCCL fails on a full card, and takes nothing") {
  void *all[RANKS], *pair[2];
  use_card("h100");
  setenv("MOONPOOL_FAKE_BYTES", "1677721600", 1);
  OK(ncclCommInitAll(all, RANKS, NULL));
  EXPECT(ncclCommInitAll(pair, 2, NULL) == CUDA_FAILED && strstr(ncclGetLastError(NULL), "out of memory"));
  EXPECT(exchange_all(all) == CUDA_FAILED && used_mib(0) == 1521);
}

CASE("NCCL takes nothing of a card without a name") {
  void *all[RANKS];
  use_card("");
  OK(ncclCommInitAll(all, RANKS, NULL));
  EXPECT(!exchange_all(all) && used_mib(0) == 0);
}
