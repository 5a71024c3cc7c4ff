/* A copy's events as the entries of a trace in PyTorch's snapshots. */
#include "history/trace.h"

/* clang-format off */
const char *const mp_action_names[] = {
    "alloc", "free", "free_requested", "free_completed", "segment_alloc", "segment_free", "segment_map",
    "segment_unmap", "oom", "snapshot", "alias_map", "alias_unmap", "pool", "tag", "record_stream", "step", "phase",
    "capture_begin", "capture_end", "pool_retain", "pool_release", "pool_configure", "empty_cache", "fence", "limit",
    "require_plain", "max_split", "on_host", "region", "sleep", [MP_EVENT_WAKE] = "wake"};
/* clang-format on */

mp_entry mp_entry_of(const mp_copy *copy, const mp_event *event, size_t part) {
  mp_entry entry = {event->action, event->address, event->size, copy->streams[event->stream],
                    event->ticks,  true,           event->stack};
  if (event->action == MP_EVENT_FREE) entry.action = part ? MP_EVENT_FREE_COMPLETED : MP_EVENT_FREE_REQUESTED;
  if (event->action == MP_EVENT_ALIAS_MAP) entry.action = MP_EVENT_SEGMENT_MAP;
  if (event->action == MP_EVENT_ALIAS_UNMAP) entry.action = MP_EVENT_SEGMENT_UNMAP;
  if (event->action == MP_EVENT_SNAPSHOT) entry.stream = 0, entry.has_frames = false; /* as in PyTorch */
  return entry;
}
