/* Telling those who watch, and then doing the work that they defer. */
#include "alloc/serve/notify.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "alloc/policy/observers.h"
#include "alloc/serve/collect.h"
#include "alloc/serve/history.h"
#include "alloc/serve/regions.h"
#include "support/error.h"

static void deliver_metrics(moonpool *allocator, const mp_deferred_work *deferred) {
  mp_callbacks host = mp_copy_callbacks(&allocator->policy);
  for (size_t at = 0; host.metrics && at < deferred->metrics_size; at += strlen(deferred->metrics + at) + 1)
    host.metrics(host.metrics_context, deferred->metrics + at);
}

/* An observer has returned by now, so a failure can only be logged. */
static void change_regions(moonpool *allocator, const mp_deferred_work *deferred) {
  for (const char *at = deferred->regions; at < deferred->regions + deferred->regions_size; at += strlen(at) + 1) {
    int order = *at - '0';
    if (order == MP_WAKE ? mp_wake_region(allocator, at + 1, mp_announce)
                         : mp_sleep_region(allocator, at + 1, order == MP_SLEEP_KEEPING))
      fprintf(stderr, "moonpool: the policy's mp.%s failed: %s\n", order == MP_WAKE ? "wake" : "sleep",
              moonpool_last_error());
  }
}

/* Gives whether urgent files are known to be done with, for better or worse. */
static bool do_work(moonpool *allocator, const mp_deferred_work *deferred) {
  MP_ASSERT(mp_holds_none_from(MP_OPEN_LOCK));
  if (deferred->history.struct_size) mp_set_history_bounds(allocator, deferred->history);
  MP_EACH_DEVICE (device, allocator) {
    if (deferred->trims[device->gpu.ordinal]) mp_trim_device(device, deferred->trims[device->gpu.ordinal]);
  }
  if (deferred->regions) change_regions(allocator, deferred);
  free(deferred->regions);
  if (deferred->metrics) deliver_metrics(allocator, deferred);
  free(deferred->metrics);
  mp_file_writer *writer = allocator->file_writer;
  return deferred->wait && writer->await_urgent(writer, deferred->wait);
}

void mp_do_deferred_work(moonpool *allocator, const mp_deferred_work *deferred) { do_work(allocator, deferred); }

static bool notify(moonpool *allocator, const mp_notice *notice, mp_deferred_work *deferred) {
  char error[MP_ERROR_CHARS];
  snprintf(error, sizeof error, "%s", moonpool_last_error());
  mp_tell_policy(&allocator->policy, notice, deferred);
  bool files_done = do_work(allocator, deferred);
  mp_set_error("%s", error);
  return files_done;
}

void mp_notify(moonpool *allocator, const mp_notice *notice) {
  mp_deferred_work deferred;
  notify(allocator, notice, &deferred);
}

static void announce_oom(moonpool *allocator, const mp_memory *memory, const mp_oom_report *oom) {
  MP_ASSERT(mp_holds_none_from(MP_OPEN_LOCK));
  char message[MP_ERROR_CHARS];
  mp_describe_oom(oom, memory, message, sizeof message);
  mp_deferred_work done;
  bool files_done = notify(allocator, &(mp_notice){MP_ON_OOM, memory, &oom->request, oom->info.free, message}, &done);
  bool names_dump = done.dump_path[0] && (!files_done || !access(done.dump_path, F_OK));

  mp_callbacks host = mp_copy_callbacks(&allocator->policy);
  size_t bound = memory->limit == SIZE_MAX ? memory->capacity : memory->limit;
  for (const mp_oom_observer *observer = host.oom_observers; observer < host.oom_observers + host.oom_observer_count;
       observer++)
    observer->call(observer->context, memory->device, oom->request.size, bound, oom->info.free);
  mp_set_error(names_dump ? "%s For more, run `moonpool why` on %s" : "%s", message, done.dump_path);
}

void mp_announce(moonpool *allocator, const mp_miss_report *report) {
  if (report->kind == MP_ON_OOM) announce_oom(allocator, &report->memory, &report->oom);
  if (report->kind == MP_ON_SPILL) {
    mp_notify(allocator, &(mp_notice){MP_ON_SPILL, &report->memory, &report->oom.request, .address = report->address,
                                      .spilled = report->spilled, .host_budget = report->oom.host_budget});
  }
  if (report->kind == MP_ON_WATERMARK) mp_notify(allocator, &(mp_notice){MP_ON_WATERMARK, &report->memory});
}
