"""Weights that are only read, kept in shards and gathered when an operation asks for them.

No hook is involved, so any method of the model may run, and the ranks need not run the same ones: a rank that is
elsewhere joins the all-gather at its next collective.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from disttrain.compat import torch_internals, torch_versions
from disttrain.compat.torch_internals import outside_dispatch_modes, tree_leaves, tree_map_only
from disttrain.errors import ConfigurationError
from disttrain.runtime import backend_code, comm
from disttrain.shards.spec import Shard, ShardSpec, copy_part

# A unit is a module of at most this share of the model, or one weight.
_UNITS_AT_LEAST = 8
# Two, so that an operation on the border of two units does not gather them in turn.
_UNITS_KEPT = 2
# Kernels may take another path for memory that is aligned differently.
_ALIGNMENT = 64
_DESCRIPTIONS = {"size", "dim", "numel", "nelement", "ndimension", "stride", "element_size", "is_floating_point"}
_DESCRIPTIONS |= {"is_complex", "is_contiguous", "__len__", "__hash__", "__set__", "requires_grad_", "get_device"}
_TRANSPOSES = {"T", "mT", "H", "mH", "real", "imag"}


class _Unit:
    """Weights of one type that are gathered together, as one flat tensor.

    Each rank keeps an equal part of that tensor. With `sources`, it keeps nothing, and gathers from those shards.
    """

    def __init__(self, metas: Mapping[str, Tensor], device: torch.device, sources: Mapping[str, Shard] | None) -> None:
        self.metas, self._sources = metas, sources
        self._lengths = [math.ceil(meta.numel() / _ALIGNMENT) * _ALIGNMENT for meta in metas.values()]
        self.offsets = dict(zip(metas, itertools.accumulate(self._lengths, initial=0), strict=False))
        length = math.ceil(sum(self._lengths) / comm.world.size) if sources is None else 0
        self._part = torch.empty(length, dtype=next(iter(metas.values())).dtype, device=device)
        self.service = comm.Service(self._gather)

    def shard(self, name: str) -> Shard:
        meta, first = self.metas[name], comm.world.rank * len(self._part) - self.offsets[name]
        start, stop = (min(max(index, 0), meta.numel()) for index in (first, first + len(self._part)))
        data = self._part[start - first : stop - first] if start < stop else self._part[:0]
        return Shard(ShardSpec(name, tuple(meta.shape), start, stop - start, True), data)

    @backend_code.marked
    def _gather(self) -> Tensor:
        with outside_dispatch_modes(), torch.inference_mode(False), torch.no_grad():
            if self._sources is not None:
                shards = [self._sources[name] for name in self.metas]
                return gather_flat(shards, self._lengths, self._part.dtype, self._part.device)
            whole = self._part.new_empty(len(self._part) * comm.world.size)
            torch_versions.all_gather_single(whole.view(torch.uint8), self._part.view(torch.uint8))
            return whole


def gather_flat(shards: Sequence[Shard], lengths: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Gather whole tensors into one flat tensor, where each takes up its entry of `lengths`. Shards may be uneven."""
    flat = torch.zeros(sum(lengths), dtype=dtype, device=device)
    for shard, stretch in zip(shards, flat.split(list(lengths)), strict=True):
        if shard.data is not None and shard.spec.owned:
            stretch.narrow(0, shard.spec.start, shard.spec.length).copy_(shard.data.reshape(-1))
    torch.distributed.all_reduce(flat)
    return flat


class LazyWeights:
    """Sharded weights, whose names, shapes and types are those of the meta tensors `metas`.

    All ranks create this alike. They then `keep` each weight, or fill `sources` with shards that belong to another.
    """

    def __init__(
        self, metas: Mapping[str, Tensor], device: torch.device, sources: Mapping[str, Shard] | None = None
    ) -> None:
        self.device = device
        self._units: dict[str, _Unit] = {}
        limit = sum(meta.numel() for meta in metas.values()) // _UNITS_AT_LEAST
        for names in _groups({name: meta.numel() for name, meta in metas.items()}, limit):
            for dtype in dict.fromkeys(metas[name].dtype for name in names):
                members = {name: metas[name] for name in names if metas[name].dtype == dtype}
                self._units |= dict.fromkeys(members, _Unit(members, device, sources))
        # The units that were used last, oldest first, each with its count of writes when it was gathered.
        self._gathered: dict[_Unit, tuple[Tensor, int]] = {}

    def shard(self, name: str) -> Shard:
        return self._units[name].shard(name)

    def __contains__(self, name: str) -> bool:
        return name in self._units

    def __len__(self) -> int:
        return len(self._units)

    def keep(self, name: str, whole: Tensor) -> Tensor:
        """Keep this rank's part of a weight, and return its stand-in."""
        copy_part(whole, self.shard(name))
        return self.stand_in(name)

    def stand_in(self, name: str) -> "StandIn":
        return StandIn(self, name, self._units[name].metas[name])

    def whole(self, name: str) -> Tensor:
        unit = self._units[name]
        if unit not in self._gathered:
            self.free(keep=_UNITS_KEPT - 1)
            with outside_dispatch_modes():
                flat = unit.service.request()
            self._gathered[unit] = flat, torch_internals.version_of(flat)
        flat, _ = self._gathered[unit] = self._gathered.pop(unit)
        meta = unit.metas[name]
        return flat.narrow(0, unit.offsets[name], meta.numel()).view(meta.shape)

    def free(self, keep: int = 0) -> None:
        """Drop the gathered copies. One that autograd still needs lives on there."""
        while len(self._gathered) > keep:
            unit = next(iter(self._gathered))
            flat, version = self._gathered.pop(unit)
            if torch_internals.version_of(flat) != version:
                raise _edit_of(next(iter(unit.metas)))


def _edit_of(name: str) -> ConfigurationError:
    return ConfigurationError(
        f"{name} was edited, but it is sharded for reading only, so the edit would be lost. Pass shard=False to "
        "disttrain.frozen or disttrain.predict, or make the edit before."
    )


def _groups(sizes: Mapping[str, int], limit: int, depth: int = 1) -> Iterator[list[str]]:
    """The names in each of the largest modules that have at most `limit` elements."""
    modules: dict[tuple[str, ...], dict[str, int]] = defaultdict(dict)
    for name, size in sizes.items():
        modules[tuple(name.split(".")[:depth])][name] = size
    for members in modules.values():
        if len(members) == 1 or sum(members.values()) <= limit:
            yield list(members)
        else:
            yield from _groups(members, limit, depth + 1)


class StandIn(Tensor):
    """Takes a parameter's place in its module. It has the shape, type and device, but no memory."""

    _is_param = True
    _weights: LazyWeights
    _name: str

    def __new__(cls, weights: LazyWeights, name: str, meta: Tensor) -> "StandIn":
        made: StandIn = torch_internals.make_wrapper_subclass(cls, meta.shape, dtype=meta.dtype, device=weights.device)
        made._weights, made._name = weights, name
        return made

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        attribute = getattr(getattr(function, "__self__", None), "__name__", "") if name.endswith("et__") else ""
        if name == "detach" or (attribute, name) == ("data", "__get__"):
            return args[0]
        if attribute == "data":
            raise _edit_of(args[0]._name)
        if name in _DESCRIPTIONS or (name == "__get__" and attribute not in _TRANSPOSES):
            with torch_internals.without_subclasses():
                return function(*args, **kwargs or {})
        return _on_whole_weights(function, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        # Reached by extensions and custom autograd functions, which bypass the method above.
        return _on_whole_weights(function, args, kwargs or {})

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<{self._name}, sharded, of the shape {list(self.shape)}>"

    def __deepcopy__(self, memo: dict[int, Any]) -> "StandIn":
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)


@torch.compiler.disable
def _on_whole_weights(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    stand_ins = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, StandIn)]
    wholes = {id(stand_in): stand_in._weights.whole(stand_in._name) for stand_in in stand_ins}
    versions = [torch_internals.version_of(whole) for whole in wholes.values()]
    args, kwargs = tree_map_only(StandIn, lambda stand_in: wholes[id(stand_in)], (args, kwargs))
    result = function(*args, **kwargs)
    if versions != [torch_internals.version_of(whole) for whole in wholes.values()]:
        for stand_in in stand_ins:
            stand_in._weights._gathered.clear()
        raise _edit_of(stand_ins[0]._name)
    return result
