/* Jobs on one card, each a process with a socket; and what NVML's list is taken to mean. */
#include <poll.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "control/neighbours.h"
#include "control/server.h"
#include "control/sockets.h"
#include "spec/support/bed.h"

enum { MOST_JOBS = 9, CARD_MIB = 1000 };

/* In memory that all share. Job 0 is the case itself. */
static struct {
  _Atomic size_t held[MOST_JOBS];
  atomic_int ready, turns, order[MOST_JOBS]; /* or each job's steps */
  atomic_bool go, stop;
} * card;

static char folder[] = "/tmp/moonpool-spec-XXXXXX";
static int own_number, job_count = 1;
static pid_t pids[MOST_JOBS];
static testbed bed;
static mp_server *server;

#define UNTIL(condition) \
  for (int64_t end = mp_now_ns() + 60000000000; !(condition); mp_sleep_us(500)) EXPECT(mp_now_ns() < end)

static size_t share_device(int device, size_t own_bytes) {
  card->held[own_number] = own_bytes;
  size_t others = 0;
  for (int at = 0; at < MOST_JOBS; at++) others += at == own_number ? 0 : card->held[at];
  return others;
}

static void begin(void) {
  EXPECT(mkdtemp(folder) && !setenv("MOONPOOL_SOCKETS", folder, 1));
  card = mmap(NULL, sizeof *card, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  EXPECT(card != MAP_FAILED);
}

static void join_card(const char *policy, uint64_t serial) {
  mp_fake_options options = {.capacity_bytes = CARD_MIB * MIB, .share_device = share_device, .card_serial = serial};
  bed = open_bed(options, policy);
  mp_set_neighbours(bed.allocator, mp_socket_neighbours());
  EXPECT((server = mp_start_server(bed.allocator)));
  OK(moonpool_empty_cache(bed.allocator, 0));
}

static void *take(size_t mib) { return must_alloc(bed.allocator, 0, mib * MIB, NULL); }
static bool fits(size_t mib) { return !moonpool_alloc(bed.allocator, 0, mib * MIB, NULL, &(void *){NULL}); }
static bool said(const char *words) { return strstr(moonpool_last_error(), words); }

/* Start them all before this process has threads. `then`, if any, runs at `go`. */
static void start_job(const char *policy, uint64_t serial, void (*first)(void), void (*then)(void)) {
  int number = job_count++;
  if (!(pids[number] = fork())) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    own_number = number;
    join_card(policy, serial);
    if (first) first();
    card->ready++;
    UNTIL(card->go || card->stop);
    if (then) then();
    UNTIL(card->stop);
    expect_no_violation(bed.fake);
    EXPECT(mp_stop_server(server));
    _exit(0);
  }
  UNTIL(card->ready == number);
}

static void end(void) {
  card->stop = true;
  for (int at = 1, status; at < job_count; at++) EXPECT(!pids[at] || (waitpid(pids[at], &status, 0) > 0 && !status));
  EXPECT(mp_stop_server(server) && mp_find_jobs(NULL, NULL) && !rmdir(folder));
  close_bed(bed);
}

static void kill_job(int number) {
  EXPECT(!kill(pids[number], SIGKILL) && waitpid(pids[number], NULL, 0) > 0);
  card->held[number] = 0;
  pids[number] = 0;
}

static void cache_600(void) { OK(moonpool_free(bed.allocator, take(600))); }
static void hold_600(void) { take(600); }
static void hold_400(void) { take(400); }

static size_t find(mp_neighbour jobs[MP_MOST_NEIGHBOURS]) {
  mp_card own = mp_card_of(bed.allocator, 0);
  return mp_socket_neighbours()->find(NULL, &own, 0, 8000000, NULL, jobs);
}

static int count_short(void) {
  mp_neighbour jobs[MP_MOST_NEIGHBOURS];
  int count = 0;
  for (size_t at = find(jobs); at; at--) count += jobs[at - 1].standing.short_since_ns != 0;
  return count;
}

CASE("only a job on the same card, whose policy agrees, gives") {
  begin();
  start_job("default", 1, cache_600, NULL);
  start_job("share", 2, NULL, NULL);
  join_card("share", 1);
  mp_neighbour jobs[MP_MOST_NEIGHBOURS];
  EXPECT(find(jobs) == 1 && jobs[0].pid == pids[1] && !jobs[0].standing.spare);
  EXPECT(!fits(500) && said("of which 600.00 MiB was idle") && said("--policy share") && card->held[1] == 600 * MIB);
  end();
}

CASE("a refusal on a card that has room takes nothing from a neighbour, and does not wait") {
  begin();
  start_job("share", 1, cache_600, NULL);
  join_card("share:wait=1000", 1);
  mp_fake_fail(bed.fake, MP_CALL_PAGE_CREATE, MP_DRIVER_NO_MEMORY, 0, UINT64_MAX);
  EXPECT(!fits(100) && !said("--policy share") && card->held[1] == 600 * MIB);
  end();
}

CASE("a stopped neighbour is named, and a killed one is forgotten") {
  begin();
  start_job("share", 1, cache_600, NULL);
  join_card("share:wait=0.1", 1);
  EXPECT(!kill(pids[1], SIGSTOP) && waitpid(pids[1], NULL, WUNTRACED) > 0);
  for (int tries = 0; tries < 15; tries++)
    EXPECT(!fits(500) && said("a moonpool job, stopped")); /* Its backlog fills. */
  kill_job(1);
  EXPECT(fits(500) && !fits(600) && !said("Process"));
  end();
}

static void grow_again(void) {
  take(100);
  card->turns++;
}

static int claim_600(void) {
  mp_card own = mp_card_of(bed.allocator, 0);
  int claim = -1;
  mp_ask ask = {600 * MIB, .timeout_us = 8000000};
  EXPECT(mp_socket_neighbours()->ask(NULL, pids[1], &own, &ask, NULL, &claim).bytes == 600 * MIB);
  return claim;
}

CASE("a giver does not grow until the asker has had the bytes") {
  begin();
  start_job("share", 1, cache_600, grow_again);
  join_card("share", 1);
  int claim = claim_600();
  card->go = true;
  mp_sleep_us(100000);
  EXPECT(fits(CARD_MIB - 100) && !card->turns);
  mp_socket_neighbours()->end_claim(NULL, claim);
  UNTIL(card->turns);
  end();
}

CASE("an asker that never takes the bytes holds up the giver only for a while") {
  begin();
  start_job("share", 1, cache_600, grow_again);
  join_card("share", 1);
  int claim = claim_600();
  card->go = true;
  UNTIL(card->turns);
  close(claim);
  end();
}

/* Each starts when the one before it is waiting. */
static void peak_in_line(void) {
  UNTIL(card->ready == MOST_JOBS - 1 + own_number);
  void *block = take(600);
  card->order[card->turns++] = own_number;
  mp_sleep_us(20000);
  OK(moonpool_free(bed.allocator, block));
}

CASE("eight jobs that wait at once are all served") {
  begin();
  for (int at = 1; at < MOST_JOBS; at++) start_job("share:wait=50", 1, NULL, peak_in_line);
  join_card("share", 1);
  void *block = take(600);
  card->go = true;
  for (int at = 1; at < MOST_JOBS; at++) {
    card->ready++;
    UNTIL(count_short() == at);
  }
  OK(moonpool_free(bed.allocator, block));
  UNTIL(card->turns == MOST_JOBS - 1);
  EXPECT(card->order[0] < card->order[MOST_JOBS - 2]);
  end();
}

/* Its memory rises and falls a block at a time, as a trainer's does. Each begins once the one before it has stepped. */
static void step_without_a_break(void) {
  UNTIL(own_number == 1 || card->order[own_number - 1] > 1);
  while (!card->stop) {
    void *blocks[15];
    for (size_t at = 0; at < MP_COUNT(blocks); at++, mp_sleep_us(500)) blocks[at] = take(40);
    for (size_t at = 0; at < MP_COUNT(blocks); at++, mp_sleep_us(500)) OK(moonpool_free(bed.allocator, blocks[at]));
    card->order[own_number]++;
    OK(moonpool_step(bed.allocator));
  }
}

CASE("three jobs that step without a break, and do not fit together, take turns") {
  begin();
  for (int at = 1; at <= 3; at++) start_job("share:wait=50", 1, NULL, step_without_a_break);
  join_card("default", 1);
  card->go = true;
  for (int turn = 0; turn < 5; turn++) {
    int job = 1 + turn % 3, steps = card->order[job];
    UNTIL(card->order[job] > steps + 1);
  }
  end();
}

static void want_300_more(void) {
  take(300);
  card->turns++;
}

CASE("of two jobs that wait for each other's live bytes, the later fails and the earlier goes on") {
  begin();
  start_job("share:wait=1000", 1, hold_400, want_300_more);
  join_card("share:wait=1000", 1);
  void *block = take(400);
  card->go = true;
  UNTIL(count_short());
  EXPECT(!fits(300) && !card->turns);
  OK(moonpool_free(bed.allocator, block));
  UNTIL(card->turns);
  end();
}

static atomic_int interrupts;
static void count_interrupt(int number) { interrupts++; }

static void interrupt_the_case(void) {
  UNTIL(count_short());
  EXPECT(!kill(getppid(), SIGUSR1)); /* Any other signal leaves the wait alone. */
  mp_sleep_us(50000);
  EXPECT(count_short() && !kill(getppid(), SIGINT));
}

static void *wait_for_500(void *unused) {
  EXPECT(!fits(500) && said("was interrupted"));
  return NULL;
}

CASE("Ctrl-C ends a wait on any thread, and reaches the program's handler, which is put back") {
  begin();
  start_job("share", 1, hold_600, interrupt_the_case);
  join_card("share:wait=1000", 1);
  EXPECT(signal(SIGINT, count_interrupt) != SIG_ERR && signal(SIGUSR1, count_interrupt) != SIG_ERR);
  card->go = true;
  pthread_t thread;
  EXPECT(!pthread_create(&thread, NULL, wait_for_500, NULL) && !pthread_join(thread, NULL));
  UNTIL(interrupts == 2);
  EXPECT(signal(SIGINT, SIG_DFL) == count_interrupt);
  end();
}

static void *free_when_short(void *block) {
  UNTIL(mp_tell_standing(bed.allocator, 0, 0).short_since_ns);
  mp_sleep_us(50000);
  OK(moonpool_free(bed.allocator, block));
  return NULL;
}

CASE("a request that waits takes what another thread frees") {
  begin();
  start_job("share", 1, hold_600, NULL);
  join_card("share:wait=1000", 1);
  for (int plain = 0; plain < 2; plain++) {
    OK(moonpool_require_plain(bed.allocator, plain));
    pthread_t thread;
    EXPECT(!pthread_create(&thread, NULL, free_when_short, take(200)));
    OK(moonpool_free(bed.allocator, take(300)));
    EXPECT(!pthread_join(thread, NULL) && !moonpool_empty_cache(bed.allocator, 0));
  }
  end();
}

#define BYTES(text) \
  { text, sizeof(text) - 1 }
#define NONE "0\0"
#define MUCH "999999999999999999\0"

/* In place of its server: it boasts of much to spare, and then gives one bad reply after another. */
static void misbehave(void) {
  static const struct {
    const char *bytes;
    size_t size;
  } boast = BYTES("moonpool 2 ok 73\n" MUCH MUCH MUCH NONE NONE "1\0" NONE NONE NONE NONE NONE),
    replies[] = {BYTES("nonsense"), BYTES("moonpool 2 ok 999999999\n"), BYTES("moonpool 2 ok 21\n" MUCH "0\0"),
                 BYTES("moonpool 2 ok 4\n"
                       "0\0"
                       "1\0"),
                 BYTES("moonpool 2 ok 4\n0")};
  mp_card own = mp_card_of(bed.allocator, 0);
  mp_listener listener;
  EXPECT(mp_stop_server(server) && mp_listen(&listener));
  mp_mark_card(own.uuid);
  card->ready++;
  for (size_t at = 0; poll(&(struct pollfd){listener.socket, POLLIN}, 1, -1);) {
    char request[512] = "";
    int client = accept(listener.socket, NULL, NULL);
    bool is_ask = recv(client, request, sizeof request - 1, 0) > 0 && strstr(request, "give");
    const __typeof__(boast) *reply = is_ask ? &replies[at] : &boast;
    send(client, reply->bytes, reply->size, MSG_NOSIGNAL);
    card->turns += is_ask;
    if (is_ask && at == MP_COUNT(replies) - 1) continue; /* It leaves that one hanging. */
    at += is_ask;
    close(client);
  }
}

CASE("a neighbour that lies, babbles and then hangs costs a bounded wait") {
  begin();
  start_job("share", 1, hold_600, misbehave);
  join_card("share:wait=0.5", 1);
  card->go = true;
  UNTIL(card->ready == 2);
  EXPECT(!fits(500) && card->turns >= 5);
  kill_job(1);
  end();
}

/* ---- NVML ---- */

static mp_card_process listed[3];

static size_t list_processes(mp_driver *driver, const mp_card *which, mp_card_process out[MP_MOST_CARD_PROCESSES]) {
  memcpy(out, listed, sizeof listed);
  return MP_COUNT(listed);
}

/* This process has reserved 100 MiB, and others hold 800. */
static void run_out_beside(int own_pid, size_t own_mib, int first, int second) {
  static size_t calls;
  if (!bed.fake) bed = open_bed((mp_fake_options){.capacity_bytes = CARD_MIB * MIB}, "default"), take(100);
  mp_fake_driver(bed.fake)->list_processes = list_processes;
  mp_fake_set_foreign(bed.fake, 0, 800 * MIB + ++calls); /* Or else the last list would do. */
  listed[0] = (mp_card_process){own_pid, own_mib * MIB};
  listed[1] = (mp_card_process){first, 200 * MIB};
  listed[2] = (mp_card_process){second, 570 * MIB};
  EXPECT(!fits(200));
}

CASE("NVML's processes are named only if its ids are the ones seen here") {
  int ready[2];
  EXPECT(!pipe(ready));
  pid_t other = fork();
  if (!other) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    prctl(PR_SET_NAME, "a) %s\n\033\xff");
    close(ready[1]);
    for (;;) pause();
  }
  EXPECT(!close(ready[1]) && !read(ready[0], &(char){0}, 1));
  run_out_beside(getpid(), 130, getppid(), other);
  EXPECT(said("(a) %s??\?) held 570.00 MiB. Process ") && said("This process held 30.00 MiB outside"));
  EXPECT(!said("policy share") && !said("NVML"));
  const int absent = 1 << 22;
  const int lists[][4] = {
      {absent, 130, getppid(), other}, {getpid(), 130, absent, other}, {getpid(), 99, 1, other}, {0, 130}};
  for (size_t at = 0; at < MP_COUNT(lists); at++) {
    run_out_beside(lists[at][0], (size_t)lists[at][1], lists[at][2], lists[at][3]);
    EXPECT(said("NVML lists processes of 570.00 MiB, 200.00 MiB, ") && !said("Process ") && !said("This process held"));
  }
  EXPECT(!kill(other, SIGKILL));
  close_bed(bed);
}

static int slow_lists;

static size_t list_slowly(mp_driver *driver, const mp_card *which, mp_card_process out[MP_MOST_CARD_PROCESSES]) {
  slow_lists++;
  mp_sleep_us(100000);
  return 0;
}

CASE("a job that catches many OOMs does not ask a slow NVML at each") {
  bed = open_bed((mp_fake_options){.capacity_bytes = CARD_MIB * MIB}, NULL);
  mp_fake_driver(bed.fake)->list_processes = list_slowly;
  for (int tries = 0; tries < 100; tries++) EXPECT(!fits(2000));
  EXPECT(slow_lists < 10);
  close_bed(bed);
}
