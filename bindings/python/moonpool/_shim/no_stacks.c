/* Takes the place of stacks.c where that cannot read this Python's frames.
 *
 * The public frame API is no way out: it needs the GIL, and a job that runs on PyTorch's allocator may deadlock if
 * every allocation takes that. */
#include <stdatomic.h>
#include <stdio.h>

#include "stacks.h"

size_t mp_python_stack(void *unused, moonpool_frame *frames, size_t room) {
  static atomic_flag told = ATOMIC_FLAG_INIT;
  if (!atomic_flag_test_and_set(&told)) {
    fputs("moonpool: on this Python its history has no stacks; torch.cuda.memory._record_memory_history() has them\n",
          stderr);
  }
  return 0;
}

void moonpool_torch_stop_stacks(void) {}

void moonpool_torch_rename_file(void *filename, void *shown) {}
