"""Runs another library's metric on each rank's own batches, and merges its state for a result.

That saves sending every rank's outputs to every rank, which for a language model's logits costs more than the model.
"""

from __future__ import annotations

import copy
import functools
import operator
import warnings
import weakref
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from enum import Enum, auto
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from disttrain import nested
from disttrain.compat import torch_internals
from disttrain.data import MicroBatch
from disttrain.engine import Engine
from disttrain.metrics.base import Metric, copies_of
from disttrain.runtime import comm, rng
from disttrain.runtime.user_collectives import refusing_collectives


class MergeRule(Enum):
    """How the ranks' values of one attribute merge."""

    SUM = auto()
    MAX = auto()
    MIN = auto()
    # Each batch appends to it. The merged list is in the order of the data.
    LIST = auto()
    # Learnt from the first batch, so a rank without one lacks it.
    SAME = auto()
    # A cached result, which is dropped.
    CACHE = auto()


class _Value(NamedTuple):
    """One attribute, on its way between ranks."""

    rule: MergeRule
    # On the host. The entries of a list are `(batch, rank, entry)`.
    data: Any
    was_on_device: bool

    def plain(self) -> Any:
        return [entry for _, _, entry in self.data] if self.rule is MergeRule.LIST else self.data


class _RankState(NamedTuple):
    """What a rank sends: the attributes of each state, and the name of one that changed without a rule."""

    values: list[dict[str, _Value]]
    undeclared: str | None


class MergingMetric(Metric):
    """Wraps a metric whose library says how its state merges across ranks.

    That is tried once, on a copy and the first batch. A metric that fails is shown every rank's batches instead.
    """

    # Attributes that the library changes for its own ends.
    _ignored: ClassVar[Collection[str]] = ()
    _not_settings: ClassVar[tuple[str, ...]] = ("_merges", "_metric_types")

    def __init__(self, metric: Any, metric_types: tuple[type, ...]) -> None:
        self._metric, self._metric_types = metric, metric_types
        self._states: list[ForeignState] = []
        # None until the first batch.
        self._merges: bool | None = None
        super().__init__()

    def state_holders(self) -> list[Any]:
        """The library's metric, and those that it is made of."""
        raise NotImplementedError

    def _rules(self, owner: Any) -> dict[str, MergeRule]:
        """How each attribute of one of the `state_holders` merges."""
        raise NotImplementedError

    def _move_to(self, device: torch.device) -> None:
        """Called with the device of the outputs."""

    def _note_split(self, is_split: bool) -> None:
        """Called when the states are split, and when they are whole again."""

    def reset(self) -> None:
        for state in self._states:
            state.is_split = False
        self._note_split(False)
        self._blank = [_Fingerprint(owner, self._metric_types, self._ignored) for owner in self.state_holders()]

    def _has_more_state(self, saved: Sequence[Collection[str]]) -> bool:
        """Whether an attribute has changed since `reset`, and is not among those that are `saved` of its owner."""
        pairs = zip(self._blank, saved, strict=False)
        return any(blank.changed(apart_from={*names, *self._rules(blank.owner)}) for blank, names in pairs)

    def observe(self, engine: Engine, micro: MicroBatch, output: Any) -> None:
        if comm.world.size > 1 and self._merges is None:
            self._decide(engine, micro, output)
        if not self._merges:
            self._merge()  # Another metric may have split a part that it shares with this one.
            super().observe(engine, micro, output)
            return
        for state in self._states:
            if not state.is_split:
                state.split(keeps_values=comm.world.rank == 0)
                self._note_split(True)
        if not micro.is_filler:
            self._update_locally(self._select(engine, micro, output))
        for state in self._states:
            state.end_batch()

    def _update_locally(self, output: Any) -> None:
        if (first := nested.first_tensor(output)) is not None:
            self._move_to(first.device)
        for state in self._states:
            state.before_update()
        self.update(output)

    def compute_over_ranks(self) -> Any:
        self._merge()
        return super().compute_over_ranks()

    def _merge(self) -> None:
        """Give every rank the state of all batches, also for the script's own use. All ranks call this."""
        if not (split := [state for state in self._states if state.is_split]):
            return
        merged = comm.merge_objects(f"merge the metric {self.name}", self._local_state(split), _merge_ranks)
        # A rank without a batch has not moved its metric yet.
        if any(value.was_on_device for values in merged.values for value in values.values()):
            self._move_to(self._device)
        for state, values in zip(split, merged.values, strict=True):
            state.make_whole(values, self._device)
        self._note_split(False)
        if merged.undeclared and self._merges:
            self._merges = False
            self.is_partial = True
            comm.announce(
                f"{merged.undeclared} changed in `update`, but is not declared as state, so from the next epoch on the "
                f"metric {self.name!r} sees all ranks' batches; declare it with add_state or sync_all_reduce"
            )

    def _local_state(self, split: list[ForeignState]) -> _RankState:
        changes = (state.undeclared_change() for state in split)
        return _RankState([state.values() for state in split], next(filter(None, changes), None))

    def _find_states(self) -> None:
        self._states = [
            _by_owner.setdefault(id(owner), ForeignState(owner, self._rules(owner), self._metric_types, self._ignored))
            for owner in self.state_holders()
        ]

    def _decide(self, engine: Engine, micro: MicroBatch, output: Any) -> None:
        self._device, reason = engine.accelerator.device, None
        self._find_states()
        if not micro.is_filler:
            try:
                with rng.preserved(self._device), warnings.catch_warnings(action="ignore"):
                    reason = self._copy()._try_merging(copies_of(self._select(engine, micro, output)))
            except Exception as error:  # If the batch is at fault, the real update raises this on all ranks.
                reason = f"a trial raised {type(error).__name__}"
        reason = comm.merge_objects(f"try merging the metric {self.name}", reason, _first)
        self._merges = reason is None
        if reason is not None:
            comm.announce(
                f"every rank's outputs travel to every rank for {type(self._metric).__name__}, since {reason}"
            )

    def _copy(self) -> MergingMetric:
        owners = {id(owner): owner for owner in self.state_holders()}
        # Networks, and functions with whatever they refer to, may be as large as the model.
        shared = {}
        for item in nested.leaves([vars(owner) for owner in owners.values()]):
            inside = item.modules() if isinstance(item, nn.Module) else [item]
            if callable(item) and not any(id(getattr(part, "__self__", part)) in owners for part in inside):
                shared[id(item)] = item
        return type(self)(copy.deepcopy(self._metric, shared))  # type: ignore[call-arg]

    def _try_merging(self, output: Any) -> str | None:
        """Check that two ranks that each saw this batch merge to one that saw it twice. Returns why not, if so."""
        self._find_states()
        for state in self._states:
            state.split(keeps_values=False)
        parts = [self._local_state(self._states)]
        for _ in range(2):
            # The batch is cloned, since an update may change it in place.
            batch = nested.map_tensors(torch.clone, output)
            with refusing_collectives():
                self._update_locally(batch)
            for state in self._states:
                state.end_batch()
            parts.append(self._local_state(self._states))
        blank, once, twice = parts
        if undeclared := once.undeclared or twice.undeclared:
            return f"{undeclared} has no exact merge"
        merged = _merge_ranks([once, blank, once])
        for state, found, expected in zip(self._states, merged.values, twice.values, strict=True):
            for name in found:
                if not _are_close(found[name].plain(), expected[name].plain()):
                    return f"{type(state.owner).__name__}.{name} does not merge as it is declared to"
        return None


class ForeignState:
    """The attributes of `owner` that `update` changes. They are either whole on every rank, or split among them.

    `rules` names those attributes, and `ignored` those that may change without being state.
    """

    def __init__(
        self, owner: Any, rules: dict[str, MergeRule], metric_types: tuple[type, ...], ignored: Collection[str]
    ) -> None:
        self.owner, self._rules, self._metric_types, self._ignored = owner, rules, metric_types, ignored
        self.is_split = False
        # The batches since the split, counting fillers, and in which of them each list's entries came.
        self._batches = 0
        self._origins: dict[str, list[int]] = {}
        self._others: _Fingerprint | None = None

    def split(self, keeps_values: bool) -> None:
        """Split the state: one rank keeps what was counted so far, and the others start from nothing."""
        for name, rule in self._rules.items():
            value = getattr(self.owner, name)
            if rule is MergeRule.SUM and not keeps_values:
                setattr(self.owner, name, torch.zeros_like(value) if isinstance(value, Tensor) else type(value)())
            elif rule is MergeRule.LIST:
                setattr(self.owner, name, list(value) if keeps_values else [])
                self._origins[name] = [0] * len(getattr(self.owner, name))
        self.is_split, self._batches, self._others = True, 0, None

    def before_update(self) -> None:
        if self._others is None:
            self._others = _Fingerprint(self.owner, self._metric_types, left_out={*self._rules, *self._ignored})

    def end_batch(self) -> None:
        self._batches += 1
        for name, origins in self._origins.items():
            length = len(getattr(self.owner, name))
            origins[length:] = []
            origins += [self._batches] * (length - len(origins))

    def undeclared_change(self) -> str | None:
        """Name an attribute without a rule that has changed since the split."""
        name = self._others and self._others.changed()
        return f"{type(self.owner).__name__}.{name}" if name else None

    def values(self) -> dict[str, _Value]:
        """Copy this rank's part to the host."""
        held = {name: getattr(self.owner, name) for name, rule in self._rules.items() if rule is not MergeRule.CACHE}
        found = {}
        for name, data in _copy_to_host(held).items():
            if self._rules[name] is MergeRule.LIST:
                data = [
                    (batch, comm.world.rank, entry) for batch, entry in zip(self._origins[name], data, strict=False)
                ]
            found[name] = _Value(self._rules[name], data, any(not t.is_cpu for t in nested.tensors(held[name])))
        return found

    def make_whole(self, merged: dict[str, _Value], device: torch.device) -> None:
        for name, rule in self._rules.items():
            data = None
            if rule is not MergeRule.CACHE:
                data = merged[name].plain()
                data = nested.to_device(data, device) if merged[name].was_on_device else data
            setattr(self.owner, name, data)
        self.is_split = False


# Composed metrics share their parts, which must be split and merged once. A state holds its owner, so no id is reused.
_by_owner: weakref.WeakValueDictionary[int, ForeignState] = weakref.WeakValueDictionary()


class _Fingerprint:
    """Notes the attributes of `owner`, but for those `left_out` and other metrics, to tell later if one has changed."""

    def __init__(self, owner: Any, metric_types: tuple[type, ...], left_out: Collection[str]) -> None:
        self.owner, self._metric_types, self._left_out = owner, metric_types, left_out
        self._before = {name: list(self._marks(value)) for name, value in vars(owner).items() if name not in left_out}

    def changed(self, apart_from: Collection[str] = ()) -> str | None:
        """Name an attribute that has changed. It reads no device."""
        for name, value in vars(self.owner).items():
            is_watched = name not in self._left_out and name not in apart_from
            if is_watched and list(self._marks(value)) != self._before.get(name):
                return name
        return None

    def _marks(self, value: Any) -> Iterator[Any]:
        for item in nested.leaves(value):
            for leaf in () if isinstance(item, self._metric_types) else nested.leaves(item, in_objects=True):
                if isinstance(leaf, Tensor):
                    # The tensor is held, so that its id is not reused.
                    yield id(leaf), 0 if leaf.is_inference() else torch_internals.version_of(leaf), leaf
                elif isinstance(leaf, np.ndarray):
                    yield leaf.tobytes()
                elif isinstance(leaf, nested.SCALARS):
                    yield repr(leaf)
                else:
                    yield len(leaf) if isinstance(leaf, set) else type(leaf)


def _first(found: list[str | None]) -> str | None:
    return next(filter(None, found), None)


def _merge_ranks(ranks: list[_RankState]) -> _RankState:
    values = [
        {name: _merge_attribute(name, [of_rank[name] for of_rank in state]) for name in state[0]}
        for state in zip(*(rank.values for rank in ranks), strict=True)
    ]
    return _RankState(values, _first([rank.undeclared for rank in ranks]))


def _merge_attribute(name: str, values: list[_Value]) -> _Value:
    data = _merge_data(values[0].rule, name, [value.data for value in values])
    return _Value(values[0].rule, data, any(value.was_on_device for value in values))


def _merge_data(rule: MergeRule, name: str, parts: list[Any]) -> Any:
    if rule is MergeRule.SUM:
        return functools.reduce(operator.add, parts)
    if rule is MergeRule.LIST:
        return sorted((entry for part in parts for entry in part), key=operator.itemgetter(0, 1))
    if rule is MergeRule.SAME:
        known = list(dict.fromkeys(filter(None, parts))) or parts[:1]
        if len(known) > 1:
            raise ValueError(f"its {name} is {known[0]} in some batches, and {known[1]} in others")
        return known[0]
    if not any(isinstance(part, Tensor) for part in parts):
        return max(parts) if rule is MergeRule.MAX else min(parts)
    return functools.reduce(torch.maximum if rule is MergeRule.MAX else torch.minimum, map(torch.as_tensor, parts))


def _copy_to_host(value: Any) -> Any:
    """Copy with one wait for the device per dtype, though a list may hold a tensor for each batch."""
    kinds: dict[Any, dict[int, Tensor]] = defaultdict(dict)
    for tensor in nested.tensors(value):
        if not tensor.is_cpu:
            kinds[tensor.device, tensor.dtype][id(tensor)] = tensor
    copies: dict[int, Tensor] = {}
    for tensors in kinds.values():
        joined = torch.cat([tensor.reshape(-1) for tensor in tensors.values()]).cpu()
        copies |= dict(zip(tensors, joined.split([tensor.numel() for tensor in tensors.values()]), strict=True))
    # The tensors are cloned, since pickle would send a view's whole storage.
    return nested.map_tensors(lambda tensor: copies.get(id(tensor), tensor).reshape(tensor.shape).clone(), value)


def _are_close(first: Any, second: Any) -> bool:
    ones, others = list(nested.leaves(first)), list(nested.leaves(second))
    return len(ones) == len(others) and all(map(_leaves_are_close, ones, others))


def _leaves_are_close(first: Any, second: Any) -> bool:
    if not isinstance(first, (Tensor, float)):
        return bool(first == second)
    one, other = map(functools.partial(torch.as_tensor, dtype=torch.float64, device="cpu"), (first, second))
    return one.shape == other.shape and torch.allclose(one, other, rtol=1e-5, atol=0, equal_nan=True)
