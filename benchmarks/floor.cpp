// The least that any observer of PyTorch's operators can cost: a callback that does nothing.
#include <ATen/record_function.h>

extern "C" __attribute__((visibility("default"))) void set_empty_callback(int on) {
  static at::CallbackHandle handle = 0;
  if (handle) at::removeCallback(handle);
  const auto start = [](const at::RecordFunction&) { return std::unique_ptr<at::ObserverContext>(); };
  const auto end = [](const at::RecordFunction&, at::ObserverContext*) {};
  handle = on ? at::addGlobalCallback(at::RecordFunctionCallback(start, end)) : 0;
}
