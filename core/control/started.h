/* Telling `moonpool run` that its job has started the allocator. tools/module/watcher.c is the other side. */
#pragma once

#include <sys/socket.h>
#include <sys/un.h>

/* Its value, "moonpool-run-PID-RANDOM", names an abstract datagram socket. _moonpool_hook.py reads it too. */
#define MP_WATCHER_VARIABLE "MOONPOOL_WATCHER"

/* A datagram is one of these bytes. All but the first come from the hook, in a job that is itself a Python. */
typedef enum {
  MP_WATCHER_LEAVE = 0,       /* the allocator has started, or an error has said why not */
  MP_WATCHER_HOOKED = 'h',    /* the hook is in place, so if no more is heard, the job has failed by itself */
  MP_WATCHER_FINISHED = 'f',  /* its script has run to the end */
  MP_WATCHER_DELEGATED = 'd', /* it has run other programs, which may have escaped */
} mp_watcher_report;

socklen_t mp_watcher_address(const char *name, struct sockaddr_un *out);

/* Tells it to leave. It never waits, and does nothing if nobody watches. */
void mp_tell_watcher(void);
