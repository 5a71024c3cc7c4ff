/* NCCL's collectives, sends and groups. A call waits for the other ranks' on the host, as NCCL says that any may. */
#include <stdlib.h>

#include "bindings/fake_cuda/nccl/communicator.h"
#include "support/array.h"

static _Thread_local struct {
  int depth;
  nccl_result failure; /* A call that fails spoils its whole group. */
  MP_ARRAY(nccl_call) calls;
} group;

void release_communicator(communicator *self) {
  if (--self->references) return;
  refund_communicator(self);
  mesh_close(self->mesh);
  for (int age = 0; age < KEPT_BROADCASTS; age++) free(self->broadcasts[age]);
  free(self);
}

bool in_group(void) { return group.depth > 0; }

void start_group(void) { group.depth++; }

/* All are posted before any is waited for, since one thread may stand for several ranks. */
nccl_result end_group(nccl_result failure) {
  if (failure) group.failure = failure;
  if (--group.depth) return failure;
  nccl_call *calls = group.calls.items;
  size_t count = group.calls.count;
  nccl_result result = group.failure;
  group = (__typeof__(group)){0};
  for (size_t i = 0; !result && i < count; i++) result = charge_connections(&calls[i]);
  for (size_t i = 0; !result && i < count; i++) result = post(&calls[i]);
  for (size_t i = 0; !result && i < count; i++) result = collect(&calls[i]);
  for (size_t i = 0; !result && i < count; i++) result = play_source(&calls[i], calls, count);
  for (size_t i = 0; i < count; i++) release_communicator(calls[i].communicator);
  free(calls);
  return result;
}

EXPORT(ncclGroupStart, void) {
  start_group();
  return NCCL_OK;
}

EXPORT(ncclGroupEnd, void) {
  return in_group() ? end_group(NCCL_OK) : nccl_fail(INVALID_USAGE, "ncclGroupEnd: no group has been started");
}

nccl_result issue(nccl_call call) {
  if (process_stage != RUNNING) return nccl_fail(CUDA_FAILED, "CUDA has not started in this process");
  start_group();
  nccl_result result = check_nccl_call(&call);
  if (!result && !MP_MAKE_ROOM(&group.calls, 1)) result = nccl_fail(SYSTEM_ERROR, "the host is out of memory");
  if (!result) {
    call.communicator->references++;
    group.calls.items[group.calls.count++] = call;
  }
  return end_group(result);
}

#define BUFFERS uintptr_t input, uintptr_t output, size_t count, int type
#define PLACE communicator *ranks, CUstream stream
#define ISSUE(kind, reduction, root) \
  { return issue((nccl_call){{count, kind, type, reduction, root}, ranks, input, output, stream}); }

/* clang-format off */
EXPORT(ncclAllReduce, BUFFERS, int reduction, PLACE) ISSUE(ALL_REDUCE, reduction, 0)
EXPORT(ncclReduce, BUFFERS, int reduction, int root, PLACE) ISSUE(REDUCE, reduction, root)
EXPORT(ncclReduceScatter, BUFFERS, int reduction, PLACE) ISSUE(REDUCE_SCATTER, reduction, 0)
EXPORT(ncclBroadcast, BUFFERS, int root, PLACE) ISSUE(BROADCAST, 0, root)
EXPORT(ncclAllGather, BUFFERS, PLACE) ISSUE(ALL_GATHER, 0, 0)
EXPORT(ncclAlltoAll, BUFFERS, PLACE) ISSUE(ALL_TO_ALL, 0, 0)
EXPORT(ncclGather, BUFFERS, int root, PLACE) ISSUE(GATHER, 0, root)
EXPORT(ncclScatter, BUFFERS, int root, PLACE) ISSUE(SCATTER, 0, root)
    /* clang-format on */

    EXPORT(ncclBcast, uintptr_t buffer, size_t count, int type, int root, PLACE) {
  return export_ncclBroadcast(buffer, buffer, count, type, root, ranks, stream);
}

EXPORT(ncclSend, uintptr_t input, size_t count, int type, int peer, PLACE) {
  return issue((nccl_call){{count, SEND, type, .root = peer}, ranks, input, 0, stream});
}

EXPORT(ncclRecv, uintptr_t output, size_t count, int type, int peer, PLACE) {
  return issue((nccl_call){{count, RECEIVE, type, .root = peer}, ranks, 0, output, stream});
}

EXPORT(ncclRedOpCreatePreMulSum, int *reduction) {
  *reduction = SCALED_SUM;
  return NCCL_OK;
}

EXPORT(ncclRedOpDestroy, int reduction) {
  return reduction == SCALED_SUM ? NCCL_OK : nccl_fail(INVALID_ARGUMENT, "ncclRedOpDestroy: it was not created");
}
