/* The ranks' messages go over abstract Unix sockets, which reach no network and leave no file behind. A thread reads
 * all that arrives, so that a send never waits for the peer to ask for it. */
#include "bindings/fake_cuda/nccl/mesh.h"

#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "support/clock.h"
#include "support/thread.h"

enum { NO_SOCKET = -1, UNKNOWN = -1, RETRY_US = 2000, LONG_WAIT_S = 60 };

typedef struct {
  int socket; /* to the peer */
  bool left;
  message *first, **end;
} peer_state;

struct mesh {
  uint64_t id;
  int rank, size;
  pthread_t reader;
  struct pollfd *inputs; /* the reader's: the listener, and then a connection from each rank */
  int *sources;          /* the reader's: the rank behind each input */
  int listener;
  pthread_mutex_t send_mutex; /* guards each peer's socket */
  pthread_mutex_t mutex;      /* guards the rest of the peers */
  pthread_cond_t changed;
  _Atomic bool leaving;
  peer_state peers[];
};

static socklen_t address_of(const mesh *self, int rank, struct sockaddr_un *address) {
  *address = (struct sockaddr_un){AF_UNIX};
  int length =
      snprintf(address->sun_path + 1, sizeof address->sun_path - 1, "moonpool-nccl-%" PRIx64 "-%d", self->id, rank);
  return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)length);
}

static bool is_own_user(int connection) {
  struct ucred peer;
  return !getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}) && peer.uid == geteuid();
}

/* ---- The reader. It blocks all signals. ---- */

static bool read_all(int connection, char *bytes, size_t size) {
  for (ssize_t count; size; bytes += count, size -= (size_t)count) {
    if ((count = recv(connection, bytes, size, MSG_WAITALL)) <= 0) return false;
  }
  return true;
}

static message *read_message(const mesh *self, int connection) {
  envelope head;
  if (!read_all(connection, (char *)&head, sizeof head) || head.source < 0 || head.source >= self->size) return NULL;
  message *made = head.size < SIZE_MAX / 2 ? malloc(sizeof *made + head.size) : NULL;
  if (made && read_all(connection, made->bytes, head.size)) {
    made->next = NULL;
    made->envelope = head;
    return made;
  }
  free(made);
  return NULL;
}

static void deliver(mesh *self, int input) {
  message *arrived = read_message(self, self->inputs[input].fd);
  if (arrived) {
    self->sources[input] = arrived->envelope.source;
  } else {
    close(self->inputs[input].fd);
    self->inputs[input].fd = NO_SOCKET;
  }
  if (self->sources[input] == UNKNOWN) return;
  peer_state *from = &self->peers[self->sources[input]];
  pthread_mutex_lock(&self->mutex);
  from->left = !arrived;
  if (arrived) {
    *from->end = arrived;
    from->end = &arrived->next;
  }
  pthread_cond_broadcast(&self->changed);
  pthread_mutex_unlock(&self->mutex);
}

static void *read_messages(void *argument) {
  mesh *self = argument;
  int count = 1;
  while (!self->leaving) {
    if (poll(self->inputs, (nfds_t)count, -1) <= 0) continue;
    for (int input = 1; input < count; input++) {
      if (self->inputs[input].revents) deliver(self, input);
    }
    if (!self->inputs[0].revents) continue;
    int connection = accept4(self->listener, NULL, NULL, SOCK_CLOEXEC);
    if (connection < 0) {
      mp_sleep_us(RETRY_US);
    } else if (count > self->size || !is_own_user(connection)) {
      close(connection);
    } else {
      self->sources[count] = UNKNOWN;
      self->inputs[count++] = (struct pollfd){connection, POLLIN};
    }
  }
  for (int input = 1; input < count; input++) {
    if (self->inputs[input].fd == NO_SOCKET) continue;
    shutdown(self->inputs[input].fd, SHUT_RDWR); /* A forked worker may hold it open. */
    close(self->inputs[input].fd);
  }
  return NULL;
}

/* ---- The job's threads ---- */

static void free_mesh(mesh *self) {
  int error = errno;
  if (self->listener != NO_SOCKET) close(self->listener);
  free(self->inputs);
  free(self->sources);
  free(self);
  errno = error;
}

mesh *mesh_open(uint64_t id, int rank, int size) {
  mesh *self = calloc(1, sizeof *self + (size_t)size * sizeof *self->peers);
  if (!self) return NULL;
  *self = (mesh){id,
                 rank,
                 size,
                 .inputs = calloc((size_t)size + 1, sizeof *self->inputs),
                 .sources = calloc((size_t)size + 1, sizeof *self->sources),
                 .listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0),
                 .send_mutex = PTHREAD_MUTEX_INITIALIZER,
                 .mutex = PTHREAD_MUTEX_INITIALIZER,
                 .changed = PTHREAD_COND_INITIALIZER};
  for (int peer = 0; peer < size; peer++) self->peers[peer] = (peer_state){NO_SOCKET, .end = &self->peers[peer].first};
  struct sockaddr_un address;
  socklen_t length = address_of(self, rank, &address);
  if (self->inputs && self->sources && self->listener != NO_SOCKET &&
      !bind(self->listener, (struct sockaddr *)&address, length) && !listen(self->listener, size)) {
    self->inputs[0] = (struct pollfd){self->listener, POLLIN};
    if (mp_start_thread(&self->reader, read_messages, self)) return self;
  }
  free_mesh(self);
  return NULL;
}

/* A real job would hang until its watchdog ends it, which does not see a call that has not returned. */
static void report_long_wait(const mesh *self, int peer) {
  fprintf(stderr, "moonpool: in NCCL, rank %d of %d has waited %d s for rank %d\n", self->rank, self->size, LONG_WAIT_S,
          peer);
}

static int connect_to(const mesh *self, int peer) {
  struct sockaddr_un address;
  socklen_t length = address_of(self, peer, &address);
  for (int tries = 1; !self->leaving; tries++) {
    int connection = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (connection < 0) break;
    if (!connect(connection, (struct sockaddr *)&address, length) && is_own_user(connection)) return connection;
    close(connection);
    if (tries == LONG_WAIT_S * 1000000 / RETRY_US) report_long_wait(self, peer);
    mp_sleep_us(RETRY_US);
  }
  return NO_SOCKET;
}

static bool write_all(int connection, const char *bytes, size_t size) {
  while (size) {
    ssize_t count = send(connection, bytes, size, MSG_NOSIGNAL);
    if (count < 0 && errno != EINTR) return false;
    if (count > 0) bytes += count, size -= (size_t)count;
  }
  return true;
}

bool mesh_send(mesh *self, int peer, envelope head, const void *bytes) {
  int *connection = &self->peers[peer].socket;
  head.source = self->rank;
  pthread_mutex_lock(&self->send_mutex);
  if (*connection == NO_SOCKET) *connection = connect_to(self, peer);
  bool sent = *connection != NO_SOCKET && write_all(*connection, (const char *)&head, sizeof head) &&
              write_all(*connection, bytes, head.size);
  pthread_mutex_unlock(&self->send_mutex);
  return sent;
}

static message *take(peer_state *from, channel on) {
  message **link = &from->first;
  while (*link && (*link)->envelope.channel != (int32_t)on) link = &(*link)->next;
  message *found = *link;
  if (found && !(*link = found->next)) from->end = link;
  return found;
}

message *mesh_receive(mesh *self, int peer, channel on) {
  struct timespec deadline = {time(NULL) + LONG_WAIT_S};
  bool reported = false;
  message *found;
  pthread_mutex_lock(&self->mutex);
  while (!(found = take(&self->peers[peer], on)) && !self->peers[peer].left && !self->leaving) {
    if (reported) {
      pthread_cond_wait(&self->changed, &self->mutex);
    } else if (pthread_cond_timedwait(&self->changed, &self->mutex, &deadline)) {
      report_long_wait(self, peer);
      reported = true;
    }
  }
  pthread_mutex_unlock(&self->mutex);
  return found;
}

void mesh_leave(mesh *self) {
  pthread_mutex_lock(&self->mutex);
  self->leaving = true;
  pthread_cond_broadcast(&self->changed);
  pthread_mutex_unlock(&self->mutex);
  shutdown(self->listener, SHUT_RDWR);
  pthread_mutex_lock(&self->send_mutex);
  for (int peer = 0; peer < self->size; peer++) {
    if (self->peers[peer].socket != NO_SOCKET) shutdown(self->peers[peer].socket, SHUT_RDWR);
  }
  pthread_mutex_unlock(&self->send_mutex);
}

void mesh_close(mesh *self) {
  mesh_leave(self);
  pthread_join(self->reader, NULL);
  for (peer_state *peer = self->peers; peer < self->peers + self->size; peer++) {
    if (peer->socket != NO_SOCKET) close(peer->socket);
    for (message *next; peer->first; peer->first = next) {
      next = peer->first->next;
      free(peer->first);
    }
  }
  free_mesh(self);
}
