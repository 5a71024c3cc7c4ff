/* Stream captures and their modes. */
#include "bindings/fake_cuda/driver/captures.h"

#include <stdlib.h>

#include "bindings/fake_cuda/state/unimplemented.h"

static graph *_Atomic open_captures;
static _Thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
  CUstreamCaptureMode old = thread_mode;
  thread_mode = *mode;
  *mode = old;
  return CUDA_SUCCESS;
}

static bool restricts_this_thread(const graph *capture) {
  if (pthread_equal(capture->thread, pthread_self())) return capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED;
  return capture->mode == CU_STREAM_CAPTURE_MODE_GLOBAL && thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
}

CUresult check_unsafe_call(const char *function) {
  if (!open_captures || thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return CUDA_SUCCESS;
  LISTS_LOCKED();
  bool prohibited = false;
  for (graph *capture = open_captures; capture; capture = capture->next) {
    if (restricts_this_thread(capture)) capture->invalidated = prohibited = true;
  }
  if (prohibited && !mp_fake_for_job) mp_fake_report(gpu, "%s outside relaxed mode, while a capture bars it", function);
  return prohibited ? CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED : CUDA_SUCCESS;
}

CUresult check_wait(int device, const stream_state *stream) {
  if (!open_captures) return CUDA_SUCCESS;
  LISTS_LOCKED();
  bool prohibited = false;
  for (graph *capture = open_captures; capture; capture = capture->next) {
    if (stream ? stream->capture == capture : capture->origin->device == device)
      capture->invalidated = prohibited = true;
  }
  return prohibited ? CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED : CUDA_SUCCESS;
}

/* The legacy stream waits for every blocking stream, and so cannot be used while one of them is being captured. */
CUresult check_legacy_stream(CUstream stream, int device, bool is_use) {
  if (!open_captures || (stream && stream != CU_STREAM_LEGACY)) return CUDA_SUCCESS;
  LISTS_LOCKED();
  bool implicit = false;
  for (graph *capture = open_captures; capture; capture = capture->next) {
    MP_EACH (member, capture->members) {
      if (member->device != device || member->flags & CU_STREAM_NON_BLOCKING) continue;
      implicit = true;
      if (is_use) capture->invalidated = true;
    }
  }
  return implicit ? CUDA_ERROR_STREAM_CAPTURE_IMPLICIT : CUDA_SUCCESS;
}

/* The fake GPU is told of each stream, since it judges what the allocator does meanwhile. */
static void add_member(graph *capture, stream_state *stream) {
  stream->next = capture->members;
  capture->members = stream;
  stream->capture = capture;
  mp_fake_begin_capture(gpu, stream->device, (uintptr_t)handle_of(stream));
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  static uint64_t last_id;
  IN_CONTEXT();
  if (stream == CU_STREAM_PER_THREAD)
    return (CUresult)fail_unimplemented("cuStreamBeginCapture on the per-thread stream");
  stream_state *origin = state_of(stream);
  if (!origin) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  LISTS_LOCKED();
  if (origin->capture) return CUDA_ERROR_ILLEGAL_STATE;
  graph *capture = malloc(sizeof *capture);
  if (!capture) return CUDA_ERROR_OUT_OF_MEMORY;
  *capture = (graph){open_captures, ++last_id, mode, pthread_self(), origin, .references = 1};
  open_captures = capture;
  add_member(capture, origin);
  return CUDA_SUCCESS;
}

CUresult join_capture(stream_state *stream, uint64_t id) {
  LISTS_LOCKED();
  graph *capture = open_captures;
  while (capture && capture->id != id) capture = capture->next;
  if (!capture) return CUDA_ERROR_INVALID_VALUE;
  if (stream && !stream->capture) add_member(capture, stream);
  if (stream && stream->capture == capture) return CUDA_SUCCESS;
  capture->invalidated = true;
  return stream ? CUDA_ERROR_STREAM_CAPTURE_MERGE : CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
}

node node_of(operation work) {
  node made = {work};
  if (work.size && on_device(work.to)) made.spans[0] = mp_fake_locate(gpu, work.to).span;
  if (work.size && work.kind != FILL && on_device(work.from)) made.spans[1] = mp_fake_locate(gpu, work.from).span;
  return made;
}

CUresult capture_work(stream_state *stream, operation work) {
  LISTS_LOCKED();
  graph *capture = stream->capture;
  if (!capture || capture->invalidated) return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
  capture->launches++;
  if (work.kind == KERNEL && capture->nodes.count && capture->nodes.items[capture->nodes.count - 1].work.kind == KERNEL)
    return CUDA_SUCCESS;
  if (!MP_MAKE_ROOM(&capture->nodes, 1)) return CUDA_ERROR_OUT_OF_MEMORY;
  capture->nodes.items[capture->nodes.count++] = node_of(work);
  return CUDA_SUCCESS;
}

bool fake_cuda_is_capturing(void *stream) { return open_captures && state_of(stream) && state_of(stream)->capture; }

static bool add_node(stream_state *stream, node added) {
  LISTS_LOCKED();
  graph *capture = stream ? stream->capture : NULL;
  if (!capture || !MP_MAKE_ROOM(&capture->nodes, 1)) return false;
  capture->nodes.items[capture->nodes.count++] = added;
  return true;
}

void fake_cuda_capture_call(void *stream, void (*replay)(void *), void (*release)(void *), void *argument) {
  node call = {{HOST_CALL, (uintptr_t)replay, (uintptr_t)argument}, .release = release};
  if (!add_node(state_of(stream), call)) release(argument);
}

CUresult release_graph(graph *made) {
  if (!made) return CUDA_ERROR_INVALID_VALUE;
  if (--made->references) return CUDA_SUCCESS;
  for (const node *each = made->nodes.items; each < made->nodes.items + made->nodes.count; each++) {
    if (each->release) each->release((void *)each->work.from);
  }
  free(made->nodes.items);
  free(made);
  return CUDA_SUCCESS;
}

static void close_capture(graph *capture) {
  MP_EACH (member, capture->members) {
    member->capture = NULL;
    if (!mp_fake_end_capture(gpu, member->device, (uintptr_t)handle_of(member))) capture->invalidated = true;
  }
  if (open_captures == capture) open_captures = capture->next;
  for (graph *other = open_captures; other; other = other->next) {
    if (other->next == capture) other->next = capture->next;
  }
}

static CUresult end_capture(CUstream stream, CUgraph *out) {
  LISTS_LOCKED();
  stream_state *origin = state_of(stream);
  graph *capture = origin ? origin->capture : NULL;
  *out = NULL;
  if (!capture) return CUDA_ERROR_ILLEGAL_STATE;
  if (capture->origin != origin) return CUDA_ERROR_STREAM_CAPTURE_UNMATCHED;
  if (capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED && !pthread_equal(capture->thread, pthread_self()))
    return CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD;
  close_capture(capture);
  *out = capture;
  return CUDA_SUCCESS;
}

/* A graph is released under no lock, since that calls the host. */
CUresult cuStreamEndCapture(CUstream stream, CUgraph *out) {
  IN_CONTEXT();
  TRY(end_capture(stream, out));
  if (!(*out)->invalidated) return CUDA_SUCCESS;
  release_graph(*out);
  *out = NULL;
  return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
}

uint64_t capture_id(stream_state *stream, CUstreamCaptureStatus *status) {
  *status = CU_STREAM_CAPTURE_STATUS_NONE;
  if (!stream || !stream->capture) return 0;
  LISTS_LOCKED();
  const graph *capture = stream->capture;
  if (!capture) return 0;
  *status = capture->invalidated ? CU_STREAM_CAPTURE_STATUS_INVALIDATED : CU_STREAM_CAPTURE_STATUS_ACTIVE;
  return capture->id;
}

/* The fake GPU reports an allocator that asks about a destroyed stream. */
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
  IN_CONTEXT();
  capture_id(state_of(stream), status);
  TRY(check_legacy_stream(stream, device, false));
  bool capturing;
  return result_of(driver->is_capturing(driver, stream_device(stream), (uintptr_t)stream, &capturing));
}

/* A graph keeps no edges, so a capture never has dependencies. */
CUresult describe_capture(CUstream stream, CUstreamCaptureStatus *status, cuuint64_t *id, CUgraph *out,
                          const void **dependencies, const void **edges, size_t *count) {
  TRY(check_call("cuStreamGetCaptureInfo"));
  stream_state *state = state_of(stream);
  uint64_t found = capture_id(state, status);
  if (id) *id = found;
  if (out) *out = found ? state->capture : NULL;
  if (dependencies) *dependencies = NULL;
  if (edges) *edges = NULL;
  if (count) *count = 0;
  return CUDA_SUCCESS;
}

EXPORT(cuStreamGetCaptureInfo_v2, CUstream stream, CUstreamCaptureStatus *status, cuuint64_t *id, CUgraph *out,
       const void **dependencies, size_t *count) {
  return describe_capture(stream, status, id, out, dependencies, NULL, count);
}

EXPORT(cuStreamGetCaptureInfo_v3, CUstream stream, CUstreamCaptureStatus *status, cuuint64_t *id, CUgraph *out,
       const void **dependencies, const void **edges, size_t *count) {
  return describe_capture(stream, status, id, out, dependencies, edges, count);
}
