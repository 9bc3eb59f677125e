#include "python/wait_log.h"

#include "python/phases.h"
#include "python/stacks.h"

namespace opscope::python::wait_log {
namespace {

// Time is cut into epochs of 4.3 s. A process records in every epoch at first, and in half as many after each
// `kAllowance` events. Epochs are chosen by the clock, so those of the busiest process are recorded by all.
constexpr int kEpochBits = 32, kMostHalvings = 16;
constexpr int64_t kAllowance = 100'000, kMostInAnEpoch = 50'000;
// Unlike a server's requests, training steps repeat. Once they are light, the first of each epoch stand for
// all.
constexpr int64_t kUnthinned = 20'000, kEnoughEvents = 600, kEnoughSteps = 32;

struct Budget {
  bool has_enough_of_epoch() const {
    return in_epoch >= kMostInAnEpoch ||
           (steps_are_light() && written >= kUnthinned && in_epoch >= kEnoughEvents &&
            training_steps() - steps_before_epoch >= kEnoughSteps);
  }

  int64_t recording = 0, written = 0, epoch = 0, in_epoch = 0, gap_end = 0, steps_before_epoch = 0;
} g_budget;

[[maybe_unused]] const int g_fork_hook = pthread_atfork(nullptr, nullptr, [] {
  g_budget = {};
  t_doing.is_in_wait = false;  // the child never returns from the call that forked it
});

}  // namespace

thread_local Doing t_doing;

[[gnu::hot]] bool is_on() {
  if (!wanted(kStacks) || t_doing.is_in_wait) return false;
  const ThreadLog* const thread = t_log;  // a thread gets one only when it has something to write
  return !thread || !(thread->muted || thread->thread_id == housekeeping_thread_id());
}

[[gnu::hot]] bool is_on_at(int64_t now) { return now >= end_of_gap() && is_on(); }

Point here(int64_t time) {
  // A library's own thread gets a new state for each callback. What it does between two is not its wait.
  thread_local const uint64_t first_state = PyThreadState_GetID(PyThreadState_Get());
  const uint64_t state = PyThreadState_GetID(PyThreadState_Get());
  return {this_thread().track, t_doing.task ? t_doing.task : state == first_state ? 0 : int64_t(state), time};
}

Point acting(int64_t time) { return t_doing.is_in_callback ? t_doing.cause : here(time); }

int64_t end_of_gap() { return g_budget.recording == recorder::open_since() ? g_budget.gap_end : 0; }

[[gnu::hot]] bool has_room(int64_t now) {
  Budget& budget = g_budget;
  if (budget.recording != recorder::open_since()) budget = {recorder::open_since()};
  if (now < budget.gap_end) return false;
  const int64_t epoch = now >> kEpochBits;
  const int64_t one_in = int64_t{1} << std::min<int64_t>(budget.written / kAllowance, kMostHalvings);
  if (std::exchange(budget.epoch, epoch) != epoch)
    budget.in_epoch = 0, budget.steps_before_epoch = training_steps();
  if (budget.in_epoch ? !budget.has_enough_of_epoch() : epoch % one_in == 0) return true;
  budget.gap_end = (epoch / one_in + 1) * one_in << kEpochBits;
  write(Wait::kGap, here(budget.gap_end), budget.gap_end - now, 0);
  return false;
}

void write(Wait kind, const Point& end, int64_t duration, int64_t channel, int64_t behind, Id frame) {
  ++g_budget.written, ++g_budget.in_epoch;
  duration = std::max<int64_t>(duration, 0);
  this_thread().emit(kWaits, kStacks, end.track, end.time - duration, duration, int64_t(kind), channel,
                     behind, frame, end.task);
}

void write_here(Wait kind, int64_t start, int64_t channel, int64_t behind) {
  const int64_t now = clock::now();
  if (has_room(now))
    write(kind, here(now), start ? now - start : 0, channel, behind, own_stack(this_thread()));
}

void write_signal(Wait kind, int64_t channel) {
  if (!t_doing.is_in_callback || !t_doing.cause.track) return write_here(kind, 0, channel);
  if (has_room(clock::now())) write(kind, t_doing.cause, 0, channel);
}

}  // namespace opscope::python::wait_log
