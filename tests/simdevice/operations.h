// Runs each operation with the CPU's kernel, on host views of its operands.
#pragma once
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <set>

#include "runtime.h"

namespace sim {

// The size of their result, or the result itself, must reach the host.
inline const std::set<std::string> kWaiting{
    "aten::_local_scalar_dense", "aten::bincount", "aten::equal",      "aten::masked_select",      "aten::nonzero",
    "aten::_unique",             "aten::_unique2", "aten::unique_dim", "aten::unique_consecutive", "aten::repeat_interleave"};
// They take indices from the host, and turn a mask into indices.
inline const std::set<std::string> kIndexing{"aten::index", "aten::index_put_", "aten::_index_put_impl_"};

// One call. It puts host views in place of the operands, and device tensors in place of the results.
class Call {
 public:
  explicit Call(const c10::OperatorHandle& op) : op_(op), name_(op.schema().name()) {}

  void run(torch::jit::Stack& stack) {
    const auto& arguments = op_.schema().arguments();
    size_t first = stack.size() - arguments.size();
    for (size_t i = 0; i < arguments.size(); i++) {
      bool written = arguments[i].alias_info() && arguments[i].alias_info()->isWrite();
      bool is_index = kIndexing.count(name_) && arguments[i].name() == "indices";
      stack[first + i] = each_tensor(stack[first + i], [&](const at::Tensor& t) { return to_host(t, written, is_index); });
    }
    if (kWaiting.count(name_)) wait_for_device(name_);
    {
      std::optional<DrawingOnDevice> drawing;
      if (op_.hasTag(at::Tag::nondeterministic_seeded)) drawing.emplace();
      op_.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
    }
    follow_resized_outputs();
    for (size_t i = first; i < stack.size(); i++) {
      stack[i] = each_tensor(stack[i], [&](const at::Tensor& t) { return to_device(t); });
    }
  }

  at::Tensor to_device(const at::Tensor& result) {
    for (auto& operand : operands_) {
      if (operand.view.is_same(result)) return operand.tensor;
    }
    for (auto& operand : operands_) {
      if (operand.view.storage().is_alias_of(result.storage())) return tensor_over(operand.tensor.storage(), result);
    }
    return tensor_over(relabel(result.storage(), use(device_.value_or(current_device()))), result);
  }

 private:
  struct Operand {
    at::Tensor tensor;
    at::Tensor view;
    bool written;
  };

  c10::IValue each_tensor(const c10::IValue& value, const std::function<at::Tensor(const at::Tensor&)>& convert) {
    if (value.isDevice()) {
      if (value.toDevice().type() == kSim) note_device(use(value.toDevice()));
      return at::Device(at::kCPU);
    }
    if (value.isList()) {
      auto list = value.toList().copy();
      for (size_t i = 0; i < list.size(); i++) list.set(i, each_tensor(list.get(i), convert));
      return list;
    }
    return value.isTensor() && value.toTensor().defined() ? convert(value.toTensor()) : value;
  }

  void note_device(at::Device device) {
    TORCH_CHECK(device_.value_or(device) == device, "Expected all tensors to be on the same device, but ", name_,
                " got ", *device_, " and ", device);
    device_ = device;
  }

  at::Tensor to_host(const at::Tensor& tensor, bool written, bool is_index) {
    if (tensor.is_cpu()) {
      bool is_number = !tensor.dim() && !written;
      TORCH_CHECK(is_number || is_index, "Expected all tensors to be on the same device, but ", name_, " got sim and cpu");
      if (is_index) wait_for_device("indices from the host");
      return tensor;
    }
    if (is_index && tensor.scalar_type() == at::kBool) wait_for_device("mask");
    note_device(tensor.device());
    check_allocated(tensor);
    // Operands that share a storage must share it on the host too.
    auto& storage = host_storages_[tensor.storage().unsafeGetStorageImpl()];
    if (!storage) storage = relabel(tensor.storage(), at::kCPU);
    operands_.push_back({tensor, tensor_over(storage, tensor), written});
    return operands_.back().view;
  }

  void follow_resized_outputs() {
    for (auto& [tensor, view, written] : operands_) {
      if (written && (view.sizes() != tensor.sizes() || view.storage().data() != tensor.storage().data())) {
        auto values = view.clone();
        reshape_in_place(tensor, view.sizes(), view.strides(), tensor.storage_offset());
        host_view(tensor).copy_(values);
      }
    }
  }

  const c10::OperatorHandle& op_;
  const std::string name_;
  std::optional<at::Device> device_;
  std::vector<Operand> operands_;
  std::map<c10::StorageImpl*, at::Storage> host_storages_;
};

inline void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) { Call(op).run(*stack); }

inline at::Tensor copy_from(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  if (to.is_cpu() && non_blocking && to.is_pinned()) {
    start_copy_to_host(tensor_over(to.storage(), to), host_view(from).clone());
    return to;
  }
  if (to.is_cpu()) wait_for_device("copy to the host");
  if (from.is_cpu() && !non_blocking) wait_for_device("blocking copy to the device");
  if (from.is_cpu()) land_copies_to(from);
  host_view(to).copy_(host_view(from));
  return to;
}

inline at::Tensor empty(at::IntArrayRef sizes, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                        std::optional<at::Device> device, std::optional<bool>, std::optional<at::MemoryFormat> format) {
  c10::OptionalDeviceGuard guard(device);
  auto type = c10::dtype_or_default(dtype);
  check_type(type);
  return at::detail::empty_generic(sizes, &device_memory, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1), type, format);
}

inline at::Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides, std::optional<at::ScalarType> dtype,
                                std::optional<at::Layout>, std::optional<at::Device> device, std::optional<bool>) {
  auto tensor = empty({0}, dtype, {}, device, {}, {});
  reshape_in_place(tensor, sizes, strides, 0);
  return tensor;
}

inline const at::Tensor& resize(const at::Tensor& tensor, at::IntArrayRef sizes, std::optional<at::MemoryFormat>) {
  if (tensor.sizes() != sizes) reshape_in_place(tensor, sizes, {}, tensor.storage_offset());
  return tensor;
}

inline at::Tensor& set_view(at::Tensor& tensor, at::Storage storage, int64_t offset, at::IntArrayRef sizes,
                            at::IntArrayRef strides) {
  tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(storage);
  reshape_in_place(tensor, sizes, strides, offset);
  return tensor;
}

inline at::Tensor& set_storage(at::Tensor& tensor, at::Storage storage) {
  return set_view(tensor, storage, 0, {static_cast<int64_t>(storage.nbytes() / tensor.itemsize())}, {});
}

inline at::Tensor& set_tensor(at::Tensor& tensor, const at::Tensor& source) {
  return set_view(tensor, source.storage(), source.storage_offset(), source.sizes(), source.strides());
}

inline bool is_set_to(const at::Tensor& tensor, const at::Tensor& other) { return at::native::is_set_to(tensor, other); }

inline void record_stream(at::Tensor&, c10::Stream) {}

}  // namespace sim

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&sim::run_on_host>()); }

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", sim::empty);
  m.impl("empty_strided", sim::empty_strided);
  m.impl("_copy_from", sim::copy_from);
  m.impl("resize_", sim::resize);
  m.impl("record_stream", sim::record_stream);
  m.impl("set_.source_Storage_storage_offset", sim::set_view);
  m.impl("set_.source_Storage", sim::set_storage);
  m.impl("set_.source_Tensor", sim::set_tensor);
  m.impl("is_set_to", sim::is_set_to);
  m.impl("as_strided", at::native::as_strided_tensorimpl);
  m.impl("view", at::native::view);
  m.impl("_reshape_alias", at::native::_reshape_alias);
  // torch has generic versions of these, which would take the place of the fallback.
  for (auto name : {"convolution", "convolution_backward", "native_layer_norm", "native_group_norm"}) {
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&sim::run_on_host>());
  }
}
