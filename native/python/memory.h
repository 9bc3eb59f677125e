// Two ways to read the interpreter's memory without holding its lock.
#pragma once

#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstring>

namespace opscope::python {

// For the calling thread's own frames, which cannot change under it.
struct OwnMemory {
  static constexpr bool kMayTear = false;

  template <typename Value>
  Value get(const Value* address) {
    return *address;
  }
  bool copy(void* to, const void* from, size_t size) { return std::memcpy(to, from, size); }
  bool failed() const { return false; }
};

// For other threads' frames. The kernel does the copying, so a stale address is an error and not a crash.
class CheckedMemory {
 public:
  static constexpr bool kMayTear = true;

  template <typename Value>
  Value get(const Value* address) {
    Value value{};
    copy(&value, address, sizeof value);
    return value;
  }

  bool copy(void* to, const void* from, size_t size) {
    auto address = reinterpret_cast<uintptr_t>(from);
    for (auto* out = static_cast<char*>(to); size && !failed_;) {
      const size_t within = address % kBlockSize, part = std::min(size, kBlockSize - within);
      if (const char* block = block_at(address - within)) std::memcpy(out, block + within, part);
      out += part, address += part, size -= part;
    }
    return !failed_;
  }

  bool failed() const { return failed_; }

  void refresh() {
    failed_ = false;
    std::fill(std::begin(addresses_), std::end(addresses_), kNoBlock);
  }

 private:
  static constexpr size_t kBlockSize = 2048, kBlocks = 32;  // a block never spans two pages
  static constexpr uintptr_t kNoBlock = 1;

  const char* block_at(uintptr_t address) {
    const size_t index = address / kBlockSize % kBlocks;
    if (addresses_[index] != address) {
      const iovec to{blocks_[index], kBlockSize}, from{reinterpret_cast<void*>(address), kBlockSize};
      failed_ = process_vm_readv(process_, &to, 1, &from, 1, 0) != static_cast<ssize_t>(kBlockSize);
      addresses_[index] = failed_ ? kNoBlock : address;
    }
    return failed_ ? nullptr : blocks_[index];
  }

  const pid_t process_ = getpid();
  bool failed_ = true;  // until the first refresh
  uintptr_t addresses_[kBlocks];
  char blocks_[kBlocks][kBlockSize];
};

}  // namespace opscope::python
