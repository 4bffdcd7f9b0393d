"""The loss of a whole window: how its batches combine, and its value and gradient norm over all ranks."""

import math

from torch import Tensor

from disttrain.backends import Parameters
from disttrain.data import BatchIterator, MicroBatch, Window
from disttrain.engine import Loop
from disttrain.losses.model_loss import model_loss
from disttrain.losses.tracing import Trace
from disttrain.models.snapshot import Snapshot
from disttrain.runtime.checks import Checks
from disttrain.shards.norms import fused_multiply_
from disttrain.supervised.examiner import Examiner
from disttrain.supervised.loss_totals import LossAccumulator, Totals
from disttrain.supervised.objective import Objective
from disttrain.supervised.reduction import LossContext, MeanLoss, Outcome
from disttrain.supervised.router import Router
from disttrain.supervised.side_effects import SideEffects


class WindowLoss:
    """Per update: `choose_reduction`, `begin_window`, `add` for each batch, `finish` and `measure`, on all ranks."""

    # Of the latest update.
    totals: Totals

    def __init__(
        self, parameters: Parameters, objective: Objective, side_effects: SideEffects, checks: Checks, norm_type: float
    ) -> None:
        self._parameters, self._objective, self._side_effects = parameters, objective, side_effects
        is_own = objective.loss_fn is model_loss
        self.examiner = Examiner(parameters.backend, objective.adapter, objective.loss_fn, self._trace, is_own)
        self.router = Router(LossContext(parameters, objective, side_effects, self.examiner), checks)
        self._losses = LossAccumulator(parameters, side_effects, norm_type)
        # The terms that have had a gradient on this rank.
        self._trained_terms: set[str] = set()
        self._outcome = Outcome()

    @property
    def reduction(self) -> MeanLoss:
        return self.router.reduction

    @property
    def factor(self) -> float:
        """What the gradient was multiplied by, after the last backward pass."""
        assert self._outcome.factor is not None
        return self._outcome.factor

    def _trace(self, micro: MicroBatch, trace: Trace) -> dict[str, Tensor]:
        return self._objective.terms(self._parameters.backend, micro, trace)

    def follow_data(self, iterator: BatchIterator) -> None:
        self.examiner.iterator = iterator
        self.router.forget()

    def choose_reduction(self, loop: Loop, window: Window) -> None:
        self.router.choose(loop, window)

    def begin_window(self) -> None:
        reduction = self.reduction
        self._side_effects.begin_window(reduction.joins)
        self._losses.clear(self._objective.counter.adds_up and not reduction.joins)
        self._before = Snapshot(self.examiner.changing if reduction.settles or reduction.joins else ())

    def add(self, index: int, terms: dict[str, Tensor], micro: MicroBatch) -> None:
        """Count a batch's terms. A handler may have replaced its loss."""
        for name, term in terms.items():
            if term.requires_grad:
                self._trained_terms.add(name)
        if micro.weight:
            self._losses.add(index, terms | {"loss": micro.loss}, micro)

    def finish(self, loop: Loop, window: Window) -> bool:
        """Make the gradient that of the whole window. Returns False if the window must run again for that."""
        reduction = self.reduction
        # Only `SummedLoss` settles. The norm is read now too, so that an update waits for the device only once.
        early = self._read_early = self._losses.finish(None, reduction.to_read()) if reduction.settles else None
        outcome = reduction.settle(early.others if early else ())
        if outcome.factor is None:
            self._side_effects.discard(overflow=False)
            self._before.restore()
            reduction.undo()
            self._parameters.clear_gradients()
            self._objective.weigh(window)
            self.router.try_again(loop, window, outcome)
            return False
        self.router.accept(window, self._trained_terms)
        self._outcome = outcome
        if early is not None and outcome.factor != 1:
            gradients = [shard.data for shard in self._parameters.gradients() if shard.data is not None]
            fused_multiply_(gradients, outcome.factor)
            early.grad_norm *= abs(outcome.factor)
        return True

    def measure(self, known_norm: Tensor | None) -> Totals:
        """The loss, its terms and the gradient's norm. `known_norm` is the one that clipping has found."""
        totals = early = self._read_early
        if totals is None or self._outcome.may_be_edited:
            totals = self._losses.finish(known_norm)
            # A handler that only looks must not change the rounding.
            if early is not None and math.isclose(totals.grad_norm, early.grad_norm, rel_tol=1e-6):
                totals.grad_norm = early.grad_norm
        totals.terms |= self._outcome.terms
        self.totals = totals
        return totals
