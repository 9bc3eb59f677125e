// A background thread that runs a Python callback now and then. `threading` does not list it.
#include <unistd.h>

#include <algorithm>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "core/gauges.h"
#include "core/recorder.h"
#include "core/ticker.h"
#include "python/interpreter.h"
#include "python/phases.h"

namespace opscope::python {
namespace {

constexpr int64_t kPeriod = 100'000'000;

constexpr int64_t kIdlePeriod = 1'000'000'000, kLightPeriod = 300'000'000;
constexpr int64_t kAgePerGap = 16, kLongestGap = 800'000'000;
constexpr uint64_t kFewEvents = 1000;  // which cost about as much as one run of the callback

PyObject* g_callback = nullptr;
bool g_is_last_tick = false;  // the callback has taken itself away, and a thread cannot join itself

// Decides when a tick may skip the callback. Taking the interpreter's lock from the program is most of what a
// pause or a light step costs.
class Idling {
 public:
  void until_any_of(std::vector<std::string> files) {
    const std::lock_guard<std::mutex> lock(lock_);
    files_ = std::move(files);
  }

  bool is_allowed() {
    const std::lock_guard<std::mutex> lock(lock_);
    return !files_.empty();
  }

  bool has_no_news() {
    const std::lock_guard<std::mutex> lock(lock_);
    const auto exists = [](const std::string& file) { return access(file.c_str(), F_OK) == 0; };
    return !files_.empty() && std::none_of(files_.begin(), files_.end(), exists);
  }

  bool goes_on() {
    // Engines hand over their last events for a while after a window has closed.
    const bool is_idle = !wanted(UINT16_MAX) && clock::now() - recorder::last_pause() > kIdlePeriod;
    idled_ += kPeriod;
    if (!is_idle || idled_ >= kIdlePeriod || !has_no_news()) idled_ = 0;
    return idled_;
  }

 private:
  std::mutex lock_;
  std::vector<std::string> files_;
  int64_t idled_ = 0;
};

Idling* g_idling = new Idling;

extern Ticker* g_ticker;

// The callback has little to do while light steps keep coming, and in a process that takes no steps and runs
// few operators, as most of a large job's do. There it runs more rarely as the run goes on.
bool may_skip_callback() {
  static int64_t steps = 0, called = 0;
  static uint64_t events = 0;
  const int64_t now = clock::now(), before = std::exchange(steps, steps_ended());
  const int64_t gap = std::min((now - recorder::open_since()) / kAgePerGap, kLongestGap);
  const uint64_t events_now = has_taken_steps() ? events : recorder::detail_events();
  const bool is_quiet =
      has_taken_steps() ? steps_are_light() && steps != before : events_now - events < kFewEvents;
  if (is_quiet && now - called < gap && g_idling->has_no_news()) return true;
  called = now, events = events_now;
  return false;
}

int64_t tick() {
  gauges::measure_memory(this_thread(), clock::now(), true);
  if (g_idling->goes_on()) return kPeriod;
  const bool is_settled =
      steps_are_light() || clock::now() - recorder::open_since() > kAgePerGap * kLongestGap;
  if (may_skip_callback()) return is_settled ? kLightPeriod : kPeriod;
  const PyGILState_STATE state = PyGILState_Ensure();
  if (g_callback && !call_unrecorded(g_callback, {})) PyErr_Clear();
  if (std::exchange(g_is_last_tick, false) && !g_callback) g_ticker->finish();
  PyGILState_Release(state);
  return steps_are_light() && g_idling->is_allowed() ? kLightPeriod : kPeriod;
}

Ticker* make_ticker() { return new Ticker("opscope-poll", tick); }

Ticker* g_ticker = make_ticker();
[[maybe_unused]] const int g_fork_hook =
    pthread_atfork(nullptr, nullptr, [] { g_ticker = make_ticker(), g_idling = new Idling; });

PyObject* set_housekeeping(PyObject*, PyObject* callback) {
  Py_XSETREF(g_callback, callback == Py_None ? nullptr : Py_NewRef(callback));
  if (housekeeping_thread_id() == this_thread_id()) {
    g_is_last_tick = !g_callback;
    Py_RETURN_NONE;
  }
  if (!g_callback || g_ticker->has_finished()) without_interpreter([] { g_ticker->stop(); });
  if (g_callback) g_ticker->start(kPeriod);
  Py_RETURN_NONE;
}

PyObject* is_background_thread(PyObject*, PyObject*) {
  return PyBool_FromLong(housekeeping_thread_id() == this_thread_id());
}

PyObject* idle_until(PyObject*, PyObject* paths) {
  std::vector<std::string> files;
  for (Py_ssize_t at = 0; at < PyTuple_GET_SIZE(paths); ++at) {
    const char* path = PyBytes_AsString(PyTuple_GET_ITEM(paths, at));
    if (!path) return nullptr;
    files.emplace_back(path);
  }
  g_idling->until_any_of(std::move(files));
  Py_RETURN_NONE;
}

// A pending call runs at the main thread's next instruction, so it queues itself until that is the right one.
int call_if_back(void* waiting) {
  PyObject *const frame = PyTuple_GET_ITEM(waiting, 0), *const callback = PyTuple_GET_ITEM(waiting, 1);
  const auto caller_of = [](PyObject* callee) {
    return Owned(callee
                     ? reinterpret_cast<PyObject*>(PyFrame_GetBack(reinterpret_cast<PyFrameObject*>(callee)))
                     : nullptr);
  };
  Owned caller = caller_of(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  while (caller && caller.get() != frame) caller = caller_of(caller.get());
  if (caller && Py_AddPendingCall(call_if_back, waiting) == 0) return 0;
  const Owned done(static_cast<PyObject*>(waiting));
  return call_unrecorded(callback, {}) ? 0 : -1;
}

PyObject* call_when_back_in(PyObject*, PyObject* arguments) {
  PyObject *frame, *callback;
  if (!PyArg_ParseTuple(arguments, "O!O", &PyFrame_Type, &frame, &callback)) return nullptr;
  if (Py_AddPendingCall(call_if_back, Py_NewRef(arguments)) == 0) Py_RETURN_TRUE;
  Py_DECREF(arguments);
  Py_RETURN_FALSE;
}

}  // namespace

int housekeeping_thread_id() { return g_ticker->thread_id(); }

PyMethodDef kHousekeepingMethods[] = {
    {"set_housekeeping", set_housekeeping, METH_O, nullptr},
    {"is_background_thread", is_background_thread, METH_NOARGS, nullptr},
    {"idle_until", idle_until, METH_VARARGS, nullptr},
    {"call_when_back_in", call_when_back_in, METH_VARARGS, nullptr},
    {},
};

}  // namespace opscope::python
