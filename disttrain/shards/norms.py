"""Norms of sharded tensors, and scaling them."""

import math
import numbers
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from disttrain.compat import torch_internals
from disttrain.errors import ConfigurationError
from disttrain.runtime import comm
from disttrain.runtime.devices import in_widest_float, read_together
from disttrain.shards import Shard
from disttrain.wording import shown

# On CPU, torch sums a tensor's squares in fp32 in one run; beyond this size its norm drifts past 1e-6.
ACCURATE_CPU_NORM_SIZE = 2**16
# Bounds the extra memory of a pass in float64.
_CHUNK = 2**20


def parse_norm_type(norm_type: Any) -> float:
    if isinstance(norm_type, str) and norm_type == "inf":
        return math.inf
    if isinstance(norm_type, numbers.Real) and not isinstance(norm_type, bool) and float(norm_type) > 0:
        return float(norm_type)
    raise ConfigurationError(f'norm_type must be a number above 0, math.inf or "inf", but is {shown(norm_type)}.')


def clip_factor(norm: float, limit: float) -> float:
    """What torch's `clip_grad_norm_` would multiply by, before it caps that at 1."""
    return limit / (norm + 1e-6)


def fused_multiply_(tensors: list[Tensor], factor: float) -> None:
    if tensors:
        torch_internals.foreach_multiply_(tensors, factor)


def stored_values(data: Tensor) -> Tensor:
    """The elements that a tensor stores; a sparse one's repeated indices are summed first."""
    return data.coalesce().values() if data.is_sparse else data


def chunks(values: Tensor, size: int) -> Iterator[Tensor]:
    """Flat runs of at most `size` elements, in memory order and, where possible, without a copy."""
    if not values.is_contiguous():
        values = values.permute(sorted(range(values.ndim), key=values.stride, reverse=True))
    return iter(values.reshape(-1).split(size))


def combine(norms: Iterable[float], p: float) -> float:
    """The p-norm of several p-norms. NaN wins over everything."""
    values = list(norms)
    if math.isnan(sum(values)):
        return math.nan
    if p == 2:
        return math.hypot(*values)
    largest = max(values, default=0.0)
    if p == math.inf or largest in (0.0, math.inf):
        return largest
    return float(largest * math.fsum((value / largest) ** p for value in values) ** (1 / p))


class LocalNorms:
    """The norms of the shards that this rank owns, left on the device until `read`."""

    def __init__(self, shards: Sequence[Shard], p: float) -> None:
        self._shards, self._p = shards, p
        self._owners: list[int] = []
        fused = p in (1, 2, math.inf)
        parts: list[Tensor] = []
        for index, shard in enumerate(shards):
            if shard.data is None or not shard.spec.owned or not shard.data.numel():
                continue
            values = stored_values(shard.data)
            limit = _CHUNK if not fused else ACCURATE_CPU_NORM_SIZE if values.is_cpu else math.inf
            pieces = [values] if values.numel() <= limit else list(chunks(values, int(limit)))
            parts += pieces if values.numel() else []
            self._owners += [index] * (len(parts) - len(self._owners))
        with torch.no_grad():
            self.tensors = _fused_norms(parts, p) if fused else [_scaled_norm(part, p) for part in parts]

    def per_shard(self, read: Sequence[float]) -> list[float]:
        """Turn the values of `tensors` into one norm per shard."""
        found: list[list[float]] = [[] for _ in self._shards]
        for index, value in zip(self._owners, read, strict=True):
            found[index].append(value)
        return [combine(parts, self._p) / shard.scale for parts, shard in zip(found, self._shards, strict=True)]

    def total(self, read: Sequence[float]) -> float:
        if len({shard.scale for shard in self._shards}) > 1:
            return combine(self.per_shard(read), self._p)
        return combine(read, self._p) / self._shards[0].scale if read else 0.0


def global_norms(shards: Sequence[Shard], p: float) -> list[float]:
    """Each tensor's norm over all ranks, in three collectives however many tensors there are."""
    local = LocalNorms(shards, p)
    norms = local.per_shard(read_together(local.tensors))
    if comm.world.size == 1:
        return norms
    comm.meet(f"compute {len(shards)} norms of order {p}")
    mine = torch.tensor(norms, dtype=torch.float64)
    # Powers of the share of the largest part cannot overflow, whatever p is.
    largest = comm.reduce_(mine.nan_to_num(0.0, math.inf), "MAX")
    shares = torch.where(mine.isnan(), mine, (mine / largest).nan_to_num(1.0))
    powers = comm.reduce_(shares if p == math.inf else shares**p)
    return (largest * torch.where(powers.isnan(), powers, powers ** (1 / p))).tolist()


def _fused_norms(parts: list[Tensor], p: float) -> list[Tensor]:
    if len({(part.dtype, part.device) for part in parts}) != 1:
        return [norm for part in parts for norm in _fused_norms([part], p)]
    dtype = torch.float32 if parts[0].dtype in (torch.float16, torch.bfloat16) else None
    return list(torch_internals.foreach_norm(parts, p, dtype=dtype))


def _scaled_norm(part: Tensor, p: float) -> Tensor:
    magnitudes = in_widest_float(part.abs())
    largest = magnitudes.max()
    norm = largest * magnitudes.div_(largest).pow_(p).sum().pow_(1 / p)
    return torch.where((largest == 0) | largest.isinf(), largest, norm)
