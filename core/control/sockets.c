/* The sockets' folder, and the sockets in it. */
#include "control/sockets.h"

#include <ctype.h>
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "support/error.h"

enum { BACKLOG = 128, NAME_CHARS = sizeof "/2147483647.sock", PATH_CHARS = sizeof((struct sockaddr_un){0}.sun_path) };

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

bool mp_find_jobs(void (*found)(void *context, pid_t job), void *context) {
  folder home;
  if (!find_folder(&home, false)) return errno == ENOENT;
  DIR *listing = opendir(home.path);
  if (!listing) return MP_FAIL(false, "%s: %s", home.path, strerror(errno));
  for (const struct dirent *entry; (entry = readdir(listing));) {
    char *rest;
    long job = strtol(entry->d_name, &rest, 10);
    if (job <= 0 || job > INT32_MAX || strcmp(rest, ".sock") != 0) continue;
    struct sockaddr_un address = address_in(&home, (pid_t)job, "sock");
    if (is_alive(&address) && found) found(context, (pid_t)job);
  }
  closedir(listing);
  return true;
}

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
      !listen(out->socket, BACKLOG) && !rename(early.sun_path, final.sun_path))
    return true;
  mp_set_error("%s: %s", final.sun_path, strerror(errno));
  if (out->socket >= 0) close(out->socket);
  unlink(early.sun_path);
  return false;
}

bool mp_is_same_user(int socket) {
  struct ucred peer;
  socklen_t size = sizeof peer;
  return !getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) && peer.uid == geteuid();
}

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
