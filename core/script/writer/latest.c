/* The files of dumps that are kept only until a later one replaces them. */
#include "script/writer/latest.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

typedef struct mp_latest_file {
  struct mp_latest_file *next;
  uint64_t dump;
  struct stat written;
  char path[];
} latest_file;

void mp_latest_destroy(mp_latest *latest) {
  for (latest_file *file = latest->files, *next; file; file = next) {
    next = file->next;
    free(file);
  }
  pthread_mutex_destroy(&latest->mutex);
}

/* False if another file has taken its name, too. */
static bool is_unchanged(const latest_file *file) {
  struct stat now;
  return !lstat(file->path, &now) && now.st_ino == file->written.st_ino && now.st_size == file->written.st_size &&
         now.st_mtim.tv_sec == file->written.st_mtim.tv_sec && now.st_mtim.tv_nsec == file->written.st_mtim.tv_nsec;
}

/* Under the mutex. A file that has been written again under the name in `rewritten` is only forgotten. */
static void remove_replaced(mp_latest *latest, const char *rewritten) {
  for (latest_file **link = &latest->files; *link;) {
    latest_file *file = *link;
    bool is_rewritten = rewritten && !strcmp(file->path, rewritten);
    if (is_rewritten || file->dump < latest->oldest_kept) {
      if (!is_rewritten && is_unchanged(file)) unlink(file->path);
      *link = file->next;
      free(file);
    } else {
      link = &file->next;
    }
  }
}

void mp_latest_add(mp_latest *latest, uint64_t dump, const char *path) {
  size_t size = strlen(path) + 1;
  latest_file *file = malloc(sizeof *file + size);
  if (!file || lstat(path, &file->written)) {
    free(file);
    return;
  }
  file->dump = dump;
  memcpy(file->path, path, size);
  pthread_mutex_lock(&latest->mutex);
  remove_replaced(latest, path);
  file->next = latest->files;
  latest->files = file;
  remove_replaced(latest, NULL);
  pthread_mutex_unlock(&latest->mutex);
}

void mp_latest_replace_before(mp_latest *latest, uint64_t dump) {
  pthread_mutex_lock(&latest->mutex);
  latest->oldest_kept = mp_max(latest->oldest_kept, dump);
  remove_replaced(latest, NULL);
  pthread_mutex_unlock(&latest->mutex);
}

bool mp_latest_is_replaced(mp_latest *latest, uint64_t dump) {
  pthread_mutex_lock(&latest->mutex);
  bool is_replaced = dump < latest->oldest_kept;
  pthread_mutex_unlock(&latest->mutex);
  return is_replaced;
}
