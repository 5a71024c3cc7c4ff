/* The index of idle blocks: exact best fit, by size and then address. In a private pool the older segment
 * comes before the lower address, so that ranks which make the same requests get the same layout.
 *
 * A bitmap finds the first size class that has a block, and each class is a treap, so a million blocks of one size cost
 * a logarithm. Most classes have one block or none, and those cases are inline. */
#pragma once

#include "alloc/base/block.h"

enum { MP_CLASS_BITS = 5, MP_CLASS_WORDS = 18, MP_CLASSES = MP_CLASS_WORDS * 64 };

/* The idle block at a growing segment's open end has this class whatever its size, and so is taken last. */
enum { MP_OPEN_CLASS = MP_CLASSES - 2 };

/* Best fit takes a class's first block, which tends to come back soon. So a new first block goes on top of its treap,
 * with a priority from a band above the random ones. The band's width bounds the depth that this adds. */
#define MP_TOP_BAND (UINT32_MAX - 16)

typedef struct {
  uint64_t used_words, used[MP_CLASS_WORDS];
  mp_block none; /* stands for a missing root or child, and sorts last */
  mp_block *roots[MP_CLASSES];
} mp_index;

void mp_index_init(mp_index *index);

/* 32 classes to each power of two. */
MP_HOT unsigned mp_size_class(size_t size) {
  size_t units = size / MP_BLOCK_UNIT;
  unsigned shift = (63 ^ (unsigned)__builtin_clzll(units | 1 << MP_CLASS_BITS)) - MP_CLASS_BITS;
  return (shift << MP_CLASS_BITS) + (unsigned)(units >> shift);
}

MP_HOT unsigned mp_class_of(const mp_block *block) {
  unsigned by_size = mp_size_class(block->size), if_open = MP_OPEN_CLASS * (block->next->state == MP_OPEN_EDGE);
  return by_size > if_open ? by_size : if_open;
}

/* A size leaves the top 16 bits and the low 9 free, which is room for a serial. */
enum { MP_SERIALS = 1 << 25 };

MP_HOT unsigned __int128 mp_sort_key(const mp_block *block) {
  return (unsigned __int128)(block->size << 16 | block->serial) << 64 | block->address;
}

MP_HOT bool mp_sorts_before(const mp_block *a, const mp_block *b) { return mp_sort_key(a) < mp_sort_key(b); }

/* The first class from this one on that has a block, or MP_CLASSES. */
MP_HOT unsigned mp_first_used_class(const mp_index *index, unsigned size_class) {
  unsigned word = size_class / 64;
  uint64_t mask = ~0ULL << size_class % 64;
  uint64_t words = index->used_words >> word & (~1ULL | ((index->used[word] & mask) != 0));
  if (MP_UNLIKELY(!words)) return MP_CLASSES;
  word += (unsigned)__builtin_ctzll(words);
  return word * 64 + (unsigned)__builtin_ctzll(index->used[word] & (mask | ((words & 1) - 1)));
}

MP_HOT mp_block *mp_index_best_fit(const mp_index *index, size_t size, unsigned size_class) {
  for (;; size_class++) { /* Only the request's own class and the open end can have blocks that are too small. */
    size_class = mp_first_used_class(index, size_class);
    if (MP_UNLIKELY(size_class == MP_CLASSES)) return NULL;
    mp_block *node = index->roots[size_class], *best = NULL;
    if (MP_LIKELY((node->size >= size) & (node->left == &index->none))) return node;
    do {
      bool fits = node->size >= size;
      best = fits ? node : best;
      node = fits ? node->left : node->right;
    } while (node != &index->none);
    if (best) return best;
  }
}

/* Whether best fit would prefer one of this index's blocks to `other`, which is in another. */
MP_HOT bool mp_index_has_closer_fit(const mp_index *index, size_t size, unsigned size_class, const mp_block *other) {
  const mp_block *best = mp_index_best_fit(index, size, size_class);
  if (!best) return false;
  return best->size_class == other->size_class ? mp_sorts_before(best, other) : best->size_class < other->size_class;
}

void mp_treap_insert(mp_index *index, mp_block **root, mp_block *block);
void mp_treap_remove(mp_index *index, mp_block *block);

MP_HOT void mp_index_insert(mp_index *index, mp_block *block) {
  unsigned size_class = mp_class_of(block);
  mp_block **link = &index->roots[size_class], *root = *link;
  block->size_class = (uint16_t)size_class;
  if (root == &index->none) {
    block->priority = MP_TOP_BAND + 1;
    index->used[size_class / 64] |= 1ULL << size_class % 64;
    index->used_words |= 1ULL << size_class / 64;
  } else if (MP_LIKELY(mp_sorts_before(block, root) & (root->left == &index->none) & (root->priority != UINT32_MAX))) {
    block->priority = (root->priority > MP_TOP_BAND ? root->priority : MP_TOP_BAND) + 1;
    root->link = &block->right;
  } else {
    mp_treap_insert(index, link, block);
    return;
  }
  block->left = &index->none;
  block->right = root;
  block->link = link;
  *link = block;
}

MP_HOT void mp_index_remove(mp_index *index, mp_block *block) {
  if (MP_UNLIKELY(block->left != &index->none)) {
    mp_treap_remove(index, block);
    return;
  }
  *block->link = block->right;
  block->right->link = block->link;
  unsigned size_class = block->size_class, word = size_class / 64;
  index->used[word] &= ~((uint64_t)(index->roots[size_class] == &index->none) << size_class % 64);
  index->used_words &= ~((uint64_t)!index->used[word] << word);
}

size_t mp_index_largest(const mp_index *index);

/* The block that holds all of these bytes, or NULL. Only those that are large enough are looked at. */
mp_block *mp_index_find(const mp_index *index, mp_extent bytes);

/* A list that keeps its room from one use to the next. */
typedef struct {
  mp_block **items;
  size_t count, room;
} mp_block_list;

/* Lists the blocks of at least this size in the index's order, or as many as there is host memory for. */
void mp_index_list(const mp_index *index, size_t size, mp_block_list *list);
