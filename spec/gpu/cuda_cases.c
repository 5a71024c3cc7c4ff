/* The CUDA back end, as a C program meets it. `make test` runs these on the fake driver, and `make gpu-test` on a real
 * one, where those that need an injected fault are skipped. */
#include <cuda.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "bindings/fake_cuda/fake_cuda.h"
#include "spec/support/harness.h"

#pragma weak fake_cuda_stall
#pragma weak fake_cuda_fail
#pragma weak fake_cuda_violations

static moonpool *allocator;

static void use_device(int ordinal) {
  CUdevice device;
  CUcontext context;
  OK(cuDeviceGet(&device, ordinal));
  OK(cuDevicePrimaryCtxRetain(&context, device));
  OK(cuCtxPushCurrent(context));
}

static void begin(void) {
  allocator = moonpool_default();
  EXPECT(allocator);
  use_device(0);
}

static void end(void) {
  char first[256];
  OK(moonpool_check(allocator));
  if (fake_cuda_violations && fake_cuda_violations(first, sizeof first)) fail_case(__FILE__, __LINE__, first);
}

static void need_fake(void) {
  if (!fake_cuda_fail) skip_case("it needs the fake driver");
}

static void need_two_devices(void) {
  int count;
  OK(cuDeviceGetCount(&count));
  if (count < 2) skip_case("it needs two devices");
}

static CUstream new_stream(void) {
  CUstream stream;
  OK(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
  return stream;
}

static void touch(void *block, size_t size, CUstream stream) {
  OK(cuMemsetD8Async((CUdeviceptr)block, 1, size, stream));
}

#pragma weak cuLaunchHostFunc
static atomic_bool stalled;

static void sit_out_stall(void *unused) {
  while (stalled) usleep(100);
}

static void stall(CUstream stream, bool on) {
  stalled = on;
  if (fake_cuda_stall) {
    fake_cuda_stall(stream, on);
  } else {
    OK(on ? cuLaunchHostFunc(stream, sit_out_stall, NULL) : cuCtxSynchronize());
  }
}

static int64_t reserved(int device) { return stats_of(allocator, device).reserved_bytes.all.current; }

CASE("a block can be written, is reused, and goes back to the driver") {
  begin();
  void *block = must_alloc(allocator, 0, 100 * MIB, NULL);
  touch(block, 100 * MIB, NULL);
  OK(moonpool_free(allocator, block));
  EXPECT(must_alloc(allocator, 0, 100 * MIB, (void *)CU_STREAM_LEGACY) == block);
  OK(moonpool_free(allocator, block));
  OK(moonpool_empty_cache(allocator, 0));
  EXPECT(reserved(0) == 0 && stats_of(allocator, 0).driver_ns > 0);
  end();
}

static void *use_without_context(void *unused) {
  OK(moonpool_free(allocator, must_alloc(allocator, 0, MIB, NULL)));
  OK(moonpool_empty_cache(allocator, 0));
  CUcontext current;
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
  OK(cuCtxGetCurrent(&current));
  OK(cuThreadExchangeStreamCaptureMode(&mode));
  EXPECT(current == NULL && mode == CU_STREAM_CAPTURE_MODE_GLOBAL);
  return NULL;
}

CASE("a thread with no context can allocate, and is left as it was") {
  begin();
  pthread_t thread;
  OK(pthread_create(&thread, NULL, use_without_context, NULL));
  OK(pthread_join(thread, NULL));
  end();
}

CASE("a request goes to its own device, whichever is current") {
  begin();
  need_two_devices();
  size_t before, after, total;
  OK(cuMemGetInfo(&before, &total));
  void *block = must_alloc(allocator, 1, 1024 * MIB, NULL);
  OK(cuMemGetInfo(&after, &total));
  EXPECT(after + 512 * MIB > before && reserved(1) >= (int64_t)(1024 * MIB));
  OK(moonpool_free(allocator, block));
  OK(moonpool_empty_cache(allocator, 1));
  end();
}

CASE("a block that a stalled stream uses is not reused until the stream moves") {
  begin();
  CUstream side = new_stream();
  void *block = must_alloc(allocator, 0, 40 * MIB, NULL);
  touch(block, 512, side); /* The first launch may load a module, which waits for the device. */
  OK(moonpool_free(allocator, must_alloc(allocator, 0, 40 * MIB, NULL)));
  stall(side, true);
  touch(block, 40 * MIB, side);
  OK(moonpool_record_stream(allocator, block, 0, side));
  OK(moonpool_free(allocator, block));
  EXPECT(must_alloc(allocator, 0, 40 * MIB, NULL) != block);
  stall(side, false);
  EXPECT(must_alloc(allocator, 0, 40 * MIB, NULL) == block);
  end();
}

CASE("running out of memory releases the cache, and then fails cleanly") {
  begin();
  size_t available, total;
  void *block;
  OK(cuMemGetInfo(&available, &total));
  OK(moonpool_free(allocator, must_alloc(allocator, 0, available / 10 * 6, new_stream())));
  must_alloc(allocator, 0, available / 10 * 7, NULL);
  EXPECT(moonpool_alloc(allocator, 0, available / 2, NULL, &block) == MOONPOOL_ERROR_OOM);
  EXPECT(!strncmp(moonpool_last_error(), "CUDA out of memory.", strlen("CUDA out of memory.")));
  touch(must_alloc(allocator, 0, MIB, NULL), MIB, NULL);
  OK(cuCtxSynchronize());
  end();
}

static void write_marks(void *block, size_t size, unsigned char mark) {
  for (size_t at = 0; at < size; at += 10 * MIB) OK(cuMemcpyHtoD((CUdeviceptr)block + at, &mark, 1));
  OK(cuMemcpyHtoD((CUdeviceptr)block + size - 1, &mark, 1));
}

static void expect_marks(void *block, size_t size, unsigned char mark) {
  for (size_t at = 0; at < size + 10 * MIB; at += 10 * MIB) {
    unsigned char seen = 0;
    OK(cuMemcpyDtoH(&seen, (CUdeviceptr)block + (at < size ? at : size - 1), 1));
    EXPECT(seen == mark);
  }
}

static void begin_with_default(void) {
  setenv("MOONPOOL_POLICY", "default:page=20MiB", 1);
  setenv("MOONPOOL_FAKE_BACKED", "1", 1);
  begin();
}

CASE("a stitched block and its neighbours keep their bytes, even when its unused tail is unmapped") {
  begin_with_default();
  void *blocks[4];
  for (size_t i = 0; i < 4; i++) {
    blocks[i] = must_alloc(allocator, 0, 110 * MIB, NULL);
    write_marks(blocks[i], 110 * MIB, (unsigned char)i);
  }
  OK(moonpool_free(allocator, blocks[0]));
  OK(moonpool_free(allocator, blocks[2]));
  void *stitched = must_alloc(allocator, 0, 200 * MIB, NULL);
  EXPECT(reserved(0) == (int64_t)(440 * MIB));
  touch(stitched, 200 * MIB, NULL);
  OK(moonpool_free(allocator, stitched));
  EXPECT(must_alloc(allocator, 0, 120 * MIB, NULL) == stitched);
  write_marks(stitched, 120 * MIB, 9);
  OK(moonpool_empty_cache(allocator, 0));
  EXPECT(reserved(0) == (int64_t)((3 * 110 + 20) * MIB));
  expect_marks(stitched, 120 * MIB, 9);
  expect_marks(blocks[1], 110 * MIB, 1);
  expect_marks(blocks[3], 110 * MIB, 3);
  end();
}

CASE("under a limit, a stream takes a stalled stream's memory without the thread waiting") {
  begin_with_default();
  CUstream busy = new_stream(), other = new_stream();
  OK(moonpool_set_limit(allocator, 0, 100 * MIB));
  void *block = must_alloc(allocator, 0, 100 * MIB, busy);
  touch(block, 512, busy);
  stall(busy, true);
  touch(block, 100 * MIB, busy);
  OK(moonpool_free(allocator, block));
  EXPECT(must_alloc(allocator, 0, 100 * MIB, other) == block && stats_of(allocator, 0).host_waits == 0);
  stall(busy, false);
  end();
}

CASE("a driver that cannot map, or refuses to, gets plain segments") {
  need_fake();
  if (fork()) {
    setenv("MOONPOOL_FAKE_NO_MAPPING", "1", 1);
    int status;
    EXPECT(wait(&status) > 0 && status == 0);
  }
  begin_with_default();
  fake_cuda_fail("cuMemCreate", CUDA_ERROR_NOT_SUPPORTED, 1000);
  must_alloc(allocator, 0, 30 * MIB, NULL);
  EXPECT(reserved(0) == (int64_t)(30 * MIB));
  end();
}

CASE("the fake driver reports a page that cannot be exported, and a call outside relaxed mode or a context") {
  need_fake();
  begin();
  char first[256];
  CUmemGenericAllocationHandle handle;
  CUdeviceptr pointer;
  CUmemAllocationProp page = {.type = CU_MEM_ALLOCATION_TYPE_PINNED, .location.type = CU_MEM_LOCATION_TYPE_DEVICE};
  cuMemCreate(&handle, 2 * MIB, &page, 0);
  EXPECT(fake_cuda_violations(first, sizeof first) && strstr(first, "cannot be exported"));
  OK(cuStreamBeginCapture(new_stream(), CU_STREAM_CAPTURE_MODE_GLOBAL));
  EXPECT(cuMemAlloc(&pointer, 1) && fake_cuda_violations(first, sizeof first) && strstr(first, "outside relaxed mode"));
  OK(cuCtxPopCurrent(NULL));
  EXPECT(cuMemAlloc(&pointer, 1) && fake_cuda_violations(first, sizeof first) && strstr(first, "no current context"));
}

static void allocate_in_capture(bool declared) {
  begin();
  CUstream stream = new_stream(), side = new_stream();
  void *shared = must_alloc(allocator, 0, MIB, NULL), *too_large;
  OK(moonpool_record_stream(allocator, shared, 0, side));
  OK(moonpool_free(allocator, must_alloc(allocator, 0, 50 * MIB, NULL)));
  OK(moonpool_pool_retain(allocator, 0, 1));
  OK(moonpool_route_begin(allocator, 0, 1, NULL, NULL));
  if (declared) OK(moonpool_capture_begin(allocator, 0));
  OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));

  touch(must_alloc(allocator, 0, 30 * MIB, stream), 30 * MIB, stream);
  OK(moonpool_free(allocator, shared));
  size_t nearly_all = (size_t)stats_of(allocator, 0).capacity_bytes - 40 * MIB;
  EXPECT(moonpool_alloc(allocator, 0, nearly_all, stream, &too_large) == MOONPOOL_ERROR_OOM);
  OK(moonpool_empty_cache(allocator, 0));

  CUgraph graph;
  OK(cuStreamEndCapture(stream, &graph));
  if (declared) OK(moonpool_capture_end(allocator, 0));
  OK(moonpool_route_end(allocator, 0, 1));
  OK(moonpool_empty_cache(allocator, 0));
  EXPECT(reserved(0) == (int64_t)(30 * MIB));
  end();
}

CASE("a declared capture survives growth, frees and running out of memory") { allocate_in_capture(true); }

CASE("so does a routed capture that only the driver knows of") { allocate_in_capture(false); }

CASE("a capture in global mode survives a release on another device") {
  begin();
  need_two_devices();
  CUstream stream = new_stream();
  CUgraph graph;
  OK(moonpool_free(allocator, must_alloc(allocator, 1, MIB, NULL)));
  OK(moonpool_capture_begin(allocator, 0));
  OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  OK(moonpool_empty_cache(allocator, 1));
  OK(cuStreamEndCapture(stream, &graph));
  EXPECT(reserved(1) == 0);
  end();
}

CASE("memory of a destroyed stream can be released") {
  begin();
  CUstream stream = new_stream();
  void *block = must_alloc(allocator, 0, 30 * MIB, stream);
  touch(block, 30 * MIB, stream);
  OK(cuStreamDestroy(stream));
  OK(moonpool_free(allocator, block));
  OK(moonpool_empty_cache(allocator, 0));
  EXPECT(reserved(0) == 0);
  end();
}

static void expect_clean_exit(pid_t child) {
  int status;
  EXPECT(child > 0 && waitpid(child, &status, 0) == child && status == 0);
}

CASE("in a child forked after CUDA started, free does nothing and alloc fails") {
  begin();
  void *block = must_alloc(allocator, 0, MIB, NULL), *other;
  pid_t child = fork();
  if (!child) {
    OK(moonpool_free(allocator, block));
    EXPECT(moonpool_alloc(allocator, 0, MIB, NULL, &other) == MOONPOOL_ERROR_MISUSE &&
           strstr(moonpool_last_error(), "fork"));
    _exit(0);
  }
  expect_clean_exit(child);
  OK(moonpool_free(allocator, block));
  end();
}

CASE("a child forked before CUDA started begins afresh") {
  pid_t child = fork();
  if (!child) {
    begin();
    must_alloc(allocator, 0, MIB, NULL);
    _exit(0);
  }
  expect_clean_exit(child);
}

static void run_out_of_memory(void) {
  void *block;
  EXPECT(moonpool_alloc(allocator, 0, (size_t)1 << 45, NULL, &block) == MOONPOOL_ERROR_OOM);
}

CASE("an OOM's snapshot is on disk before the error") {
  char folder[] = "/tmp/moonpool-XXXXXX";
  EXPECT(mkdtemp(folder) && !chdir(folder));
  pid_t child = fork();
  if (!child) {
    setenv("MOONPOOL_OUT", "", 1);
    setenv("MOONPOOL_POLICY", "oom_observer:folder=.,filename=oom,burst=1,reports=", 1);
    begin();
    EXPECT(moonpool_set_stack_source(allocator, moonpool_native_stack, NULL) == 0 && !chdir("/"));
    run_out_of_memory();
    EXPECT(!chdir(folder) && !access("oom_snapshot.pickle", F_OK));
    run_out_of_memory();
    EXPECT(!access("oom_2_snapshot.pickle", F_OK));
    exit(0);
  }
  expect_clean_exit(child);
  EXPECT(!unlink("oom_snapshot.pickle") && !unlink("oom_2_snapshot.pickle") && !rmdir(folder));
}

CASE("a bad MOONPOOL_POLICY gives no allocator, and says why") {
  setenv("MOONPOOL_POLICY", "pytorhc", 1);
  EXPECT(!moonpool_default());
  EXPECT(!strcmp(moonpool_last_error(), "MOONPOOL_POLICY: unknown policy \"pytorhc\"; did you mean \"pytorch\"?"));
}

static void expect_error_for(int code, int expected) {
  pid_t child = fork();
  if (!child) {
    setenv("MOONPOOL_POLICY", "pytorch", 1);
    begin();
    void *block = must_alloc(allocator, 0, 512, NULL), *other;
    fake_cuda_fail("cuMemAlloc", code, 100);
    EXPECT(moonpool_alloc(allocator, 0, 50 * MIB, NULL, &other) == expected);
    EXPECT(stats_of(allocator, 0).num_ooms == (expected == MOONPOOL_ERROR_OOM));
    EXPECT(moonpool_alloc(allocator, 0, 512, NULL, &other) == (expected == MOONPOOL_ERROR_STICKY ? expected : 0));
    OK(moonpool_free(allocator, block));
    _exit(0);
  }
  expect_clean_exit(child);
}

CASE("the driver's errors are told apart, and a sticky one lasts") {
  need_fake();
  expect_error_for(CUDA_ERROR_ASSERT, MOONPOOL_ERROR_STICKY);
  expect_error_for(CUDA_ERROR_OUT_OF_MEMORY, MOONPOOL_ERROR_OOM);
  expect_error_for(CUDA_ERROR_INVALID_VALUE, MOONPOOL_ERROR_DRIVER);
}

CASE("frees put up with a driver that is shutting down") {
  need_fake();
  begin();
  void *block = must_alloc(allocator, 0, MIB, NULL);
  OK(moonpool_free(allocator, must_alloc(allocator, 0, 50 * MIB, NULL)));
  OK(moonpool_record_stream(allocator, block, 0, new_stream()));
  fake_cuda_fail("cuCtxGetCurrent", CUDA_ERROR_DEINITIALIZED, 1000);
  OK(moonpool_free(allocator, block));
  OK(moonpool_empty_cache(allocator, 0));
  end();
}

CASE("a driver without context-wide events still releases memory") {
  need_fake();
  setenv("MOONPOOL_FAKE_DRIVER_VERSION", "12010", 1);
  begin();
  OK(moonpool_free(allocator, must_alloc(allocator, 0, MIB, NULL)));
  OK(moonpool_empty_cache(allocator, 0));
  EXPECT(reserved(0) == 0);
  end();
}
