// The receiver's mappings of other processes' blocks: each has addresses of its own, and just that block's pages.
#pragma once

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <map>
#include <memory>
#include <set>

#include "page_client.hpp"

namespace moonpool_torch {

// It is filled and destroyed in a DriverScope, and destroyed only once no work uses it.
class ImportedBlock {
 public:
  explicit ImportedBlock(DeviceIndex device) : device(device) {}
  ImportedBlock(const ImportedBlock &) = delete;

  ~ImportedBlock() {
    if (mapped_bytes_) driver().cuMemUnmap(address_, mapped_bytes_);
    if (reserved_bytes_) driver().cuMemAddressFree(address_, reserved_bytes_);
  }

  void append(const Descriptor &file, size_t page_bytes, size_t total_bytes) {
    if (!reserved_bytes_) reserve(total_bytes);
    CUmemGenericAllocationHandle page = 0;
    MP_DRIVER_CHECK(cuMemImportFromShareableHandle, &page, reinterpret_cast<void *>(intptr_t{file.get()}),
                    CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    auto release = c10::make_scope_exit([&] { driver().cuMemRelease(page); });  // The mapping keeps the page.
    MP_DRIVER_CHECK(cuMemMap, address_ + mapped_bytes_, page_bytes, 0, page, 0);
    CUdeviceptr mapped = address_ + std::exchange(mapped_bytes_, mapped_bytes_ + page_bytes);
    // As in the sender, the CPU may use host pages where the driver allows. Kernels and copies do without that.
    CUmemAccessDesc for_cpu{properties_of(page).location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    if (for_cpu.location.type != CU_MEM_LOCATION_TYPE_DEVICE) driver().cuMemSetAccess(mapped, page_bytes, &for_cpu, 1);
  }

  void grant(DeviceIndex user) {
    CUmemAccessDesc access{{CU_MEM_LOCATION_TYPE_DEVICE, user}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    MP_DRIVER_CHECK(cuMemSetAccess, address_, mapped_bytes_, &access, 1);
    users_.insert(user);
  }

  void *address() const { return reinterpret_cast<void *>(address_); }
  const std::set<DeviceIndex> &users() const { return users_; }

  const DeviceIndex device;

 private:
  void reserve(size_t size) {
    CUmemAllocationProp kind{.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                             .requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
                             .location = {CU_MEM_LOCATION_TYPE_DEVICE, device}};
    size_t granularity = 0;
    MP_DRIVER_CHECK(cuMemGetAllocationGranularity, &granularity, &kind, CU_MEM_ALLOC_GRANULARITY_MINIMUM);
    MP_DRIVER_CHECK(cuMemAddressReserve, &address_, size, granularity, 0, 0);
    reserved_bytes_ = size;
  }

  CUdeviceptr address_ = 0;
  size_t reserved_bytes_ = 0, mapped_bytes_ = 0;
  std::set<DeviceIndex> users_;
};

// It must outlive the pointers that it gives.
class Imports {
 public:
  explicit Imports(std::function<bool(DeviceIndex)> has_capture) : has_capture_(std::move(has_capture)) {}

  // Maps a block for the current device. After the pointer has gone, PyTorch tells the sender that the block is free.
  std::shared_ptr<void> open(const std::string &handle) {
    unmap_closed();
    DeviceIndex device = c10::cuda::current_device();
    DriverScope scope(device);
    auto block = std::make_unique<ImportedBlock>(device);
    PageClient(handle).fetch(std::bind_front(&ImportedBlock::append, block.get()));
    block->grant(device);
    void *address = block->address();
    {
      std::lock_guard lock(mutex_);
      for (DeviceIndex peer : peers_[device]) block->grant(peer);
      open_.emplace(address, std::move(block));
    }
    return {address, [this](void *closed) { close(closed); }};
  }

  // Peer access between contexts does not cover mapped memory.
  void enable_peer(DeviceIndex owner, DeviceIndex user) {
    std::lock_guard lock(mutex_);
    for (auto &[address, block] : open_) {
      if (block->device != owner) continue;
      DriverScope scope(owner);
      block->grant(user);
    }
    peers_[owner].insert(user);
  }

 private:
  using Block = std::unique_ptr<ImportedBlock>;

  void close(void *address) {
    if (is_forked) return;
    Block block = (std::lock_guard(mutex_), std::move(open_.extract(address).mapped()));
    unmap(std::move(block));
    unmap_closed();
  }

  void unmap_closed() {
    auto blocks = (std::lock_guard(mutex_), std::exchange(closed_, {}));
    for (Block &block : blocks) unmap(std::move(block));
  }

  // Any stream may have work on the block, and cuMemUnmap does not always wait. Waiting for a device would invalidate a
  // capture there, so the block is kept for later then, as it is if the wait fails.
  void unmap(Block block) {
    if (std::none_of(block->users().begin(), block->users().end(), has_capture_)) {
      try {
        for (DeviceIndex user : block->users()) {
          DriverScope scope(user);
          C10_CUDA_CHECK(cudaDeviceSynchronize());
        }
        DriverScope scope(block->device);
        block.reset();
        return;
      } catch (const c10::Error &) {
        cudaGetLastError();  // A lost context shows in the job's own next call.
      }
    }
    std::lock_guard lock(mutex_);
    closed_.push_back(std::move(block));
  }

  const std::function<bool(DeviceIndex)> has_capture_;
  std::mutex mutex_;  // Guards the rest. It is not held while waiting for a device or a sender.
  std::map<void *, Block> open_;
  std::vector<Block> closed_;  // and still mapped
  std::map<DeviceIndex, std::set<DeviceIndex>> peers_;
};

}  // namespace moonpool_torch
