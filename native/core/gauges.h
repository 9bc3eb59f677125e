// The counters that hold for the whole run: the machine's speed, and how much memory is in use.
// Readings grow rarer as the run goes on. Only `measure_memory_now` takes one before it is due.
#pragma once

#include "core/thread_log.h"

namespace opscope::gauges {

// Called between two steps, on the thread that takes them. It times a fixed loop, and reads how long this
// thread has run and waited for a CPU. With those, a slower machine can be told from a slower program.
void measure_machine(ThreadLog& thread, int64_t now);

void measure_preemption(ThreadLog& thread, int64_t now);
int64_t cost_of_turn_readings();  // the nanoseconds that this has taken in detailed steps

// Called where an operator or a phase begins or ends. If the thread lost its CPU since the last such edge,
// this writes for how long. Otherwise one long wait would pass for slow code wherever it fell.
[[gnu::always_inline]] inline int64_t pass_edge(ThreadLog& thread, int64_t now) {
  if (__builtin_expect(now > thread.next_turn_reading, 0)) measure_preemption(thread, now);
  return thread.last_edge = now;
}

// Ends a stretch that was partly opscope's own work, so that a wait in it is not taken from the program's.
inline void skip_to(ThreadLog& thread, int64_t now) {
  thread.turn.time = thread.next_turn_reading = 0;
  pass_edge(thread, now);
}

// A recording without steps gets its readings at its two ends, if one thread calls both of these. The caller
// lets only one thread at a time into them.
void begin_recording(const ThreadLog& thread);
void end_recording(ThreadLog& thread);

// The resident size, and the least and the most tensor bytes on each device since the last reading.
// A background thread is `patient`: it leaves readings to the steps, unless those are rare.
void measure_memory(ThreadLog& thread, int64_t now, bool patient);
void measure_memory_now(ThreadLog& thread);

}  // namespace opscope::gauges
