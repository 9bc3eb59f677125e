// Traces every Python call: through `sys.monitoring` from Python 3.12, and the profile hook before that.
#include <unordered_set>

#include "python/accounts.h"
#include "python/heap.h"
#include "python/interpreter.h"

namespace opscope::python {
namespace {

void begin_call(Account* function, bool may_pay) {
  ThreadLog& thread = this_thread();
  if (function->index >= thread.running.size()) thread.running.resize(2 * function->index + 64);
  ++thread.running[function->index];
  Account* const outer_payer = thread.payer;
  // Library code spends on behalf of the user's function that called it.
  if (may_pay &&
      (function->origin == Origin::kUser || !outer_payer || outer_payer->origin != Origin::kUser)) {
    thread.payer = function;
  }
  thread.open_calls.push_back({thread.calls.open(clock::now()), function, outer_payer});
}

void end_innermost_call(ThreadLog& thread, ThreadLog& writer, int64_t now) {
  const OpenCall open = thread.open_calls.back();
  thread.open_calls.pop_back();
  thread.payer = open.outer_payer;
  const bool recursive = --thread.running[open.function->index] != 0;
  const Id caller = thread.open_calls.empty() ? 0 : thread.open_calls.back().function->function;
  const Nesting::Closed call = thread.calls.close(open.call, now);
  writer.emit(kCalls, kPythonCalls, thread.track, call.start, call.duration, call.nested,
              open.function->function, recursive, caller);
}

void end_call(const Account* function) {
  const int64_t now = clock::now();
  ThreadLog& thread = this_thread();
  // A call that began before tracing did has no start.
  if (function->index >= thread.running.size() || !thread.running[function->index]) return;
  // Calls above it are left over from a time when another profiler had the hook.
  for (bool found = false; !found;) {
    found = thread.open_calls.back().function == function;
    end_innermost_call(thread, thread, now);
  }
}

PyObject* end_open_calls(PyObject*, PyObject*) {
  std::vector<ThreadLog*> threads;
  recorder::for_each_thread([&](ThreadLog& thread) { threads.push_back(&thread); });
  const int64_t now = clock::now();
  for (ThreadLog* thread : threads) {
    while (!thread->open_calls.empty()) end_innermost_call(*thread, this_thread(), now);
    thread->payer = nullptr;
  }
  Py_RETURN_NONE;
}

PyObject* set_payer(PyObject*, PyObject* code) {
  if (!PyCode_Check(code)) return PyErr_Format(PyExc_TypeError, "expected a code object");
  this_thread().payer = account_of_code(code);
  Py_RETURN_NONE;
}

#if PY_VERSION_HEX >= 0x030C0000

PyObject* on_python_call(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  if (count && PyCode_Check(arguments[0])) begin_call(account_of_code(arguments[0]), true);
  Py_RETURN_NONE;
}

PyObject* on_python_return(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  if (count && PyCode_Check(arguments[0])) end_call(account_of_code(arguments[0]));
  Py_RETURN_NONE;
}

PyObject* on_builtin_call(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  if (Account* function = count > 2 ? account_of_builtin(arguments[2]) : nullptr) begin_call(function, false);
  Py_RETURN_NONE;
}

PyObject* on_builtin_return(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  if (Account* function = count > 2 ? account_of_builtin(arguments[2]) : nullptr) end_call(function);
  Py_RETURN_NONE;
}

#else

int on_profile_event(PyObject*, PyFrameObject* frame, int what, PyObject* argument) {
  if (what == PyTrace_CALL || what == PyTrace_RETURN) {
    const Owned code(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
    if (what == PyTrace_RETURN) {
      end_call(account_of_code(code.get()));
    } else {
      if (wanted(kPythonHeap)) refund_object(reinterpret_cast<PyObject*>(frame));
      begin_call(account_of_code(code.get()), true);
    }
  } else if (Account* function = account_of_builtin(argument)) {
    if (what != PyTrace_C_CALL) {
      end_call(function);
    } else {
      if (wanted(kPythonHeap) && Py_REFCNT(argument) == 1) refund_object(argument);  // a method bound for us
      begin_call(function, false);
    }
  }
  return 0;
}

// Gives the number of threads where another profiler has the hook, or has had it since the last call.
PyObject* set_profile_hook(PyObject*, PyObject* argument) {
  static auto& hooked = *new std::unordered_set<uint64_t>;
  const bool on = argument == Py_True;
  std::unordered_set<uint64_t> now_hooked;
  long contested = 0;
  PyThreadState* thread = PyInterpreterState_ThreadHead(PyInterpreterState_Get());
  for (; thread; thread = PyThreadState_Next(thread)) {
    const bool ours = thread->c_profilefunc == on_profile_event, foreign = thread->c_profilefunc && !ours;
    contested += foreign || (!ours && hooked.count(thread->id));
    if (foreign) continue;
    // Set directly: an audit hook could run Python code, and a thread could end under this loop.
    thread->c_profilefunc = on ? on_profile_event : nullptr;
    const bool tracing = !thread->tracing && (on || thread->c_tracefunc);
    thread->cframe->use_tracing = tracing ? (PY_VERSION_HEX >= 0x030B0000 ? 255 : 1) : 0;
    if (on) now_hooked.insert(thread->id);
  }
  hooked.swap(now_hooked);
  return PyLong_FromLong(contested);
}

#endif

}  // namespace

PyMethodDef kTracerMethods[] = {
    {"end_open_calls", end_open_calls, METH_NOARGS, nullptr},
    {"set_payer", set_payer, METH_O, nullptr},
#if PY_VERSION_HEX >= 0x030C0000
    {"on_python_call", as_method(on_python_call), METH_FASTCALL, nullptr},
    {"on_python_return", as_method(on_python_return), METH_FASTCALL, nullptr},
    {"on_builtin_call", as_method(on_builtin_call), METH_FASTCALL, nullptr},
    {"on_builtin_return", as_method(on_builtin_return), METH_FASTCALL, nullptr},
#else
    {"set_profile_hook", set_profile_hook, METH_O, nullptr},
#endif
    {},
};

}  // namespace opscope::python
