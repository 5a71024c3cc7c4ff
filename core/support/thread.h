/* The library's own threads. */
#pragma once

#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <time.h>

/* The job's signals are none of its business, and a file size limit must be an error and not a signal. */
static inline bool mp_start_thread(pthread_t *thread, void *(*run)(void *), void *argument) {
  sigset_t all, old;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &old);
  bool started = !pthread_create(thread, NULL, run, argument);
  pthread_sigmask(SIG_SETMASK, &old, NULL);
  return started;
}

/* False once the deadline, on the clock of mp_now_ns(), has passed. */
static inline bool mp_cond_wait_until(pthread_cond_t *cond, pthread_mutex_t *mutex, int64_t deadline_ns) {
  struct timespec deadline = {deadline_ns / 1000000000, deadline_ns % 1000000000};
  return !pthread_cond_clockwait(cond, mutex, CLOCK_MONOTONIC, &deadline);
}
