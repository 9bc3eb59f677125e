// Samples every thread's Python stack. It never takes the interpreter's lock: that would slow the program,
// and samples would gather where the lock is let go instead of where the time is spent.
#include <random>
#include <unordered_map>

#include "core/ticker.h"
#include "python/interpreter.h"
#include "python/scheduling.h"
#include "python/sleeps.h"
#include "python/stacks.h"

namespace opscope::python {
namespace {

constexpr int64_t kShortestPeriod = 5'000'000;
constexpr int64_t kMostMerged = 10;        // samples of an idle thread
constexpr int kAttempts = 50;              // nested generators stand still for few readings
constexpr int64_t kLongestTick = 200'000;  // that a thread may lose to the sampler itself
constexpr size_t kMostThreads = 4096;

std::atomic<int64_t> g_period{kShortestPeriod};  // on average
std::atomic<int64_t> g_tick_cost{0};             // in CPU time, as a moving average

class Sampler {
 public:
  bool start() {
    if (!running_) {  // once it runs, `memory_` is its thread's
      memory_.refresh();
      if (memory_.get(&kAttempts) != kAttempts) return false;  // a sandbox forbids the kernel's copy
      previous_tick_ = clock::now(), spent_ = 0, has_ticked_ = false;
    }
    return running_ = ticker_.start(kShortestPeriod);
  }

  void stop() {
    ticker_.stop();
    running_ = false;
    for (auto& [thread_id, thread] : threads_) write_pending(thread);
    threads_.clear();
  }

 private:
  struct Inside {
    Id layer = 0, outermost_operator = 0;
    bool is_in_operator = false;
    const ThreadLog* log = nullptr;

    bool has_left_operator() const {
      return log && log->place.load(std::memory_order_relaxed) >> 32 != outermost_operator;
    }
  };

  struct Doing {
    SampleState state = SampleState::kWaiting;
    Sleep sleep = Sleep::kUnknown;
    Cpu cpu = Cpu::kUnknown;
  };

  struct Thread {
    Id track = 0, frame = 0;
    Doing doing;
    bool slept_through = false;  // asleep from `start` to `end`; other samples show only the moment `end`
    Inside inside;
    int64_t cpu_time = -1, start = 0, end = 0;
  };

  int64_t tick() {
    if (!std::exchange(has_ticked_, true)) ask_for_a_short_time_slice();
    const int64_t now = clock::now();
    insides_.clear();
    recorder::for_each_thread([&](ThreadLog& log) {
      const uint64_t place = log.place.load(std::memory_order_relaxed);
      const bool is_in_operator = log.in_operator.load(std::memory_order_relaxed);
      if (place || is_in_operator)
        insides_.emplace_back(log.thread_id, Inside{Id(place), Id(place >> 32), is_in_operator, &log});
    });
    PyThreadState* state = PyInterpreterState_ThreadHead(interpreter_);
    for (size_t count = 0; state && count < kMostThreads; ++count) {
      memory_.refresh();
      PyThreadState* const next = memory_.get(FIELD_OF(state, next));
      if (memory_.get(FIELD_OF(state, interp)) != interpreter_) break;
      sample(state, now);
      state = next;
    }
    for (auto at = threads_.begin(); at != threads_.end();) {
      const bool gone = at->second.end != now;
      if (gone) write_pending(at->second);
      at = gone ? threads_.erase(at) : std::next(at);
    }
    previous_tick_ = now;
    const int64_t spent = cpu_time_of(ticker_.thread_id()), period = g_period;
    g_tick_cost += (std::max<int64_t>(spent - std::exchange(spent_, spent), 0) - g_tick_cost) / 16;
    // A fixed period could fall into step with the program's loop and see the same line every time.
    return std::uniform_int_distribution<int64_t>(period / 2, 3 * period / 2)(random_);
  }

  void sample(PyThreadState* state, int64_t now) {
    const int thread_id = interpreter::thread_id_of(memory_, state);
    const int64_t cpu_time = thread_id > 0 ? cpu_time_of(thread_id) : -1;
    if (cpu_time < 0 || thread_id == housekeeping_thread_id()) return;
    const bool in_python = interpreter::holds_lock(memory_, state);
    if (!in_python && !interpreter::innermost_frame(memory_, state)) return;
    Thread& thread = threads_[thread_id];
    if (thread.end == now) return;

    Id frame = thread.frame;
    Doing doing = thread.doing;
    // A thread that has not run is where it was.
    const int64_t ran = cpu_time - std::exchange(thread.cpu_time, cpu_time);
    if (ran || doing.state != SampleState::kWaiting) {
      if (!(frame = read_patiently(state))) return;
      // Not before it has a stack, by when its name is known.
      if (!thread.track) thread.track = recorder::define_thread(thread_id);
      doing = find_doing(thread_id, in_python, cpu_time, ran, now);
    }
    const bool slept_through =
        !ran && doing.state == SampleState::kWaiting && thread.doing.state == doing.state;
    const bool merges =
        slept_through && thread.end > thread.start && now - thread.start <= kMostMerged * g_period;
    if (!merges) {
      write_pending(thread);
      thread.start = previous_tick_, thread.frame = frame, thread.doing = doing;
      thread.inside = inside_of(thread_id);
      // The Python code that was seen may be what follows a brief operator, and no hook inside it.
      if (in_python && thread.inside.has_left_operator()) thread.inside.outermost_operator = 0;
      thread.slept_through = slept_through;
    }
    thread.end = now;
    if (!slept_through) write_pending(thread);
  }

  // Gives 0 for a thread that runs no Python code. An empty stack may be a torn reading, so it is retried.
  Id read_patiently(PyThreadState* state) {
    std::optional<Id> stack;
    for (int attempt = 0; attempt < kAttempts; ++attempt, memory_.refresh()) {
      if ((stack = other_stack(memory_, state)).value_or(0)) return *stack;
    }
    if (stack) return 0;
    const Id unread = define_function("(stack changed too fast to read)", "~", 0, Origin::kLibrary);
    return recorder::define({Defined::kFrame, {0, unread, 0}});
  }

  Inside inside_of(int thread_id) const {
    for (const auto& [id, inside] : insides_) {
      if (id == thread_id) return inside;
    }
    return {};
  }

  // `ran` is its CPU time since the last tick. The kernel's files are slow, and are read only where that
  // leaves a doubt. An operator may sleep too, as when it waits for a collective.
  Doing find_doing(int thread_id, bool in_python, int64_t cpu_time, int64_t ran, int64_t now) {
    const int64_t elapsed = now - previous_tick_;
    const bool is_in_operator = inside_of(thread_id).is_in_operator;
    const bool had_cpu = ran > elapsed - kLongestTick || cpu_time_of(thread_id) > cpu_time;
    const bool is_awake = had_cpu && (in_python || (is_in_operator && 2 * ran > elapsed));
    const Sleeps::Standing standing = is_awake ? Sleeps::Standing{true, {}} : sleeps_.of(thread_id, memory_);
    Doing doing;
    doing.state = in_python        ? SampleState::kPython
                  : is_in_operator ? SampleState::kOperator
                  : standing.sleep ? SampleState::kWaiting
                                   : SampleState::kNative;
    if (!in_python) doing.sleep = standing.sleep.value_or(Sleep::kUnknown);
    if (!standing.is_ready) return doing;
    const std::optional<bool> was_running = had_cpu || !ran ? had_cpu : was_displaced(thread_id, spent_);
    if (was_running) doing.cpu = *was_running ? Cpu::kHad : Cpu::kInLine;
    return doing;
  }

  static void write_pending(Thread& thread) {
    if (thread.end <= thread.start) return;
    this_thread().emit(
        kSamples, kStacks, thread.track, thread.start, thread.end - thread.start, thread.frame,
        int64_t(thread.doing.state),
        int64_t(thread.doing.cpu) << 4 | thread.slept_through << 3 | int64_t(thread.doing.sleep),
        thread.inside.layer, thread.inside.outermost_operator);
    thread.start = thread.end;
  }

  PyInterpreterState* const interpreter_ = PyInterpreterState_Main();
  Ticker ticker_{"opscope-sample", [this] { return tick(); }};
  CheckedMemory memory_;
  Sleeps sleeps_;
  std::unordered_map<int, Thread> threads_;
  std::vector<std::pair<int, Inside>> insides_;  // by thread
  std::minstd_rand random_{static_cast<unsigned>(getpid())};
  int64_t previous_tick_ = 0, spent_ = 0;
  bool running_ = false, has_ticked_ = false;
};

Sampler* g_sampler = nullptr;
[[maybe_unused]] const int g_fork_hook = pthread_atfork(nullptr, nullptr, [] { g_sampler = nullptr; });

PyObject* set_sampling(PyObject*, PyObject* on) {
  if (!g_sampler) g_sampler = new Sampler;
  if (on == Py_True) return PyBool_FromLong(g_sampler->start());
  g_sampler->stop();
  Py_RETURN_TRUE;
}

PyObject* set_sample_period(PyObject*, PyObject* period) {
  const int64_t nanoseconds = PyLong_AsLongLong(period);
  if (nanoseconds == -1 && PyErr_Occurred()) return nullptr;
  g_period = std::max(nanoseconds, kShortestPeriod);
  Py_RETURN_NONE;
}

PyObject* sample_cost(PyObject*, PyObject*) { return PyLong_FromLongLong(g_tick_cost); }

}  // namespace

PyMethodDef kSamplerMethods[] = {
    {"set_sampling", set_sampling, METH_O, nullptr},
    {"set_sample_period", set_sample_period, METH_O, nullptr},
    {"sample_cost", sample_cost, METH_NOARGS, nullptr},
    {},
};

}  // namespace opscope::python
