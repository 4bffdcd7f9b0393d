"""A few numbers that stand for a tensor's values, however it is sharded.

A sketch is linear, so the sketches of a tensor's shards add up to that of the whole. It is a random
projection, so two sketches are about as far apart as their tensors. Small tensors are kept as they are.
"""

import functools
import math

import torch
from torch import Tensor

from disttrain.runtime import comm
from disttrain.shards import Shard, ShardSpec

WIDTH = 128
# The flat tensor is read in rows of this length. A prime, so that they do not line up with the tensor's own.
_ROW = 2039
_ROWS_AT_ONCE = 512


def values_of(shard: Shard) -> Tensor:
    """A flat copy of a shard's true values, on the host."""
    if shard.data is None:
        return torch.zeros(shard.spec.length, device="cpu")
    flat = shard.data.detach().to_dense().reshape(-1)
    values = flat.to("cpu", torch.promote_types(flat.dtype, torch.float32), copy=True)
    return values if shard.scale == 1 else values.div_(shard.scale)


def sketch(spec: ShardSpec, values: Tensor) -> Tensor:
    """What the flat `values` at `spec` add to their tensor's sketch."""
    start, numel = spec.start, spec.numel
    if values.is_complex():
        values, start, numel = torch.view_as_real(values).reshape(-1), 2 * start, 2 * numel
    if numel <= WIDTH:
        return torch.nn.functional.pad(values.double(), (start, WIDTH - start - len(values)))
    signs = _signs(math.ceil(numel / _ROW), seed=1)
    folded = torch.zeros(_ROW, dtype=torch.float64, device="cpu")
    for offset in range(0, len(values), _ROW * _ROWS_AT_ONCE):
        part = values[offset : offset + _ROW * _ROWS_AT_ONCE]
        first_row, before = divmod(start + offset, _ROW)
        rows = torch.nn.functional.pad(part, (before, -(before + len(part)) % _ROW)).double().view(-1, _ROW)
        folded += signs[first_row : first_row + len(rows)] @ rows
    return folded @ _projection()


def combine(specs: list[ShardSpec], local: list[Tensor]) -> dict[str, Tensor]:
    """Add up the ranks' rows, one per place. Copies are averaged, so that a fault in any of them shows."""
    if not specs:
        return {}
    shares = [[spec.length / spec.numel if spec.numel else 1.0] for spec in specs]
    table = torch.cat([torch.stack(local), torch.tensor(shares, dtype=torch.float64, device="cpu")], dim=1)
    comm.meet("compare the update")
    comm.reduce_(table)
    rows = table[:, :-1] / table[:, -1:].round().clamp(min=1)
    return {spec.name: row for spec, row in zip(specs, rows, strict=True)}


def sketch_all(shards: list[Shard]) -> dict[str, Tensor]:
    """Call on all ranks."""
    return combine([shard.spec for shard in shards], [sketch(shard.spec, values_of(shard)) for shard in shards])


def _signs(count: int, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(2, (count,), generator=generator, dtype=torch.float64, device="cpu") * 2 - 1


@functools.cache
def _projection() -> Tensor:
    return _signs(_ROW * WIDTH, seed=2).view(_ROW, WIDTH) / math.sqrt(WIDTH)
