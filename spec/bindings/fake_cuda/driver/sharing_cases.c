/* The fake driver's rules for retaining, exporting and importing pages. */
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "bindings/fake_cuda/fake_cuda.h"
#include "spec/support/harness.h"

#define PAGE (4 * MIB)
#define DESCRIPTOR CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR

typedef CUmemGenericAllocationHandle page_handle;

static page_handle new_page(CUmemAllocationHandleType types) {
  CUmemAllocationProp page = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                              .requestedHandleTypes = types,
                              .location = {CU_MEM_LOCATION_TYPE_DEVICE, 0}};
  __typeof__(cuMemCreate) *create;
  page_handle handle;
  OK(cudaSetDevice(0));
  OK(cudaGetDriverEntryPointByVersion("cuMemCreate", (void **)&create, 12000, 0, NULL));
  OK(create(&handle, PAGE, &page, 0));
  return handle;
}

static CUdeviceptr map(page_handle handle) {
  CUdeviceptr address;
  CUmemAccessDesc grant = {{CU_MEM_LOCATION_TYPE_DEVICE, 0}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  OK(cuMemAddressReserve(&address, PAGE, 0, 0, 0));
  OK(cuMemMap(address, PAGE, 0, handle, 0));
  OK(cuMemSetAccess(address, PAGE, &grant, 1));
  return address;
}

static int exported(page_handle handle) {
  int file;
  OK(cuMemExportToShareableHandle(&file, handle, DESCRIPTOR, 0));
  return file;
}

static page_handle imported(int file) {
  page_handle handle;
  OK(cuMemImportFromShareableHandle(&handle, (void *)(uintptr_t)file, DESCRIPTOR));
  return handle;
}

static uint64_t used_bytes(void) {
  uint64_t used, peak, calls;
  OK(fake_cuda_reading(0, &used, &peak, &calls));
  return used;
}

static char byte_at(CUdeviceptr address) {
  char byte = -1;
  OK(cuMemcpyDtoH(&byte, address, 1));
  return byte;
}

static bool reported(const char *words) {
  char first[256];
  return fake_cuda_violations(first, sizeof first) && strstr(first, words);
}

/* Sends a descriptor, or with -1 receives one. */
static int pass(int channel, int file) {
  _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof file)] = {0};
  struct msghdr message = {.msg_iov = &(struct iovec){&(char){0}, 1},
                           .msg_iovlen = 1,
                           .msg_control = control,
                           .msg_controllen = sizeof control};
  struct cmsghdr *header = (struct cmsghdr *)control;
  *header = (struct cmsghdr){.cmsg_len = CMSG_LEN(sizeof file), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
  memcpy(CMSG_DATA(header), &file, sizeof file);
  EXPECT((file < 0 ? recvmsg(channel, &message, 0) : sendmsg(channel, &message, 0)) == 1);
  memcpy(&file, CMSG_DATA(header), sizeof file);
  return file;
}

CASE("any address in a mapping gives its page's bounds and handle, and each retain needs a release") {
  page_handle page = new_page(DESCRIPTOR), retained;
  CUdeviceptr home = map(page), alias = map(page), base, segment;
  size_t size;
  EXPECT(!cuMemGetAddressRange(&base, &size, alias + PAGE - 1) && base == alias && size == PAGE);
  OK(cuMemRelease(page));
  EXPECT(!cuMemRetainAllocationHandle(&retained, (void *)(home + 3)) && retained == page);
  EXPECT(!cuMemRetainAllocationHandle(&retained, (void *)(alias + PAGE - 1)) && retained == page);
  EXPECT(!cuMemUnmap(home, PAGE) && !cuMemUnmap(alias, PAGE) && !cuMemRelease(page) && used_bytes() == PAGE);
  EXPECT(!cuMemRelease(page) && used_bytes() == 0);
  EXPECT(cuMemRelease(page) && reported("was released"));
  OK(cuMemAlloc(&segment, PAGE));
  EXPECT(cuMemRetainAllocationHandle(&retained, (void *)home) == CUDA_ERROR_INVALID_VALUE);
  EXPECT(cuMemRetainAllocationHandle(&retained, (void *)segment) == CUDA_ERROR_INVALID_VALUE);
}

CASE("a page is exported only as it was made to be, with no flags, a context and a live handle") {
  page_handle page = new_page(DESCRIPTOR);
  int file;
  EXPECT(cuMemExportToShareableHandle(&file, new_page(0), DESCRIPTOR, 0) == CUDA_ERROR_INVALID_VALUE);
  EXPECT(cuMemExportToShareableHandle(&file, page, CU_MEM_HANDLE_TYPE_WIN32, 0) == CUDA_ERROR_INVALID_VALUE);
  EXPECT(cuMemExportToShareableHandle(&file, page, DESCRIPTOR, 1) == CUDA_ERROR_INVALID_VALUE);
  EXPECT(cuMemExportToShareableHandle(&file, imported(exported(page)), DESCRIPTOR, 0) == CUDA_ERROR_INVALID_VALUE);
  OK(cuCtxSetCurrent(NULL));
  EXPECT(cuMemExportToShareableHandle(&file, page, DESCRIPTOR, 0) && reported("no current context"));
  EXPECT(!cudaSetDevice(0) && map(page) && !cuMemRelease(page));
  EXPECT(cuMemExportToShareableHandle(&file, page, DESCRIPTOR, 0) && reported("was released"));
}

CASE("an import takes an exported descriptor by value, and is mapped whole and with no access") {
  page_handle page = new_page(DESCRIPTOR), import;
  int file = exported(page), other = open("/dev/zero", O_RDWR);
  EXPECT(cuMemImportFromShareableHandle(&import, &file, DESCRIPTOR) == CUDA_ERROR_INVALID_VALUE);
  EXPECT(cuMemImportFromShareableHandle(&import, (void *)(uintptr_t)other, DESCRIPTOR) == CUDA_ERROR_INVALID_VALUE);
  EXPECT(cuMemImportFromShareableHandle(&import, (void *)(uintptr_t)file, CU_MEM_HANDLE_TYPE_WIN32));
  import = imported(file);
  EXPECT(import != page && import != imported(file) && used_bytes() == PAGE);
  CUdeviceptr address;
  EXPECT(cuMemAddressReserve(&address, PAGE, 3 * PAGE, 0, 0) && cuMemAddressReserve(&address, PAGE, 0, 0, 1));
  OK(cuMemAddressReserve(&address, PAGE, 0, 0, 0));
  EXPECT(cuMemMap(address, PAGE, 0, import, 1) == CUDA_ERROR_INVALID_VALUE);
  EXPECT(cuMemMap(address, PAGE / 2, 0, import, 0) && reported("part of a page"));
  EXPECT(!cuMemMap(address, PAGE, 0, import, 0) && cuMemsetD8(address, 0, 1) && reported("no access"));
}

CASE("a released page keeps its memory until its descriptors, imports and their mappings are gone") {
  page_handle page = new_page(DESCRIPTOR);
  int file = exported(page);
  EXPECT(!cuMemRelease(page) && used_bytes() == PAGE);
  page_handle import = imported(file);
  EXPECT(!close(file) && used_bytes() == PAGE);
  CUdeviceptr address = map(import);
  EXPECT(!cuMemRelease(import) && used_bytes() == PAGE);
  EXPECT(!cuMemUnmap(address, PAGE) && used_bytes() == 0);
}

CASE("each export takes a descriptor until it is closed, and a page takes none") {
  OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){32, 32}));
  page_handle page;
  for (int i = 0; i < 100; i++) OK(close(exported(page = new_page(DESCRIPTOR))));
  int file, count = 0;
  while (count < 100 && !cuMemExportToShareableHandle(&file, page, DESCRIPTOR, 0)) count++;
  EXPECT(count > 0 && count < 32);
}

CASE("an exported page's bytes are shared with another process, which keeps them until it dies") {
  setenv("MOONPOOL_FAKE_BACKED", "1", 1);
  int channel[2], status;
  char signal;
  OK(socketpair(AF_UNIX, SOCK_STREAM, 0, channel));
  pid_t child = fork();
  OK(close(channel[!child]));
  if (!child) {
    OK(cudaSetDevice(0));
    CUdeviceptr address = map(imported(pass(channel[0], -1)));
    EXPECT(byte_at(address + PAGE - 1) == 3 && !cuMemsetD8(address, 4, 1) && used_bytes() == 0);
    EXPECT(write(channel[0], "", 1) == 1 && read(channel[0], &signal, 1) == 1);
    EXPECT(byte_at(address + 1) == 5);
    raise(SIGKILL);
  }
  page_handle page = new_page(DESCRIPTOR);
  CUdeviceptr address = map(page);
  OK(cuMemsetD8(address, 3, PAGE));
  OK(close(pass(channel[1], exported(page))));
  EXPECT(read(channel[1], &signal, 1) == 1 && byte_at(address) == 4 && byte_at(address + 1) == 3);
  EXPECT(!cuMemsetD8(address + 1, 5, 1) && !cuMemUnmap(address, PAGE) && !cuMemRelease(page) && used_bytes() == PAGE);
  EXPECT(write(channel[1], "", 1) == 1 && wait(&status) == child && WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
  EXPECT(used_bytes() == 0);
}
