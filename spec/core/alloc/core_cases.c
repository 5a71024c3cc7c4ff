/* The index, the checker, and the public functions' guards. */
#include <stdlib.h>

#include "alloc/blocks/blocks.h"
#include "alloc/serve/allocator.h"
#include "spec/support/bed.h"

static const mp_block *best_by_scan(const mp_block *blocks, size_t count, size_t size) {
  const mp_block *best = NULL;
  for (const mp_block *block = blocks; block < blocks + count; block++) {
    if (block->state != MP_IDLE || block->size < size) continue;
    if (!best || block->size < best->size || (block->size == best->size && block->address < best->address))
      best = block;
  }
  return best;
}

static mp_block edge = {.state = MP_EDGE};

static size_t random_size(uint64_t *seed) {
  size_t base = MP_BLOCK_UNIT << next_random(seed) % 4 * 12;
  return base * (1 + next_random(seed) % 3) + MP_BLOCK_UNIT * (next_random(seed) % 4);
}

CASE("the index finds the same block as a scan for the smallest fit and then the lowest address") {
  enum { COUNT = 600 };
  static mp_index index;
  static mp_block blocks[COUNT];
  mp_index_init(&index);
  uint64_t seed = 1;
  for (int round = 0; round < 200000; round++) {
    mp_block *block = &blocks[next_random(&seed) % COUNT];
    if (block->state == MP_IDLE) {
      mp_index_remove(&index, block);
      block->state = MP_LIVE;
    } else {
      *block = (mp_block){
          .address = (uintptr_t)(block - blocks), .size = random_size(&seed), .next = &edge, .state = MP_IDLE};
      mp_index_insert(&index, block);
    }
    size_t size = round % 100 ? random_size(&seed) : MP_SIZE_MAX;
    EXPECT(mp_index_best_fit(&index, size, mp_size_class(size)) == best_by_scan(blocks, COUNT, size));
  }
}

static size_t depth_of(const mp_index *index, const mp_block *block) {
  size_t depth = 1;
  for (const mp_block *node = index->roots[block->size_class]; node != block; depth++) {
    node = mp_sorts_before(block, node) ? node->left : node->right;
  }
  return depth;
}

CASE("the index stays logarithmic with a million blocks of one size, in either order") {
  enum { COUNT = 1000000, LOG2_COUNT = 20 };
  static mp_index index;
  static mp_block blocks[COUNT];
  for (int descending = 0; descending < 2; descending++) {
    mp_index_init(&index);
    for (size_t i = 0; i < COUNT; i++) {
      blocks[i] = (mp_block){.address = 1024 * (descending ? COUNT - i : i), .size = 512, .next = &edge};
      mp_index_insert(&index, &blocks[i]);
    }
    for (size_t i = 0; i < COUNT; i++) EXPECT(depth_of(&index, &blocks[i]) <= (size_t)4 * LOG2_COUNT);
  }
}

CASE("the checker finds each kind of damage") {
  testbed bed = open_bed((mp_fake_options){0}, NULL);
  void *first = must_alloc(bed.allocator, 0, 512, NULL);
  mp_device *device = mp_device_at(bed.allocator, 0);
  mp_block *live = *mp_find_live(&device->cache.table, (uintptr_t)first);
  EXPECT(live);
  mp_block *idle = live->next;
#define DAMAGE(place, value, words)                                                                          \
  do {                                                                                                       \
    __typeof__(place) kept = (place);                                                                        \
    (place) = (value);                                                                                       \
    EXPECT(moonpool_check(bed.allocator) == MOONPOOL_ERROR_CORRUPT && strstr(moonpool_last_error(), words)); \
    (place) = kept;                                                                                          \
    OK(moonpool_check(bed.allocator));                                                                       \
  } while (0)
  DAMAGE(live->size, 1024, "do not tile");
  DAMAGE(live->requested, 513, "smaller than its request");
  DAMAGE(live->state, MP_IDLE, "not merged");
  DAMAGE(idle->prev, idle, "neighbours disagree");
  DAMAGE(*mp_bucket(&device->cache.table, live->address), NULL, "cannot be found");
  DAMAGE(*idle->link, &live->heap->index.none, "cannot find an idle block");
  DAMAGE(live->heap->index.used_words, 0, "bitmap");
  DAMAGE(device->streams.pending_bytes, 512, "pending bytes");
  DAMAGE(device->cache.slow_path_reasons, 1, "hot path");
  DAMAGE(device->cache.ledger.stats.of[MP_SMALL].room[MP_ACTIVE], mp_amount_of(1, 0), "statistic");
  close_bed(bed);
}

CASE("bad arguments are misuse") {
  testbed bed = open_bed((mp_fake_options){0}, NULL);
  moonpool *allocator = bed.allocator;
  void *block = &bed;
  EXPECT(moonpool_alloc(NULL, 0, 1, NULL, &block) == MOONPOOL_ERROR_MISUSE && !block);
  EXPECT(moonpool_alloc(allocator, 0, 1, NULL, NULL) == MOONPOOL_ERROR_MISUSE);
  EXPECT(moonpool_alloc(allocator, -1, 1, NULL, &block) == MOONPOOL_ERROR_MISUSE);
  EXPECT(moonpool_alloc(allocator, 1000, 1, NULL, &block) == MOONPOOL_ERROR_MISUSE);
  EXPECT(moonpool_alloc(allocator, 0, SIZE_MAX, NULL, &block) == MOONPOOL_ERROR_OOM);
  EXPECT(moonpool_free(NULL, &bed) == MOONPOOL_ERROR_MISUSE);
  EXPECT(moonpool_step(NULL) == MOONPOOL_ERROR_MISUSE && moonpool_check(NULL) == MOONPOOL_ERROR_MISUSE);
  EXPECT(moonpool_load_policy(allocator, NULL) == MOONPOOL_ERROR_MISUSE);
  EXPECT(moonpool_get_stats(allocator, 0, NULL) == MOONPOOL_ERROR_MISUSE);
  EXPECT(moonpool_get_stats(allocator, 0, &(moonpool_stats){0}) == MOONPOOL_ERROR_MISUSE);
  EXPECT(moonpool_pending_bytes(allocator, 0, NULL, NULL) == MOONPOOL_ERROR_MISUSE);
  EXPECT(moonpool_set_limit_fraction(allocator, 0, strtod("nan", NULL)) == MOONPOOL_ERROR_MISUSE);
  close_bed(bed);
}

CASE("the counters are the statistics without the largest free block") {
  testbed bed = open_bed((mp_fake_options){0}, "pytorch");
  must_alloc(bed.allocator, 0, 3 * MIB, NULL);
  moonpool_stats stats = stats_of(bed.allocator, 0), counters = {sizeof counters};
  OK(moonpool_get_counters(bed.allocator, 0, &counters));
  EXPECT(stats.largest_free_block_bytes == 17 * MIB && counters.largest_free_block_bytes == 0);
  counters.largest_free_block_bytes = 17 * MIB;
  EXPECT(!memcmp(&stats, &counters, sizeof stats));
  close_bed(bed);
}

CASE("a peak that is taken begins again, whatever steps and resets came between") {
  testbed bed = open_bed((mp_fake_options){0}, NULL);
  size_t first, second;
  must_alloc(bed.allocator, 0, 20 * MIB, NULL);
  OK(moonpool_free(bed.allocator, must_alloc(bed.allocator, 0, 40 * MIB, NULL)));
  OK(moonpool_step(bed.allocator));
  OK(moonpool_reset_peak_stats(bed.allocator, 0));
  OK(moonpool_take_peak(bed.allocator, 0, &first));
  OK(moonpool_take_peak(bed.allocator, 0, &second));
  EXPECT(first == 60 * MIB && second == 20 * MIB && stats_of(bed.allocator, 0).max_live_bytes == 60 * MIB);
  close_bed(bed);
}

CASE("a cache hit on a known size calls neither the driver nor the policy") {
  testbed bed = open_bed((mp_fake_options){0}, "pytorch:roundup_power2_divisions=4");
  char before[1024], after[1024];
  OK(moonpool_free(bed.allocator, must_alloc(bed.allocator, 0, 3 * MIB, NULL)));
  mp_describe_script(bed.allocator, before, sizeof before);
  uint64_t calls = mp_fake_read(bed.fake, 0).calls[MP_CALL_ANY];
  for (int i = 0; i < 1000; i++) OK(moonpool_free(bed.allocator, must_alloc(bed.allocator, 0, 3 * MIB, NULL)));
  mp_describe_script(bed.allocator, after, sizeof after);
  EXPECT(strstr(before, "round\t1\n") && !strcmp(before, after));
  EXPECT(mp_fake_read(bed.fake, 0).calls[MP_CALL_ANY] == calls);
  close_bed(bed);
}

CASE("the memo stays bounded when sizes never repeat") {
  testbed bed = open_bed((mp_fake_options){0}, NULL);
  for (size_t size = 1; size < 300000; size++)
    OK(moonpool_free(bed.allocator, must_alloc(bed.allocator, 0, size, NULL)));
  EXPECT((mp_device_at(bed.allocator, 0)->cache.memo.mask + 1) * sizeof(mp_recipe) <= 4 * MIB);
  close_bed(bed);
}
