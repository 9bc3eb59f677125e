#include "core/ticker.h"

#include <sched.h>
#include <signal.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

namespace opscope {

int this_thread_id() { return static_cast<int>(syscall(SYS_gettid)); }

Ticker::Ticker(const char* name, std::function<int64_t()> tick) : name_(name), tick_(std::move(tick)) {
  sem_init(&wakeups_, 0, 0);
}

bool Ticker::start(int64_t first_wait) {
  if (running_) return true;
  first_wait_ = first_wait;
  stopping_ = false;
  sigset_t all, previous;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &previous);
  running_ = pthread_create(&thread_, nullptr, run, this) == 0;
  pthread_sigmask(SIG_SETMASK, &previous, nullptr);
  return running_;
}

void Ticker::stop() {
  if (!running_) return;
  stopping_ = true;
  wake();
  pthread_join(thread_, nullptr);
  running_ = false;
  // The kernel lists a thread for a moment after the join, and Python warns at a fork if it sees one.
  const int gone = thread_id_.exchange(0);
  for (int tries = 0; tries < 1000 && syscall(SYS_tgkill, getpid(), gone, 0) == 0; ++tries) sched_yield();
}

void* Ticker::run(void* argument) {
  Ticker& self = *static_cast<Ticker*>(argument);
  self.thread_id_ = this_thread_id();
  pthread_setname_np(pthread_self(), self.name_);
  for (int64_t wait = self.first_wait_;; wait = self.tick_()) {
    timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    wait += deadline.tv_nsec;
    deadline.tv_sec += wait / 1'000'000'000;
    deadline.tv_nsec = wait % 1'000'000'000;
    if (!self.stopping_) sem_timedwait(&self.wakeups_, &deadline);
    while (sem_trywait(&self.wakeups_) == 0) {
    }
    if (self.stopping_) return nullptr;
  }
}

}  // namespace opscope
