/* What each process of a job holds on each card, so that they compete for memory as they do on a real machine.
 *
 * A card is named by its place among the installed ones. A process without MOONPOOL_FAKE_JOB has cards of its own. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { MOST_HOLDERS = 512 };

typedef struct {
  unsigned process;
  uint64_t bytes;
} holder;

/* Gives this process a row, which goes when the process does. If that fails, it says why and returns false. */
bool join_ledger(uint64_t job, uint64_t machine);
/* Says what this process holds on a card from now on, and returns what the others hold there. */
size_t post_to_ledger(int card, size_t own_bytes);
/* Lists the other processes that hold memory on a card, and returns their number. It needs no row. */
size_t read_ledger(uint64_t job, uint64_t machine, int card, holder others[MOST_HOLDERS]);
