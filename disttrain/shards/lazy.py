"""Weights that are only read, kept in shards and gathered when an operation asks for them.

No hook is involved, so any method of the model may run, and the ranks need not run the same ones: a rank that is
elsewhere serves the others' requests from its next collective.

Private: wrapper subclasses, switching off dispatch modes, and a tensor's count of writes.
tests/supervised/test_frozen.py pins them.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from disttrain.errors import ConfigurationError
from disttrain.runtime import comm, torch_compat
from disttrain.shards.spec import Shard, ShardSpec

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
    """Weights of one type that are gathered together, as one flat tensor."""

    def __init__(self, outlines: Mapping[str, Tensor], device: torch.device) -> None:
        self.outlines, self.device, self.dtype = outlines, device, next(iter(outlines.values())).dtype
        self.lengths = [math.ceil(outline.numel() / _ALIGNMENT) * _ALIGNMENT for outline in outlines.values()]
        self.offsets = dict(zip(outlines, itertools.accumulate(self.lengths, initial=0), strict=False))
        self.service = comm.Service(self._serve)

    def shard(self, name: str) -> Shard:
        raise NotImplementedError

    def _serve(self) -> Tensor:
        with _disable_current_modes(), torch.inference_mode(False), torch.no_grad():
            return self._gather()

    def _gather(self) -> Tensor:
        raise NotImplementedError


class _OwnUnit(_Unit):
    """Each rank keeps an equal part of the flat tensor."""

    def __init__(self, outlines: Mapping[str, Tensor], device: torch.device) -> None:
        super().__init__(outlines, device)
        self.part = torch.empty(math.ceil(sum(self.lengths) / comm.world.size), dtype=self.dtype, device=device)

    def shard(self, name: str) -> Shard:
        outline, first = self.outlines[name], comm.world.rank * len(self.part) - self.offsets[name]
        start, stop = (min(max(index, 0), outline.numel()) for index in (first, first + len(self.part)))
        data = self.part[start - first : stop - first] if start < stop else self.part[:0]
        return Shard(ShardSpec(name, tuple(outline.shape), start, stop - start, True), data)

    def _gather(self) -> Tensor:
        whole = self.part.new_empty(len(self.part) * comm.world.size)
        torch_compat.all_gather_single(whole.view(torch.uint8), self.part.view(torch.uint8))
        return whole


class _BorrowedUnit(_Unit):
    """Its shards belong to another, and are cut in that one's way."""

    def __init__(self, outlines: Mapping[str, Tensor], device: torch.device, sources: Mapping[str, Shard]) -> None:
        super().__init__(outlines, device)
        self._sources = sources

    def shard(self, name: str) -> Shard:
        return self._sources[name]

    def _gather(self) -> Tensor:
        return gather_flat([self._sources[name] for name in self.outlines], self.lengths, self.dtype, self.device)


def gather_flat(shards: Sequence[Shard], lengths: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Whole tensors on all ranks, one after the other, each in a stretch of its length. The shards may be uneven."""
    flat = torch.zeros(sum(lengths), dtype=dtype, device=device)
    for shard, stretch in zip(shards, flat.split(list(lengths)), strict=True):
        if shard.data is not None and shard.spec.owned:
            stretch.narrow(0, shard.spec.start, shard.spec.length).copy_(shard.data.reshape(-1))
    torch.distributed.all_reduce(flat)
    return flat


class LazyWeights:
    """All ranks create this for the same `outlines`, and then fill their `shard` of each, or else `sources`."""

    def __init__(
        self, outlines: Mapping[str, Tensor], device: torch.device, sources: Mapping[str, Shard] | None = None
    ) -> None:
        self.device = device
        self._units: dict[str, _Unit] = {}
        limit = sum(outline.numel() for outline in outlines.values()) // _UNITS_AT_LEAST
        for names in _groups({name: outline.numel() for name, outline in outlines.items()}, limit):
            for dtype in dict.fromkeys(outlines[name].dtype for name in names):
                members = {name: outlines[name] for name in names if outlines[name].dtype == dtype}
                unit = _OwnUnit(members, device) if sources is None else _BorrowedUnit(members, device, sources)
                self._units |= dict.fromkeys(members, unit)
        # The units that were used last, oldest first, each with its count of writes when it was gathered.
        self._gathered: dict[_Unit, tuple[Tensor, int]] = {}

    def shard(self, name: str) -> Shard:
        return self._units[name].shard(name)

    def stand_in(self, name: str) -> "StandIn":
        return StandIn(self, name, self._units[name].outlines[name])

    def whole(self, name: str) -> Tensor:
        unit = self._units[name]
        if unit not in self._gathered:
            self.free(keep=_UNITS_KEPT - 1)
            with _disable_current_modes():
                flat = unit.service.request()
            self._gathered[unit] = flat, flat._version
        flat, _ = self._gathered[unit] = self._gathered.pop(unit)
        outline = unit.outlines[name]
        return flat.narrow(0, unit.offsets[name], outline.numel()).view(outline.shape)

    def free(self, keep: int = 0) -> None:
        """Drop the gathered copies. One that autograd still needs lives on there."""
        while len(self._gathered) > keep:
            unit = next(iter(self._gathered))
            flat, version = self._gathered.pop(unit)
            if flat._version != version:
                raise _edit_of(next(iter(unit.outlines)))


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

    def __new__(cls, weights: LazyWeights, name: str, outline: Tensor) -> "StandIn":
        made: StandIn = Tensor._make_wrapper_subclass(cls, outline.shape, dtype=outline.dtype, device=weights.device)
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
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs or {})
        return _on_whole_weights(function, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        # Reached by extensions and custom autograd functions, which pass by the method above.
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
    versions = [whole._version for whole in wholes.values()]
    args, kwargs = tree_map_only(StandIn, lambda stand_in: wholes[id(stand_in)], (args, kwargs))
    result = function(*args, **kwargs)
    if versions != [whole._version for whole in wholes.values()]:
        for stand_in in stand_ins:
            stand_in._weights._gathered.clear()
        raise _edit_of(stand_ins[0]._name)
    return result
