/* The device memory that NCCL takes for itself. The figures are from public reports of A100s and H100s with NVLink.
 * NCCL opens fewer channels over PCIe, and takes less there. */
#include "bindings/fake_cuda/nccl/communicator.h"

#define NCCL_PART "NCCL"

/* Each further communicator (NVIDIA/nccl 964). */
static const size_t pair_bytes = 544 * MP_MIB, group_bytes = 688 * MP_MIB;
/* The first also loads NCCL's kernels. With it, each of 8 H100s holds 1,521 MiB, of which 620 are the context. */
static const size_t loading_bytes = (1521 - 620 - 688) * MP_MIB;
/* The first all-to-all of 8 H100s adds 3.3 GB (NVIDIA/nccl 1685), for a connection to and from each of 7 peers. More
 * peers than that would be reached over a network, on far fewer channels. */
enum { MOST_CONNECTIONS = 2 * 7 };
static const size_t connection_bytes = (size_t)3300 / MOST_CONNECTIONS * MP_MIB;

static nccl_result take(int device, size_t bytes) {
  if (!nccl_takes_memory || charge(device, NCCL_PART, bytes)) return NCCL_OK;
  return nccl_fail(CUDA_FAILED, "Cuda failure 2 'out of memory': device %d has less than %zu MiB free", device,
                   bytes / MP_MIB);
}

nccl_result charge_communicator(communicator *self) {
  static bool is_loaded[MP_MAX_DEVICES];
  size_t bytes = self->size > 2 ? group_bytes : self->size == 2 ? pair_bytes : 0;
  LISTS_LOCKED();
  nccl_result result = take(self->device, bytes + (is_loaded[self->device] ? 0 : loading_bytes));
  if (result) return result;
  is_loaded[self->device] = true;
  self->charged_bytes = bytes;
  return NCCL_OK;
}

static nccl_result connect_once(communicator *self, bool *is_connected) {
  if (*is_connected) return NCCL_OK;
  size_t bytes = self->connections < MOST_CONNECTIONS ? connection_bytes : 0;
  nccl_result result = take(self->device, bytes);
  if (result) return result;
  *is_connected = true;
  self->connections++;
  self->charged_bytes += bytes;
  return NCCL_OK;
}

nccl_result charge_connections(const nccl_call *call) {
  communicator *self = call->communicator;
  call_kind kind = (call_kind)call->signature.kind;
  int root = call->signature.root;
  bool is_hub = self->rank == root && (kind == GATHER || kind == SCATTER), to_all = is_hub || kind == ALL_TO_ALL;
  bool sends = kind == ALL_TO_ALL || kind == SEND || kind == (is_hub ? SCATTER : GATHER);
  bool receives = kind == ALL_TO_ALL || kind == RECEIVE || kind == (is_hub ? GATHER : SCATTER);
  nccl_result result = NCCL_OK;
  LISTS_LOCKED();
  for (int peer = to_all ? 0 : root; !result && peer < (to_all ? self->size : root + 1); peer++) {
    if (peer == self->rank) continue;
    if (sends) result = connect_once(self, &self->members[peer].is_sent_to);
    if (receives && !result) result = connect_once(self, &self->members[peer].is_received_from);
  }
  return result;
}

void refund_communicator(const communicator *self) {
  if (nccl_takes_memory) refund(self->device, NCCL_PART, self->charged_bytes);
}
