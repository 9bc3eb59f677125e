// `opscope._native`. src/opscope/_native.pyi describes each function.
#include "python/binding.h"

namespace opscope::python {

// Each is defined at the end of the file that implements its functions.
extern PyMethodDef kAttachMethods[], kCollectiveMethods[], kConnectionMethods[], kDecodeMethods[],
    kEventMethods[], kExitMethods[], kGpuMethods[], kGraphMethods[], kHandoffMethods[], kHeapMethods[],
    kHousekeepingMethods[], kInputMethods[], kInterceptMethods[], kLockMethods[], kModuleMethods[],
    kMxnetLogMethods[], kObjectMethods[], kPhaseMethods[], kRecentStepMethods[], kSamplerMethods[],
    kSecretMethods[], kSinkMethods[], kSpanMethods[], kStackMethods[], kTaskMethods[], kTensorMethods[],
    kThreadMethods[], kTraceTextMethods[], kTracerMethods[], kTracerWindowMethods[], kUnrecordedMethods[],
    kWatchMethods[], kXplaneMethods[];

bool to_utf8(PyObject* text, std::string& utf8) {
  const Owned bytes(PyUnicode_AsEncodedString(text, "utf-8", "surrogatepass"));
  if (bytes) utf8.assign(PyBytes_AS_STRING(bytes.get()), PyBytes_GET_SIZE(bytes.get()));
  return bytes != nullptr;
}

}  // namespace opscope::python

PyMODINIT_FUNC PyInit__native() {
  using namespace opscope::python;
  static PyModuleDef definition = {
      PyModuleDef_HEAD_INIT, "opscope._native", nullptr, -1, nullptr, nullptr, nullptr, nullptr, nullptr};
  Owned module(PyModule_Create(&definition));
  if (!module || !add_span_type(module.get())) return nullptr;
  for (PyMethodDef* methods :
       {kAttachMethods,    kCollectiveMethods,   kConnectionMethods,   kDecodeMethods,
        kEventMethods,     kExitMethods,         kGpuMethods,          kGraphMethods,
        kHandoffMethods,   kHeapMethods,         kHousekeepingMethods, kInputMethods,
        kInterceptMethods, kLockMethods,         kModuleMethods,       kMxnetLogMethods,
        kObjectMethods,    kPhaseMethods,        kRecentStepMethods,   kSamplerMethods,
        kSecretMethods,    kSinkMethods,         kSpanMethods,         kStackMethods,
        kTaskMethods,      kTensorMethods,       kThreadMethods,       kTraceTextMethods,
        kTracerMethods,    kTracerWindowMethods, kUnrecordedMethods,   kWatchMethods,
        kXplaneMethods}) {
    if (PyModule_AddFunctions(module.get(), methods) < 0) return nullptr;
  }
  return module.release();
}
