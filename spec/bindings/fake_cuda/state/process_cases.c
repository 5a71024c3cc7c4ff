/* Unimplemented calls, violations and forks. */
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "spec/bindings/fake_cuda/job.h"

/* No library defines these here, so the loader leaves them to the fake. */
#pragma weak cudaMallocPitch
__attribute__((weak)) int cufftXtSetGPUs(void);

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

static void call_what_is_lacking(void) {
  int (*by_name)(void);
  void *block = plain(1);
  /* Through variables, or the compiler might take the addresses before the fake has set them. */
  cudaError_t (*volatile pitched)(void **, size_t *, size_t, size_t) = cudaMallocPitch;
  int (*volatile plan)(void) = cufftXtSetGPUs;
  EXPECT(pitched(&block, NULL, 1, 1) == cudaErrorNotSupported && cudaGetLastError() == cudaErrorNotSupported);
  EXPECT(plan() == 16 && cuArrayDestroy(NULL) == CUDA_ERROR_NOT_SUPPORTED);
  OK(cudaGetDriverEntryPointByVersion("cuNotInventedYet", (void **)&by_name, 12000, 0, NULL));
  EXPECT(by_name() == CUDA_ERROR_NOT_SUPPORTED);
}

CASE("an unimplemented call fails by name, with its own library's error") {
  char said[1024];
  OK(in_child(call_what_is_lacking, &said));
  EXPECT(!strcmp(said,
                 "moonpool: the fake GPU lacks cudaMallocPitch\nmoonpool: the fake GPU lacks cufftXtSetGPUs\n"
                 "moonpool: the fake GPU lacks cuArrayDestroy\nmoonpool: the fake GPU lacks cuNotInventedYet\n"));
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
