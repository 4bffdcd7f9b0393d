"""Make Accelerate and DeepSpeed start on the device as they do on GPUs. Neither has a public way to add one."""

import os

import torch
import torch.distributed as dist
from accelerate import PartialState
from accelerate.utils import DistributedType, parse_flag_from_env

from tests.simdevice import runtime

# Like NCCL, it takes only device tensors. Underneath it is gloo.
BACKEND = "simccl"


def start(**settings):
    """Call first in a script, with or without a launcher. `settings` are those of `runtime.load`."""
    runtime.load(**settings)
    dist.Backend.register_backend(BACKEND, _new_backend, devices=["sim"])
    dist.Backend.default_device_backend_map["sim"] = BACKEND
    PartialState._prepare_backend = _choose_backend
    PartialState.set_device = _choose_device
    if parse_flag_from_env("ACCELERATE_USE_DEEPSPEED"):
        _give_deepspeed_the_device()


def _new_backend(store, rank, size, timeout):
    return dist.ProcessGroupGloo(store, rank, size, timeout)


def _choose_backend(state, *_):
    if "LOCAL_RANK" not in os.environ:
        return None, DistributedType.NO
    if parse_flag_from_env("ACCELERATE_USE_FSDP") and parse_flag_from_env("FSDP_OFFLOAD_PARAMS"):
        return f"sim:{BACKEND},cpu:gloo", DistributedType.MULTI_GPU
    return BACKEND, DistributedType.MULTI_GPU


def _choose_device(state):
    if state.distributed_type == DistributedType.NO:
        state.device = torch.device("sim")  # Without an index, as Accelerate leaves "cuda".
    else:
        state.device = torch.device("sim", state.local_process_index % torch.sim.device_count())
        torch.sim.set_device(state.device)


def _give_deepspeed_the_device():
    import deepspeed.ops
    from deepspeed.accelerator import get_accelerator
    from deepspeed.accelerator.abstract_accelerator import DeepSpeedAccelerator

    def tensor_of(dtype):
        return property(lambda self: lambda values: torch.tensor(values, dtype=dtype, device="sim"))

    class Simulated(type(get_accelerator())):
        """DeepSpeed's CPU accelerator, with the answers of its CUDA one."""

        Stream = property(lambda self: torch.sim.Stream)
        Event = property(lambda self: torch.sim.Event)
        ByteTensor, LongTensor, FloatTensor = map(tensor_of, (torch.uint8, torch.long, torch.float))
        device, set_device, current_device, device_count, synchronize = map(
            staticmethod,
            (
                torch.sim.device,
                torch.sim.set_device,
                torch.sim.current_device,
                torch.sim.device_count,
                torch.sim.synchronize,
            ),
        )
        stream, current_stream, default_stream = map(
            staticmethod, (torch.sim.stream, torch.sim.current_stream, torch.sim.default_stream)
        )

        pin_memory = DeepSpeedAccelerator.pin_memory

        def is_synchronized_device(self):
            return False

        def is_fp16_supported(self):
            return True

        def communication_backend_name(self):
            return BACKEND

        def device_name(self, index=None):
            return "sim" if index is None else f"sim:{index}"

        def current_device_name(self):
            return f"sim:{torch.sim.current_device()}"

        def on_accelerator(self, tensor):
            return tensor.device.type == "sim"

        def _torch_pin_memory(self, tensor):
            return tensor.pin_memory()

        def _torch_empty_pinned(self, tensor, shape):
            return tensor.new_empty(shape, pin_memory=True)

        def _torch_is_pinned(self, tensor):
            return tensor.is_pinned()

    deepspeed.ops.__compatible_ops__.pop("deepspeed_shm_comm", None)
    get_accelerator().__class__ = Simulated
