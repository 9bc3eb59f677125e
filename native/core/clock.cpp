#include "core/clock.h"

#include <time.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace opscope::clock {

std::atomic<const Line*> current_line{nullptr};

namespace {

int64_t read(clockid_t which) {
  timespec time;
  clock_gettime(which, &time);
  return time.tv_sec * int64_t{1'000'000'000} + time.tv_nsec;
}

int64_t wall_offset() {
  int64_t offset = 0, narrowest = INT64_MAX;
  for (int attempt = 0; attempt < 3; ++attempt) {
    const int64_t before = read(CLOCK_MONOTONIC), wall = read(CLOCK_REALTIME);
    const int64_t width = read(CLOCK_MONOTONIC) - before;
    if (width < narrowest) narrowest = width, offset = wall - before - width / 2;
  }
  return offset;
}

std::atomic<int64_t> g_offset{wall_offset()};

}  // namespace

int64_t system_now() { return read(CLOCK_MONOTONIC) + g_offset.load(std::memory_order_relaxed); }

void anchor() { g_offset.store(wall_offset(), std::memory_order_relaxed); }

void release() { current_line.store(nullptr, std::memory_order_release); }

#if defined(__x86_64__)

namespace {

constexpr int64_t kShortestBaseline = 10'000'000;
constexpr double kCatchUpNs = 1e9;      // an error is worked off over this long
constexpr int64_t kJumpNs = 1'000'000;  // a larger one means a suspend or a migration

struct Reading {
  uint64_t ticks;
  int64_t monotonic;
};

Reading read_both() {
  Reading best{};
  uint64_t narrowest = UINT64_MAX;
  for (int attempt = 0; attempt < 5; ++attempt) {
    const uint64_t before = __builtin_ia32_rdtsc();
    const int64_t monotonic = read(CLOCK_MONOTONIC);
    const uint64_t width = __builtin_ia32_rdtsc() - before;
    if (width < narrowest) narrowest = width, best = {before + width / 2, monotonic};
  }
  return best;
}

// The kernel checks that the counter is steady and equal across cores before it keeps time by it.
bool kernel_trusts_counter() {
  char source[16] = {};
  FILE* file = std::fopen("/sys/devices/system/clocksource/clocksource0/current_clocksource", "re");
  if (!file) return false;
  const bool trusted = std::fgets(source, sizeof source, file) && std::strcmp(source, "tsc\n") == 0;
  std::fclose(file);
  return trusted;
}

const bool g_trusted = kernel_trusts_counter();
Reading g_baseline = read_both();
Line g_lines[64];  // reused in turn, long after any reader has left
unsigned g_next_line = 0;

}  // namespace

void steer() {
  if (!g_trusted) return;
  const Reading reading = read_both();
  const int64_t elapsed = reading.monotonic - g_baseline.monotonic;
  if (elapsed < kShortestBaseline) return;
  const auto ticks = static_cast<int64_t>(reading.ticks - g_baseline.ticks);
  g_baseline = reading;

  const int64_t target = reading.monotonic + g_offset.load(std::memory_order_relaxed);
  const Line* old = current_line.load(std::memory_order_relaxed);
  const int64_t shown = old ? old->at(reading.ticks) : target;
  if (ticks <= 0 || std::llabs(target - shown) > kJumpNs) return release();

  const double slope = double(elapsed) / double(ticks) * (1 + double(target - shown) / kCatchUpNs);
  Line& line = g_lines[g_next_line++ % 64];
  line.ticks.store(reading.ticks, std::memory_order_relaxed);
  line.ns.store(shown, std::memory_order_relaxed);
  line.ns_per_tick.store(std::llround(std::ldexp(slope, 56)), std::memory_order_relaxed);
  current_line.store(&line, std::memory_order_release);
}

#else

void steer() {}

#endif

}  // namespace opscope::clock
