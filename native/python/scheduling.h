// How the kernel's scheduler bears on samples: whether a thread had a CPU, and when the sampler gets one.
#pragma once

#include <cstdint>
#include <optional>

namespace opscope::python {

int64_t cpu_time_of(int thread_id);  // -1 once it has gone

// Whether that thread ran until the calling one took its CPU. `asleep_at` is the caller's own CPU time from
// before its last sleep. Nothing if the kernel does not tell.
std::optional<bool> was_displaced(int thread_id, int64_t asleep_at);

// On a busy CPU, a thread that wakes up waits until the running one's time slice ends or it falls asleep, so
// samples gather in sleeps. From Linux 6.12, a thread with a shorter slice need not wait.
void ask_for_a_short_time_slice();

}  // namespace opscope::python
