/* The thread that calls a policy's on_tick. The policy says when that is due. */
#include "alloc/serve/ticker.h"

#include "alloc/serve/notify.h"
#include "support/thread.h"

/* The host's function may want a lock that the waiter holds. */
static const int64_t LONGEST_WAIT_NS = 5000000000;

static _Thread_local bool is_ticker;

static int64_t next_tick_ns(moonpool *allocator) {
  const mp_policy *policy = mp_lock_policy(&allocator->policy);
  int64_t due_ns = policy && policy->notices >> MP_ON_TICK & 1 ? policy->next_tick_ns : MP_FOREVER;
  mp_unlock_policy(&allocator->policy);
  return due_ns;
}

int64_t mp_ticker_tick(moonpool *allocator) {
  if (next_tick_ns(allocator) <= mp_run_clock_ns(allocator)) mp_notify(allocator, &(mp_notice){MP_ON_TICK});
  return next_tick_ns(allocator);
}

static void *run(void *argument) {
  moonpool *allocator = argument;
  mp_ticker *ticker = &allocator->ticker;
  is_ticker = true;
  pthread_mutex_lock(&ticker->mutex);
  while (!ticker->is_stopped) {
    ticker->is_rescheduled = false;
    ticker->begun++;
    pthread_mutex_unlock(&ticker->mutex);
    int64_t due_ns = mp_ticker_tick(allocator);
    pthread_mutex_lock(&ticker->mutex);
    ticker->ended++;
    pthread_cond_broadcast(&ticker->changed);
    for (bool waits = true; waits && !ticker->is_rescheduled && !ticker->is_stopped;)
      waits = mp_cond_wait_until(&ticker->changed, &ticker->mutex, due_ns);
  }
  pthread_mutex_unlock(&ticker->mutex);
  return NULL;
}

bool mp_ticker_start(moonpool *allocator) {
  pthread_t thread;
  return mp_start_thread(&thread, run, allocator) && !pthread_detach(thread);
}

static void announce(mp_ticker *ticker, bool *flag) {
  pthread_mutex_lock(&ticker->mutex);
  *flag = true;
  pthread_cond_broadcast(&ticker->changed);
  pthread_mutex_unlock(&ticker->mutex);
}

void mp_ticker_reschedule(mp_ticker *ticker) { announce(ticker, &ticker->is_rescheduled); }

void mp_ticker_await(mp_ticker *ticker) {
  int64_t deadline_ns = mp_now_ns() + LONGEST_WAIT_NS;
  pthread_mutex_lock(&ticker->mutex);
  uint64_t begun = ticker->begun;
  for (bool waits = !is_ticker; waits && ticker->ended < begun;)
    waits = mp_cond_wait_until(&ticker->changed, &ticker->mutex, deadline_ns);
  pthread_mutex_unlock(&ticker->mutex);
}

void mp_ticker_stop(mp_ticker *ticker) {
  announce(ticker, &ticker->is_stopped);
  mp_ticker_await(ticker);
}
