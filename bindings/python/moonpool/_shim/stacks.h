/* The calling thread's Python stack, as a source for moonpool_set_stack_source(). */
#pragma once

#include <moonpool.h>

#ifdef __cplusplus
extern "C" {
#endif

/* It is exported for _runtime/stack_check.py. */
__attribute__((visibility("default"))) size_t mp_python_stack(void *unused, moonpool_frame *frames, size_t room);

/* From now on, frames in one file are given another's name. Each is a Python string, which the caller keeps alive. */
__attribute__((visibility("default"))) void moonpool_torch_rename_file(void *filename, void *shown);

/* For when the interpreter is about to end: it frees the state of daemon threads while they run. */
__attribute__((visibility("default"))) void moonpool_torch_stop_stacks(void);

#ifdef __cplusplus
}
#endif
