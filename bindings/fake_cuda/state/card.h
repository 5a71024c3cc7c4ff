/* The card that the devices claim to be. The table is in lua/moonpool/cards.lua, and the build turns it into C. */
#pragma once

#include <stddef.h>

typedef struct {
  const char *key, *name; /* as in "h100", and as CUDA reports it */
  size_t bytes, context_bytes;
  int capability; /* such as 86 for 8.6 */
  int processors, l2_bytes;
  int processor_threads, processor_blocks, processor_shared_bytes;
} card_facts;

/* The first is that of a size without a name. The last has no key. */
extern const card_facts known_cards[];

/* It does not start CUDA. Its bytes and its context's are those that the variables set. */
const card_facts *this_card(void);
