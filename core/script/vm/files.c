/* Writing whole files, gzipped or not. A write either happens in full or leaves nothing. */
#include "script/vm/files.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <lauxlib.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>

#include "script/vm/encoding.h"
#include "script/vm/own_files.h"
#include "script/vm/program.h"
#include "support/clock.h"

static int push_outcome(lua_State *L, int error) {
  lua_pushboolean(L, !error);
  lua_pushstring(L, error ? strerror(error) : NULL);
  return 2;
}

/* Makes the folders above a path. Gives an errno. */
static int make_parents(const char *path) {
  char folder[PATH_MAX];
  size_t length = strlen(path);
  if (length >= sizeof folder) return ENAMETOOLONG;
  memcpy(folder, path, length + 1);
  for (char *slash = strchr(folder + (length > 0), '/'); slash; slash = strchr(slash + 1, '/')) {
    *slash = 0;
    if (access(folder, F_OK) && mkdir(folder, 0777) && errno != EEXIST) return errno;
    *slash = '/';
  }
  return 0;
}

static int write_all(int file, const char *bytes, size_t size) {
  while (size) {
    ssize_t count = write(file, bytes, size);
    if (count < 0 && errno != EINTR) return errno;
    if (count > 0) bytes += count, size -= (size_t)count;
  }
  return 0;
}

static int write_gzip(int file, const char *bytes, size_t size) {
  int copy = fcntl(file, F_DUPFD_CLOEXEC, 0);
  gzFile gzip = copy < 0 ? NULL : gzdopen(copy, "wb");
  if (!gzip && copy >= 0) close(copy);
  errno = 0;
  bool written = gzip && gzfwrite(bytes, 1, size, gzip) == size;
  if (gzip && gzclose(gzip) != Z_OK) written = false;
  return written ? 0 : errno ? errno : EIO;
}

/* Some file systems have no way to refuse a name that exists, and there it is looked for first. */
static int publish(const char *temporary, const char *path, bool overwrite) {
  if (!overwrite) {
    if (!link(temporary, path)) return 0;
    if (errno == EEXIST || !access(path, F_OK)) return EEXIST;
  }
  return rename(temporary, path) ? errno : 0;
}

/* write(path, bytes, overwrite, temporary_path, no_sync) */
static int write_file(lua_State *L) {
  size_t size, length;
  const char *path = luaL_checklstring(L, 1, &length), *bytes = luaL_checklstring(L, 2, &size);
  const char *temporary = luaL_checkstring(L, 4);
  int error = make_parents(path);
  int file = error ? -1 : open(temporary, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (file < 0) return push_outcome(L, error ? error : errno);
  bool gzip = length > 3 && !strcasecmp(path + length - 3, ".gz");
  error = gzip ? write_gzip(file, bytes, size) : write_all(file, bytes, size);
  if (!error && !lua_toboolean(L, 5) && fsync(file) && errno != EINVAL) error = errno;
  if (close(file) && !error) error = errno;
  if (!error) error = publish(temporary, path, lua_toboolean(L, 3));
  unlink(temporary);
  return push_outcome(L, error);
}

static int append(lua_State *L) {
  size_t size;
  const char *path = luaL_checkstring(L, 1), *bytes = luaL_checklstring(L, 2, &size);
  int error = make_parents(path);
  int file = error ? -1 : open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
  if (file < 0) return push_outcome(L, error ? error : errno);
  off_t end = lseek(file, 0, SEEK_END);
  error = write_all(file, bytes, size);
  if (error && end >= 0 && ftruncate(file, end)) error = errno;
  close(file);
  return push_outcome(L, error);
}

static int make_folder_for(lua_State *L) { return push_outcome(L, make_parents(luaL_checkstring(L, 1))); }

static int exists(lua_State *L) {
  lua_pushboolean(L, !access(luaL_checkstring(L, 1), F_OK));
  return 1;
}

static int is_special(lua_State *L) {
  struct stat status;
  lua_pushboolean(L, !lstat(luaL_checkstring(L, 1), &status) && !S_ISREG(status.st_mode));
  return 1;
}

static int has_visible_file(lua_State *L) {
  DIR *folder = opendir(luaL_checkstring(L, 1));
  const struct dirent *entry = folder ? readdir(folder) : NULL;
  while (entry && entry->d_name[0] == '.') entry = readdir(folder);
  bool found = entry != NULL;
  if (folder) closedir(folder);
  lua_pushboolean(L, found);
  return 1;
}

static int current_folder(lua_State *L) {
  char path[PATH_MAX];
  lua_pushstring(L, getcwd(path, sizeof path) ? path : ".");
  return 1;
}

static int random_number(lua_State *L) {
  uint64_t number = (uint64_t)mp_now_ns();
  if (getrandom(&number, sizeof number, GRND_NONBLOCK) < 0) number += (uint64_t)getpid() << 32;
  lua_pushnumber(L, (lua_Number)(number % (1ULL << 53)));
  return 1;
}

int mp_open_files(lua_State *L) {
  static const luaL_Reg functions[] = {{"write", write_file},
                                       {"append", append},
                                       {"make_folder_for", make_folder_for},
                                       {"exists", exists},
                                       {"is_special", is_special},
                                       {"has_visible_file", has_visible_file},
                                       {"current_folder", current_folder},
                                       {"random_number", random_number},
                                       {"run", mp_run_program},
                                       {"to_utf8", mp_to_utf8},
                                       {NULL, NULL}};
  lua_newtable(L);
  luaL_setfuncs(L, functions, 0);
  for (const luaL_Reg *each = functions; each->name; each++) {
    if (each->func != mp_to_utf8) mp_mark_own_files(L, each->name);
  }
  return 1;
}
