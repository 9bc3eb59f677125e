// Asks the kernel about a server's connection. uvloop's own `getsockopt` makes a socket object for each call.
#include <netinet/in.h>
#include <netinet/tcp.h>

#include "core/files.h"
#include "python/binding.h"

namespace opscope::python {
namespace {

PyObject* time_unread(PyObject*, PyObject* connection) {
  KeepErrno keep;
  const int descriptor = connection == Py_None ? -1 : PyObject_AsFileDescriptor(connection);
  if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return nullptr;
  PyErr_Clear();
  tcp_info info{};
  socklen_t size = sizeof info;
  if (descriptor >= 0) getsockopt(descriptor, IPPROTO_TCP, TCP_INFO, &info, &size);
  return PyLong_FromLongLong(info.tcpi_last_data_recv * int64_t{1'000'000});
}

}  // namespace

PyMethodDef kConnectionMethods[] = {
    {"time_unread", time_unread, METH_O, nullptr},
    {},
};

}  // namespace opscope::python
