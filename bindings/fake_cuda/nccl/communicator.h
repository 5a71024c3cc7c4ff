/* What the parts of the fake NCCL share. Its header may be absent, so its numbers are repeated here. */
#pragma once

#include "bindings/fake_cuda/driver/driver.h"
#include "bindings/fake_cuda/nccl/mesh.h"

enum { NCCL_OK, CUDA_FAILED, SYSTEM_ERROR, INVALID_ARGUMENT = 4, INVALID_USAGE, REMOTE_ERROR };
typedef int nccl_result;
enum {
  INT8,
  UINT8,
  INT32,
  UINT32,
  INT64,
  UINT64,
  FLOAT16,
  FLOAT32,
  FLOAT64,
  BFLOAT16,
  FLOAT8_E4,
  FLOAT8_E5,
  TYPE_COUNT
};
enum { SUM, PRODUCT, MAXIMUM, MINIMUM, AVERAGE, SCALED_SUM, REDUCTION_COUNT };

typedef struct {
  mesh *mesh;
  uint64_t id, splits;
  int rank, size, device;
  int ordinal;           /* of the device, among all that are installed */
  atomic_int references; /* the job's, and one for each call that has not ended: another thread may abort */
  size_t charged_bytes;
  uint64_t sends_to, receives_from; /* a bit for each peer that it has connected to */
} communicator;

typedef enum {
  JOIN,
  SPLIT,
  ALL_REDUCE,
  REDUCE,
  BROADCAST,
  ALL_GATHER,
  REDUCE_SCATTER,
  ALL_TO_ALL,
  GATHER,
  SCATTER,
  SEND,
  RECEIVE
} call_kind;

/* The root of a send or a receive is its peer. JOIN and SPLIT are all-gathers of the host's bytes. */
typedef struct {
  signature signature;
  communicator *communicator;
  uintptr_t input, output;
  CUstream stream;
} nccl_call;

/* ---- errors.c ---- */

/* Keeps the text for ncclGetLastError, and returns `result`. */
MP_PRINTF(2) nccl_result nccl_fail(nccl_result result, const char *format, ...);
const char *nccl_last_error(void);

/* ---- calls.c ---- */

void release_communicator(communicator *self);
/* Makes the call, or adds it to the thread's group. */
nccl_result issue(nccl_call call);
bool in_group(void);
void start_group(void);
/* A `failure` spoils the group, so that none of its calls is made. */
nccl_result end_group(nccl_result failure);

/* ---- exchange.c ---- */

nccl_result check_nccl_call(const nccl_call *call);
/* The two halves of a call. Only the second waits for the peers' calls. */
nccl_result post(const nccl_call *call);
nccl_result collect(const nccl_call *call);

/* ---- overhead.c ---- */

nccl_result charge_communicator(communicator *self);
/* Charges for each peer that the call is the first to send to, or to receive from. */
nccl_result charge_connections(const nccl_call *call);
void refund_communicator(const communicator *self);

/* ---- reductions.c ---- */

size_t size_of_type(int type);
bool can_reduce(const signature *how);
/* Folds the items of rank `source`, of `ranks`, into `total`, which begins as zeros. */
void reduce(const signature *how, void *total, const void *items, int source, int ranks);
