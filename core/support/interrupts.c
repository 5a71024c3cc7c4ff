/* While any thread watches, a handler of ours stands before the program's. EINTR would not do: it comes for any signal,
 * and only to one thread, while a backward pass allocates on another. */
#include "support/interrupts.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static unsigned watchers;
static struct sigaction programs;
static atomic_uint count;

static void on_interrupt(int number, siginfo_t *info, void *context) {
  static atomic_bool inside; /* A handler that was set during an earlier watch may call this one in turn. */
  count++;
  if (atomic_exchange(&inside, true)) return;
  if (programs.sa_flags & SA_SIGINFO)
    programs.sa_sigaction(number, info, context);
  else
    programs.sa_handler(number);
  inside = false;
}

void mp_begin_watch(mp_interrupt_watch *watch) {
  if (watch->is_on) return;
  *watch = (mp_interrupt_watch){true, count};
  pthread_mutex_lock(&mutex);
  watchers++;
  struct sigaction action;
  bool is_handled = !sigaction(SIGINT, NULL, &action) && action.sa_handler != SIG_DFL && action.sa_handler != SIG_IGN;
  if (is_handled && action.sa_sigaction != on_interrupt) {
    programs = action;
    action.sa_sigaction = on_interrupt;
    action.sa_flags |= SA_SIGINFO;
    sigaction(SIGINT, &action, NULL);
  }
  pthread_mutex_unlock(&mutex);
}

void mp_end_watch(mp_interrupt_watch *watch) {
  if (!watch->is_on) return;
  watch->is_on = false;
  pthread_mutex_lock(&mutex);
  struct sigaction action;
  if (!--watchers && !sigaction(SIGINT, NULL, &action) && action.sa_sigaction == on_interrupt)
    sigaction(SIGINT, &programs, NULL);
  pthread_mutex_unlock(&mutex);
}

bool mp_is_interrupted(const mp_interrupt_watch *watch) {
  return watch && watch->is_on && watch->count_before != count;
}
