"""Derives a loss's formula from the traces of batches and their parts: which values add up, and which stay the same."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from disttrain.losses.formula import Formula, Input, Kind, Operation, divided, is_close, widened
from disttrain.losses.rules import rules_for
from disttrain.losses.terms import TOTAL
from disttrain.losses.tracing import ADDITIONS, LARGEST_INPUT, Node, Trace

Column = tuple[Node, ...]
Counter = Callable[[Any, int], Any]
Read = Callable[[Node, Trace], Any]


class Split(NamedTuple):
    """The traces of a batch and of its two parts, and of the batch under another seed if the loss draws."""

    whole: Trace
    first: Trace
    second: Trace
    redrawn: Trace
    # Whether the parts are one batch twice, which shows counts but no comparison of samples.
    is_doubled: bool = False


@dataclasses.dataclass(frozen=True)
class DeriveOptions:
    tolerance: float
    # Whether a sum that is zero in all traces needs no further proof than the number of its items.
    trusts_zeros: bool = False
    # Whether terms beside the total may be left out.
    drops_terms: bool = False
    # Whether a value may be taken for a mean by a count of the targets, if it has no formula.
    finds_counts: bool = False
    # Whether a batch's parts have its width. If they were collated by themselves, they may have less padding.
    are_cut: bool = True
    # To check a declared count: that count, in place of those that are usually tried, and its term.
    counter: Counter | None = None
    only: str | None = None


class NonFiniteTrace(Exception):
    """The traces hold NaN or infinities, and so show nothing."""


def derive(splits: Sequence[Split], options: DeriveOptions) -> Formula | None:
    return _Derivation(splits, options).formula()


def on_host(value: Any) -> np.ndarray:
    if isinstance(value, Tensor):
        value = value.detach().as_subclass(Tensor).cpu().double().numpy()
    return np.asarray(value, np.float64)


# How an input is read from a node


def value_of(node: Node, trace: Trace) -> Any:
    return node.value


def count_of(node: Node, trace: Trace) -> Any:
    return node.count


def sum_of(node: Node, trace: Trace) -> Any:
    return _times(node.value, node.count)


def _times(mean: Any, count: Any) -> Any:
    """The mean of nothing is NaN, but its sum is zero."""
    if count is None or not isinstance(mean, Tensor):
        return None if count is None else mean * count if count else 0.0
    if isinstance(count, Tensor):
        count = count.to(mean.device, non_blocking=True)
        return widened(mean).where(count != 0, 0.0) * count
    return widened(mean) * count if count else widened(mean).nan_to_num(0.0, 0.0, 0.0) * 0


def _unclamped(read: int, node: Node, trace: Trace) -> Any:
    """Of Python's max(count, 1), where the count was that read of the trace."""
    return 0.0 if read in trace.zero_reads and not isinstance(node.value, Tensor) and node.value <= 1 else node.value


def _floor(read: int, node: Node, trace: Trace) -> Any:
    return node.value - _unclamped(read, node, trace)


def _or_floor(total: Any, floor: Any) -> Any:
    return total or floor


def _sum_by(counter: Counter, node: Node, trace: Trace) -> Any:
    return _times(node.value, counter(trace.y, trace.samples))


def _count_by(counter: Counter, node: Node, trace: Trace) -> Any:
    return counter(trace.y, trace.samples)


def _excess(first: Counter, other: Counter, scale: tuple[float, float], node: Node, trace: Trace) -> Any:
    """Zero while two counts that both fit the loss stay in proportion."""
    return other(trace.y, trace.samples) * scale[0] - first(trace.y, trace.samples) * scale[1]


def mean_by(counters: Sequence[Counter], traces: Sequence[Trace], dtype: Any) -> list[Input] | None:
    """The inputs of `divided` for a mean by any of these counts. None if they contradict each other."""
    first, *others = counters
    inputs = [
        Input(functools.partial(_sum_by, first), Kind.SUM, (), dtype),
        Input(functools.partial(_count_by, first), Kind.SUM, None, float),
    ]
    for other in others:
        pairs = [(float(first(t.y, t.samples)), float(other(t.y, t.samples))) for t in traces]
        scale = max(pairs)
        if any(theirs * scale[0] != ours * scale[1] for ours, theirs in pairs):
            return None
        inputs.append(Input(functools.partial(_excess, first, other, scale), Kind.ZERO, None, float))
    return inputs


class _Derivation:
    """A column holds the same node of every trace. The formula follows the traces down as far as they agree."""

    def __init__(self, splits: Sequence[Split], options: DeriveOptions) -> None:
        self._splits, self._options = splits, options
        self._traces = [trace for split in splits for trace in split[:4]]
        self._entries: list[Input | Operation] = []
        self._explained: dict[Column, int] = {}
        self._has_loop = any(len(s.whole.tests) != len(s.first.tests) or s.whole.reads != s.first.reads for s in splits)
        self._is_logged = self._finds_counts = False

    def formula(self) -> Formula | None:
        traces, terms, tests = self._traces, {}, {}
        names = dict.fromkeys([TOTAL, *(name for trace in traces for name in trace.terms)])
        total = self._options.only or TOTAL
        for name in [total] if self._options.only else names:
            self._is_logged = name != total
            is_everywhere = all(name in trace.terms for trace in traces)
            if is_everywhere and (found := self._explain(tuple(trace.terms[name] for trace in traces))) is not None:
                terms[name] = found
            elif name == total or (is_everywhere and not self._options.drops_terms):
                return None
        self._is_logged = False
        if len({len(trace.tests) for trace in traces}) == 1:
            for number, column in enumerate(zip(*(trace.tests for trace in traces), strict=True)):
                # Without an operation it is `any` or `all`, to which the window gives the answer of its batches.
                if column[0].function is not None and (found := self._explain(column)) is not None:
                    tests[number] = found
        return self._pruned(terms, tests)

    def _pruned(self, terms: dict[str, int], tests: dict[int, int]) -> Formula:
        needed = {*terms.values(), *tests.values()}
        for index in reversed(range(len(self._entries))):
            if index in needed and isinstance(entry := self._entries[index], Operation):
                needed.update(entry.operands)
        places = {old: new for new, old in enumerate(sorted(needed))}
        entries = [
            dataclasses.replace(entry, operands=tuple(map(places.__getitem__, entry.operands)))
            if isinstance(entry := self._entries[old], Operation)
            else entry
            for old in places
        ]
        return Formula(
            entries,
            {name: places[index] for name, index in terms.items()},
            {number: places[index] for number, index in tests.items()},
            self._has_loop,
            self._options.drops_terms or any(trace.terms.keys() != terms.keys() for trace in self._traces),
            self._finds_counts,
            {trace.path(self._has_loop) for trace in self._traces},
        )

    def _explain(self, root: Column) -> int | None:
        """Without recursion, since a penalty over all weights is a chain of as many additions."""
        failed: set[Column] = set()
        waiting: list[tuple[Column, list[Column] | None]] = [(root, None)]
        while waiting:
            column, operands = waiting.pop()
            if column in self._explained or column in failed:
                continue
            if operands is None:
                operands = self._operands_of(column)
                waiting += [(column, operands), *((operand, None) for operand in reversed(operands))]
            elif operands and failed.isdisjoint(operands):
                node, places = column[0], tuple(self._explained[operand] for operand in operands)
                assert node.function is not None
                self._explained[column] = self._add(Operation(node.function, node.arguments, places))
            elif (found := self._as_inputs(column)) is not None:
                self._explained[column] = found
            else:
                failed.add(column)
        return self._explained.get(root)

    def _operands_of(self, column: Column) -> list[Column]:
        first = column[0]
        if first.function is None or any(n.function is not first.function for n in column):
            return []
        if any(node.arguments != first.arguments for node in column):
            return []
        if first.function in ADDITIONS and all(map(_adds_sums, column)) and self._kind(column, value_of) is Kind.SUM:
            return []  # The number of chunks may differ between batches.
        return list(zip(*(node.operands for node in column), strict=True))

    def _add(self, entry: Input | Operation) -> int:
        self._entries.append(entry)
        return len(self._entries) - 1

    def _add_all(self, function: Callable[..., Any], inputs: Sequence[Input]) -> int:
        return self._add(Operation(function, None, tuple(map(self._add, inputs))))

    def _as_inputs(self, column: Column) -> int | None:
        if not _have_one_shape(column):
            return None
        has_operands = any(node.operands for node in column)
        if has_operands and self._options.only is None and self._hides_a_statistic(column):
            return None
        if all(node.count is not None for node in column):
            total, count = self._input(column, sum_of), self._input(column, count_of)
            if total and count:
                return self._add_all(divided, [total, count])
        elif found := self._input(column, value_of):
            is_sum = all(node.is_sum or node.function in ADDITIONS or not _is_tensor_operation(node) for node in column)
            if not has_operands or (is_sum and found.kind is not Kind.CONSTANT):
                return self._add(found)
        if not any(isinstance(node.value, Tensor) for node in column):
            for read in sorted(set().union(*(trace.zero_reads for trace in self._traces)))[:16]:
                if (total := self._input(column, functools.partial(_unclamped, read))) and total.kind is Kind.SUM:
                    floor = Input(functools.partial(_floor, read), Kind.CONSTANT, None, float, may_vary=True)
                    return self._add_all(_or_floor, [total, floor])
        if (self._options.finds_counts or self._is_logged) and (inputs := self._as_a_mean(column)):
            return self._add_all(divided, inputs)
        return None

    def _as_a_mean(self, column: Column) -> list[Input] | None:
        is_statistic = any(node.items is not None and not node.is_sum for node in column)
        if getattr(column[0].value, "ndim", 0) or (is_statistic and self._options.only is None):
            return None
        fitting = [
            counter
            for counter in ([self._options.counter] if self._options.counter else self._rules)
            if all(np.isfinite(on_host(counter(trace.y, trace.samples))) for trace in self._traces)
            and self._kind(column, functools.partial(_count_by, counter)) is Kind.SUM
            and self._kind(column, functools.partial(_sum_by, counter)) is Kind.SUM
        ]
        self._finds_counts |= bool(fitting)
        return mean_by(fitting, self._traces, torch.float32) if fitting else None

    @functools.cached_property
    def _rules(self) -> Sequence[Counter]:
        return rules_for([split.whole.y for split in self._splits])

    def _input(self, column: Column, read: Read) -> Input | None:
        if (kind := self._kind(column, read)) is None:
            return None
        values = [read(node, trace) for node, trace in zip(column, self._traces, strict=True)]
        first = next((value for value in values if isinstance(value, Tensor)), values[0])
        is_tensor = isinstance(first, Tensor)
        found = Input(read, kind, tuple(first.shape) if is_tensor else None, first.dtype if is_tensor else type(first))
        if kind is not Kind.CONSTANT:
            is_zero = not any(on_host(value).any() for value in values)
            found.is_unproven = kind is Kind.SUM and is_zero and not self._options.trusts_zeros
            return found
        found.is_given = column[0].is_given
        found.is_foreign = is_tensor and not (column[0].is_given or column[0].is_literal)
        found.may_vary = not all(is_close(on_host(value), on_host(first), 1e-6) for value in values)
        return found if not found.may_vary or all(map(_is_the_batch_s_own, column, self._traces)) else None

    def _kind(self, column: Column, read: Read) -> Kind | None:
        """None if the value neither adds up nor stays the same."""
        values = [on_host(read(node, trace)) for node, trace in zip(column, self._traces, strict=True)]
        groups = [(column[n : n + 4], values[n : n + 4]) for n in range(0, len(values), 4)]
        is_sum = all(node.is_sum for node in column)
        items_add = is_sum and all(whole.items == first.items + second.items for (whole, first, second, _), _ in groups)  # type: ignore[operator]
        if not any(value.any() for value in values):
            return Kind.SUM if items_add else Kind.ZERO
        if is_sum and not all(is_close(whole, redrawn, 1e-6) for _, (whole, _, _, redrawn) in groups):
            # Its values are random, so only the number of its items can tell.
            return Kind.SUM if items_add or any(nodes[0].items != nodes[3].items for nodes, _ in groups) else None
        is_counted = all(np.array_equal(value, value.round()) for value in values) and self._options.tolerance < 1e-2
        is_python = not any(isinstance(node.value, Tensor) for node in column) and read is value_of
        tolerance = 1e-6 if is_counted or is_python else self._options.tolerance
        stays = (is_close(part, whole, tolerance) for _, (whole, *parts, _) in groups for part in parts)
        if all(stays) and not (items_add and column[0].items):
            return Kind.CONSTANT
        finite = [found[:3] for _, found in groups if all(np.isfinite(value).all() for value in found[:3])]
        if not finite:
            raise NonFiniteTrace
        scale = max(float(np.linalg.norm(first) + np.linalg.norm(second)) for _, first, second in finite)
        if not all(is_close(first + second, whole, tolerance, scale) for whole, first, second in finite):
            return None
        if is_sum and not items_add and self._options.are_cut and any(_grows_faster(nodes) for nodes, _ in groups):
            return None
        # A maximum adds up too, while one part has none.
        return Kind.SUM if is_sum or any(first.any() and second.any() for _, first, second in finite) else None

    def _hides_a_statistic(self, column: Column) -> bool:
        """Whether the operations behind a value compare samples, which the values of a few batches may not show."""
        for n in range(0, len(column), 4):
            in_parts = {
                (_shape_of(node), node.items) for root in column[n + 1 : n + 3] for node, _ in _reductions(root)
            }
            shapes = {shape for shape, _ in in_parts}
            for node, is_fed_back in _reductions(column[n]):
                spans_the_parts = (_shape_of(node), node.items) not in in_parts
                if spans_the_parts and (node.mixes or (_shape_of(node) in shapes and (is_fed_back or not node.is_sum))):
                    return True
        return False


def _shape_of(node: Node) -> tuple[int, ...]:
    return tuple(getattr(node.value, "shape", ()))


def _have_one_shape(column: Column) -> bool:
    for node in column:
        value = node.value
        if isinstance(value, Tensor):
            if value.is_complex() or value.layout != torch.strided or value.numel() > LARGEST_INPUT:
                return False
        elif not isinstance(value, (int, float)):
            return False
    return len(set(map(_shape_of, column))) == 1


def _is_tensor_operation(node: Node) -> bool:
    return bool(node.operands) and isinstance(node.value, Tensor)


def _grows_faster(nodes: Column) -> bool:
    """A sum over pairs of samples may add up by chance, as while most of its items are zero."""
    whole, first, second = (node.items or 0 for node in nodes[:3])
    return whole > first + second


def _is_the_batch_s_own(node: Node, trace: Trace) -> bool:
    """Whether a constant that differs between batches is no statistic of their samples."""
    return node.is_given or (node.is_literal and not trace.reads_a_statistic and not trace.tests)


def _adds_sums(root: Node) -> bool:
    """Whether this is a chain of additions of sums, which began at zero."""
    waiting = [root]
    while waiting:
        node = waiting.pop()
        if node.function in ADDITIONS and len(node.operands) == 2:
            waiting += node.operands
        elif node.is_literal:
            if on_host(node.value).any():
                return False
        elif not node.is_sum or node.count is not None or node.operands:
            return False
    return True


def _reductions(root: Node) -> Iterator[tuple[Node, bool]]:
    """Those behind `root`, each with whether its result went into another."""
    waiting, seen = [(operand, root.items is not None) for operand in root.operands], set()
    while waiting:
        if (found := waiting.pop()) not in seen:
            seen.add(found)
            node, is_fed_back = found
            if node.items is not None:
                yield found
            waiting += [(operand, is_fed_back or node.items is not None) for operand in node.operands]
