/* The descriptors of cuDNN's graph interface. Each is a list of the attributes that its maker set. */
#pragma once

#include "bindings/fake_cuda/libraries/cudnn.h"

/* From cudnnBackendDescriptorType_t, cudnnBackendAttributeType_t and cudnnBackendAttributeName_t. */
enum { ENGINE = 2, CONFIG = 3, HEURISTICS = 4, PLAN = 5, FORWARD = 10, FILTER_GRADIENT = 11, DATA_GRADIENT = 12 };
enum { GRAPH = 15, VARIANT_PACK = 16, DEVICE_PROPERTIES = 38 };
enum {
  TYPE_HANDLE = 0,
  TYPE_BOOLEAN = 2,
  TYPE_INT64 = 3,
  TYPE_DOUBLE = 5,
  TYPE_POINTER = 6,
  TYPE_HEURISTICS_MODE = 8,
  TYPE_NUMERICAL_NOTE = 11
};
enum { TYPE_DESCRIPTOR = 15, TYPE_INT32 = 23, TYPE_CHAR = 24, TYPE_FRACTION = 26 };
enum { HEURISTICS_MODE = 200, HEURISTICS_GRAPH = 201, HEURISTICS_RESULTS = 202, HEURISTICS_DEVICE = 204 };
enum {
  CONFIG_ENGINE = 300,
  CONFIG_WORKSPACE = 303,
  CONFIG_SHARED_MEMORY = 304,
  PLAN_CONFIG = 401,
  PLAN_WORKSPACE = 402
};
enum { GRAPH_OPERATIONS = 801, GRAPH_ENGINE_COUNT = 802, TENSOR_TYPE = 901, TENSOR_SIZES = 902, TENSOR_STRIDES = 903 };
enum { PACK_WORKSPACE = 1003, ENGINE_GRAPH = 1300, ENGINE_INDEX = 1301, ENGINE_NUMERICAL_NOTES = 1303 };

typedef struct attribute {
  struct attribute *next;
  int name, type;
  size_t count;
  int64_t values[]; /* or elements of another type */
} attribute;

typedef struct descriptor {
  int kind;
  bool is_final;
  atomic_int references;
  attribute *attributes;
  void *twin;              /* The same in the real cuDNN, while that is being asked. */
  int64_t workspace_bytes; /* Of a plan. A graph has that of its latest plan. */
  /* These are only compared: the config of a graph's latest plan, and the plan that a variant pack last ran.
   * Such a pack and a convolution's plan both have the graph. */
  const struct descriptor *graph, *planned, *plan_run;
} descriptor;

/* NULL if there is no host memory. */
descriptor *new_descriptor(int kind);
descriptor *retain(descriptor *shared);
void release(descriptor *shared);

/* These return cuDNN's errors. */
int set_attribute(descriptor *owner, int name, int type, size_t count, const void *values);
/* Gives one descriptor the attributes of another. */
int copy_attributes(descriptor *to, const descriptor *from);

size_t attribute_element_bytes(int type);
/* These return NULL if it was not set. `owner` may be NULL. */
const attribute *find_attribute(const descriptor *owner, int name);
descriptor *find_descriptor(const descriptor *owner, int name, size_t index);
