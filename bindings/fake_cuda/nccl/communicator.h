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

/* The beginning of ncclConfig_t. */
typedef struct {
  size_t size;
  unsigned magic, version;
  int blocking, cluster_size, least_blocks, most_blocks;
  const char *net_name;
} nccl_config;

/* A rank of a communicator. One that is played has no process, and does as one that runs. */
typedef struct {
  int in_job; /* its number among all ranks, if the host has said */
  int link;   /* its number in the mesh, or that of its stand-in */
  bool is_played;
  bool is_sent_to, is_received_from;
} member;

enum { KEPT_BROADCASTS = 8 };

typedef struct {
  mesh *mesh; /* of the ranks that run */
  uint64_t id, splits;
  int rank, size, links, device;
  int ordinal;           /* of the device, among those of all machines */
  atomic_int references; /* the job's, and one for each call that has not ended: another thread may abort */
  size_t charged_bytes;
  int connections;
  message *broadcasts[KEPT_BROADCASTS]; /* the latest first, if any rank is played */
  member members[];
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

/* ---- played.c ---- */

/* Takes the message of a root that runs, if it returns true. */
bool keep_broadcast(communicator *self, message *sent);
/* Does nothing unless the call takes its bytes from one played rank. The rest of its group has been collected. */
nccl_result play_source(const nccl_call *call, const nccl_call *group, size_t count);

/* ---- roster.c ---- */

/* NULL if the host has given none, so that all ranks run. A `size` of 0 is not yet known. */
const char *roster_in(const nccl_config *config, int size);
int roster_size(const char *roster);
/* Returns how many of them run. */
int read_roster(const char *roster, member *members, int size);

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

/* Integers decide shapes, so they move at any size. Every rank can tell this from the call alone. */
static inline bool may_move_bytes(const nccl_call *call) {
  return backed || call->signature.count * size_of_type(call->signature.type) <= SMALL_BYTES ||
         call->signature.type < FLOAT16;
}

static inline stream_state *capturing_stream(const nccl_call *call) {
  stream_state *stream = state_of(call->stream);
  return stream && stream->capture ? stream : NULL;
}
