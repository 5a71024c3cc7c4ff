/* Processes that share cards. */
#include <dlfcn.h>
#include <signal.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "spec/bindings/fake_cuda/job.h"

enum { CARD_MIB = 1000 };

static void begin_job(void) {
  char number[32];
  snprintf(number, sizeof number, "%d", (int)getpid());
  setenv("MOONPOOL_FAKE_JOB", number, 1);
  snprintf(number, sizeof number, "%zu", (size_t)CARD_MIB * MIB);
  setenv("MOONPOOL_FAKE_BYTES", number, 1);
}

/* It holds its memory until it is killed, or this process ends. */
static pid_t start_neighbour(size_t mib, const char *variable, const char *value) {
  int ready[2], alive[2];
  char byte;
  EXPECT(!pipe(ready) && !pipe(alive));
  pid_t child = fork();
  if (!child) {
    close(alive[1]);
    if (variable) setenv(variable, value, 1);
    OK(cudaFree(plain(100 * MIB)));
    plain(mib * MIB);
    _exit(write(ready[1], "", 1) != 1 || read(alive[0], &byte, 1) < 0);
  }
  close(ready[1]);
  EXPECT(read(ready[0], &byte, 1) == 1);
  return child;
}

static size_t free_mib(int device) {
  size_t free_bytes, total_bytes;
  OK(cudaSetDevice(device));
  OK(cudaMemGetInfo(&free_bytes, &total_bytes));
  return free_bytes / MIB;
}

CASE("a process of the same job takes from the card until it dies, even while it is stopped") {
  begin_job();
  pid_t neighbour = start_neighbour(600, NULL, NULL);
  void *block;
  EXPECT(!kill(neighbour, SIGSTOP) && free_mib(0) == 400 && free_mib(1) == CARD_MIB && !cudaSetDevice(0));
  EXPECT(cudaMalloc(&block, 402 * MIB) == cudaErrorMemoryAllocation && !cudaMalloc(&block, 400 * MIB));
  EXPECT(!kill(neighbour, SIGKILL) && waitpid(neighbour, NULL, 0) == neighbour && free_mib(0) == 600);
}

CASE("a card is the same one under any number, and another job or machine has its own") {
  begin_job();
  start_neighbour(600, "CUDA_VISIBLE_DEVICES", "1");
  start_neighbour(200, "MOONPOOL_FAKE_MACHINE", "1");
  start_neighbour(100, "MOONPOOL_FAKE_JOB", "99999999999");
  EXPECT(free_mib(0) == CARD_MIB && free_mib(1) == 400);
}

CASE("NVML lists a card's processes with their bytes, and needs no CUDA") {
  begin_job();
  pid_t neighbour = start_neighbour(600, NULL, NULL);
  struct {
    unsigned process;
    uint64_t bytes;
    unsigned instances[2];
  } found[2];
  void *library = dlopen("libnvidia-ml.so.1", RTLD_NOW), *card;
  int (*card_at)(unsigned, void **) = dlsym(library, "nvmlDeviceGetHandleByIndex_v2");
  int (*list)(void *, unsigned *, void *) = dlsym(library, "nvmlDeviceGetComputeRunningProcesses_v3");
  int (*read_memory)(void *, uint64_t *) = dlsym(library, "nvmlDeviceGetMemoryInfo");
  unsigned count = 0;
  EXPECT(card_at && list && read_memory && !card_at(0, &card) && list(card, &count, NULL) == 7 && count == 1);
  plain(50 * MIB);
  count = 2;
  EXPECT(!list(card, &count, found) && count == 2);
  EXPECT(found[0].process == (unsigned)neighbour && found[0].bytes == 600 * MIB);
  EXPECT(found[1].process == (unsigned)getpid() && found[1].bytes == 50 * MIB);
  uint64_t memory[3];
  EXPECT(!read_memory(card, memory) && memory[1] == 350 * MIB && memory[2] == 650 * MIB);
}

CASE("processes that ask at once never hold more than the card between them") {
  enum { PROCESSES = 8 };
  begin_job();
  int counts[2], alive[2];
  EXPECT(!pipe(counts) && !pipe(alive));
  for (int each = 0; each < PROCESSES; each++) {
    if (fork()) continue;
    close(alive[1]);
    int blocks = 0;
    for (void *block; !cudaMalloc(&block, 2 * MIB);) blocks++;
    _exit(write(counts[1], &blocks, sizeof blocks) < 0 || read(alive[0], &blocks, 1) < 0);
  }
  size_t held_mib = 0;
  for (int each = 0, blocks; each < PROCESSES; each++) {
    EXPECT(read(counts[0], &blocks, sizeof blocks) == sizeof blocks);
    held_mib += 2 * (size_t)blocks;
  }
  EXPECT(held_mib <= CARD_MIB && held_mib >= CARD_MIB - 2 * PROCESSES && free_mib(0) == CARD_MIB - held_mib);
}
