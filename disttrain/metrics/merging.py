"""Decides whether another library's metric can read each rank's own batches, and then merges its states."""

import copy
import functools
import warnings
from collections.abc import Collection, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from disttrain import nested
from disttrain.data import MicroBatch
from disttrain.engine import Engine
from disttrain.metrics import states
from disttrain.metrics.base import Metric
from disttrain.metrics.states import ForeignState, MergeRule, Value
from disttrain.runtime import comm, rng
from disttrain.runtime.user_collectives import refusing_collectives


class _Part(NamedTuple):
    """What travels: the values of each state, and an attribute that changed without a rule."""

    values: list[dict[str, Value]]
    undeclared: str | None


class MergingMetric(Metric):
    """Wraps a metric whose library says how its state merges across ranks.

    That is tried once, on a copy and the first batch. A metric that fails is shown every rank's batches instead.
    """

    # Attributes that the library changes for its own ends.
    _ignored: ClassVar[Collection[str]] = ()

    def __init__(self, metric: Any) -> None:
        self._metric = metric
        self._states: list[ForeignState] = []
        # None until the first batch.
        self._merges: bool | None = None
        self._device = torch.device("cpu")
        super().__init__()

    def _owners(self) -> list[Any]:
        """The metric, and those that it is made of."""
        raise NotImplementedError

    def state_holders(self) -> list[Any]:
        return self._owners()

    def _is_metric(self, value: Any) -> bool:
        raise NotImplementedError

    def _rules(self, owner: Any) -> dict[str, MergeRule]:
        raise NotImplementedError

    def _move_to(self, device: torch.device) -> None:
        """Called with the device of the outputs."""

    def _note_split(self, is_split: bool) -> None:
        """Called when the states are split, and when they are whole again."""

    def reset(self) -> None:
        for state in self._states:
            state.is_split = False
        self._note_split(False)
        self._blank = [states.marks_of(owner, self._is_metric, self._ignored) for owner in self._owners()]

    def _has_more_state(self, saved: Sequence[Collection[str]]) -> bool:
        """Whether an attribute has changed since `reset`, and is not among those that are `saved` of its owner."""
        for owner, blank, names in zip(self._owners(), self._blank, saved, strict=False):
            now = states.marks_of(owner, self._is_metric, left_out={*names, *self._rules(owner), *self._ignored})
            if any(marks != blank.get(name) for name, marks in now.items()):
                return True
        return False

    def observe(self, engine: Engine, micro: MicroBatch, output: Any) -> None:
        if comm.world.size > 1 and self._merges is None:
            self._decide(engine, micro, output)
        if not self._merges:
            self._merge()  # Another metric may have split a part that it shares with this one.
            super().observe(engine, micro, output)
            return
        for state in self._states:
            if not state.is_split:
                state.split(keeps_the_past=comm.world.rank == 0)
                self._note_split(True)
        if not micro.is_filler:
            self._update_own_part(self._select(engine, micro, output))
        for state in self._states:
            state.end_turn()

    def _update_own_part(self, output: Any) -> None:
        if (first := next(nested.tensors(output), None)) is not None:
            self._move_to(first.device)
        for state in self._states:
            state.before_update(self._is_metric)
        self.update(output)

    def compute_over_ranks(self) -> Any:
        self._merge()
        return super().compute_over_ranks()

    def _merge(self) -> None:
        """Call on all ranks. Afterwards each has the state of all batches, also for the script's own use."""
        if not (split := [state for state in self._states if state.is_split]):
            return
        merged = comm.merge_objects(f"merge the metric {self.name}", self._own_part(split), _merge_parts)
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

    def _own_part(self, split: list[ForeignState]) -> _Part:
        changes = (state.undeclared_change(self._is_metric) for state in split)
        return _Part([state.values() for state in split], next(filter(None, changes), None))

    def _find_states(self) -> None:
        self._states = [states.state_of(owner, self._rules(owner), self._ignored) for owner in self._owners()]

    def _decide(self, engine: Engine, micro: MicroBatch, output: Any) -> None:
        self._device, doubt = engine.accelerator.device, None
        self._find_states()
        if not micro.is_filler:
            try:
                with rng.preserved(self._device), warnings.catch_warnings(action="ignore"):
                    doubt = self._copy()._try_merging(self._select(engine, micro, output))
            except Exception as error:  # If the batch is at fault, the real update raises this on all ranks.
                doubt = f"a trial raised {type(error).__name__}"
        doubt = comm.merge_objects(f"try merging the metric {self.name}", doubt, _first)
        self._merges = doubt is None
        if doubt is not None:
            comm.announce(f"every rank's outputs travel to every rank for {type(self._metric).__name__}, since {doubt}")

    def _copy(self) -> "MergingMetric":
        owners = {id(owner): owner for owner in self._owners()}
        # Networks, and functions with whatever they refer to, may be as large as the model.
        shared = {}
        for item in nested.leaves([vars(owner) for owner in owners.values()]):
            inside = item.modules() if isinstance(item, nn.Module) else [item]
            if callable(item) and not any(id(getattr(part, "__self__", part)) in owners for part in inside):
                shared[id(item)] = item
        return type(self)(copy.deepcopy(self._metric, shared))

    def _try_merging(self, output: Any) -> str | None:
        """Why two ranks that each saw this batch would not have the state of one that saw it twice."""
        self._find_states()
        for state in self._states:
            state.split(keeps_the_past=False)
        parts = [self._own_part(self._states)]
        for _ in range(2):
            # The batch is cloned, since an update may change it in place.
            batch = nested.map_tensors(torch.clone, output)
            with refusing_collectives():
                self._update_own_part(batch)
            for state in self._states:
                state.end_turn()
            parts.append(self._own_part(self._states))
        blank, once, twice = parts
        if undeclared := once.undeclared or twice.undeclared:
            return f"{undeclared} has no exact merge"
        merged = _merge_parts([once, blank, once])
        for state, found, expected in zip(self._states, merged.values, twice.values, strict=True):
            for name in found:
                if not _are_close(states.plain_data(found[name]), states.plain_data(expected[name])):
                    return f"{type(state.owner).__name__}.{name} does not merge as it is declared to"
        return None


def _first(found: list[str | None]) -> str | None:
    return next(filter(None, found), None)


def _merge_parts(parts: list[_Part]) -> _Part:
    values = [states.merge(list(column)) for column in zip(*(part.values for part in parts), strict=True)]
    return _Part(values, _first([part.undeclared for part in parts]))


def _are_close(first: Any, second: Any) -> bool:
    ones, others = list(nested.leaves(first)), list(nested.leaves(second))
    return len(ones) == len(others) and all(map(_leaves_are_close, ones, others))


def _leaves_are_close(first: Any, second: Any) -> bool:
    if not isinstance(first, (Tensor, float)):
        return bool(first == second)
    one, other = map(functools.partial(torch.as_tensor, dtype=torch.float64, device="cpu"), (first, second))
    return one.shape == other.shape and torch.allclose(one, other, rtol=1e-5, atol=0, equal_nan=True)
