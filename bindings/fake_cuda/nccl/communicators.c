/* NCCL's communicators: making, splitting and ending them, and the buffers that they are told of. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

#include "bindings/fake_cuda/nccl/communicator.h"
#include "bindings/fake_cuda/state/unimplemented.h"

enum { NO_COLOR = -1 };

/* ncclUniqueId, of which the first word is used. */
typedef struct {
  uint64_t words[16];
} unique_id;

EXPORT(ncclGetUniqueId, unique_id *out) {
  *out = (unique_id){0};
  return getrandom(out, sizeof *out->words, 0) < 0 ? nccl_fail(SYSTEM_ERROR, "getrandom: %s", strerror(errno))
                                                   : NCCL_OK;
}

static nccl_result join(communicator **out, uint64_t id, int rank, int size, int device) {
  *out = NULL;
  if (rank < 0 || rank >= size) return nccl_fail(INVALID_ARGUMENT, "there is no rank %d of %d", rank, size);
  if (ensure_started() || check_device(__func__, device))
    return nccl_fail(CUDA_FAILED, "there is no device %d", device);
  if (size > installed_devices()) {
    return nccl_fail(INVALID_USAGE,
                     "%d ranks need as many fake GPUs on one machine, as in --fake %dx80GiB; there are %d", size, size,
                     installed_devices());
  }
  if (make_context(device))
    return nccl_fail(CUDA_FAILED, "Cuda failure 2 'out of memory': device %d has no room for a context", device);
  communicator *made = malloc(sizeof *made);
  mesh *links = made ? mesh_open(id, rank, size) : NULL;
  if (!links) {
    nccl_fail(SYSTEM_ERROR, "rank %d cannot join: %s", rank, strerror(errno));
    free(made);
    return SYSTEM_ERROR;
  }
  *made = (communicator){
      links, id, .rank = rank, .size = size, .device = device, .ordinal = installed_ordinal(device), .references = 1};
  nccl_result result = issue((nccl_call){{1, JOIN, INT32}, made, (uintptr_t)&made->ordinal});
  if (!result) result = charge_communicator(made); /* only now, so that no peer waits for a rank that has failed */
  if (result) {
    release_communicator(made);
  } else {
    *out = made;
  }
  return result;
}

EXPORT(ncclCommInitRank, communicator **out, int size, unique_id id, int rank) {
  return join(out, id.words[0], rank, size, current_device());
}

/* A communicator that was asked not to block may still have finished when a call returns. */
EXPORT(ncclCommInitRankConfig, communicator **out, int size, unique_id id, int rank) {
  return export_ncclCommInitRank(out, size, id, rank);
}

EXPORT(ncclCommInitRankScalable, communicator **out, int size, int rank, int id_count, const unique_id *ids) {
  return id_count > 0 ? export_ncclCommInitRank(out, size, ids[0], rank)
                      : (int)nccl_fail(INVALID_ARGUMENT, "ncclCommInitRankScalable: there is no id");
}

EXPORT(ncclCommInitAll, communicator **out, int size, const int *devices) {
  unique_id id;
  nccl_result result = export_ncclGetUniqueId(&id);
  start_group();
  for (int rank = 0; !result && rank < size; rank++)
    result = join(&out[rank], id.words[0], rank, size, devices ? devices[rank] : rank);
  return end_group(result);
}

/* Ranks of one color are ordered by key, and then as they were. */
EXPORT(ncclCommSplit, communicator *parent, int color, int key, communicator **out) {
  if (in_group()) return fail_unimplemented("ncclCommSplit in a group");
  struct {
    int color, key;
  } own = {color, key}, all[MP_MAX_DEVICES];
  *out = NULL;
  nccl_result result = issue((nccl_call){{2, SPLIT, INT32}, parent, (uintptr_t)&own, (uintptr_t)all});
  if (result) return result;
  uint64_t id = (parent->id + ++parent->splits) * MP_GOLDEN_RATIO;
  if (color == NO_COLOR) return NCCL_OK;
  int rank = 0, size = 0;
  for (int peer = 0; peer < parent->size; peer++) {
    if (all[peer].color != color) continue;
    size++;
    rank += all[peer].key < key || (all[peer].key == key && peer < parent->rank);
  }
  return join(out, (id + (uint32_t)color) * MP_GOLDEN_RATIO, rank, size, parent->device);
}

/* A forked child shares its parent's sockets, and must leave them alone. */
EXPORT(ncclCommDestroy, communicator *self) {
  if (!self || process_stage != RUNNING) return NCCL_OK;
  mesh_leave(self->mesh);
  release_communicator(self);
  return NCCL_OK;
}

EXPORT(ncclCommAbort, communicator *self) { return export_ncclCommDestroy(self); }

static nccl_result require(const communicator *self) {
  return self ? NCCL_OK : nccl_fail(INVALID_ARGUMENT, "the communicator is NULL");
}

EXPORT(ncclCommFinalize, const communicator *self) { return require(self); }

#define GIVES(name, value)                           \
  EXPORT(name, const communicator *self, int *out) { \
    if (self) *out = (value);                        \
    return require(self);                            \
  }

GIVES(ncclCommCount, self->size)
GIVES(ncclCommUserRank, self->rank)
GIVES(ncclCommCuDevice, self->device)
GIVES(ncclCommGetAsyncError, NCCL_OK)

/* ---- Buffers. Registering one changes only how fast it moves. ---- */

EXPORT(ncclMemAlloc, CUdeviceptr *out, size_t size) {
  *out = 0;
  if (!ensure_context() && (!size || !AS_JOB(cuMemAlloc(out, size)))) return NCCL_OK;
  return nccl_fail(CUDA_FAILED, "ncclMemAlloc: cannot allocate %zu bytes", size);
}

EXPORT(ncclMemFree, CUdeviceptr address) {
  if (!address || (!ensure_context() && !AS_JOB(cuMemFree(address)))) return NCCL_OK;
  return nccl_fail(CUDA_FAILED, "ncclMemFree: it was not allocated");
}

EXPORT(ncclCommRegister, const communicator *self, void *buffer, size_t size, void **handle) {
  *handle = buffer;
  if (!self || mp_fake_can_access(gpu, self->device, (uintptr_t)buffer, size)) return require(self);
  return nccl_fail(INVALID_ARGUMENT, "ncclCommRegister: device %d has no access to the buffer", self->device);
}

EXPORT(ncclCommDeregister, const communicator *self) { return require(self); }
