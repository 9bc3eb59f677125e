// The queue from one thread to the drain. It lies in a mapped file, so it outlives a killed process.
#pragma once

#include <atomic>
#include <cstdint>

#include "core/event.h"

namespace opscope {

struct Ring {
  static constexpr uint64_t kCapacity = 4096;  // 256 KiB, which stays in cache

  alignas(64) std::atomic<uint64_t> written;  // by the owner, after the event itself
  alignas(64) std::atomic<uint64_t> drained;  // by the drain, after the events are on disk
  alignas(64) Event events[kCapacity];
};
static_assert(sizeof(Ring) == 128 + Ring::kCapacity * sizeof(Event));

}  // namespace opscope
