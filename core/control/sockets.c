/* The sockets' folder, and the sockets in it. */
#include "control/sockets.h"

#include <ctype.h>
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "support/error.h"

enum { BACKLOG = 128, NAME_CHARS = sizeof "/2147483647.sock", PATH_CHARS = sizeof((struct sockaddr_un){0}.sun_path) };

enum { UUID_DIGITS = 32 };

static _Atomic pid_t listening; /* this process, while it does */

typedef struct {
  char path[PATH_CHARS - NAME_CHARS];
} folder;

bool mp_sockets_are_off(void) {
  const char *setting = getenv("MOONPOOL_SOCKETS");
  return setting && !strcmp(setting, "none");
}

typedef struct {
  char text[sizeof "'\\''" * PATH_CHARS];
} shell_word;

static shell_word quote(const char *path) {
  shell_word word = {"'"};
  char *end = word.text + 1;
  for (; *path; path++) end = *path == '\'' ? mempcpy(end, "'\\''", 4) : mempcpy(end, path, 1);
  *end = '\'';
  return word;
}

static bool can_be_pasted(const char *path) {
  while (*path && !iscntrl((unsigned char)*path)) path++;
  return !*path;
}

/* chmod is advised only where it is the cure: it would follow a link, and lock everyone else out of /tmp. */
static bool is_private(const char *path, const struct stat *status, bool must_write) {
  static const char elsewhere[] = "set MOONPOOL_SOCKETS to a new folder, for jobs and commands alike";
  if (!S_ISDIR(status->st_mode))
    return MP_FAIL(false, "%s is %s, and must be a folder that only you can enter. %s %s", path,
                   S_ISLNK(status->st_mode) ? "a symbolic link" : "a file",
                   status->st_uid == geteuid() ? "Move it away, or" : "It is another user's, so", elsewhere);
  if (status->st_uid != geteuid())
    return MP_FAIL(false, "%s must be a folder that only you can enter. It belongs to user %u, so %s", path,
                   status->st_uid, elsewhere);
  bool is_open = status->st_mode & 077;
  if (!is_open && !(must_write && faccessat(AT_FDCWD, path, R_OK | W_OK | X_OK, AT_EACCESS) && errno == EACCES))
    return true;
  const char *must_be = is_open ? "only you can enter" : "you can read, write and enter";
  if (is_open && status->st_mode & S_ISVTX)
    return MP_FAIL(false, "%s must be a folder that %s. It is meant to be shared, so %s", path, must_be, elsewhere);
  if (!can_be_pasted(path)) return MP_FAIL(false, "%s must be a folder that %s. Give it mode 700", path, must_be);
  return MP_FAIL(false, "%s must be a folder that %s. Run: chmod 700 %s", path, must_be, quote(path).text);
}

/* The default is in /tmp, since XDG_RUNTIME_DIR and TMPDIR differ between a scheduler's job and a login. */
static bool find_folder(folder *out, bool make) {
  const char *setting = getenv("MOONPOOL_SOCKETS");
  size_t room = sizeof out->path;
  int length = setting && *setting && !mp_sockets_are_off() ? snprintf(out->path, room, "%s", setting)
                                                            : snprintf(out->path, room, "/tmp/moonpool-%u", geteuid());
  errno = EINVAL;
  if ((size_t)length >= room || out->path[0] != '/')
    return MP_FAIL(false, "MOONPOOL_SOCKETS must be none, or a whole path of up to %zu bytes", room - 1);
  while (length > 1 && out->path[length - 1] == '/') out->path[--length] = 0; /* A slash would follow a link. */
  struct stat status;
  if ((make && mkdir(out->path, 0700) && errno != EEXIST) || lstat(out->path, &status)) {
    int error = errno;
    mp_set_error("%s: %s%s", out->path, strerror(error),
                 make ? ". Set MOONPOOL_SOCKETS to a folder that you can make" : "");
    errno = error;
    return false;
  }
  if (is_private(out->path, &status, make)) return true;
  errno = EPERM;
  return false;
}

bool mp_make_socket_folder(char *path, size_t room) {
  folder home;
  if (!find_folder(&home, true)) return false;
  snprintf(path, room, "%s", home.path);
  return true;
}

static struct sockaddr_un address_in(const folder *home, pid_t job, const char *suffix) {
  struct sockaddr_un address = {AF_UNIX};
  snprintf(address.sun_path, sizeof address.sun_path, "%s/%d.%.4s", home->path, job, suffix);
  return address;
}

static int new_socket(void) { return socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); }

static int connect_to(const struct sockaddr_un *address) {
  int made = new_socket();
  if (made < 0 || !connect(made, (const struct sockaddr *)address, sizeof *address)) return made;
  int error = errno;
  close(made);
  errno = error;
  return -1;
}

/* Removes a socket that nobody listens on. One with a full backlog is alive. */
static bool is_alive(const struct sockaddr_un *address) {
  int connection = connect_to(address);
  if (connection >= 0) return close(connection), true;
  struct stat status;
  if (errno != ECONNREFUSED) return errno == EAGAIN;
  if (!lstat(address->sun_path, &status) && S_ISSOCK(status.st_mode)) unlink(address->sun_path);
  return false;
}

/* ---- Walking the folder ---- */

/* An entry that is named JOB.SUFFIX. */
typedef struct {
  const folder *home;
  int descriptor; /* of the folder */
  const char *name, *suffix;
  pid_t job;
} entry;

static bool visit_entries(void (*visit)(const entry *, void *context), void *context) {
  folder home;
  if (!find_folder(&home, false)) return errno == ENOENT;
  DIR *listing = opendir(home.path);
  if (!listing) return MP_FAIL(false, "%s: %s", home.path, strerror(errno));
  for (const struct dirent *next; (next = readdir(listing));) {
    char *rest;
    long job = strtol(next->d_name, &rest, 10);
    if (job > 0 && job <= INT32_MAX && *rest == '.')
      visit(&(entry){&home, dirfd(listing), next->d_name, rest + 1, (pid_t)job}, context);
  }
  closedir(listing);
  return true;
}

/* A marker's suffix is the card's UUID with letters for digits, since a job on the fake may write only such names. */
typedef struct {
  char text[UUID_DIGITS + 1];
} card_suffix;

static card_suffix suffix_of(const char *uuid) {
  card_suffix suffix = {""};
  for (size_t at = 0; at < UUID_DIGITS && uuid[at]; at++)
    suffix.text[at] = (char)(isdigit((unsigned char)uuid[at]) ? 'g' + uuid[at] - '0' : uuid[at]);
  return suffix;
}

static bool is_marker(const entry *e) {
  struct stat status;
  return strlen(e->suffix) == UUID_DIGITS && strspn(e->suffix, "abcdefghijklmnop") == UUID_DIGITS &&
         !fstatat(e->descriptor, e->name, &status, AT_SYMLINK_NOFOLLOW) && S_ISREG(status.st_mode) && !status.st_size;
}

typedef struct {
  void (*found)(void *context, pid_t job);
  void *context;
} job_search;

static void note_job(const entry *e, void *context) {
  const job_search *search = context;
  struct sockaddr_un address = address_in(e->home, e->job, "sock");
  if (!strcmp(e->suffix, "sock") && is_alive(&address) && search->found) search->found(search->context, e->job);
}

static void clear_stale_marker(const entry *e, void *unused) {
  struct sockaddr_un address = address_in(e->home, e->job, "sock");
  if (is_marker(e) && access(address.sun_path, F_OK) && errno == ENOENT) unlinkat(e->descriptor, e->name, 0);
}

bool mp_find_jobs(void (*found)(void *context, pid_t job), void *context) {
  return visit_entries(note_job, &(job_search){found, context}) && visit_entries(clear_stale_marker, NULL);
}

void mp_mark_card(const char *uuid) {
  folder home;
  char path[PATH_CHARS + sizeof(card_suffix)];
  if (listening != getpid() || !find_folder(&home, false)) return;
  snprintf(path, sizeof path, "%s/%d.%s", home.path, getpid(), suffix_of(uuid).text);
  int file = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
  if (file >= 0) close(file);
}

static void clear_own_marker(const entry *e, void *unused) {
  if (e->job == getpid() && is_marker(e)) unlinkat(e->descriptor, e->name, 0);
}

void mp_unmark_cards(void) {
  if (atomic_exchange(&listening, 0) == getpid()) visit_entries(clear_own_marker, NULL);
}

typedef struct {
  card_suffix suffix;
  pid_t *jobs;
  size_t room, count;
} card_search;

static void note_card_job(const entry *e, void *context) {
  card_search *search = context;
  if (e->job != getpid() && search->count < search->room && !strcmp(e->suffix, search->suffix.text))
    search->jobs[search->count++] = e->job;
}

size_t mp_find_card_jobs(const char *uuid, pid_t *out, size_t room) {
  card_search search = {suffix_of(uuid), .room = room};
  search.jobs = out;
  if (!mp_sockets_are_off()) visit_entries(note_card_job, &search);
  return search.count;
}

/* ---- Listening and connecting ---- */

/* It gets its name only when it listens, or another process could take it for stale. */
bool mp_listen(mp_listener *out) {
  folder home;
  if (!find_folder(&home, true) || !mp_find_jobs(NULL, NULL)) return false;
  struct sockaddr_un final = address_in(&home, getpid(), "sock"), early = address_in(&home, getpid(), "new");
  if (is_alive(&final)) return MP_FAIL(false, "%s is another container's; set MOONPOOL_SOCKETS", final.sun_path);
  unlink(early.sun_path);
  out->socket = new_socket();
  memcpy(out->path, final.sun_path, sizeof out->path);
  if (out->socket >= 0 && !bind(out->socket, (struct sockaddr *)&early, sizeof early) &&
      !listen(out->socket, BACKLOG) && !rename(early.sun_path, final.sun_path)) {
    listening = getpid();
    return true;
  }
  mp_set_error("%s: %s", final.sun_path, strerror(errno));
  if (out->socket >= 0) close(out->socket);
  unlink(early.sun_path);
  return false;
}

static struct ucred credentials_of(int socket) {
  struct ucred peer;
  socklen_t size = sizeof peer;
  return getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) ? (struct ucred){.uid = (uid_t)-1} : peer;
}

bool mp_is_same_user(int socket) { return credentials_of(socket).uid == geteuid(); }

pid_t mp_peer_of(int socket) { return credentials_of(socket).pid; }

int mp_connect(pid_t job) {
  folder home;
  int connection = -1;
  if (find_folder(&home, false)) {
    struct sockaddr_un address = address_in(&home, job, "sock");
    connection = connect_to(&address);
  } else if (errno != ENOENT) {
    return -1;
  }
  if (connection >= 0 && mp_is_same_user(connection)) return connection;
  int error = connection >= 0 ? EPERM : errno;
  if (connection >= 0) close(connection);
  bool absent = error == ENOENT || error == ECONNREFUSED;
  mp_set_error("%s", absent ? "no moonpool job of yours has that id; `moonpool top` lists them" : strerror(error));
  errno = error;
  return -1;
}
