/* Where the sockets of this user's jobs are: PID.sock, in a folder that only the user can enter. */
#pragma once

#include <sys/types.h>

#include "support/base.h"

/* MOONPOOL_SOCKETS is "none". */
bool mp_sockets_are_off(void);

typedef struct {
  int socket;
  char path[108];
} mp_listener;

/* These set the error message when they fail. The sockets do not block, and close on exec. */
bool mp_listen(mp_listener *out);

/* Makes the folder as a job would, and gives its path. */
bool mp_make_socket_folder(char *path, size_t room);

/* -1 on failure, with errno. */
int mp_connect(pid_t job);

/* Calls `found`, if not NULL, for each job that listens, and clears the sockets of those that have died. */
bool mp_find_jobs(void (*found)(void *context, pid_t job), void *context);

bool mp_is_same_user(int socket);
