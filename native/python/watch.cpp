#include "python/watch.h"

#include "core/flat_map.h"
#include "python/objects.h"
#include "python/phases.h"

namespace opscope::python {

vectorcallfunc g_run_function = nullptr;

namespace {

struct Watch {
  Phase phase;
  Id name;
  PyObject* describe;  // or null
};

auto& g_watches = *new AddressMap<Watch>;

void set_entry(PyObject* function, vectorcallfunc entry) {
#if PY_VERSION_HEX >= 0x030C0000
  PyFunction_SetVectorcall(reinterpret_cast<PyFunctionObject*>(function), entry);
#else
  reinterpret_cast<PyFunctionObject*>(function)->vectorcall = entry;
#endif
}

// Python 3.11 inlines calls whatever a function's entry is, and 3.14 does so for an `__init__`.
#if (PY_VERSION_HEX >= 0x030B0000 && PY_VERSION_HEX < 0x030C0000) || PY_VERSION_HEX >= 0x030E0000
PyObject* pickle_by_name(PyObject* function, PyObject*) {
  return PyObject_GetAttrString(function, "__qualname__");
}

// The interpreter inlines a call only if the type is exactly that of functions. Null after an error.
PyTypeObject* type_that_is_not_inlined() {
  static PyMethodDef methods[] = {{"__reduce__", pickle_by_name, METH_NOARGS, nullptr}, {}};
  static PyTypeObject type{};
  if (type.tp_flags & Py_TPFLAGS_READY) return &type;
  Py_SET_REFCNT(&type, 1);
  type.tp_name = PyFunction_Type.tp_name, type.tp_base = &PyFunction_Type, type.tp_methods = methods;
  if (PyType_Ready(&type) < 0) return nullptr;
  // The subclass's `__doc__` would hide each function's own.
  if (PyDict_DelItemString(type.tp_dict, "__doc__") < 0) return nullptr;
  PyType_Modified(&type);
  return &type;
}
#else
PyTypeObject* type_that_is_not_inlined() { return &PyFunction_Type; }
#endif

[[gnu::hot]] PyObject* call_watched(PyObject* function, PyObject* const* arguments, size_t flags,
                                    PyObject* keywords) {
  const Watch* const found = g_watches.find(function);
  if (!found) return g_run_function(function, arguments, flags, keywords);
  Watch watch = *found;
  if (watch.describe && PyVectorcall_NARGS(flags) > 0) {
    PyObject* const subject = arguments[0];
    const KnownObject* known = find_object(subject);
    if (!known && !call_unrecorded(watch.describe, {subject})) return nullptr;
    if (known || (known = find_object(subject))) watch.name = known->phase_name;
  }
  if (watch.phase == Phase::kNone) return g_run_function(function, arguments, flags, keywords);

  ThreadLog& thread = this_thread();
  begin_phase(thread, watch.phase, watch.name, true);
  PyObject* result = g_run_function(function, arguments, flags, keywords);
  if (!end_phase(thread)) Py_CLEAR(result);
  return result;
}

PyObject* call_with_arguments_shown(PyObject* function, PyObject* const* arguments, size_t flags,
                                    PyObject* keywords) {
  if (const Watch* found = g_watches.find(function); found && !this_thread().muted) {
    const Owned callback(Py_NewRef(found->describe)), shown(PyTuple_New(PyVectorcall_NARGS(flags)));
    if (!shown) return nullptr;
    for (Py_ssize_t at = 0; at < PyTuple_GET_SIZE(shown.get()); ++at)
      PyTuple_SET_ITEM(shown.get(), at, Py_NewRef(arguments[at]));
    if (!call_unrecorded(callback.get(), {shown.get()})) return nullptr;
  }
  return g_run_function(function, arguments, flags, keywords);
}

PyObject* unwatch(PyObject*, PyObject* function) {
  if (PyObject_TypeCheck(function, &PyFunction_Type)) Py_SET_TYPE(function, &PyFunction_Type);
  if (PyFunction_Check(function) && g_run_function) set_entry(function, g_run_function);
  if (Watch watch; g_watches.take(function, watch)) Py_XDECREF(watch.describe);
  Py_RETURN_NONE;
}

PyObject* watch(PyObject*, PyObject* arguments) {
  PyObject *function, *describe;
  int phase;
  Id name;
  if (!PyArg_ParseTuple(arguments, "OiIO", &function, &phase, &name, &describe)) return nullptr;
  Py_DECREF(unwatch(nullptr, function));
  if (!divert(function, call_watched)) return nullptr;
  g_watches[function] = {Phase(phase), name, describe == Py_None ? nullptr : Py_NewRef(describe)};
  Py_RETURN_NONE;
}

PyObject* watch_arguments(PyObject*, PyObject* arguments) {
  PyObject *function, *callback;
  if (!PyArg_ParseTuple(arguments, "OO", &function, &callback)) return nullptr;
  Py_DECREF(unwatch(nullptr, function));
  if (!divert(function, call_with_arguments_shown)) return nullptr;
  g_watches[function] = {Phase::kNone, 0, Py_NewRef(callback)};
  Py_RETURN_NONE;
}

}  // namespace

bool divert(PyObject* function, vectorcallfunc entry) {
  if (!PyFunction_Check(function)) {
    PyErr_Format(PyExc_TypeError, "%R is not a plain Python function", function);
    return false;
  }
  if (!g_run_function) g_run_function = PyVectorcall_Function(function);
  set_entry(function, entry);
  return true;
}

bool divert_every_call(PyObject* function, vectorcallfunc entry) {
  PyTypeObject* const type = type_that_is_not_inlined();
  if (!type || !divert(function, entry)) return false;
  Py_SET_TYPE(function, type);
  return true;
}

PyMethodDef kWatchMethods[] = {
    {"watch", watch, METH_VARARGS, nullptr},
    {"watch_arguments", watch_arguments, METH_VARARGS, nullptr},
    {"unwatch", unwatch, METH_O, nullptr},
    {},
};

}  // namespace opscope::python
