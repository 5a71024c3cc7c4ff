/* How a host gives values to the fake GPU's memory, which otherwise reads as zeros.
 *
 * The fake runs no kernel, so only a host that knows what its kernels do can say what memory holds. Copies and
 * collectives then ask that host. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/* What a value rests on. All but the first are guesses, and a value that rests on several takes the last. */
typedef enum {
  FAKE_CUDA_DATA,      /* the job's own data */
  FAKE_CUDA_WEIGHTS,   /* a stand-in for what a layer computes */
  FAKE_CUDA_THRESHOLD, /* a comparison of stand-ins */
  FAKE_CUDA_CUTOFF,    /* one with a number of the job's own, which any share of them might pass */
  FAKE_CUDA_CHOICE,    /* the places of the largest stand-ins */
  FAKE_CUDA_SIZE,      /* data that was too large to keep */
  FAKE_CUDA_KERNEL     /* a kernel that the host cannot follow */
} fake_cuda_basis;

/* NCCL's number for the type of some items, or this one. */
enum { FAKE_CUDA_BYTES = 1 };

typedef struct {
  /* Whether this thread is in an operation whose result the host will work out, so that its copies need not be told. */
  bool (*is_following)(void);
  /* Serves a copy to the host. After false, the fake writes zeros. */
  bool (*copy_to_host)(uintptr_t address, void *bytes, size_t size);
  /* With NULL for `bytes`, these two deal only with the basis. */
  fake_cuda_basis (*load)(uintptr_t address, void *bytes, size_t size, int type);
  void (*store)(uintptr_t address, const void *bytes, size_t size, int type, fake_cuda_basis basis);
  /* The entries in the product of sparse matrices that this thread is working out, or -1 if they are not known. */
  int64_t (*product_entries)(void);
} fake_cuda_values;

/* The table must last. Returns false, and never calls it, if devices are backed by real bytes. */
bool fake_cuda_set_values(const fake_cuda_values *values);

/* The number of kernels that this thread has launched or captured. */
uint64_t fake_cuda_launches(void);

bool fake_cuda_is_capturing(void *stream);

/* Adds a call of `replay` to the stream's capture, as no node of the graph. `release` follows when the graph is gone.
 */
void fake_cuda_capture_call(void *stream, void (*replay)(void *), void (*release)(void *), void *argument);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
