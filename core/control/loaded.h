/* Telling `moonpool run` that it has reached a process of its job. tools/module/watcher.c is the other side. */
#pragma once

#include <sys/socket.h>
#include <sys/un.h>

/* Its value, "moonpool-run-PID-RANDOM", names an abstract datagram socket. _moonpool_hook.py reads it too. */
#define MP_WATCHER_VARIABLE "MOONPOOL_WATCHER"

socklen_t mp_watcher_address(const char *name, struct sockaddr_un *out);

/* It never waits, and does nothing if nobody watches. */
void mp_tell_watcher(void);
