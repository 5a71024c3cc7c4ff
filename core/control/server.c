/* One thread does all the reading and writing, and never blocks on a client; each command runs on a thread of its own.
 * When there is no room for a client or its reply, the one that has kept the server waiting longest is dropped. */
#include "control/server.h"

#include <errno.h>
#include <poll.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include "control/commands.h"
#include "control/sockets.h"
#include "support/clock.h"
#include "support/error.h"
#include "support/thread.h"

enum {
  MOST_CLIENTS = 32,
  WORKERS_FOR_EACH_KIND = 2,
  CLIENT_TIMEOUT_MS = 10000,
  SAMPLE_MS = 1000,
  STOP_TIMEOUT_MS = 5000
};
#define MOST_UNSENT_BYTES (128 * MP_MIB)

typedef enum { UNUSED, READING, QUEUED, WORKING, WRITING, CLAIMING } stage;

typedef struct {
  mp_server *server;
  stage stage;
  int socket;
  int64_t since_ms; /* when it connected, or last took some of its reply */
  char request[MP_HEADER_CHARS + MP_MOST_ARGUMENT_BYTES];
  size_t received, sent;
  mp_command command;
  pthread_t worker;
  atomic_bool answered;
  mp_reply reply;
} client;

struct mp_server {
  mp_command_context context;
  mp_listener listener;
  int wakeup;                   /* wakes the thread */
  pthread_mutex_t sockets_lock; /* Held while one opens or closes, so that a fork's child knows them all. */
  pthread_t thread;
  atomic_bool stopping, stopped;
  client clients[MOST_CLIENTS];
};

#define EACH_CLIENT(c, server) for (client *c = (server)->clients; c < (server)->clients + MOST_CLIENTS; c++)

static int64_t now_ms(void) { return mp_now_ns() / 1000000; }
static void wake(const mp_server *server) { eventfd_write(server->wakeup, 1); }

static void drop(client *c) {
  pthread_mutex_lock(&c->server->sockets_lock);
  close(c->socket);
  c->stage = UNUSED;
  pthread_mutex_unlock(&c->server->sockets_lock);
  if (c->reply.claim) mp_drop_claim(c->server->context.allocator, c->reply.device, c->reply.claim);
  free(c->reply.bytes);
  c->reply = (mp_reply){0};
}

static client *oldest_at(mp_server *server, stage wanted) {
  client *oldest = NULL;
  EACH_CLIENT(c, server) oldest = c->stage == wanted && (!oldest || c->since_ms < oldest->since_ms) ? c : oldest;
  return oldest;
}

/* ---- A client's stages ---- */

static void start_writing(client *c, mp_reply reply) {
  size_t unsent = reply.size;
  EACH_CLIENT(other, c->server) unsent += other->stage == WRITING ? other->reply.size : 0;
  for (client *slow; unsent > MOST_UNSENT_BYTES && (slow = oldest_at(c->server, WRITING)); drop(slow))
    unsent -= slow->reply.size;
  c->reply = reply;
  c->stage = WRITING;
  c->since_ms = now_ms();
  if (!reply.bytes) drop(c);
}

static void read_some(client *c) {
  ssize_t count = recv(c->socket, c->request + c->received, sizeof c->request - c->received, 0);
  if (count <= 0) {
    if (!count || errno != EAGAIN) drop(c);
    return;
  }
  c->received += (size_t)count;
  mp_parse parse = mp_parse_request(c->request, c->received, &c->command);
  if (parse == MP_MALFORMED) start_writing(c, mp_error_reply(moonpool_last_error()));
  if (parse == MP_COMPLETE) c->stage = QUEUED;
  /* A neighbour that waits wants this often, and it is not worth a thread. */
  if (parse == MP_COMPLETE && c->command.kind == MP_STANDING)
    start_writing(c, mp_perform(&c->server->context, &c->command));
}

static void write_some(client *c) {
  ssize_t count = send(c->socket, c->reply.bytes + c->sent, c->reply.size - c->sent, MSG_NOSIGNAL);
  if (count > 0) {
    c->sent += (size_t)count;
    c->since_ms = now_ms();
  }
  if (c->sent == c->reply.size && c->reply.claim)
    c->stage = CLAIMING;
  else if (c->sent == c->reply.size || (count < 0 && errno != EAGAIN))
    drop(c);
}

static void *work(void *argument) {
  client *c = argument;
  mp_server *server = c->server;
  c->reply = mp_perform(&server->context, &c->command);
  c->answered = true;
  wake(server);
  return NULL;
}

/* Each kind of command has workers of its own, so that a trim that waits for the GPU holds up no status. */
static void start_workers(mp_server *server) {
  int working[MP_COMMAND_KINDS] = {0};
  EACH_CLIENT(c, server) working[c->command.kind] += c->stage == WORKING;
  for (;;) {
    client *next = NULL;
    EACH_CLIENT(c, server) {
      bool may_start = c->stage == QUEUED && working[c->command.kind] < WORKERS_FOR_EACH_KIND;
      if (may_start && (!next || c->since_ms < next->since_ms)) next = c;
    }
    if (!next) return;
    working[next->command.kind]++;
    next->stage = WORKING;
    if (!mp_start_thread(&next->worker, work, next)) start_writing(next, mp_error_reply("it cannot start a thread"));
  }
}

static void collect_answers(mp_server *server) {
  EACH_CLIENT(c, server) {
    if (c->stage != WORKING || !c->answered) continue;
    pthread_join(c->worker, NULL);
    start_writing(c, c->reply);
  }
}

/* False if no connection can be taken now, as when the process has run out of files. */
static bool admit(mp_server *server) {
  client *c = NULL;
  static const stage by_worth[] = {UNUSED, READING, WRITING, CLAIMING, QUEUED};
  for (size_t i = 0; !c && i < MP_COUNT(by_worth); i++) c = oldest_at(server, by_worth[i]);
  if (!c) return false;
  if (c->stage != UNUSED) drop(c);
  pthread_mutex_lock(&server->sockets_lock);
  int socket = accept4(server->listener.socket, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC), error = errno;
  if (socket >= 0 && mp_is_same_user(socket))
    *c = (client){server, READING, socket, now_ms()};
  else if (socket >= 0)
    close(socket);
  pthread_mutex_unlock(&server->sockets_lock);
  return socket >= 0 || error == EAGAIN || error == ECONNABORTED;
}

/* ---- The loop ---- */

static void serve_once(mp_server *server, bool *admitting, int timeout_ms) {
  struct pollfd watched[MOST_CLIENTS + 2] = {[MOST_CLIENTS] = {server->wakeup, POLLIN},
                                             {*admitting && !server->stopping ? server->listener.socket : -1, POLLIN}};
  for (size_t i = 0; i < MOST_CLIENTS; i++) {
    const client *c = &server->clients[i];
    short events = (short)(c->stage == READING ? POLLIN : c->stage == WRITING ? POLLOUT : 0);
    watched[i] = (struct pollfd){c->stage != UNUSED && c->stage != WORKING ? c->socket : -1, events};
  }
  if (poll(watched, MP_COUNT(watched), timeout_ms) < 0) mp_sleep_us(1000 * (int64_t)timeout_ms);
  if (watched[MOST_CLIENTS].revents & POLLNVAL) server->stopping = true; /* The job has closed all its files. */
  if (watched[MOST_CLIENTS].revents & POLLIN) eventfd_read(server->wakeup, &(eventfd_t){0});
  for (size_t i = 0; i < MOST_CLIENTS; i++) {
    client *c = &server->clients[i];
    if (c->stage == UNUSED || c->stage == WORKING) continue;
    bool is_late = c->stage != QUEUED && now_ms() - c->since_ms > CLIENT_TIMEOUT_MS;
    bool given_up = is_late || (!watched[i].events && watched[i].revents);
    /* A client that has left was told that its command failed, so the command must not run later. */
    if (given_up || watched[i].revents & POLLHUP || server->stopping) {
      drop(c);
    } else if (watched[i].revents) {
      (c->stage == READING ? read_some : write_some)(c);
    }
  }
  collect_answers(server);
  if (watched[MOST_CLIENTS + 1].revents) *admitting = admit(server);
  if (!server->stopping) start_workers(server);
}

static void *serve(void *argument) {
  mp_server *server = argument;
  bool admitting = true;
  for (int64_t sample_ms = now_ms(); !server->stopping || oldest_at(server, WORKING);) {
    if (now_ms() >= sample_ms) {
      mp_sample_reserved(&server->context);
      sample_ms = now_ms() + SAMPLE_MS;
      admitting = true;
    }
    serve_once(server, &admitting, (int)mp_excess((size_t)sample_ms, (size_t)now_ms()));
  }
  server->stopped = true;
  return NULL;
}

/* ---- Its life ---- */

static void close_all(mp_server *server) {
  EACH_CLIENT(c, server) {
    if (c->stage != UNUSED) close(c->socket);
  }
  close(server->listener.socket);
  close(server->wakeup);
}

static void destroy(mp_server *server) {
  close_all(server);
  EACH_CLIENT(c, server) {
    if (c->reply.claim) mp_drop_claim(server->context.allocator, c->reply.device, c->reply.claim);
    free(c->reply.bytes);
  }
  pthread_mutex_destroy(&server->sockets_lock);
  pthread_mutex_destroy(&server->context.changing);
  free(server);
}

mp_server *mp_start_server(moonpool *allocator) {
  mp_server *server = calloc(1, sizeof *server);
  if (!server) return MP_FAIL(NULL, "out of host memory");
  if (!mp_listen(&server->listener)) {
    free(server);
    return NULL;
  }
  server->context.allocator = allocator;
  pthread_mutex_init(&server->context.changing, NULL);
  pthread_mutex_init(&server->sockets_lock, NULL);
  server->wakeup = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
  if (server->wakeup >= 0 && mp_start_thread(&server->thread, serve, server)) return server;
  unlink(server->listener.path);
  destroy(server);
  return MP_FAIL(NULL, "the process has run out of files or threads");
}

bool mp_stop_server(mp_server *server) {
  unlink(server->listener.path);
  mp_unmark_cards();
  if (!atomic_exchange(&server->stopping, true)) wake(server);
  for (int64_t end_ms = now_ms() + STOP_TIMEOUT_MS; !server->stopped && now_ms() < end_ms;) mp_sleep_us(200);
  if (!server->stopped) return false;
  pthread_join(server->thread, NULL);
  destroy(server);
  return true;
}

void mp_server_before_fork(mp_server *server) { pthread_mutex_lock(&server->sockets_lock); }

void mp_server_after_fork(mp_server *server, bool in_child) {
  if (in_child) close_all(server);
  pthread_mutex_unlock(&server->sockets_lock);
}
