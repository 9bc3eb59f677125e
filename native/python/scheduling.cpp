#include "python/scheduling.h"

#include <sched.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "core/thread_times.h"

namespace opscope::python {
namespace {

constexpr int64_t kLongestSwitch = 50'000;
constexpr uint64_t kSlice = 600'000;  // less than the kernel's least default, and more than a tick takes

// By a clock that each CPU has of its own.
std::optional<int64_t> last_ran_at(const std::string& thread) {
  const std::string text = read_file_start("/proc/" + thread + "/sched", 256);
  const size_t colon = text.find(':', text.find("se.exec_start"));
  long long milliseconds, nanoseconds;
  if (colon == text.npos ||
      std::sscanf(text.c_str() + colon, ": %lld.%lld", &milliseconds, &nanoseconds) != 2)
    return std::nullopt;
  return milliseconds * 1'000'000 + nanoseconds;
}

}  // namespace

int64_t cpu_time_of(int thread_id) {
  timespec time;
  // The kernel's own numbering of a thread's clock, which unlike a pthread handle is safe once it has gone.
  if (clock_gettime(static_cast<clockid_t>(~static_cast<unsigned>(thread_id) << 3 | 6), &time) != 0)
    return -1;
  return time.tv_sec * int64_t{1'000'000'000} + time.tv_nsec;
}

std::optional<bool> was_displaced(int thread_id, int64_t asleep_at) {
  const std::optional<int64_t> its = last_ran_at("self/task/" + std::to_string(thread_id));
  if (!its) return std::nullopt;
  const int64_t awake_for = cpu_time(CLOCK_THREAD_CPUTIME_ID) - asleep_at;  // this updates our own moment
  const std::optional<int64_t> own = last_ran_at("thread-self");
  if (!own) return std::nullopt;
  return *its >= *own - awake_for - kLongestSwitch && *its <= *own;
}

void ask_for_a_short_time_slice() {
  struct {  // the kernel's sched_attr, which glibc declares only from 2.41
    uint32_t size, policy;
    uint64_t flags;
    int32_t nice;
    uint32_t priority;
    uint64_t slice, deadline, period;
  } attributes{};
  // A filter of system calls may end the process for this one, as systemd's `~@resources` does.
  if (prctl(PR_GET_SECCOMP) != 0) return;
  if (syscall(SYS_sched_getattr, 0, &attributes, sizeof attributes, 0) != 0) return;
  attributes.slice = kSlice;
  if (attributes.policy == SCHED_OTHER) syscall(SYS_sched_setattr, 0, &attributes, 0);
}

}  // namespace opscope::python
