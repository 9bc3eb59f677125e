// For engines that hand over their events after the fact, many at a time.
#include <array>
#include <cstring>
#include <string_view>

#include "python/binding.h"

namespace opscope::python {
namespace {

struct Buffer : Py_buffer {
  Buffer() : Py_buffer{} {}
  ~Buffer() { PyBuffer_Release(this); }
  std::string_view bytes() const { return {static_cast<const char*>(buf), static_cast<size_t>(len)}; }
};

PyObject* emit_rows(PyObject*, PyObject* arguments) {
  int table, feature;
  Buffer rows;
  if (!PyArg_ParseTuple(arguments, "iiy*", &table, &feature, static_cast<Py_buffer*>(&rows))) return nullptr;
  int64_t row[2 + kFields];
  if (table < kSpans || table >= kTotals || rows.len % sizeof row) {
    return PyErr_Format(PyExc_ValueError, "bad table or rows");
  }
  ThreadLog& thread = this_thread();
  for (std::string_view rest = rows.bytes(); !rest.empty(); rest.remove_prefix(sizeof row)) {
    std::memcpy(row, rest.data(), sizeof row);
    const auto [track, start, f0, f1, f2, f3, f4, f5] = row;
    thread.emit(Table(table), static_cast<uint16_t>(feature), static_cast<Id>(track), start, f0, f1, f2, f3,
                f4, f5);
  }
  Py_RETURN_NONE;
}

PyObject* cover_spans(PyObject*, PyObject* argument) {
  const int64_t duration = PyLong_AsLongLong(argument);
  if (duration == -1 && PyErr_Occurred()) return nullptr;
  Nesting& spans = this_thread().spans;
  spans.close(spans.open(0), duration);
  Py_RETURN_NONE;
}

// The fields of a protocol buffer, one after the other. A malformed one ends early.
class Message {
 public:
  explicit Message(std::string_view bytes) : rest_(bytes) {}

  bool next() {
    if (rest_.empty()) return false;
    const uint64_t key = varint();
    number = key >> 3, value = 0, bytes = {};
    switch (key & 7) {
      case 0:
        value = static_cast<int64_t>(varint());
        return true;
      case 1:
        return take(8);
      case 2:
        return take(varint());
      case 5:
        return take(4);
      default:
        return false;
    }
  }

  uint64_t number = 0;
  int64_t value = 0;
  std::string_view bytes;

 private:
  uint64_t varint() {
    uint64_t sum = 0;
    for (int shift = 0; shift < 64 && !rest_.empty(); shift += 7) {
      const auto byte = static_cast<uint8_t>(rest_.front());
      rest_.remove_prefix(1);
      sum |= uint64_t{byte & 0x7Fu} << shift;
      if (byte < 0x80) break;
    }
    return sum;
  }

  bool take(uint64_t size) {
    if (size > rest_.size()) return false;
    bytes = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return true;
  }

  std::string_view rest_;
};

// Field numbers of XLA's xplane.proto.
enum LineField { kLineId = 1, kLineStart = 3, kLineEvent = 4 };
enum EventField { kEventKind = 1, kEventOffset = 2, kEventDuration = 3, kEventStat = 4 };
constexpr uint64_t kStatKind = 1;

bool read_stat(std::string_view stat, int64_t wanted, int64_t& value) {
  bool matches = false;
  int64_t found = 0;
  for (Message field(stat); field.next();) {
    if (field.number == kStatKind) {
      matches = field.value == wanted;
    } else {
      found = field.value;
    }
  }
  if (matches) value = found;
  return matches;
}

PyObject* read_xline(PyObject*, PyObject* arguments) {
  Buffer line;
  long long stat, second_stat, third_stat;
  if (!PyArg_ParseTuple(arguments, "y*LLL", static_cast<Py_buffer*>(&line), &stat, &second_stat, &third_stat))
    return nullptr;
  std::vector<std::array<int64_t, 6>> rows;
  long long id = 0, start = 0;
  PyThreadState* const state = PyEval_SaveThread();
  for (Message field(line.bytes()); field.next();) {
    if (field.number == kLineId) id = field.value;
    if (field.number == kLineStart) start = field.value;
    if (field.number != kLineEvent) continue;
    std::array<int64_t, 6> row{};
    bool has_stat = false;
    for (Message part(field.bytes); part.next();) {
      if (part.number >= kEventKind && part.number <= kEventDuration) row[part.number - 1] = part.value;
      if (part.number != kEventStat) continue;
      has_stat |= read_stat(part.bytes, stat, row[3]);
      read_stat(part.bytes, second_stat, row[4]);
      read_stat(part.bytes, third_stat, row[5]);
    }
    if (has_stat) rows.push_back(row);
  }
  PyEval_RestoreThread(state);
  return Py_BuildValue("LLy#", id, start, rows.empty() ? "" : reinterpret_cast<const char*>(rows.data()),
                       static_cast<Py_ssize_t>(rows.size() * sizeof rows[0]));
}

}  // namespace

PyMethodDef kReplayMethods[] = {
    {"emit_rows", emit_rows, METH_VARARGS, nullptr},
    {"cover_spans", cover_spans, METH_O, nullptr},
    {"read_xline", read_xline, METH_VARARGS, nullptr},
    {},
};

}  // namespace opscope::python
