// The memory that one Python function is charged with.
#pragma once

#include <atomic>
#include <cstdint>

#include "core/event.h"

namespace opscope {

class Account {
 public:
  Account(Id function, Origin origin, uint32_t index) : function(function), origin(origin), index(index) {}

  // For the Python heap, where the interpreter's lock makes a plain addition safe.
  void charge_locked(int64_t bytes) {
    if (bytes > 0) add(locked_.allocated, bytes);
    add(locked_.held, bytes);
    if (bytes > 0) raise_peak();
  }
  void refund_locked(int64_t bytes) { add(locked_.allocated, -bytes); }

  // For tensors and arrays, from any thread.
  void charge(int64_t bytes) {
    if (bytes > 0) shared_.allocated += bytes;
    shared_.held += bytes;
    if (bytes > 0) raise_peak();
  }

  int64_t allocated() const { return locked_.allocated.load(kRelaxed) + shared_.allocated.load(kRelaxed); }
  int64_t held() const { return locked_.held.load(kRelaxed) + shared_.held.load(kRelaxed); }
  int64_t peak() const { return peak_.load(kRelaxed); }

  void reset() {
    locked_.allocated = locked_.held = shared_.allocated = shared_.held = peak_ = 0;
    reported_allocated = reported_held = 0;
  }

  const Id function;
  const Origin origin;
  const uint32_t index;  // dense, from 0
  int64_t reported_allocated = 0, reported_held = 0;

 private:
  static constexpr auto kRelaxed = std::memory_order_relaxed;
  struct Bytes {
    std::atomic<int64_t> allocated{0}, held{0};
  };

  static void add(std::atomic<int64_t>& sum, int64_t bytes) {
    sum.store(sum.load(kRelaxed) + bytes, kRelaxed);
  }
  void raise_peak() {
    if (const int64_t now = held(); now > peak()) peak_.store(now, kRelaxed);
  }

  Bytes locked_, shared_;
  std::atomic<int64_t> peak_{0};
};

}  // namespace opscope
