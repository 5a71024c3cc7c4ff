// The sender's table of the mapped blocks that it has shared, and the descriptors of their pages.
//
// An entry holds no page and no descriptor. PyTorch keeps a sent block live until its receivers let go, and the entry
// ends with the block.
#pragma once

#include <c10/util/ScopeExit.h>
#include <fcntl.h>
#include <sys/random.h>

#include <map>
#include <unordered_map>

#include "driver.hpp"
#include "share_protocol.hpp"

namespace moonpool_torch {

inline Token random_token() {
  Token token;
  TORCH_CHECK(getrandom(&token, sizeof token, 0) == sizeof token, "moonpool: getrandom failed: ", strerror(errno));
  return token;
}

class Exports {
 public:
  // The whole pages under a block, which may begin and end inside one. For a stitch, they are at its own addresses.
  struct Entry {
    Token token;
    DeviceIndex device;
    CUdeviceptr begin, end;
  };

  // A block keeps its token, by which a receiver knows a storage that it has opened already.
  Entry add(const moonpool_block &block) {
    auto address = reinterpret_cast<CUdeviceptr>(block.address);
    if (std::lock_guard lock(mutex_); tokens_.contains(address)) return entries_.at(tokens_[address]);
    auto device = static_cast<DeviceIndex>(block.device);
    DriverScope scope(device);
    Entry entry{random_token(), device, page_at(address).begin, page_at(address + block.requested - 1).end};
    {
      std::lock_guard no_fork(fork_mutex());
      // If the driver cannot, it is the sender that should hear of it. Host pages come last.
      export_page(page_at(entry.end - 1).begin);
      export_page(entry.begin);
    }
    std::lock_guard lock(mutex_);
    const Token &token = tokens_.emplace(address, entry.token).first->second;
    return entries_.emplace(token, entry).first->second;
  }

  void remove(CUdeviceptr address) {
    std::lock_guard lock(mutex_);
    if (auto token = tokens_.extract(address)) entries_.erase(token.mapped());
  }

  // The next batch of a block's pages. The caller holds the fork mutex.
  std::vector<Descriptor> export_batch(const PageRequest &request, PageReply &reply) {
    Entry entry = find(request.block);
    reply.total_bytes = entry.end - entry.begin;
    TORCH_CHECK(request.offset_bytes < reply.total_bytes, "moonpool: the shared tensor has no such page");
    DriverScope scope(entry.device);
    std::vector<Descriptor> pages;
    for (CUdeviceptr at = entry.begin + request.offset_bytes; at < entry.end && pages.size() < batch_pages;) {
      Page page = page_at(at);
      TORCH_CHECK(page.begin == at, "moonpool: the shared tensor has no such page");
      try {
        pages.push_back(export_page(at));
      } catch (const c10::Error &) {
        if (pages.empty()) throw;
        break;  // A process that is short of descriptors sends smaller batches.
      }
      reply.page_bytes[pages.size() - 1] = page.end - page.begin;
      at = page.end;
    }
    find(request.block);  // Had it been freed meanwhile, other pages might have taken its addresses.
    return pages;
  }

 private:
  struct Page {
    CUdeviceptr begin, end;
  };

  // cuda.h describes the call only for cuMemAlloc. In mapped memory it gives one mapping, and NCCL relies on that too.
  static Page page_at(CUdeviceptr address) {
    CUdeviceptr begin = 0;
    size_t size = 0;
    MP_DRIVER_CHECK(cuMemGetAddressRange, &begin, &size, address);
    return {begin, begin + size};
  }

  static Descriptor export_page(CUdeviceptr address) {
    CUmemGenericAllocationHandle page = 0;
    int number = -1;
    MP_DRIVER_CHECK(cuMemRetainAllocationHandle, &page, reinterpret_cast<void *>(address));
    auto release = c10::make_scope_exit([&] { driver().cuMemRelease(page); });
    CUresult code = driver().cuMemExportToShareableHandle(&number, page, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
    // _runtime/sharing.py knows these words, and sends a copy.
    TORCH_CHECK(code == CUDA_SUCCESS || properties_of(page).location.type == CU_MEM_LOCATION_TYPE_DEVICE,
                "moonpool: the driver cannot share this tensor's host pages");
    check_sharing("cuMemExportToShareableHandle", code);
    fcntl(number, F_SETFD, FD_CLOEXEC);
    return Descriptor(number);
  }

  Entry find(const Token &token) {
    std::lock_guard lock(mutex_);
    auto found = entries_.find(token);
    TORCH_CHECK(found != entries_.end(),
                "moonpool: the sender no longer has this shared tensor. Send a tensor anew for each time that it is "
                "opened, or keep it alive in the sender.");
    return found->second;
  }

  std::mutex mutex_;  // No driver call runs under it.
  std::unordered_map<CUdeviceptr, Token> tokens_;
  std::map<Token, Entry> entries_;
};

}  // namespace moonpool_torch
