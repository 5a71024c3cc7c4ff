/* Each check of the fake GPU fires. */
#include <sys/wait.h>
#include <unistd.h>

#include "spec/support/bed.h"

enum { A = 0x1000, B = 0x2000 };

static mp_fake *fake;
static mp_driver *driver;
static uintptr_t segment;
static void *event;

static void begin(void) {
  fake = mp_fake_create(&(mp_fake_options){.devices = 2, .capacity_bytes = 64 * MIB});
  driver = mp_fake_driver(fake);
  OK(driver->alloc(driver, 0, 4 * MIB, &segment));
  OK(driver->event_create(driver, 0, &event));
}

static mp_outcome query(void) { return driver->wait(driver, 0, event, 0); }

CASE("the fake hands out addresses first fit, ascending, in units of 2 MiB, up to its capacity") {
  begin();
  uintptr_t second, third, again;
  OK(driver->alloc(driver, 0, 1, &second));
  OK(driver->alloc(driver, 0, 3 * MIB, &third));
  EXPECT(second == segment + 4 * MIB && third == second + 2 * MIB);
  OK(driver->free(driver, 0, segment));
  OK(driver->alloc(driver, 0, 2 * MIB, &again));
  EXPECT(again == segment);
  EXPECT(driver->alloc(driver, 0, 56 * MIB + 1, &again) == MP_DRIVER_NO_MEMORY);
  OK(driver->alloc(driver, 0, 56 * MIB, &again));
  expect_no_violation(fake);
}

CASE("the fake reports memory that is released under outstanding work") {
  begin();
  mp_fake_stall(fake, 0, A, true);
  mp_fake_launch(fake, 0, A, segment + MIB, 512);
  driver->free(driver, 0, segment);
  EXPECT(reported(fake, "is released while stream 4096 has work on it"));
}

CASE("the fake reports memory that is released under another device's work") {
  begin();
  mp_fake_stall(fake, 1, A, true);
  mp_fake_launch(fake, 1, A, segment, 512);
  driver->free(driver, 0, segment);
  EXPECT(reported(fake, "has work on it"));
}

CASE("the fake reports memory that is handed to another stream under outstanding work, and no other") {
  begin();
  mp_fake_set_lag(fake, 0, A, 5);
  mp_fake_launch(fake, 0, A, segment, 1024);
  mp_fake_claim(fake, 0, A, segment, 512);
  mp_fake_claim(fake, 0, B, segment + 1024, 512);
  expect_no_violation(fake);
  mp_fake_claim(fake, 0, B, segment + 512, 512);
  EXPECT(reported(fake, "is handed to stream 8192 while stream 4096 has work on it"));
}

CASE("the fake reports bytes with two owners, with no backing, or released with an owner") {
  begin();
  mp_fake_claim(fake, 0, A, segment, 1024);
  mp_fake_claim(fake, 0, A, segment + 1023, 1);
  EXPECT(reported(fake, "overlaps live block"));
  mp_fake_claim(fake, 0, A, segment + 4 * MIB - 1, 2);
  EXPECT(reported(fake, "is not memory of device 0"));
  mp_fake_claim(fake, 1, A, segment + MIB, 1);
  EXPECT(reported(fake, "is not memory of device 1"));
  driver->free(driver, 0, segment);
  EXPECT(reported(fake, "with a live block in it"));
  mp_fake_launch(fake, 0, A, segment, 1);
  EXPECT(reported(fake, "has no access"));
}

CASE("the fake refuses the arguments that the real driver does") {
  begin();
  uintptr_t address;
  EXPECT(driver->alloc(driver, 0, 0, &address) && reported(fake, "zero bytes"));
  EXPECT(driver->alloc(driver, 2, 1, &address) && reported(fake, "does not exist"));
  EXPECT(driver->free(driver, 0, segment + 512) && reported(fake, "is no segment"));
  EXPECT(driver->record(driver, 1, event, A) && reported(fake, "an event that device 1 does not have"));
  mp_fake_destroy_stream(fake, 0, A);
  EXPECT(driver->record(driver, 0, event, A) && reported(fake, "was destroyed"));
  OK(driver->event_destroy(driver, 0, event));
  EXPECT(query() && reported(fake, "does not have"));
  mp_fake_begin_capture(fake, 0, 0);
  EXPECT(reported(fake, "legacy stream"));
}

CASE("the fake spoils a capture for any call but growth") {
  begin();
  uintptr_t address;
  mp_fake_begin_capture(fake, 0, A);
  OK(driver->alloc(driver, 0, 1, &address));
  EXPECT(mp_fake_end_capture(fake, 0, A));
  mp_fake_begin_capture(fake, 0, A);
  EXPECT(driver->free(driver, 0, segment) && reported(fake, "free during a capture"));
  EXPECT(driver->record(driver, 0, event, B) && reported(fake, "record during a capture"));
  EXPECT(driver->record_all(driver, 0, event) && reported(fake, "record_all during a capture"));
  EXPECT(query() && reported(fake, "query during a capture"));
  EXPECT(driver->wait(driver, 0, event, MP_FOREVER) && reported(fake, "wait during a capture"));
  EXPECT(driver->synchronize(driver, 0) && reported(fake, "synchronize during a capture"));
  EXPECT(!mp_fake_end_capture(fake, 0, A));
}

CASE("the fake's events complete after the lag, and cover only earlier work") {
  begin();
  OK(query());
  mp_fake_set_lag(fake, 0, A, 2);
  mp_fake_launch(fake, 0, A, 0, 0);
  OK(driver->record(driver, 0, event, A));
  mp_fake_launch(fake, 0, A, 0, 0);
  EXPECT(query() == MP_DRIVER_NOT_READY);
  mp_fake_launch(fake, 0, B, 0, 0);
  OK(query());
  OK(driver->record_all(driver, 0, event));
  EXPECT(query() == MP_DRIVER_NOT_READY);
  OK(driver->wait(driver, 0, event, 1));
}

CASE("the fake reports a call that would hang") {
  begin();
  mp_fake_stall(fake, 0, A, true);
  OK(driver->record(driver, 0, event, A));
  EXPECT(driver->wait(driver, 0, event, 1000) == MP_DRIVER_NOT_READY);
  expect_no_violation(fake);
  EXPECT(driver->wait(driver, 0, event, MP_FOREVER) && reported(fake, "a wait hangs"));
  mp_fake_hold(fake, MP_CALL_QUERY, true);
  query();
  EXPECT(reported(fake, "query hangs"));
}

CASE("the fake fails the calls that it is told to, and a sticky failure lasts on its device") {
  begin();
  uintptr_t address;
  mp_fake_fail(fake, MP_CALL_ALLOC, MP_DRIVER_FAILED, 1, 1);
  OK(driver->alloc(driver, 0, 1, &address));
  EXPECT(driver->alloc(driver, 0, 1, &address) == MP_DRIVER_FAILED);
  OK(driver->alloc(driver, 0, 1, &address));
  mp_fake_fail(fake, MP_CALL_ANY, MP_DRIVER_STICKY, 0, 1);
  EXPECT(query() == MP_DRIVER_STICKY && driver->free(driver, 0, address) == MP_DRIVER_STICKY);
  OK(driver->alloc(driver, 1, 1, &address));
}

/* ---- Mapped memory ---- */

#define PAGE (2 * MIB)

static uintptr_t home, alias;
static uint64_t pages[2];

/* Two pages at home, and again in the other order. */
static void begin_mapped(void) {
  begin();
  OK(driver->reserve(driver, 0, 4 * PAGE, &home));
  OK(driver->reserve(driver, 0, 2 * PAGE, &alias));
  for (size_t i = 0; i < 2; i++) {
    OK(driver->page_create(driver, 0, PAGE, &pages[i]));
    OK(driver->map(driver, 0, home + i * PAGE, PAGE, pages[i]));
    OK(driver->map(driver, 0, alias + (1 - i) * PAGE, PAGE, pages[i]));
  }
  OK(driver->set_access(driver, 0, home, 2 * PAGE, 1));
  OK(driver->set_access(driver, 0, alias, 2 * PAGE, 1));
}

CASE("the fake enforces the driver's rules for mapping") {
  begin_mapped();
  uint64_t large;
  EXPECT(driver->page_create(driver, 0, MIB, &large) && reported(fake, "off the granularity"));
  OK(driver->page_create(driver, 0, 2 * PAGE, &large));
  EXPECT(driver->map(driver, 0, home + 2 * PAGE, PAGE, large) && reported(fake, "part of a page"));
  EXPECT(driver->map(driver, 0, home + PAGE, 2 * PAGE, large) && reported(fake, "over another mapping"));
  EXPECT(driver->map(driver, 0, home + 3 * PAGE, 2 * PAGE, large) && reported(fake, "outside a reservation"));
  EXPECT(driver->set_access(driver, 0, home, 3 * PAGE, 1) && reported(fake, "not whole mappings"));
  OK(driver->map(driver, 0, home + 2 * PAGE, 2 * PAGE, large));
  EXPECT(driver->unmap(driver, 0, home + 2 * PAGE, PAGE) && reported(fake, "not whole mappings"));
  EXPECT(driver->unreserve(driver, 0, home, PAGE) && reported(fake, "no whole reservation"));
  EXPECT(driver->unreserve(driver, 0, home, 4 * PAGE) && reported(fake, "that are mapped"));
  OK(driver->page_release(driver, 0, large));
  EXPECT(driver->page_release(driver, 0, large) && reported(fake, "was released"));
  EXPECT(driver->free(driver, 0, home) && reported(fake, "is no segment"));
  mp_fake_begin_capture(fake, 0, A);
  EXPECT(driver->unmap(driver, 0, home, PAGE) && reported(fake, "unmap during a capture"));
}

CASE("the fake gives a page's memory back only after all its mappings") {
  begin_mapped();
  OK(driver->page_release(driver, 0, pages[0]));
  OK(driver->unmap(driver, 0, home, 2 * PAGE));
  EXPECT(mp_fake_read(fake, 0).used_bytes == 4 * MIB + 2 * PAGE);
  OK(driver->unmap(driver, 0, alias + PAGE, PAGE));
  EXPECT(mp_fake_read(fake, 0).used_bytes == 4 * MIB + PAGE);
}

CASE("the fake checks access for each mapping and device") {
  begin_mapped();
  OK(driver->set_access(driver, 0, home, 2 * PAGE, 2));
  mp_fake_launch(fake, 1, A, home, 2 * PAGE);
  expect_no_violation(fake);
  mp_fake_launch(fake, 1, A, alias, 1);
  EXPECT(reported(fake, "to which device 1 has no access"));
  OK(driver->unmap(driver, 0, home, PAGE));
  OK(driver->map(driver, 0, home, PAGE, pages[0]));
  mp_fake_launch(fake, 0, A, home, 1);
  EXPECT(reported(fake, "to which device 0 has no access"));
}

CASE("the fake wants the CPU to have access to a block's host pages, and to no others") {
  begin_mapped();
  uint64_t on_host;
  OK(driver->host_page_create(driver, 0, PAGE, &on_host));
  OK(driver->map(driver, 0, home + 2 * PAGE, PAGE, on_host));
  OK(driver->set_access(driver, 0, home + 2 * PAGE, PAGE, 1));
  mp_fake_claim(fake, 0, A, home + PAGE, 2 * PAGE);
  EXPECT(reported(fake, "host pages that the CPU cannot use"));
  mp_fake_unclaim(fake, home + PAGE);
  EXPECT(driver->set_host_access(driver, 0, home + PAGE, 2 * PAGE) && reported(fake, "a page of the device"));
  OK(driver->set_host_access(driver, 0, home + 2 * PAGE, PAGE));
  mp_fake_claim(fake, 0, A, home + PAGE, 2 * PAGE);
  expect_no_violation(fake);
}

CASE("the fake tracks owners and contents by physical byte") {
  begin_mapped();
  char seen[3] = "";
  mp_fake_write(fake, alias + PAGE - 1, "ab", 2);
  mp_fake_read_back(fake, home + 2 * PAGE - 1, seen, 1);
  mp_fake_read_back(fake, home, seen + 1, 1);
  EXPECT(!strcmp(seen, "ab"));
  mp_fake_claim(fake, 0, A, alias, PAGE + 512);
  mp_fake_claim(fake, 0, A, home + 512, 512);
  expect_no_violation(fake);
  mp_fake_claim(fake, 0, A, home + 511, 1);
  EXPECT(reported(fake, "shares physical bytes with live block"));
}

CASE("the fake lets memory change stream only behind an event on the whole context") {
  begin_mapped();
  mp_fake_stall(fake, 0, A, true);
  mp_fake_launch(fake, 0, A, alias, 1024);
  OK(driver->record(driver, 0, event, 0x3000)); /* the owner's stream, while another one forgot record_stream */
  OK(driver->stream_wait(driver, 0, B, event));
  mp_fake_claim(fake, 0, B, home + PAGE, 512);
  EXPECT(reported(fake, "is handed to stream 8192 while stream 4096 has work on it"));
  OK(driver->record_all(driver, 0, event));
  OK(driver->stream_wait(driver, 0, B, event));
  mp_fake_claim(fake, 0, B, home + PAGE + 512, 512);
  expect_no_violation(fake);
  driver->unmap(driver, 0, alias, PAGE);
  EXPECT(reported(fake, "is unmapped while stream 4096 has work on it"));
}

CASE("the fake reports a graph whose address was unmapped, and mapped memory that is shared") {
  begin_mapped();
  mp_fake_begin_capture(fake, 0, A);
  mp_fake_launch(fake, 0, A, alias, 2 * PAGE);
  mp_fake_end_capture(fake, 0, A);
  mp_fake_launch_graph(fake, 0, A);
  mp_fake_share(fake, segment);
  expect_no_violation(fake);
  mp_fake_share(fake, home);
  EXPECT(reported(fake, "is in no plain segment"));
  OK(driver->unmap(driver, 0, alias + PAGE, PAGE));
  mp_fake_launch_graph(fake, 0, A);
  EXPECT(reported(fake, "which was unmapped after its capture"));
}

CASE("the fake lets a graph's addresses get other pages only if their block may sleep") {
  for (int may_sleep = 0; may_sleep < 2; may_sleep++) {
    begin_mapped();
    mp_fake_claim(fake, 0, A, home, PAGE);
    if (may_sleep) mp_fake_allow_sleep(fake, home);
    mp_fake_begin_capture(fake, 0, A);
    mp_fake_launch(fake, 0, A, home, PAGE);
    mp_fake_end_capture(fake, 0, A);
    mp_fake_unclaim(fake, home);
    uint64_t other;
    OK(driver->unmap(driver, 0, home, PAGE) || driver->page_create(driver, 0, PAGE, &other));
    OK(driver->map(driver, 0, home, PAGE, other) || driver->set_access(driver, 0, home, PAGE, 1));
    mp_fake_launch_graph(fake, 0, A);
    EXPECT(mp_fake_take_violations(fake, (char[1]){0}, 1) == !may_sleep);
    mp_fake_destroy(fake);
  }
}

CASE("the fake reports mapping on a device that cannot") {
  fake = mp_fake_create(&(mp_fake_options){.devices = 1, .no_mapping = true});
  EXPECT(mp_fake_driver(fake)->reserve(mp_fake_driver(fake), 0, PAGE, &home) && reported(fake, "cannot map memory"));
}

/* ---- Locks and processes ---- */

static bool always(void *unused) { return true; }

static void *grow(void *unused) {
  uintptr_t address;
  driver->alloc(driver, 0, 1, &address);
  return NULL;
}

CASE("the fake reports a call under a lock") {
  begin();
  mp_fake_watch_locks(fake, always, NULL);
  query();
  EXPECT(reported(fake, "query under a lock"));
}

CASE("the fake reports two threads that change one device's memory at once") {
  fake = mp_fake_create(&(mp_fake_options){.devices = 1, .capacity_bytes = 64 * MIB, .patience_us = 20000000});
  driver = mp_fake_driver(fake);
  pthread_t thread;
  mp_fake_hold(fake, MP_CALL_ALLOC, true);
  OK(pthread_create(&thread, NULL, grow, NULL));
  EXPECT(mp_fake_await_blocked(fake));
  driver->page_create(driver, 0, PAGE, pages);
  EXPECT(reported(fake, "while another thread is changing"));
  mp_fake_hold(fake, MP_CALL_ALLOC, false);
  OK(pthread_join(thread, NULL));
}

CASE("the fake reports a call from a forked child") {
  begin();
  pid_t child = fork();
  if (!child) _exit(!(query() && reported(fake, "in a forked child")));
  int status;
  EXPECT(waitpid(child, &status, 0) == child && status == 0);
}
