/* Calls that the fake does not implement, which fail by name. */
#pragma once

#include <stdbool.h>

/* Reports the call, once, and returns the not-supported error of the library that its name belongs to. The name
 * must last. */
int fail_unimplemented(const char *name);

/* True while this thread asks a real library a question. That looks for a driver, and does without, so its calls fail
 * with no report. */
extern _Thread_local bool is_asking_real_library;

/* The address of a function that the fake implements, or NULL. */
void *implementation_of(const char *name);

/* False for a name that is none of CUDA's, or that is better left to the real library. */
bool is_cuda_call(const char *name);

/* A function that calls fail_unimplemented(name), or NULL once thousands of names have had one. */
void *stub_for(const char *name);

/* Points each import of an unimplemented CUDA function, in every library that is loaded, at its stub. */
void patch_unimplemented_imports(void);

/* No real library stands behind the driver's names, so each of them must exist for programs to load. The build lists
 * those in cuda.h with this macro, and an implementation takes the place of the weak definition. */
#define UNIMPLEMENTED(name)                                                                                    \
  __attribute__((weak, visibility("default"), section("unimplemented"))) int weak_##name(void) __asm__(#name); \
  int weak_##name(void) { return fail_unimplemented(#name); }
