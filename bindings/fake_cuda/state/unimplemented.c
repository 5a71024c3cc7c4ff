/* The message and the error for an unimplemented call, and stubs that give them for any name. */
#include "bindings/fake_cuda/state/unimplemented.h"

#include <ctype.h>
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bindings/fake_cuda/state/state.h"

enum { MOST_REPORTED = 256 };

typedef struct {
  const char *prefix;
  int not_supported;
} library;

/* cuRAND and NCCL have no such error: theirs say "architecture mismatch" and "invalid usage". */
/* clang-format off */
static const library libraries[] = {
    {"cuda", CUDA_ERROR_NOT_SUPPORTED}, {"cu", CUDA_ERROR_NOT_SUPPORTED}, {"cublas", 15}, {"cudnn", 3000}, {"cufft", 16},
    {"cusparse", 10}, {"cusolver", 9}, {"cupti", 27}, {"curand", 204}, {"nccl", 5}, {"nvml", 3}};

/* Calls with these in their names need no device, or do not return an error code. */
static const char *const passed_through[] = {
    "ErrorString", "ErrorName", "GetStatus", "GetLastError", "Version", "GetProperty", "ChannelDesc",
    "cuFile"};
/* clang-format on */

static const library *library_of(const char *name) {
  for (size_t i = 0; i < MP_COUNT(libraries); i++) {
    size_t length = strlen(libraries[i].prefix);
    if (!strncmp(name, libraries[i].prefix, length) && isupper((unsigned char)name[length])) return &libraries[i];
  }
  return NULL;
}

bool is_cuda_call(const char *name) {
  if ((name[0] != 'c' && name[0] != 'n') || !library_of(name)) return false;
  for (size_t i = 0; i < MP_COUNT(passed_through); i++) {
    if (strstr(name, passed_through[i])) return false;
  }
  return true;
}

/* A caller that ignores the error may make the call at every step. */
static bool is_first_report(const char *name) {
  static const char *_Atomic reported[MOST_REPORTED];
  for (size_t i = 0; i < MOST_REPORTED; i++) {
    const char *found = NULL;
    if (atomic_compare_exchange_strong(&reported[i], &found, name)) return true;
    if (!strcmp(found, name)) return false;
  }
  return true;
}

_Thread_local bool is_asking_real_library;

int fail_unimplemented(const char *name) {
  if (!is_asking_real_library && is_first_report(name)) fprintf(stderr, "moonpool: the fake GPU lacks %s\n", name);
  const library *owner = library_of(name);
  if (owner == &libraries[0]) set_last_error(CUDA_ERROR_NOT_SUPPORTED);
  return owner ? owner->not_supported : CUDA_ERROR_NOT_SUPPORTED;
}

/* The linker marks the ends of the section that holds the weak definitions. */
extern const char unimplemented_begin[] __asm__("__start_unimplemented"), unimplemented_end[] __asm__(
                                                                              "__stop_unimplemented");

/* This library comes first in its own lookups, since it is linked with -Bsymbolic. */
void *implementation_of(const char *name) {
  Dl_info own, found;
  char *function = dlsym(RTLD_DEFAULT, name);
  if (!function) dlerror();
  if (!function || (function >= unimplemented_begin && function < unimplemented_end)) return NULL;
  return dladdr(unimplemented_begin, &own) && dladdr(function, &found) && own.dli_fbase == found.dli_fbase ? function
                                                                                                           : NULL;
}

/* C cannot make a function at run time, so there is a fixed set of stubs, each of which knows its index in `names`. */
enum { STUB_COUNT = 2048 };
static const char *_Atomic names[STUB_COUNT];

__attribute__((noinline)) static int fail_stub(size_t index) { return fail_unimplemented(names[index]); }

/* clang-format off */
#define EIGHT(X, n) X(n##0) X(n##1) X(n##2) X(n##3) X(n##4) X(n##5) X(n##6) X(n##7)
#define SIXTY_FOUR(X, n) \
  EIGHT(X, n##0) EIGHT(X, n##1) EIGHT(X, n##2) EIGHT(X, n##3) EIGHT(X, n##4) EIGHT(X, n##5) EIGHT(X, n##6) EIGHT(X, n##7)
#define QUARTER(X, n) \
  SIXTY_FOUR(X, n##0) SIXTY_FOUR(X, n##1) SIXTY_FOUR(X, n##2) SIXTY_FOUR(X, n##3) \
  SIXTY_FOUR(X, n##4) SIXTY_FOUR(X, n##5) SIXTY_FOUR(X, n##6) SIXTY_FOUR(X, n##7)
#define EACH_INDEX(X) QUARTER(X, 00) QUARTER(X, 01) QUARTER(X, 02) QUARTER(X, 03) /* in octal */
#define DEFINE(index) static int stub_##index(void) { return fail_stub(index); }
#define LIST(index) stub_##index,

EACH_INDEX(DEFINE)
static int (*const stubs[STUB_COUNT])(void) = {EACH_INDEX(LIST)};
/* clang-format on */

/* It takes no lock, since a forked child may load libraries. */
void *stub_for(const char *name) {
  for (size_t index = 0; index < STUB_COUNT; index++) {
    if (!names[index]) {
      const char *none = NULL;
      char *copy = strdup(name);
      if (!copy) return NULL;
      if (!atomic_compare_exchange_strong(&names[index], &none, copy)) free(copy);
    }
    if (!strcmp(names[index], name)) return (void *)stubs[index];
  }
  return NULL;
}
