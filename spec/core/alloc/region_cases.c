/* Regions and host pages, among threads. */
#include "spec/support/bed.h"

enum { WORKERS = 3, ROUNDS = 400, HELD = 4 };

typedef struct {
  testbed bed;
  atomic_int started, running;
} shared_job;

/* The first stays outside the region. Each asks for more than its share of the card. */
static void *work(void *argument) {
  shared_job *job = argument;
  moonpool *allocator = job->bed.allocator;
  int number = job->started++;
  void *held[HELD] = {0};
  for (int round = 0; round < ROUNDS; round++) {
    OK(moonpool_free(allocator, held[round % HELD]));
    if (number) OK(moonpool_region_begin(allocator, "engine"));
    size_t size = round % 5 ? (size_t)(1 + round * 7 % 40) * MIB : 4096;
    int status = moonpool_alloc(allocator, round % 2, size, STREAM(number), &held[round % HELD]);
    EXPECT(!status || (number && status == MOONPOOL_ERROR_MISUSE && strstr(moonpool_last_error(), "is asleep")));
    if (number) OK(moonpool_region_end(allocator));
    if (round % 16 == 0) OK(number ? moonpool_empty_cache(allocator, round / 16 % 2) : moonpool_step(allocator));
  }
  for (int at = 0; at < HELD; at++) OK(moonpool_free(allocator, held[at]));
  job->running--;
  return NULL;
}

CASE("threads allocate, free and spill while a region sleeps and wakes") {
  shared_job job = {open_bed((mp_fake_options){.devices = 2, .capacity_bytes = 80 * MIB}, "spill"), .running = WORKERS};
  moonpool *allocator = job.bed.allocator;
  OK(moonpool_region_begin(allocator, "engine"));
  char *kept = must_alloc(allocator, 0, 2 * MIB, NULL), mark[5] = "";
  OK(moonpool_region_end(allocator));
  mp_fake_write(job.bed.fake, (uintptr_t)kept, "kept", sizeof mark);
  pthread_t threads[WORKERS];
  for (int at = 0; at < WORKERS; at++) EXPECT(!pthread_create(&threads[at], NULL, work, &job));
  while (job.running) {
    OK(moonpool_sleep(allocator, "engine", true));
    int status = moonpool_wake(allocator, "engine");
    EXPECT(!status || status == MOONPOOL_ERROR_OOM);
    OK(moonpool_check(allocator));
    mp_sleep_us(500);
  }
  for (int at = 0; at < WORKERS; at++) EXPECT(!pthread_join(threads[at], NULL));
  OK(moonpool_wake(allocator, "engine"));
  mp_fake_read_back(job.bed.fake, (uintptr_t)kept, mark, sizeof mark);
  EXPECT(!strcmp(mark, "kept"));
  close_bed(job.bed);
}

static void *end_inside_a_region(void *allocator) {
  OK(moonpool_region_begin(allocator, "outer"));
  OK(moonpool_region_begin(allocator, "inner"));
  return NULL;
}

CASE("a thread that ends inside regions leaves the others' requests outside them") {
  testbed bed = open_bed((mp_fake_options){0}, "default");
  pthread_t thread;
  EXPECT(!pthread_create(&thread, NULL, end_inside_a_region, bed.allocator) && !pthread_join(thread, NULL));
  must_alloc(bed.allocator, 0, 20 * MIB, NULL);
  OK(moonpool_sleep(bed.allocator, "inner", false));
  EXPECT(stats_of(bed.allocator, 0).asleep_bytes == 0);
  close_bed(bed);
}

CASE("a region with no name takes requests out of regions and routes") {
  testbed bed = open_bed((mp_fake_options){0}, "default");
  OK(moonpool_region_begin(bed.allocator, "engine"));
  OK(moonpool_pool_retain(bed.allocator, 0, 7));
  OK(moonpool_route_begin(bed.allocator, 0, 7, NULL, NULL));
  OK(moonpool_region_begin(bed.allocator, NULL));
  moonpool_block block = {sizeof block};
  OK(moonpool_find_block(bed.allocator, must_alloc(bed.allocator, 0, 40 * MIB, NULL), &block));
  OK(moonpool_region_end(bed.allocator));
  must_alloc(bed.allocator, 0, 20 * MIB, NULL);
  OK(moonpool_sleep(bed.allocator, "engine", false));
  EXPECT(block.pool == 0 && stats_of(bed.allocator, 0).asleep_bytes == (int64_t)(20 * MIB));
  close_bed(bed);
}
