#include "core/gauges.h"

#include <pthread.h>
#include <time.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "core/peak.h"
#include "core/recorder.h"
#include "core/thread_times.h"

namespace opscope::gauges {
namespace {

// A measurement takes about 20 microseconds. A short run needs them often, and a long one must not feel them.
constexpr int64_t kShortestGap = 4'000'000, kLongestGap = 2'000'000'000;
constexpr int64_t kShortestPatience = 50'000'000, kShortRun = 3'000'000'000;
// Reading a thread's turns takes 2 microseconds. A scheduler hands a CPU over for a millisecond or more.
constexpr int64_t kTurnReadingGap = 500'000, kShortestPreemption = 100'000;

std::atomic<int64_t> g_first_step{0}, g_last_machine{0}, g_last_memory{0}, g_cost_of_turn_readings{0};

// A forked process shares its parent's pages until either writes to them.
std::atomic<bool> g_is_fork{false};
std::atomic<int64_t> g_unshared{0}, g_resident{0}, g_most_resident{0}, g_most_resident_at{0};
std::atomic<int64_t> g_peak_before{INT64_MAX};  // resident, until the first reading of a recording

struct PageWalk {
  int64_t time = 0, cost = 0, faults = 0, resident = 0, count = 0;
} g_last_walk;

[[maybe_unused]] const int g_fork_hook = pthread_atfork(
    nullptr, nullptr, [] { g_is_fork = true, g_unshared = g_most_resident = 0, g_last_walk = {}; });

bool is_due(std::atomic<int64_t>& last, int64_t now, int64_t since, int64_t shortest, int64_t factor = 1) {
  const int64_t age = now - since;
  const int64_t gap =
      std::clamp(std::max(age / 300, (age - kShortRun) / 100), shortest, kLongestGap) * factor;
  int64_t before = last.load(std::memory_order_relaxed);
  return now - before >= gap && last.compare_exchange_strong(before, now);
}

// The loop uses the vector units, so it slows down when a neighbour shares the core. Its array is so small
// that the state of the caches does not matter.
int64_t time_reference_loop() {
  static float values[512];
  int64_t start = 0;
  for (int round = -10; round < 100; ++round) {
    if (round == 0) start = clock::now();
    for (float& value : values) value = value * 0.5f + 1;
    asm volatile("" : : "r"(values) : "memory");
  }
  return clock::now() - start;
}

int64_t bytes_after(const std::string& text, const char* label) {
  const size_t at = text.find(label);
  return at == text.npos ? 0 : std::atoll(text.c_str() + at + std::strlen(label)) << 10;
}

// Mirrors `Gauge` in formats/kinds.py.
Id gauge(const std::string& name) { return recorder::define_name(SpanKind{}, "opscope", name); }

void write_counter(ThreadLog& thread, Id name, int64_t now, double value, uint16_t feature = kSteps) {
  Event event{kCounters, 0, feature, thread.track, now, {name}};
  std::memcpy(&event.field[1], &value, sizeof value);
  thread.emit(event);
}

struct Reading {
  int64_t time, waited, ran, of_process, in_kernel, loop;
};
Reading g_at_start{};
Id g_starting_track = 0;

Reading read_machine(int64_t now) {
  // The wait comes first. Reading a CPU clock often ends the thread's turn, and that wait is after `now`.
  return {now,
          time_in_line_for_a_cpu(),
          cpu_time(CLOCK_THREAD_CPUTIME_ID),
          cpu_time(CLOCK_PROCESS_CPUTIME_ID),
          time_in_the_kernel(),
          time_reference_loop()};
}

void write_reading(ThreadLog& thread, const Reading& reading) {
  static const Id loop = gauge("reference loop, ns"), ran = gauge("on a CPU, ns"),
                  waited = gauge("waiting for a CPU, ns"), others = gauge("other threads on a CPU, ns"),
                  in_kernel = gauge("in the kernel, ns");
  write_counter(thread, waited, reading.time, reading.waited);
  write_counter(thread, ran, reading.time, reading.ran);
  write_counter(thread, others, reading.time, reading.of_process - reading.ran);
  write_counter(thread, in_kernel, reading.time, reading.in_kernel);
  write_counter(thread, loop, reading.time, reading.loop);
}

// A thread that is woken, as by the GIL, may stand in line far longer than it slept. This gives the least
// that it can have, between two totals of its time off a CPU. It is 0 if the thread mostly slept.
int64_t in_line_after_a_nap(TurnReading& turn, int64_t was_off_cpu, int64_t off_cpu) {
  if (off_cpu - turn.off_cpu < kShortestPreemption) return 0;
  const int64_t total = time_in_line_for_a_cpu(), earlier = was_off_cpu - turn.off_cpu;
  const int64_t in_line = std::min(total - turn.in_line - earlier, off_cpu - was_off_cpu);
  turn.in_line = total, turn.off_cpu = off_cpu;
  return 2 * in_line > off_cpu - was_off_cpu ? in_line : 0;
}

// The kernel walks every page to answer, so this runs on our own thread, for 1% of the time or less.
// A process gains a page through a fault, or when its parent writes to a shared one, which is rare.
void measure_unshared(int64_t now) {
  constexpr int64_t kLeastChange = 2 << 20;
  PageWalk& last = g_last_walk;
  const int64_t gap = now - last.time, age = last.time - recorder::open_since();
  // The first few come sooner, or a large worker would end before there are enough to show growth.
  if (!g_is_fork || gap < std::max(std::min<int64_t>(25 * last.count, 100) * last.cost, age / 8)) return;
  const int64_t faults = page_faults();
  const int64_t change = (faults - last.faults) * getpagesize() + std::abs(g_resident - last.resident);
  if (change < std::max(kLeastChange, g_unshared / 32) && gap < 7 * age) return;
  const int64_t began = cpu_time(CLOCK_THREAD_CPUTIME_ID);  // time spent waiting for a CPU is not a cost
  const std::string sums = read_file_start("/proc/self/smaps_rollup", 2048);
  g_unshared = bytes_after(sums, "Private_Dirty:");
  last = {now, cpu_time(CLOCK_THREAD_CPUTIME_ID) - began, faults, g_resident, last.count + 1};
}

}  // namespace

[[gnu::hot]] void measure_machine(ThreadLog& thread, int64_t now) {
  if (g_first_step.load(std::memory_order_relaxed) < recorder::open_since()) g_first_step = now;
  if (!wanted(kSteps) || !is_due(g_last_machine, now, g_first_step, kShortestGap)) return;
  write_reading(thread, read_machine(now));
  measure_memory(thread, now, false);
}

void measure_preemption(ThreadLog& thread, int64_t now) {
  thread.next_turn_reading = now + kTurnReadingGap;
  TurnReading& turn = thread.turn;
  const int64_t before = std::exchange(turn.time, 0);
  // Over many light steps the waits fall evenly, so their sum is enough.
  if (!wanted(kSteps) ||
      (steps_are_light() && now - g_first_step.load(std::memory_order_relaxed) > kShortRun))
    return;
  const Switches switches = context_switches();
  const int64_t ran = cpu_time(CLOCK_THREAD_CPUTIME_ID);
  const int64_t off_cpu = now - ran, was_off_cpu = before - turn.ran;
  // A thread that did not sleep was ready to run whenever it did not.
  const int64_t in_line = switches.sleeps == turn.sleeps ? off_cpu - was_off_cpu
                                                         : in_line_after_a_nap(turn, was_off_cpu, off_cpu);
  const int64_t lost = std::min(in_line, now - thread.last_edge);
  turn.time = now, turn.ran = ran, turn.sleeps = switches.sleeps;
  // A longer reading has lost the CPU itself. One for opscope's own work is made in light steps too.
  if (const int64_t took = clock::now() - now;
      took < kShortestPreemption && !thread.muted && !steps_are_light())
    g_cost_of_turn_readings += took;
  // gVisor counts no switches at all.
  const bool is_known = before >= recorder::open_since() && switches.sleeps + switches.preemptions > 0;
  if (!is_known || lost < kShortestPreemption) return;
  static const Id name = gauge("preempted, ns");
  write_counter(thread, name, thread.last_edge, turn.preempted);
  write_counter(thread, name, now, turn.preempted += lost);
}

int64_t cost_of_turn_readings() { return g_cost_of_turn_readings; }

void begin_recording(const ThreadLog& thread) {
  g_starting_track = thread.track;
  g_peak_before = bytes_after(read_file_start("/proc/self/status", 4096), "VmHWM:");
  g_at_start = read_machine(clock::now());
}

void end_recording(ThreadLog& thread) {
  const bool had_steps = g_last_machine >= g_at_start.time;
  if (std::exchange(g_starting_track, 0) == thread.track && wanted(kSteps) && !had_steps) {
    write_reading(thread, g_at_start);
    write_reading(thread, read_machine(clock::now()));
  }
  measure_memory_now(thread);
}

void measure_memory(ThreadLog& thread, int64_t now, bool patient) {
  const int64_t since = patient ? recorder::open_since() : g_first_step.load(std::memory_order_relaxed);
  if (patient && wanted(kMemory)) measure_unshared(now);
  if (wanted(kMemory) && is_due(g_last_memory, now, since, patient ? kShortestPatience : 0, 1 + patient))
    measure_memory_now(thread);
}

void measure_memory_now(ThreadLog& thread) {
  if (!wanted(kMemory)) return;
  static const Id resident = gauge("resident bytes"), own = gauge("private bytes"),
                  most = gauge("most resident bytes"), unshared = gauge("unshared bytes");
  const int64_t now = clock::now();
  const std::string status = read_file_start("/proc/self/status", 4096);
  const int64_t size = bytes_after(status, "VmRSS:"), highest = bytes_after(status, "VmHWM:");
  write_counter(thread, resident, now, g_resident = size, kMemory);
  write_counter(thread, own, now, size - bytes_after(status, "RssFile:") - bytes_after(status, "RssShmem:"),
                kMemory);
  // The first reading of a recording may be of a peak from before it.
  const bool is_first = g_most_resident_at.exchange(now) < recorder::open_since();
  const bool is_stale = g_peak_before.exchange(INT64_MAX) >= highest && is_first;
  if (g_most_resident.exchange(highest) < highest || is_first)
    write_counter(thread, most, now, is_stale ? size : highest, kMemory);
  if (g_is_fork) write_counter(thread, unshared, now, g_unshared, kMemory);
  for (const peak::Range& range : peak::take_ranges()) {
    const std::string device = recorder::name_of(range.device);
    write_counter(thread, gauge("least tensor bytes on " + device), now, range.least, kMemory);
    write_counter(thread, gauge("most tensor bytes on " + device), now, range.most, kMemory);
  }
}

}  // namespace opscope::gauges
