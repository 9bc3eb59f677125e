#include "python/inputs.h"

#include <algorithm>
#include <cstring>
#include <functional>
#include <numeric>
#include <unordered_map>

#include "core/flat_map.h"
#include "core/hash.h"

namespace opscope::python {
namespace {

constexpr size_t kMostDistinctCalls = 20'000, kMostTypes = 64;
constexpr Py_ssize_t kMostItems = 8;
constexpr double kLargeTensor = 1 << 18;  // elements

PyObject *g_tensor = nullptr, *g_array = nullptr;
PyObject* g_is_overridden = nullptr;  // whether reading a tensor's shape would run the program's code
PyObject *g_viewer = nullptr, *g_large_viewer = nullptr;
long long g_calls_until_shown = 0;

// The PyTorch probe reads a tensor's C++ object. That is far quicker, and no mode of the program's sees it.
struct Reader {
  bool (*read)(const void* tensor, OpscopeArray*) = nullptr;
  PyObject* without_overrides = nullptr;  // makes a context manager
  size_t word = 0;  // where a Python tensor points to its C++ object; 0 until it is found
} g_reader;

// The table holds each dtype, so that its address stays its own.
[[gnu::hot]] const char* type_name(PyObject* dtype) {
  static auto& names = *new std::unordered_map<PyObject*, std::string>;
  if (const auto found = names.find(dtype); found != names.end()) return found->second.c_str();
  if (names.size() >= kMostTypes) return nullptr;
  const Owned text(PyObject_Str(dtype));
  std::string name;
  if (!text || !to_utf8(text.get(), name) || name.find_first_of("\"\\[") != name.npos) return nullptr;
  return (names[Py_NewRef(dtype)] = name.substr(name.find('.') + 1)).c_str();
}

bool is_tensor(PyObject* object) { return reinterpret_cast<PyObject*>(Py_TYPE(object)) == g_tensor; }

bool is_overridden(PyObject* array) {
  if (!is_tensor(array)) return false;
  const Owned answer(PyObject_CallNoArgs(g_is_overridden));
  PyErr_Clear();
  return answer.get() != Py_False;
}

// The place differs between versions of PyTorch, so it is looked for in the first tensor.
[[gnu::cold]] void find_word(PyObject* tensor) {
  void* address = nullptr;
  const Owned context(PyObject_CallNoArgs(g_reader.without_overrides));
  if (context && Owned(PyObject_CallMethod(context.get(), "__enter__", nullptr))) {
    const Owned number = attribute(tensor, OPSCOPE_NAME("_cdata"));
    Py_XDECREF(PyObject_CallMethod(context.get(), "__exit__", "OOO", Py_None, Py_None, Py_None));
    if (number) address = PyLong_AsVoidPtr(number.get());
  }
  void** const first = reinterpret_cast<void**>(tensor);
  void** const last = first + Py_TYPE(tensor)->tp_basicsize / sizeof(void*);
  void** const found = address ? std::find(first, last, address) : last;
  if (found == last)
    g_reader.read = nullptr;
  else
    g_reader.word = found - first;
  PyErr_Clear();
}

bool read_tensor(PyObject* tensor, OpscopeArray& found) {
  if (g_reader.read && !g_reader.word) find_word(tensor);
  return g_reader.read && g_reader.read(reinterpret_cast<void**>(tensor)[g_reader.word], &found);
}

[[gnu::hot]] bool read_attributes(PyObject* array, OpscopeArray& found) {
  if (is_overridden(array)) return false;
  const Owned shape(PyObject_GetAttr(array, OPSCOPE_NAME("shape")));
  if (!shape || !PyTuple_Check(shape.get()) || PyTuple_GET_SIZE(shape.get()) > OpscopeArray::kMostAxes)
    return false;
  const Owned dtype(PyObject_GetAttr(array, OPSCOPE_NAME("dtype")));
  if (!dtype || !(found.type = type_name(dtype.get()))) return false;
  found.axes = static_cast<int>(PyTuple_GET_SIZE(shape.get()));
  found.wants_gradient =
      is_tensor(array) && Owned(PyObject_GetAttr(array, OPSCOPE_NAME("requires_grad"))).get() == Py_True;
  for (int axis = 0; axis < found.axes; ++axis) {
    PyObject* const size = PyTuple_GET_ITEM(shape.get(), axis);
    if (!PyLong_CheckExact(size)) return false;
    found.sizes[axis] = PyLong_AsLongLong(size);
  }
  return true;
}

bool may_be_tokens(const OpscopeArray& array) {
  const bool is_integer = array.type[0] == 'i' || (array.type[0] == 'b' && !std::strcmp(array.type, "bool"));
  return is_integer && array.axes == 2 && array.sizes[1] > 1;
}

PyObject* set_tensor_type(PyObject*, PyObject* arguments) {
  PyObject *type, *is_overridden;
  if (!PyArg_ParseTuple(arguments, "OO", &type, &is_overridden)) return nullptr;
  Py_XSETREF(g_tensor, Py_NewRef(type));
  Py_XSETREF(g_is_overridden, Py_NewRef(is_overridden));
  Py_RETURN_NONE;
}

PyObject* set_tensor_reader(PyObject*, PyObject* arguments) {
  unsigned long long read;
  PyObject* without_overrides;
  if (!PyArg_ParseTuple(arguments, "KO", &read, &without_overrides)) return nullptr;
  Py_XSETREF(g_reader.without_overrides, Py_NewRef(without_overrides));
  g_reader.read = reinterpret_cast<decltype(g_reader.read)>(read);
  Py_RETURN_NONE;
}

PyObject* set_array_type(PyObject*, PyObject* type) {
  Py_XSETREF(g_array, Py_NewRef(type));
  Py_RETURN_NONE;
}

PyObject* show_inputs_after(PyObject*, PyObject* arguments) {
  PyObject* callback;
  if (!PyArg_ParseTuple(arguments, "LO", &g_calls_until_shown, &callback)) return nullptr;
  Py_XSETREF(g_viewer, callback == Py_None ? nullptr : Py_NewRef(callback));
  Py_RETURN_NONE;
}

PyObject* show_large_inputs(PyObject*, PyObject* callback) {
  Py_XSETREF(g_large_viewer, callback == Py_None ? nullptr : Py_NewRef(callback));
  Py_RETURN_NONE;
}

}  // namespace

[[gnu::hot]] bool CallInputs::show() const {
  for (const Array* own = arrays_; g_large_viewer && own < arrays_ + count_; ++own) {
    const bool is_large =
        std::accumulate(own->sizes, own->sizes + own->axes, 1.0, std::multiplies<double>()) >= kLargeTensor;
    if (is_large && is_tensor(own->object) && !is_overridden(own->object) &&
        !call_unrecorded(g_large_viewer, {own->object}))
      return false;
  }
  const Array* const end = arrays_ + count_;
  if (!g_viewer || std::none_of(arrays_, end, may_be_tokens) || --g_calls_until_shown > 0 ||
      std::any_of(arrays_, end, [](const Array& own) { return is_overridden(own.object); }))
    return true;
  const Owned callback(std::exchange(g_viewer, nullptr)), arrays(PyTuple_New(count_));
  if (!arrays) return false;
  for (int at = 0; at < count_; ++at) PyTuple_SET_ITEM(arrays.get(), at, Py_NewRef(arrays_[at].object));
  return call_unrecorded(callback.get(), {arrays.get()});
}

[[gnu::hot]] void CallInputs::add(PyObject* value, bool may_open) {
  if (count_ == kMostArrays) return;
  PyObject* const type = reinterpret_cast<PyObject*>(Py_TYPE(value));
  if (type == g_tensor || type == g_array) {
    Array& found = arrays_[count_];
    found.object = value;
    if ((type == g_tensor && read_tensor(value, found)) || read_attributes(value, found))
      ++count_;
    else
      PyErr_Clear();
  } else if (may_open && PyDict_Check(value)) {
    PyObject* item;
    for (Py_ssize_t at = 0; at < kMostItems && PyDict_Next(value, &at, nullptr, &item);) add(item, false);
  } else if (may_open && (PyTuple_CheckExact(value) || PyList_CheckExact(value))) {
    for (Py_ssize_t at = 0; at < std::min(PySequence_Fast_GET_SIZE(value), kMostItems); ++at)
      add(PySequence_Fast_GET_ITEM(value, at), false);
  }
}

[[gnu::hot]] Id CallInputs::define(int training, int builds_graph) const {
  static auto& known = *new FlatMap<uint64_t, Id>;
  // Past the bound, calls keep their mode and lose their shapes.
  const int count = known.size() < kMostDistinctCalls ? count_ : 0;
  uint64_t hash = mix(0, 4 * (training + 2) + builds_graph + 2);
  for (const Array* array = arrays_; array < arrays_ + count; ++array) {
    hash = mix(hash, 2 * reinterpret_cast<uintptr_t>(array->type) + array->wants_gradient);
    for (int axis = 0; axis < array->axes; ++axis) hash = mix(hash, array->sizes[axis]);
  }
  Id& id = known[hash];
  return id ? id : id = define_detail(count, training, builds_graph);
}

[[gnu::cold]] Id CallInputs::define_detail(int count, int training, int builds_graph) const {
  std::string dims, types;
  bool wants_gradient = false;
  for (const Array* array = arrays_; array < arrays_ + count; ++array) {
    dims += array == arrays_ ? "[" : ",[";
    for (int axis = 0; axis < array->axes; ++axis)
      dims += (axis ? "," : "") + std::to_string(array->sizes[axis]);
    dims += ']';
    types += (array == arrays_ ? "\"" : ",\"") + std::string(array->type) + '"';
    wants_gradient |= array->wants_gradient;
  }
  std::string json = "{\"dims\":[" + dims + "],\"types\":[" + types + "]";
  const std::pair<const char*, int> flags[] = {{"training", training},
                                               {"builds_graph", builds_graph},
                                               {"input_wants_gradient", wants_gradient ? 1 : -1}};
  for (const auto& [name, flag] : flags) {
    if (flag >= 0) json += std::string(",\"") + name + (flag ? "\":true" : "\":false");
  }
  return recorder::define({Defined::kDetail, {}, {json += '}'}});
}

[[gnu::hot]] int training_mode(PyObject* module) {
  const Owned attributes(PyObject_GenericGetDict(module, nullptr));
  PyObject* const mode = attributes ? PyDict_GetItem(attributes.get(), OPSCOPE_NAME("training")) : nullptr;
  if (!attributes) PyErr_Clear();
  return mode == Py_True ? 1 : mode == Py_False ? 0 : -1;
}

PyMethodDef kInputMethods[] = {
    {"set_tensor_type", set_tensor_type, METH_VARARGS, nullptr},
    {"set_tensor_reader", set_tensor_reader, METH_VARARGS, nullptr},
    {"set_array_type", set_array_type, METH_O, nullptr},
    {"show_inputs_after", show_inputs_after, METH_VARARGS, nullptr},
    {"show_large_inputs", show_large_inputs, METH_O, nullptr},
    {},
};

}  // namespace opscope::python
