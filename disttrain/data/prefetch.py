"""Copies the next micro-batch to the device while this one computes."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from disttrain import nested
from disttrain.data.batches import Keywords, MicroBatch


def prefetched(batches: Sequence[MicroBatch], device: torch.device) -> Iterator[MicroBatch]:
    """Yield each batch with its pinned tensors on the device, which holds one batch more than is in use.

    Only those can be copied beside the computation. Any others move when their batch's turn comes.
    """
    if device.type in ("cpu", "mps"):
        return iter(batches)
    return _staged(batches, device)


def _staged(batches: Sequence[MicroBatch], device: torch.device) -> Iterator[MicroBatch]:
    coming = _Copy(batches[0], device)
    for following in [*batches[1:], None]:
        micro = coming.finish()
        if following is not None:
            coming = _Copy(following, device)
        yield micro


@functools.cache
def _stream_for_copies(device: torch.device) -> Any:
    return torch.get_device_module(device).Stream(device)


class _Copy:
    def __init__(self, micro: MicroBatch, device: torch.device) -> None:
        self._micro, self._device, self._module = micro, device, torch.get_device_module(device)
        self._copies: list[Tensor] = []
        x = nested.rebuild(self._start, micro.x)
        y = x if micro.y is micro.x and isinstance(x, Keywords) else nested.rebuild(self._start, micro.y)
        if self._copies:
            self._micro = dataclasses.replace(micro, x=x, y=y)

    def _start(self, item: Any) -> Any:
        if type(item) is Tensor and item.is_cpu and not item.requires_grad and item.is_pinned():
            with self._module.stream(_stream_for_copies(self._device)):
                self._copies.append(item.to(self._device, non_blocking=True))
            return self._copies[-1]
        # Any other object may move itself in a way of its own.
        return nested.DESCEND if type(item) in (tuple, list, dict, Keywords) else item

    def finish(self) -> MicroBatch:
        if self._copies:
            computing = self._module.current_stream(self._device)
            computing.wait_stream(_stream_for_copies(self._device))
            for tensor in self._copies:
                # Otherwise its memory could go to the next copy while kernels still read it.
                tensor.record_stream(computing)
        return self._micro
