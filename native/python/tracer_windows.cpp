// For a tracer that works in windows, belongs to one thread and hands over its events afterwards.
#include "core/ledger.h"
#include "core/trail.h"
#include "python/binding.h"

namespace opscope::python {
namespace {

PyObject* g_waiting = nullptr;  // for the main thread
bool g_call_pending = false;

PyObject* keep_trail(PyObject*, PyObject* on) {
  trail::g_keeping = on == Py_True;
  Py_RETURN_NONE;
}

PyObject* take_trail(PyObject*, PyObject*) {
  const std::vector<trail::Row> rows = trail::take();
  return PyBytes_FromStringAndSize(reinterpret_cast<const char*>(rows.data()),
                                   rows.size() * sizeof(trail::Row));
}

int run_waiting(void*) {
  g_call_pending = false;
  const Owned callback(std::exchange(g_waiting, nullptr));
  const ThreadLog& thread = this_thread();
  if (!callback || thread.ignores_operators() || thread.graph || thread.context.depth) return 0;
  return call_aside(callback.get(), {}) ? 0 : -1;
}

PyObject* interrupt_main_thread(PyObject*, PyObject* callback) {
  Py_XSETREF(g_waiting, Py_NewRef(callback));
  if (!g_call_pending) g_call_pending = Py_AddPendingCall(run_waiting, nullptr) == 0;
  Py_RETURN_NONE;
}

PyObject* enter_tensor(PyObject*, PyObject* arguments) {
  unsigned long long address;
  long long start, bytes;
  Id track, device;
  Context context;
  int phase;
  if (!PyArg_ParseTuple(arguments, "KILLIIIi", &address, &track, &start, &bytes, &device,
                        &context.outermost_operator, &context.layer, &phase)) {
    return nullptr;
  }
  context.phase = Phase(phase);
  if (address) ledger::allocated_at(reinterpret_cast<void*>(address), bytes, device, track, start, context);
  Py_RETURN_NONE;
}

PyObject* retire_tensor(PyObject*, PyObject* arguments) {
  unsigned long long address;
  long long time;
  if (!PyArg_ParseTuple(arguments, "KL", &address, &time)) return nullptr;
  if (address) ledger::freed_at(reinterpret_cast<void*>(address), time);
  Py_RETURN_NONE;
}

}  // namespace

PyMethodDef kTracerWindowMethods[] = {
    {"keep_trail", keep_trail, METH_O, nullptr},
    {"take_trail", take_trail, METH_NOARGS, nullptr},
    {"interrupt_main_thread", interrupt_main_thread, METH_O, nullptr},
    {"enter_tensor", enter_tensor, METH_VARARGS, nullptr},
    {"retire_tensor", retire_tensor, METH_VARARGS, nullptr},
    {},
};

}  // namespace opscope::python
