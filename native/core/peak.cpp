#include "core/peak.h"

#include <pthread.h>

#include <mutex>
#include <utility>

#include "core/clock.h"
#include "core/pages.h"

namespace opscope::peak {
namespace {

constexpr auto kRelaxed = std::memory_order_relaxed;
constexpr size_t kMostDevices = 33;

// The extremes are updated without a lock. Threads that race can make them wrong by one allocation.
struct alignas(64) Device {
  int64_t live() const { return of_first_thread.load(kRelaxed) + of_others.load(kRelaxed); }

  // A locked instruction waits for every cache miss before it, so the thread that came first, which makes
  // nearly all tensors in most programs, has a sum of its own that needs none.
  int64_t add(int64_t bytes) {
    if (first_thread.load(kRelaxed) == pthread_self())
      of_first_thread.store(of_first_thread.load(kRelaxed) + bytes, kRelaxed);
    else
      add_for_another_thread(bytes);
    return live();
  }

  [[gnu::noinline]] void add_for_another_thread(int64_t bytes) {
    if (pthread_t none{}; first_thread.load(kRelaxed) == none)
      first_thread.compare_exchange_strong(none, pthread_self());
    of_others.fetch_add(bytes, kRelaxed);
  }

  std::atomic<Id> name{0};
  std::atomic<pthread_t> first_thread{};
  std::atomic<int64_t> of_first_thread{0}, of_others{0}, peak{0}, peak_time{0}, least{0}, most{0};
};
Device g_devices[kMostDevices];  // an allocation that makes no peak reads only its own device's cache line

// The tensors that were alive at a device's peak, which may have been passed since.
struct Freed {
  PageVector<Event> tensors;
  int64_t peak_time = 0;
};

struct State {
  std::mutex lock;
  Freed freed[kMostDevices];
  uint64_t kept = 0;
};

State* g_state = new State;
[[maybe_unused]] const int g_fork_hook =
    pthread_atfork(nullptr, nullptr, [] { g_state = new State, clear(); });

Device& device_named(Id name) {
  for (Device& device : g_devices) {
    Id found = device.name.load(kRelaxed);
    if (found == name || (!found && (device.name.compare_exchange_strong(found, name) || found == name)))
      return device;
  }
  return g_devices[kMostDevices - 1];
}

}  // namespace

int64_t add(Id name, int64_t bytes) {
  Device& device = device_named(name);
  const int64_t live = device.add(bytes);
  if (live <= device.most.load(kRelaxed)) return 0;
  device.most.store(live, kRelaxed);
  if (live <= device.peak.load(kRelaxed)) return 0;
  const int64_t now = clock::now();
  device.peak.store(live, kRelaxed);
  device.peak_time.store(now, kRelaxed);
  return now;
}

void remove(Id name, int64_t bytes) {
  Device& device = device_named(name);
  const int64_t live = device.add(-bytes);
  if (live < device.least.load(kRelaxed)) device.least.store(live, kRelaxed);
}

bool includes(Id name, int64_t start) { return start <= device_named(name).peak_time.load(kRelaxed); }

int64_t bytes_of(Id name) { return device_named(name).peak.load(kRelaxed); }

void keep(Id name, const Event& freed_tensor) {
  Device& device = device_named(name);
  std::lock_guard lock(g_state->lock);
  const int64_t peak_time = device.peak_time.load(kRelaxed);
  Freed& freed = g_state->freed[&device - g_devices];
  if (std::exchange(freed.peak_time, peak_time) != peak_time) freed.tensors.clear();
  freed.tensors.push_back(freed_tensor);
  ++g_state->kept;
}

std::vector<Peak> peaks() {
  std::vector<Peak> all;
  for (const Device& device : g_devices) {
    if (device.peak) all.push_back({device.name, device.peak_time, device.peak});
  }
  return all;
}

uint64_t version() {
  std::lock_guard lock(g_state->lock);
  uint64_t sum = g_state->kept;
  for (const Device& device : g_devices) sum += device.peak_time.load(kRelaxed);
  return sum;
}

std::vector<Event> freed_tensors() {
  std::lock_guard lock(g_state->lock);
  std::vector<Event> all;
  for (const Freed& freed : g_state->freed) all.insert(all.end(), freed.tensors.begin(), freed.tensors.end());
  return all;
}

std::vector<Range> take_ranges() {
  std::vector<Range> ranges;
  for (Device& device : g_devices) {
    if (!device.name.load(kRelaxed)) break;
    const int64_t live = device.live();
    ranges.push_back({device.name.load(kRelaxed), device.least.exchange(live), device.most.exchange(live)});
  }
  return ranges;
}

int64_t live_bytes() {
  int64_t sum = 0;
  for (const Device& device : g_devices) sum += device.live();
  return sum;
}

void clear() {
  std::lock_guard lock(g_state->lock);
  for (Device& device : g_devices) {
    device.name = 0;
    device.of_others = -device.of_first_thread;  // which only that thread may write
    device.peak = device.peak_time = device.least = device.most = 0;
  }
  for (Freed& freed : g_state->freed) freed = {};
}

}  // namespace opscope::peak
