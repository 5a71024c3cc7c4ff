/* Device memory that is held outside the allocator, by name: "context", "NCCL", or a library's file. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define CONTEXT_PART "context"

/* Takes bytes of a device, with no address. False if it has too little free. CUDA must have started. */
bool charge(int device, const char *name, size_t bytes);
/* Gives back bytes that were charged under that name. */
void refund(int device, const char *name, size_t bytes);

typedef struct overhead_part overhead_part;

/* Memory that the thread makes between these two counts under the file of the code that called the fake, until it is
 * freed. It counts nowhere if the allocator is among the callers. */
overhead_part *begin_allocation(int device, bool is_page);
void end_allocation(overhead_part *part, int device, bool was_refused);

/* Whether a return address is in a shared library, other than the allocator and the fake. */
bool is_job_library(const void *caller);

#pragma GCC visibility push(default)

/* Gives a device's part at `index`: its name, its bytes now, its bytes when all parts together were highest, and how
 * often it was refused memory. Returns 0, or 1 if there is no such part. */
int fake_cuda_overhead(int device, int index, const char **name, uint64_t *bytes, uint64_t *bytes_at_peak,
                       uint64_t *refusals);

/* Returns a device's place among the installed cards, or -1, and gives three peaks. The first is how far its parts have
 * raised its peak above the allocator's, which is less than their own peak if that came at another time. The second is
 * of all that this process held there. The third has the other processes too, at the times when this one grew. */
int fake_cuda_peaks(int device, uint64_t *added_bytes, uint64_t *own_bytes, uint64_t *card_bytes);

/* The library that has made pages for the allocator there, or NULL. It may release them and make them again unseen, as
 * vLLM does to sleep. */
const char *fake_cuda_supplier(int device);

/* Tells `fit` that the job has asked how large its card is, and so may act otherwise on another. */
void fake_cuda_note_size_read(void);

#pragma GCC visibility pop
