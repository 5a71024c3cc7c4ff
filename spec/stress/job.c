/* A job on the fake GPU that knows what each of its calls must do, and checks everything after each. */
#include "job.h"

#include <stdio.h>
#include <string.h>

#include "alloc/host.h"
#include "alloc/serve/allocator.h"
#include "faults.h"
#include "script/policy/snapshot.h"
#include "script/script.h"
#include "tools/fake/fake_state.h"
#include "trial.h"

#define HOST_SEGMENT_BYTES (64 * MP_MIB)

job_state job;

static const char *const region_names[] = {NULL, "weights", "cache"};

static void *handle_of(int stream) { return (void *)stream_handles[stream]; }

static int peer_of(int device) { return (device + 1) % job.device_count; }

bool job_lost_context(int device) { return job.fake->devices[device].lost; }

static moonpool_stats stats_of(int device) {
  moonpool_stats stats = {.struct_size = sizeof stats};
  if (mp_device_at(job.allocator, (unsigned)device)) moonpool_get_stats(job.allocator, device, &stats);
  return stats;
}

static size_t on_device(moonpool_stats stats) {
  return (size_t)(stats.reserved_bytes.all.current - stats.host_reserved_bytes - stats.asleep_bytes);
}

static bool is_any_asleep(void) { return job.is_asleep[1] || job.is_asleep[2]; }

/* ---- After each call ---- */

static void check_figures(int ordinal) {
  mp_device *device = mp_device_at(job.allocator, (unsigned)ordinal);
  if (!device) return;
  const job_device *own = &job.devices[ordinal];
  moonpool_stats stats = stats_of(ordinal);
  size_t reserved = (size_t)stats.reserved_bytes.all.current, held = job.fake->devices[ordinal].used_bytes;
  REQUIRE((size_t)stats.allocation.all.current == own->live_count, "the statistics miscount the job's blocks");
  REQUIRE((size_t)stats.allocated_bytes.all.current == own->live_bytes, "the statistics miscount the job's bytes");
  REQUIRE(own->tracked_bytes == reserved, "the tracker has not heard of every segment");
  pthread_mutex_t *lock = &device->slow_path.lock; /* Its own unlock would hand segments back to the host. */
  mp_mutex_lock(lock, MP_SLOW_PATH_LOCK);
  size_t leaving = mp_deferred_bytes(&device->backing);
  MP_EACH (segment, device->slow_path.returns) leaving += segment->edge.size;
  mp_mutex_unlock(lock, MP_SLOW_PATH_LOCK);
  for (int i = 0; i < HOST_SEGMENTS; i++) held += own->host_segments[i];
  REQUIRE(held == on_device(stats) + leaving, "the allocator holds other memory than it says");
  REQUIRE(is_any_asleep() || !stats.asleep_bytes, "bytes are asleep, and no region is");
  REQUIRE(stats.host_live_bytes <= stats.host_reserved_bytes, "more is live in host pages than they hold");
  for (const job_pool *pool = own->pools; pool <= &own->pools[POOLS]; pool++) {
    REQUIRE(!pool->graph_address || shadow_physical(pool->graph_address) == pool->graph_physical,
            "a graph's memory went while its pool was retained");
  }
}

static bool judge(int status, unsigned allowed) {
  if (status && !((allowed | job.excused) >> status & 1)) {
    char what[64];
    snprintf(what, sizeof what, "a call fails with error %d", status);
    trial_fail(what, moonpool_last_error());
  }
  REQUIRE(!status || moonpool_last_error()[0], "an error has no message");
  REQUIRE(status != MOONPOOL_ERROR_STICKY || job_lost_context(0) || job_lost_context(1), "no context was lost");
  return !status;
}

static void check(void) {
  int status = moonpool_check(job.allocator);
  if (status == MOONPOOL_ERROR_CORRUPT) trial_fail("moonpool_check fails", moonpool_last_error());
  judge(status, 0);
  for (int device = 0; device < job.device_count; device++) check_figures(device);
  trial_steps++;
}

bool job_did(int status, unsigned allowed) {
  judge(status, allowed);
  check();
  return !status;
}

/* ---- What the allocator and the fake call ---- */

static void on_violation(const char *rule, const char *text) { trial_fail("the fake device objects", text); }

static bool holds_lock(void *unused) { return job.allocator && mp_holds_inner_lock(job.allocator); }

/* There is no other thread to end a stall. */
static void on_wait(int64_t timeout_us) {
  if (timeout_us != MP_FOREVER && job.patience-- > 0) return;
  for (int device = 0; device < job.device_count; device++) {
    for (int stream = 0; stream < STREAMS; stream++) job_stall(device, stream, false);
  }
}

static void track(void *unused, const moonpool_event *event) {
  size_t *bytes = &job.devices[event->device].tracked_bytes;
  if (event->action == MOONPOOL_SEGMENT_ALLOC || event->action == MOONPOOL_SEGMENT_MAP) *bytes += event->size;
  if (event->action == MOONPOOL_SEGMENT_FREE || event->action == MOONPOOL_SEGMENT_UNMAP) *bytes -= event->size;
}

static void *give_segment(void *unused, int device, size_t size, void *stream) {
  job_device *own = &job.devices[device];
  for (size_t i = 0; size <= HOST_SEGMENT_BYTES && i < HOST_SEGMENTS; i++) {
    if (own->host_segments[i]) continue;
    own->host_segments[i] = size;
    return (void *)(own->host_arena + i * HOST_SEGMENT_BYTES);
  }
  return NULL;
}

static void take_segment(void *unused, int device, void *segment) {
  job_device *own = &job.devices[device];
  size_t at = ((uintptr_t)segment - own->host_arena) / HOST_SEGMENT_BYTES;
  REQUIRE(at < HOST_SEGMENTS && own->host_segments[at], "the host is given a segment that is not out");
  shadow_release((uintptr_t)segment, own->host_segments[at]);
  own->host_segments[at] = 0;
}

/* The last slots are the job's own cache. */
static void reclaim(void *unused, int device, size_t wanted_bytes) {
  for (int slot = SLOTS - 4; slot < SLOTS; slot++) job_free(slot);
}

static void hear(void *unused, const char *line) {
  if (strstr(line, "cannot") || strstr(line, "not written") || strstr(line, "failed") || strstr(line, "switched off"))
    job.complaints++;
}

/* ---- Blocks ---- */

int job_load(const char *policy, const char *out) {
  return mp_load_script(job.allocator,
                        &(mp_script_options){policy, .environment = (const char *[]){NULL}, out, .log = hear});
}

int job_load_with_large_pages(const char *policy) {
  char source[400];
  snprintf(source, sizeof source,
           "local mp = require('moonpool') return mp.policy { use = { mp.use('%s'), mp.use('default:page=20MiB') } }",
           policy);
  return mp_load_script(job.allocator, &(mp_script_options){"large_pages.lua", source, strlen(source),
                                                            (const char *[]){NULL}, "none", .log = hear});
}

static void check_peer_access(const job_block *block) {
  if (!block->address || !job.devices[block->device].serves_peer || job.is_asleep[block->region]) return;
  REQUIRE(mp_fake_can_access(job.fake, peer_of(block->device), (uintptr_t)block->address, block->size),
          "a peer cannot reach a block");
}

/* Only the allocator knows when a private pool was made, and so which region it joined. */
static int region_of(const moonpool_block *found) {
  mp_cache *cache = &job.allocator->devices[found->device]->cache;
  const mp_block *block = *mp_find_live(&cache->table, (uintptr_t)found->address);
  const mp_region *region = block ? block->heap->arena->region : NULL;
  job.has_plain_region |= region && !found->mapped;
  return region && found->mapped ? 1 + !strcmp(mp_label_name(job.allocator, region->label), region_names[2]) : 0;
}

static bool ends_on_host(const job_block *block) {
  return mp_fake_locate(job.fake, (uintptr_t)block->address + block->size - 1).on_host;
}

static moonpool_block adopt(int slot, int device, int stream, void *address, size_t size) {
  moonpool_block found = {.struct_size = sizeof found};
  REQUIRE(!moonpool_find_block(job.allocator, address, &found), "a new block cannot be found");
  REQUIRE((uintptr_t)address % 512 == 0 && found.requested == size && found.size >= size && found.device == device,
          "a block is not what was asked for");
  shadow_own(slot, device, stream, (uintptr_t)address, found.size);
  mp_fake_claim(job.fake, device, stream_handles[stream], (uintptr_t)address, found.size);
  mp_fake_launch(job.fake, device, stream_handles[stream], (uintptr_t)address, size);
  job.blocks[slot] = (job_block){address, found.size, device, stream, .region = region_of(&found)};
  if (job.blocks[slot].region) mp_fake_allow_sleep(job.fake, (uintptr_t)address);
  check_peer_access(&job.blocks[slot]);
  job.devices[device].live_count++;
  job.devices[device].live_bytes += found.size;
  job.digest = (job.digest ^ (uintptr_t)address) * MP_GOLDEN_RATIO + 1;
  return found;
}

static void check_placement(const moonpool_block *block, const job_block *kept) {
  job_device *own = &job.devices[block->device];
  REQUIRE(!job.is_asleep[kept->region], "a block is handed out in a region that is asleep");
  REQUIRE((own->route && !job.region) || !block->mapped || kept->region == job.region,
          "a block is in the wrong region");
  REQUIRE(!ends_on_host(kept) || !(block->pool || own->capturing), "a graph may get host pages");
  job.host_blocks += ends_on_host(kept);
  REQUIRE(block->pool <= POOLS, "a block is in an unknown pool");
  job_pool *pool = &own->pools[block->pool];
  REQUIRE(block->pool == (uint64_t)own->route || (!own->route && pool->has_lent && !pool->graph_address),
          "a block is in the wrong pool");
  bool must_be_plain = !kept->region && (job.plain || (block->pool && !pool->has_mapped));
  REQUIRE(!must_be_plain || mp_fake_locate(job.fake, (uintptr_t)block->address).plain,
          "a block that must be plain is mapped");
  if (!own->capturing || !own->route || !pool->references) return;
  pool->graph_address = (uintptr_t)block->address;
  pool->graph_physical = shadow_physical(pool->graph_address);
}

bool job_alloc(int slot, int device, int stream, size_t size) {
  moonpool_stats before = stats_of(device);
  bool was_lost = job_lost_context(device) && before.capacity_bytes;
  void *address = &address;
  int status = moonpool_alloc(job.allocator, device, size, handle_of(stream), &address);
  moonpool_stats after = stats_of(device);
  if (job_lost_context(device) && (status || was_lost) && status != MOONPOOL_ERROR_STICKY)
    trial_fail("a lost context is taken for something else", status ? moonpool_last_error() : "success");
  REQUIRE(!status == !!address, "the pointer and the status disagree");
  REQUIRE(status == MOONPOOL_ERROR_OOM || after.num_ooms == before.num_ooms, "an OOM is counted that was none");
  REQUIRE(status != MOONPOOL_ERROR_OOM || !strncmp(moonpool_last_error(), "CUDA out of memory.", 19),
          "an OOM has another message");
  REQUIRE(on_device(after) <= on_device(before) || on_device(after) <= job.devices[device].limit,
          "the cache grew past the limit");
  if (!status) {
    moonpool_block block = adopt(slot, device, stream, address, size);
    check_placement(&block, &job.blocks[slot]);
  }
  job.ooms += status == MOONPOOL_ERROR_OOM;
  bool may_be_barred = job.devices[device].route ? is_any_asleep() || job.region : job.is_asleep[job.region];
  return job_did(status, ERROR_BIT(OOM) | (may_be_barred ? ERROR_BIT(MISUSE) : 0));
}

void job_alloc_at(int slot, const moonpool_block *idle, size_t offset, size_t size) {
  int stream = 0;
  while (stream < STREAMS - 1 && handle_of(stream) != idle->stream) stream++; /* The last is shown by another number. */
  void *address = (char *)idle->address + offset;
  int status = moonpool_alloc_at(job.allocator, idle->device, size, handle_of(stream), address);
  if (!status) adopt(slot, idle->device, stream, address, size);
  job_did(status, is_any_asleep() || mp_fake_locate(job.fake, (uintptr_t)address).on_host ? ERROR_BIT(MISUSE) : 0);
}

void job_use(int slot, int device, int stream) {
  job_block *block = &job.blocks[slot];
  if (!block->address) return;
  if (!job_did(moonpool_record_stream(job.allocator, block->address, device, handle_of(stream)), 0)) return;
  if (device != block->device || stream != block->stream) block->users |= 1U << (device * STREAMS + stream);
  bool reaches = (device == block->device || job.devices[block->device].serves_peer) && !job.is_asleep[block->region];
  mp_fake_launch(job.fake, device, stream_handles[stream], (uintptr_t)block->address, reaches ? block->size : 0);
}

void job_free(int slot) {
  job_block block = job.blocks[slot];
  if (!block.address) return;
  job.blocks[slot].address = NULL;
  job.devices[block.device].live_count--;
  job.devices[block.device].live_bytes -= block.size;
  shadow_disown(slot, block.users);
  mp_fake_unclaim(job.fake, (uintptr_t)block.address);
  const uint64_t *calls = job.fake->calls;
  uint64_t waits = calls[MP_CALL_WAIT] + calls[MP_CALL_SYNCHRONIZE],
           changes = job.fake->devices[block.device].memory_calls;
  REQUIRE(!moonpool_free(job.allocator, block.address), "a free fails");
  REQUIRE(calls[MP_CALL_WAIT] + calls[MP_CALL_SYNCHRONIZE] == waits, "a free waits");
  REQUIRE(job.fake->devices[block.device].memory_calls == changes, "a free releases memory");
  check();
}

/* ---- Steering ---- */

void job_stall(int device, int stream, bool stalled) {
  if (job.devices[device].stalled[stream] == stalled) return;
  job.devices[device].stalled[stream] = stalled;
  mp_fake_stall(job.fake, device, stream_handles[stream], stalled);
}

void job_limit(int device, size_t bytes) {
  if (job_did(moonpool_set_limit(job.allocator, device, bytes), 0)) job.devices[device].limit = bytes;
}

void job_require_plain(bool plain) {
  if (job_did(moonpool_require_plain(job.allocator, plain), 0)) job.plain = plain;
}

void job_enable_peer(int device) {
  if (job_did(moonpool_enable_peer(job.allocator, device, peer_of(device)), 0)) job.devices[device].serves_peer = true;
  for (int slot = 0; slot < SLOTS; slot++) check_peer_access(&job.blocks[slot]);
}

void job_snapshot(void) {
  mp_snapshot *snapshot = mp_take_snapshot(job.allocator);
  for (size_t i = 0; snapshot && i < snapshot->count; i++) {
    const mp_copy *copy = &snapshot->copies[i];
    size_t blocks = 0, live_bytes = 0, all_bytes = 0;
    for (size_t at = 0; at < copy->segment_count; at++) blocks += copy->segments[at].block_count;
    for (const mp_block_copy *block = copy->blocks; block < copy->blocks + blocks; block++) {
      if (block->state == MP_COPY_LIVE) live_bytes += block->size;
      if (block->state != MP_COPY_LENT) all_bytes += block->size;
    }
    const job_device *own = &job.devices[copy->device];
    REQUIRE(live_bytes == own->live_bytes && all_bytes == own->tracked_bytes,
            "a snapshot does not show each byte once");
  }
  int status = snapshot ? MOONPOOL_OK : MOONPOOL_ERROR_HOST_MEMORY;
  mp_drop_snapshot(snapshot);
  job_did(status, 0);
}

/* ---- Pools and captures ---- */

void job_retain(int device, int pool) {
  if (job_did(moonpool_pool_retain(job.allocator, device, (uint64_t)pool), 0))
    job.devices[device].pools[pool].references++;
}

/* A call on a pool is misuse exactly if the pool is not retained. */
static bool did_with_pool(int status, int device, int pool) {
  bool retained = job.devices[device].pools[pool].references > 0;
  REQUIRE(retained || status, "a pool that is not retained is taken for one that is");
  return job_did(status, retained ? 0 : ERROR_BIT(MISUSE));
}

void job_release(int device, int pool) {
  job_pool *own = &job.devices[device].pools[pool];
  if (own->references == 1) own->graph_address = 0;
  if (did_with_pool(moonpool_pool_release(job.allocator, device, (uint64_t)pool), device, pool)) own->references--;
}

void job_configure(int device, int pool, bool no_split, bool lends, bool from_host, bool mapped) {
  moonpool_pool_options options = {
      sizeof options,  no_split, lends, from_host ? give_segment : NULL, from_host ? take_segment : NULL,
      .mapped = mapped};
  if (did_with_pool(moonpool_pool_configure(job.allocator, device, (uint64_t)pool, &options), device, pool)) {
    job.devices[device].pools[pool].has_lent |= lends;
    job.devices[device].pools[pool].has_mapped |= mapped && !no_split && !from_host;
  }
}

void job_route(int device, int pool) {
  job_device *own = &job.devices[device];
  if (own->route && job_did(moonpool_route_end(job.allocator, device, (uint64_t)own->route), 0)) own->route = 0;
  if (pool && did_with_pool(moonpool_route_begin(job.allocator, device, (uint64_t)pool, NULL, NULL), device, pool))
    own->route = pool;
}

void job_capture(int device, bool capturing) {
  job_device *own = &job.devices[device];
  if (own->capturing == capturing) return;
  if (capturing) {
    own->capturing = job_did(moonpool_capture_begin(job.allocator, device), 0);
    if (own->capturing) mp_fake_begin_capture(job.fake, device, stream_handles[CAPTURED_STREAM]);
    return;
  }
  REQUIRE(mp_fake_end_capture(job.fake, device, stream_handles[CAPTURED_STREAM]), "a capture is spoilt");
  own->capturing = false;
  job_did(moonpool_capture_end(job.allocator, device), 0);
}

/* ---- Regions ---- */

void job_region(int region) {
  if (job.region && job_did(moonpool_region_end(job.allocator), 0)) job.region = 0;
  if (!region || !job_did(moonpool_region_begin(job.allocator, region_names[region]), 0)) return;
  job.region = region;
  job.is_known[region] = true;
}

void job_share(int slot) {
  job_block *block = &job.blocks[slot];
  if (!block->address) return;
  int status = moonpool_declare_shared(job.allocator, block->address);
  bool is_barred = job.is_asleep[block->region];
  REQUIRE(status || !is_barred, "a block is shared that is asleep");
  block->is_shared |= job_did(status, is_barred || is_any_asleep() ? ERROR_BIT(MISUSE) : 0);
}

#define EACH_IN_REGION(block, number)                                             \
  for (job_block * (block) = job.blocks; (block) < job.blocks + SLOTS; (block)++) \
    if ((block)->address && (block)->region == (number))

static bool is_any_capturing(void) { return job.devices[0].capturing || job.devices[1].capturing; }

static void own_again(int region) {
  EACH_IN_REGION (block, region) {
    shadow_own((int)(block - job.blocks), block->device, block->stream, (uintptr_t)block->address, block->size);
    check_peer_access(block);
    char first = 0, last = 0;
    if (!block->is_marked) continue;
    mp_fake_read_back(job.fake, (uintptr_t)block->address, &first, 1);
    mp_fake_read_back(job.fake, (uintptr_t)block->address + block->size - 1, &last, 1);
    REQUIRE(first == 1 + (block - job.blocks) && last == first, "a block has lost its contents");
    block->is_marked = false;
  }
}

/* The shadow lets go of its blocks as if they were freed, so their pages may go only after a fence. */
static bool sleep_by(int (*way)(moonpool *, const char *, int), int region, bool keep, bool marks) {
  bool was_asleep = job.is_asleep[region], is_barred = !job.is_known[region] || (is_any_capturing() && !was_asleep);
  EACH_IN_REGION (block, was_asleep ? -1 : region) {
    char mark = (char)(1 + (block - job.blocks));
    is_barred |= block->is_shared;
    block->is_marked = marks && keep;
    if (block->is_marked) mp_fake_write(job.fake, (uintptr_t)block->address, &mark, 1);
    if (block->is_marked) mp_fake_write(job.fake, (uintptr_t)block->address + block->size - 1, &mark, 1);
    marks = false;
    shadow_disown((int)(block - job.blocks), 0);
  }
  int status = way(job.allocator, region_names[region], keep);
  REQUIRE(status || !is_barred, "a region sleeps that must not");
  if (status) own_again(region);
  job.is_asleep[region] = !status;
  EACH_IN_REGION (block, status || was_asleep ? -1 : region) {
    REQUIRE(job.excused || !mp_fake_locate(job.fake, (uintptr_t)block->address).size, "a sleeping block has memory");
    job.slept_blocks++;
  }
  for (int device = 0; !status && device < job.device_count; device++) {
    for (int pool = 1; pool <= POOLS; pool++) job.devices[device].pools[pool].graph_address = 0;
  }
  bool cannot_map = job.has_plain_region || job.excused || way != moonpool_sleep;
  return job_did(status, ERROR_BIT(HOST_MEMORY) | (is_barred || cannot_map ? ERROR_BIT(MISUSE) : 0));
}

bool job_sleep(int region, bool keep, bool marks) { return sleep_by(moonpool_sleep, region, keep, marks); }

static size_t be_asked(int device, size_t bytes) {
  if (!mp_is_open(job.allocator, device)) return 0;
  size_t before = on_device(stats_of(device));
  int64_t claim = 0;
  mp_ask ask = {bytes, .elsewhere = bytes, .timeout_us = 1000};
  mp_given given = mp_answer_ask(job.allocator, device, &ask, &claim);
  REQUIRE(!given.is_busy && !given.bytes == !claim, "a claim is left over, or missing");
  REQUIRE(given.bytes == before - on_device(stats_of(device)), "it gives other bytes than it says");
  REQUIRE(!given.bytes || !is_any_capturing(), "it gives during a capture");
  mp_drop_claim(job.allocator, device, claim);
  return given.bytes;
}

size_t job_be_asked(int device, size_t bytes) {
  size_t given = be_asked(device, bytes);
  job_did(MOONPOOL_OK, 0);
  return given;
}

/* It succeeds if the region has gone to sleep. Otherwise the offer is ended. */
static int offer_to_neighbour(moonpool *allocator, const char *name, int keep) {
  int status = moonpool_offer(allocator, name, keep);
  if (status) return status;
  for (int device = 0; device < job.device_count; device++) be_asked(device, MP_SIZE_MAX);
  mp_name *held = mp_hold_name(&allocator->policy.names, name);
  bool is_asleep = held->region.is_closed;
  mp_release_name(held);
  REQUIRE(is_asleep || !moonpool_wake(allocator, name), "an offer cannot be ended");
  return is_asleep ? MOONPOOL_OK : MP_MISUSE("it stayed awake");
}

bool job_offer(int region, bool keep, bool marks) { return sleep_by(offer_to_neighbour, region, keep, marks); }

bool job_wake(int region) {
  bool was_asleep = job.is_asleep[region], is_barred = !job.is_known[region] || (is_any_capturing() && was_asleep);
  size_t before[DEVICES] = {on_device(stats_of(0)), on_device(stats_of(1))};
  int status = moonpool_wake(job.allocator, region_names[region]);
  REQUIRE(status || !is_barred, "a region wakes that must not");
  if (!status) job.is_asleep[region] = false;
  if (!status && was_asleep) own_again(region);
  for (int device = 0; device < DEVICES; device++) {
    size_t after = on_device(stats_of(device));
    REQUIRE(after <= before[device] || (!status && after <= job.devices[device].limit),
            "a wake passed the limit, or kept memory");
  }
  return job_did(status, ERROR_BIT(OOM) | (is_barred ? ERROR_BIT(MISUSE) : 0));
}

/* ---- Its life ---- */

/* A policy may wait for days. */
static void pause_or_leap(mp_neighbours *unused, int64_t us) {
  job.neighbour.clock_ns += 1000 * (++job.pauses % 32 ? us : MP_LONGEST_ASK_US);
}

bool job_begin(mp_fake_options options) {
  options.on_violation = on_violation;
  job = (job_state){mp_fake_create(&options), .device_count = options.devices, .excused = job.excused,
                    .host_blocks_before = fault_host_blocks()};
  shadow_begin(job.fake, on_wait);
  mp_fake_watch_locks(job.fake, holds_lock, NULL);
  for (int device = 0; device < options.devices; device++) {
    job.devices[device].limit = SIZE_MAX;
    job.devices[device].host_arena = mp_fake_import(job.fake, device, HOST_SEGMENTS * HOST_SEGMENT_BYTES);
  }
  job.allocator = mp_create(mp_fake_driver(job.fake));
  if (!job.allocator) return judge(MOONPOOL_ERROR_HOST_MEMORY, 0);
  mp_fake_neighbour_init(&job.neighbour, job.fake);
  job.neighbour.neighbours.pause = pause_or_leap;
  mp_set_neighbours(job.allocator, &job.neighbour.neighbours);
  moonpool_history short_history = {sizeof short_history, 256, MP_MIB / 16, MOONPOOL_STACKS_ALL};
  job_did(moonpool_set_history(job.allocator, &short_history), 0);
  job_did(moonpool_set_tracker(job.allocator, track, NULL), 0);
  job_did(moonpool_set_reclaim(job.allocator, reclaim, NULL), 0);
  return true;
}

/* One slot stands for a block that another process has finished with, and one for garbage. */
static void free_at_miss(int device) { job_free(SLOTS - 5); }
static void collect_garbage(int device, size_t size) { job_free(SLOTS - 6); }

void job_set_host(void) {
  moonpool_host host = {sizeof host, .on_miss = free_at_miss, .collect_garbage = collect_garbage, .unseen_captures = 1};
  shadow_allow_stream_fences();
  job_did(moonpool_set_host(job.allocator, &host), 0);
}

static void give_everything_back(void) {
  for (int device = 0; device < job.device_count; device++) {
    job_capture(device, false);
    job_route(device, 0);
    for (int pool = 1; pool <= POOLS; pool++) {
      while (job.devices[device].pools[pool].references) job_release(device, pool);
    }
  }
  job_region(0);
  for (int slot = 0; slot < SLOTS; slot++) job_free(slot);
  for (int region = 1; region <= REGIONS; region++)
    REQUIRE(!job.is_asleep[region] || job_wake(region) || job.excused, "an empty region does not wake");
  for (int device = 0; device < job.device_count; device++) {
    job_did(moonpool_empty_cache(job.allocator, device), 0);
    REQUIRE(job.excused || !job.devices[device].tracked_bytes, "an emptied cache holds memory");
    REQUIRE(job.excused || !job.fake->devices[device].used_bytes, "an emptied cache has not given its memory back");
  }
}

void job_end(void) {
  for (int kind = 0; kind < FAULT_KINDS; kind++) fault_disarm((fault_kind)kind);
  for (int call = 0; call <= MP_CALL_ANY; call++) mp_fake_fail(job.fake, (mp_call)call, MP_DRIVER_OK, 0, 0);
  bool lost = job_lost_context(0) || job_lost_context(1);
  job.excused = lost ? ERROR_BIT(STICKY) : 0;
  moonpool *allocator = job.allocator;
  if (allocator) give_everything_back();
  job.allocator = NULL;
  if (allocator) mp_destroy(allocator);
  for (int device = 0; device < job.device_count; device++) {
    mp_fake_reading left = mp_fake_read(job.fake, device);
    REQUIRE(lost || (!left.used_bytes && !left.host_bytes && !left.events && !left.reservations),
            "something of the driver's has leaked");
    for (int i = 0; i < HOST_SEGMENTS; i++)
      REQUIRE(!job.devices[device].host_segments[i], "a host's segment has leaked");
  }
  REQUIRE(!job.neighbour.claims, "a neighbour that gave was never let go");
  REQUIRE(fault_host_blocks() == job.host_blocks_before, "host memory has leaked");
  mp_fake_destroy(job.fake);
  job.excused = 0;
}
