/* What comes from a played rank when it alone is the source: as the root of a broadcast, or as a sender. */
#include <stdlib.h>
#include <string.h>

#include "bindings/fake_cuda/fake_cuda.h"
#include "bindings/fake_cuda/nccl/communicator.h"

enum { LARGEST_KEPT_BYTES = 16 << 20 };

static void (*_Atomic on_need)(int rank);

void fake_cuda_on_need(void (*hear)(int rank)) { on_need = hear; }

static bool is_integer(const signature *what) { return what->type < FLOAT16; }
static size_t size_of(const signature *what) { return what->count * size_of_type(what->type); }
static bool are_alike(const signature *a, const signature *b) { return a->count == b->count && a->type == b->type; }

static bool begins_with_zeros(const nccl_call *call) {
  size_t size = mp_min(size_of(&call->signature), SMALL_BYTES);
  char *bytes = calloc(1, size + 1);
  if (bytes) load_bytes(call->output, bytes, size, call->signature.type);
  bool is_zeros = !bytes || !memcmp(bytes, bytes + 1, size);
  free(bytes);
  return is_zeros;
}

/* A buffer that this rank has filled holds what the peer would send. Of an empty one, only floats can be made up. */
static void keep_own(const nccl_call *call) {
  const signature *what = &call->signature;
  if ((is_integer(what) || size_of(what) <= SMALL_BYTES) && !begins_with_zeros(call)) return;
  if (!is_integer(what)) {
    store_bytes(call->output, NULL, size_of(what), what->type, FAKE_CUDA_WEIGHTS);
  } else if (on_need) {
    on_need(call->communicator->members[what->root].in_job);
  }
}

bool keep_broadcast(communicator *self, message *sent) {
  const envelope *head = &sent->envelope;
  if (!is_integer(&head->signature) || !head->size || head->size > LARGEST_KEPT_BYTES) return false;
  LISTS_LOCKED();
  free(self->broadcasts[KEPT_BROADCASTS - 1]);
  for (int age = KEPT_BROADCASTS - 1; age; age--) self->broadcasts[age] = self->broadcasts[age - 1];
  self->broadcasts[0] = sent;
  return true;
}

/* Where each rank is the root in turn, a played one repeats the latest that ran: a length, say, and then an object. */
static bool repeat_broadcast(const nccl_call *call) {
  const signature *what = &call->signature;
  for (int age = 0; what->kind == BROADCAST && age < KEPT_BROADCASTS; age++) {
    const message *sent = call->communicator->broadcasts[age];
    if (!sent || !are_alike(&sent->envelope.signature, what)) continue;
    store_bytes(call->output, sent->bytes, size_of(what), what->type, (fake_cuda_basis)sent->envelope.basis);
    return true;
  }
  return false;
}

/* The bytes of a like call in the group: what came from the peer's stand-in, or from any rank, or what we sent. */
static uintptr_t source_of(const nccl_call *call, const nccl_call *group, size_t count) {
  const member *members = call->communicator->members;
  uintptr_t received = 0, sent = 0;
  for (const nccl_call *other = group; other < group + count; other++) {
    if (other->communicator != call->communicator || !are_alike(&other->signature, &call->signature)) continue;
    const member *peer = &members[other->signature.root];
    if (other->signature.kind == SEND && !sent) sent = other->input;
    if (other->signature.kind != call->signature.kind || peer->is_played) continue;
    if (peer->link == members[call->signature.root].link) return other->output;
    received = other->output;
  }
  return received ? received : sent;
}

nccl_result play_source(const nccl_call *call, const nccl_call *group, size_t count) {
  const signature *what = &call->signature;
  bool has_one_source = what->kind == RECEIVE || what->kind == BROADCAST || what->kind == SCATTER;
  if (!has_one_source || !call->communicator->members[what->root].is_played || !what->count || capturing_stream(call))
    return NCCL_OK;
  uintptr_t source = may_move_bytes(call) ? source_of(call, group, count) : 0;
  if (!source) {
    if (!repeat_broadcast(call)) keep_own(call);
    return NCCL_OK;
  }
  void *bytes = malloc(size_of(what));
  if (!bytes) return nccl_fail(SYSTEM_ERROR, "the host is out of memory");
  fake_cuda_basis basis = load_bytes(source, bytes, size_of(what), what->type);
  store_bytes(call->output, bytes, size_of(what), what->type, basis);
  free(bytes);
  return NCCL_OK;
}
