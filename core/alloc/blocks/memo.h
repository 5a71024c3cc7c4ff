/* Remembered answers of `round` and `split`, so that a known request never enters the policy. */
#pragma once

#include "alloc/base/request.h"

typedef struct {
  size_t size;
  uintptr_t stream;
  uint64_t pool;
  uint32_t labels; /* see policy/labels.h */
} __attribute__((packed, aligned(4))) mp_request_key;

/* In a key's pool: the hot path does not find such a recipe, and the slow path tries host pages first. */
#define MP_PREFERS_HOST (1ULL << 63)

/* How to serve one kind of request. It fills a cache line. */
typedef struct {
  mp_request_key key;
  uint32_t size_class;
  struct mp_heap *heap; /* NULL in an empty slot */
  size_t rounded, max_block, min_remainder;
} mp_recipe;

typedef struct {
  mp_recipe *slots;
  size_t mask, count;
} mp_memo;

/* The slot that has this key, or the empty one where it belongs. */
MP_HOT mp_recipe *mp_memo_slot(const mp_memo *memo, mp_request_key key) {
  for (size_t at = (key.size + key.stream + ((key.pool + key.labels) << 20)) * MP_GOLDEN_RATIO >> 44;; at++) {
    mp_recipe *slot = &memo->slots[at & memo->mask];
    bool same = slot->key.size == key.size && slot->key.stream == key.stream && slot->key.pool == key.pool &&
                slot->key.labels == key.labels;
    if (MP_LIKELY(same) || !slot->heap) return slot;
  }
}

bool mp_memo_init(mp_memo *memo);
void mp_memo_destroy(mp_memo *memo);
void mp_memo_clear(mp_memo *memo);
void mp_memo_put(mp_memo *memo, const mp_recipe *recipe);
