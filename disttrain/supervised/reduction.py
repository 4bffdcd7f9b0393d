"""How the losses of a window's batches combine to the loss of all its samples."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from disttrain import graphs, nested
from disttrain.backends import Parameters
from disttrain.data import MicroBatch, Window
from disttrain.engine import Loop
from disttrain.errors import ConfigurationError
from disttrain.supervised.examiner import Examiner
from disttrain.supervised.objective import Objective
from disttrain.supervised.side_effects import SideEffects

NO_GRADIENT = "The loss has no gradient. Compute it from the model's output, without detaching."


@dataclass(slots=True)
class Outcome:
    """What a window's passes came to. It is the same on all ranks."""

    # What the gradient must be multiplied by. None if it is of no use, and the window must run again.
    factor: float | None = 1.0
    # The terms that the batches' weighted mean would get wrong.
    terms: dict[str, float] = field(default_factory=dict)
    # The positions of the batches that did not fit the plan, or else the reason.
    suspects: Sequence[int] = ()
    problem: str | None = None
    # Whether some rank has a handler that may edit the gradient, after it was measured for `settle`.
    may_be_edited: bool = False


@dataclass
class LossContext:
    """What the reductions of one trainer work with."""

    parameters: Parameters
    objective: Objective
    side_effects: SideEffects
    examiner: Examiner


class MeanLoss:
    """Each batch's loss is a mean, and weighs as much as its count. The other reductions extend this one."""

    # Whether each rank's loss sees all batches, and whether the gradient is right only once `settle` has read it.
    joins = settles = False

    def __init__(self, context: LossContext) -> None:
        self.parameters, self.backend, self.objective = (
            context.parameters,
            context.parameters.backend,
            context.objective,
        )
        self.side_effects, self.examiner = context.side_effects, context.examiner

    def first_pass(self, loop: Loop, window: Window) -> Outcome:
        """Find what must be known before the first backward pass."""
        return Outcome()

    def forward(self, micro: MicroBatch) -> MicroBatch:
        """Return a copy of `micro` on the device, with `y_pred`."""
        return self.objective.adapter.predict(self.backend, micro)

    def terms(self, index: int, micro: MicroBatch) -> dict[str, Tensor]:
        return self.objective.terms(self.backend, micro)

    def _weighted(self, micro: MicroBatch) -> tuple[Tensor, float]:
        return micro.loss, micro.weight

    def for_backward(self, micro: MicroBatch) -> tuple[Tensor, float]:
        """The loss to differentiate and its weight, once the handlers have seen the batch."""
        loss, weight = self._weighted(micro)
        if weight and loss.requires_grad:
            return loss, weight
        if weight and micro.count:
            raise ConfigurationError(NO_GRADIENT)
        # A batch without weight still runs its backward pass, since the other ranks wait in its collectives.
        if not loss.requires_grad:
            if not (sums := [output.sum() for output in nested.tensors(micro.y_pred) if output.requires_grad]):
                raise ConfigurationError(NO_GRADIENT)
            loss = sum(sums[1:], sums[0])
        # A real batch without targets still feeds synchronised BatchNorm, so finite gradients must pass through it.
        graphs.silence(loss, keeps_finite=bool(self.side_effects.norms.modules) and not micro.is_filler)
        return loss, 0.0

    def to_read(self) -> list[Tensor]:
        """The tensors whose values `settle` needs."""
        return []

    def settle(self, read: Sequence[np.ndarray]) -> Outcome:
        """Judge the gradient, after the last backward pass."""
        return Outcome()

    def undo(self) -> None:
        """Before the window runs again: take back what its passes did beyond the model and the loss."""

    def _run_dry(
        self, loop: Loop, window: Window, batches: Sequence[MicroBatch], work: Callable[[MicroBatch], None]
    ) -> None:
        """Have `work` run these batches without gradients, with the seeds of their real passes."""
        examiner, looks_at_all = self.examiner, self.side_effects.is_first_update
        with (
            self.side_effects.first_pass(self.joins),
            examiner.dry_run(None if looks_at_all else examiner.changing) as snapshot,
        ):
            for micro in batches:
                loop.seeds.seed_batch(loop.state, micro, window)
                with self.side_effects.around(micro):
                    work(micro)
            if looks_at_all:
                examiner.note_changes(snapshot.changed())
