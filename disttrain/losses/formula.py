"""A loss as a small formula on sums over a batch's items, which gives the loss of many batches from their totals."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import numpy as np
import torch
from torch import Tensor

from disttrain.losses.terms import TOTAL
from disttrain.losses.tracing import DEVICE, DIVISIONS, OPERAND, Node, Trace, writes

_HOST = torch.device("cpu")


class Kind(Enum):
    # Its value for two batches together is the sum of theirs.
    SUM = auto()
    CONSTANT = auto()
    # It has been zero so far, which fits both.
    ZERO = auto()


@dataclass
class Input:
    """`read` takes it from the trace's node. `shape` is None for a Python number."""

    read: Callable[[Node, Trace], Any]
    kind: Kind
    shape: tuple[int, ...] | None
    dtype: Any
    # Whether each batch may bring its own value of this constant, as of mixup's factor.
    may_vary: bool = False
    # Whether this constant came with the target, and whether it is a tensor that came from elsewhere.
    is_given: bool = False
    is_foreign: bool = False
    # Whether this sum has been zero so far, so that only its items show that it adds up.
    is_unproven: bool = False


@dataclass
class Operation:
    """Without `arguments`, its inputs are all read from the node that it stands for, as a mean's sum and count are."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...] | None
    operands: tuple[int, ...]


@dataclass
class Row:
    """One batch's inputs to a formula."""

    values: list[Any]
    # For each entry of the formula, whether a gradient flows through it.
    flow: tuple[bool, ...]
    answers: tuple[bool, ...]

    def tensors(self) -> list[Tensor]:
        return [value for value in self.values if isinstance(value, Tensor)]

    def detached(self) -> "Row":
        """Copies, since a value may be a weight, which the next update changes."""
        values = [value.detach().clone() if isinstance(value, Tensor) else value for value in self.values]
        return Row(values, self.flow, self.answers)


@dataclass
class Formula:
    """`entries` are in the order of evaluation. `terms` and `tests` point at those that the loss returns and tests."""

    entries: list[Input | Operation]
    terms: dict[str, int]
    tests: dict[int, int]
    # Whether the loss has a loop over the samples, and whether it may return terms that the formula lacks.
    has_loop: bool = False
    is_partial: bool = False
    # Whether a denominator is counted from the target, since the loss hides it.
    finds_counts: bool = False
    # The ways through the loss's code that were examined.
    paths: set[Any] = field(default_factory=set)
    # Those on which a batch without targets was seen to add nothing, each with what filled such a batch.
    empty_paths: dict[Any, set[Any]] = field(default_factory=dict)
    # Whether it was seen on one sample only.
    is_provisional: bool = False

    def __post_init__(self) -> None:
        # The term that is differentiated.
        self.total = next(iter(self.terms))
        self.places = [index for index, entry in enumerate(self.entries) if isinstance(entry, Input)]
        self.inputs = [entry for entry in self.entries if isinstance(entry, Input)]
        sizes = [math.prod(found.shape or ()) for found in self.inputs]
        self.slices = [slice(stop - size, stop) for size, stop in zip(sizes, np.cumsum(sizes).tolist(), strict=True)]

        def mask(chosen: Iterable[bool]) -> np.ndarray:
            return np.repeat(np.fromiter(chosen, bool), sizes)

        self.adds = mask(found.kind is Kind.SUM for found in self.inputs)
        self.zeros = mask(found.kind is Kind.ZERO for found in self.inputs)
        self.unproven = mask(found.is_unproven for found in self.inputs)
        self.fixed = mask(found.kind is Kind.CONSTANT and not found.may_vary for found in self.inputs)
        below = self._below_a_division()
        # The inputs that the total divides by, by their number.
        self.divisors = [n for n, place in enumerate(self.places) if place in below]
        self.counts = [n for n in self.divisors if self.inputs[n].kind is Kind.SUM]
        below_any = self._below_a_division(self.terms.values())
        self.numerators = self.adds & ~mask(place in below_any for place in self.places)

    def _below_a_division(self, roots: Iterable[int] | None = None) -> set[int]:
        reached, below = set(roots or [self.terms[self.total]]), set[int]()
        for index in reversed(range(len(self.entries))):
            if index in reached and isinstance(entry := self.entries[index], Operation):
                reached.update(entry.operands)
                if index in below:
                    below.update(entry.operands)
                elif entry.function in DIVISIONS or entry.function is divided:
                    below.update(entry.operands[1:2])
                elif entry.function is Tensor.__rtruediv__:
                    below.add(entry.operands[0])
        return below

    @property
    def is_one_mean(self) -> bool:
        """Whether it is one of torch's means and no more, and has been seen to add up."""
        is_a_division = [getattr(entry, "function", None) for entry in self.entries] == [None, None, divided]
        is_open = self.tests or self.has_loop or self.finds_counts or self.is_provisional or self.unproven.any()
        return is_a_division and self.adds.tolist() == [True, True] and not is_open

    @functools.cached_property
    def signature(self) -> str:
        """Equal for formulas whose rows can be added."""
        described = [
            (found.shape or ()) if isinstance(found, Input) else (found.function.__name__, found.operands)
            for found in self.entries
        ]
        return repr((described, self.terms))

    def with_what_is_known(self, earlier: "Formula") -> "Formula":
        """Other batches may have shown what these do not."""
        if earlier.signature != self.signature or self.finds_counts:
            return self
        for found, before in zip(self.inputs, earlier.inputs, strict=True):
            found.kind = before.kind if found.kind is Kind.ZERO else found.kind
            found.is_unproven &= before.is_unproven or before.kind is Kind.ZERO
            found.may_vary |= before.may_vary
        paths, empty_paths = self.paths | earlier.paths, earlier.empty_paths | self.empty_paths
        is_provisional = self.is_provisional and earlier.is_provisional
        return dataclasses.replace(self, paths=paths, empty_paths=empty_paths, is_provisional=is_provisional)

    def is_empty(self, trace: Trace) -> bool:
        blanks = self.empty_paths.get(trace.path(self.has_loop)) if self.empty_paths else None
        return blanks is not None and trace.blanks in blanks

    def row_of(self, trace: Trace) -> Row | None:
        """None if this call of the loss did not compute the formula, or took a way that was never examined."""
        if trace.path(self.has_loop) not in self.paths:
            return None
        return self.match(trace)

    def match(self, trace: Trace) -> Row | None:
        names = trace.terms.keys()
        if not (self.terms.keys() <= names if self.is_partial else self.terms.keys() == names):
            return None
        if self.tests and max(self.tests) >= len(trace.tests):
            return None
        nodes = {index: trace.terms[name] for name, index in self.terms.items()}
        nodes |= {index: trace.tests[number] for number, index in self.tests.items()}
        values, flow = [], []
        for index in reversed(range(len(self.entries))):
            entry, node = self.entries[index], nodes[index]
            if isinstance(entry, Input):
                values.append(value := entry.read(node, trace))
                if not isinstance(value, (Tensor, int, float)) or tuple(getattr(value, "shape", ())) != (
                    entry.shape or ()
                ):
                    return None
                flow.append(getattr(value, "requires_grad", False))
                continue
            has_gradient = getattr(node.value, "requires_grad", node.has_gradient)
            if entry.arguments is None:
                operands: Sequence[Node] = [node] * len(entry.operands)
            elif node.function is not entry.function or node.arguments != entry.arguments:
                return None
            elif has_gradient and not node.has_gradient:
                return None  # The result of an autograd.Function, whose backward pass the formula cannot repeat.
            else:
                operands = node.operands
            for place, operand in zip(entry.operands, operands, strict=True):
                if nodes.setdefault(place, operand) is not operand:
                    return None
            flow.append(has_gradient)
        return Row(values[::-1], tuple(flow[::-1]), tuple(trace.answers[number] for number in self.tests))

    def run(self, values: Sequence[Any], flow: Sequence[bool] | None, device: torch.device) -> list[Any]:
        """The value of each entry."""
        results: list[Any] = []
        given = iter(values)
        for index, entry in enumerate(self.entries):
            if isinstance(entry, Input):
                results.append(next(given))
                continue
            result = _apply(entry, [results[operand] for operand in entry.operands], device)
            # The loss may have computed this under no_grad.
            is_cut = flow is not None and not flow[index] and getattr(result, "requires_grad", False)
            results.append(result.detach() if is_cut else result)
        return results

    # On the host, where a row's values lie side by side in one array of float64

    def flatten(self, values: Iterable[Any]) -> np.ndarray:
        """Each value is a number or an array on the host."""
        numbers = np.empty(len(self.adds))
        for where, value in zip(self.slices, values, strict=True):
            numbers[where] = value
        return numbers

    def unflatten(self, numbers: np.ndarray) -> list[Any]:
        values: list[Any] = []
        for found, where in zip(self.inputs, self.slices, strict=True):
            is_exact = found.kind is not Kind.SUM
            if found.shape is None:
                number = float(numbers[where.start])
                values.append(int(number) if is_exact and found.dtype is int and number.is_integer() else number)
            else:
                tensor = torch.tensor(numbers[where]).view(found.shape)
                values.append(tensor.to(found.dtype) if is_exact and not found.dtype.is_floating_point else tensor)
        return values

    def evaluate(self, numbers: np.ndarray) -> tuple[dict[str, float], tuple[bool, ...]]:
        """The terms, and the answers to the tests."""
        results = self.run(self.unflatten(numbers), None, _HOST)
        terms = {name: float(results[index]) for name, index in self.terms.items()}
        return terms, tuple(bool(results[index]) for index in self.tests.values())

    def slopes(self, numbers: np.ndarray, flow: Sequence[bool] | None) -> np.ndarray:
        """The derivative of the total by each number that has a gradient. Without a `flow`, by each numerator."""
        if self.is_one_mean and flow == (True, False, True) and numbers[1] > 0:
            return np.array([1 / numbers[1], 0.0])  # The usual case, for which autograd is slow.
        return self._slopes_by_autograd(numbers, flow)

    @torch.enable_grad()
    def _slopes_by_autograd(self, numbers: np.ndarray, flow: Sequence[bool] | None) -> np.ndarray:
        values = self.unflatten(numbers)
        live = [
            n
            for n, place in enumerate(self.places)
            if isinstance(values[n], Tensor) and (flow[place] if flow else self.numerators[self.slices[n]].any())
        ]
        slopes = np.zeros(len(numbers))
        leaves = [values[n].requires_grad_() for n in live]
        result = self.run(values, flow, _HOST)[self.terms[self.total]]
        if getattr(result, "requires_grad", False):
            for n, slope in zip(live, torch.autograd.grad(result, leaves, materialize_grads=True), strict=True):
                slopes[self.slices[n]] = slope.detach().reshape(-1).numpy()
        # A mean over nothing has the slope 1 / 0, but torch gives it no gradient.
        return np.where(np.isfinite(slopes) | (numbers != 0), slopes, 0.0)

    # On the device

    def guess(self, row: Row, count: float, share_of_samples: float) -> list[float]:
        """Stand-ins for the totals, under which the slopes are right up to a factor if there is one denominator."""
        guesses = [count] * len(self.inputs)
        has_penalty = any(
            row.flow[place] and self.inputs[n].kind is not Kind.SUM for n, place in enumerate(self.places)
        )
        if (len(self.counts) > 1 or has_penalty) and share_of_samples:
            for n in self.counts:
                if not isinstance(row.values[n], Tensor):
                    guesses[n] = round(row.values[n] / share_of_samples, 6) or count
        return guesses

    def at_totals(self, row: Row, totals: Sequence[Any], batches: int, device: torch.device) -> Tensor:
        """The loss at `totals`, whose gradient is this batch's part. `batches` share that of a weight penalty."""
        values = []
        for found, value, total in zip(self.inputs, row.values, totals, strict=True):
            if not isinstance(value, Tensor):
                values.append(total if found.kind is Kind.SUM else value)
                continue
            value = value.to(device, non_blocking=True)
            if found.kind is Kind.SUM or value.is_floating_point():
                value = widened(value)
            if found.kind is not Kind.SUM:
                values.append(value.detach() + (value - value.detach()) / batches if value.requires_grad else value)
                continue
            if isinstance(total, Tensor):
                total = total.to(value.dtype).to(device, non_blocking=True) if total.ndim else total.item()
            values.append(value - value.detach() + total if value.requires_grad else torch.zeros_like(value) + total)
        return torch.as_tensor(self.run(values, row.flow, device)[self.terms[TOTAL]])


def widened(tensor: Tensor) -> Tensor:
    """A plain tensor with 32 bits or more, since a sum in 16 bits overflows."""
    tensor = tensor if type(tensor) is Tensor else tensor.as_subclass(Tensor)
    return tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.float()


def divided(total: Any, count: Any, *_: Any) -> Any:
    """As torch divides, so that the mean of nothing is NaN."""
    if isinstance(total, Tensor) or isinstance(count, Tensor) or count:
        return total / count
    return math.nan


def _apply(operation: Operation, operands: list[Any], device: torch.device) -> Any:
    if operation.arguments is None:
        return operation.function(*operands)
    given = iter(operands)

    def fill(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(fill, value))
        if value is OPERAND:
            return next(given)
        return device if value is DEVICE else value

    args, keywords = fill(operation.arguments)
    if not writes(operation.function):
        return operation.function(*args, **dict(keywords))
    target = args[0].clone()
    operation.function(target, *args[1:], **dict(keywords))
    return target


def read_rows(formula: Formula, rows: Sequence[Row], read: Sequence[np.ndarray]) -> list[np.ndarray]:
    """`read` begins with the values of the rows' tensors."""
    arrays = iter(read)
    return [formula.flatten(next(arrays) if isinstance(v, Tensor) else v for v in row.values) for row in rows]


def is_close(first: Any, second: Any, tolerance: float, scale: float = 0.0) -> bool:
    """For numbers or arrays. Equal infinities are close, and so are NaNs."""
    if np.array_equal(first, second, equal_nan=True):
        return True
    with np.errstate(invalid="ignore"):
        return bool(
            np.linalg.norm(np.subtract(first, second)) <= tolerance * max(scale, float(np.linalg.norm(second))) < np.inf
        )


def terms_are_close(first: Mapping[str, float], second: Mapping[str, float], tolerance: float) -> bool:
    return first.keys() == second.keys() and all(is_close(first[n], second[n], tolerance, 1e-3) for n in first)
