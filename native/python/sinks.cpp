// Opening, switching and closing sinks, and the files that Python writes beside the events.
#include <sys/stat.h>
#include <unistd.h>

#include "core/gauges.h"
#include "core/ledger.h"
#include "python/binding.h"

namespace opscope::python {
namespace {

PyObject* open_sink(PyObject*, PyObject* arguments) {
  PyObject* folder;
  unsigned long long keep, free_found, inherited;
  int may_map, announces, may_thin;
  long long not_before;
  if (!PyArg_ParseTuple(arguments, "O&KKppLKp", PyUnicode_FSConverter, &folder, &keep, &free_found, &may_map,
                        &announces, &not_before, &inherited, &may_thin)) {
    return nullptr;
  }
  const Owned owned(folder);
  return PyLong_FromLong(recorder::open({PyBytes_AS_STRING(folder), keep, free_found, may_map != 0,
                                         announces != 0, not_before, inherited, may_thin != 0},
                                        /*is_patient=*/!not_before));
}

PyObject* set_features(PyObject*, PyObject* arguments) {
  int sink;
  unsigned short features;
  if (!PyArg_ParseTuple(arguments, "iH", &sink, &features)) return nullptr;
  if (!features) gauges::end_recording(this_thread());
  const bool had_steps_on = wanted(kSteps);
  recorder::set_features(sink, features);
  if (!had_steps_on && wanted(kSteps)) gauges::begin_recording(this_thread());
  Py_RETURN_NONE;
}

PyObject* mark_sink(PyObject*, PyObject* arguments) {
  int sink;
  Id name;
  if (!PyArg_ParseTuple(arguments, "iI", &sink, &name)) return nullptr;
  constexpr int64_t kProcessScope = 1;
  const Event mark{kMarks, 0, kUserSpans, this_thread().track, clock::now(), {name, kProcessScope}};
  recorder::post_to_sink(sink, [mark](Sink& open) { open.offer(mark); });
  Py_RETURN_NONE;
}

PyObject* features(PyObject*, PyObject*) { return PyLong_FromLong(g_features.load() | g_held_back.load()); }

PyObject* set_detail(PyObject*, PyObject* on) {
  gauges::measure_memory_now(this_thread());
  recorder::set_detail(on == Py_True);
  Py_RETURN_NONE;
}

PyObject* set_sparing(PyObject*, PyObject* on) {
  recorder::set_sparing(on == Py_True);
  Py_RETURN_NONE;
}

PyObject* follow_layers(PyObject*, PyObject* on) {
  recorder::follow_layers(on == Py_True);
  Py_RETURN_NONE;
}

PyObject* cost_of_turn_readings(PyObject*, PyObject*) {
  return PyLong_FromLongLong(gauges::cost_of_turn_readings());
}

PyObject* detail_events(PyObject*, PyObject*) {
  return PyLong_FromUnsignedLongLong(recorder::detail_events());
}

PyObject* definitions_at_fork(PyObject*, PyObject*) {
  return PyLong_FromSize_t(recorder::definitions_at_fork());
}

PyObject* put_in_sink(PyObject*, PyObject* arguments) {
  int sink;
  const char *name, *data;
  Py_ssize_t size;
  if (!PyArg_ParseTuple(arguments, "isy#", &sink, &name, &data, &size)) return nullptr;
  recorder::post_to_sink(sink, [name = std::string(name), bytes = std::string(data, size)](Sink& open) {
    open.put_file(name, bytes);
  });
  Py_RETURN_NONE;
}

// A live reader sees the file whole or not at all.
int make_folder_with(const std::string& path, std::string_view bytes) {
  KeepErrno keep;
  const std::string folder = path.substr(0, path.rfind('/'));
  if (mkdir(folder.c_str(), 0777) != 0) return errno;
  const int error = replace_file(path, bytes);
  if (error) rmdir(folder.c_str());
  return error;
}

template <int (*Write)(const std::string&, std::string_view)>
PyObject* write_file(PyObject*, PyObject* arguments) {
  PyObject* path;
  const char* data;
  Py_ssize_t size;
  if (!PyArg_ParseTuple(arguments, "O&y#", PyUnicode_FSConverter, &path, &data, &size)) return nullptr;
  const Owned owned(path);
  const int error = recorder::write_file([path = std::string(PyBytes_AS_STRING(path)),
                                          bytes = std::string(data, size)] { return Write(path, bytes); });
  if (!error) Py_RETURN_NONE;
  errno = error;
  return PyErr_SetFromErrno(PyExc_OSError);
}

template <void (*Action)(int)>
PyObject* on_sink(PyObject*, PyObject* arguments) {
  int sink;
  if (!PyArg_ParseTuple(arguments, "i", &sink)) return nullptr;
  Action(sink);
  Py_RETURN_NONE;
}

void flush(int sink) {
  recorder::with_sink(sink, [](Sink&) {});
}

void discard_events(int sink) {
  recorder::post_to_sink(sink, [](Sink& open) { open.discard_events(); });
}

void close_sink(int sink) {
  write_open_spans(sink);
  const std::vector<ledger::Alive> alive = ledger::alive();
  recorder::with_sink(sink, [&](Sink& open) {
    size_t count = 0;
    for (const ledger::Alive& tensor : alive) {
      open.offer(tensor.event);
      if (++count % open.ring_slots() == 0) open.flush(0, 0, true);
    }
  });
  recorder::close(sink);
  if (!recorder::open_since()) ledger::clear();
}

PyObject* span_totals(PyObject*, PyObject* arguments) {
  int sink, reset;
  if (!PyArg_ParseTuple(arguments, "ip", &sink, &reset)) return nullptr;
  std::vector<Event> rows;
  recorder::with_sink(sink, [&](Sink& open) {
    rows = open.recent_totals().rows();
    if (reset) open.reset_recent_totals();
  });
  Owned list(PyList_New(0));
  for (const Event& row : rows) {
    if (!list || row.start >> 40 != kSpans) continue;
    const std::string name = recorder::encoded_definition(static_cast<Id>(row.start));
    const auto field = [&](int index) { return static_cast<long long>(row.field[index]); };
    const Owned item(Py_BuildValue("y#LLLLL", name.data(), static_cast<Py_ssize_t>(name.size()), field(0),
                                   field(1), field(2), field(3), field(4)));
    if (!item || PyList_Append(list.get(), item.get()) < 0) return nullptr;
  }
  return list.release();
}

PyObject* set_draining(PyObject*, PyObject* on) {
  if (on != Py_True) return PyBool_FromLong(recorder::stop_draining(/*is_patient=*/false));
  recorder::start_draining();
  Py_RETURN_TRUE;
}

}  // namespace

PyMethodDef kSinkMethods[] = {
    {"open_sink", open_sink, METH_VARARGS, nullptr},
    {"set_features", set_features, METH_VARARGS, nullptr},
    {"mark_sink", mark_sink, METH_VARARGS, nullptr},
    {"set_sparing", set_sparing, METH_O, nullptr},
    {"set_detail", set_detail, METH_O, nullptr},
    {"follow_layers", follow_layers, METH_O, nullptr},
    {"cost_of_turn_readings", cost_of_turn_readings, METH_NOARGS, nullptr},
    {"detail_events", detail_events, METH_NOARGS, nullptr},
    {"definitions_at_fork", definitions_at_fork, METH_NOARGS, nullptr},
    {"put_in_sink", put_in_sink, METH_VARARGS, nullptr},
    {"append_to_file", write_file<append_to_file>, METH_VARARGS, nullptr},
    {"replace_file", write_file<replace_file>, METH_VARARGS, nullptr},
    {"make_folder_with", write_file<make_folder_with>, METH_VARARGS, nullptr},
    {"features", features, METH_NOARGS, nullptr},
    {"flush", on_sink<flush>, METH_VARARGS, nullptr},
    {"write_open_spans", on_sink<write_open_spans>, METH_VARARGS, nullptr},
    {"discard_events", on_sink<discard_events>, METH_VARARGS, nullptr},
    {"close_sink", on_sink<close_sink>, METH_VARARGS, nullptr},
    {"span_totals", span_totals, METH_VARARGS, nullptr},
    {"set_draining", set_draining, METH_O, nullptr},
    {},
};

}  // namespace opscope::python
