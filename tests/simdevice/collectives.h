// Collectives on device tensors. They run over the gloo backend that ranks.py gives a group for this device.
#pragma once
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "operations.h"

namespace sim {

// The device's group has no backend for host tensors, as NCCL's has none. This one has the same backend for them.
inline c10::intrusive_ptr<c10d::ProcessGroup> host_twin(const c10::intrusive_ptr<c10d::ProcessGroup>& group) {
  auto twin = c10::make_intrusive<c10d::ProcessGroup>(group->getRank(), group->getSize());
  twin->setBackend(at::kCPU, c10d::ProcessGroup::GLOO, group->getBackend(kSim));
  return twin;
}

template <typename Class>
bool holds(const c10::IValue& value) {
  return value.isCustomClass() && *value.type() == *c10::getCustomClassType<c10::intrusive_ptr<Class>>();
}

// It finishes before it returns, so that the stream's order holds. The host of a GPU would not wait for that.
inline void run_collective(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  size_t first = stack->size() - op.schema().arguments().size();
  for (size_t i = first; i < stack->size(); i++) {
    auto& value = (*stack)[i];
    if (holds<c10d::ProcessGroup>(value)) value = host_twin(value.toCustomClass<c10d::ProcessGroup>());
  }
  Call(op).run(*stack);
  stack->back().toCustomClass<c10d::Work>()->wait();

  // DDP takes its result from the future, which would hold the host's views.
  std::vector<at::Tensor> results;
  if ((*stack)[first].isTensor()) results.push_back((*stack)[first].toTensor());
  if ((*stack)[first].isTensorList()) results = (*stack)[first].toTensorVector();
  auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
  future->markCompleted(results);
  stack->back() = c10d::Work::create_from_future(future);
}

}  // namespace sim

TORCH_LIBRARY_IMPL(c10d, PrivateUse1, m) {
  // torch warns that its own versions, which would hand device tensors to gloo, are overridden.
  struct : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } silence;
  c10::WarningUtils::WarningHandlerGuard guard(&silence);
  for (auto name : {"allreduce_", "allreduce_coalesced_", "broadcast_", "reduce_", "barrier", "allgather_",
                    "_allgather_base_", "allgather_into_tensor_coalesced_", "reduce_scatter_", "_reduce_scatter_base_",
                    "reduce_scatter_tensor_coalesced_", "gather_", "scatter_", "alltoall_base_"}) {
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&sim::run_collective>());
  }
}
