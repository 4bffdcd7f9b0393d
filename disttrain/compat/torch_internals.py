"""torch's private names, each with the reason why no public one serves, and the functions of torch that we patch."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

# The base of all BatchNorm classes, whose forward is the one that does not communicate.
from torch.nn.modules.batchnorm import _BatchNorm as BatchNormBase

# torch documents dispatch modes, but has no public path to their base class, or way to step out of them.
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as outside_dispatch_modes

# How torch itself walks an operator's arguments.
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["BatchNormBase", "TorchDispatchMode", "outside_dispatch_modes", "tree_leaves", "tree_map_only"]

# Tensors

# What torch's own subclasses of Tensor use: to call a function plainly, to give plain results, and to have no memory.
without_subclasses = torch._C.DisableTorchFunctionSubclass
PLAIN_RESULTS: Any = torch._C._disabled_torch_function_impl
make_wrapper_subclass: Any = Tensor._make_wrapper_subclass


def foreach_multiply_(tensors: list[Tensor], factor: float) -> None:
    """One of the multi-tensor kernels, which launch once for a whole list."""
    torch._foreach_mul_(tensors, factor)


def foreach_lerp_(tensors: list[Tensor], ends: list[Tensor], weight: float) -> None:
    torch._foreach_lerp_(tensors, ends, weight)


def foreach_norm(tensors: list[Tensor], p: float, dtype: torch.dtype | None) -> Any:
    return torch._foreach_norm(tensors, p, dtype=dtype)


def version_of(tensor: Tensor) -> int:
    """The count of in-place writes. BatchNorm's kernel and writes to `.data` go past it."""
    return tensor._version


def base_of(tensor: Tensor) -> Tensor | None:
    """The tensor that owns a view's memory."""
    return tensor._base


def gradient_hooks(tensor: Tensor) -> Any:
    """The table that `register_hook` fills, or None. A hook's handle removes it from this very dict."""
    return tensor._backward_hooks


def accumulation_hooks(tensor: Tensor) -> Any:
    """The same for `register_post_accumulate_grad_hook`."""
    return tensor._post_accumulate_grad_hooks


def set_gradient_hooks(tensor: Tensor, hooks: Any) -> None:
    tensor._backward_hooks = hooks


def swap_memory(parameter: Tensor, other: Tensor) -> None:
    """Give `parameter` the memory of `other`, and keep its hooks.

    `torch.utils.swap_tensors` refuses a tensor with a weak reference, as nn.LSTM keeps, and also swaps the attributes.
    """
    of_gradients, of_accumulation = gradient_hooks(parameter), accumulation_hooks(parameter)
    torch._C._swap_tensor_impl(parameter, other)
    if of_gradients:
        parameter._backward_hooks = of_gradients
    if of_accumulation:
        parameter._post_accumulate_grad_hooks = of_accumulation


# Modules. Their public methods leave out entries that are None or shared, and no method lists hooks.

FORWARD_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
SAVE_HOOKS = ("_state_dict_hooks", "_state_dict_pre_hooks")
LOAD_HOOKS = ("_load_state_dict_pre_hooks",)
# The methods by which a module takes part in its state dict, and the key of its extra state.
SAVE_METHODS, LOAD_METHODS = ("state_dict", "_save_to_state_dict"), ("load_state_dict", "_load_from_state_dict")
EXTRA_STATE = "_extra_state"


def parameter_table(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def buffer_table(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def buffer_of(module: Any, name: str) -> Any:
    """As `getattr` with a default of None, which looks into the table only after a slow, failed search."""
    table = buffer_table(module)
    return table[name] if name in table else getattr(module, name, None)


def child_table(module: nn.Module) -> dict[str, Any]:
    return module._modules


def detach_parameter_table(module: nn.Module) -> None:
    """Give the module a copy of its table, so that changes do not break a loop over the old one."""
    module._parameters = dict(module._parameters)


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def forward_pre_hooks(module: nn.Module) -> dict[int, Any]:
    return module._forward_pre_hooks


def forward_hooks(module: nn.Module) -> dict[int, Any]:
    return module._forward_hooks


def convert_tensors(module: nn.Module, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> None:
    """What `to` and `to_empty` are built on. Those convert every tensor of every child."""
    module._apply(convert, recurse=recurse)


def link_flat_weights(module: nn.RNNBase) -> None:
    """Have a recurrent layer list its weights anew. It keeps that list beside its parameters."""
    module._init_flat_weights()


def power_iteration_vectors(module: nn.Module) -> list[str]:
    """The names of the buffers that `spectral_norm` keeps on this module, as a parametrization or as a hook."""
    if type(module).__name__ == "_SpectralNorm":
        return [name for name in ("_u", "_v") if hasattr(module, name)]
    hooks = [hook for hook in forward_pre_hooks(module).values() if type(hook).__name__ == "SpectralNorm"]
    return [f"{hook.name}_{vector}" for hook in hooks for vector in "uv"]


# torch.compile, which has no public way to ask what it has compiled, or how


def uncompiled(model: nn.Module) -> nn.Module:
    """The module inside the wrapper of `torch.compile`, or else `model` itself."""
    return dict(model.named_children()).get("_orig_mod", model)


def compiled_call(module: nn.Module) -> Any:
    """What `Module.compile` has made, or None."""
    return module._compiled_call_impl


def compile_like(module: Any, wrapper: Any) -> None:
    """Compile in place. `Module.compile` takes only arguments, which the wrapper does not give back."""
    module._compiled_call_impl = wrapper.dynamo_ctx(module._call_impl)


def is_compiled(module: nn.Module) -> bool:
    forward = module.forward
    while isinstance(forward, functools.partial):
        forward = forward.func
    return compiled_call(module) is not None or hasattr(forward, "_torchdynamo_orig_callable")


def compiler_of(module: nn.Module) -> str | None:
    """The name of the backend of a wrapper from `torch.compile`."""
    backend = getattr(getattr(module, "dynamo_ctx", None), "callback", None)
    while backend is not None and not hasattr(backend, "compiler_name"):
        backend = getattr(backend, "_torchdynamo_orig_backend", None)
    return getattr(backend, "compiler_name", None)


def has_compiled() -> bool:
    """Whether `torch.compile` has been given a model, a loss or any other function."""
    frames = sys.modules.get("torch._dynamo.eval_frame")
    return frames is not None and any(frames.cached_backends.values())


# Autograd and operators


def next_operation_number() -> int:
    """Autograd numbers its operations in the order in which this thread records them. Nothing public tells that."""
    return torch.autograd._get_sequence_nr()


def number_of(operation: Any) -> int:
    return operation._sequence_nr()


def result_shapes(operation: Any) -> list[list[int]]:
    """The shapes of what a recorded operation gave. Its results may be gone."""
    return [list(result.shape) for result in operation._input_metadata if not result.is_nested_tensor]


def arguments_of(operator: Any) -> list[Any]:
    """An operator's arguments, with their names and with whether it writes to them."""
    return operator._schema.arguments


def innermost_function_mode() -> Any:
    return torch.overrides._get_current_function_mode()


# Optimizers and schedulers

# Where a scheduler keeps its latest rates, and where a GradScaler's state dict counts good steps.
LAST_RATES, GROWTH_TRACKER = "_last_lr", "_growth_tracker"


def members_of(scheduler: Any) -> list[Any]:
    """The schedulers inside a SequentialLR or a ChainedScheduler, whose state its own holds."""
    return list(getattr(scheduler, "_schedulers", ()))


def is_hook_table(attribute: str) -> bool:
    """Whether this attribute of an optimizer holds hooks."""
    return attribute.startswith("_optimizer_") and attribute.endswith("_hooks")


# A DataLoader's iterator


def index_queues(iterator: Any) -> Any:
    """The queues to its workers, or None. Nothing else gives them."""
    return getattr(iterator, "_index_queues", None)


def prefetching_of(iterator: Any) -> tuple[int, int] | None:
    """The number of its workers, and of the batches that each loads ahead. None without workers."""
    return (iterator._num_workers, iterator._prefetch_factor) if hasattr(iterator, "_try_put_index") else None


def prefetch_more(iterator: Any, batches_per_worker: int) -> None:
    """Raise `prefetch_factor`, which is otherwise fixed before any batch has shown its size."""
    before, iterator._prefetch_factor = iterator._prefetch_factor, batches_per_worker
    for _ in range(iterator._num_workers * (batches_per_worker - before)):
        iterator._try_put_index()


# Process groups. torch has no public way to their store, their list, their counts or their time-out.


def default_store() -> Any:
    return dist.distributed_c10d._get_default_store()


def process_groups() -> list[Any]:
    return list(dist.distributed_c10d._world.pg_map)


def collectives_entered(group: Any) -> int:
    return group._get_sequence_number_for_group()


def timeout_of(group: Any) -> timedelta | None:
    options = getattr(group._get_backend(group._device_types[0]), "options", None)
    return getattr(options, "_timeout", None)


# Patches

# The methods of a process group in which torch.distributed's functions end.
_COLLECTIVES = (
    "allgather",
    "allreduce",
    "alltoall",
    "broadcast",
    "gather",
    "reduce",
    "scatter",
    "all_",
    "_all",
    "_reduce",
)


@contextmanager
def wrapping_collectives(wrap: Callable[[Any], Any]) -> Iterator[None]:
    """Replace each method by `wrap(method)`. A dispatch mode would see the calls too, but would stop compiled code."""
    with ExitStack() as undo:
        for name, method in list(vars(dist.ProcessGroup).items()):
            if name.startswith(_COLLECTIVES):
                undo.callback(setattr, dist.ProcessGroup, name, method)
                setattr(dist.ProcessGroup, name, wrap(getattr(dist.ProcessGroup, name)))
        yield


@contextmanager
def packing_by_device_lengths(device: torch.device) -> Iterator[None]:
    """Let `pack_padded_sequence` take lengths that came to the device with their batch.

    This patches the table in which it looks up its kernel. A function mode would see the call too, but would slow every
    operation of the model, and turn off the fast path of torch's Transformer.
    """
    table: Any = torch._VF
    if device.type == "cpu" or "_pack_padded_sequence" in vars(table):
        yield
        return
    pack = table._pack_padded_sequence
    table._pack_padded_sequence = lambda steps, lengths, batch_first: pack(steps, lengths.cpu(), batch_first)
    try:
        yield
    finally:
        del table._pack_padded_sequence


@contextmanager
def wrapping_trunc_normal(wrapper: Callable[..., Any]) -> Iterator[None]:
    """Have `nn.init.trunc_normal_` call `wrapper(original, args, kwargs)`, however it was imported."""
    init: Any = nn.init
    original = init._no_grad_trunc_normal_
    init._no_grad_trunc_normal_ = lambda *args, **kwargs: wrapper(original, args, kwargs)
    try:
        yield
    finally:
        init._no_grad_trunc_normal_ = original
