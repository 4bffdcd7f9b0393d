"""Removes what makes right runs differ, and so would hide a fault: dropout, other random draws, and rounding.

Every run is made without dropout. The isolated run, which serves the plain check alone, goes further: it computes in
float32, and its model treats a sample alike in any batch. Only the patches of torch's functions are undone, since the
process ends with the run.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from disttrain import nested
from disttrain.backends.precision import LOW_PRECISION
from disttrain.compat.torch_internals import TorchDispatchMode
from disttrain.events import Events, Priority
from disttrain.models.batch_norm import BATCH_NORMS
from disttrain.runtime import eager, rng
from disttrain.supervised.trainer import Trainer

_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")
_attention = nn.functional.scaled_dot_product_attention
_ROW = 4099
_IN_PLACE = ("bernoulli_", "uniform_", "normal_", "exponential_", "random_", "log_normal_", "geometric_", "cauchy_")
_LIKE = ("rand_like", "randn_like", "randint_like")
_FROM_A_SIZE = ("rand", "randn", "randint", "normal")


@contextmanager
def without_dropout() -> Iterator[None]:
    """Switch off torch's dropout functions, which its dropout modules and MultiheadAttention call too."""
    with ExitStack() as patches:
        for name in _DROPOUTS:
            patches.enter_context(patch.object(nn.functional, name, _keep))
        patches.enter_context(patch.object(torch, "dropout", _keep_all))
        patches.enter_context(patch.object(nn.functional, "scaled_dot_product_attention", _attend))
        yield


def clear_dropout_rates(model: nn.Module) -> None:
    """Zero the rates that go straight to a kernel: those of RNNs, and those that fused attention reads."""
    for module in model.modules():
        if isinstance(module, (nn.RNNBase, nn.MultiheadAttention)):
            module.dropout = 0.0
        elif isinstance(module, nn.Dropout):
            module.p = 0.0


# The signatures are spelled out so that TorchScript can still compile their callers.


def _keep(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    return input if inplace else input.clone()


def _keep_all(input: Tensor, p: float, train: bool) -> Tensor:
    return input.clone()


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    return _attention(query, key, value, attn_mask, 0.0, is_causal, scale=scale, enable_gqa=enable_gqa)


def widen_muon(optimizers: Sequence[Optimizer]) -> bool:
    """Have any Muon among them compute in its gradients' own type, and return whether there is one.

    Muon iterates in bfloat16, which magnifies the last digit of a gradient to several tenths of a percent.
    """
    muons = [found for found in optimizers if any("Muon" in kind.__name__ for kind in type(found).__mro__)]
    for optimizer in muons:
        stack = ExitStack()
        optimizer.register_step_pre_hook(lambda *_, stack=stack: stack.enter_context(_NoBfloat16()) and None)
        optimizer.register_step_post_hook(lambda *_, stack=stack: stack.close())
    return bool(muons)


class _NoBfloat16(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_cast = function is Tensor.to and any(value is torch.bfloat16 for value in (*args[1:], *kwargs.values()))
        return args[0].clone() if is_cast or function is Tensor.bfloat16 else function(*args, **kwargs)


def widen(*modules: Any) -> None:
    """Convert modules to float32, before the trainer is created."""
    for module in modules:
        for tensor in (*module.parameters(), *module.buffers()) if isinstance(module, nn.Module) else ():
            tensor.data = widened(tensor.data)


def widened(value: Any) -> Any:
    """Return `value` with its 16-bit tensors in float32."""
    narrow = LOW_PRECISION.values()
    if not any(tensor.dtype in narrow for tensor in nested.tensors(value)):
        return value
    return nested.map_tensors(lambda tensor: tensor.float() if tensor.dtype in narrow else tensor, value)


def isolate(trainer: Trainer) -> None:
    """Give the trainer's passes fixed draws and float32 inputs, and BatchNorm its running statistics."""
    backend: Any = trainer.backend
    for name in ("forward", "compute_loss", "backward"):
        setattr(backend, name, functools.partial(_isolated, getattr(backend, name)))
    # Draws for a whole batch, as of LayerDrop, are then the same in every batch.
    trainer.seeds.seed_batch = lambda *_: rng.seed_all(0, backend.device)  # type: ignore[method-assign]

    @trainer.on(Events.ITERATION_STARTED(priority=Priority.LAST + 1))
    def use_running_statistics() -> None:
        for module in trainer.model.modules():
            if isinstance(module, BATCH_NORMS) and module.running_mean is not None:
                module.eval()


def _isolated(function: Callable[..., Any], first: Any, *others: Any) -> Any:
    with fixed_draws():
        return function(first, *map(widened, others))


@contextmanager
def fixed_draws() -> Iterator[None]:
    """Give a sample the same random numbers in a batch of any size."""
    with eager.forced(), _FixedDraws():
        yield


class _FixedDraws(TorchDispatchMode):
    """Each random operation draws one row of a fixed length, and repeats it along every axis but the last."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.overloadpacket.__name__, dict(kwargs or {})
        if torch.Tag.nondeterministic_seeded not in function.tags:
            return function(*args, **kwargs)
        if "generator" in kwargs:
            kwargs["generator"] = None
        tensors = [argument for argument in args if isinstance(argument, Tensor)]
        if name in ("bernoulli", "bernoulli_"):
            rate = args[1] if len(args) > 1 else kwargs.get("p", 0.5 if name == "bernoulli_" else args[0])
            values = (_spread(torch.rand(_ROW, device=args[0].device), args[0].shape) < rate).to(args[0].dtype)
        elif name == "normal" and tensors:
            mean, deviation = (*args, 1.0)[:2]
            shape = torch.broadcast_shapes(*(tensor.shape for tensor in tensors))
            values = mean + deviation * _spread(torch.randn(_ROW, device=tensors[0].device), shape)
        elif name in _IN_PLACE + _LIKE and len(tensors) == 1:
            kwargs.pop("memory_format", None)
            values = _spread(function(args[0].new_empty(_ROW), *args[1:], **kwargs), args[0].shape)
        elif name in _FROM_A_SIZE and "out" not in kwargs:
            values = _spread(function(*args[:-1], [_ROW], **kwargs), args[-1])
        else:
            return function(*args, **kwargs)
        return args[0].copy_(values) if name in _IN_PLACE else values


def _spread(row: Tensor, shape: Any) -> Tensor:
    """Repeat `row` to fill `shape`. A single axis is taken for that of the samples."""
    values = row[torch.arange(shape[-1], device=row.device) % _ROW] if len(shape) > 1 else row[0]
    return values.expand(tuple(shape)).clone(memory_format=torch.contiguous_format)
