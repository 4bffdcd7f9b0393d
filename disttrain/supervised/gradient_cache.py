"""The reduction for a loss that needs all outputs at once, by gradient caching (Gao et al., 2021).

Each batch first runs forward without a graph. The real passes follow: the first of them computes the loss on all
ranks' outputs, and its backward pass leaves the gradient of each later batch's outputs. Those batches then start
their own backward passes from that. A rank with one batch needs no first pass.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from disttrain import graphs, nested
from disttrain.compat import torch_internals
from disttrain.data import MicroBatch, Window
from disttrain.engine import Loop
from disttrain.events import Events
from disttrain.losses import global_checks
from disttrain.losses.joining import CannotJoin, Joining, join
from disttrain.losses.terms import TOTAL
from disttrain.models.snapshot import Snapshot
from disttrain.runtime import comm, rng
from disttrain.runtime.checks import Checks
from disttrain.runtime.comm import gather_nested
from disttrain.runtime.devices import read_together
from disttrain.supervised.dry_run import with_copies
from disttrain.supervised.reduction import LossContext, MeanLoss, Outcome

NOT_REPEATED = (
    "Each batch runs forward twice for this loss, but the two passes differ, so the update would be wrong. The model "
    "draws from a source of its own, or keeps state outside its modules, or a handler edits y_pred. Draw from torch's "
    "global generator, keep state in a module, and edit in model_transform; or use no accumulation."
)
_NOT_ONE_VALUE = (
    "The loss gets {path} once for all batches, since it has no row per sample, but it differs between them. Return "
    "one value per sample instead, and take their mean in the loss."
)
_SEES_PADDING = "the loss depends on the padding or on the order that joining them needs"
_LEAST_WEIGHT = 2.0**-10


class _Batch(NamedTuple):
    position: int
    samples: int
    y_pred: Any
    y: Any
    places: list[int] | None


class JoinedLoss(MeanLoss):
    """Every batch's loss has the value of the global one, and the gradient that its weight makes right.

    Without a `joining`, the script has asked for this reduction. With `looks`, it checks what the loss reads.
    """

    joins = True

    def __init__(
        self, context: LossContext, joining: Joining | None, checks: Checks, looks: bool, tolerance: float
    ) -> None:
        super().__init__(context)
        self._joining, self._checks, self._tolerance = joining, checks, tolerance
        self._looks = looks and checks.is_on("loss")

    def first_pass(self, loop: Loop, window: Window) -> Outcome:
        self._seed, self._length = loop.seeds.of_event(loop.state, Events.LOSS_COMPUTED), len(window.local_batches)
        # By index in the window, this rank's real batches after the first pass.
        self._batches: dict[int, _Batch] = {}
        # Errors on the device, each with the message that it deserves if it is too large.
        self._errors: list[tuple[Tensor, str]] = []
        self._is_used: list[bool] = []
        self._looks &= window.global_batches > 1
        self._problem: str | None = None
        self._has_failed = False
        # The positions of two batches, of different shapes if there are any.
        self._unlike: list[int] = []
        if self._length > 1:
            self._run_dry(loop, window, window.local_batches, self._cache)
        return Outcome()

    def _cache(self, waiting: MicroBatch) -> None:
        micro = self.forward(waiting)
        if not micro.is_filler:
            # A view, such as a sequence's first token, would keep all of its tensor in memory.
            y_pred = nested.map_all_tensors(_as_leaf, micro.y_pred)
            self._batches[len(self._batches)] = _Batch(micro.position, micro.samples, y_pred, micro.y, micro.places)

    def forward(self, micro: MicroBatch) -> MicroBatch:
        return super().forward(with_copies(micro, self.backend.device))

    def terms(self, index: int, micro: MicroBatch) -> dict[str, Tensor]:
        outputs = nested.all_tensors(micro.y_pred)
        cached = nested.all_tensors(self._batches[index].y_pred) if index in self._batches else None
        if cached is not None and self._checks.is_on("second_pass"):
            self._errors.append((_distance(outputs, cached), NOT_REPEATED))
        if not micro.is_filler:
            # A batch without labels may still be compared with the others.
            micro.weight = micro.weight or _LEAST_WEIGHT
        if index == 0:
            try:
                return self._of_all_batches(micro)
            except CannotJoin as error:
                if self._joining is None:
                    raise
                # All ranks have the same shapes before them, and finish the window so that it can run another way.
                self._problem, self._has_failed = str(error), True
        if self._has_failed:
            return {TOTAL: torch.zeros(())}
        gradients: list[Tensor | None]
        if cached is None:
            gradients = self._zeros_for(outputs)
        else:
            # The first backward pass was scaled by the backend and by its weight.
            gradients = [None if leaf.grad is None else leaf.grad / (self._scale * micro.weight) for leaf in cached]
            del self._batches[index]
        return self._values | {TOTAL: _with_gradients(self._values[TOTAL], outputs, gradients)}

    def _weighted(self, micro: MicroBatch) -> tuple[Tensor, float]:
        return micro.loss, 0.0 if self._has_failed else micro.weight

    def _of_all_batches(self, micro: MicroBatch) -> dict[str, Tensor]:
        own = [batch for index, batch in self._batches.items() if index]
        if not micro.is_filler:
            own.insert(0, _Batch(micro.position, micro.samples, micro.y_pred, micro.y, micro.places))
        everyone = gather_nested("join the global batch", [tuple(batch) for batch in own], self.backend.device)
        # Each rank with a batch adds an equal share of the gradient of what the loss reads beside the outputs.
        sharers = sum(1 for batches in everyone if batches)
        if own:
            steeper = nested.map_all_tensors(lambda tensor: _scaled_gradient(tensor, sharers), micro.y_pred)
            own[0] = own[0]._replace(y_pred=steeper)
        others = [
            _Batch(*batch) for rank, batches in enumerate(everyone) if rank != comm.world.rank for batch in batches
        ]
        if not own:
            # A filler's passes must reach the parameters that real ones reach, which only a graph can tell.
            others[0] = others[0]._replace(y_pred=nested.map_all_tensors(_as_leaf, others[0].y_pred))
        first_of_loss = torch_internals.next_operation_number()
        terms = self._loss_of(sorted(own + others, key=lambda batch: batch.position), micro)
        loss = terms[TOTAL]
        if self._looks and own and not self._problem:
            outputs = nested.all_tensors(own[0].y_pred)
            self._problem = global_checks.stray_activation(loss, outputs, micro.samples, first_of_loss)
        self._values = {name: term.detach() for name, term in terms.items()}
        if len(own) < self._length:
            self._is_used = _are_behind(loss, nested.all_tensors((own or others)[0].y_pred))
        if not own:
            outputs = nested.all_tensors(micro.y_pred)
            return terms | {TOTAL: loss + _with_gradients(torch.zeros_like(loss), outputs, self._zeros_for(outputs))}
        if loss.requires_grad:
            loss.register_hook(self._note_scale)
        return terms | {TOTAL: _scaled_gradient(loss, 1 / (micro.weight * sharers))}

    def _loss_of(self, batches: list[_Batch], micro: MicroBatch) -> dict[str, Tensor]:
        pairs, samples = [(batch.y_pred, batch.y) for batch in batches], [batch.samples for batch in batches]
        shapes = {batch.position: [t.shape[1:] for t in nested.all_tensors(batch.y_pred)] for batch in batches}
        self._unlike = [batches[0].position, *(p for p in shapes if shapes[p] != shapes[batches[0].position])][:2]
        if len(self._unlike) < 2:
            self._unlike = [batch.position for batch in batches[-2:]]
        (y_pred, y), joiner = join(pairs, samples, self._joining, _places_in(batches))
        if self._looks and self._joining is None:
            self._problem = global_checks.shared_rows([row for row in joiner.rows if row[0].startswith("y_pred")])
        for path, values in joiner.single_values:
            if self._joining is None or path not in self._joining.unused:
                stacked = torch.stack([value.to(self.backend.device) for value in values])
                error = _distance([stacked], [stacked[:1].expand_as(stacked)])
                self._errors.append((error, _NOT_ONE_VALUE.format(path=path)))
        varied = None
        if self._joining is not None and self._joining.is_checked:
            snapshot = Snapshot(self.examiner.changing)
            with torch.no_grad():
                pair, _ = join(pairs, samples, self._joining, _places_in(batches), varied=True)
                try:
                    varied = self._call(micro, *nested.map_all_tensors(Tensor.clone, pair))
                except (RuntimeError, IndexError, ValueError) as error:
                    raise CannotJoin(f"{_SEES_PADDING}: {error}") from error
            snapshot.restore()
        terms = self._call(micro, y_pred, y)
        if varied is not None:
            for name in sorted(terms.keys() & varied.keys()):
                # A logged term, such as a mean margin, may be near zero by cancellation.
                distance = _distance([varied[name]], [terms[name]], least_norm=1e-30 if name == TOTAL else 0.1)
                self._errors.append((distance, _SEES_PADDING))
        return terms

    def _call(self, micro: MicroBatch, y_pred: Any, y: Any) -> dict[str, Tensor]:
        # The loss may draw, for example negatives, and must draw the same on every rank and layout.
        rng.seed_all(self._seed, self.backend.device)
        with self.side_effects.norms.apart():
            return self.objective.terms(self.backend, dataclasses.replace(micro, y_pred=y_pred, y=y))

    def _note_scale(self, gradient: Tensor) -> None:
        self._scale = gradient.detach()

    def _zeros_for(self, outputs: list[Tensor]) -> list[Tensor | None]:
        is_used = self._is_used if len(self._is_used) == len(outputs) else [True] * len(outputs)
        return [torch.zeros_like(output) if used else None for output, used in zip(outputs, is_used, strict=True)]

    def settle(self, read: Sequence[np.ndarray]) -> Outcome:
        errors, self._errors, self._batches = self._errors, [], {}
        found = zip(read_together([error for error, _ in errors]), (message for _, message in errors), strict=True)
        # NaN is no difference. It is left to the guard, which names its cause.
        problem = next((message for error, message in found if error > self._tolerance), self._problem)
        if problem := next(filter(None, comm.gather_objects("compare the two passes", problem)), None):
            # Other batches may show how to pad them.
            return Outcome(None, suspects=self._unlike, problem=problem)
        return Outcome()


def _places_in(batches: list[_Batch]) -> list[int] | None:
    """Under `balanced`, where each row stands in the data's order."""
    return None if batches[0].places is None else [place for batch in batches for place in batch.places or ()]


def _can_have_gradient(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _as_leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_(_can_have_gradient(tensor))


def _are_behind(loss: Tensor, tensors: list[Tensor]) -> list[bool]:
    behind = graphs.readers(loss)
    return [tensor.requires_grad and get_gradient_edge(tensor).node in behind for tensor in tensors]


@torch.no_grad()
def _distance(found: list[Tensor], expected: list[Tensor], least_norm: float = 1e-30) -> Tensor:
    """The largest relative one between two lists of tensors. Equal infinities, as of a mask, count as zeros."""
    if [tensor.shape for tensor in found] != [tensor.shape for tensor in expected]:
        return torch.tensor(math.inf)
    errors = []
    for first, second in zip(found, expected, strict=True):
        first, second = (
            t.to(torch.promote_types(t.dtype, torch.float32)).nan_to_num(math.nan, 0, 0) for t in (first, second)
        )
        errors.append(((first - second).norm() / second.norm().clamp(min=least_norm)).float())
    return torch.stack([error.to(errors[0].device) for error in errors]).max() if errors else torch.tensor(0.0)


class _ScaledGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, factor: float) -> Tensor:
        context.factor = factor
        return tensor.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * context.factor, None


def _scaled_gradient(tensor: Tensor, factor: float) -> Tensor:
    return _ScaledGradient.apply(tensor, factor) if tensor.requires_grad else tensor


def _with_gradients(value: Tensor, outputs: list[Tensor], gradients: list[Tensor | None]) -> Tensor:
    """`value`, as if it had these gradients. If the outputs are not those of the first pass, the guard will raise."""
    if len(outputs) != len(gradients):
        gradients = [torch.zeros_like(output) for output in outputs]
    pairs = [
        (output, gradient if gradient.shape == output.shape else torch.zeros_like(output))
        for output, gradient in zip(outputs, gradients, strict=True)
        if gradient is not None and output.requires_grad
    ]
    return graphs.with_gradients(value, [output for output, _ in pairs], [gradient for _, gradient in pairs])
