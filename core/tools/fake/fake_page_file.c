/* The sparse memory file through which the fake GPU shares pages with other processes.
 *
 * One file holds all of a process's exported pages, so that a page costs no descriptor. An export opens it anew, is
 * positioned at a record that follows the page's bytes, and holds a lock on that record. The kernel keeps such a lock
 * until the last descriptor and mapping of that opening are gone, in whichever process: it is the page's reference. */
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "tools/fake/fake_state.h"

#define MAGIC 0x65676170656b6166ULL
enum { HOST_PAGE = 4096 };

typedef struct {
  uint64_t magic, size;
  int32_t on_host, location, id, unused;
} page_record;

/* Doubling leaves room for the record. */
static off_t bytes_offset(const fake_memory *page) { return (off_t)(2 * page->extent.address); }
static off_t record_offset(const fake_memory *page) { return bytes_offset(page) + (off_t)page->extent.size; }

static struct flock lock_on(const fake_memory *page, short type) {
  return (struct flock){.l_type = type, .l_whence = SEEK_SET, .l_start = record_offset(page), .l_len = 1};
}

static char *map_bytes(int file, off_t offset, size_t size) {
  void *bytes = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, offset);
  if (bytes == MAP_FAILED) return NULL;
  madvise(bytes, size, MADV_DONTFORK);
  return bytes;
}

static bool move_to_file(int file, fake_memory *page) {
  static const char zeros[HOST_PAGE];
  page_record record = {MAGIC, page->extent.size, page->on_host, page->facts.location, page->facts.id};
  if (pwrite(file, &record, sizeof record, record_offset(page)) != sizeof record) return false;
  char *shared = map_bytes(file, bytes_offset(page), page->extent.size);
  if (!shared) return false;
  for (size_t at = 0; page->bytes && at < page->extent.size; at += HOST_PAGE) {
    if (memcmp(page->bytes + at, zeros, HOST_PAGE) != 0) memcpy(shared + at, page->bytes + at, HOST_PAGE);
  }
  if (page->bytes) munmap(page->bytes, page->extent.size);
  page->bytes = shared;
  return page->exported = true;
}

int fake_export_page(mp_fake *fake, fake_memory *page) {
  if (fake->page_file < 0) fake->page_file = memfd_create("moonpool fake pages", MFD_CLOEXEC);
  if (fake->page_file < 0 || !(page->exported || move_to_file(fake->page_file, page))) return -1;
  char path[64];
  snprintf(path, sizeof path, "/proc/self/fd/%d", fake->page_file);
  int file = open(path, O_RDWR); /* cuda.h does not promise close-on-exec. */
  if (file < 0) return -1;
  struct flock lock = lock_on(page, F_RDLCK);
  if (!fcntl(file, F_OFD_SETLK, &lock) && lseek(file, record_offset(page), SEEK_SET) >= 0) return file;
  close(file);
  return -1;
}

bool fake_map_export(int file, fake_memory *page) {
  page_record record;
  off_t at = lseek(file, 0, SEEK_CUR);
  if (at <= 0 || pread(file, &record, sizeof record, at) != sizeof record || record.magic != MAGIC) return false;
  *page = (fake_memory){.extent.size = record.size,
                        .on_host = record.on_host,
                        .facts = {.location = record.location, .id = record.id},
                        .bytes = map_bytes(file, at - (off_t)record.size, record.size)};
  return page->bytes;
}

bool fake_end_export(const mp_fake *fake, const fake_memory *page) {
  struct flock lock = lock_on(page, F_WRLCK);
  if (!fcntl(fake->page_file, F_OFD_GETLK, &lock) && lock.l_type != F_UNLCK) return false;
  fallocate(fake->page_file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, bytes_offset(page),
            (off_t)page->extent.size + HOST_PAGE);
  return true;
}
