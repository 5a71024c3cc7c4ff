/* Asks the job's own cuDNN for its engines and their workspaces, and estimates them if that cannot answer.
 *
 * From 9.8 on, cuDNN takes a description of a device in place of a handle, so that plans can be made ahead of time on
 * a machine with no GPU. So each descriptor of the graph is made again in the real library, which then answers as it
 * would on the card. */
#include "bindings/fake_cuda/libraries/cudnn_heuristics.h"

#include <dlfcn.h>
#include <stdio.h>

#include "bindings/fake_cuda/state/unimplemented.h"
#include "support/array.h"

enum { DEVICE_JSON = 2702, MOST_NOTES = 32, FIRST_DEVICELESS_VERSION = 90800, FALLBACK_MODE = 2 };

/* ---- The real library ---- */

static struct {
  int (*create)(int kind, void **out);
  int (*destroy)(void *twin);
  int (*set)(void *twin, int name, int type, int64_t count, const void *values);
  int (*get)(void *twin, int name, int type, int64_t room, int64_t *count, void *values);
  int (*finalize)(void *twin);
  void *device; /* NULL if it cannot be asked. All of the fake's devices are alike. */
} real;

#define FACT(name) attribute_of(0, CU_DEVICE_ATTRIBUTE_##name)

/* Each version of cuDNN insists on the keys that it knows, and passes over the others. These are those up to 9.29. */
static void *describe_device(void) {
  const struct {
    const char *key;
    int value;
  } facts[] = {{"deviceVer", FACT(COMPUTE_CAPABILITY_MAJOR) * 100 + FACT(COMPUTE_CAPABILITY_MINOR) * 10},
               {"driverVer", driver_version()},
               {"multiProcessorCount", FACT(MULTIPROCESSOR_COUNT)},
               {"smCountOrigin", 0},
               {"warpSize", FACT(WARP_SIZE)},
               {"maxSharedMemoryPerBlock", FACT(MAX_SHARED_MEMORY_PER_BLOCK)},
               {"maxSharedMemoryPerBlockOptin", FACT(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)},
               {"reservedSharedMemoryPerBlock", FACT(RESERVED_SHARED_MEMORY_PER_BLOCK)},
               {"oversizedSharedMemoryPerBlock", 0},
               {"maxRegistersPerSM", FACT(MAX_REGISTERS_PER_MULTIPROCESSOR)},
               {"regsPerBlock", FACT(MAX_REGISTERS_PER_BLOCK)},
               {"maxCtasPerSM", FACT(MAX_BLOCKS_PER_MULTIPROCESSOR)},
               {"maxThreadsPerBlock", FACT(MAX_THREADS_PER_BLOCK)},
               {"maxThreadsPerSM", FACT(MAX_THREADS_PER_MULTIPROCESSOR)},
               {"l2CacheSize", FACT(L2_CACHE_SIZE)},
               {"smClockRateKHz", FACT(CLOCK_RATE)},
               {"memClockRateKHz", FACT(MEMORY_CLOCK_RATE)},
               {"memoryBusWidth", FACT(GLOBAL_MEMORY_BUS_WIDTH)},
               {"supportCoopLaunch", FACT(COOPERATIVE_LAUNCH)},
               {"pciDeviceId", 0},
               {"isTccDriver", 0},
               {"cudaDeviceId", 0}};
  char json[2048];
  int length = snprintf(json, sizeof json,
                        "{\"deviceName\":\"%s\",\"totalGlobalMem\":%zu,\"maxBlockSize\":[%d,%d,%d],"
                        "\"maxGridSize\":[%d,%d,%d]",
                        this_card()->name, this_card()->bytes, FACT(MAX_BLOCK_DIM_X), FACT(MAX_BLOCK_DIM_Y),
                        FACT(MAX_BLOCK_DIM_Z), FACT(MAX_GRID_DIM_X), FACT(MAX_GRID_DIM_Y), FACT(MAX_GRID_DIM_Z));
  for (size_t i = 0; i < MP_COUNT(facts); i++) {
    length += snprintf(json + length, sizeof json - (size_t)length, ",\"%s\":%d%s", facts[i].key, facts[i].value,
                       i + 1 == MP_COUNT(facts) ? "}" : "");
  }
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

/* The real library takes most of a MiB for a graph of attention, and a job may keep one for each length. */
static void destroy_twins(descriptor *own) {
  if (own->twin) real.destroy(own->twin);
  own->twin = NULL;
  for (const attribute *each = own->attributes; each; each = each->next) {
    for (size_t i = 0; each->type == TYPE_DESCRIPTOR && i < each->count; i++) {
      descriptor *part = (descriptor *)each->values[i];
      if (part->twin) destroy_twins(part);
    }
  }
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
  if (own->twin || real.create(own->kind, &own->twin)) return own->twin;
  bool is_set = true;
  for (const attribute *each = own->attributes; each && is_set; each = each->next)
    is_set = set_in_twin(own->twin, each);
  if (is_set && !real.finalize(own->twin)) return own->twin;
  destroy_twins(own);
  return NULL;
}

/* PyTorch reads the notes to pass over engines that are not deterministic, or that use TF32. */
typedef struct {
  int64_t index, workspace_bytes, note_count;
  int notes[MOST_NOTES];
} engine_facts;

/* False if the engine cannot run the graph. */
static bool read_config(void *config, engine_facts *out) {
  int64_t count;
  void *engine;
  real.finalize(config);
  if (real.get(config, CONFIG_WORKSPACE, TYPE_INT64, 1, &count, &out->workspace_bytes)) return false;
  if (real.create(ENGINE, &engine)) return false;
  bool is_read =
      !real.get(config, CONFIG_ENGINE, TYPE_DESCRIPTOR, 1, &count, &engine) &&
      !real.get(engine, ENGINE_INDEX, TYPE_INT64, 1, &count, &out->index) &&
      !real.get(engine, ENGINE_NUMERICAL_NOTES, TYPE_NUMERICAL_NOTE, MOST_NOTES, &out->note_count, out->notes);
  real.destroy(engine);
  return is_read;
}

typedef MP_ARRAY(engine_facts) engine_list;

static void read_results(void *heuristics, engine_list *engines) {
  int64_t room = 0, made = 0, count = 0;
  if (real.get(heuristics, HEURISTICS_RESULTS, TYPE_DESCRIPTOR, 0, &room, NULL) || room <= 0) return;
  void **configs = calloc((size_t)room, sizeof *configs);
  while (configs && made < room && !real.create(CONFIG, &configs[made])) made++;
  if (made && real.get(heuristics, HEURISTICS_RESULTS, TYPE_DESCRIPTOR, made, &count, configs)) count = 0;
  for (int64_t i = 0; i < made; i++) {
    if (i < count && MP_MAKE_ROOM(engines, 1))
      engines->count += read_config(configs[i], &engines->items[engines->count]);
    real.destroy(configs[i]);
  }
  free(configs);
}

/* Adds the engines that one mode of the heuristics finds, the fastest first. */
static void ask(descriptor *whole, int mode, engine_list *engines) {
  void *heuristics, *twin = twin_of(whole);
  if (!twin || real.create(HEURISTICS, &heuristics)) return;
  if (!real.set(heuristics, HEURISTICS_GRAPH, TYPE_DESCRIPTOR, 1, &twin) &&
      !real.set(heuristics, HEURISTICS_MODE, TYPE_HEURISTICS_MODE, 1, &mode) &&
      !real.set(heuristics, HEURISTICS_DEVICE, TYPE_DESCRIPTOR, 1, &real.device) && !real.finalize(heuristics))
    read_results(heuristics, engines);
  real.destroy(heuristics);
}

/* One thread asks at a time, since graphs may share descriptors. */
static void ask_real_library(descriptor *whole, int mode, bool with_last_resort, engine_list *engines) {
  static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_mutex_lock(&mutex);
  is_asking_real_library = true;
  pthread_once(&once, find_real_library);
  if (real.device) ask(whole, mode, engines);
  if (engines->count && with_last_resort) ask(whole, FALLBACK_MODE, engines);
  destroy_twins(whole);
  is_asking_real_library = false;
  pthread_mutex_unlock(&mutex);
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

/* ---- The results ---- */

static int compare_workspaces(const void *left, const void *right) {
  const engine_facts *a = left, *b = right;
  return (a->workspace_bytes > b->workspace_bytes) - (a->workspace_bytes < b->workspace_bytes);
}

/* NULL if there is no host memory. */
static descriptor *new_config(descriptor *whole, const engine_facts *facts) {
  descriptor *config = new_descriptor(CONFIG), *engine = new_descriptor(ENGINE);
  bool failed =
      !config || !engine || set_attribute(engine, ENGINE_INDEX, TYPE_INT64, 1, &facts->index) ||
      set_attribute(engine, ENGINE_NUMERICAL_NOTES, TYPE_NUMERICAL_NOTE, (size_t)facts->note_count, facts->notes) ||
      set_attribute(engine, ENGINE_GRAPH, TYPE_DESCRIPTOR, 1, &whole) ||
      set_attribute(config, CONFIG_ENGINE, TYPE_DESCRIPTOR, 1, &engine) ||
      set_attribute(config, CONFIG_WORKSPACE, TYPE_INT64, 1, &facts->workspace_bytes);
  if (engine) engine->is_final = true;
  release(engine);
  if (failed) release(config);
  return failed ? NULL : config;
}

static int set_results(descriptor *heuristics, descriptor *whole, const engine_facts *engines, size_t count) {
  descriptor **configs = calloc(count, sizeof(descriptor *));
  size_t made = 0;
  while (configs && made < count && (configs[made] = new_config(whole, &engines[made]))) made++;
  int failure =
      made < count ? ALLOC_FAILED : set_attribute(heuristics, HEURISTICS_RESULTS, TYPE_DESCRIPTOR, count, configs);
  while (made) release(configs[--made]);
  free(configs);
  return failure;
}

/* An engine that needs a real device is missing from the answer, so no answer does not mean that a card has none. With
 * the least workspace first, PyTorch begins where it would end on a full card. */
int list_configs(descriptor *heuristics) {
  descriptor *whole = find_descriptor(heuristics, HEURISTICS_GRAPH, 0);
  if (!whole) return BAD_PARAM;
  const attribute *mode = find_attribute(heuristics, HEURISTICS_MODE);
  const descriptor *convolution = convolution_in(whole);
  engine_facts estimates[] = {{0, convolution ? estimate_workspace(convolution) : 0}, {1, 0}};
  if (estimates[0].workspace_bytes < 0) return BAD_PARAM;
  bool is_sorted = convolution && least_workspaces;
  engine_list answers = {0};
  ask_real_library(whole, mode ? (int)mode->values[0] : 0, is_sorted, &answers);
  engine_facts *engines = answers.count ? answers.items : estimates;
  size_t count = answers.count ? answers.count : MP_COUNT(estimates);
  if (is_sorted) qsort(engines, count, sizeof *engines, compare_workspaces);
  int failure = set_results(heuristics, whole, engines, count);
  free(answers.items);
  return failure;
}
