// What the files of the Python binding share. Unless a file says otherwise, the interpreter's lock guards it.
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <initializer_list>
#include <memory>
#include <string>
#include <type_traits>
#include <utility>

#include "core/recorder.h"

namespace opscope::python {

struct Release {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
using Owned = std::unique_ptr<PyObject, Release>;

// The memory of an argument that was parsed with "y*".
struct Buffer : Py_buffer {
  Buffer() : Py_buffer{} {}
  ~Buffer() { PyBuffer_Release(this); }
  std::string_view bytes() const { return {static_cast<const char*>(buf), static_cast<size_t>(len)}; }
};

// Python's method table takes every calling convention through one pointer type.
template <typename Function>
PyCFunction as_method(Function function) {
  return reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function));
}

// Runs `work` with the interpreter's lock released. No destructor may take the lock back: while Python shuts
// down, taking it unwinds a daemon thread, and unwinding out of a destructor aborts the process.
template <typename Work>
auto without_interpreter(Work work) {
  PyThreadState* const state = PyEval_SaveThread();
  if constexpr (std::is_void_v<decltype(work())>) {
    work();
    PyEval_RestoreThread(state);
  } else {
    auto result = work();
    PyEval_RestoreThread(state);
    return result;
  }
}

// UTF-8 that keeps lone surrogates. False, with an exception set, if `text` is no str.
bool to_utf8(PyObject* text, std::string& utf8);

// An attribute's name as a Python string, made once for each place that uses it.
#define OPSCOPE_NAME(text)                                          \
  ([] {                                                             \
    static PyObject* const name = PyUnicode_InternFromString(text); \
    return name;                                                    \
  }())

// Null if the object is null or lacks it. No `__getattr__` of the program's runs, and no exception is left.
inline Owned attribute(PyObject* object, PyObject* name) {
  // The last argument spares it the making of an AttributeError, which takes ten times as long as the search.
  Owned value(object ? _PyObject_GenericGetAttrWithDict(object, name, nullptr, 1) : nullptr);
  if (object && !value) PyErr_Clear();
  return value;
}

// Runs opscope's own Python code from inside the program, unseen by tracers and compilers and keeping any
// exception that is under way. False if the callback raised, as it does on Ctrl-C.
bool call_unrecorded(PyObject* callback, std::initializer_list<PyObject*> arguments);

// Whether this thread is inside an `except` block, or a `finally` block that an error has led to.
inline bool is_handling_an_error() {
  PyObject *type, *value, *traceback;
  PyErr_GetExcInfo(&type, &value, &traceback);
  const bool is_handling = value && value != Py_None;
  for (PyObject* part : {type, value, traceback}) Py_XDECREF(part);
  return is_handling;
}

int housekeeping_thread_id();  // safe from any thread
void write_open_spans(int sink);
bool add_span_type(PyObject* module);

}  // namespace opscope::python
