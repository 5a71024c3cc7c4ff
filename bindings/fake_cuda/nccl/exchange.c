/* What one call of NCCL sends and receives. In a collective each rank tells every other what it was asked to do, and
 * adds the bytes that the other needs if they are worth moving. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "bindings/fake_cuda/nccl/communicator.h"

typedef struct {
  const char *name;
  bool from_root, to_root; /* Only the root has an input, or an output. */
  bool splits, joins;      /* The input, or the output, has a part for each rank. */
  bool reduces;
} pattern;

static const pattern patterns[] = {
    [JOIN] = {"ncclCommInitRank"},
    [SPLIT] = {"ncclCommSplit", .joins = true},
    [ALL_REDUCE] = {"ncclAllReduce", .reduces = true},
    [REDUCE] = {"ncclReduce", .to_root = true, .reduces = true},
    [BROADCAST] = {"ncclBroadcast", .from_root = true},
    [ALL_GATHER] = {"ncclAllGather", .joins = true},
    [REDUCE_SCATTER] = {"ncclReduceScatter", .splits = true, .reduces = true},
    [ALL_TO_ALL] = {"ncclAlltoAll", .splits = true, .joins = true},
    [GATHER] = {"ncclGather", .to_root = true, .joins = true},
    [SCATTER] = {"ncclScatter", .from_root = true, .splits = true},
    [SEND] = {"ncclSend"},
    [RECEIVE] = {"ncclRecv"},
};

static const pattern *pattern_of(const nccl_call *call) { return &patterns[call->signature.kind]; }
static size_t part_size(const nccl_call *call) { return call->signature.count * size_of_type(call->signature.type); }
static bool is_root(const nccl_call *call) { return call->communicator->rank == call->signature.root; }
static bool is_played(const nccl_call *call, int peer) { return call->communicator->members[peer].is_played; }
static bool is_on_host(const nccl_call *call) { return call->signature.kind == JOIN || call->signature.kind == SPLIT; }

static size_t input_size(const nccl_call *call) {
  if (call->signature.kind == RECEIVE || (pattern_of(call)->from_root && !is_root(call))) return 0;
  return part_size(call) * (size_t)(pattern_of(call)->splits ? call->communicator->size : 1);
}

static size_t output_size(const nccl_call *call) {
  if (call->signature.kind == SEND || (pattern_of(call)->to_root && !is_root(call))) return 0;
  return part_size(call) * (size_t)(pattern_of(call)->joins ? call->communicator->size : 1);
}

static nccl_result check_buffer(const nccl_call *call, uintptr_t address, size_t size) {
  int device = call->communicator->device;
  if (!size || (on_device(address) ? mp_fake_can_access(gpu, device, address, size) : is_pinned(address)))
    return NCCL_OK;
  mp_fake_report(gpu, "%s uses %zu bytes at %#" PRIxPTR ", to which device %d has no access", pattern_of(call)->name,
                 size, address, device);
  return nccl_fail(INVALID_ARGUMENT, "%s: device %d has no access to a buffer", pattern_of(call)->name, device);
}

nccl_result check_nccl_call(const nccl_call *call) {
  const signature *asked = &call->signature;
  const char *name = pattern_of(call)->name;
  if (!call->communicator) return nccl_fail(INVALID_ARGUMENT, "%s: the communicator is NULL", name);
  if (is_on_host(call)) return NCCL_OK;
  if (asked->type < 0 || asked->type >= TYPE_COUNT || asked->reduction < 0 || asked->reduction >= REDUCTION_COUNT)
    return nccl_fail(INVALID_ARGUMENT, "%s: there is no such type or reduction", name);
  if (asked->root < 0 || asked->root >= call->communicator->size)
    return nccl_fail(INVALID_ARGUMENT, "%s: there is no rank %d", name, asked->root);
  if (state_of(call->stream) && stream_device(call->stream) != call->communicator->device)
    return nccl_fail(CUDA_FAILED, "%s: the stream is of another device than the communicator", name);
  nccl_result result = check_buffer(call, call->input, input_size(call));
  return result ? result : check_buffer(call, call->output, output_size(call));
}

static void occupy(const nccl_call *call, uintptr_t address, size_t size) {
  if (work_is_async && size && on_device(address))
    mp_fake_launch(gpu, call->communicator->device, (uintptr_t)call->stream, address, size);
}

static nccl_result peer_left(const nccl_call *call, int peer) {
  return nccl_fail(REMOTE_ERROR, "%s: rank %d has left, or the communicator was aborted", pattern_of(call)->name, peer);
}

static nccl_result no_host_memory(void) { return nccl_fail(SYSTEM_ERROR, "the host is out of memory"); }

static nccl_result send_part(const nccl_call *call, int peer, channel on, bool is_needed) {
  if (is_played(call, peer)) return NCCL_OK;
  size_t size = part_size(call);
  int type = call->signature.type;
  uintptr_t part = call->input + (pattern_of(call)->splits ? (size_t)peer * size : 0);
  envelope head = {call->signature, .channel = on};
  if (is_needed && size) head.basis = load_bytes(part, NULL, size, type);
  /* Weights travel as plain bytes too. Their small shards add up to much over many played ranks. */
  size_t copies = (size_t)(call->communicator->size - call->communicator->links) / MP_MAX_DEVICES + 1;
  bool is_filler = size * copies > SMALL_BYTES && (type <= UINT8 || type >= FLOAT16) &&
                   (head.basis == FAKE_CUDA_WEIGHTS || head.basis >= FAKE_CUDA_SIZE) && !backed;
  if (is_needed && may_move_bytes(call) && !is_filler) head.size = size;
  void *bytes = malloc(head.size + 1);
  if (!bytes) return no_host_memory();
  if (head.size) head.basis = load_bytes(part, bytes, size, type);
  bool sent = mesh_send(call->communicator->mesh, call->communicator->members[peer].link, head, bytes);
  free(bytes);
  return sent ? NCCL_OK : peer_left(call, peer);
}

nccl_result post(const nccl_call *call) {
  if (capturing_stream(call)) {
    operation work = {output_size(call) ? OVERWRITE : KERNEL, call->output, .size = output_size(call)};
    return submit(call->stream, work) ? nccl_fail(CUDA_FAILED, "the capture has failed") : NCCL_OK;
  }
  occupy(call, call->input, input_size(call));
  occupy(call, call->output, output_size(call));
  if (call->signature.kind == RECEIVE) return NCCL_OK;
  if (call->signature.kind == SEND)
    return may_move_bytes(call) ? send_part(call, call->signature.root, POINT_TO_POINT, true) : NCCL_OK;
  nccl_result result = NCCL_OK;
  for (int peer = 0; !result && peer < call->communicator->size; peer++) {
    bool is_needed = input_size(call) && (!pattern_of(call)->to_root || peer == call->signature.root);
    result = send_part(call, peer, COLLECTIVE, is_needed);
  }
  return result;
}

/* On a GPU, ranks that disagree hang or corrupt memory. */
static nccl_result receive_part(const nccl_call *call, int peer, signature expected, message **out) {
  int link = call->communicator->members[peer].link;
  *out = mesh_receive(call->communicator->mesh, link, expected.kind == SEND ? POINT_TO_POINT : COLLECTIVE);
  if (!*out) return peer_left(call, peer);
  const signature *theirs = &(*out)->envelope.signature;
  if (!memcmp(theirs, &expected, sizeof expected)) return NCCL_OK;
  nccl_fail(INVALID_USAGE,
            "rank %d calls %s for %" PRIu64 " items, and rank %d calls %s for %" PRIu64
            "; calls must agree in kind, count, type, reduction and root",
            call->communicator->rank, pattern_of(call)->name, expected.count, peer, patterns[theirs->kind].name,
            theirs->count);
  mp_fake_report(gpu, "in NCCL, %s", nccl_last_error());
  return INVALID_USAGE;
}

/* `bytes` is NULL if they did not come. */
static void store_output(const nccl_call *call, const void *bytes, int64_t basis) {
  if (!bytes && basis == FAKE_CUDA_DATA) basis = FAKE_CUDA_SIZE;
  if (output_size(call))
    store_bytes(call->output, bytes, output_size(call), call->signature.type, (fake_cuda_basis)basis);
}

/* It waits only if bytes may come, so that a pipeline may post its receives early. */
static nccl_result collect_from_peer(const nccl_call *call) {
  if (is_played(call, call->signature.root)) return NCCL_OK;
  if (!may_move_bytes(call)) {
    store_output(call, NULL, FAKE_CUDA_WEIGHTS);
    return NCCL_OK;
  }
  signature expected = {call->signature.count, SEND, call->signature.type, .root = call->communicator->rank};
  message *part;
  nccl_result result = receive_part(call, call->signature.root, expected, &part);
  if (!result) store_output(call, part->envelope.size ? part->bytes : NULL, part->envelope.basis);
  free(part);
  return result;
}

static nccl_result check_distinct_device(const nccl_call *call, int peer, const message *part) {
  if (peer == call->communicator->rank || memcmp(part->bytes, (void *)call->input, part->envelope.size) != 0)
    return NCCL_OK;
  return nccl_fail(INVALID_USAGE, "Duplicate GPU detected: ranks %d and %d are on one device", call->communicator->rank,
                   peer);
}

/* An output, as its parts arrive. */
typedef struct {
  char *bytes;
  bool is_incomplete;
  int64_t basis;
} gathering;

static nccl_result add_part(const nccl_call *call, int peer, const message *part, gathering *output) {
  const pattern *how = pattern_of(call);
  size_t size = output_size(call);
  if (how->from_root && peer != call->signature.root) return NCCL_OK;
  if (part->envelope.basis > output->basis) output->basis = part->envelope.basis;
  if (!part->envelope.size || (how->reduces && !can_reduce(&call->signature))) output->is_incomplete = true;
  if (output->is_incomplete) return NCCL_OK;
  if (!output->bytes && !(output->bytes = calloc(1, size))) return no_host_memory();
  if (how->reduces) {
    reduce(&call->signature, output->bytes, part->bytes, peer, call->communicator->size);
  } else {
    memcpy(output->bytes + (how->joins ? (size_t)peer * part_size(call) : 0), part->bytes, part_size(call));
  }
  return NCCL_OK;
}

/* `parts` has one for each rank that runs, which counts for those that it stands in for too. */
static nccl_result combine(const nccl_call *call, message *const *parts) {
  const communicator *self = call->communicator;
  gathering output = {0};
  nccl_result result = NCCL_OK;
  for (int peer = 0; !result && peer < self->size; peer++)
    result = add_part(call, peer, parts[self->members[peer].link], &output);
  if (!result) store_output(call, output.is_incomplete ? NULL : output.bytes, output.basis);
  free(output.bytes);
  return result;
}

static nccl_result use_parts(const nccl_call *call, message **parts) {
  communicator *self = call->communicator;
  const member *root = &self->members[call->signature.root];
  bool is_broadcast = call->signature.kind == BROADCAST;
  if (call->signature.kind == JOIN || !output_size(call) || (pattern_of(call)->from_root && root->is_played))
    return NCCL_OK;
  /* A broadcast leaves its root's buffer as it is. */
  nccl_result result = is_broadcast && is_root(call) && call->input == call->output ? NCCL_OK : combine(call, parts);
  if (is_broadcast && self->links < self->size && keep_broadcast(self, parts[root->link])) parts[root->link] = NULL;
  return result;
}

static nccl_result collect_from_all(const nccl_call *call) {
  const communicator *self = call->communicator;
  message **parts = calloc((size_t)self->links, sizeof(message *));
  if (!parts) return no_host_memory();
  nccl_result result = NCCL_OK;
  for (int peer = 0; !result && peer < self->size; peer++) {
    if (is_played(call, peer)) continue;
    message **part = &parts[self->members[peer].link];
    result = receive_part(call, peer, call->signature, part);
    if (!result && call->signature.kind == JOIN && *part && (*part)->envelope.size)
      result = check_distinct_device(call, peer, *part);
  }
  if (!result) result = use_parts(call, parts);
  for (int link = 0; link < self->links; link++) free(parts[link]);
  free(parts);
  return result;
}

nccl_result collect(const nccl_call *call) {
  if (capturing_stream(call) || call->signature.kind == SEND) return NCCL_OK;
  return call->signature.kind == RECEIVE ? collect_from_peer(call) : collect_from_all(call);
}
