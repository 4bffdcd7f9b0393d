"""What a device can compute, and how its results reach the host."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


@functools.cache
def has_float64(device: torch.device) -> bool:
    """Apple GPUs have none."""
    try:
        torch.empty(0, dtype=torch.float64, device=device)
    except TypeError:
        return False
    return True


def in_widest_float(tensor: Tensor) -> Tensor:
    return tensor.to(torch.float64 if has_float64(tensor.device) else torch.float32)


def read_together(tensors: Sequence[Tensor]) -> list[Any]:
    """The `tolist()` of tensors of one shape, with one wait for each device that holds any."""
    if tensors and all(tensor.is_cpu for tensor in tensors):
        return torch.stack(list(tensors)).tolist()
    positions: dict[torch.device, list[int]] = defaultdict(list)
    for position, tensor in enumerate(tensors):
        positions[tensor.device].append(position)
    values: list[Any] = [None] * len(tensors)
    for group in positions.values():
        for position, value in zip(group, torch.stack([tensors[i] for i in group]).tolist(), strict=True):
            values[position] = value
    return values
