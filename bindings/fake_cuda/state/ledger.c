/* The ledger is a file in shared memory, with a row for each process of the user's. A process holds a record lock on
 * its row, which the kernel ends with the process and does not pass to a child. No process ever waits for another. */
#include "bindings/fake_cuda/state/ledger.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "bindings/fake_cuda/state/state.h"

typedef struct {
  _Atomic uint64_t job, machine, bytes[MP_MAX_DEVICES];
} row;

static struct {
  atomic_size_t rows_used;
  row rows[MOST_HOLDERS];
} * ledger;

static int file;
static row *own;

/* A row is claimed, then cleared, and only then is it alive. */
enum { CLAIMED, ALIVE, LOCKS_PER_ROW };

static struct flock lock_on(size_t at, int which) {
  return (struct flock){.l_type = F_WRLCK, .l_start = (off_t)at * LOCKS_PER_ROW + which, .l_len = 1};
}

static bool take_lock(size_t at, int which) {
  struct flock lock = lock_on(at, which);
  return !fcntl(file, F_SETLK, &lock);
}

/* Returns an error's number, or 0. */
static int map_ledger(const char *path) {
  struct stat facts;
  file = open(path, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600);
  if (file < 0 || fstat(file, &facts)) return errno;
  int error = facts.st_uid == geteuid() ? posix_fallocate(file, 0, sizeof *ledger) : EACCES;
  if (error) return error;
  void *bytes = mmap(NULL, sizeof *ledger, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (bytes == MAP_FAILED) return errno;
  ledger = bytes;
  return 0;
}

static void open_once(void) {
  char path[64];
  snprintf(path, sizeof path, "/dev/shm/moonpool-fake-cards-%u", (unsigned)geteuid());
  int error = map_ledger(path);
  if (error) fprintf(stderr, "moonpool: the fake GPU cannot use %s: %s\n", path, strerror(error));
}

static bool open_ledger(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, open_once);
  return ledger;
}

bool join_ledger(uint64_t job, uint64_t machine) {
  if (!open_ledger()) return false;
  size_t at = 0;
  while (at < MOST_HOLDERS && !take_lock(at, CLAIMED)) at++;
  if (at == MOST_HOLDERS) {
    fprintf(stderr, "moonpool: at most %d processes can use the fake GPU at once\n", MOST_HOLDERS);
    return false;
  }
  own = &ledger->rows[at];
  for (int card = 0; card < MP_MAX_DEVICES; card++) own->bytes[card] = 0;
  own->job = job;
  own->machine = machine;
  size_t used = ledger->rows_used;
  while (used <= at && !atomic_compare_exchange_weak(&ledger->rows_used, &used, at + 1)) continue;
  return take_lock(at, ALIVE);
}

/* The kernel does not show a process its own locks, so its own row reads as nobody's. */
static holder holder_at(size_t at, uint64_t job, uint64_t machine, int card) {
  const row *other = &ledger->rows[at];
  struct flock lock = lock_on(at, ALIVE);
  bool is_alive = other->bytes[card] && !fcntl(file, F_GETLK, &lock) && lock.l_type != F_UNLCK;
  if (!is_alive || other->job != job || other->machine != machine) return (holder){0};
  return (holder){(unsigned)lock.l_pid, other->bytes[card]};
}

size_t post_to_ledger(int card, size_t own_bytes) {
  own->bytes[card] = own_bytes;
  size_t others_bytes = 0;
  for (size_t at = 0; at < mp_min(ledger->rows_used, MOST_HOLDERS); at++) {
    if (&ledger->rows[at] != own) others_bytes += holder_at(at, own->job, own->machine, card).bytes;
  }
  return others_bytes;
}

size_t read_ledger(uint64_t job, uint64_t machine, int card, holder others[MOST_HOLDERS]) {
  size_t count = 0;
  for (size_t at = 0; job && open_ledger() && at < mp_min(ledger->rows_used, MOST_HOLDERS); at++) {
    others[count] = holder_at(at, job, machine, card);
    count += others[count].bytes > 0;
  }
  return count;
}
