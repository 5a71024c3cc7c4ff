/* An allocator under a framework: moonpool_set_host and the streams that it declares. */
#include "spec/support/bed.h"

static testbed bed;
static void *spare;
static int collections;

static void free_spare(int device) {
  OK(moonpool_free(bed.allocator, spare));
  spare = NULL;
}

static void count_collection(int device, size_t size) { collections++; }

static void open_under(moonpool_host host, int lasting_streams) {
  bed = open_bed((mp_fake_options){.unseen_captures = host.unseen_captures}, "default");
  host.struct_size = sizeof host;
  OK(moonpool_set_host(bed.allocator, &host));
  for (int n = 1; n <= lasting_streams; n++)
    OK(moonpool_declare_stream(bed.allocator, 0, STREAM(n), MOONPOOL_STREAM_LASTS));
}

static void cache_on(int stream, size_t size) {
  OK(moonpool_free(bed.allocator, must_alloc(bed.allocator, 0, size, STREAM(stream))));
}

static size_t reserved(void) { return (size_t)stats_of(bed.allocator, 0).reserved_bytes.all.current; }
static uint64_t context_events(void) { return mp_fake_read(bed.fake, 0).calls[MP_CALL_RECORD_ALL]; }

CASE("a host is set once, before any device is used") {
  open_under((moonpool_host){0}, 0);
  EXPECT(moonpool_set_host(bed.allocator, &(moonpool_host){sizeof(moonpool_host)}) == MOONPOOL_ERROR_MISUSE);
  close_bed(bed);
  bed = open_bed((mp_fake_options){0}, "default");
  cache_on(0, MIB);
  EXPECT(moonpool_set_host(bed.allocator, &(moonpool_host){sizeof(moonpool_host)}) == MOONPOOL_ERROR_MISUSE);
  close_bed(bed);
}

CASE("what the host frees at a miss serves the request") {
  open_under((moonpool_host){.on_miss = free_spare}, 0);
  void *first = spare = must_alloc(bed.allocator, 0, 100 * MIB, NULL);
  EXPECT(must_alloc(bed.allocator, 0, 100 * MIB, NULL) == first && reserved() == 100 * MIB);
  close_bed(bed);
}

CASE("garbage is collected once for an OOM, and not during a capture") {
  open_under((moonpool_host){.collect_garbage = count_collection}, 0);
  void *address = must_alloc(bed.allocator, 0, 600 * MIB, NULL);
  EXPECT(moonpool_alloc(bed.allocator, 0, 600 * MIB, NULL, &address) == MOONPOOL_ERROR_OOM && collections == 1);
  OK(moonpool_capture_begin(bed.allocator, 0));
  EXPECT(moonpool_alloc(bed.allocator, 0, 600 * MIB, NULL, &address) == MOONPOOL_ERROR_OOM && collections == 1);
  OK(moonpool_capture_end(bed.allocator, 0));
  close_bed(bed);
}

CASE("streams that last share their memory with no event on the context") {
  open_under((moonpool_host){.unseen_captures = 1}, 3);
  for (int stream = 1; stream <= 3; stream++) cache_on(stream, 200 * MIB);
  OK(moonpool_step(bed.allocator));
  EXPECT(reserved() == 200 * MIB && context_events() == 0);
  close_bed(bed);
}

CASE("a stream that may not last lends its memory only under pressure") {
  open_under((moonpool_host){.unseen_captures = 1}, 1);
  cache_on(2, 500 * MIB);
  mp_fake_destroy_stream(bed.fake, 0, (uintptr_t)STREAM(2));
  must_alloc(bed.allocator, 0, 500 * MIB, STREAM(1));
  EXPECT(reserved() == 1000 * MIB && context_events() == 0);
  must_alloc(bed.allocator, 0, 500 * MIB, STREAM(1));
  EXPECT(reserved() == 1000 * MIB && context_events() > 0);
  close_bed(bed);
}

CASE("nothing is lent while any stream that lasts is busy, or being captured") {
  open_under((moonpool_host){.unseen_captures = 1}, 3);
  cache_on(1, 200 * MIB);
  mp_fake_begin_capture(bed.fake, 0, (uintptr_t)STREAM(3));
  must_alloc(bed.allocator, 0, 200 * MIB, STREAM(2));
  EXPECT(mp_fake_end_capture(bed.fake, 0, (uintptr_t)STREAM(3)) && reserved() == 400 * MIB);
  mp_fake_stall(bed.fake, 0, (uintptr_t)STREAM(3), true);
  must_alloc(bed.allocator, 0, 200 * MIB, STREAM(2));
  EXPECT(reserved() == 600 * MIB);
  mp_fake_stall(bed.fake, 0, (uintptr_t)STREAM(3), false);
  must_alloc(bed.allocator, 0, 200 * MIB, STREAM(2));
  EXPECT(reserved() == 600 * MIB);
  close_bed(bed);
}

CASE("a stream whose handle varies is not fenced by that handle") {
  open_under((moonpool_host){.unseen_captures = 1}, 2);
  OK(moonpool_declare_stream(bed.allocator, 0, STREAM(1), MOONPOOL_STREAM_VARIES));
  cache_on(1, 200 * MIB);
  cache_on(2, 200 * MIB);
  EXPECT(reserved() == 400 * MIB);
  close_bed(bed);
}

CASE("a stream that is declared as captured before its first request lends nothing") {
  open_under((moonpool_host){0}, 0);
  OK(moonpool_declare_stream(bed.allocator, 0, STREAM(1), MOONPOOL_STREAM_CAPTURED));
  cache_on(1, 200 * MIB);
  cache_on(2, 200 * MIB);
  EXPECT(reserved() == 400 * MIB);
  close_bed(bed);
}

CASE("a stream keeps its memory once it frees a block that was live in a capture, until the cache is emptied") {
  for (int made_in_capture = 0; made_in_capture <= 1; made_in_capture++) {
    bed = open_bed((mp_fake_options){0}, "default");
    cache_on(1, 200 * MIB);
    void *scratch = made_in_capture ? NULL : must_alloc(bed.allocator, 0, 200 * MIB, STREAM(1));
    OK(moonpool_capture_begin(bed.allocator, 0));
    if (made_in_capture) scratch = must_alloc(bed.allocator, 0, 200 * MIB, STREAM(1));
    OK(moonpool_capture_end(bed.allocator, 0) || moonpool_free(bed.allocator, scratch));
    cache_on(2, 200 * MIB);
    EXPECT(reserved() == 400 * MIB);
    OK(moonpool_empty_cache(bed.allocator, 0));
    EXPECT(reserved() == 0);
    close_bed(bed);
  }
}

CASE("two streams that each serve a graph do not get each other's bytes when the cache is emptied") {
  bed = open_bed((mp_fake_options){0}, "default:page=20MiB");
  void *first = must_alloc(bed.allocator, 0, 4 * MIB, STREAM(1)),
       *second = must_alloc(bed.allocator, 0, 4 * MIB, STREAM(2));
  void *pin = must_alloc(bed.allocator, 0, 4 * MIB, STREAM(2));
  EXPECT(second == (char *)first + 4 * MIB);
  OK(moonpool_capture_begin(bed.allocator, 0) || moonpool_capture_end(bed.allocator, 0));
  OK(moonpool_free(bed.allocator, first) || moonpool_free(bed.allocator, second) ||
     moonpool_empty_cache(bed.allocator, 0));
  EXPECT(must_alloc(bed.allocator, 0, 4 * MIB, STREAM(2)) == second);
  OK(moonpool_free(bed.allocator, second) || moonpool_free(bed.allocator, pin) ||
     moonpool_empty_cache(bed.allocator, 0));
  EXPECT(reserved() == 0);
  close_bed(bed);
}

CASE("a block that is made during a peer's capture stays with its stream") {
  bed = open_bed((mp_fake_options){.devices = 2}, "default");
  cache_on(1, 200 * MIB);
  OK(moonpool_enable_peer(bed.allocator, 0, 1) || moonpool_capture_begin(bed.allocator, 1));
  cache_on(1, 200 * MIB);
  OK(moonpool_capture_end(bed.allocator, 1));
  cache_on(2, 200 * MIB);
  EXPECT(reserved() == 400 * MIB);
  close_bed(bed);
}

CASE("a stream fence whose event fails is made again") {
  open_under((moonpool_host){.unseen_captures = 1}, 2);
  cache_on(1, 200 * MIB);
  mp_fake_fail(bed.fake, MP_CALL_QUERY, MP_DRIVER_FAILED, 0, 1);
  must_alloc(bed.allocator, 0, 200 * MIB, STREAM(2));
  uint64_t queries = mp_fake_read(bed.fake, 0).calls[MP_CALL_QUERY];
  must_alloc(bed.allocator, 0, 200 * MIB, STREAM(2));
  EXPECT(reserved() == 400 * MIB && mp_fake_read(bed.fake, 0).calls[MP_CALL_QUERY] == queries + 2);
  close_bed(bed);
}

static void count_miss(int device) { collections++; }

CASE("a stream's first request is a miss for the host, even if common blocks could serve it") {
  open_under((moonpool_host){.on_miss = count_miss, .unseen_captures = 1}, 2);
  cache_on(1, 200 * MIB);
  must_alloc(bed.allocator, 0, 20 * MIB, STREAM(2));
  must_alloc(bed.allocator, 0, 20 * MIB, STREAM(2));
  EXPECT(collections == 2);
  must_alloc(bed.allocator, 0, 20 * MIB, STREAM(3));
  EXPECT(collections == 3 && reserved() == 200 * MIB);
  close_bed(bed);
}

CASE("a block that a stream fence has made common is released only after a fence on the context") {
  open_under((moonpool_host){.unseen_captures = 1}, 2);
  cache_on(1, 200 * MIB);
  must_alloc(bed.allocator, 0, 20 * MIB, STREAM(2));
  EXPECT(context_events() == 0);
  OK(moonpool_empty_cache(bed.allocator, 0));
  EXPECT(reserved() == 20 * MIB && context_events() == 1);
  close_bed(bed);
}

/* Eight streams each fetch a layer's weights in turn, while another works on temporaries. */
static void offload_pass(void) {
  static const size_t weights_mib[] = {172, 64, 172, 64, 64, 172}, temporaries_mib[] = {256, 688, 128, 1024, 256};
  void *kept[16], *weights[MP_COUNT(weights_mib)];
  for (size_t layer = 0; layer < MP_COUNT(kept); layer++) {
    for (size_t i = 0; i < MP_COUNT(weights); i++)
      weights[i] = must_alloc(bed.allocator, 0, weights_mib[i] * MIB, STREAM(2 + layer % 8));
    kept[layer] = must_alloc(bed.allocator, 0, 96 * MIB, STREAM(1));
    for (size_t i = 0; i < MP_COUNT(temporaries_mib); i++) cache_on(1, temporaries_mib[i] * MIB);
    for (size_t i = 0; i < MP_COUNT(weights); i++) OK(moonpool_free(bed.allocator, weights[i]));
  }
  for (size_t layer = 0; layer < MP_COUNT(kept); layer++) OK(moonpool_free(bed.allocator, kept[layer]));
}

CASE("a job whose streams take turns comes to repeat its layout, and maps nothing more") {
  bed = open_bed((mp_fake_options){.capacity_bytes = 20000 * MIB, .unseen_captures = true}, "default");
  OK(moonpool_set_host(bed.allocator, &(moonpool_host){sizeof(moonpool_host), .unseen_captures = 1}));
  for (int n = 1; n <= 9; n++) OK(moonpool_declare_stream(bed.allocator, 0, STREAM(n), MOONPOOL_STREAM_LASTS));
  for (int pass = 0; pass < 5; pass++) offload_pass();
  int64_t calls = stats_of(bed.allocator, 0).driver_calls;
  for (int pass = 0; pass < 100; pass++) offload_pass();
  EXPECT(stats_of(bed.allocator, 0).driver_calls == calls && reserved() <= (16 * 96 + 708 + 1024) * MIB * 11 / 10);
  close_bed(bed);
}

CASE("the ends of turns cost ever fewer queries while the GPU is behind") {
  open_under((moonpool_host){.unseen_captures = 1}, 2);
  mp_fake_stall(bed.fake, 0, (uintptr_t)STREAM(1), true);
  for (int turn = 0; turn < 1000; turn++) cache_on(1 + turn % 2, 200 * MIB);
  EXPECT(reserved() == 400 * MIB && mp_fake_read(bed.fake, 0).calls[MP_CALL_QUERY] <= 2 * 10); /* log2(1000) fences */
  mp_fake_stall(bed.fake, 0, (uintptr_t)STREAM(1), false);
  close_bed(bed);
}

CASE("the ends of turns cost ever fewer fences while the other stream has only parts of plain segments") {
  open_under((moonpool_host){.unseen_captures = 1}, 2);
  OK(moonpool_require_plain(bed.allocator, 1));
  must_alloc(bed.allocator, 0, 2 * MIB, STREAM(1));
  for (int turn = 0; turn < 1000; turn++) cache_on(2, 200 * MIB);
  EXPECT(mp_fake_read(bed.fake, 0).calls[MP_CALL_QUERY] <= 2 * 10); /* log2(1000) fences, on two streams */
  close_bed(bed);
}
