"""Makes several calls of an optimizer's `step`, which each see some of its tensors, count as one step.

Some optimizers count their steps in their groups, their attributes or their shared state.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

Call = Callable[[Callable[[], Any], Collection[Tensor]], None]


class StepCounts:
    """The numbers that an optimizer keeps outside its parameters' state, as they were when this was created."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._group_count = len(optimizer.param_groups)
        self._tables: list[Any] = [*optimizer.param_groups, optimizer.state, vars(optimizer)]
        self._before = [_counts_in(table) for table in self._tables]
        self._after: dict[int, dict[Any, Any]] = {}

    def restore(self) -> None:
        for table, counts in zip(self._tables, self._before, strict=True):
            _put(table, counts)

    def call(self, method: Callable[[], Any], stepped_groups: Collection[int]) -> None:
        """Make one part of the step, starting from the same counts as the other parts."""
        if self._after:
            self.restore()
        method()
        for index, table in enumerate(self._tables):
            if index >= self._group_count or index in stepped_groups or index not in self._after:
                self._after[index] = _counts_in(table)

    def advance(self) -> None:
        """Leave the counts as one whole step would."""
        for index, counts in self._after.items():
            _put(self._tables[index], counts)


def counts_of(optimizer: Optimizer) -> Callable[[], None]:
    """Return a function that puts the counts back as they are now."""
    return StepCounts(optimizer).restore


@contextmanager
def one_step_in_pieces(optimizer: Optimizer) -> Iterator[Call]:
    """Yield `call(method, tensors)`, which runs a method of the optimizer as if it held only these tensors."""
    groups, counts = optimizer.param_groups, StepCounts(optimizer)
    everything = [group["params"] for group in groups]

    def call(method: Callable[[], Any], tensors: Collection[Tensor]) -> None:
        chosen = set(map(id, tensors))
        for group, members in zip(groups, everything, strict=True):
            group["params"] = [tensor for tensor in members if id(tensor) in chosen]
        counts.call(method, [index for index, group in enumerate(groups) if group["params"]])

    try:
        yield call
    finally:
        for group, members in zip(groups, everything, strict=True):
            group["params"] = members
        counts.advance()


def _counts_in(table: dict[Any, Any]) -> dict[Any, Any]:
    return {key: value.clone() if isinstance(value, Tensor) else value for key, value in _items(table)}


def _items(table: dict[Any, Any]) -> list[tuple[Any, Any]]:
    return [(k, v) for k, v in table.items() if not isinstance(k, Tensor) and isinstance(v, (int, float, Tensor))]


def _put(table: dict[Any, Any], counts: dict[Any, Any]) -> None:
    for key, _ in _items(table):
        if key not in counts:
            del table[key]
    for key, value in counts.items():
        if not isinstance(value, Tensor):
            table[key] = value
        elif isinstance(table.get(key), Tensor) and table[key].shape == value.shape:
            table[key].copy_(value)  # A compiled step holds on to a rate that is a tensor.
        else:
            table[key] = value.clone()
