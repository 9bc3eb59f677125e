// Decoded events as the text of a Chrome trace. `opscope.profiler` writes that while the program runs, so
// the work is done without the interpreter's lock.
#include <charconv>
#include <cmath>
#include <cstdio>
#include <cstring>

#include "python/binding.h"

namespace opscope::python {
namespace {

constexpr int kLabel = 2, kDetail = 4;  // a span's fields

class Text {
 public:
  // Both lists hold bytes by definition number, and belong to the caller alone until this is done.
  Text(PyObject* members, PyObject* names) : members_(members), names_(names) {}

  const std::string& str() const { return out_; }

  void add(const Event& event, bool paired) {
    const std::string_view label = at(members_, event.field[event.table == kSpans ? kLabel : 0]);
    const std::string_view place = at(members_, event.track);
    if (label.empty() || place.empty() || event.start < 0) return;
    if (event.table == kSpans) {
      const int64_t duration = event.field[kDuration];
      if (duration < 0 || duration > INT64_MAX - event.start) return;
      open(paired ? 'B' : 'X', label, place, event.start);
      if (!paired) put(",\"dur\":"), microseconds(duration);
      if (const auto detail = at(members_, event.field[kDetail]); !detail.empty()) put(","), put(detail);
      if (paired) put("}"), open('E', label, place, event.start + duration);
    } else if (event.table == kCounters) {
      double value;
      std::memcpy(&value, &event.field[1], sizeof value);
      const std::string_view name = at(names_, event.field[0]);
      if (!std::isfinite(value) || name.empty()) return;
      open('C', label, place, event.start);
      put(",\"args\":{"), put(name), put(":"), number(value), put("}");
    } else {
      open('i', label, place, event.start);
      put(event.field[1] == 0 ? R"(,"s":"g")" : event.field[1] == 2 ? R"(,"s":"t")" : R"(,"s":"p")");
    }
    put("}");
  }

 private:
  static std::string_view at(PyObject* list, int64_t number) {
    if (number < 0 || number >= PyList_GET_SIZE(list)) return {};
    PyObject* item = PyList_GET_ITEM(list, number);
    if (!PyBytes_CheckExact(item)) return {};
    return {PyBytes_AS_STRING(item), static_cast<size_t>(PyBytes_GET_SIZE(item))};
  }

  void put(std::string_view text) { out_ += text; }

  void open(char phase, std::string_view label, std::string_view place, int64_t time) {
    put(",\n{\"ph\":\""), put({&phase, 1}), put("\","), put(label), put(","), put(place);
    put(",\"ts\":"), microseconds(time);
  }

  void integer(int64_t value) {
    char digits[24];
    out_.append(digits, std::to_chars(digits, std::end(digits), value).ptr);
  }

  void microseconds(int64_t nanoseconds) {
    integer(nanoseconds / 1000);
    const int64_t rest = nanoseconds % 1000;
    if (!rest) return;
    integer(1000 + rest);
    out_[out_.size() - 4] = '.';
  }

  void number(double value) {
    if (std::fabs(value) < 9e18 && value == std::trunc(value)) return integer(static_cast<int64_t>(value));
    char digits[32];
    const int length = std::snprintf(digits, sizeof digits, "%.17g", value);
    for (const char digit : std::string_view(digits, length)) out_ += digit == ',' ? '.' : digit;  // locales
  }

  PyObject *members_, *names_;
  std::string out_;
};

PyObject* trace_text(PyObject*, PyObject* arguments) {
  int table, paired;
  PyObject *columns, *members, *names;
  if (!PyArg_ParseTuple(arguments, "iSO!O!p", &table, &columns, &PyList_Type, &members, &PyList_Type, &names,
                        &paired)) {
    return nullptr;
  }
  if (table != kSpans && table != kCounters && table != kMarks) return PyBytes_FromString("");
  const auto* const values = reinterpret_cast<const int64_t*>(PyBytes_AS_STRING(columns));
  const size_t count = PyBytes_GET_SIZE(columns) / ((2 + kFields) * sizeof(int64_t));
  Text text(members, names);
  bool has_memory = true;
  PyThreadState* const state = PyEval_SaveThread();
  try {
    for (size_t row = 0; row < count; ++row) {
      Event event{static_cast<uint8_t>(table), 0, 0, static_cast<Id>(values[row]), values[count + row], {}};
      for (int index = 0; index < kFields; ++index) event.field[index] = values[(2 + index) * count + row];
      text.add(event, paired);
    }
  } catch (const std::bad_alloc&) {
    has_memory = false;
  }
  PyEval_RestoreThread(state);
  return has_memory ? PyBytes_FromStringAndSize(text.str().data(), text.str().size()) : PyErr_NoMemory();
}

}  // namespace

PyMethodDef kTraceTextMethods[] = {{"trace_text", trace_text, METH_VARARGS, nullptr}, {}};

}  // namespace opscope::python
