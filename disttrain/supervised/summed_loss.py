"""The reduction for a loss that is a formula on sums."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from disttrain import graphs
from disttrain.data import MicroBatch, Window
from disttrain.engine import Loop
from disttrain.events import PER_MICRO_BATCH, Events
from disttrain.losses.formula import Row, read_rows
from disttrain.losses.planning import Plan
from disttrain.losses.tally import Tally
from disttrain.losses.terms import TOTAL
from disttrain.losses.tracing import Trace
from disttrain.runtime import comm
from disttrain.runtime.devices import read_flat
from disttrain.supervised.dry_run import with_copies
from disttrain.supervised.reduction import LossContext, MeanLoss, Outcome
from disttrain.supervised.stand_ins import StandIns

# A batch without a part in the first denominator may have one in another, which a handler's factor must reach.
_NO_WEIGHT = 2.0**-40


class _Entry(NamedTuple):
    position: int
    row: Row
    guess: list[float]


class SummedLoss(MeanLoss):
    """The loss is a formula on sums. Each backward pass takes the formula's slopes at the window's totals.

    Those are `known` from an earlier try, found by a first pass without gradients, or guessed. With one denominator,
    any guess is right up to a factor.
    """

    settles = True

    def __init__(
        self,
        context: LossContext,
        plan: Plan,
        tolerance: float,
        first_passes_left: int,
        stand_ins: StandIns,
        known: Tally | None = None,
    ) -> None:
        super().__init__(context)
        assert plan.formula is not None
        self._plan, self._formula, self._tolerance = plan, plan.formula, tolerance
        self._first_passes_left, self._stand_ins, self._known = first_passes_left, stand_ins, known
        self.tally = Tally()
        # Of the parameters that only the script knows, each with its gradient from before the window.
        self._foreign_gradients: list[tuple[nn.Parameter, Tensor | None]] | None = None

    def first_pass(self, loop: Loop, window: Window) -> Outcome:
        self._loop = loop
        self._window, self._is_watched = window, loop.has_user_handlers(PER_MICRO_BATCH)
        # The last first pass only tests the guess, which for one mean is known to do.
        skips_the_last = self._formula.is_one_mean and not self._is_watched
        self.has_first_pass = self._first_passes_left > (1 if skips_the_last else 0)
        self._entries: list[_Entry] = []
        self._unmatched: list[int] = []
        # What handlers have added to each batch's loss, and the losses of batches that did not compute the formula.
        self._changes: list[Tensor] = []
        self._unmatched_losses: list[Tensor] = []
        self._first_tally: Tally | None = None
        self._counts: dict[int, np.ndarray] = {}
        self._shows_the_window = self._used_zeros = False
        if self._known is not None:
            self._assume(self._known)
        elif self.has_first_pass:
            self._first_tally = Tally()
            # The first batch needs no first pass: the ranks meet between its loss and its backward pass.
            if len(window.local_batches) > 1:
                self._run_dry(loop, window, window.local_batches[1:], self._trace_dry)
                self._first_tally = self._tally_of(read_flat(self.to_read()))
                everyone = self._merged(self._first_tally)
                if not everyone.has_infinity and (suspects := everyone.suspects(self._formula, is_whole=False)):
                    return Outcome(None, suspects=suspects)
        return Outcome()

    def _trace_dry(self, micro: MicroBatch) -> None:
        # A handler is shown the window's loss, and synchronised BatchNorm needs all ranks in each pass.
        if self._plan.traces_model or self._is_watched or self.side_effects.norms.modules:
            self._note(micro, self.examiner.trace(micro, self._plan.traces_model))
        else:
            trace, is_on_zeros = self._stand_ins.trace(micro, self._formula)
            self._used_zeros |= is_on_zeros
            self._note(micro, trace)

    def _note(self, micro: MicroBatch, trace: Trace) -> _Entry | None:
        if micro.is_filler or self._formula.is_empty(trace):
            return None
        if (row := self._formula.row_of(trace)) is None:
            self._unmatched.append(micro.position)
            self._unmatched_losses.append(torch.as_tensor(trace.terms[TOTAL].value).detach())
            return None
        window = self._window
        guess = self._formula.guess(row, window.global_count or 1.0, micro.samples / (window.global_samples or 1))
        self._entries.append(_Entry(micro.position, row.detached(), guess))
        return _Entry(micro.position, row, guess)

    def _assume(self, tally: Tally) -> None:
        self._known = tally
        if tally.groups:
            self._totals = self._formula.unflatten(tally.sums)
        if tally.groups and not tally.unmatched:
            self._weigh(tally)
            self._shows_the_window = self._is_watched and tally.factor(self._formula, None, tally.batches, 1e-6) is None

    def _weigh(self, tally: Tally) -> None:
        """A batch's weight is its share of the loss's first denominator, for handlers and for the noise scale."""
        formula, flow = self._formula, max(key.flow for key in tally.groups)
        counts = (n for n in formula.counts if not formula.inputs[n].shape and not flow[formula.places[n]])
        where = next((formula.slices[n].start for n in counts), None)
        if where is not None and self._counts and (total := tally.sums[where]) > 0:
            for micro in self._window.local_batches:
                numbers = None if micro.is_filler else self._counts.get(micro.position)
                micro.weight = 0.0 if numbers is None else float(numbers[where] / total)

    def forward(self, micro: MicroBatch) -> MicroBatch:
        self._trace = Trace(micro.y, micro.samples)
        # The window may have to run again, on its batches as they were.
        micro = with_copies(micro, self.backend.device)
        return self.examiner.predict(micro, self._trace if self._plan.traces_model else None)

    def terms(self, index: int, micro: MicroBatch) -> dict[str, Tensor]:
        terms: dict[str, Tensor] = self.examiner.compute(micro, self._trace)
        entry = self._note(micro, self._trace)
        del self._trace
        if self._known is None and self._first_tally is not None:
            self._assume(self._merged(Tally.merge([self._first_tally, self._tally_of(read_flat(self.to_read()))])))
            self._entries = [] if entry is None else [entry._replace(row=entry.row.detached())]
            self._unmatched = self._known.unmatched  # type: ignore[attr-defined]
        micro.weight = self._window.local_batches[index].weight
        self._loss: Tensor | None = None
        if entry is None or not any(entry.row.flow) or (self._known is not None and not self._known.groups):
            return terms
        totals, batches = (entry.guess, self._window.global_batches)
        if self._known is not None:
            totals, batches = self._totals, self._known.batches
        self._loss = self._formula.at_totals(entry.row, totals, batches, self.backend.device)
        if self.backend.sharded and not self.backend.whole_weights:
            # The backend gathers weights when the gradient passes a module's output, and a filler's passes all.
            self._loss = graphs.visiting(self._loss, terms[TOTAL], entry.row.tensors())
        if self._foreign_gradients is None:
            self._note_foreign_parameters(self._loss)
        # Handlers see the batch's own loss, unless that is the mean of nothing or the batches' have no mean.
        own = terms[TOTAL].detach()
        of_the_window = self._loss.detach().to(own.dtype)
        value = of_the_window if self._shows_the_window else own.where(own.isfinite(), of_the_window)
        shown = graphs.with_gradients(value, [self._loss], [1 / (micro.weight or _NO_WEIGHT)])
        self._shown = value, shown.grad_fn
        return terms | {TOTAL: shown}

    def _note_foreign_parameters(self, loss: Tensor) -> None:
        """The gradient of one that the trainer does not step cannot be scaled later. Any update may be its first."""
        stepped, of_loss = set(map(id, self.parameters.by_name.values())), self.side_effects.loss_parameters.parameters
        known = stepped | set(map(id, of_loss))
        leaves = [getattr(node, "variable", None) for node in ({} if self.backend.sharded else graphs.readers(loss))]
        foreign = [leaf for leaf in leaves if id(leaf) not in known and isinstance(leaf, nn.Parameter)]
        self._foreign_gradients = [(p, None if p.grad is None else p.grad.clone()) for p in foreign]
        self._is_watched |= bool(foreign) or any(p.requires_grad and id(p) not in stepped for p in of_loss)

    def undo(self) -> None:
        for parameter, gradient in self._foreign_gradients or ():
            parameter.grad = gradient

    def _weighted(self, micro: MicroBatch) -> tuple[Tensor, float]:
        loss, self._loss = self._loss, None
        if loss is None:
            return micro.loss, 0.0
        (value, operation), self._shown = self._shown, (loss.detach(), None)
        if micro.loss.grad_fn is operation:
            return loss, 1.0
        self._changes.append((micro.loss.detach() - value) * micro.weight)
        return micro.loss, micro.weight or _NO_WEIGHT

    def to_read(self) -> list[Tensor]:
        return (
            [value for entry in self._entries for value in entry.row.tensors()] + self._unmatched_losses + self._changes
        )

    def _tally_of(self, read: Sequence[np.ndarray]) -> Tally:
        formula, entries = self._formula, self._entries
        tally = Tally(unmatched=sorted(self._unmatched)[:2], is_watched=self._is_watched, used_zeros=self._used_zeros)
        for entry, numbers in zip(entries, read_rows(formula, [entry.row for entry in entries], read), strict=True):
            guess = np.where(formula.adds, formula.flatten(entry.guess), 0.0)
            tally.add(formula, entry.row, numbers, entry.position, guess.tobytes())
            self._counts[entry.position] = numbers
        tally.may_be_edited = self._loop.has_user_handlers([Events.GRADIENTS_COMPUTED])
        tally.added = math.fsum(float(change[0]) for change in read[len(read) - len(self._changes) :])
        last = len(read) - len(self._changes)
        tally.has_infinity = any(np.isinf(loss).any() for loss in read[last - len(self._unmatched_losses) : last])
        self._entries, self._unmatched, self._unmatched_losses = [], [], []
        return tally

    @staticmethod
    def _merged(tally: Tally) -> Tally:
        return comm.merge_objects("add the loss's sums", tally, Tally.merge)

    def settle(self, read: Sequence[np.ndarray]) -> Outcome:
        formula, known = self._formula, self._known
        tally = self.tally = self._merged(self._tally_of(read))
        if tally.has_infinity or (known is not None and known.has_infinity):
            # The guard skips this update in any case.
            return Outcome(terms={TOTAL: math.inf}, may_be_edited=tally.may_be_edited)
        if suspects := tally.suspects(formula):
            return Outcome(None, suspects=suspects)
        if not tally.groups:
            return Outcome(terms={TOTAL: 0.0}, may_be_edited=tally.may_be_edited)
        self._weigh(tally)
        if known is None:
            factor = self.factor_of_the_guess()
        elif not known.groups:
            factor = None
        else:
            factor = tally.factor(formula, known.sums, known.batches, self._tolerance)
            if tally.used_zeros and factor != 1:
                self._stand_ins.will_do[formula.signature] = False
            factor = None if (tally.is_watched or tally.used_zeros) and factor != 1 else factor
        terms = tally.terms(formula)
        return Outcome(factor, terms | {TOTAL: terms[TOTAL] + tally.added}, may_be_edited=tally.may_be_edited)

    def factor_of_the_guess(self) -> float | None:
        """What a handler adds to the gradient, or a tensor outside the trainer gets of it, cannot be scaled later."""
        factor = self.tally.factor(self._formula, None, self._window.global_batches, 1e-6)
        return None if self.tally.is_watched and factor != 1 else factor
