"""Brings whole tensors to one owner each, and the results back to the ranks that hold their shards."""

import heapq
from collections.abc import Hashable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from disttrain.runtime import comm
from disttrain.shards.spec import Shard, ShardSpec


def choose_owners(sizes: Mapping[str, int], loads: list[int]) -> dict[str, int]:
    """Give each tensor to the least loaded rank, the largest first. `loads` is each rank's so far, and is added to."""
    heap = [(load, rank) for rank, load in enumerate(loads)]
    heapq.heapify(heap)
    owners = {}
    for name in sorted(sizes, key=lambda name: -sizes[name]):
        rank = owners[name] = heap[0][1]
        loads[rank] += sizes[name]
        heapq.heapreplace(heap, (loads[rank], rank))
    return owners


def fill_buckets(loads: Mapping[str, np.ndarray], kinds: Mapping[str, Hashable], limit: int) -> list[list[str]]:
    """Group tensors of one kind, so that no entry of their summed `loads` exceeds `limit`, unless one alone does."""
    buckets: list[tuple[Hashable, np.ndarray, list[str]]] = []
    for name, load in loads.items():
        for kind, total, names in buckets:
            if kind == kinds[name] and ((total + load <= limit) | (total == 0) | (load == 0)).all():
                total += load
                names.append(name)
                break
        else:
            buckets.append((kinds[name], load.copy(), [name]))
    return [names for _, _, names in buckets]


class Routes:
    """Moves tensors between shards and owners. All ranks create this for the same tensors, and make the same calls.

    In one bucket, a rank holds at most `limit` elements of whole tensors and as many of shards, or one tensor's.
    """

    def __init__(
        self, specs: Sequence[ShardSpec], dtypes: Mapping[str, torch.dtype], owners: Mapping[str, int], limit: int
    ) -> None:
        self._specs, self._dtypes, self._owners = {spec.name: spec for spec in specs}, dtypes, owners
        local = [number for spec in specs for number in (spec.start, spec.length, spec.owned)]
        table = np.array(comm.gather_objects("find the tensors' shards", local), np.int64)
        table = table.reshape(comm.world.size, len(specs), 3)
        loads, rank = {}, comm.world.rank
        # For this rank's own tensors: each rank's start, its length, and whether it is the one to send that part.
        self._parts: dict[str, list[list[int]]] = {}
        for index, spec in enumerate(specs):
            whole = np.zeros(comm.world.size, np.int64)
            # Replicas each get a copy back.
            whole[owners[spec.name]] = table[:, index, 1].sum()
            loads[spec.name] = np.concatenate([whole, table[:, index, 1]])
            if owners[spec.name] == rank:
                self._parts[spec.name] = table[:, index].tolist()
        self.buckets = fill_buckets(loads, dtypes, limit)

    def collect(self, shards: Sequence[Sequence[Shard]], device: torch.device) -> dict[str, list[Tensor]]:
        """Return this rank's own tensors of one bucket, whole. `shards` has for each one or more shards of one spec."""
        names = [found[0].spec.name for found in shards]
        copies, dtype = len(shards[0]), self._dtypes[names[0]]
        sent: list[list[Tensor]] = [[] for _ in range(comm.world.size)]
        for name, found in zip(names, shards, strict=True):
            if found[0].spec.owned:
                sent[self._owners[name]] += [_flat_values(shard, dtype, device) for shard in found]
        own = [name for name in names if name in self._parts]
        arriving = [
            [(name, start, length) for name in own for start, length, sends in [self._parts[name][rank]] if sends]
            for rank in range(comm.world.size)
        ]
        lengths = [copies * sum(length for _, _, length in parts) for parts in arriving]
        received, done = _all_to_all(sent, lengths, dtype, device), 0
        wholes = {name: [received.new_empty(self._specs[name].shape) for _ in range(copies)] for name in own}
        for name, start, length in (part for parts in arriving for part in parts):
            for whole in wholes[name]:
                whole.view(-1)[start : start + length] = received[done : done + length]
                done += length
        return wholes

    def deliver(self, wholes: Mapping[str, Tensor], shards: Sequence[Shard], device: torch.device) -> None:
        """Fill all ranks' `shards` of one bucket from the owners' `wholes`."""
        own = [shard.spec.name for shard in shards if shard.spec.name in self._parts]
        flat = {name: wholes[name].reshape(-1).to(device) for name in own}
        sent = [[flat[name].narrow(0, *self._parts[name][rank][:2]) for name in own] for rank in range(comm.world.size)]
        lengths = [0] * comm.world.size
        for shard in shards:
            lengths[self._owners[shard.spec.name]] += shard.spec.length
        received = _all_to_all(sent, lengths, self._dtypes[shards[0].spec.name], device)
        in_order = sorted(shards, key=lambda shard: self._owners[shard.spec.name])
        for shard, values in zip(in_order, received.split([shard.spec.length for shard in in_order]), strict=True):
            if shard.data is not None and shard.spec.length:
                shard.data.copy_(values.view(shard.data.shape))


def _flat_values(shard: Shard, dtype: torch.dtype, device: torch.device) -> Tensor:
    if shard.data is None:
        return torch.zeros(shard.spec.length, dtype=dtype, device=device)
    values = shard.data.to_dense().reshape(-1).to(device, dtype)
    return values if shard.scale == 1 else values / shard.scale


def _all_to_all(sent: list[list[Tensor]], lengths: list[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    flat = torch.cat([torch.empty(0, dtype=dtype, device=device), *(piece for pieces in sent for piece in pieces)])
    if comm.world.size == 1:
        return flat
    received = flat.new_empty(sum(lengths))
    # As bytes, since not every process group takes every type.
    arriving = [length * dtype.itemsize for length in lengths]
    leaving = [sum(len(piece) for piece in pieces) * dtype.itemsize for pieces in sent]
    torch.distributed.all_to_all_single(received.view(torch.uint8), flat.view(torch.uint8), arriving, leaving)
    return received
