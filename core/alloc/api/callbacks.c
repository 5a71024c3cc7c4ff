/* The public functions that set the host's callbacks. */
#include "alloc/api/lookup.h"
#include "alloc/serve/ticker.h"

int moonpool_set_reclaim(moonpool *allocator, moonpool_reclaim_fn *reclaim, void *context) {
  MP_REQUIRE_USABLE(allocator);
  mp_lock_policy(&allocator->policy);
  allocator->policy.callbacks.reclaim = reclaim;
  allocator->policy.callbacks.reclaim_context = context;
  mp_unlock_policy(&allocator->policy);
  return MOONPOOL_OK;
}

int moonpool_set_metrics(moonpool *allocator, moonpool_metrics_fn *receiver, void *context) {
  MP_REQUIRE_USABLE(allocator);
  mp_lock_policy(&allocator->policy);
  allocator->policy.callbacks.metrics = receiver;
  allocator->policy.callbacks.metrics_context = context;
  mp_unlock_policy(&allocator->policy);
  mp_ticker_await(&allocator->ticker);
  return MOONPOOL_OK;
}

int moonpool_attach_oom_observer(moonpool *allocator, moonpool_oom_fn *observer, void *context) {
  MP_REQUIRE_USABLE(allocator);
  mp_callbacks *host = &allocator->policy.callbacks;
  mp_lock_policy(&allocator->policy);
  bool taken = observer && host->oom_observer_count < MP_MOST_OOM_OBSERVERS;
  if (taken) host->oom_observers[host->oom_observer_count++] = (mp_oom_observer){observer, context};
  mp_unlock_policy(&allocator->policy);
  return taken ? MOONPOOL_OK : MP_MISUSE("an OOM observer is a function, and there may be %d", MP_MOST_OOM_OBSERVERS);
}

int moonpool_detach_oom_observer(moonpool *allocator, moonpool_oom_fn *observer, void *context) {
  MP_REQUIRE_USABLE(allocator);
  mp_callbacks *host = &allocator->policy.callbacks;
  mp_oom_observer *all = host->oom_observers;
  mp_lock_policy(&allocator->policy);
  size_t at = host->oom_observer_count;
  while (at && (all[at - 1].call != observer || all[at - 1].context != context)) at--;
  if (at) memmove(all + at - 1, all + at, (host->oom_observer_count-- - at) * sizeof *all);
  mp_unlock_policy(&allocator->policy);
  return at ? MOONPOOL_OK : MP_MISUSE("that OOM observer is not attached");
}

int moonpool_set_host(moonpool *allocator, const moonpool_host *host) {
  MP_REQUIRE_USABLE(allocator);
  MP_REQUIRE_STRUCT(host);
  if (!host->alloc != !host->free) return MP_MISUSE("moonpool_set_host needs both alloc and free, or neither");
  mp_mutex_lock(&allocator->open_lock, MP_OPEN_LOCK);
  bool in_time = !allocator->host.struct_size && !mp_next_device(allocator, 0);
  if (in_time) {
    allocator->host = *host;
    allocator->driver->host_alloc = host->alloc;
    allocator->driver->host_free = host->free;
    allocator->policy.host_reads_settings = true;
  }
  mp_mutex_unlock(&allocator->open_lock, MP_OPEN_LOCK);
  return in_time ? MOONPOOL_OK : MP_MISUSE("moonpool_set_host is called once, before any device is used");
}
