/* Two sources tell who holds a card: NVML knows every process, and moonpool's jobs know what is idle. */
#include "alloc/serve/holders.h"

#include <stdlib.h>
#include <unistd.h>

enum { ANSWER_TIMEOUT_US = 100000, REST_FACTOR = 20 };

typedef struct {
  mp_card_process items[MP_MOST_CARD_PROCESSES];
  size_t count;
} process_list;

static int most_first(const void *left, const void *right) {
  const mp_card_process *a = left, *b = right;
  return (a->bytes < b->bytes) - (a->bytes > b->bytes);
}

/* 0 if it is not listed. */
static size_t bytes_of(const process_list *list, int pid) {
  for (size_t at = 0; at < list->count; at++) {
    if (list->items[at].pid == pid) return list->items[at].bytes;
  }
  return 0;
}

/* In a container NVML may give the host's ids, of which any one may match a process here by chance. So they count only
 * if every one does, and this process is listed with at least what it has reserved. */
static bool has_our_ids(const process_list *list, size_t reserved) {
  bool is_listed = false;
  for (const mp_card_process *each = list->items; each < list->items + list->count; each++) {
    if (!mp_read_process(each->pid).exists) return false;
    is_listed |= each->pid == getpid() && each->bytes >= reserved;
  }
  return is_listed;
}

static void add(mp_holders *holders, mp_holder holder, bool is_here) {
  mp_process process = is_here ? mp_read_process(holder.pid) : (mp_process){0};
  memcpy(holder.name, process.name, sizeof holder.name);
  holder.is_stopped = process.is_stopped;
  size_t at = holders->count;
  ++*(at < MP_MOST_HOLDERS ? &holders->count : &holders->unlisted);
  for (; at && holders->others[at - 1].bytes < holder.bytes; at--) {
    if (at < MP_MOST_HOLDERS) holders->others[at] = holders->others[at - 1];
  }
  if (at < MP_MOST_HOLDERS) holders->others[at] = holder;
}

static bool is_job(const mp_neighbour *jobs, size_t count, int pid) {
  while (count && (jobs[count - 1].pid != pid || jobs[count - 1].is_elsewhere)) count--;
  return count;
}

mp_holders mp_find_holders(mp_device *device) {
  MP_ASSERT(mp_holds_none_from(MP_OPEN_LOCK));
  mp_holders holders = {.asks = device->view.ask_wait_us >= 0};
  const mp_card *card = &device->gpu.card;
  if (!card->uuid[0]) return holders;
  mp_driver *driver = device->gpu.driver;
  process_list list;
  size_t before = mp_reserved_on(device); /* Other threads may grow or shrink the cache meanwhile. */
  list.count = driver->list_processes ? driver->list_processes(driver, card, list.items) : 0;
  size_t after = mp_reserved_on(device);
  qsort(list.items, list.count, sizeof *list.items, most_first);
  if (has_our_ids(&list, mp_min(before, after))) {
    holders.outside = mp_excess(bytes_of(&list, getpid()), mp_max(before, after));
  } else {
    holders.unmatched_count = mp_min(list.count, MP_MOST_HOLDERS);
    for (size_t at = 0; at < holders.unmatched_count; at++) holders.unmatched[at] = list.items[at].bytes;
    holders.unmatched_unlisted = list.count - holders.unmatched_count;
    list.count = 0;
  }

  mp_neighbours *neighbours = device->allocator->neighbours;
  mp_neighbour jobs[MP_MOST_NEIGHBOURS];
  size_t count = neighbours ? neighbours->find(neighbours, card, 0, ANSWER_TIMEOUT_US, NULL, jobs) : 0;
  for (const mp_neighbour *job = jobs; job < jobs + count; job++) {
    const mp_standing *said = &job->standing;
    size_t reserved = mp_min(said->reserved, device->gpu.capacity);
    mp_holder holder = {job->pid, .is_job = true, .has_answered = job->has_answered, said->gives, said->capturing};
    holder.bytes = mp_max(job->is_elsewhere ? 0 : bytes_of(&list, job->pid), reserved);
    holder.idle = mp_min(said->releasable, reserved);
    if (holder.bytes || !job->has_answered) add(&holders, holder, !job->is_elsewhere);
  }
  for (const mp_card_process *other = list.items; other < list.items + list.count; other++) {
    if (other->bytes && other->pid != getpid() && !is_job(jobs, count, other->pid))
      add(&holders, (mp_holder){other->pid, .bytes = other->bytes}, true);
  }
  return holders;
}

/* While others hold just as much, each search is followed by a rest of many times its length. */
mp_holders mp_recall_holders(mp_device *device, size_t foreign) {
  mp_last_holders *last = &device->last_holders;
  int64_t began_ns = mp_now_ns();
  mp_lock(&device->cache);
  mp_last_holders known = *last;
  mp_unlock(&device->cache);
  if (known.foreign == foreign && began_ns < known.good_until_ns) return known.holders;
  known = (mp_last_holders){mp_find_holders(device), foreign};
  int64_t ended_ns = mp_now_ns();
  known.good_until_ns =
      ended_ns + (int64_t)mp_min((size_t)(ended_ns - began_ns), 1000ULL * ANSWER_TIMEOUT_US) * REST_FACTOR;
  mp_lock(&device->cache);
  *last = known;
  mp_unlock(&device->cache);
  return known.holders;
}
