// Passes PyTorch's operators and CPU allocations to the recorder. It is compiled against the user's own
// torch on first use, so it includes as little as it can.
#define AT_PER_OPERATOR_HEADERS  // or the sparse headers bring in every operator
#include <ATen/SequenceNumber.h>
#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/SparseTensorImpl.h>
#include <ATen/core/Tensor.h>
#include <ATen/record_function.h>
#include <c10/core/CPUAllocator.h>
#include <torch/csrc/distributed/c10d/ParamCommsUtils.hpp>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cstring>
#include <string>
#include <utility>

#include "probe_api.h"

#define OPSCOPE_EXPORT extern "C" __attribute__((visibility("default")))

namespace {

OpscopeProbeApi g_api;

// Shapes

constexpr size_t kMostListItems = 16;

void append_number(std::string& out, int64_t number) {
  char digits[24];
  out.append(digits, std::to_chars(digits, digits + sizeof digits, number).ptr);
}

template <typename Items, typename Append>
void append_list(std::string& out, const Items& items, Append append) {
  out += '[';
  for (const auto& item : items) {
    append(out, item);
    out += ',';
  }
  if (out.back() == ',') out.pop_back();
  out += ']';
}

bool has_plain_sizes(const at::Tensor& tensor) {
  return tensor.defined() && !tensor.is_nested() &&
         !tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides();
}

bool is_tensor_list(const c10::IValue& input) { return input.isTensorList() && !input.toListRef().empty(); }

void append_dims(std::string& out, const c10::IValue& input) {
  if (input.isTensor() && has_plain_sizes(input.toTensor())) {
    append_list(out, input.toTensor().sizes(), append_number);
  } else if (is_tensor_list(input) && input.toListRef().size() <= kMostListItems) {
    append_list(out, input.toListRef(), append_dims);
  } else {
    out += "[]";
  }
}

// As Python has it. Null for the rare ones.
const char* common_dtype_name(c10::ScalarType type) {
  using Type = c10::ScalarType;
  static constexpr std::pair<Type, const char*> kNames[] = {
      {Type::Float, "float32"},
      {Type::Long, "int64"},
      {Type::BFloat16, "bfloat16"},
      {Type::Half, "float16"},
      {Type::Double, "float64"},
      {Type::Int, "int32"},
      {Type::Bool, "bool"},
      {Type::Byte, "uint8"},
      {Type::Char, "int8"},
      {Type::Short, "int16"},
      {Type::ComplexFloat, "complex64"},
      {Type::ComplexDouble, "complex128"},
  };
  for (const auto& [known, name] : kNames) {
    if (known == type) return name;
  }
  return nullptr;
}

const char* dtype_name(c10::ScalarType type) {
  const char* const name = common_dtype_name(type);
  return name ? name : c10::toString(type);
}

void append_type(std::string& out, const c10::IValue& input) {
  out += '"';
  if (input.isTensor() && input.toTensor().defined()) out += dtype_name(input.toTensor().scalar_type());
  if (is_tensor_list(input)) out += "TensorList";
  out += '"';
}

void append_value(std::string& out, const c10::IValue& input) {
  if (input.isInt()) {
    append_number(out, input.toInt());
  } else if (input.isBool()) {
    out += input.toBool() ? "true" : "false";
  } else if (input.isList() && !input.isTensorList() && input.toListRef().size() <= kMostListItems) {
    append_list(out, input.toListRef(), append_value);
  } else {
    out += "null";
  }
}

bool is_sparse(const c10::IValue& input) {
  if (is_tensor_list(input))
    return std::any_of(input.toListRef().begin(), input.toListRef().end(), is_sparse);
  constexpr c10::DispatchKeySet kSparse({c10::DispatchKey::Sparse, c10::DispatchKey::SparseCsr});
  return input.isTensor() && input.toTensor().key_set().has_any(kSparse);
}

// How many values a sparse tensor holds: -1 if that is unknown, and null for any other input. It is read
// from the tensor's fields, because `_nnz()` is an operator that the program's dispatch modes would see.
void append_stored(std::string& out, const c10::IValue& input) {
  if (!is_sparse(input)) {
    out += "null";
    return;
  }
  const c10::TensorImpl* impl = input.isTensor() ? input.toTensor().unsafeGetTensorImpl() : nullptr;
  at::Tensor values;
  if (const auto* listed = dynamic_cast<const at::SparseTensorImpl*>(impl)) values = listed->values();
  if (const auto* compressed = dynamic_cast<const at::SparseCsrTensorImpl*>(impl))
    values = compressed->values();
  append_number(out, has_plain_sizes(values) ? values.numel() : -1);
}

// The percentage of a loss's targets that are its `ignore_index`, or 0 if that is unknown. Only a plain
// tensor on the CPU can be read without an operator or a wait.
int64_t percent_ignored(const char* name, c10::ArrayRef<const c10::IValue> inputs) {
  constexpr size_t kTarget = 1, kIgnoreIndex = 4;
  const bool is_loss = std::strstr(name, "::cross_entropy_loss") || std::strstr(name, "::nll_loss_nd");
  if (!is_loss || inputs.size() <= kIgnoreIndex || !inputs[kTarget].isTensor() ||
      !inputs[kIgnoreIndex].isInt())
    return 0;
  using Key = c10::DispatchKey;
  const at::Tensor& target = inputs[kTarget].toTensor();
  const auto keys =
      target.key_set() - c10::DispatchKeySet({Key::AutogradCPU, Key::AutocastCPU, Key::ADInplaceOrView});
  if (keys != c10::DispatchKeySet(Key::CPU) || !has_plain_sizes(target) || !target.numel() ||
      target.scalar_type() != c10::ScalarType::Long || !target.is_contiguous() || !target.storage().data())
    return 0;
  const int64_t* first = static_cast<const int64_t*>(target.storage().data()) + target.storage_offset();
  return 100 * std::count(first, first + target.numel(), inputs[kIgnoreIndex].toInt()) / target.numel();
}

uint32_t describe_inputs(const at::RecordFunction& call) {
  const auto inputs = call.inputs();
  if (inputs.empty()) return 0;
  std::string json;
  json.reserve(256);
  append_list(json += "{\"dims\":", inputs, append_dims);
  append_list(json += ",\"types\":", inputs, append_type);
  if (std::any_of(inputs.begin(), inputs.end(), is_sparse))
    append_list(json += ",\"stored\":", inputs, append_stored);
  // FLOPs need these. Elsewhere, such as for an index, every call would get a row of its own.
  if (std::strstr(call.name(), "conv") || std::strstr(call.name(), "attention")) {
    append_list(json += ",\"values\":", inputs, append_value);
  }
  if (const int64_t percent = percent_ignored(call.name(), inputs))
    append_number(json += ",\"ignored_percent\":", percent);
  json += '}';
  return g_api.define_detail(json.data(), json.size());
}

// A collective's range begins while the backend has its process group on show. Only devices' backends do
// that.
uint32_t describe_group() {
  const auto* info = dynamic_cast<torch::ParamCommsDebugInfo*>(
      c10::ThreadLocalDebugInfo::get(c10::DebugInfoKind::PARAM_COMMS_INFO));
  if (!info) return 0;
  std::string json = "{\"group\":\"";
  for (const char letter : info->getProcessGroupName())
    json += std::isalnum(static_cast<unsigned char>(letter)) ? letter : '_';
  json += '"';
  if (!info->getGroupRanks().empty())
    append_list(json += ",\"group_ranks\":", info->getGroupRanks(), append_number);
  json += '}';
  return g_api.define_detail(json.data(), json.size());
}

// Operators

struct Range : at::ObserverContext {
  OpscopeRange state;
};

// A TorchScript function that waits for a fork goes on in whichever thread is free.
bool may_end_elsewhere(const at::RecordFunction& call) {
  return call.scope() == at::RecordScope::USER_SCOPE ||
         call.scope() == at::RecordScope::TORCHSCRIPT_FUNCTION || call.isAsync();
}

template <bool WithShapes>
std::unique_ptr<at::ObserverContext> on_start(const at::RecordFunction& call) {
  const uint32_t detail = WithShapes ? describe_inputs(call) : 0;
  if (call.scope() == at::RecordScope::BACKWARD_FUNCTION) {
    g_api.begin_backward_node(&call, call.name(), detail, call.forwardThreadId(), call.seqNr());
  } else if (may_end_elsewhere(call)) {
    auto range = std::make_unique<Range>();
    const uint32_t group = call.isAsync() ? describe_group() : 0;
    g_api.begin_range(&range->state, call.name(), group ? group : detail, call.isAsync());
    return range;
  } else {
    g_api.begin_operator(&call, call.name(), detail, call.seqNr());
  }
  return nullptr;
}

void on_end(const at::RecordFunction& call, at::ObserverContext* context) {
  if (context) {
    g_api.end_range(&static_cast<Range*>(context)->state);
  } else {
    g_api.end_operator(&call);
  }
}

// Memory

at::Allocator* g_inner_allocator = nullptr;
c10::DeleterFnPtr g_inner_free = nullptr;

[[gnu::hot]] void free_and_report(void* address) {
  if (address) g_api.freed(address);
  g_inner_free(address);
}

[[gnu::always_inline]] inline bool report_its_end(c10::DataPtr& data) {
  return data.get() && data.get() == data.get_context() &&
         data.compare_exchange_deleter(g_inner_free, free_and_report);
}

// Tensors keep a pointer to their allocator, so this one works for as long as the process lives.
struct ReportingAllocator final : at::Allocator {
  [[gnu::hot]] c10::DataPtr allocate(size_t bytes) override {
    c10::DataPtr data = g_inner_allocator->allocate(bytes);
    if (report_its_end(data)) g_api.allocated(data.get(), bytes);
    return data;
  }
  c10::DeleterFnPtr raw_deleter() const override { return free_and_report; }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    g_inner_allocator->copy_data(to, from, bytes);
  }
};

}  // namespace

OPSCOPE_EXPORT void opscope_connect(const OpscopeProbeApi* api) {
  g_api = *api;
  g_api.set_autograd_source(at::RecordFunction::currentThreadId, at::sequence_number::peek);
}

// Mirrors `_Watch` in operators.py.
enum Watch { kNothing, kRanges, kOperators, kOperatorShapes, kAllShapes };

OPSCOPE_EXPORT void opscope_watch_operators(int watch) {
  using Scope = at::RecordScope;
  static std::vector<at::CallbackHandle> handles;
  for (const at::CallbackHandle handle : std::exchange(handles, {})) at::removeCallback(handle);
  // An operator pays for no callback that leaves out its scope. Asking for a backward node's inputs adds
  // references to them, after which a gradient is copied instead of reused.
  std::unordered_set<Scope> plain, shaped;
  for (int number = 0; number < static_cast<int>(Scope::NUM_SCOPES); ++number) {
    const auto scope = static_cast<Scope>(number);
    if (watch == kAllShapes || (watch == kOperatorShapes && scope == Scope::FUNCTION)) {
      shaped.insert(scope);
    } else if (watch >= kOperators || (watch == kRanges && scope == Scope::USER_SCOPE)) {
      plain.insert(scope);
    }
  }
  if (!plain.empty())
    handles.push_back(
        at::addGlobalCallback(at::RecordFunctionCallback(on_start<false>, on_end).scopes(plain)));
  if (!shaped.empty())
    handles.push_back(at::addGlobalCallback(
        at::RecordFunctionCallback(on_start<true>, on_end).needsInputs(true).scopes(shaped)));
}

// False if the program has an allocator of its own that ours cannot wrap.
OPSCOPE_EXPORT int opscope_watch_memory(int on) {
  static auto* const ours = new ReportingAllocator;
  at::Allocator* const current = c10::GetCPUAllocator();
  if (!g_inner_allocator && on && current->raw_deleter()) {
    g_inner_allocator = current;
    g_inner_free = current->raw_deleter();
  }
  if (current == (on ? g_inner_allocator : ours)) c10::SetCPUAllocator(on ? ours : g_inner_allocator);
  return !on || c10::GetCPUAllocator() == ours;
}

// False for a tensor that only its Python attributes can describe.
OPSCOPE_EXPORT [[gnu::hot]] bool opscope_read_tensor(const void* address, OpscopeArray* found) try {
  const auto& tensor = *static_cast<const c10::TensorImpl*>(address);
  if (tensor.is_nested() || tensor.is_python_dispatch() || tensor.has_symbolic_sizes_strides()) return false;
  const c10::IntArrayRef sizes = tensor.sizes();
  found->type = common_dtype_name(tensor.dtype().toScalarType());
  if (!found->type || sizes.size() > OpscopeArray::kMostAxes) return false;
  found->axes = static_cast<int>(sizes.size());
  found->wants_gradient = tensor.requires_grad();
  for (int axis = 0; axis < found->axes; ++axis) found->sizes[axis] = sizes[axis];
  return true;
} catch (const std::exception&) {  // another backend's tensor may refuse to give its sizes
  return false;
}

// For a tensor from before recording, so that we learn when it is freed.
OPSCOPE_EXPORT void opscope_follow_storage(c10::StorageImpl* storage) {
  if (g_inner_free) report_its_end(const_cast<c10::DataPtr&>(storage->data_ptr()));
}
