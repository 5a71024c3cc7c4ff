/* What the files of the fake cuDNN share. The numbers are those of cuDNN 9's headers. */
#pragma once

#include "bindings/fake_cuda/libraries/libraries.h"

enum { BAD_PARAM = 2000, NOT_FINALIZED = 2004, NOT_SUPPORTED = 3000, ALLOC_FAILED = 4003, EXECUTION_FAILED = 5000 };

/* From cudnnDataType_t. */
enum { DATA_FLOAT = 0, DATA_DOUBLE = 1, DATA_HALF = 2, DATA_INT32 = 4, DATA_BFLOAT16 = 9, DATA_INT64 = 10 };

static inline size_t element_bytes(int type) {
  if (type == DATA_DOUBLE || type == DATA_INT64) return 8;
  if (type == DATA_FLOAT || type == DATA_INT32) return 4;
  return type == DATA_HALF || type == DATA_BFLOAT16 ? 2 : 1;
}

/* cudnnTensorDescriptor_t, which the older interface uses. */
enum { MOST_DIMENSIONS = 8 };
typedef struct {
  int type, rank, sizes[MOST_DIMENSIONS], strides[MOST_DIMENSIONS];
} tensor_descriptor;
