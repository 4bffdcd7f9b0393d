"""Gives BatchNorm's running statistics the values of one process that saw all ranks' batches in order.

Each call of a layer does `running = decay * running + term`. A rank notes each of its batches' terms and calls. One
all-reduce then tells how far the later batches decay each term, and a second one adds the terms up, for all layers.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from disttrain.runtime import comm
from disttrain.runtime.devices import in_widest_float


class RunningStatistics:
    """Merges the ranks' statistics once per update, without reading from the device. All ranks make the same calls."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self.layers: list[Any] = [module for module in modules if comm.world.size > 1 and keeps_statistics(module)]
        # The calls of each InstanceNorm, which does not count them itself.
        self._calls: dict[nn.Module, Tensor] = {}

    @contextmanager
    def counting_calls(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for layer in self.layers:
                if isinstance(layer, (nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)):
                    self._calls[layer] = torch.zeros_like(cast(Tensor, layer.num_batches_tracked))
                    hooks.enter_context(layer.register_forward_hook(self._count))
            yield

    def _count(self, layer: nn.Module, *_: Any) -> None:
        if layer.training:
            self._calls[layer].add_(1)

    def _buffers(self) -> list[Tensor]:
        return [buffer for layer in self.layers for buffer in (layer.running_mean, layer.running_var)]

    def _now(self) -> tuple[Tensor, Tensor]:
        counts = [self._calls.get(layer, layer.num_batches_tracked) for layer in self.layers]
        return in_widest_float(torch.cat(self._buffers())), torch.stack(counts)

    @torch.no_grad()
    def begin_window(self) -> None:
        self._history = [self._now()]
        self._positions: list[int] = []

    @torch.no_grad()
    def after_batch(self, position: int, is_filler: bool) -> None:
        if is_filler:
            # Its buffers were put back, but not these counts.
            for layer, count in zip(self.layers, self._history[-1][1], strict=True):
                if layer in self._calls:
                    self._calls[layer].copy_(count)
        self._history.append(self._now())
        self._positions.append(position)

    @torch.no_grad()
    def merge(self) -> None:
        values, counts = map(torch.stack, zip(*self._history, strict=True))
        self._history = []

        def on_device(numbers: list[Any], dtype: torch.dtype) -> Tensor:
            return torch.tensor(numbers, dtype=dtype).to(values.device, non_blocking=True)

        sizes = [2 * len(layer.running_mean) for layer in self.layers]
        layer_of = torch.repeat_interleave(on_device(sizes, torch.int64), output_size=sum(sizes))
        # A momentum of None is a plain average over all calls.
        is_average = on_device([layer.momentum is None for layer in self.layers], torch.bool)
        decay = on_device([1 - (layer.momentum or 0) for layer in self.layers], values.dtype)

        counted = counts.diff(dim=0)
        # A layer of the user's own may write its statistics without counting.
        changes = torch.zeros_like(counted).index_add_(1, layer_of, (values[1:] != values[:-1]).long())
        calls = counted.where(counted > 0, changes.clamp(max=1))
        later, all_calls, all_counted = self._calls_of_all_ranks(
            on_device(self._positions, torch.int64), calls, counted
        )

        def spread(per_layer: Tensor) -> Tensor:
            return per_layer[..., layer_of]

        # An average is a sum over the calls, divided by their number.
        weights = spread(torch.where(is_average, counts, 1))
        terms = values[1:] * weights[1:] - values[:-1] * weights[:-1] * spread(decay**calls)
        total = (terms * spread(decay**later)).where(spread(calls > 0), 0).sum(0)
        dist.all_reduce(total)
        total += values[0] * weights[0] * spread(decay**all_calls)
        total /= spread(torch.where(is_average, counts[0] + all_counted, 1).clamp(min=1))
        total = total.where(spread(all_calls > 0), values[0])

        for buffer, merged in zip(
            self._buffers(), total.split([size // 2 for size in sizes for _ in "mv"]), strict=True
        ):
            buffer.copy_(merged)
        for layer, count in zip(self.layers, counts[0] + all_counted, strict=True):
            self._calls.get(layer, layer.num_batches_tracked).copy_(count)

    def _calls_of_all_ranks(self, positions: Tensor, calls: Tensor, counted: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """By layer: the calls that come after each of this rank's batches, all calls, and all that were counted."""
        own = torch.cat([positions[:, None], calls, counted], dim=1)
        table = own.new_zeros(comm.world.size, *own.shape)
        table[comm.world.rank] = own
        dist.all_reduce(table)
        all_positions, all_calls, all_counted = table.flatten(0, 1).split([1, calls.shape[1], calls.shape[1]], dim=1)
        order = all_positions[:, 0].argsort(stable=True)
        later = (all_calls.sum(0) - all_calls[order].cumsum(0))[order.argsort()]
        return later.view(comm.world.size, *calls.shape)[comm.world.rank], all_calls.sum(0), all_counted.sum(0)


def keeps_statistics(module: nn.Module) -> bool:
    """Whether a layer has running statistics, judged by its attributes, since a scripted one has lost its class."""
    names = "running_mean", "running_var", "num_batches_tracked"
    has_buffers = all(isinstance(getattr(module, name, None), Tensor) for name in names)
    return has_buffers and hasattr(module, "momentum") and cast(Tensor, module.running_mean).ndim == 1
