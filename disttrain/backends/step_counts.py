"""One step of an optimizer, made in several calls that each see some of its tensors."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

Call = Callable[[Callable[[], Any], Collection[Tensor]], None]


@contextmanager
def one_step_in_pieces(optimizer: Optimizer) -> Iterator[Call]:
    """Yields `call(method, tensors)`, which runs a method of the optimizer as if it held only these tensors.

    Some optimizers count their steps in their groups, their attributes or their shared state. Each call starts from
    the same counts, and afterwards they have advanced once.
    """
    groups = optimizer.param_groups
    everything = [group["params"] for group in groups]
    tables = _tables_of(optimizer)
    before = [_counts_in(table) for table in tables]
    after = list(before)

    def call(method: Callable[[], Any], tensors: Collection[Tensor]) -> None:
        chosen = set(map(id, tensors))
        for group, members in zip(groups, everything, strict=True):
            group["params"] = [tensor for tensor in members if id(tensor) in chosen]
        for table, counts in zip(tables, before, strict=True):
            _put(table, counts)
        method()
        for index, table in enumerate(tables):
            if index >= len(groups) or groups[index]["params"] or after[index] is before[index]:
                after[index] = _counts_in(table)

    try:
        yield call
    finally:
        for group, members in zip(groups, everything, strict=True):
            group["params"] = members
        for table, counts in zip(tables, after, strict=True):
            _put(table, counts)


def counts_of(optimizer: Optimizer) -> Callable[[], None]:
    """Returns a function that puts them back as they are now."""
    before = [(table, _counts_in(table)) for table in _tables_of(optimizer)]

    def put_back() -> None:
        for table, counts in before:
            _put(table, counts)

    return put_back


def _tables_of(optimizer: Optimizer) -> list[Any]:
    return [*optimizer.param_groups, optimizer.state, vars(optimizer)]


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
