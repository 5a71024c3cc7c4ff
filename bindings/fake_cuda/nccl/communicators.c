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

static int machine(void) {
  const char *text = getenv("MOONPOOL_FAKE_MACHINE");
  return text ? (int)(strtoul(text, NULL, 10) % (INT32_MAX / MP_MAX_DEVICES)) : 0;
}

static nccl_result check_place(int rank, int size, int device, const char *roster) {
  if (rank < 0 || rank >= size) return nccl_fail(INVALID_ARGUMENT, "there is no rank %d of %d", rank, size);
  if (ensure_started() || check_device("join", device)) return nccl_fail(CUDA_FAILED, "there is no device %d", device);
  if (roster && roster_size(roster) != size)
    return nccl_fail(INVALID_USAGE, "a communicator of %d ranks has a roster of %d", size, roster_size(roster));
  if (!roster && size > installed_devices()) {
    return nccl_fail(INVALID_USAGE,
                     "%d ranks need as many fake GPUs on one machine, as in --fake %dx80GiB; there are %d. "
                     "For several machines, see fit --nnodes",
                     size, size, installed_devices());
  }
  if (make_context(device))
    return nccl_fail(CUDA_FAILED, "Cuda failure 2 'out of memory': device %d has no room for a context", device);
  return NCCL_OK;
}

static nccl_result join(communicator **out, uint64_t id, int rank, int size, int device, const char *roster) {
  *out = NULL;
  nccl_result result = check_place(rank, size, device, roster);
  if (result) return result;
  communicator *made = malloc(sizeof *made + (size_t)size * sizeof *made->members);
  if (!made) return nccl_fail(SYSTEM_ERROR, "the host is out of memory");
  *made = (communicator){.id = id, .rank = rank, .size = size, .device = device, .references = 1};
  made->ordinal = machine() * MP_MAX_DEVICES + installed_ordinal(device);
  made->links = read_roster(roster, made->members, size);
  if (made->members[rank].is_played) {
    result = nccl_fail(INVALID_USAGE, "rank %d cannot join, since it is played", rank);
  } else if (!(made->mesh = mesh_open(id, made->members[rank].link, made->links))) {
    result = nccl_fail(SYSTEM_ERROR, "rank %d cannot join: %s", rank, strerror(errno));
  }
  if (result) {
    free(made);
    return result;
  }
  result = issue((nccl_call){{1, JOIN, INT32}, made, (uintptr_t)&made->ordinal});
  if (!result) result = charge_communicator(made); /* only now, so that no peer waits for a rank that has failed */
  if (result) {
    release_communicator(made);
  } else {
    *out = made;
  }
  return result;
}

/* A communicator that was asked not to block may still have finished when a call returns. */
EXPORT(ncclCommInitRankConfig, communicator **out, int size, unique_id id, int rank, const nccl_config *config) {
  return join(out, id.words[0], rank, size, current_device(), roster_in(config, size));
}

EXPORT(ncclCommInitRank, communicator **out, int size, unique_id id, int rank) {
  return export_ncclCommInitRankConfig(out, size, id, rank, NULL);
}

EXPORT(ncclCommInitRankScalable, communicator **out, int size, int rank, int id_count, const unique_id *ids,
       const nccl_config *config) {
  return id_count > 0 ? export_ncclCommInitRankConfig(out, size, ids[0], rank, config)
                      : (int)nccl_fail(INVALID_ARGUMENT, "ncclCommInitRankScalable: there is no id");
}

EXPORT(ncclCommInitAll, communicator **out, int size, const int *devices) {
  unique_id id;
  nccl_result result = export_ncclGetUniqueId(&id);
  start_group();
  for (int rank = 0; !result && rank < size; rank++)
    result = join(&out[rank], id.words[0], rank, size, devices ? devices[rank] : rank, NULL);
  return end_group(result);
}

typedef struct {
  int color, key;
} choice;

/* Ranks of one color are ordered by key, and then as they were. Played ranks choose nothing, so with a roster the key
 * has to be the new rank, as PyTorch's is. */
static nccl_result join_color(const communicator *parent, const choice *all, const char *roster, communicator **out) {
  choice own = all[parent->rank];
  uint64_t id = ((parent->id + parent->splits) * MP_GOLDEN_RATIO + (uint32_t)own.color) * MP_GOLDEN_RATIO;
  if (roster) return join(out, id, own.key, roster_size(roster), parent->device, roster);
  if (parent->links < parent->size) return fail_unimplemented("ncclCommSplit of played ranks");
  int rank = 0, size = 0;
  for (int peer = 0; peer < parent->size; peer++) {
    if (all[peer].color != own.color) continue;
    size++;
    rank += all[peer].key < own.key || (all[peer].key == own.key && peer < parent->rank);
  }
  return join(out, id, rank, size, parent->device, NULL);
}

EXPORT(ncclCommSplit, communicator *parent, int color, int key, communicator **out, const nccl_config *config) {
  if (in_group()) return fail_unimplemented("ncclCommSplit in a group");
  *out = NULL;
  if (!parent) return nccl_fail(INVALID_ARGUMENT, "ncclCommSplit: the communicator is NULL");
  choice own = {color, key}, *all = calloc((size_t)parent->size, sizeof *all);
  if (!all) return nccl_fail(SYSTEM_ERROR, "the host is out of memory");
  nccl_result result = issue((nccl_call){{2, SPLIT, INT32}, parent, (uintptr_t)&own, (uintptr_t)all});
  parent->splits += !result;
  if (!result && color != NO_COLOR) result = join_color(parent, all, roster_in(config, 0), out);
  free(all);
  return result;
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
