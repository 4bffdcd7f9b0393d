// What torch asks of any accelerator: the current device, streams, events and a generator.
#pragma once
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "memory.h"

namespace sim {

struct Guard : c10::impl::DeviceGuardImplInterface {
  at::DeviceType type() const override { return kSim; }
  c10::DeviceIndex deviceCount() const noexcept override { return device_count; }

  at::Device getDevice() const override { return current_device(); }
  void setDevice(at::Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(at::Device device) const noexcept override {
    if (device.has_index()) current_index = device.index();
  }
  at::Device exchangeDevice(at::Device device) const override {
    auto before = current_device();
    setDevice(device);
    return before;
  }

  c10::Stream getStream(at::Device device) const override {
    return c10::Stream(c10::Stream::DEFAULT, device.has_index() ? device : current_device());
  }
  c10::Stream getDefaultStream(at::Device device) const override { return getStream(device); }
  c10::Stream getNewStream(at::Device device, int) const override { return getStream(device); }
  c10::Stream getStreamFromGlobalPool(at::Device device, bool) const override { return getStream(device); }
  c10::Stream exchangeStream(c10::Stream stream) const override { return stream; }

  // With one stream, an event has nothing to order.
  void record(void**, const c10::Stream&, const c10::DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  double elapsedTime(void*, void*, const c10::DeviceIndex) const override { return 0; }

  // Whoever is told that the work is done may read its results.
  bool queryEvent(void*) const override { return land_copies(), true; }
  bool queryStream(const c10::Stream&) const override { return land_copies(), true; }

  void synchronizeEvent(void*) const override { wait_for_device("event"); }
  void synchronizeStream(const c10::Stream& stream) const override {
    use(stream.device());
    wait_for_device("stream");
  }
  void synchronizeDevice(const c10::DeviceIndex index) const override {
    use({kSim, index});
    wait_for_device("device");
  }
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

// Apart from the host's, so that seeding only that one shows.
inline at::Generator& generator() {
  static auto& generator = *new at::Generator(at::detail::createCPUGenerator(2026));
  return generator;
}

// Lets the CPU's kernels draw from the device's generator.
struct DrawingOnDevice {
  DrawingOnDevice() { swap_states(); }
  ~DrawingOnDevice() { swap_states(); }

  static void swap_states() {
    auto host = at::detail::getDefaultCPUGenerator();
    auto host_state = host.get_state();
    host.set_state(generator().get_state());
    generator().set_state(host_state);
  }
};

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex index) const override { return used_devices >> index & 1; }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex) const override { return generator(); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  bool isPinnedPtr(const void* pointer) const override { return is_pinned(pointer); }
  void resizePrivateUse1Bytes(const at::Storage& storage, size_t size) const override { resize_storage(storage, size); }
};
inline const bool hooks_are_registered = (at::RegisterPrivateUse1HooksInterface(new Hooks), true);

}  // namespace sim
