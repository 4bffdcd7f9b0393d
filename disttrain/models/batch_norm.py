"""BatchNorm whose statistics span the ranks, on any device, with uneven batches and with fillers."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from disttrain.compat.torch_internals import BatchNormBase
from disttrain.errors import ConfigurationError
from disttrain.runtime import backend_code, comm
from disttrain.runtime.devices import in_widest_float

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def uses_its_batch(module: nn.Module, training: bool) -> bool:
    """Whether `module` is a BatchNorm that, in this mode, normalises by the statistics of its batch."""
    return isinstance(module, BATCH_NORMS) and (training or module.running_mean is None)


class SyncBatchNorms:
    """Synchronises all BatchNorms in `modules` if `wanted`, and otherwise those that are torch's `SyncBatchNorm`.

    During a run each has a subclass of its own class, so its names, hooks and any activation of its own stay.
    """

    def __init__(self, modules: Mapping[str, nn.Module], wanted: bool) -> None:
        kind = BatchNormBase if wanted else nn.SyncBatchNorm
        self.modules = {name: module for name, module in modules.items() if isinstance(module, kind)}
        self._ids = set(map(id, self.modules.values()))
        for name, module in modules.items():
            if wanted and "BatchNorm" in getattr(module, "original_name", ""):
                raise ConfigurationError(
                    f"sync_batchnorm cannot reach {name or 'the model'}, which is TorchScript. Pass the plain module."
                )
        # Whether all ranks are inside a pass over a batch, and whether this rank's is a filler.
        self.in_pass = self.is_filler = False
        self._subclass: Callable[[type], Any] = functools.cache(self._make_subclass)

    def spans_all_ranks(self, module: nn.Module) -> bool:
        group = getattr(module, "process_group", None)
        return module in self and (group is None or dist.get_world_size(group) == comm.world.size)

    def __contains__(self, module: nn.Module) -> bool:
        return id(module) in self._ids

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as undo:
            for module in self.modules.values():
                undo.callback(setattr, module, "__class__", type(module))
                module.__class__ = self._subclass(type(module))
            yield

    @contextmanager
    def apart(self) -> Iterator[None]:
        """Switch synchronisation off, for work inside a pass that not all ranks share."""
        before, self.in_pass = self.in_pass, False
        try:
            yield
        finally:
            self.in_pass = before

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """Put the layers in eval mode, so that a check of the loss does not see them couple the samples."""
        with ExitStack() as undo:
            for module in self.modules.values():
                undo.callback(setattr, module, "training", module.training)
                module.training = False
            yield

    def _make_subclass(self, plain: Any) -> type:
        bases = (plain,)
        if issubclass(plain, nn.SyncBatchNorm):
            bases = (_Unsynchronised,) if plain is nn.SyncBatchNorm else (plain, _Unsynchronised)  # type: ignore[assignment]

        @torch.compiler.disable
        def forward(module: Any, *args: Any, **kwargs: Any) -> Any:
            with _SyncBatchNormMode(self, getattr(module, "process_group", None)):
                return super(made, module).forward(*args, **kwargs)  # type: ignore[misc]

        def reduce(module: Any, protocol: int) -> Any:
            return object.__new__, (plain,), module.__getstate__()

        made: Any = type(plain.__name__, bases, {"forward": forward, "__reduce_ex__": reduce})
        made.__module__ = plain.__module__
        return made


class _Unsynchronised(nn.SyncBatchNorm):
    forward = BatchNormBase.forward


class _SyncBatchNormMode(TorchFunctionMode):
    """Replaces `F.batch_norm` within one layer's `forward`."""

    def __init__(self, norms: SyncBatchNorms, group: Any) -> None:
        super().__init__()
        self._norms, self._group = norms, group

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not nn.functional.batch_norm or comm.world.size == 1:
            return function(*args, **kwargs or {})
        return self._batch_norm(*args, **kwargs or {})

    def _batch_norm(
        self,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        if not (training and self._norms.in_pass):
            # Outside a pass only this rank runs. Its batch may have a single sample, which torch's function refuses.
            cudnn = torch.backends.cudnn.enabled
            return torch.batch_norm(input, weight, bias, running_mean, running_var, training, momentum, eps, cudnn)
        comm.serve_the_others()
        count, mean, variance = _statistics(input.detach(), self._norms.is_filler, self._group)
        if running_mean is not None and running_var is not None:
            unbiased = variance * count / (count - 1).clamp(min=1)
            for running, value in ((running_mean, mean), (running_var, unbiased)):
                running.detach().copy_(torch.lerp(running.to(value.dtype), value, momentum))
        batch = _WholeBatch(count, mean, (variance + eps).rsqrt(), self._group, self._norms.is_filler)
        return _Normalise.apply(input, weight, bias, batch)


@backend_code.marked
def _all_reduce(tensor: Tensor, group: Any) -> None:
    dist.all_reduce(tensor, group=group)


def _other_dimensions(x: Tensor) -> list[int]:
    return [0, *range(2, x.ndim)]


def _per_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.to(x.dtype).view(1, -1, *[1] * (x.ndim - 2))


def _at_least_fp32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _statistics(x: Tensor, is_filler: bool, group: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The count, mean and variance over all ranks. Each centres its own values, and the sums are in float64."""
    count = 0 if is_filler else math.prod(x.shape[dimension] for dimension in _other_dimensions(x))
    sums = in_widest_float(x.new_zeros(3, x.shape[1]))
    if count:
        variance, mean = map(in_widest_float, torch.var_mean(_at_least_fp32(x), _other_dimensions(x), correction=0))
        sums = torch.stack([torch.ones_like(mean), mean, variance + mean**2]) * count
    _all_reduce(sums, group=group)
    total = sums[0].clamp(min=1)
    mean = sums[1] / total
    return total, mean, (sums[2] / total - mean**2).clamp(min=0)


class _WholeBatch(NamedTuple):
    size: Tensor
    mean: Tensor
    # One over the standard deviation.
    scale: Tensor
    group: Any
    # Whether this rank's samples are no part of it.
    is_filler: bool


class _Normalise(torch.autograd.Function):
    """Of the activations it keeps only its input for the backward pass, as torch's BatchNorm does."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, batch: _WholeBatch) -> Tensor:
        # This is a copy of the weight, which a sharded backend may have freed by the backward pass.
        factor = batch.scale if weight is None else batch.scale * weight
        context.save_for_backward(x, factor)
        context.batch, context.dtypes = batch, [None if p is None else p.dtype for p in (weight, bias)]
        wide = _at_least_fp32(x)
        y = (wide - _per_channel(batch.mean, wide)).mul_(_per_channel(factor, wide))
        return (y if bias is None else y.add_(_per_channel(bias, wide))).to(x.dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, factor), batch = context.saved_tensors, context.batch
        wide, gradient = _at_least_fp32(x), _at_least_fp32(gradient)
        normalised = (wide - _per_channel(batch.mean, wide)).mul_(_per_channel(batch.scale, wide))
        own = torch.stack([(gradient * normalised).sum(_other_dimensions(x)), gradient.sum(_other_dimensions(x))])
        if batch.is_filler:
            own.zero_()
        # Through the statistics, a rank's inputs have a part in all ranks' outputs.
        total = in_widest_float(own).clone()
        _all_reduce(total, group=batch.group)
        along, shift = (_per_channel(row / batch.size, wide) for row in total)
        of_x = normalised.mul_(-along).add_(gradient).sub_(shift).mul_(_per_channel(factor, wide))
        if batch.is_filler:
            of_x.zero_()
        of_weight, of_bias = (dtype and row.to(dtype) for row, dtype in zip(own, context.dtypes, strict=True))
        return of_x.to(x.dtype), of_weight, of_bias, None
