/* Stacks for C programs. A frame's line is its offset in its file, for addr2line. */
#include <dlfcn.h>
#include <execinfo.h>
#include <pthread.h>
#include <search.h>
#include <stdlib.h>

#include "history/stacks.h"

enum { OWN_FRAMES = 12 }; /* at most, between the program and here */

typedef struct {
  void *code;
  moonpool_frame frame;
  bool ours;
} place;

static int by_code(const void *left, const void *right) {
  const place *a = left, *b = right;
  return (a->code > b->code) - (a->code < b->code);
}

/* The names are copied, since their library may be closed. */
static place *look_up(void *code) {
  Dl_info info = {0}, own = {0};
  dladdr(code, &info);
  dladdr((void *)by_code, &own);
  const char *filename = info.dli_fname ? info.dli_fname : "??", *name = info.dli_sname ? info.dli_sname : "??";
  size_t filename_size = strlen(filename) + 1, name_size = strlen(name) + 1;
  place *found = malloc(sizeof *found + filename_size + name_size);
  if (!found) return NULL;
  char *text = (char *)(found + 1);
  moonpool_frame frame = {memcpy(text, filename, filename_size), memcpy(text + filename_size, name, name_size),
                          (int64_t)((uintptr_t)code - (uintptr_t)info.dli_fbase)};
  *found = (place){code, frame, info.dli_fbase == own.dli_fbase};
  return found;
}

/* dladdr takes the loader's lock, so it is not called under ours. */
static const place *place_of(void *code) {
  static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
  static void *known;
  pthread_mutex_lock(&mutex);
  place **slot = tfind(&(place){code}, &known, by_code);
  place *found = slot ? *slot : NULL;
  pthread_mutex_unlock(&mutex);
  place *made = found ? NULL : look_up(code);
  if (!made) return found;
  pthread_mutex_lock(&mutex);
  slot = tsearch(made, &known, by_code);
  found = slot ? *slot : NULL;
  pthread_mutex_unlock(&mutex);
  if (found != made) free(made);
  return found;
}

size_t moonpool_native_stack(void *unused, moonpool_frame *frames, size_t room) {
  void *code[MP_STACK_DEPTH];
  int count = backtrace(code, (int)mp_min(room + OWN_FRAMES, MP_STACK_DEPTH));
  size_t depth = 0;
  for (int i = 0; i < count && depth < room; i++) {
    const place *found = place_of(code[i]);
    if (found && (depth || !found->ours)) frames[depth++] = found->frame;
  }
  return depth;
}
