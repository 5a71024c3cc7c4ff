/* Stands in for cuda.c in a build without the CUDA Toolkit. */
#include "device/driver.h"
#include "support/error.h"

mp_driver *mp_cuda_driver(void) {
  return MP_FAIL(NULL, "this moonpool was built without the CUDA Toolkit: install it, or set CUDA_HOME, and rebuild");
}

int mp_cuda_version(void) { return 0; }

mp_card_name mp_cuda_card_name(int device) { return (mp_card_name){""}; }
