// A background thread that runs a Python callback now and then. `threading` does not list it.
#include "core/ticker.h"
#include "python/binding.h"

namespace opscope::python {
namespace {

constexpr int64_t kPeriod = 100'000'000;

PyObject* g_callback = nullptr;

int64_t tick() {
  const PyGILState_STATE state = PyGILState_Ensure();
  if (g_callback && !call_aside(g_callback, {})) PyErr_Clear();
  PyGILState_Release(state);
  return kPeriod;
}

Ticker* make_ticker() { return new Ticker("opscope-tend", tick); }

Ticker* g_ticker = make_ticker();
[[maybe_unused]] const int g_fork_hook = pthread_atfork(nullptr, nullptr, [] { g_ticker = make_ticker(); });

PyObject* set_housekeeping(PyObject*, PyObject* callback) {
  Py_XSETREF(g_callback, callback == Py_None ? nullptr : Py_NewRef(callback));
  if (housekeeping_thread_id() == this_thread_id()) Py_RETURN_NONE;
  if (g_callback) {
    g_ticker->start(kPeriod);
  } else {
    PyThreadState* const state = PyEval_SaveThread();
    g_ticker->stop();
    PyEval_RestoreThread(state);
  }
  Py_RETURN_NONE;
}

}  // namespace

int housekeeping_thread_id() { return g_ticker->thread_id(); }

PyMethodDef kHousekeepingMethods[] = {{"set_housekeeping", set_housekeeping, METH_O, nullptr}, {}};

}  // namespace opscope::python
