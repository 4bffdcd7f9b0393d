// Device memory and pinned memory, and views of one storage from the device and from the host.
#pragma once
#include <ATen/EmptyTensor.h>

#include <map>

#include "stream.h"

namespace sim {

inline int device_count = 1;
inline bool has_float64 = true;
// As under CUDA, each new thread starts on device 0.
inline thread_local c10::DeviceIndex current_index = 0;
// One bit for each device that was allocated on or waited for. A GPU would hold a context there.
inline std::atomic<unsigned> used_devices = 0;

inline at::Device current_device() { return {kSim, current_index}; }

inline at::Device use(at::Device device) {
  if (!device.has_index()) device = current_device();
  TORCH_CHECK(device.index() < device_count, "invalid device ordinal: ", device);
  used_devices |= 1u << device.index();
  return device;
}

inline void check_type(at::ScalarType type) {
  TORCH_CHECK_TYPE(has_float64 || type != at::kDouble, "this device doesn't support float64");
}

inline void* allocate_bytes(size_t size) { return size ? aligned_alloc(64, (size + 63) / 64 * 64) : nullptr; }

inline std::atomic<size_t> capacity = size_t(1) << 36, allocated = 0, peak = 0;

struct Block {
  void* data;
  size_t size;
};

inline at::DataPtr allocate_on(at::Device device, size_t size) {
  bool fits = allocated + size <= capacity;
  void* data = fits ? allocate_bytes(size) : nullptr;
  TORCH_CHECK_WITH(OutOfMemoryError, data || !size, "The simulated device is out of memory.");
  peak = std::max<size_t>(peak, allocated += size);
  auto release = [](void* context) {
    auto* block = static_cast<Block*>(context);
    allocated -= block->size;
    free(block->data);
    delete block;
  };
  return {data, new Block{data, size}, release, device};
}

struct DeviceMemory : c10::Allocator {
  at::DataPtr allocate(size_t size) override { return allocate_on(use(current_device()), size); }
  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
};
inline DeviceMemory device_memory;
REGISTER_ALLOCATOR(kSim, &device_memory);

inline std::mutex pinned_mutex;
inline auto& pinned_sizes = *new std::map<const char*, size_t>;
inline std::atomic<size_t> pinned_bytes_ever = 0;

struct PinnedMemory : c10::Allocator {
  at::DataPtr allocate(size_t size) override {
    void* data = allocate_bytes(size);
    if (data) {
      memset(data, 0xFF, size);  // NaN, so that a read before the copy has landed cannot look right.
      std::lock_guard lock(pinned_mutex);
      pinned_sizes[static_cast<char*>(data)] = size;
      pinned_bytes_ever += size;
    }
    return {data, data, release, at::kCPU};
  }
  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }

  static void release(void* data) {
    std::lock_guard lock(pinned_mutex);
    pinned_sizes.erase(static_cast<char*>(data));
    free(data);
  }
};
inline PinnedMemory pinned_memory;

inline bool is_pinned(const void* pointer) {
  auto address = static_cast<const char*>(pointer);
  std::lock_guard lock(pinned_mutex);
  auto block = pinned_sizes.upper_bound(address);
  if (block == pinned_sizes.begin()) return false;
  --block;
  return address < block->first + block->second;
}

inline void resize_storage(const at::Storage& storage, size_t size) {
  at::DataPtr data = allocate_on(storage.device(), size);
  if (size && storage.nbytes()) memcpy(data.get(), storage.data(), std::min(size, storage.nbytes()));
  storage.set_data_ptr_noswap(std::move(data));
  storage.set_nbytes(size);
}

// The same bytes, labelled as another device's. The result keeps `storage` alive.
inline at::Storage relabel(const at::Storage& storage, at::Device device) {
  auto release = [](void* original) { delete static_cast<at::Storage*>(original); };
  at::DataPtr data(storage.mutable_data(), new at::Storage(storage), release, device);
  auto* allocator = device.is_cpu() ? c10::GetAllocator(at::kCPU) : &device_memory;
  return {at::Storage::use_byte_size_t(), storage.nbytes(), std::move(data), allocator, /*resizable=*/true};
}

// A tensor over `storage` with the type, sizes and strides of `like`.
inline at::Tensor tensor_over(at::Storage storage, const at::Tensor& like) {
  bool on_host = storage.device().is_cpu();
  if (!on_host) check_type(like.scalar_type());
  c10::DispatchKeySet keys(on_host ? c10::DispatchKey::CPU : c10::DispatchKey::PrivateUse1);
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, like.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  tensor._set_conj(like.is_conj());
  tensor._set_neg(like.is_neg());
  return tensor;
}

// FSDP frees a weight's storage and keeps its shape. A kernel must not crash the process on that.
inline void check_allocated(const at::Tensor& tensor) {
  TORCH_CHECK(!tensor.numel() || tensor.storage().nbytes(),
              "The tensor has a non-zero number of elements, but its data is not allocated yet.");
}

inline at::Tensor host_view(const at::Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  check_allocated(tensor);
  return tensor_over(relabel(tensor.storage(), at::kCPU), tensor);
}

// Gives a device tensor a new geometry, and its storage the size for that. Without strides it is contiguous.
inline void reshape_in_place(const at::Tensor& tensor, at::IntArrayRef sizes, at::IntArrayRef strides, int64_t offset) {
  auto* impl = tensor.unsafeGetTensorImpl();
  if (strides.size() == sizes.size()) {
    impl->set_sizes_and_strides(sizes, strides, offset);
  } else {
    impl->set_sizes_contiguous(sizes);
    impl->set_storage_offset(offset);
  }
  if (!tensor.numel()) return;
  size_t needed = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(), offset);
  if (needed > tensor.storage().nbytes()) resize_storage(tensor.storage(), needed);
}

}  // namespace sim
