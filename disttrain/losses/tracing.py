"""Records what a loss does from its first reduction over the batch onwards.

The user's operations run unchanged, so a trace alters no result and works inside activation checkpointing.
"""

import copy
import functools
import math
import operator
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from disttrain import nested
from disttrain.compat import torch_internals
from disttrain.losses.terms import with_total
from disttrain.runtime import eager


def _functions(names: str) -> set[Any]:
    return {getattr(home, name) for name in names.split() for home in (torch, Tensor) if hasattr(home, name)}


_SUMS, _MEANS = _functions("sum nansum count_nonzero"), _functions("mean")
_NAN_MEANS = _functions("nanmean")
# On a flat tensor these compare the samples, even where the examined batches do not show it.
_MIXERS = _functions("topk sort argsort msort kthvalue cumsum cumprod cummax cummin logcumsumexp unique")
_HISTOGRAMS = _functions("bincount histc")
_CLASS_LOSSES = {F.cross_entropy, F.nll_loss}
_ELEMENT_LOSSES = {
    *(F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss, F.kl_div, F.poisson_nll_loss, F.gaussian_nll_loss),
    *(F.binary_cross_entropy, F.binary_cross_entropy_with_logits, F.soft_margin_loss, F.hinge_embedding_loss),
    F.margin_ranking_loss,
}
_ROW_LOSSES = {
    *(F.cosine_embedding_loss, F.triplet_margin_loss, F.triplet_margin_with_distance_loss, F.multi_margin_loss),
    *(F.multilabel_margin_loss, F.multilabel_soft_margin_loss),
}
_LOSSES = _CLASS_LOSSES | _ELEMENT_LOSSES | _ROW_LOSSES | {F.ctc_loss}
_WATCHED = _SUMS | _MEANS | _MIXERS | _HISTOGRAMS
_CASTS = _functions("to type type_as float double half bfloat16 cpu cuda clone contiguous as_subclass")
_COPIES = _functions("item __float__ tensor as_tensor")
_ARRAY_READS = _functions("tolist numpy __array__")
_READS = _functions("item __float__ __int__ __index__") | _ARRAY_READS
_SIZES = _functions("__len__ numel nelement size") | {Tensor.shape.__get__}  # type: ignore[attr-defined]
ADDITIONS = _functions("add add_ __add__ __radd__ __iadd__")
DIVISIONS = _functions("div div_ divide true_divide __truediv__ __itruediv__ __div__ __idiv__")
_WRITES = _functions("__setitem__ __iadd__ __isub__ __imul__ __idiv__ __itruediv__ __ipow__")
_LITERALS = _functions("new_zeros new_ones new_full new_tensor")
# A formula's inputs travel to the host in every update.
LARGEST_INPUT = 2**20
_LARGEST_KEPT = 1024


@dataclass(frozen=True)
class Hole:
    """In an operation's arguments: the place of one of its inputs, or of the device."""

    is_device: bool = False


OPERAND, DEVICE = Hole(), Hole(is_device=True)


@dataclass(slots=True, eq=False)
class Node:
    """A value in a trace: an operation on other nodes, a reduction of tensors that were not traced, or both."""

    value: Any
    function: Callable[..., Any] | None = None
    # The positional and the keyword arguments, with a hole for each of `operands`.
    arguments: tuple[Any, ...] = ()
    operands: tuple["Node", ...] = ()
    has_gradient: bool = False
    # For a reduction: the number of elements that went in, whether it adds them, and what a mean divides by.
    items: int | None = None
    is_sum: bool = False
    count: Any = None
    mixes: bool = False
    # Whether it was made from Python numbers, and whether it came with the batch's target.
    is_literal: bool = False
    is_given: bool = False


def same(value: Any) -> Any:
    """Stands for a cast, which would only round a formula that is evaluated in a wider type."""
    return value


def copied(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) else torch.tensor(value)


def writes(function: Any) -> bool:
    name = function.__name__
    return function in _WRITES or (name.endswith("_") and not name.endswith("__"))


class Trace(TorchFunctionMode):
    """One batch's loss. `y` is its target, as it was counted."""

    def __init__(self, y: Any, samples: int, stand_in: int | None = None) -> None:
        super().__init__()
        self.y, self.samples = y, samples
        self.terms: dict[str, Node] = {}
        # The nodes that an `if` has tested, and the answers.
        self.tests: list[Node] = []
        self.answers: list[bool] = []
        # Python may also branch on a size or a number. These are the reads, counted in order, that gave a zero.
        self.reads, self.zero_reads = 0, set[int]()
        self.reads_a_statistic = self.reads_items = False
        # What Python is given in place of each statistic, to find what it does with them, and the sizes of all results.
        self._stand_in, self.sizes = stand_in, list[int]()
        self.is_on = False
        # By the id of their value: the nodes that follow from a reduction, and other single numbers.
        self._reduced: dict[int, tuple[Any, Node]] = {}
        self._numbers: dict[int, tuple[Any, Node]] = {}
        self._given: set[int] = set()
        # What `arange` gave, which holds no data. MONAI reads its axes from one.
        self._ranges: dict[int, Tensor] = {}
        self._operations: set[Any] = set()
        self._while_on = ExitStack()

    def switch(self, on: bool) -> None:
        """While it is off, it leaves torch's stack of modes, so that layers run at full speed and stay compiled."""
        if on == self.is_on:
            return
        if on:
            self._while_on.close()
            self._while_on.enter_context(eager.forced())
            super().__enter__()
            self._while_on.callback(super().__exit__, None, None, None)
        # If the model has entered a mode of its own, ours must stay beneath it.
        elif torch_internals.innermost_function_mode() is self:
            self._while_on.close()
        self.is_on = on

    def __enter__(self) -> "Trace":
        self.switch(True)
        return self

    def __exit__(self, *_: object) -> None:
        self.is_on = False
        self._while_on.close()

    def of(self, loss_fn: Callable[[Any, Any], Any], y_pred: Any, y: Any) -> dict[str, Tensor]:
        """Call the loss, and return its terms."""
        # A number in the target may differ from batch to batch.
        self._given = set() if type(y) is Tensor else set(map(id, nested.leaves(y, in_objects=True)))
        with self:
            terms = with_total(loss_fn(y_pred, y))
        self.terms = {name: self.node_of(term) for name, term in terms.items()}
        return terms

    @functools.cached_property
    def blanks(self) -> tuple[str | None, ...]:
        """For each tensor of the target, the one value that fills it, as in a batch that is all padding."""
        flat = (t.flatten() for t in nested.tensors(self.y) if t.layout == torch.strided and not t.is_nested)
        return tuple(repr(t[0].item()) if len(t) and ((t == t[0]) | t.isnan()).all() else None for t in flat)

    def continued(self) -> "Trace":
        """A copy for one of several losses that go on from the same forward pass."""
        other = Trace(self.y, self.samples)
        vars(other).update(
            {key: copy.copy(value) for key, value in vars(self).items() if key not in ("y", "_while_on")}
        )
        return other

    def release(self, keeps_target: bool) -> None:
        """Let go of the graph, and of all that a formula will not read."""
        if all(tensor.is_cpu for tensor in nested.tensors(self.y)):
            self.blanks  # noqa: B018 (It is kept for when the target is gone.)
        waiting, seen = [*self.terms.values(), *self.tests], set()
        while waiting:
            if (node := waiting.pop()) not in seen:
                seen.add(node)
                waiting += node.operands
                if isinstance(node.value, Tensor):
                    is_small = node.value.numel() <= _LARGEST_KEPT or node.items is not None
                    node.value = node.value.detach().clone() if is_small or not node.operands else None
        self._reduced, self._numbers, self._ranges, self.y = {}, {}, {}, self.y if keeps_target else None

    def path(self, has_loop: bool = False) -> tuple[Any, ...]:
        """Equal for two calls that took the same way through the code. In a loop, each sample takes its own."""
        names = tuple(sorted({function.__name__ for function in self._operations}))
        if has_loop:
            return names, tuple(sorted(set(self.answers))), bool(self.zero_reads)
        return names, tuple(self.answers), tuple(sorted(self.zero_reads))

    def node_of(self, value: Any) -> Node:
        if found := self._reduced.get(id(value)) or self._numbers.get(id(value)):
            return found[1]
        is_given = id(value) in self._given
        if isinstance(value, Tensor) and type(value) is not Tensor and value.numel() <= LARGEST_INPUT:
            value = value.clone()  # A sharded weight is whole only now.
        return Node(value, is_literal=not isinstance(value, Tensor), is_given=is_given)

    def relink(self, earlier: Any, later: Any) -> None:
        """`later` is a backend's copy of `earlier`."""
        for table in (self._reduced, self._numbers):
            if id(earlier) in table:
                table[id(later)] = later, table[id(earlier)][1]

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self.is_on or function is torch.autograd.grad:
            return function(*args, **kwargs or {})
        result = self._follow(function, args, kwargs or {})
        if self._stand_in is not None and isinstance(result, Tensor):
            self.sizes.append(result.numel())
        return result

    def _follow(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if function in _ARRAY_READS and args[0].ndim and id(args[0]) not in self._ranges:
            self.reads_items = True
        if function in _NAN_MEANS and args:
            return self._nanmean(args, kwargs)
        if function in _SIZES:
            return self._note_read(function(*args, **kwargs))
        if self._reduced and (self._follows(args) or self._follows(kwargs.values())):
            return self._operation(function, args, kwargs, self._reduced)
        if function in _WRITES and not args[0].ndim:
            return self._operation(function, args, kwargs, self._numbers)
        result = function(*args, **kwargs)
        if function in _WATCHED or (isinstance(result, Tensor) and not result.ndim):
            self._note_start(function, args, kwargs, result)
        elif function is Tensor.__bool__:
            self.tests.append(self.node_of(args[0]))
            self.answers.append(result)
        elif function in _READS:
            self._note_read(result)
        elif function is torch.arange:
            self._ranges[id(result)] = result
        return result

    def _nanmean(self, args: Any, kwargs: dict[str, Any]) -> Any:
        """In its parts, since the mean of only NaN has a NaN gradient, and its sum has none."""

        def traced(function: Any, *operands: Any, **settings: Any) -> Any:
            return self.__torch_function__(function, (), operands, settings)

        is_number = traced(torch.eq, args[0], args[0])
        count = traced(torch.sum, is_number, *args[1:], **(kwargs | {"dtype": torch.int64}))
        return traced(torch.div, traced(torch.nansum, *args, **kwargs), count)

    def _follows(self, values: Iterable[Any]) -> bool:
        return any(id(v) in self._reduced or (type(v) in (list, tuple) and self._follows(v)) for v in values)

    def _note_read(self, result: Any) -> Any:
        if result == 0 if isinstance(result, (int, float)) else (type(result) is torch.Size and 0 in result):
            self.zero_reads.add(self.reads)
        self.reads += 1
        return result

    def _note_start(self, function: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        """For an operation on tensors that were not traced."""
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        if not tensors or function in _LITERALS:
            self._numbers[id(result)] = result, Node(result, is_literal=True)
        elif not any(tensor.ndim for tensor in tensors) and isinstance(result, Tensor):
            self._numbers[id(result)] = result, (node := self._node(function, args, kwargs, result))
            if function in _SUMS or function in _MEANS:  # `squeeze` leaves a batch of one sample no axis.
                node.is_sum, node.items, node.count = True, 1, 1 if function in _MEANS else None
            elif function in _LOSSES:
                _mark_reduction(node, function, tensors[0], args, kwargs)
        elif function not in (Tensor.__getitem__, Tensor.squeeze, torch.squeeze):
            for tensor in result if isinstance(result, tuple) else [result]:
                if _mark_reduction(node := Node(tensor), function, tensors[0], args, kwargs):
                    self._reduced[id(tensor)] = tensor, node
                    self._operations.add(function)

    def _operation(self, function: Any, args: Any, kwargs: dict[str, Any], table: dict[int, tuple[Any, Node]]) -> Any:
        if is_written := writes(function) and isinstance(args[0], Tensor):
            # Earlier operations need the value as it was.
            before = self.node_of(args[0])
            before.value = args[0].clone()
            table[id(args[0])] = args[0], before
        result = function(*args, **kwargs)
        if function is Tensor.__bool__:
            self.tests.append(self.node_of(args[0]))
            self.answers.append(result)
            return result
        if function in _READS:
            self.reads_a_statistic = True
            if self._stand_in is not None and type(result) in (int, float):
                result = type(result)(self._stand_in)
            self._note_read(result)
        # A float keeps its identity on its way through Python. Small integers are shared, and do not.
        value = args[0] if is_written else result
        if isinstance(value, Tensor) or (type(value) is float and function in _COPIES):
            if not (function in _CASTS and value is args[0]):
                table[id(value)] = value, self._node(function, args, kwargs, value)
        elif isinstance(value, tuple) and any(isinstance(item, Tensor) for item in value):
            whole = self._node(function, args, kwargs, value)
            for index, item in enumerate(value):
                arguments = ((OPERAND, index), ())
                table[id(item)] = item, Node(item, operator.getitem, arguments, (whole,), item.requires_grad)
        return result

    def _node(self, function: Any, args: Any, kwargs: dict[str, Any], value: Any) -> Node:
        if (
            function in _CASTS
            and isinstance(value, Tensor)
            and value.is_floating_point()
            and args[0].dtype.itemsize > 1
        ):
            function, args, kwargs = same, args[:1], {}
        elif function in _COPIES and not isinstance(args[0], (list, tuple)):
            function, args, kwargs = copied, args[:1], {}
        else:
            self._operations.add(function)
        operands: list[Node] = []
        arguments = self._with_holes((args, tuple(kwargs.items())), operands)
        node = Node(value, function, arguments, tuple(operands), getattr(value, "requires_grad", False))
        if isinstance(value, tuple):
            node.has_gradient = True
        if args and isinstance(args[0], Tensor) and args[0].ndim and function is not Tensor.__getitem__:
            _mark_reduction(node, function, args[0], args, kwargs)
        return node

    def _with_holes(self, value: Any, operands: list[Node]) -> Any:
        if type(value) in (list, tuple):
            return tuple(self._with_holes(item, operands) for item in value)
        if isinstance(value, Tensor) or type(value) in (int, float):
            operands.append(self.node_of(value))
            return OPERAND
        return DEVICE if isinstance(value, torch.device) else value


def _mark_reduction(node: Node, function: Any, first: Tensor, args: Any, kwargs: dict[str, Any]) -> bool:
    """If the operation reduces or orders the first axis of `first`, say in `node` how."""
    dim = kwargs.get("dim", kwargs.get("axis"))
    if function in _SUMS or function in _MEANS:
        dim = args[1] if len(args) > 1 else dim
        axes = [dim] if isinstance(dim, int) else dim or range(first.ndim)
        if not any(axis % first.ndim == 0 for axis in axes):
            return False
        node.is_sum = True
        if function in _MEANS:
            node.count = math.prod(first.shape[axis] for axis in axes)
    elif function in _MIXERS:
        node.mixes = first.ndim == 1 or dim == 0 or function in (torch.unique, Tensor.unique)
        if not node.mixes:
            return False
    elif function in _HISTOGRAMS:
        node.is_sum = True
    elif not isinstance(node.value, Tensor) or node.value.ndim:
        return False
    elif function in _LOSSES and kwargs.get("size_average") is kwargs.get("reduce") is None:
        node.is_sum = True
        if kwargs["reduction"] not in ("sum", "none"):
            node.count = _count_of_a_loss(function, first, args[1], kwargs)
    node.items = first.numel()
    return True


def _count_of_a_loss(function: Any, scores: Tensor, target: Tensor, settings: dict[str, Any]) -> Any:
    """torch.nn.functional hands a mode its tensors by position, and its settings by name."""
    weight = settings.get("weight")
    if function in _CLASS_LOSSES and not target.is_floating_point():
        counted = target != settings["ignore_index"]
        if weight is None:
            return counted.sum()
        return (weight.detach().to(target.device, non_blocking=True)[target.long() * counted] * counted).sum()
    if function in _CLASS_LOSSES:
        return target.numel() // target.shape[min(1, target.ndim - 1)]
    if function is F.ctc_loss:
        return scores.shape[1] if scores.ndim == 3 else 1
    if function in _ROW_LOSSES or settings["reduction"] == "batchmean":
        return len(scores) if scores.ndim > (function in _ROW_LOSSES) else 1
    if weight is not None and function in (F.mse_loss, F.l1_loss):
        return weight.detach().sum()
    return scores.numel() if scores.shape == target.shape else torch.broadcast_tensors(scores, target)[0].numel()
