"""Master weights for a model that is stored in 16 bits, in which rounding would swallow most steps.

Its trainable weights become float32, and it runs as under mixed precision, in the type that it was stored in.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from disttrain.backends.model_info import STORED_TYPES, ModelInfo, plain_name
from disttrain.backends.precision import LOW_PRECISION
from disttrain.compat.torch_internals import power_iteration_vectors, uncompiled
from disttrain.errors import ConfigurationError
from disttrain.runtime import comm, devices

TO_DECLINE = "pass master_weights=False, which trains in 16 bits and loses small steps"


def lacking(model: nn.Module) -> list[str]:
    """The trainable weights that are in 16 bits."""
    return [plain_name(name) for name, p in model.named_parameters() if p.requires_grad and _is_narrow(p)]


def _is_narrow(tensor: Tensor) -> bool:
    return tensor.dtype in LOW_PRECISION.values()


def require_room(info: ModelInfo, optimizers: Sequence[Optimizer], device: torch.device, shards: int) -> None:
    """Refuse master weights that cannot fit, even without any activations. All ranks call this."""
    has_moments = {
        id(p) for o in optimizers for group in o.param_groups if _has_two_moments(o) for p in group["params"]
    }
    needed = 0
    for name, parameter in info.parameters().items():
        size = torch.Size(info.shapes[name]).numel()
        copies = 4 if id(parameter) in has_moments else 2
        needed += size * (4 * copies if parameter.requires_grad else parameter.element_size()) // shards
    (room,) = comm.merge("look at the memory", [devices.memory_of(device) or float("inf")], [min])
    if needed > room:
        raise ConfigurationError(
            f"The model is stored in 16 bits. With float32 master weights, their gradients and the optimizer's state, "
            f"it takes {needed / 2**30:.3g} GiB on each rank, which has {room / 2**30:.3g}. Shard it over more ranks "
            f"or freeze a part. Or, under DDP or FSDP, {TO_DECLINE}."
        )


def _has_two_moments(optimizer: Optimizer) -> bool:
    return isinstance(optimizer, (torch.optim.Adam, torch.optim.AdamW, torch.optim.RAdam, torch.optim.NAdam))


def note_types(model: nn.Module) -> None:
    """Record the 16-bit types on the model, so that its copies and its later trainers know them too."""
    tensors = [*model.named_parameters(), *model.named_buffers()]
    narrow = {plain_name(name): tensor.dtype for name, tensor in tensors if _is_narrow(tensor)}
    vars(uncompiled(model))[STORED_TYPES] = vars(uncompiled(model)).get(STORED_TYPES, {}) | narrow


def widen(modules: Iterable[nn.Module], optimizers: Sequence[Optimizer]) -> None:
    """Convert all but frozen matrices to float32. A norm layer cannot mix float32 inputs with 16-bit vectors."""
    for module in modules:
        for parameter in module.parameters(recurse=False):
            if _is_narrow(parameter) and (parameter.requires_grad or parameter.ndim < 2):
                _convert(parameter, torch.float32, optimizers)
        for name, buffer in module.named_buffers(recurse=False):
            is_statistic = name.startswith("running_") or name in power_iteration_vectors(module)
            # A loss has its class weights in a buffer.
            if _is_narrow(buffer) and (is_statistic or name.endswith(("weight", "bias"))):
                setattr(module, name, buffer.float())


def narrow(info: ModelInfo) -> None:
    """Undo `note_types` and `widen`."""
    types = vars(uncompiled(info.model)).pop(STORED_TYPES, {})
    for name, parameter in info.parameters().items():
        _convert(parameter, types.get(name, parameter.dtype), ())
    for name, buffer in info.buffers().items():
        setattr(*info.buffer_table.slots[name], buffer.to(types.get(name, buffer.dtype)))
    info.buffer_table.adopt()


def _convert(parameter: nn.Parameter, dtype: torch.dtype, optimizers: Sequence[Optimizer]) -> None:
    for state in (optimizer.state.get(parameter, {}) for optimizer in optimizers):
        for key, value in state.items():
            if isinstance(value, Tensor) and value.dtype == parameter.dtype:
                state[key] = value.to(dtype)
    parameter.grad, parameter.data = None, parameter.data.to(dtype)
