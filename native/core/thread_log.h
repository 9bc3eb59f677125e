// One thread's way into the recorder, and what that thread is in the middle of.
#pragma once

#include <algorithm>
#include <atomic>
#include <memory>
#include <vector>

#include "core/account.h"
#include "core/clock.h"
#include "core/files.h"
#include "core/ring.h"

namespace opscope {

extern std::atomic<uint16_t> g_features;   // what any sink wants now, less the detail in a light step
extern std::atomic<uint16_t> g_held_back;  // what a light step leaves out; 0 in a detailed one
extern std::atomic<bool> g_steps_are_light;
extern std::atomic<uint32_t> g_generation;  // changes when rings must move to another folder

inline bool wanted(uint16_t features) { return g_features.load(std::memory_order_relaxed) & features; }

inline uint16_t held_back() { return g_held_back.load(std::memory_order_relaxed); }

inline bool steps_are_light() { return g_steps_are_light.load(std::memory_order_relaxed); }

inline void prefetch_to_write(const Event& event) {
#if defined(__x86_64__)
  // The builtin asks only for a copy to read, unless the build targets one kind of CPU.
  asm("prefetchw %0" : : "m"(event));
#else
  __builtin_prefetch(&event, 1);
#endif
}

// Computes self times without a stack. It sums the self times of all closed intervals, and an interval's
// nested time is how much that sum grew while the interval was open.
class Nesting {
 public:
  struct Open {
    int64_t start, covered;
  };
  struct Closed {
    int64_t start, duration, nested;
  };

  Open open(int64_t now) const { return {now, covered_}; }
  Closed peek(const Open& open, int64_t now) const {
    const int64_t duration = std::max<int64_t>(now - open.start, 0);
    return {open.start, duration, std::clamp<int64_t>(covered_ - open.covered, 0, duration)};
  }
  [[gnu::hot]] Closed close(const Open& open, int64_t now) {
    const Closed closed = peek(open, now);
    covered_ += closed.duration - closed.nested;
    return closed;
  }

 private:
  int64_t covered_ = 0;
};

// What an allocation or an operator is attributed to.
struct Context {
  Id layer = 0;
  Id outermost_operator = 0;
  uint16_t depth = 0;  // of operators
  Phase phase = Phase::kNone;
  bool in_graph = false;
};

struct OpenOperator {
  const void* key;
  Nesting::Open span, layer_call;
  Context outer;
  Id name, detail;
  uint16_t feature;
  bool is_backward_task, is_site;
};

struct OpenPhase {
  Nesting::Open interval;
  Context outer;
  Id name;
  Phase phase;  // none if it only repeats the phase around it
  bool drives_steps, recorded;
};

struct OpenCall {
  Nesting::Open call;
  Account *function, *outer_payer;
};

// What the kernel last said of a thread's turns on a CPU.
struct TurnReading {
  int64_t time = 0, ran = 0, sleeps = 0;  // the time is 0 if there is no reading
  int64_t preempted = 0;                  // the running total that has been written
  int64_t in_line = 0, off_cpu = 0;       // running totals, when the first was last read
};

struct LateRing;      // in thread_log.cpp
struct GraphRun;      // in graphs.h
struct ThreadCaches;  // of names, in operators.cpp
struct StackCache;    // of Python stacks, in the binding

// Logs are pooled and never freed, so a pointer to one stays safe after its thread has gone.
struct alignas(64) ThreadLog {
  [[gnu::hot]] void emit(Table table, uint16_t feature, Id on_track, int64_t start, int64_t f0,
                         int64_t f1 = 0, int64_t f2 = 0, int64_t f3 = 0, int64_t f4 = 0, int64_t f5 = 0) {
    if (written >= limit || generation != g_generation.load(std::memory_order_relaxed)) {
      if (!make_room()) return;
    }
    ring->events[written & slot_mask] = {table, 0, feature, on_track, start, {f0, f1, f2, f3, f4, f5}};
    // The drain read this line last time round; asking for it early hides the trip between cores.
    prefetch_to_write(ring->events[(written + 2) & slot_mask]);
    ring->written.store(++written, std::memory_order_release);
  }

  void emit(Table table, uint16_t feature, const Nesting::Closed& interval, int64_t f2, int64_t f3 = 0,
            int64_t f4 = 0, int64_t f5 = 0) {
    emit(table, feature, track, interval.start, interval.duration, interval.nested, f2, f3, f4, f5);
  }

  void emit(const Event& event) {
    const int64_t* f = event.field;
    emit(Table(event.table), event.feature, event.track, event.start, f[0], f[1], f[2], f[3], f[4], f[5]);
  }

  void set_context(const Context& next) {
    context = next;
    in_operator.store(next.depth > 0, std::memory_order_relaxed);
    show_place();
  }

  // Publishes the layer and operator for the sampler, and in the ring for a reader after a crash.
  [[gnu::always_inline]] void show_place() {
    const uint64_t packed = uint64_t{context.outermost_operator} << 32 | context.layer;
    place.store(packed, std::memory_order_relaxed);
    if (ring) ring->place = packed;
  }

  bool make_room();  // for the next events; false if the thread has no ring
  // Operators that opscope runs, or that a compiler runs while tracing, are not the program's work.
  bool ignores_operators() const { return muted || context.phase == Phase::kCompile; }

  Ring* ring = nullptr;
  uint64_t written = 0, limit = 0, slot_mask = 0;
  uint32_t generation = 0;
  Id track = 0;
  Context context;
  std::atomic<bool> in_operator{false};  // for the sampler
  bool muted = false;                    // while opscope's own Python code runs
  std::atomic<uint64_t> place{0};        // for the sampler: outermost operator << 32 | layer
  Nesting spans;
  std::vector<OpenOperator> operators;
  GraphRun* graph = nullptr;  // the innermost one that is running
  ThreadCaches* caches = nullptr;
  int64_t last_edge = 0, next_turn_reading = 0;  // see gauges::pass_edge
  // An operator in a phase uses only the fields above, which share two cache lines.

  uint64_t loose_node = 0;  // the next autograd node when an operator began outside any phase
  TurnReading turn;
  Nesting layers, phases, calls;
  std::vector<OpenPhase> open_phases;
  StackCache* stacks = nullptr;

  uint64_t linked_sequence = 0;  // autograd nodes before this one have their layer
  Id backward_link = 0;          // the layer of the latest backward node that has a forward operator
  void* module = nullptr;        // the innermost module being called
  Id module_identity = 0;
  Phase module_phase = Phase::kNone;
  Id next_collective = 0;  // the detail for the collective that the running call will start

  std::vector<OpenCall> open_calls;
  std::vector<uint32_t> running;  // how many calls of each function are open, by its account's index
  Account* payer = nullptr;

  // The recorder's lock guards these.
  Mapping mapping;
  std::shared_ptr<LateRing> late_ring;     // takes the place of a ring that the disk was too slow for
  uint64_t ring_number = 0, gathered = 0;  // the number is 0 for a ring that is in no file
  int thread_id = 0;                       // 0 while the log is in the pool
};

extern __thread ThreadLog* t_log;
ThreadLog& adopt_thread();

inline ThreadLog& this_thread() {
  ThreadLog* log = t_log;
  return __builtin_expect(log != nullptr, 1) ? *log : adopt_thread();
}

}  // namespace opscope
