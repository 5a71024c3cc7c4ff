/* Legacy IPC of plain segments. With backing, a segment's bytes move into a memory file that both processes map. */
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "bindings/fake_cuda/driver/driver.h"

#define MAGIC 0x6c6f6f706e6f6f6dULL
enum { NO_FILE = -1, HOST_PAGE = 4096 };

/* What a CUipcMemHandle holds. It has no padding, since callers compare handles as bytes. */
typedef struct {
  uint64_t magic, physical, size, inode;
  int32_t process, file;
} segment_id;
_Static_assert(sizeof(segment_id) <= sizeof(CUipcMemHandle), "a segment_id fits in a handle");

typedef struct ipc_entry {
  struct ipc_entry *next;
  segment_id segment_id;
  uintptr_t address; /* of an import, which is opened `opens` times by `device` */
  int opens, device;
} ipc_entry;

static ipc_entry *exports, *imports;

static bool map_over(void *bytes, size_t size, int file) {
  return mmap(bytes, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0) == bytes;
}

static bool move_to_file(uintptr_t address, segment_id *made) {
  static const char zeros[HOST_PAGE];
  char *bytes = mp_fake_host_bytes(gpu, address);
  struct stat status = {0};
  int file = memfd_create("moonpool fake GPU", MFD_CLOEXEC);
  if (file < 0) return false;
  bool good = !ftruncate(file, (off_t)made->size) && !fstat(file, &status);
  for (size_t at = 0; good && at < made->size; at += HOST_PAGE) {
    if (memcmp(bytes + at, zeros, HOST_PAGE) != 0) good = pwrite(file, bytes + at, HOST_PAGE, (off_t)at) == HOST_PAGE;
  }
  good = good && map_over(bytes, made->size, file);
  if (!good) close(file);
  made->file = file;
  made->inode = status.st_ino;
  return good;
}

CUresult cuIpcGetMemHandle(CUipcMemHandle *handle, CUdeviceptr pointer) {
  IN_CONTEXT();
  mp_fake_place place = mp_fake_locate(gpu, pointer);
  if (!place.plain || place.imported || place.base != pointer) return CUDA_ERROR_INVALID_VALUE;
  LISTS_LOCKED();
  ipc_entry *shared = exports;
  while (shared && shared->segment_id.physical != place.physical) shared = shared->next;
  if (!shared) {
    if (!(shared = malloc(sizeof *shared))) return CUDA_ERROR_OUT_OF_MEMORY;
    *shared = (ipc_entry){exports, {MAGIC, place.physical, place.size, .process = getpid(), .file = NO_FILE}};
    if (backed && !move_to_file(pointer, &shared->segment_id)) {
      free(shared);
      return CUDA_ERROR_OPERATING_SYSTEM;
    }
    exports = shared;
  }
  *handle = (CUipcMemHandle){0};
  memcpy(handle, &shared->segment_id, sizeof shared->segment_id);
  return CUDA_SUCCESS;
}

void remove_export(uintptr_t physical) {
  LISTS_LOCKED();
  ipc_entry **link = &exports;
  while (*link && (*link)->segment_id.physical != physical) link = &(*link)->next;
  ipc_entry *shared = *link;
  if (!shared) return;
  *link = shared->next;
  if (shared->segment_id.file != NO_FILE) close(shared->segment_id.file);
  free(shared);
}

/* The inode tells the exporter's file from a later one with the same number. */
static bool map_exporters_file(uintptr_t address, const segment_id *given) {
  char path[64];
  struct stat status;
  snprintf(path, sizeof path, "/proc/%d/fd/%d", given->process, given->file);
  if (stat(path, &status) || status.st_ino != given->inode) return false;
  int file = open(path, O_RDWR | O_CLOEXEC);
  if (file < 0) return false;
  bool good = map_over(mp_fake_host_bytes(gpu, address), given->size, file);
  close(file);
  return good;
}

CUresult cuIpcOpenMemHandle(CUdeviceptr *pointer, CUipcMemHandle handle, unsigned flags) {
  IN_CONTEXT();
  segment_id given;
  memcpy(&given, &handle, sizeof given);
  if (given.magic != MAGIC || kill(given.process, 0)) return CUDA_ERROR_INVALID_HANDLE;
  if (given.process == getpid()) return CUDA_ERROR_INVALID_CONTEXT;
  LISTS_LOCKED();
  ipc_entry *shared = imports;
  while (shared && (shared->device != device || memcmp(&shared->segment_id, &given, sizeof given) != 0))
    shared = shared->next;
  if (!shared) {
    if (!(shared = malloc(sizeof *shared))) return CUDA_ERROR_OUT_OF_MEMORY;
    *shared = (ipc_entry){imports, given, mp_fake_import(gpu, device, given.size), .device = device};
    if (backed && given.file != NO_FILE && !map_exporters_file(shared->address, &given)) {
      (void)AS_JOB(driver->free(driver, device, shared->address));
      free(shared);
      return CUDA_ERROR_INVALID_HANDLE;
    }
    imports = shared;
  }
  shared->opens++;
  *pointer = shared->address;
  return CUDA_SUCCESS;
}

/* Gives the import in `closed` if this was its last use. */
static CUresult drop_import(uintptr_t address, ipc_entry **closed) {
  LISTS_LOCKED();
  ipc_entry **link = &imports;
  while (*link && (*link)->address != address) link = &(*link)->next;
  if (!*link) return CUDA_ERROR_INVALID_VALUE;
  if (--(*link)->opens) return CUDA_SUCCESS;
  *closed = *link;
  *link = (*link)->next;
  return CUDA_SUCCESS;
}

CUresult cuIpcCloseMemHandle(CUdeviceptr pointer) {
  IN_CONTEXT();
  ipc_entry *closed = NULL;
  TRY(drop_import(pointer, &closed));
  if (!closed) return CUDA_SUCCESS;
  device = closed->device;
  free(closed);
  TRY(AS_JOB(result_of(driver->synchronize(driver, device))));
  return AS_JOB(result_of(driver->free(driver, device, pointer)));
}
