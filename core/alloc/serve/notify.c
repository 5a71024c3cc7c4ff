/* Telling those who watch, and then doing the work that they defer. */
#include "alloc/serve/notify.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

#include "alloc/policy/observers.h"
#include "alloc/serve/collect.h"
#include "alloc/serve/history.h"
#include "alloc/serve/regions.h"
#include "alloc/serve/wake.h"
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

void mp_do_deferred_work(moonpool *allocator, const mp_deferred_work *deferred, char *dump_path) {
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
  if (deferred->has_urgent_files) writer->await_urgent(writer, deferred->receipt, dump_path);
}

static void notify(moonpool *allocator, const mp_notice *notice, char *dump_path) {
  char error[MP_ERROR_CHARS];
  snprintf(error, sizeof error, "%s", moonpool_last_error());
  mp_deferred_work deferred;
  mp_tell_policy(&allocator->policy, notice, &deferred);
  mp_do_deferred_work(allocator, &deferred, dump_path);
  mp_set_error("%s", error);
}

void mp_notify(moonpool *allocator, const mp_notice *notice) { notify(allocator, notice, NULL); }

static void announce_oom(moonpool *allocator, const mp_memory *memory, const mp_oom_report *oom) {
  MP_ASSERT(mp_holds_none_from(MP_OPEN_LOCK));
  char message[MP_ERROR_CHARS], dump_path[PATH_MAX] = "";
  mp_explain_oom(mp_device_at(allocator, (unsigned)memory->device), oom, memory, message);
  notify(allocator, &(mp_notice){MP_ON_OOM, memory, &oom->request, oom->info.free, message}, dump_path);

  mp_callbacks host = mp_copy_callbacks(&allocator->policy);
  size_t bound = memory->limit == SIZE_MAX ? memory->capacity : memory->limit;
  for (const mp_oom_observer *observer = host.oom_observers; observer < host.oom_observers + host.oom_observer_count;
       observer++)
    observer->call(observer->context, memory->device, oom->request.size, bound, oom->info.free);
  static const char hint[] = " For more, run `moonpool why` on ";
  bool names_dump = dump_path[0] && strlen(message) + sizeof hint + strlen(dump_path) <= MP_ERROR_CHARS;
  mp_set_error(names_dump ? "%s%s%s" : "%s", message, hint, dump_path);
}

void mp_announce(moonpool *allocator, const mp_miss_report *report) {
  if (report->kind == MP_ON_OOM) announce_oom(allocator, &report->memory, &report->oom);
  if (report->kind == MP_ON_SPILL) {
    mp_notify(allocator, &(mp_notice){MP_ON_SPILL, &report->memory, &report->oom.request, .address = report->address,
                                      .spilled = report->spilled, .host_budget = report->oom.host_budget});
  }
  if (report->kind == MP_ON_WATERMARK) mp_notify(allocator, &(mp_notice){MP_ON_WATERMARK, &report->memory});
}
