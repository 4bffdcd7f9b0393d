"""Compares the loss of real outputs with the weighted losses of two parts of them.

Gradients are compared too: in a new model all samples have about the same loss, so wrong weights hardly change it.
"""

import math
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from disttrain import nested
from disttrain.data.counting import TargetCounter
from disttrain.losses.copies import copy_of
from disttrain.losses.parts import Layout, Outputs, has_a_row_per_sample, joined, layouts_of
from disttrain.losses.terms import TOTAL, with_total
from disttrain.runtime import comm, rng
from disttrain.runtime.placement import MovingOperands
from disttrain.runtime.user_collectives import CollectiveRefused, refusing_collectives

# Outputs with more elements than this are probed on their first few samples, and not kept for the next batch.
_BUDGET = 2**22
_TOLERANCE = 1e-3
# A loss that is slow to copy or to compute is probed on fewer batches.
_MOST_SECONDS = 10

_WRONG_COUNT = (
    "loss_fn does not average over the items that are counted ({counted}), so batches get the wrong weights. It may "
    "hide an ignore_index, a mask or class weights. Pass count_fn=lambda y: ..., which returns the loss's denominator. "
    "A mask must then be a part of y: make it in prepare_batch."
)
_SUM = (
    "loss_fn returns a sum, but is taken for a mean, so the result depends on the size of a batch. Return the mean, "
    'or say that it is a sum: loss_fn.reduction = "sum".'
)
_COUPLED = (
    "The loss of a batch is not the weighted mean of its parts' losses, so several batches do not add up to one large "
    "one. Either loss_fn compares samples, as a contrastive or a batch Dice loss does: pass "
    "disttrain.global_loss(loss_fn), around the whole loss. Or its terms have different denominators: return a dict of "
    "the terms, and one of their counts from count_fn=."
)
_STATEFUL = (
    "loss_fn gives another result each time that it is called, so it depends on the number of batches per update. "
    "Change its state from a handler, once per update."
)


@dataclass
class _Trial:
    """A batch and its two parts, all computed from `leaves`."""

    leaves: list[Tensor]
    whole: Outputs
    parts: tuple[Outputs, Outputs]


@dataclass
class _Result:
    loss: float
    # Flat, with respect to the trial's leaves.
    gradient: Tensor


class _UsesTheModel(Exception):
    pass


class LossProbe:
    """Works on copies, and swallows errors: a loss need not work on a part of a batch."""

    def __init__(self, loss_fn: Callable[[Any, Any], Any], counter: TargetCounter) -> None:
        self._loss_fn, self._counter = loss_fn, counter
        self._model: nn.Module | None = None
        self._previous: Outputs | None = None
        # What this rank has found.
        self.complaint: str | None = None
        # False while it has seen one sample at most, which leaves nothing to compare.
        self.has_seen_enough = False
        self._seconds = 0.0
        # A trial that stopped short of the loss's own collective.
        self._needs_all_ranks: _Trial | None = None
        # The term that is being judged. With one count for all, that is their total.
        self._term = TOTAL

    def examine(self, y_pred: Any, y: Any, samples: int, model: nn.Module | None) -> None:
        """Never communicates, so ranks may call it unequally often."""
        self._model = model
        if self.complaint is not None or self._seconds > _MOST_SECONDS:
            return
        self.has_seen_enough |= samples > 1 or self._previous is not None
        began = time.process_time()
        with suppress(Exception), self._apart(), refusing_collectives():
            outputs = Outputs(y_pred, y, samples).mapped(Tensor.detach)
            previous, self._previous = self._previous, None
            if outputs.numel() <= _BUDGET:
                self._previous = outputs.mapped(Tensor.clone)
            previous = previous if self._previous is not None else None
            counts = self._counts(outputs)
            for name in counts:
                if (complaint := self._judge_term(name, outputs, previous)) is not None:
                    self.complaint = complaint if name == TOTAL else f"For the term {name!r}: {complaint}"
                    break
        self._seconds += time.process_time() - began

    def _judge_term(self, name: str, outputs: Outputs, previous: Outputs | None) -> str | None:
        self._term = name
        complaint = self._judge_batch(outputs, previous)
        # A single number may be a term that the model has summed over the whole batch, which cannot be cut.
        if complaint is not None and any(not tensor.ndim for tensor in nested.tensors(outputs.y_pred)):
            return self._judge_batch(_without_terms(outputs), previous and _without_terms(previous))
        return complaint

    def examine_together(self) -> None:
        """Call on all ranks. A loss with a collective is probed only if every rank can do so, on equal shapes."""
        trial, self._needs_all_ranks = self._needs_all_ranks, None
        shapes = None
        if trial is not None and all(self._count(part) for part in trial.parts):
            shapes = [tuple(tensor.shape) for part in trial.parts for tensor in part.tensors()]
        everyone = comm.gather_objects("probe the loss", shapes)
        if trial is not None and shapes is not None and all(found == shapes for found in everyone):
            with suppress(Exception), self._apart(), rng.preserved(trial.leaves[0].device):
                # Ranks may disagree on the verdict, so none of them looks further into it.
                whole, parts = self._evaluate(trial.whole, trial), [self._evaluate(p, trial) for p in trial.parts]
                self.complaint = self.complaint or self._compare(trial, whole, parts)

    def forget_outputs(self) -> None:
        """Free the batch that was kept to be joined with the next."""
        self._previous = self._needs_all_ranks = None

    def _judge_batch(self, outputs: Outputs, previous: Outputs | None) -> str | None:
        complaint = self._judge_cuts(outputs)
        if complaint is None and previous is not None:
            return self._judge_join(previous, outputs)
        if complaint is None and outputs.samples == 1:
            # Twice the same sample still shows a sum.
            return _SUM if self._judge_join(outputs, outputs) == _SUM else None
        return complaint

    def _judge_cuts(self, outputs: Outputs) -> str | None:
        """Where it is unclear which axis holds the samples, one that agrees is enough."""
        complaints, tried = [], []
        for layout in layouts_of(outputs):
            trial = None
            try:
                trial = _cut_in_two(outputs, layout)
                if trial is None or (shapes := [t.shape for t in trial.parts[0].tensors()]) in tried:
                    continue
                tried.append(shapes)
                complaints.append(self._judge(trial))
            except CollectiveRefused:
                self._needs_all_ranks = trial
                raise
            except Exception:
                continue
            if complaints[-1] is None:
                return None
        return complaints[0] if complaints else None

    def _judge_join(self, first: Outputs, second: Outputs) -> str | None:
        """This reaches batches of one sample, packed targets, and batches whose samples are all alike."""
        complaints = []
        for how in ((False, False), (True, False), (False, True)):
            with suppress(Exception):
                if (complaint := self._judge(_join(first, second, *how))) is None:
                    return None
                # Targets may hold indices into their batch, which joining spoils. A batch joined to itself shows that.
                doubtful = [one for one in (first, second) if not has_a_row_per_sample(one, lists_are_rows=how[0])]
                if doubtful and complaint == _COUPLED:
                    continue  # So does any other order of the rows, such as all first views and then all second ones.
                if {self._judge(_join(one, one, *how)) for one in doubtful} <= {None, _SUM}:
                    complaints.append(complaint)
        return complaints[0] if complaints else None

    def _judge(self, trial: _Trial) -> str | None:
        if not self._count(trial.whole):
            return None
        with rng.preserved(trial.leaves[0].device):
            return self._judge_with_targets(trial)

    def _judge_with_targets(self, trial: _Trial) -> str | None:
        loss_fn = copy_of(self._loss_fn, self._model)
        whole, again = (self._evaluate(trial.whole, trial, loss_fn) for _ in range(2))
        if not math.isfinite(whole.loss):
            return None
        if not _agree(whole, again, trial):
            return _STATEFUL
        complaint = self._compare(trial, whole, [self._evaluate(part, trial) for part in trial.parts])
        # A loss that draws random numbers, such as sampled negatives, differs whatever it averages over.
        if complaint is not None and not _agree(whole, self._evaluate(trial.whole, trial, seed=1), trial):
            return None
        return complaint

    def _compare(self, trial: _Trial, whole: _Result, parts: list[_Result]) -> str | None:
        counts = [self._count(part) for part in trial.parts]
        weights = [1.0, 1.0] if self._counter.adds_up else [count / sum(counts) for count in counts]
        scale = max(abs(part.loss) for part in (whole, *parts) if math.isfinite(part.loss))
        if _agree(whole, _weighted(parts, weights), trial, scale):
            return None
        if _agree(whole, _weighted(parts, [1.0, 1.0]), trial, scale):
            return _SUM
        # The parts' gradients lie in different samples, so each one's true weight can be read off by itself.
        fitted = [float((whole.gradient @ p.gradient / (p.gradient @ p.gradient)).nan_to_num()) for p in parts]
        if math.isclose(sum(fitted), 1, rel_tol=1e-2) and _agree(whole, _weighted(parts, fitted), trial, scale):
            return _WRONG_COUNT.format(counted=self._counter.describe(trial.whole.y))
        return _COUPLED

    def _counts(self, outputs: Outputs) -> dict[str, float]:
        if self._counter.adds_up:
            return {TOTAL: 1.0}
        found = self._counter(nested.map_all_tensors(Tensor.cpu, outputs.y), outputs.samples)
        return found if isinstance(found, dict) else {TOTAL: found}

    def _count(self, outputs: Outputs) -> float:
        return self._counts(outputs).get(self._term, 0.0)

    def _evaluate(self, outputs: Outputs, trial: _Trial, loss_fn: Any = None, seed: int = 0) -> _Result:
        device = trial.leaves[0].device
        gradient = torch.zeros(sum(leaf.numel() for leaf in trial.leaves), device=device)
        if not self._count(outputs):
            return _Result(0.0, gradient)
        loss_fn = copy_of(self._loss_fn, self._model) if loss_fn is None else loss_fn
        # The loss gets copies, since it may write to its arguments.
        given = outputs.mapped(Tensor.clone)
        with nullcontext() if device.type == "cpu" else MovingOperands():
            rng.seed_all(seed, device)
            loss = with_total(loss_fn(given.y_pred, given.y))[self._term]
        if loss.requires_grad:
            pieces = torch.autograd.grad(loss.sum(), trial.leaves, retain_graph=True, materialize_grads=True)
            gradient = torch.cat([piece.reshape(-1).float() for piece in pieces])
        return _Result(loss.item(), gradient)

    @contextmanager
    def _apart(self) -> Iterator[None]:
        """The model may be sharded, and may have buffers, so a loss that calls one of its modules is not probed."""
        own = set() if self._model is None else set(map(id, self._model.modules()))

        def refuse(module: nn.Module, _: Any) -> None:
            if id(module) in own:
                raise _UsesTheModel

        with ExitStack() as stack:
            stack.enter_context(nn.modules.module.register_module_forward_pre_hook(refuse))
            stack.enter_context(torch.enable_grad())
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            if "torch._dynamo" in sys.modules:
                # A compiled loss would be compiled again for each new shape.
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            yield


def _without_terms(outputs: Outputs) -> Outputs:
    zeroed = Outputs(outputs.y_pred, None, 0).mapped(lambda tensor: tensor if tensor.ndim else torch.zeros_like(tensor))
    return Outputs(zeroed.y_pred, outputs.y, outputs.samples)


def _with_leaves(outputs: Outputs, leaves: list[Tensor]) -> Outputs:
    def as_leaf(tensor: Tensor) -> Tensor:
        if tensor.is_floating_point() and tensor.ndim:
            tensor = tensor.detach().requires_grad_()
            leaves.append(tensor)
        return tensor

    return Outputs(Outputs(outputs.y_pred, None, 0).mapped(as_leaf).y_pred, outputs.y, outputs.samples)


def _cut_in_two(outputs: Outputs, layout: Layout) -> _Trial | None:
    if layout.rows < 2:
        return None
    rows = min(layout.rows, max(2, layout.rows * _BUDGET // outputs.numel()))
    leaves: list[Tensor] = []
    whole = _with_leaves(layout.cut(outputs, 0, rows), leaves)
    within, middle = Layout(rows, layout.axes, layout.lists_are_rows), max(1, rows // 3)
    return _Trial(leaves, whole, (within.cut(whole, 0, middle), within.cut(whole, middle, rows)))


def _join(first: Outputs, second: Outputs, lists_are_rows: bool, any_axis: bool) -> _Trial:
    leaves: list[Tensor] = []
    parts = _with_leaves(first, leaves), _with_leaves(second, leaves)
    return _Trial(leaves, joined(*parts, lists_are_rows, any_axis), parts)


def _weighted(parts: list[_Result], weights: list[float]) -> _Result:
    total = _Result(0.0, torch.zeros_like(parts[0].gradient))
    for part, weight in zip(parts, weights, strict=True):
        if weight:
            total = _Result(total.loss + weight * part.loss, total.gradient + weight * part.gradient)
    return total


def _agree(first: _Result, second: _Result, trial: _Trial, scale: float = 0.0) -> bool:
    tolerance = max(_TOLERANCE, *(4 * torch.finfo(leaf.dtype).eps for leaf in trial.leaves))
    if not math.isclose(first.loss, second.loss, rel_tol=tolerance, abs_tol=tolerance * scale + 1e-6):
        return False
    size = float(first.gradient.norm())
    return not math.isfinite(size) or float((first.gradient - second.gradient).norm()) <= tolerance * size + 1e-7
