// Reads what MXNet's profiler dumps. That is often not JSON, but it always has one member on each line.
#include <array>
#include <charconv>
#include <map>
#include <vector>

#include "python/binding.h"

namespace opscope::python {
namespace {

using Row = std::array<int64_t, 4>;
using Label = std::pair<std::string_view, std::string_view>;  // category, name

bool cut_prefix(std::string_view& text, std::string_view prefix) {
  if (text.substr(0, prefix.size()) != prefix) return false;
  text.remove_prefix(prefix.size());
  return true;
}

int64_t number(std::string_view text) {
  uint64_t value = 0;  // a thread's hash takes all 64 bits
  std::from_chars(text.data(), text.data() + text.size(), value);
  return static_cast<int64_t>(value);
}

std::string_view quoted(std::string_view rest) { return rest.substr(0, rest.rfind('"')); }

class Log {
 public:
  std::vector<Row> operators, samples;
  std::vector<Label> labels;

  void read(std::string_view text) {
    while (!text.empty()) {
      const size_t end = std::min(text.find('\n'), text.size());
      read_line(text.substr(0, end));
      text.remove_prefix(std::min(end + 1, text.size()));
    }
  }

 private:
  void read_line(std::string_view line) {
    if (!cut_prefix(line, "        \"")) return;
    if (cut_prefix(line, "name\": \"")) {
      label_.second = quoted(line);
    } else if (cut_prefix(line, "cat\": \"")) {
      label_.first = quoted(line);
    } else if (cut_prefix(line, "ph\": \"")) {
      phase_ = quoted(line);
    } else if (cut_prefix(line, "ts\": ")) {
      time_ = number(line);
    } else if (cut_prefix(line, "args\": ")) {
      const size_t colon = line.rfind(": ");
      value_ = colon == line.npos ? 0 : number(line.substr(colon + 2));
    } else if (cut_prefix(line, "tid\": ")) {
      end_event(number(line));
    }
  }

  // An operator is logged as B and E, and again as b and e. The body of a custom one has only the latter.
  void end_event(int64_t thread) {
    const auto [category, name] = label_;
    if (category == "Device Storage") return samples.push_back({label_number(), thread, time_, value_});
    if (category != "operator" && category != "Custom Operator") return;
    constexpr std::string_view kBody = "::pure_python";
    const bool is_body = name.size() >= kBody.size() && name.substr(name.size() - kBody.size()) == kBody;
    if (phase_ == (is_body ? "b" : "B")) start_ = time_;
    if (phase_ == (is_body ? "e" : "E")) operators.push_back({label_number(), thread, start_, time_});
  }

  int64_t label_number() {
    const auto [found, is_new] = numbers_.try_emplace(label_, labels.size());
    if (is_new) labels.push_back(label_);
    return found->second;
  }

  std::map<Label, int64_t> numbers_;
  Label label_;
  std::string_view phase_;
  int64_t time_ = 0, start_ = 0, value_ = 0;
};

PyObject* as_bytes(const std::vector<Row>& rows) {
  return PyBytes_FromStringAndSize(reinterpret_cast<const char*>(rows.data()), rows.size() * sizeof(Row));
}

PyObject* describe(const Log& log) {
  Owned labels(PyList_New(0));
  for (const auto& [category, name] : log.labels) {
    const Owned label(Py_BuildValue("NN", PyUnicode_DecodeUTF8(category.data(), category.size(), "replace"),
                                    PyUnicode_DecodeUTF8(name.data(), name.size(), "replace")));
    if (!labels || !label || PyList_Append(labels.get(), label.get()) < 0) return nullptr;
  }
  return Py_BuildValue("NNN", labels.release(), as_bytes(log.operators), as_bytes(log.samples));
}

PyObject* read_mxnet_log(PyObject*, PyObject* argument) {
  Py_buffer text;
  if (PyObject_GetBuffer(argument, &text, PyBUF_SIMPLE) < 0) return nullptr;
  Log log;
  bool has_memory = true;
  PyThreadState* const state = PyEval_SaveThread();
  try {
    log.read({static_cast<const char*>(text.buf), static_cast<size_t>(text.len)});
  } catch (const std::bad_alloc&) {
    has_memory = false;
  }
  PyEval_RestoreThread(state);
  PyObject* const result = has_memory ? describe(log) : PyErr_NoMemory();
  PyBuffer_Release(&text);
  return result;
}

}  // namespace

PyMethodDef kMxnetLogMethods[] = {{"read_mxnet_log", read_mxnet_log, METH_O, nullptr}, {}};

}  // namespace opscope::python
