"""The state of another library's metric: split among the ranks while they read batches, and merged for a result."""

import dataclasses
import functools
import operator
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from enum import Enum, auto
from typing import Any

import numpy as np
import torch
from torch import Tensor

from disttrain import nested
from disttrain.runtime import comm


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


@dataclasses.dataclass
class Value:
    """One attribute, on its way between ranks."""

    rule: MergeRule
    # On the host. The entries of a list are `(turn, rank, entry)`.
    data: Any
    was_on_device: bool


class ForeignState:
    """The attributes of `owner` that `update` changes. They are either whole on every rank, or split among them.

    `rules` names those attributes, and `ignored` those that may change without being state.
    """

    def __init__(self, owner: Any, rules: dict[str, MergeRule], ignored: Collection[str]) -> None:
        self.owner, self._rules, self._ignored = owner, rules, ignored
        self.is_split = False
        # The batches since the split, counting fillers, and in which of them each list's entries came.
        self._turn = 0
        self._turns: dict[str, list[int]] = {}
        self._others: dict[str, list[Any]] | None = None

    def split(self, keeps_the_past: bool) -> None:
        """One rank keeps what was counted so far, and the others start from nothing."""
        for name, rule in self._rules.items():
            value = getattr(self.owner, name)
            if rule is MergeRule.SUM and not keeps_the_past:
                setattr(self.owner, name, torch.zeros_like(value) if isinstance(value, Tensor) else type(value)())
            elif rule is MergeRule.LIST:
                setattr(self.owner, name, list(value) if keeps_the_past else [])
                self._turns[name] = [0] * len(getattr(self.owner, name))
        self.is_split, self._turn, self._others = True, 0, None

    def before_update(self, is_metric: Callable[[Any], bool]) -> None:
        if self._others is None:
            self._others = self._describe_others(is_metric)

    def end_turn(self) -> None:
        self._turn += 1
        for name, turns in self._turns.items():
            length = len(getattr(self.owner, name))
            turns[length:] = []
            turns += [self._turn] * (length - len(turns))

    def undeclared_change(self, is_metric: Callable[[Any], bool]) -> str | None:
        """An attribute without a rule that has changed since the split."""
        if self._others is None:
            return None
        now = self._describe_others(is_metric)
        changed = (name for name in now if now[name] != self._others.get(name))
        return next((f"{type(self.owner).__name__}.{name}" for name in changed), None)

    def _describe_others(self, is_metric: Callable[[Any], bool]) -> dict[str, list[Any]]:
        return marks_of(self.owner, is_metric, left_out={*self._rules, *self._ignored})

    def values(self) -> dict[str, Value]:
        """Copies of this rank's part."""
        held = {name: getattr(self.owner, name) for name, rule in self._rules.items() if rule is not MergeRule.CACHE}
        found = {}
        for name, data in _copy_to_host(held).items():
            if self._rules[name] is MergeRule.LIST:
                data = [(turn, comm.world.rank, entry) for turn, entry in zip(self._turns[name], data, strict=False)]
            found[name] = Value(self._rules[name], data, any(not t.is_cpu for t in nested.tensors(held[name])))
        return found

    def make_whole(self, merged: dict[str, Value], device: torch.device) -> None:
        for name, rule in self._rules.items():
            data = None
            if rule is not MergeRule.CACHE:
                data = plain_data(merged[name])
                data = nested.to_device(data, device) if merged[name].was_on_device else data
            setattr(self.owner, name, data)
        self.is_split = False


# Composed metrics share their parts, which must be split and merged once. A state keeps its owner's id taken.
_by_owner: "weakref.WeakValueDictionary[int, ForeignState]" = weakref.WeakValueDictionary()


def state_of(owner: Any, rules: dict[str, MergeRule], ignored: Collection[str]) -> ForeignState:
    return _by_owner.setdefault(id(owner), ForeignState(owner, rules, ignored))


def merge(parts: list[dict[str, Value]]) -> dict[str, Value]:
    merged = {}
    for name, first in parts[0].items():
        data = _merge_data(first.rule, name, [part[name].data for part in parts])
        merged[name] = Value(first.rule, data, any(part[name].was_on_device for part in parts))
    return merged


def plain_data(value: Value) -> Any:
    return [entry for _, _, entry in value.data] if value.rule is MergeRule.LIST else value.data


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
    """With one wait for the device per dtype, though a list may hold a tensor for each batch."""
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


def marks_of(owner: Any, is_metric: Callable[[Any], bool], left_out: Collection[str] = ()) -> dict[str, list[Any]]:
    return {name: list(_marks(value, is_metric)) for name, value in vars(owner).items() if name not in left_out}


def _marks(value: Any, is_metric: Callable[[Any], bool]) -> Iterator[Any]:
    """Something that differs once `value` has changed. It reads no device."""
    for item in nested.leaves(value):
        for leaf in () if is_metric(item) else nested.leaves(item, in_objects=True):
            if isinstance(leaf, Tensor):
                # Private: counts the changes in place. Holding the tensor keeps its id taken.
                yield id(leaf), 0 if leaf.is_inference() else leaf._version, leaf
            elif isinstance(leaf, np.ndarray):
                yield leaf.tobytes()
            elif isinstance(leaf, nested.SCALARS):
                yield repr(leaf)
            else:
                yield len(leaf) if isinstance(leaf, set) else type(leaf)
