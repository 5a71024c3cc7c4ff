/* What memory holds: real bytes if devices are backed, or else whatever the host says, or else zeros. */
#include <string.h>

#include "bindings/fake_cuda/driver/driver.h"

static const fake_cuda_values *_Atomic values;

bool fake_cuda_set_values(const fake_cuda_values *given) {
  if (ensure_started() || backed) return false;
  values = given;
  return true;
}

bool is_followed(void) { return values && values->is_following(); }

int64_t product_entries(void) { return values ? values->product_entries() : -1; }

void copy_to_host(uintptr_t from, void *bytes, size_t size) {
  if (backed || !on_device(from)) {
    load_bytes(from, bytes, size, FAKE_CUDA_BYTES);
  } else if (!values || !values->copy_to_host(from, bytes, size)) {
    if (size <= SMALL_BYTES || !discard_pinned((uintptr_t)bytes, size)) memset(bytes, 0, size);
  }
}

fake_cuda_basis load_bytes(uintptr_t from, void *bytes, size_t size, int type) {
  if (on_device(from) && values) return values->load(from, bytes, size, type);
  if (!bytes) return on_device(from) && !backed ? FAKE_CUDA_KERNEL : FAKE_CUDA_DATA;
  if (!on_device(from)) {
    memmove(bytes, (void *)from, size);
  } else if (backed) {
    mp_fake_read_back(gpu, from, bytes, size);
  } else {
    memset(bytes, 0, size);
  }
  return load_bytes(from, NULL, size, type);
}

void store_bytes(uintptr_t to, const void *bytes, size_t size, int type, fake_cuda_basis basis) {
  if (!on_device(to)) {
    if (bytes) memmove((void *)to, bytes, size);
  } else if (values) {
    values->store(to, bytes, size, type, basis);
  } else if (backed && bytes) {
    mp_fake_write(gpu, to, bytes, size);
  }
}
