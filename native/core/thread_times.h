// The kernel's accounts of the calling thread's time, in nanoseconds.
#pragma once

#include <sys/resource.h>
#include <time.h>

#include <cstdint>
#include <cstdlib>

#include "core/files.h"

namespace opscope {

inline int64_t cpu_time(clockid_t whose) {
  timespec time{};
  clock_gettime(whose, &time);
  return time.tv_sec * int64_t{1'000'000'000} + time.tv_nsec;
}

// Most kernels count it in ticks of a few milliseconds.
inline int64_t time_in_the_kernel() {
  rusage usage{};
  getrusage(RUSAGE_THREAD, &usage);
  return usage.ru_stime.tv_sec * int64_t{1'000'000'000} + usage.ru_stime.tv_usec * 1000;
}

inline int64_t page_faults() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_minflt + usage.ru_majflt;
}

struct Switches {
  int64_t sleeps, preemptions;
};

inline Switches context_switches() {
  rusage usage{};
  getrusage(RUSAGE_THREAD, &usage);
  return {usage.ru_nvcsw, usage.ru_nivcsw};
}

inline int64_t second_number_in(const char* path) {
  const std::string numbers = read_file_start(path, 80);
  const size_t second = numbers.find(' ');
  return second == numbers.npos ? 0 : std::atoll(numbers.c_str() + second);
}

inline int64_t time_in_line_for_a_cpu() { return second_number_in("/proc/thread-self/schedstat"); }

// A clock that stands still while the thread runs or is ready to.
inline int64_t time_asleep() {
  return cpu_time(CLOCK_MONOTONIC) - cpu_time(CLOCK_THREAD_CPUTIME_ID) - time_in_line_for_a_cpu();
}

}  // namespace opscope
