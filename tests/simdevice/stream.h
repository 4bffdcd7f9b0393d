// The one stream. Kernels run at once, but a copy to pinned memory lands only when the host waits for the device.
#pragma once
#include <ATen/ATen.h>

#include <atomic>
#include <mutex>

namespace sim {

constexpr auto kSim = at::DeviceType::PrivateUse1;

using WaitCallback = void (*)(const char* reason);
inline std::atomic<WaitCallback> wait_callback = nullptr;

struct Copy {
  at::Tensor target;
  at::Tensor values;
};

inline std::recursive_mutex stream_mutex;
// Never destroyed: tensors must not be freed after torch has shut down.
inline auto& copies_under_way = *new std::vector<Copy>;

inline void land_copies() {
  std::vector<Copy> landed;  // Freed after the lock is released.
  std::lock_guard lock(stream_mutex);
  landed.swap(copies_under_way);
  for (auto& copy : landed) copy.target.copy_(copy.values);
}

inline void wait_for_device(const std::string& reason) {
  land_copies();
  if (auto callback = wait_callback.load()) callback(reason.c_str());
}

inline void start_copy_to_host(at::Tensor target, at::Tensor values) {
  std::lock_guard lock(stream_mutex);
  copies_under_way.push_back({std::move(target), std::move(values)});
}

// The stream keeps its own order, so it reads what it has written. Earlier copies land for the host too.
inline void land_copies_to(const at::Tensor& host_tensor) {
  std::lock_guard lock(stream_mutex);
  auto is_target = [&](const Copy& copy) { return copy.target.storage().is_alias_of(host_tensor.storage()); };
  for (auto& copy : copies_under_way) {
    if (is_target(copy)) copy.target.copy_(copy.values);
  }
  std::erase_if(copies_under_way, is_target);
}

}  // namespace sim
