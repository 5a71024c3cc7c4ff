/* Asks the job's own cuDNN for its engines and their workspaces, and estimates them if that cannot answer.
 *
 * From 9.8 on, cuDNN takes a description of a device in place of a handle, so that plans can be made ahead of time on
 * a machine with no GPU. So each descriptor of the graph is made again in the real library, which then answers as it
 * would on the card. */
#include "bindings/fake_cuda/libraries/cudnn_heuristics.h"

#include <dlfcn.h>
#include <stdio.h>

#include "bindings/fake_cuda/state/unimplemented.h"

enum { DEVICE_JSON = 2702, MOST_NOTES = 32, FIRST_DEVICELESS_VERSION = 90800 };

/* ---- The real library ---- */

static struct {
  int (*create)(int kind, void **out);
  int (*destroy)(void *twin);
  int (*set)(void *twin, int name, int type, int64_t count, const void *values);
  int (*get)(void *twin, int name, int type, int64_t room, int64_t *count, void *values);
  int (*finalize)(void *twin);
  void *device; /* NULL if it cannot be asked. All of the fake's devices are alike. */
} real;

/* One thread asks at a time, since the twins of a graph are made as they are needed. */
static pthread_mutex_t asking_mutex = PTHREAD_MUTEX_INITIALIZER;

static void begin_asking(void) {
  pthread_mutex_lock(&asking_mutex);
  is_asking_real_library = true;
}

static void end_asking(void) {
  is_asking_real_library = false;
  pthread_mutex_unlock(&asking_mutex);
}

#define FACT(name) attribute_of(0, CU_DEVICE_ATTRIBUTE_##name)

static void *describe_device(void) {
  char json[1024];
  int length = snprintf(
      json, sizeof json,
      "{\"deviceVer\":%d,\"multiProcessorCount\":%d,\"warpSize\":%d,\"maxSharedMemoryPerBlock\":%d,"
      "\"maxSharedMemoryPerBlockOptin\":%d,\"reservedSharedMemoryPerBlock\":%d,\"oversizedSharedMemoryPerBlock\":0,"
      "\"maxRegistersPerSM\":%d,\"regsPerBlock\":%d,\"maxCtasPerSM\":%d,\"maxThreadsPerBlock\":%d,"
      "\"maxThreadsPerSM\":%d,\"totalGlobalMem\":%zu,\"l2CacheSize\":%d,\"smClockRateKHz\":%d,\"memClockRateKHz\":%d,"
      "\"maxBlockSize\":[%d,%d,%d],\"maxGridSize\":[%d,%d,%d],\"supportCoopLaunch\":1,\"pciDeviceId\":0,"
      "\"isTccDriver\":0,\"cudaDeviceId\":0,\"driverVer\":%d,\"deviceName\":\"moonpool\"}",
      FACT(COMPUTE_CAPABILITY_MAJOR) * 100 + FACT(COMPUTE_CAPABILITY_MINOR) * 10, FACT(MULTIPROCESSOR_COUNT),
      FACT(WARP_SIZE), FACT(MAX_SHARED_MEMORY_PER_BLOCK), FACT(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
      FACT(RESERVED_SHARED_MEMORY_PER_BLOCK), FACT(MAX_REGISTERS_PER_MULTIPROCESSOR), FACT(MAX_REGISTERS_PER_BLOCK),
      FACT(MAX_BLOCKS_PER_MULTIPROCESSOR), FACT(MAX_THREADS_PER_BLOCK), FACT(MAX_THREADS_PER_MULTIPROCESSOR),
      this_card()->bytes, FACT(L2_CACHE_SIZE), FACT(CLOCK_RATE), FACT(MEMORY_CLOCK_RATE), FACT(MAX_BLOCK_DIM_X),
      FACT(MAX_BLOCK_DIM_Y), FACT(MAX_BLOCK_DIM_Z), FACT(MAX_GRID_DIM_X), FACT(MAX_GRID_DIM_Y), FACT(MAX_GRID_DIM_Z),
      driver_version());
  void *device;
  if (real.create(DEVICE_PROPERTIES, &device)) return NULL;
  if (!real.set(device, DEVICE_JSON, TYPE_CHAR, length, json) && !real.finalize(device)) return device;
  real.destroy(device);
  return NULL;
}

static void find_real_library(void) {
  void *library = dlopen("libcudnn.so.9", RTLD_LAZY | RTLD_NOLOAD);
  size_t (*version)(void) = library ? dlsym(library, "cudnnGetVersion") : NULL;
  if (!version || version() < FIRST_DEVICELESS_VERSION) return;
  real.create = dlsym(library, "cudnnBackendCreateDescriptor");
  real.destroy = dlsym(library, "cudnnBackendDestroyDescriptor");
  real.set = dlsym(library, "cudnnBackendSetAttribute");
  real.get = dlsym(library, "cudnnBackendGetAttribute");
  real.finalize = dlsym(library, "cudnnBackendFinalize");
  if (real.create && real.destroy && real.set && real.get && real.finalize) real.device = describe_device();
}

static bool create_twin(descriptor *own) {
  own->destroy_twin = real.destroy;
  return !real.create(own->kind, &own->twin);
}

static void *twin_of(descriptor *own);

/* Our handles mean nothing to the real library, so they are left out. */
static bool set_in_twin(void *twin, const attribute *given) {
  if (given->type == TYPE_HANDLE) return true;
  if (given->type != TYPE_DESCRIPTOR)
    return !real.set(twin, given->name, given->type, (int64_t)given->count, given->values);
  void **twins = calloc(given->count + 1, sizeof *twins);
  bool is_set = twins;
  for (size_t i = 0; is_set && i < given->count; i++) is_set = (twins[i] = twin_of((descriptor *)given->values[i]));
  is_set = is_set && !real.set(twin, given->name, given->type, (int64_t)given->count, twins);
  free(twins);
  return is_set;
}

/* NULL if the real library refuses it. */
static void *twin_of(descriptor *own) {
  if (own->kind == DEVICE_PROPERTIES) return real.device;
  if (own->twin || !create_twin(own)) return own->twin;
  bool is_set = own->kind != HEURISTICS || !real.set(own->twin, HEURISTICS_DEVICE, TYPE_DESCRIPTOR, 1, &real.device);
  for (const attribute *each = own->attributes; each && is_set; each = each->next)
    is_set = set_in_twin(own->twin, each);
  if (is_set && !real.finalize(own->twin)) return own->twin;
  real.destroy(own->twin);
  return own->twin = NULL;
}

/* PyTorch reads an engine's notes, to pass over those that are not deterministic or that use TF32. */
static int add_engine(descriptor *config) {
  int64_t index = config->rank, count = 0, note_count = 0;
  int notes[MOST_NOTES];
  void *twin;
  if (config->twin && !real.create(ENGINE, &twin)) {
    if (!real.get(config->twin, CONFIG_ENGINE, TYPE_DESCRIPTOR, 1, &count, &twin)) {
      real.get(twin, ENGINE_INDEX, TYPE_INT64, 1, &count, &index);
      if (real.get(twin, ENGINE_NUMERICAL_NOTES, TYPE_NUMERICAL_NOTE, MOST_NOTES, &note_count, notes)) note_count = 0;
    }
    real.destroy(twin);
  }
  descriptor *engine = new_descriptor(ENGINE);
  bool failed = !engine || set_attribute(engine, ENGINE_INDEX, TYPE_INT64, 1, &index) ||
                set_attribute(engine, ENGINE_NUMERICAL_NOTES, TYPE_NUMERICAL_NOTE, (size_t)note_count, notes) ||
                set_attribute(config, CONFIG_ENGINE, TYPE_DESCRIPTOR, 1, &engine);
  if (engine) engine->is_final = true;
  release(engine);
  return failed ? ALLOC_FAILED : 0;
}

/* With `twin`, the configs are the real library's. */
static int add_configs(descriptor *heuristics, size_t room, void *twin) {
  descriptor **configs = calloc(room, sizeof *configs);
  void **twins = calloc(room, sizeof *twins);
  int failure = configs && twins ? 0 : ALLOC_FAILED;
  for (size_t i = 0; !failure && i < room; i++) {
    configs[i] = new_descriptor(CONFIG);
    if (!configs[i] || (twin && !create_twin(configs[i]))) failure = ALLOC_FAILED;
    if (!failure) twins[i] = configs[i]->twin;
  }
  int64_t count = (int64_t)room;
  if (!failure && twin) failure = real.get(twin, HEURISTICS_RESULTS, TYPE_DESCRIPTOR, count, &count, twins);
  for (int64_t i = 0; !failure && i < count; i++) {
    configs[i]->graph = retain(find_descriptor(heuristics, HEURISTICS_GRAPH, 0));
    configs[i]->rank = i;
    failure = add_engine(configs[i]);
  }
  if (!failure && !count) failure = NOT_SUPPORTED;
  if (!failure) failure = set_attribute(heuristics, HEURISTICS_RESULTS, TYPE_DESCRIPTOR, (size_t)count, configs);
  for (size_t i = 0; configs && i < room; i++) release(configs[i]);
  free(configs);
  free(twins);
  return failure;
}

/* An engine that needs a real device is missing from the answer, so no answer does not mean that a card has none. */
int list_configs(descriptor *heuristics) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  begin_asking();
  pthread_once(&once, find_real_library);
  void *twin = real.device ? twin_of(heuristics) : NULL;
  int64_t count = 0;
  if (twin && real.get(twin, HEURISTICS_RESULTS, TYPE_DESCRIPTOR, 0, &count, NULL)) count = 0;
  bool has_answered = count > 0 && !add_configs(heuristics, (size_t)count, twin);
  end_asking();
  return has_answered ? 0 : add_configs(heuristics, 2, NULL);
}

/* ---- The estimate: an engine for tensor cores, and then one that needs no workspace ---- */

const descriptor *convolution_in(const descriptor *operation_graph) {
  const descriptor *step;
  for (size_t i = 0; (step = find_descriptor(operation_graph, GRAPH_OPERATIONS, i)); i++) {
    if (step->kind == FORWARD || step->kind == FILTER_GRADIENT || step->kind == DATA_GRADIENT) break;
  }
  return step;
}

/* Tensor cores take channels last, so the input, the output and the filter are each copied if they are not. */
static int64_t estimate_workspace(const descriptor *convolution) {
  int first = convolution->kind == FORWARD ? 703 : convolution->kind == DATA_GRADIENT ? 709 : 715; /* the filter */
  int64_t total = 0;
  for (int name = first; name < first + 3; name++) {
    const descriptor *tensor = find_descriptor(convolution, name, 0);
    const attribute *sizes = find_attribute(tensor, TENSOR_SIZES), *strides = find_attribute(tensor, TENSOR_STRIDES);
    const attribute *type = find_attribute(tensor, TENSOR_TYPE);
    if (!sizes || !strides || !type || sizes->count < 3 || strides->count != sizes->count) return -1;
    int64_t size = (int64_t)element_bytes((int)type->values[0]);
    bool has_tensor_cores = size <= 2 || (size == 4 && FACT(COMPUTE_CAPABILITY_MAJOR) >= 8);
    if (name == first && (!has_tensor_cores || sizes->values[1] == 1)) return 0; /* or it is depthwise */
    for (size_t i = 0; i < sizes->count; i++) size *= sizes->values[i];
    if (strides->values[1] != 1) total += size;
  }
  return total;
}

int64_t workspace_of(const descriptor *config) {
  if (!config->twin) {
    const descriptor *convolution = convolution_in(config->graph);
    return convolution && config->rank == 0 ? estimate_workspace(convolution) : 0;
  }
  int64_t size, count;
  begin_asking();
  real.finalize(config->twin); /* It fails if this is the second time, which does no harm. */
  if (real.get(config->twin, CONFIG_WORKSPACE, TYPE_INT64, 1, &count, &size)) size = -1;
  end_asking();
  return size;
}
