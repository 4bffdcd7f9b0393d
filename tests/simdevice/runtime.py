"""Load the device into this process, and count the host's waits for it."""

import atexit
import ctypes
import sys
import threading
import types
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch

from tests.simdevice.build import library

_WaitCallback = ctypes.CFUNCTYPE(None, ctypes.c_char_p)
# A wait belongs to the innermost of these on the stack.
_OWNERS = (
    *("disttrain", "tests", "accelerate", "deepspeed", "torchmetrics", "ignite"),
    *("torch.distributed.fsdp", "torch.distributed.checkpoint", "torch.nn.parallel", "torch.optim"),
)
_native = None
_operations = []


def load(device_count=4, has_float64=True):
    """Give torch the device, for the rest of the process. Call it before anything looks for an accelerator."""
    global _native
    torch.utils.rename_privateuse1_backend("sim")
    _native = ctypes.CDLL(str(library()))
    _native.sim_configure(device_count, has_float64)
    for name in ("pinned_bytes_ever", "allocated", "peak", "capacity"):
        getattr(_native, f"sim_{name}").restype = ctypes.c_size_t
    atexit.register(_native.sim_report_waits_to, None)
    torch._register_device_module("sim", _device_module(device_count))
    torch.utils.generate_methods_for_privateuse1_backend()
    # These would ask a caching allocator, which the device does not have.
    torch.accelerator.memory_reserved = torch.accelerator.memory_allocated = lambda device=None: _native.sim_allocated()
    torch.accelerator.max_memory_allocated = lambda device=None: _native.sim_peak()
    torch.accelerator.reset_peak_memory_stats = lambda device=None: _native.sim_reset_peak()
    torch.accelerator.empty_cache = lambda: None
    _add_operations()


def used_devices():
    """The indices of the devices on which a GPU would hold a context for this process."""
    return {index for index in range(32) if _native.sim_used_devices() >> index & 1}


def pinned_bytes_ever():
    return _native.sim_pinned_bytes_ever()


@contextmanager
def with_room_for(size):
    """Meanwhile, the device is full once it holds `size` bytes more than now."""
    before = _native.sim_capacity()
    _native.sim_set_capacity(ctypes.c_size_t(_native.sim_allocated() + int(size)))
    try:
        yield
    finally:
        _native.sim_set_capacity(ctypes.c_size_t(before))


@dataclass(frozen=True)
class Wait:
    reason: str
    owner: str
    function: str
    thread: str


@contextmanager
def counting_waits():
    """A list that gains each wait of the host for the device, from any thread."""
    waits = []

    def note(reason):
        frame, owner = sys._getframe().f_back, None
        while frame and not (owner := _owner_of(frame)):
            frame = frame.f_back
        function = frame.f_code.co_qualname if frame else ""
        waits.append(Wait(reason.decode(), owner or "torch", function, threading.current_thread().name))

    callback = _WaitCallback(note)
    _native.sim_report_waits_to(callback)
    try:
        yield waits
    finally:
        _native.sim_report_waits_to(None)


def _owner_of(frame):
    module = frame.f_globals.get("__name__", "")
    if module == __name__ or frame.f_code.co_name == "__torch_function__":
        return None
    return next((owner for owner in _OWNERS if module.startswith(owner)), None)


def _set_device(device):
    index = device if isinstance(device, int) else torch.device(device).index
    if index is not None:
        _native.sim_set_device(index)


@contextmanager
def _on_device(device):
    before = _native.sim_current_device()
    _set_device(device)
    try:
        yield
    finally:
        _set_device(before)


def _stream(device=None, **_):
    return torch.Stream(device=torch.device("sim", device) if isinstance(device, int) else device or "sim")


def _manual_seed(seed):
    torch.ops.sim.manual_seed(seed % 2**63)


def _device_module(device_count):
    """What `torch.cuda` is to a GPU."""
    module = types.ModuleType("torch.sim")
    vars(module).update(
        _initialized=True,
        _is_in_bad_fork=lambda: False,
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: device_count,
        get_device_name=lambda device=None: "simulated device",
        current_device=_native.sim_current_device,
        set_device=_set_device,
        device=_on_device,
        Stream=_stream,
        current_stream=_stream,
        default_stream=_stream,
        stream=nullcontext,
        Event=lambda **settings: torch.Event("sim", **settings),
        synchronize=lambda device=None: _stream(device).synchronize(),
        empty_cache=lambda: None,
        mem_get_info=lambda device=None: (_native.sim_capacity() - _native.sim_allocated(), _native.sim_capacity()),
        manual_seed=_manual_seed,
        manual_seed_all=_manual_seed,
        get_rng_state=lambda device=None: torch.ops.sim.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.ops.sim.set_rng_state(state),
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        is_bf16_supported=lambda *_: True,
    )
    return module


def _add_operations():
    aten = torch.library.Library("aten", "IMPL")
    _operations.append(aten)  # They last as long as this object.
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        # As under CUDA, Module.to must keep the Parameter objects that an optimizer holds.
        aten.impl("_has_compatible_shallow_copy_type", _can_share_a_parameter, key)
        aten.impl("_thnn_fused_lstm_cell", _lstm_cell, key)


def _can_share_a_parameter(first, second):
    return all(tensor.device.type in ("cpu", "sim") and tensor.layout == torch.strided for tensor in (first, second))


def _lstm_cell(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    """torch expects every accelerator to have this kernel. The CPU has none."""
    gates = input_gates + hidden_gates
    if input_bias is not None:
        gates = gates + input_bias + hidden_bias
    keep_new, keep_old, new, show = gates.chunk(4, 1)
    cell = keep_old.sigmoid() * cell + keep_new.sigmoid() * new.tanh()
    return show.sigmoid() * cell.tanh(), cell, gates
