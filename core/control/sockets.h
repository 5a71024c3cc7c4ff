/* Where the sockets of this user's jobs are: PID.sock, in a folder that only the user can enter. Beside each
 * is an empty *marker* for each card that the job uses, so that it hears only from jobs on those cards. */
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

/* For this process, while it listens. A failure only keeps it from being found. */
void mp_mark_card(const char *uuid);
void mp_unmark_cards(void);

/* The other jobs that have marked a card. Some may have died. */
size_t mp_find_card_jobs(const char *uuid, pid_t *out, size_t room);

bool mp_is_same_user(int socket);

/* Its id as seen here, or 0. */
pid_t mp_peer_of(int socket);
