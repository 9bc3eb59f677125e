// Chunks to columns, for the capture reader.
#include "core/codec.h"
#include "python/binding.h"

namespace opscope::python {
namespace {

// The track, the start and each field, one after another, as 64-bit integers.
PyObject* columns_of(const std::vector<Event>& events) {
  const size_t count = events.size();
  PyObject* bytes = PyBytes_FromStringAndSize(nullptr, count * (2 + kFields) * sizeof(int64_t));
  if (!bytes) return nullptr;
  auto* const out = reinterpret_cast<int64_t*>(PyBytes_AS_STRING(bytes));
  for (size_t row = 0; row < count; ++row) {
    out[row] = events[row].track;
    out[count + row] = events[row].start;
    for (int index = 0; index < kFields; ++index) out[(2 + index) * count + row] = events[row].field[index];
  }
  return bytes;
}

bool put(PyObject* dict, uint64_t number, PyObject* stolen_value) {
  const Owned key(PyLong_FromUnsignedLongLong(number)), value(stolen_value);
  return key && value && PyDict_SetItem(dict, key.get(), value.get()) == 0;
}

PyObject* decode(PyObject*, PyObject* arguments) {
  const char* data;
  Py_ssize_t size;
  int at_end;
  PyObject *rings, *ring, *position;
  if (!PyArg_ParseTuple(arguments, "y#pO!", &data, &size, &at_end, &PyDict_Type, &rings)) return nullptr;
  RingPositions undrained;
  for (Py_ssize_t at = 0; PyDict_Next(rings, &at, &ring, &position);) {
    undrained[PyLong_AsUnsignedLongLongMask(ring)] = PyLong_AsUnsignedLongLongMask(position);
  }
  if (PyErr_Occurred()) return nullptr;

  const Decoded decoded = decode_chunks({data, static_cast<size_t>(size)}, at_end, undrained);

  const Owned tables(PyDict_New()), positions(PyDict_New());
  if (!tables || !positions) return nullptr;
  for (size_t table = 0; table < decoded.tables.size(); ++table) {
    if (!decoded.tables[table].empty() && !put(tables.get(), table, columns_of(decoded.tables[table])))
      return nullptr;
  }
  for (const auto& [number, reached] : decoded.positions) {
    if (!put(positions.get(), number, PyLong_FromUnsignedLongLong(reached))) return nullptr;
  }
  return Py_BuildValue("OOnnO", tables.get(), positions.get(), static_cast<Py_ssize_t>(decoded.consumed),
                       static_cast<Py_ssize_t>(decoded.damaged), decoded.lost_track ? Py_True : Py_False);
}

}  // namespace

PyMethodDef kDecodeMethods[] = {{"decode", decode, METH_VARARGS, nullptr}, {}};

}  // namespace opscope::python
