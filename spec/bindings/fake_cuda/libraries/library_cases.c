/* What PyTorch does not reach of the libraries: cuDNN's estimate, cuFFT's own work areas and cuRAND. */
#include "spec/bindings/fake_cuda/job.h"

/* The prototypes and the numbers are those of the libraries' headers, which may be absent. */
int cudnnBackendCreateDescriptor(int kind, void **out);
int cudnnBackendDestroyDescriptor(void *descriptor);
int cudnnBackendSetAttribute(void *descriptor, int name, int type, int64_t count, const void *values);
int cudnnBackendGetAttribute(void *descriptor, int name, int type, int64_t room, int64_t *count, void *values);
int cudnnBackendFinalize(void *descriptor);
int cufftCreate(int *plan);
int cufftSetAutoAllocation(int plan, int allocates);
int cufftMakePlan1d(int plan, int length, int type, int batch, size_t *size);
int cufftPlan1d(int *plan, int length, int type, int batch);
int cufftSetWorkArea(int plan, void *area);
int cufftExecC2C(int plan, void *input, void *output, int direction);
int cufftDestroy(int plan);
int curandCreateGenerator(void **out, int type);
int curandGenerateNormal(void *generator, float *out, size_t count, float mean, float deviation);
int curandDestroyGenerator(void *generator);

enum { CONFIG = 3, HEURISTICS = 4, PLAN = 5, CONVOLUTION = 10, GRAPH = 15, TENSOR = 17 };
enum { DATA_TYPE = 1, INT64 = 3, DESCRIPTOR = 15, HALF = 2, C2C = 0x29, DEFAULT_GENERATOR = 100 };

static void *create(int kind) {
  void *made;
  OK(cudnnBackendCreateDescriptor(kind, &made));
  return made;
}

/* The part lives on in the whole. */
static void *holding(void *whole, int name, void *part) {
  OK(cudnnBackendSetAttribute(whole, name, DESCRIPTOR, 1, &part));
  OK(cudnnBackendDestroyDescriptor(part));
  return whole;
}

static void *finalized(void *made) {
  OK(cudnnBackendFinalize(made));
  return made;
}

static void *square_tensor(int64_t count, int64_t channels, int64_t side, bool channels_last) {
  void *made = create(TENSOR);
  int64_t first[] = {channels * side * side, side * side, side, 1};
  int64_t last[] = {channels * side * side, 1, side * channels, channels};
  OK(cudnnBackendSetAttribute(made, 901, DATA_TYPE, 1, &(int){HALF}));
  OK(cudnnBackendSetAttribute(made, 902, INT64, 4, (int64_t[]){count, channels, side, side}));
  OK(cudnnBackendSetAttribute(made, 903, INT64, 4, channels_last ? last : first));
  return finalized(made);
}

/* Of the engine at `rank`, for a 3x3 convolution of 64 channels over two images with sides of 128. */
static int64_t workspace(bool channels_last, int rank) {
  void *step = holding(create(CONVOLUTION), 703, square_tensor(64, 64, 3, channels_last));
  holding(holding(step, 704, square_tensor(2, 64, 128, channels_last)), 705, square_tensor(2, 64, 128, channels_last));
  void *graph = finalized(holding(create(GRAPH), 801, finalized(step)));
  void *heuristics = finalized(holding(create(HEURISTICS), 201, graph)), *configs[] = {create(CONFIG), create(CONFIG)};
  int64_t count, size;
  EXPECT(!cudnnBackendGetAttribute(heuristics, 202, DESCRIPTOR, 2, &count, configs) && count == 2);
  OK(cudnnBackendDestroyDescriptor(heuristics) || cudnnBackendDestroyDescriptor(configs[!rank]));
  void *plan = holding(create(PLAN), 401, configs[rank]);
  EXPECT(cudnnBackendGetAttribute(plan, 402, INT64, 1, &count, &size) == 2004); /* not finalized */
  OK(cudnnBackendGetAttribute(finalized(plan), 402, INT64, 1, &count, &size));
  OK(cudnnBackendDestroyDescriptor(plan));
  return size;
}

CASE("with no real cuDNN, a convolution copies its tensors to channels-last, or falls back to no workspace") {
  EXPECT(workspace(false, 0) == 2 * (2 * 2 * 64 * 128 * 128 + 64 * 64 * 3 * 3));
  EXPECT(workspace(false, 1) == 0 && workspace(true, 0) == 0);
}

static size_t free_bytes(void) {
  size_t available, total;
  OK(cudaMemGetInfo(&available, &total));
  return available;
}

CASE("cuFFT takes a plan's work area from the card until the plan is destroyed") {
  setenv("MOONPOOL_FAKE_KERNEL_BYTES", "0", 1);
  size_t before = free_bytes();
  int plan;
  OK(cufftPlan1d(&plan, 1024, C2C, 1024));
  EXPECT(free_bytes() == before - 8 * MIB);
  EXPECT(!cufftDestroy(plan) && free_bytes() == before && cufftDestroy(plan) == 1);
  EXPECT(cufftPlan1d(&plan, 1 << 30, C2C, 1024) == 2 && free_bytes() == before);
}

CASE("a transform whose caller is to bring the work area fails without one") {
  int plan;
  size_t size;
  void *data = plain(MIB);
  OK(cufftCreate(&plan) || cufftSetAutoAllocation(plan, 0) || cufftMakePlan1d(plan, 131, C2C, 1, &size));
  EXPECT(size == 2 * 512 * 8); /* 131 is a prime above 127, and 512 is the power of two after twice that. */
  EXPECT(cufftExecC2C(plan, data, data, 1) == 13);
  OK(cufftSetWorkArea(plan, data) || cufftExecC2C(plan, data, data, 1) || cufftDestroy(plan));
}

CASE("cuRAND makes normal numbers only in pairs") {
  void *generator;
  float *numbers = plain(MIB);
  OK(curandCreateGenerator(&generator, DEFAULT_GENERATOR));
  EXPECT(!curandGenerateNormal(generator, numbers, 4, 0, 1) &&
         curandGenerateNormal(generator, numbers, 3, 0, 1) == 105);
  OK(curandDestroyGenerator(generator));
}
