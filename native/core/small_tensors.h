// The sizes of small tensors that light steps allocate. A host-bound model makes thousands in each step, and
// the ledger would cost it several percent. These count towards the live bytes, but have no owner.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "core/event.h"
#include "core/files.h"

namespace opscope {

// Allocators align tensors to 64 bytes, so each has an entry of its own in a shadow of the address space, and
// no lock is needed. Pages of the shadow take memory only where there are small tensors.
class SmallTensors {
 public:
  static constexpr int64_t kLargest = (1 << 15) - 1;

  struct Tensor {
    Id device = 0;
    int64_t bytes = 0;  // 0 for none
  };

  // False if it has no entry. `unseen` gets the size of a tensor at this address whose end was missed.
  bool put(const void* address, Tensor tensor, int64_t& unseen) {
    const auto number = reinterpret_cast<uintptr_t>(address);
    Region* region = region_of(number);
    if (!region) region = add_region(number, tensor.device);
    if (!region || region->device != tensor.device) return false;
    std::atomic<uint16_t>& entry = region->sizes[number % kRegionSize / kAlignment];
    // Not an exchange, which would stall the thread for the cache miss that an entry mostly is.
    if (!(region->written.load(kRelaxed) >> number % kRegionSize / kPartSize & 1))
      region->write_first(number);
    unseen = entry.load(kRelaxed);
    entry.store(static_cast<uint16_t>(tensor.bytes), kRelaxed);
    region->add_to_count(!unseen);
    return true;
  }

  Tensor take(const void* address) {
    const auto number = reinterpret_cast<uintptr_t>(address);
    Region* region = region_of(number);
    if (!region) return {};
    std::atomic<uint16_t>& entry = region->sizes[number % kRegionSize / kAlignment];
    const int64_t bytes = entry.load(kRelaxed);
    if (bytes) entry.store(0, kRelaxed), region->add_to_count(-1);
    return {region->device, bytes};
  }

  // Threads may miss each other's changes, which is good enough to tell whether tensors pile up.
  size_t count() const {
    int64_t sum = 0;
    for (const Region& region : regions_) sum += region.count.load(kRelaxed);
    return std::max<int64_t>(sum, 0);
  }

  // Regions stay mapped, since another thread may be freeing a tensor.
  void clear() {
    KeepErrno keep;
    for (Region& region : regions_) {
      if (const uint32_t number = region.number; number && number != kClaimed)
        madvise(region.sizes, sizeof(Sizes), MADV_DONTNEED), region.count = 0, region.written = 0;
    }
  }

 private:
  static constexpr auto kRelaxed = std::memory_order_relaxed;
  static constexpr uintptr_t kAlignment = 64, kRegionSize = 16 << 20, kMostRegions = 4096;
  static constexpr uintptr_t kPartSize = kRegionSize / 64, kEntriesOfAPage = 2048;

  using Sizes = std::atomic<uint16_t>[kRegionSize / kAlignment];

  struct alignas(32) Region {
    void add_to_count(int change) { count.store(count.load(kRelaxed) + change, kRelaxed); }

    // Reading a new page and then writing it would take two page faults.
    [[gnu::noinline]] void write_first(uintptr_t address) {
      const uintptr_t part = address % kRegionSize / kPartSize, first = part * kPartSize / kAlignment;
      for (uintptr_t at = 0; at < kPartSize / kAlignment; at += kEntriesOfAPage)
        sizes[first + at].fetch_add(0);
      written.fetch_or(uint64_t{1} << part, kRelaxed);
    }

    std::atomic<uint32_t> number{0};  // 0 while it is free, and kClaimed while it is being set up
    Id device = 0;
    std::atomic<uint16_t>* sizes = nullptr;
    std::atomic<int64_t> count{0};
    std::atomic<uint64_t> written{0};  // a bit for each part
  };
  static constexpr uint32_t kClaimed = UINT32_MAX;

  Region* region_of(uintptr_t address) {
    Region& region = regions_[address / kRegionSize % kMostRegions];
    const bool is_its = region.number.load(std::memory_order_acquire) == address / kRegionSize + 1;
    return is_its && address % kAlignment == 0 ? &region : nullptr;
  }

  [[gnu::noinline]] Region* add_region(uintptr_t address, Id device) {
    KeepErrno keep;
    Region& region = regions_[address / kRegionSize % kMostRegions];
    uint32_t free = 0;
    if (address % kAlignment || address / kRegionSize + 1 >= kClaimed ||
        !region.number.compare_exchange_strong(free, kClaimed))
      return nullptr;
    void* memory = mmap(nullptr, sizeof(Sizes), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) return nullptr;
    region.device = device, region.sizes = static_cast<std::atomic<uint16_t>*>(memory);
    region.number.store(static_cast<uint32_t>(address / kRegionSize + 1), std::memory_order_release);
    return &region;
  }

  Region regions_[kMostRegions];
};

}  // namespace opscope
