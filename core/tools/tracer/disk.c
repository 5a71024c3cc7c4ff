/* The file calls that the tracer makes itself. Those that change something give 0, or a negative errno. */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "script/vm/tables.h"
#include "tools/tracer/tracer.h"

#define CLONE_FILE _IOW(0x94, 9, int) /* FICLONE */
enum { COPY_BYTES = 1 << 30 };

static const char *path_at(lua_State *L, int at) { return luaL_checkstring(L, at); }

static int push_result(lua_State *L, long result) {
  lua_pushinteger(L, result < 0 ? -errno : result);
  return 1;
}

static int push_failure(lua_State *L) {
  lua_pushnil(L);
  return 1 + push_result(L, -1);
}

static const char *type_name(mode_t mode) {
  return S_ISREG(mode) ? "file" : S_ISDIR(mode) ? "folder" : S_ISLNK(mode) ? "link" : S_ISBLK(mode) ? "disk" : "other";
}

static int type(lua_State *L) {
  struct stat status;
  if (lstat(path_at(L, 1), &status)) return push_failure(L);
  lua_pushstring(L, type_name(status.st_mode));
  return 1;
}

static int status_of(lua_State *L) {
  struct stat status;
  if (lstat(path_at(L, 1), &status)) return push_failure(L);
  lua_newtable(L);
  MP_SET_NUMBER(L, "mode", status.st_mode & ALLPERMS);
  MP_SET_NUMBER(L, "size", status.st_size);
  MP_SET_NUMBER(L, "seconds", status.st_mtim.tv_sec);
  MP_SET_NUMBER(L, "nanoseconds", status.st_mtim.tv_nsec);
  return 1;
}

static int read_link(lua_State *L) {
  char target[PATH_MAX];
  ssize_t length = readlink(path_at(L, 1), target, sizeof target);
  if (length < 0) return push_failure(L);
  lua_pushlstring(L, target, (size_t)length);
  return 1;
}

/* By name: the inode's 8 bytes and the type's one, as getdents64 gives them. */
static int list(lua_State *L) {
  DIR *folder = opendir(path_at(L, 1));
  lua_newtable(L);
  for (const struct dirent *entry; folder && (entry = readdir(folder));) {
    if (!strcmp(entry->d_name, ".") || !strcmp(entry->d_name, "..")) continue;
    char facts[sizeof(uint64_t) + 1] = {[sizeof(uint64_t)] = (char)entry->d_type};
    memcpy(facts, &(uint64_t){entry->d_ino}, sizeof(uint64_t));
    lua_pushlstring(L, facts, sizeof facts);
    lua_setfield(L, -2, entry->d_name);
  }
  if (folder) closedir(folder);
  return 1;
}

static ssize_t copy_bytes(const char *from, int to) {
  int file = open(from, O_RDONLY | O_CLOEXEC);
  ssize_t count = file < 0 ? -1 : ioctl(to, CLONE_FILE, file) ? 1 : 0;
  while (count > 0) count = sendfile(to, file, NULL, COPY_BYTES);
  if (file >= 0) close(file);
  return count;
}

/* copy(from, to, is_empty): a file with its mode and times, or nothing. */
static int copy(lua_State *L) {
  const char *from = path_at(L, 1), *to = path_at(L, 2);
  struct stat status;
  int file = stat(from, &status) ? -1 : open(to, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR);
  if (file < 0) return push_result(L, -1);
  bool is_lent = status.st_uid != geteuid() && !access(from, W_OK); /* The copy has another owner. */
  fchmod(file, (status.st_mode & ACCESSPERMS) | (is_lent ? S_IWUSR : 0));
  ssize_t result = lua_toboolean(L, 3) ? 0 : copy_bytes(from, file);
  push_result(L, result ? result : futimens(file, (struct timespec[]){status.st_atim, status.st_mtim}));
  close(file);
  if (result) unlink(to);
  return 1;
}

static int make_folder(lua_State *L) { return push_result(L, mkdir(path_at(L, 1), (mode_t)luaL_checkinteger(L, 2))); }
static int rename_path(lua_State *L) { return push_result(L, rename(path_at(L, 1), path_at(L, 2))); }
static int remove_path(lua_State *L) { return push_result(L, remove(path_at(L, 1))); }
static int check_writable(lua_State *L) { return push_result(L, access(path_at(L, 1), W_OK)); }
static int hold(lua_State *L) { return push_result(L, open(path_at(L, 1), O_PATH | O_CLOEXEC)); }

/* touch(path, seconds, nanoseconds): by default, now. */
static int touch(lua_State *L) {
  struct timespec time = {(time_t)luaL_optnumber(L, 2, 0), (long)luaL_optnumber(L, 3, UTIME_NOW)};
  return push_result(L, utimensat(AT_FDCWD, path_at(L, 1), (struct timespec[]){{0, UTIME_OMIT}, time}, 0));
}

static int hard_link(lua_State *L) {
  int flags = lua_toboolean(L, 3) ? AT_SYMLINK_FOLLOW : 0;
  return push_result(L, linkat(AT_FDCWD, path_at(L, 1), AT_FDCWD, path_at(L, 2), flags));
}

static int free_bytes(lua_State *L) {
  struct statvfs status;
  if (statvfs(path_at(L, 1), &status)) return push_failure(L);
  lua_pushnumber(L, status.f_files && !status.f_favail ? 0 : (lua_Number)status.f_bavail * (lua_Number)status.f_frsize);
  return 1;
}

/* A link is never followed, and a mode is changed only on a folder. */
static void remove_at(int parent, const char *name) {
  struct stat status;
  if (!unlinkat(parent, name, 0) || fstatat(parent, name, &status, AT_SYMLINK_NOFOLLOW) || !S_ISDIR(status.st_mode))
    return;
  fchmodat(parent, name, S_IRWXU, 0);
  int descriptor = openat(parent, name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
  DIR *folder = descriptor < 0 ? NULL : fdopendir(descriptor);
  for (const struct dirent *entry; folder && (entry = readdir(folder));) {
    if (strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0) remove_at(descriptor, entry->d_name);
  }
  if (folder) closedir(folder);
  unlinkat(parent, name, AT_REMOVEDIR);
}

void mp_remove_tree(const char *folder) { remove_at(AT_FDCWD, folder); }

static int remove_tree(lua_State *L) {
  mp_remove_tree(path_at(L, 1));
  return 0;
}

void mp_push_disk(lua_State *L) {
  static const luaL_Reg functions[] = {{"type", type},
                                       {"status", status_of},
                                       {"read_link", read_link},
                                       {"list", list},
                                       {"copy", copy},
                                       {"make_folder", make_folder},
                                       {"hard_link", hard_link},
                                       {"rename", rename_path},
                                       {"remove", remove_path},
                                       {"remove_tree", remove_tree},
                                       {"touch", touch},
                                       {"check_writable", check_writable},
                                       {"hold", hold},
                                       {"free_bytes", free_bytes},
                                       {NULL, NULL}};
  lua_newtable(L);
  luaL_setfuncs(L, functions, 0);
  /* These differ between architectures. */
  MP_SET_NUMBER(L, "O_NOFOLLOW", O_NOFOLLOW);
  MP_SET_NUMBER(L, "O_TMPFILE", O_TMPFILE);
}
