/* Commands for the fake libcuda.so.1, beyond CUDA's own interface. docs/fake-gpu.md lists its variables. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#pragma GCC visibility push(default)

/* Stalls a stream, or ends the stall. The default stream is that of the thread's device. */
void fake_cuda_stall(void *stream, int stalled);

/* The next `times` calls of the driver function with this name, without any _v2, return `code`. So do the runtime's
 * calls that rest on it. */
void fake_cuda_fail(const char *function, int code, int times);

/* Returns the number of violations since the last call, and copies the first one's description. */
size_t fake_cuda_violations(char *first, size_t room);

/* Gives a device's used bytes, their peak, and the number of calls that allocate, free, create, release, map, unmap or
 * set access. All are 0 before CUDA starts. Returns 0, or 1 if there is no such device. */
int fake_cuda_reading(int device, uint64_t *used_bytes, uint64_t *peak_bytes, uint64_t *driver_calls);

/* Gives the roster of a communicator of two ranks that this thread may make, until it is called with NULL. PyTorch
 * makes one for a send, with the configuration of the whole group. nccl/roster.c has the form. */
void fake_cuda_name_pair(const char *roster);

/* `hear` is told of a played rank, by its number in the job, whose integers are awaited and cannot be made up. */
void fake_cuda_on_need(void (*hear)(int rank));

#pragma GCC visibility pop
