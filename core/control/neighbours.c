/* A neighbour may be stopped, slow or hostile, so nothing here blocks, and each reply is small and checked. */
#include "control/neighbours.h"

#include <errno.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "control/protocol.h"
#include "control/sockets.h"
#include "support/clock.h"
#include "support/processes.h"

enum { SLICE_MS = 50 }; /* between looks for Ctrl-C */

typedef struct {
  int socket;
  bool is_awaited, has_failed;
  size_t received;
  char reply[MP_MOST_FIGURES_BYTES];
  uint64_t *figures;
  size_t figure_count;
} call;

/* A fork's child may have a copy. */
static void hang_up(int socket) {
  if (socket < 0) return;
  shutdown(socket, SHUT_RDWR);
  close(socket);
}

/* A full backlog is that of a job which is alive, but does not answer. */
static call dial(int pid, const mp_message *request, void *figures, size_t size) {
  call c = {mp_connect(pid), .figures = figures, .figure_count = size / sizeof *c.figures};
  c.has_failed = c.socket < 0 && errno != EAGAIN;
  c.is_awaited = c.socket >= 0;
  if (c.is_awaited) send(c.socket, request->bytes, request->size, MSG_NOSIGNAL); /* A failure shows next. */
  return c;
}

static void receive(call *c) {
  ssize_t count = recv(c->socket, c->reply + c->received, sizeof c->reply - c->received, 0);
  if (count < 0 && (errno == EAGAIN || errno == EINTR)) return;
  if (count > 0) c->received += (size_t)count;
  mp_parse parse = count > 0 ? mp_parse_figures(c->reply, c->received, c->figures, c->figure_count) : MP_MALFORMED;
  c->is_awaited = parse == MP_INCOMPLETE;
  c->has_failed = parse == MP_MALFORMED;
}

static void await_replies(call *calls, size_t count, int64_t timeout_us, const mp_interrupt_watch *watch) {
  for (int64_t end_ns = mp_now_ns() + 1000 * timeout_us; !mp_is_interrupted(watch);) {
    struct pollfd watched[MP_MOST_NEIGHBOURS];
    bool is_any_awaited = false;
    for (size_t at = 0; at < count; at++) {
      watched[at] = (struct pollfd){calls[at].is_awaited ? calls[at].socket : -1, POLLIN};
      is_any_awaited |= calls[at].is_awaited;
    }
    int64_t left_ms = (end_ns - mp_now_ns()) / 1000000;
    if (!is_any_awaited || left_ms <= 0) return;
    if (poll(watched, count, (int)mp_min((size_t)left_ms, SLICE_MS)) <= 0) continue;
    for (size_t at = 0; at < count; at++) {
      if (watched[at].revents) receive(&calls[at]);
    }
  }
}

static void join(mp_neighbours *unused, const mp_card *card) { mp_mark_card(card->uuid); }

static size_t find(mp_neighbours *unused, const mp_card *card, size_t wanted, int64_t timeout_us,
                   const mp_interrupt_watch *watch, mp_neighbour out[MP_MOST_NEIGHBOURS]) {
  pid_t pids[MP_MOST_NEIGHBOURS];
  call calls[MP_MOST_NEIGHBOURS];
  size_t count = mp_find_card_jobs(card->uuid, pids, MP_MOST_NEIGHBOURS), kept = 0;
  mp_message request = mp_format_standing_request(card, wanted);
  for (size_t at = 0; at < count; at++) {
    out[at] = (mp_neighbour){pids[at]};
    calls[at] = dial(pids[at], &request, &out[at].standing, sizeof out[at].standing);
    out[at].is_elsewhere = calls[at].socket >= 0 && mp_peer_of(calls[at].socket) != pids[at];
  }
  /* Most have answered by then. Of the rest, one that is stopped is not worth the whole time. */
  await_replies(calls, count, (int64_t)mp_min((size_t)timeout_us, 3000), watch);
  for (size_t at = 0; at < count; at++) {
    if (calls[at].is_awaited && !out[at].is_elsewhere && mp_read_process(pids[at]).is_stopped)
      calls[at].is_awaited = false, calls[at].received = 0;
  }
  await_replies(calls, count, timeout_us, watch);
  for (size_t at = 0; at < count; at++) {
    hang_up(calls[at].socket);
    out[at].has_answered = calls[at].received && !calls[at].is_awaited;
    if (!calls[at].has_failed) out[kept++] = out[at];
  }
  return kept;
}

/* The claim is the connection, so it ends with a killed asker too. */
static mp_given ask(mp_neighbours *unused, int pid, const mp_card *card, const mp_ask *details,
                    const mp_interrupt_watch *watch, int *claim) {
  mp_given given = {0};
  mp_message request = mp_format_give_request(card, details);
  call c = dial(pid, &request, &given, sizeof given);
  await_replies(&c, 1, details->timeout_us, watch);
  if (given.bytes) *claim = c.socket;
  if (!given.bytes) hang_up(c.socket);
  return given;
}

static void end_claim(mp_neighbours *unused, int claim) { hang_up(claim); }
static int64_t now_ns(mp_neighbours *unused) { return mp_now_ns(); }
static void pause_for(mp_neighbours *unused, int64_t us) { mp_sleep_us(us); }

mp_neighbours *mp_socket_neighbours(void) {
  static mp_neighbours neighbours = {join, find, ask, end_claim, now_ns, pause_for};
  return &neighbours;
}
