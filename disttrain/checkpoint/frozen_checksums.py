"""Checksums of the frozen weights that a checkpoint leaves out. They are the same on any layout."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from disttrain.errors import CheckpointError
from disttrain.runtime import comm
from disttrain.runtime.devices import read_together
from disttrain.shards import Shard
from disttrain.wording import some

_CHUNK = 2**20
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# ZeRO keeps a frozen weight only in the 16 bits that it computes with.
_ROUNDINGS = (torch.bfloat16, torch.float16)
# Odd numbers with evenly mixed bits. Stored checkpoints resume on these and on `_checksum`, so they must not change.
_MIXERS = (0x5851F42D4C957F2D, 0x2545F4914F6CDD1D)

# By the name of a type, the checksum of a weight in that type. The weight's own type comes first.
Checksums = dict[str, int]


def checksums_of(shards: Iterable[Shard], with_roundings: bool = True) -> dict[str, Checksums]:
    """Return the checksums by name. All ranks call this, with the same weights."""
    parts: dict[tuple[str, str], Tensor] = {}
    for shard in shards:
        assert shard.data is not None
        own = shard.data.dtype
        for dtype in (own, *_ROUNDINGS) if with_roundings and own == torch.float32 else (own,):
            parts[shard.spec.name, str(dtype)] = _checksum(shard, dtype)
    local = read_together(list(parts.values()))
    totals = comm.merge_objects("take the checksums of the frozen weights", local, _add_up)
    found: dict[str, Checksums] = {}
    for (name, kind), total in zip(parts, totals, strict=True):
        found.setdefault(name, {})[kind] = total % 2**48
    return found


def _add_up(ranks: list[list[int]]) -> list[int]:
    return [sum(parts) for parts in zip(*ranks, strict=True)]


def _checksum(shard: Shard, dtype: torch.dtype) -> Tensor:
    """A sum over the elements, each mixed with its position, so the shards' sums add up to the whole's."""
    assert shard.data is not None
    spec, flat = shard.spec, shard.data.reshape(-1)
    total = torch.zeros((), dtype=torch.int64, device=flat.device)
    for start in range(0, spec.length if spec.owned else 0, _CHUNK):
        chunk = flat[start : start + _CHUNK].to(dtype)
        bits = chunk.view(_INTEGERS[min(chunk.element_size(), 8)]).long()
        if len(bits) > len(chunk):
            bits = bits.view(len(chunk), -1).sum(1)
        mixed = torch.arange(spec.start + start, spec.start + start + len(chunk), device=flat.device)
        mixed.mul_(_MIXERS[0]).add_(bits).mul_(_MIXERS[1])
        total += mixed.bitwise_xor_(mixed >> 32).mul_(_MIXERS[0]).sum()
    return total


def stored_in(described: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """From a model's entry in state.json, the "shape" and "checksums" of each weight that was not saved, by name."""
    return dict(described.get("left_out", {}))


def require_same(origin: str, described: Mapping[str, Any], weights: Iterable[Shard]) -> None:
    """Raise unless `weights` have the stored checksums. All ranks call this."""
    if not (frozen := stored_in(described)):
        return
    ours, different = checksums_of(shard for shard in weights if shard.spec.name in frozen), []
    for name, entry in frozen.items():
        theirs = entry["checksums"]
        shared = next((kind for kind in ours[name] if kind in theirs), None)
        if shared is None:
            raise CheckpointError(
                f"{origin} knows the frozen {name} only in {some(theirs)}, so it cannot be compared with this "
                f"run's {some(ours[name])}. Go on in the precision that the run was saved in."
            )
        if ours[name][shared] != theirs[shared]:
            different.append(name)
    if different:
        raise CheckpointError(
            f"{origin} holds only what trains, and was trained on other frozen weights: {some(different)}. "
            "Start from the same pretrained weights, in the same type, or from the same seed."
        )


def require_all_weights(origin: str, described: Mapping[str, Any], fix: str) -> None:
    if missing := stored_in(described):
        raise CheckpointError(f"{origin} holds only what trains, and not {some(missing)}. {fix}")
