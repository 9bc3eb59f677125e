#include "python/binding.h"

namespace opscope::python {
namespace {

PyObject* g_swap_frame_evaluator = nullptr;

PyObject* set_frame_evaluator_swap(PyObject*, PyObject* swap) {
  Py_XSETREF(g_swap_frame_evaluator, Py_NewRef(swap));
  Py_RETURN_NONE;
}

void hide_from_tracers(PyThreadState* state, bool hidden) {
#if PY_VERSION_HEX >= 0x030B0000
  (hidden ? PyThreadState_EnterTracing : PyThreadState_LeaveTracing)(state);
#else
  state->tracing += hidden ? 1 : -1;
  state->cframe->use_tracing = !hidden && (state->c_tracefunc || state->c_profilefunc);
#endif
}

// torch.compile would otherwise try to compile the callback.
Owned swap_frame_evaluator(PyObject* evaluator) {
  if (!g_swap_frame_evaluator || !evaluator) return nullptr;
  Owned previous(PyObject_CallOneArg(g_swap_frame_evaluator, evaluator));
  if (!previous) PyErr_Clear();
  return previous;
}

PyObject* aside(PyObject*, PyObject* callback) {
  return call_aside(callback, {}) ? Py_NewRef(Py_None) : nullptr;
}

}  // namespace

bool call_aside(PyObject* callback, std::initializer_list<PyObject*> arguments) {
  const Owned keep_alive(Py_NewRef(callback));
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  PyThreadState* const state = PyThreadState_Get();
  ThreadLog& thread = this_thread();
  const bool was_muted = std::exchange(thread.muted, true);
  hide_from_tracers(state, true);
  const Owned evaluator = swap_frame_evaluator(Py_None);

  const Owned result(PyObject_Vectorcall(callback, arguments.begin(), arguments.size(), nullptr));
  if (!result) {
    for (PyObject* superseded : {type, value, traceback}) Py_XDECREF(superseded);
    PyErr_Fetch(&type, &value, &traceback);
  }

  swap_frame_evaluator(evaluator.get());
  hide_from_tracers(state, false);
  thread.muted = was_muted;
  PyErr_Restore(type, value, traceback);
  return result != nullptr;
}

PyMethodDef kAsideMethods[] = {
    {"aside", aside, METH_O, nullptr},
    {"set_frame_evaluator_swap", set_frame_evaluator_swap, METH_O, nullptr},
    {},
};

}  // namespace opscope::python
