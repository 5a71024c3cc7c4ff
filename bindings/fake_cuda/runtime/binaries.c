/* The fat binaries that nvcc registers, and which build of a kernel a card would run. */
#include "bindings/fake_cuda/runtime/runtime.h"
#include "bindings/fake_cuda/state/unimplemented.h"
#include "support/array.h"

#define FAT_BINARY_MAGIC 0xBA55ED50U
enum { PTX = 1, CUBIN = 2 };

typedef struct {
  uint32_t magic;
  uint16_t version, header_bytes;
  uint64_t bytes; /* of the images that follow */
} fat_binary;

/* How the header of an image begins. */
typedef struct {
  uint16_t kind, version;
  uint32_t header_bytes;
  uint64_t bytes;
  uint32_t unused[3], architecture;
} image;

/* As in the toolkit's fatbinary_section.h. It serves as the binary's handle too. */
typedef struct {
  int magic, version;
  const fat_binary *binary;
} wrapper;

typedef struct {
  const void *function;
  const wrapper *owner;
} kernel;

/* Under the lists' lock. Binaries are read only when asked about, since PyTorch's take hundreds of MiB. */
static MP_ARRAY(kernel) kernels;

/* This runs while a library with kernels is loaded, before any of its calls. */
EXPORT_AS(const wrapper *, __cudaRegisterFatBinary, const wrapper *given) {
  patch_unimplemented_imports();
  return given;
}

EXPORT_AS(void, __cudaRegisterFunction, const wrapper *owner, const void *function) {
  LISTS_LOCKED();
  if (MP_MAKE_ROOM(&kernels, 1)) kernels.items[kernels.count++] = (kernel){function, owner};
}

EXPORT_AS(void, __cudaRegisterFatBinaryEnd, void) {}
EXPORT_AS(void, __cudaUnregisterFatBinary, void) {}
EXPORT_AS(void, __cudaRegisterVar, void) {}
EXPORT_AS(void, __cudaRegisterManagedVar, void) {}
EXPORT_AS(char, __cudaInitModule, void) { return 1; }

/* The latest comes first, since a library may be loaded where another was. */
static const fat_binary *binary_of(const void *function) {
  LISTS_LOCKED();
  for (size_t at = kernels.count; at--;) {
    if (kernels.items[at].function == function) return kernels.items[at].owner->binary;
  }
  return NULL;
}

kernel_build build_of(const void *function) {
  int card = this_card()->capability, cubin = 0, ptx = 0, oldest = 0;
  const fat_binary *binary = binary_of(function);
  if (!binary || binary->magic != FAT_BINARY_MAGIC) return (kernel_build){card, card};
  const char *images = (const char *)binary + binary->header_bytes;
  image each;
  for (size_t at = 0; at + sizeof each <= binary->bytes; at += each.header_bytes + each.bytes) {
    memcpy(&each, images + at, sizeof each);
    if (each.header_bytes < sizeof each) break;
    int built = (int)each.architecture;
    if (!oldest || built < oldest) oldest = built;
    if (built > card) continue;
    if (each.kind == CUBIN && built / 10 == card / 10 && built > cubin) cubin = built;
    if (each.kind == PTX && built > ptx) ptx = built;
  }
  if (cubin) return (kernel_build){cubin, cubin};
  /* A card would refuse a kernel that has no build for it. The fake runs it, as it does every other. */
  return (kernel_build){ptx ? ptx : oldest, card};
}
