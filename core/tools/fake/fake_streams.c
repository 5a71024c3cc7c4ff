/* The fake GPU's streams: work that lags or stalls, and captures. */
#include <inttypes.h>
#include <search.h>
#include <stdlib.h>

#include "tools/fake/fake_state.h"

static bool is_per_thread(uintptr_t handle) { return handle == MP_STREAM_PER_THREAD; }

static int compare_handles(const void *a, const void *b) {
  uintptr_t left = ((const fake_stream *)a)->handle, right = ((const fake_stream *)b)->handle;
  return (left > right) - (left < right);
}

fake_stream *fake_stream_of(mp_fake *fake, int device, uintptr_t handle) {
  if (handle == MP_STREAM_LEGACY) handle = 0;
  if (is_per_thread(handle)) handle = (uintptr_t)pthread_self();
  fake_device *d = &fake->devices[device];
  fake_stream **known = tfind(&(fake_stream){.handle = handle}, &d->streams_by_handle, compare_handles);
  if (!known) {
    fake_stream *added = fake_check_alloc(malloc(sizeof *added));
    *added = (fake_stream){.handle = handle, .lag = fake->options.lag};
    known = fake_check_alloc(tsearch(added, &d->streams_by_handle, compare_handles));
  }
  fake_stream *stream = *known;
  if (stream->listed) return stream;
  stream->listed = true;
  stream->next = d->streams;
  return d->streams = stream;
}

static void drop_first(fake_stream *stream) {
  fake_work *work = stream->first;
  stream->first = work->next;
  stream->depth--;
  free(work);
}

/* Work waits only for older work, so the recursion ends. */
static bool finish_first(fake_stream *stream) {
  const fake_work *work = stream->first;
  if (stream->stalled) return false;
  if (work->after) {
    fake_finish_through(work->after, work->after_serial);
    if (work->after->first && work->after->first->serial <= work->after_serial) return false;
  }
  drop_first(stream);
  return true;
}

void fake_finish_through(fake_stream *stream, uint64_t serial) {
  while (stream->first && stream->first->serial <= serial && finish_first(stream)) continue;
}

static fake_work *new_work(fake_work work) {
  fake_work *copy = fake_check_alloc(malloc(sizeof *copy));
  *copy = work;
  return copy;
}

fake_work *fake_queue_work(mp_fake *fake, fake_stream *stream, uint64_t due, fake_piece piece) {
  if (stream->first && stream->depth == fake->options.queue_depth) finish_first(stream);
  fake_work *work = new_work((fake_work){.serial = ++fake->serial, .due = due, .piece = piece});
  *(stream->first ? &stream->last->next : &stream->first) = work;
  stream->depth++;
  return stream->last = work;
}

/* Nothing can tell apart launches that use no bytes and have no event between them, so they share an entry. */
static void queue_empty_work(mp_fake *fake, fake_stream *stream, uint64_t due) {
  fake_work *last = stream->last;
  if (stream->first && !last->piece.physical.size && last->serial > fake->recorded) {
    last->due = mp_max(last->due, due);
  } else {
    fake_queue_work(fake, stream, due, (fake_piece){0});
  }
}

static void finish_due(fake_device *d) {
  MP_EACH (stream, d->streams) {
    while (stream->first && stream->first->due <= d->clock && finish_first(stream)) continue;
  }
}

static const fake_range *span_at(const mp_fake *fake, uintptr_t address) {
  return fake_first_within(&fake->spans, address, 1);
}

static void launch(mp_fake *fake, int device, fake_stream *target, fake_extent rest) {
  fake_device *d = &fake->devices[device];
  d->clock += !target->capturing;
  bool is_async = target->lag || target->first;
  if (is_async && !rest.size && !target->capturing) queue_empty_work(fake, target, d->clock + target->lag);
  for (fake_piece piece; fake_next_piece(fake, device, &rest, &piece);) {
    if (target->capturing) {
      target->graph = new_work((fake_work){.next = target->graph, .piece = piece});
      const fake_range *span = span_at(fake, piece.address);
      if (span->may_sleep) target->graph->sleeper_span = span->serial;
    } else if (is_async) {
      fake_queue_work(fake, target, d->clock + target->lag, piece);
    }
  }
  if (rest.size) fake_violation(fake, "work on %#" PRIxPTR ", to which device %d has no access", rest.address, device);
  finish_due(d);
}

void mp_fake_launch(mp_fake *fake, int device, uintptr_t handle, uintptr_t address, size_t size) {
  FAKE_LOCKED(fake);
  launch(fake, device, fake_stream_of(fake, device, handle), (fake_extent){address, size});
}

static fake_extent addresses_of(const fake_work *work) {
  return (fake_extent){work->piece.address, work->piece.physical.size};
}

const fake_stream *fake_work_at(const mp_fake *fake, fake_extent addresses) {
  for (int device = 0; device < fake->options.devices; device++) {
    if (fake->devices[device].lost) continue; /* Its work ended with its context. */
    MP_EACH (stream, fake->devices[device].streams) {
      MP_EACH (work, stream->first) {
        if (fake_overlap(addresses_of(work), addresses)) return stream;
      }
    }
  }
  return NULL;
}

const fake_stream *fake_conflicting_work(const mp_fake *fake, fake_extent physical, int own_device,
                                         const fake_stream *user) {
  for (int device = 0; device < fake->options.devices; device++) {
    uint64_t ordered = user && device == own_device ? user->follows : 0;
    MP_EACH (stream, fake->devices[device].streams) {
      if (stream == user) continue;
      MP_EACH (work, stream->first) {
        if (work->serial > ordered && fake_overlap(work->piece.physical, physical)) return stream;
      }
    }
  }
  return NULL;
}

void mp_fake_set_lag(mp_fake *fake, int device, uintptr_t handle, uint64_t launches) {
  FAKE_LOCKED(fake);
  fake_stream_of(fake, device, handle)->lag = launches;
}

void mp_fake_stall(mp_fake *fake, int device, uintptr_t handle, bool stalled) {
  FAKE_LOCKED(fake);
  fake_stream *stream = fake_stream_of(fake, device, handle);
  stream->stalled = stalled;
  if (stalled) {
    fake_queue_work(fake, stream, 0, (fake_piece){0}); /* the kernel that does not end */
  } else {
    fake_finish_through(stream, UINT64_MAX);
    for (int other = 0; other < fake->options.devices; other++) finish_due(&fake->devices[other]);
  }
  pthread_cond_broadcast(&fake->changed);
}

void mp_fake_destroy_stream(mp_fake *fake, int device, uintptr_t handle) {
  FAKE_LOCKED(fake);
  fake_stream_of(fake, device, handle)->destroyed = true;
  for (fake_stream **link = &fake->devices[device].streams, *stream; (stream = *link);) {
    stream->listed = !stream->destroyed || stream->first || stream->capturing;
    if (stream->listed) {
      link = &stream->next;
    } else {
      *link = stream->next;
    }
  }
}

/* ---- Captures ---- */

static void free_graph(fake_stream *stream) {
  for (fake_work *work = stream->graph, *next; work; work = next) {
    next = work->next;
    free(work);
  }
  stream->graph = NULL;
}

void mp_fake_launch_graph(mp_fake *fake, int device, uintptr_t handle) {
  FAKE_LOCKED(fake);
  fake_stream *stream = fake_stream_of(fake, device, handle);
  MP_EACH (work, stream->graph) {
    fake_extent rest = addresses_of(work);
    fake_piece now;
    if (fake_next_piece(fake, device, &rest, &now) &&
        (work->sleeper_span == span_at(fake, now.address)->serial ||
         (!rest.size && now.physical.address == work->piece.physical.address))) {
      launch(fake, device, stream, addresses_of(work));
    } else {
      fake_violation(fake, "a graph uses %#" PRIxPTR ", which was unmapped after its capture", work->piece.address);
    }
  }
}

void mp_fake_begin_capture(mp_fake *fake, int device, uintptr_t handle) {
  FAKE_LOCKED(fake);
  fake_stream *stream = fake_stream_of(fake, device, handle);
  if (!stream->handle) {
    fake_violation(fake, "the legacy stream cannot be captured");
  } else if (stream->capturing) {
    fake_violation(fake, "stream %" PRIuPTR " is already being captured", handle);
  } else {
    stream->capturing = true;
    stream->invalidated = false;
    free_graph(stream);
  }
}

bool mp_fake_end_capture(mp_fake *fake, int device, uintptr_t handle) {
  FAKE_LOCKED(fake);
  fake_stream *stream = fake_stream_of(fake, device, handle);
  if (!stream->capturing) return !fake_violation(fake, "stream %" PRIuPTR " is not being captured", handle);
  stream->capturing = false;
  return !stream->invalidated;
}

/* These wait for the whole context, or may. */
static bool spoils_any_capture(mp_call call) {
  return call == MP_CALL_FREE || call == MP_CALL_UNMAP || call == MP_CALL_PAGE_RELEASE || call == MP_CALL_UNRESERVE ||
         call == MP_CALL_RECORD_ALL || call == MP_CALL_SYNCHRONIZE;
}

mp_outcome fake_forbid_on_captured(mp_fake *fake, fake_stream *stream, mp_call call) {
  if (mp_fake_for_job || !stream->capturing) return MP_DRIVER_OK;
  stream->invalidated = true;
  return fake_violation(fake, "%s on a stream that is being captured", mp_call_names[call]);
}

mp_outcome fake_forbid_in_capture(mp_fake *fake, int device, mp_call call) {
  if (mp_fake_for_job || (fake->options.unseen_captures && !spoils_any_capture(call))) return MP_DRIVER_OK;
  bool open = false;
  MP_EACH (stream, fake->devices[device].streams) {
    if (stream->capturing) open = stream->invalidated = true;
  }
  return open ? fake_violation(fake, "%s during a capture", mp_call_names[call]) : MP_DRIVER_OK;
}

static void free_stream(void *argument) {
  fake_stream *stream = argument;
  while (stream->first) drop_first(stream);
  free_graph(stream);
  free(stream);
}

void fake_streams_destroy(mp_fake *fake) {
  tdestroy(fake->events, free);
  for (int device = 0; device < fake->options.devices; device++)
    tdestroy(fake->devices[device].streams_by_handle, free_stream);
}
