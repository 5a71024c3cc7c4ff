/* The control socket, and reloads under load. */
#include <dirent.h>
#include <malloc.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#include "control/client.h"
#include "control/server.h"
#include "control/sockets.h"
#include "spec/support/bed.h"

static testbed bed;
static mp_server *server;
static char folder[32];

static void use_new_folder(void) {
  snprintf(folder, sizeof folder, "/tmp/moonpool-spec-XXXXXX");
  EXPECT(mkdtemp(folder) && !setenv("MOONPOOL_SOCKETS", folder, 1));
}

static void begin(void) {
  use_new_folder();
  bed = open_bed((mp_fake_options){.capacity_bytes = 4096 * MIB}, "default");
  must_alloc(bed.allocator, 0, 1, NULL);
  EXPECT((server = mp_start_server(bed.allocator)));
}

static void end(void) {
  EXPECT(mp_stop_server(server) && !rmdir(folder));
  close_bed(bed);
}

static bool ask(const char *command, const char *arguments, size_t size) {
  char *reply = mp_ask_job(getpid(), command, arguments, size, 8000, &size);
  free(reply);
  return reply != NULL;
}

static bool reload(const char *policy) { return ask("reload", policy, strlen(policy) + 1); }

static int say(const char *bytes, size_t size) {
  int socket;
  while ((socket = mp_connect(getpid())) < 0) mp_sleep_us(1000);
  send(socket, bytes, size, MSG_NOSIGNAL);
  return socket;
}

static void expect_refusal(const char *request, size_t size, const char *words) {
  char reply[512] = "";
  int socket = say(request, size);
  EXPECT(poll(&(struct pollfd){socket, POLLIN}, 1, 8000) == 1 && recv(socket, reply, sizeof reply - 1, 0) > 0);
  EXPECT(strstr(reply, " error ") && strstr(reply, words));
  close(socket);
}

#define REFUSED(request, words) expect_refusal(request, sizeof(request) - 1, words)

CASE("the socket refuses what is no request, is too long, or is of another version") {
  begin();
  REFUSED("GET / HTTP/1.1\r\n", "not a request");
  REFUSED("moonpool 2 status 0 and then much more, with no end of the line in sight at all", "not a request");
  REFUSED("moonpool 3 status 0\n", "another protocol");
  REFUSED("moonpool 2 reload 4097\n", "too long");
  REFUSED("moonpool 2 dance 0\n", "no command dance");
  REFUSED("moonpool 2 reload 3\nabc", "arguments of reload are wrong");
  REFUSED("moonpool 2 trim 4\n-1\0\0", "arguments of trim are wrong");
  REFUSED("moonpool 2 trim 3\n\0007\0", "not used that device");
  EXPECT(ask("status", "", 0));
  end();
}

CASE("clients that are silent, slow or gone hold up nobody") {
  begin();
  for (int i = 0; i < 20000; i++) OK(moonpool_free(bed.allocator, must_alloc(bed.allocator, 0, 512, NULL)));
  static const char snapshot[] = "moonpool 2 snapshot 0\n"; /* Its reply is more than a socket holds. */
  int sockets[120];
  for (size_t i = 0; i < MP_COUNT(sockets); i++) {
    sockets[i] = say(snapshot, i % 3 == 0 ? 0 : i % 3 == 1 ? 5 : strlen(snapshot));
    close(say(snapshot, strlen(snapshot)));
  }
  EXPECT(ask("status", "", 0) && ask("snapshot", "", 0)); /* Those time out before the server's patience ends. */
  for (size_t i = 0; i < MP_COUNT(sockets); i++) close(sockets[i]);
  end();
}

CASE("a trim that waits for the GPU holds up neither the job nor other clients") {
  begin();
  OK(moonpool_free(bed.allocator, must_alloc(bed.allocator, 0, 100 * MIB, NULL)));
  mp_fake_hold(bed.fake, MP_CALL_UNMAP, true);
  int trimming = say("moonpool 2 trim 2\n\0", 20);
  EXPECT(mp_fake_await_blocked(bed.fake));
  OK(moonpool_free(bed.allocator, must_alloc(bed.allocator, 0, 1, NULL)));
  EXPECT(ask("status", "", 0) && ask("snapshot", "", 0));
  mp_fake_hold(bed.fake, MP_CALL_UNMAP, false);
  EXPECT(poll(&(struct pollfd){trimming, POLLIN}, 1, 8000) == 1 && !close(trimming));
  EXPECT(stats_of(bed.allocator, 0).reserved_bytes.all.current == 2 * (int64_t)MIB);
  end();
}

static void count_job(void *count, pid_t job) { ++*(int *)count; }

CASE("the socket of a job that has died is cleared") {
  use_new_folder();
  pid_t child = fork();
  if (!child) _exit(!mp_listen(&(mp_listener){0}));
  int status, count = 0;
  EXPECT(waitpid(child, &status, 0) == child && !status && rmdir(folder));
  EXPECT(mp_find_jobs(count_job, &count) && !count && !rmdir(folder));
}

CASE("there is no socket in a folder that others can enter, or behind a link") {
  use_new_folder();
  char link[64];
  snprintf(link, sizeof link, "%s/link/", folder);
  EXPECT(!chmod(folder, 0750) && !mp_listen(&(mp_listener){0}) && strstr(moonpool_last_error(), "only you can enter"));
  EXPECT(!chmod(folder, 0700) && !chdir(folder) && !symlink(".", "link") && !setenv("MOONPOOL_SOCKETS", link, 1));
  EXPECT(!mp_listen(&(mp_listener){0}) && !unlink("link") && !rmdir(folder));
}

static bool is_refused_with(const char *words) {
  return !mp_listen(&(mp_listener){0}) && strstr(moonpool_last_error(), words);
}

static void expect_advised_command_to_cure(void) {
  EXPECT(is_refused_with("Run: chmod 700 "));
  EXPECT(!system(strstr(moonpool_last_error(), "chmod 700 "))); /* NOLINT(cert-env33-c) */
  mp_listener listener;
  EXPECT(mp_listen(&listener) && !close(listener.socket) && !unlink(listener.path));
}

CASE("the advised chmod cures an open folder, whatever its name") {
  use_new_folder();
  char odd[96];
  snprintf(odd, sizeof odd, "%s/it's $(touch x) `touch y`;*", folder);
  EXPECT(!chdir(folder) && !mkdir(odd, 0) && !chmod(odd, 0755) && !setenv("MOONPOOL_SOCKETS", odd, 1));
  expect_advised_command_to_cure();
  EXPECT(!rmdir(odd) && !rmdir(folder));
}

CASE("the advised chmod cures a folder that its owner cannot write") {
  EXPECT(geteuid() || !setuid(65534));
  use_new_folder();
  EXPECT(!chmod(folder, 0500));
  expect_advised_command_to_cure();
  EXPECT(!rmdir(folder));
}

static bool is_sent_elsewhere(const char *cause) {
  return is_refused_with(cause) && is_refused_with("set MOONPOOL_SOCKETS") && !is_refused_with("chmod");
}

CASE("chmod is not advised for a shared folder, a link, a file or another user's folder") {
  use_new_folder();
  char inner[64];
  snprintf(inner, sizeof inner, "%s/inner", folder);
  EXPECT(!chmod(folder, 01777) && is_sent_elsewhere("meant to be shared"));
  EXPECT(!setenv("MOONPOOL_SOCKETS", inner, 1));
  EXPECT(!symlink(".", inner) && is_sent_elsewhere("is a symbolic link") && !unlink(inner));
  EXPECT(!mknod(inner, S_IFREG | 0644, 0) && is_sent_elsewhere("is a file") && !unlink(inner));
  if (!geteuid())
    EXPECT(!mkdir(inner, 0755) && !chown(inner, 65534, 0) && is_sent_elsewhere("user 65534") && !rmdir(inner));
  EXPECT(!rmdir(folder));
}

/* Only root can become another user. The folder is opened to that user, so that only the peer's check is left. */
CASE("another user is turned away") {
  if (geteuid()) skip_case("it needs root");
  begin();
  struct sockaddr_un address = {AF_UNIX};
  snprintf(address.sun_path, sizeof address.sun_path, "%s/%d.sock", folder, getpid());
  EXPECT(!chmod(folder, 0711) && !chmod(address.sun_path, 0777));
  pid_t child = fork();
  if (!child) {
    int connection = socket(AF_UNIX, SOCK_STREAM, 0);
    if (setuid(65534) || connect(connection, (struct sockaddr *)&address, sizeof address)) _exit(2);
    send(connection, "moonpool 2 status 0\n", 20, MSG_NOSIGNAL);
    _exit(recv(connection, &(char){0}, 1, 0) > 0);
  }
  int status;
  EXPECT(waitpid(child, &status, 0) == child && !status);
  end();
}

static atomic_bool stop;

/* Each block keeps its bytes, and its owner, through every reload. */
static void *allocate_meanwhile(void *stream) {
  void *slots[32] = {0};
  for (uint64_t seed = (uintptr_t)stream; !stop;) {
    void **slot = &slots[next_random(&seed) % MP_COUNT(slots)];
    OK(moonpool_free(bed.allocator, *slot));
    *slot = must_alloc(bed.allocator, 0, (1 + next_random(&seed) % 40) * (seed & 1 << 20 ? MIB : 4096), stream);
    if (next_random(&seed) % 100 == 0) OK(moonpool_step(bed.allocator));
    mp_sleep_us(20);
  }
  for (size_t i = 0; i < MP_COUNT(slots); i++) OK(moonpool_free(bed.allocator, slots[i]));
  return NULL;
}

static size_t count_entries(const char *path) {
  DIR *listing = opendir(path);
  size_t count = 0;
  while (readdir(listing)) count++;
  closedir(listing);
  return count;
}

/* Of every five, one fails to load. */
static void reload_under_load(size_t count) {
  static const char *const policies[] = {"pytorch", "compact", "serving", "no_such_policy", "default"};
  begin();
  stop = false;
  pthread_t threads[2];
  for (int i = 0; i < 2; i++) OK(pthread_create(&threads[i], NULL, allocate_meanwhile, STREAM(i + 1)));
  for (size_t i = 0; i < count; i++) {
    EXPECT(reload(policies[i % MP_COUNT(policies)]) == (i % MP_COUNT(policies) != 3));
    if (i % 10 == 0) OK(moonpool_check(bed.allocator));
  }
  stop = true;
  for (int i = 0; i < 2; i++) OK(pthread_join(threads[i], NULL));
  moonpool_stats stats = stats_of(bed.allocator, 0);
  EXPECT(stats.allocation.all.current == 1 && stats.allocation.all.allocated > 1 && !stats.policy_faults);
  end();
}

CASE("a thousand reloads under two allocating threads break no invariant and leak nothing") {
  mallopt(M_ARENA_MAX, 1); /* The headers of malloc's arenas would count as in use. */
  reload_under_load(10);   /* The C library keeps some things from their first use on. */
  size_t files = count_entries("/proc/self/fd"), heap_bytes = mallinfo2().uordblks;
  reload_under_load(SANITIZED ? 100 : 1250); /* There they are slow, and the sanitizer looks for leaks itself. */
  EXPECT(count_entries("/proc/self/fd") == files);
  EXPECT(mallinfo2().uordblks < heap_bytes + 32000); /* The least that a reload could leak is 32 bytes. */
}
