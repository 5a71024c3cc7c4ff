/* The process's own allocator. It is never destroyed, since other threads may free blocks while the process exits. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "alloc/host.h"
#include "control/neighbours.h"
#include "control/server.h"
#include "control/sockets.h"
#include "support/error.h"
#include "support/host_memory.h"

static pthread_mutex_t starting = PTHREAD_MUTEX_INITIALIZER;
static _Atomic(moonpool *) instance;
static mp_server *server; /* guarded by `starting` */

static void before_fork(void) {
  pthread_mutex_lock(&starting);
  if (server) mp_server_before_fork(server);
}

static void in_parent(void) {
  if (server) mp_server_after_fork(server, false);
  pthread_mutex_unlock(&starting);
}

static void in_child(void) {
  if (server) mp_server_after_fork(server, true);
  server = NULL;
  if (instance) mp_abandon(instance);
  pthread_mutex_unlock(&starting);
}

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(before_fork, in_parent, in_child); }

static void at_exit(void) {
  pthread_mutex_lock(&starting);
  mp_server *running = server;
  server = NULL;
  pthread_mutex_unlock(&starting);
  if (running) mp_stop_server(running);
  mp_finish(instance);
}

static void open_socket(moonpool *allocator) {
  if (mp_sockets_are_off() || (server = mp_start_server(allocator))) return;
  fprintf(stderr, "moonpool: the job runs on, but repl, top and reload cannot reach it: %s\n", moonpool_last_error());
}

static moonpool *start(void) {
  const char *policy = getenv("MOONPOOL_POLICY");
  size_t host_bytes;
  if (!mp_read_host_override(&host_bytes)) return NULL; /* Or it would be found only at the first spill. */
  mp_driver *driver = mp_cuda_driver();
  moonpool *allocator = driver ? mp_create(driver) : NULL;
  if (allocator) mp_set_neighbours(allocator, mp_socket_neighbours());
  if (!allocator || !moonpool_load_policy(allocator, policy && *policy ? policy : "default")) return allocator;
  mp_destroy(allocator);
  return MP_FAIL(NULL, "MOONPOOL_POLICY: %s", moonpool_last_error());
}

moonpool *moonpool_default(void) {
  if (instance) return instance;
  pthread_mutex_lock(&starting);
  if (!instance) {
    moonpool *allocator = start();
    if (allocator) open_socket(allocator); /* before another thread can open a device */
    instance = allocator;
    if (instance && !mp_start_ticks(instance)) fputs("moonpool: no thread can be started for on_tick\n", stderr);
    if (instance) atexit(at_exit);
  }
  pthread_mutex_unlock(&starting);
  return instance;
}
