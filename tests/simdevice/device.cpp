// The device "sim". It lives in host memory and computes with the CPU's kernels, but keeps a GPU's rules.
// One translation unit, since parsing torch's headers is most of the build.
#include "stream.h"
#include "memory.h"
#include "runtime.h"
#include "operations.h"
#include "collectives.h"
#include "autocast.h"

// What runtime.py calls.
extern "C" {
void sim_configure(int device_count, bool has_float64) {
  sim::device_count = device_count;
  sim::has_float64 = has_float64;
}
void sim_report_waits_to(sim::WaitCallback callback) { sim::wait_callback = callback; }
int sim_current_device() { return sim::current_index; }
void sim_set_device(int index) { sim::current_index = index; }
unsigned sim_used_devices() { return sim::used_devices; }
size_t sim_allocated() { return sim::allocated; }
size_t sim_peak() { return sim::peak; }
size_t sim_capacity() { return sim::capacity; }
void sim_set_capacity(size_t bytes) { sim::capacity = bytes; }
void sim_reset_peak() { sim::peak = sim::allocated.load(); }
size_t sim_pinned_bytes_ever() { return sim::pinned_bytes_ever; }
}

TORCH_LIBRARY(sim, m) {
  m.def("manual_seed", [](int64_t seed) { sim::generator().set_current_seed(seed); });
  m.def("get_rng_state", []() { return sim::generator().get_state(); });
  m.def("set_rng_state", [](const at::Tensor& state) { sim::generator().set_state(state); });
}
