/* Lazy loading: a kernel takes some of a device's memory at its first launch there, and a library at its first handle.
 */
#include <search.h>

#include "bindings/fake_cuda/driver/driver.h"

static void *loaded[MP_MAX_DEVICES]; /* tsearch trees */

static int compare_addresses(const void *left, const void *right) {
  return ((uintptr_t)left > (uintptr_t)right) - ((uintptr_t)left < (uintptr_t)right);
}

CUresult load_code(int device, const void *code) {
  if (!kernel_bytes) return CUDA_SUCCESS;
  LISTS_LOCKED();
  if (tfind(code, &loaded[device], compare_addresses)) return CUDA_SUCCESS;
  if (!charge(device, CONTEXT_PART, kernel_bytes)) return CUDA_ERROR_OUT_OF_MEMORY;
  return tsearch(code, &loaded[device], compare_addresses) ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}
