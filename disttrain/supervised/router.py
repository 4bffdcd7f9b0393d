"""Decides for each window how its batches are combined, and examines the loss when it must."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from disttrain import nested
from disttrain.backends.precision import computes_in_16_bits
from disttrain.checkpoint.part import Choices
from disttrain.data import MicroBatch, Window
from disttrain.engine import Loop
from disttrain.errors import ConfigurationError
from disttrain.losses.declared import faults_of_the_count
from disttrain.losses.planning import Plan, Planner, Stage
from disttrain.losses.tally import Tally
from disttrain.losses.terms import TOTAL
from disttrain.runtime import comm
from disttrain.runtime.checks import Checks, is_due
from disttrain.supervised.examiner import shared
from disttrain.supervised.gradient_cache import NOT_REPEATED, JoinedLoss
from disttrain.supervised.objective import WholeBatchCounter
from disttrain.supervised.reduction import NO_GRADIENT, LossContext, MeanLoss, Outcome
from disttrain.supervised.stand_ins import StandIns
from disttrain.supervised.summed_loss import SummedLoss

# After a guess has failed, this many windows in a row must have borne it out before it is used again.
_FIRST_PASSES = 16
# How often one window may call for a new formula, before the next stage is tried.
_EXAMINATIONS = 3
# Without a graph, torch takes other kernels for some layers, which round differently.
_TOLERANCE, _TOLERANCE_IN_16_BITS = 1e-4, 3e-2
_CANNOT_SHARE = (
    "All ranks examine the loss on the same batches, but these cannot be pickled. Keep to tensors and plain objects, "
    "or pass count_fn, which returns the loss's denominator from y."
)


class NotFinite(MeanLoss):
    """For a window whose NaN kept the loss from being examined. The guard skips it, and names the cause."""

    def settle(self, read: Sequence[np.ndarray]) -> Outcome:
        return Outcome(terms={TOTAL: math.nan})


class Router(Choices):
    """All ranks make the same calls. A checkpoint holds only what decides an update's rounding."""

    def __init__(self, context: LossContext, checks: Checks) -> None:
        self._context, self._checks, self._counter = context, checks, context.objective.counter
        self._examiner, self.reduction = context.examiner, MeanLoss(context)
        self._stage, self._first_passes_left = Stage.SUMS, 1
        self._announced: set[str] = set()
        self.forget()

    def forget(self) -> None:
        """For new data, or a new run."""
        self.plan: Plan | None = None
        self._is_unchecked, self._stand_ins = False, StandIns(self._examiner)
        self._windows = 0
        # On rank 0, an earlier batch that computed the formula.
        self._ordinary: MicroBatch | None = None

    @property
    def traces(self) -> bool:
        """Whether nothing declares how the loss's batches combine."""
        return not (self._counter.knows_the_loss or self._counter.has_count_fn or self._is_unchecked)

    def choose(self, loop: Loop, window: Window) -> None:
        """Set the window's reduction, and make its first pass."""
        self._examples: list[MicroBatch] = []
        self._failed: set[Stage] = set()
        self._examinations, self._met_nan = 0, False
        # By term, what is wrong with its count.
        self._faults: dict[str, str] = {}
        if window.global_batches > 1:
            self._windows += 1
            looks = is_due(self._windows)
            # Each update checks a joining by itself.
            if self.traces and (self.plan is None or (looks and self.plan.joining is None)):
                self._examine(window, self._first_batches(window), is_routine=self.plan is not None)
            elif looks and self._counter.has_count_fn and self._checks.is_on("loss"):
                self._check_the_count(window)
        elif self.traces and self.plan is None and self._stage is Stage.JOINED:
            self._examine(window, self._first_batches(window))
        self._start(loop, window)

    def _start(self, loop: Loop, window: Window, known: Tally | None = None) -> None:
        reduction = self.reduction = self._reduction_for(window, known)
        self._is_second_try = known is not None
        if (outcome := reduction.first_pass(loop, window)).factor is None:
            self.try_again(loop, window, outcome)

    def _reduction_for(self, window: Window, known: Tally | None) -> MeanLoss:
        context, plan = self._context, self.plan
        if isinstance(self._counter, WholeBatchCounter):
            return JoinedLoss(context, None, self._checks, self._windows == 1, self._tolerance)
        if self._met_nan:
            return NotFinite(context)
        if plan is not None and plan.joining is not None:
            return JoinedLoss(context, plan.joining, self._checks, bool(self._examples), self._tolerance)
        if plan is None or window.global_batches == 1:
            return MeanLoss(context)
        return SummedLoss(context, plan, self._tolerance, self._first_passes_left, self._stand_ins, known)

    @property
    def _tolerance(self) -> float:
        backend = self._examiner.backend
        return _TOLERANCE_IN_16_BITS if computes_in_16_bits(backend.model, backend.low_dtype) else _TOLERANCE

    def try_again(self, loop: Loop, window: Window, outcome: Outcome) -> None:
        """After an outcome without a factor: find a better reduction for the same window, or stop."""
        reduction, known = self.reduction, None
        if isinstance(self._counter, WholeBatchCounter):
            assert outcome.problem is not None
            self._checks.stop("second_pass" if outcome.problem == NOT_REPEATED else "loss", outcome.problem)
            raise ConfigurationError(outcome.problem)
        elif isinstance(reduction, SummedLoss) and not outcome.suspects:
            if self._is_second_try:
                self._checks.stop("second_pass", NOT_REPEATED)
                self.plan, self._is_unchecked = None, True
            known, self._first_passes_left = reduction.tally, _FIRST_PASSES
        else:
            self._examinations += 1
            if not outcome.suspects or self._examinations > _EXAMINATIONS:
                self._failed.add(self._stage)
                self._examinations = 0
            found = shared(window.local_batches, lambda micro: micro.position in outcome.suspects)[:2]
            if not self._examples:
                self._examples = self._first_batches(window, 1) + comm.broadcast_object(
                    "share a batch", self._earlier()
                )
            self._examine(window, found, reason=outcome.problem)
        self._start(loop, window, known)

    def _earlier(self) -> list[MicroBatch]:
        return [] if self._ordinary is None else [self._ordinary]

    def accept(self, window: Window, trained_terms: set[str]) -> None:
        """After an outcome that stands."""
        reduction = self.reduction
        if self._faults:
            trained = set().union(*comm.gather_objects("compare the trained terms", trained_terms))
            if fault := next((fault for name, fault in self._faults.items() if name in trained), None):
                self._checks.stop("loss", fault)
        if isinstance(reduction, SummedLoss) and reduction.tally.groups and reduction.tally.is_finite():
            if not any(any(key.flow) for key in reduction.tally.groups) and window.global_count:
                raise ConfigurationError(NO_GRADIENT)
            if reduction.has_first_pass and not self._is_second_try:
                self._first_passes_left = (
                    _FIRST_PASSES if reduction.factor_of_the_guess() is None else self._first_passes_left - 1
                )
            if self._examples and (first := window.local_batches[0]).weight and not comm.world.rank:
                self._ordinary = dataclasses.replace(first, batch=None)
            if self._first_passes_left > 1 and not self._stand_ins.save_the_pass:
                cause = (
                    "a handler sees each batch" if reduction.tally.is_watched else "the loss has several denominators"
                )
                self._announce_the_cost(
                    window,
                    f"{cause}, so its sums must be known in advance; count_fn, with a count per term, saves that",
                )
        elif isinstance(reduction, JoinedLoss) and self.traces:
            self._announce_the_cost(
                window, "the loss needs all their outputs at once; a step without accumulation saves that"
            )
        self._examples = []

    def _announce_the_cost(self, window: Window, reason: str) -> None:
        if len(window.local_batches) > 1:
            self._announce_once("cost", f"batches run forward a second time, since {reason}")

    def _announce_once(self, topic: str, message: str) -> None:
        if topic not in self._announced:
            self._announced.add(topic)
            comm.announce(message)

    def _first_batches(self, window: Window, count: int = 2) -> list[MicroBatch]:
        """The window's first batch, and the first of another shape if there is one."""
        own = [(m.position, comm.world.rank, _shapes_in(m), m.samples) for m in window.local_batches if not m.is_filler]
        first, *others = sorted(found for of_rank in comm.gather_objects("choose batches", own) for found in of_rank)
        others.sort(key=lambda found: (found[2] == first[2], found[3] < 2))
        chosen = [found[:2] for found in [first, *others][: max(count, 1 + (first[3] < 2))]]
        return shared(window.local_batches, lambda micro: (micro.position, comm.world.rank) in chosen)

    def _examine(
        self, window: Window, batches: Sequence[MicroBatch], is_routine: bool = False, reason: str | None = None
    ) -> None:
        is_news = bool(self._examples)
        if not batches and not is_news:
            if not is_routine:
                self._checks.stop("loss", _CANNOT_SHARE)
                self._is_unchecked = True
            return
        self._examples = [*self._examples, *batches]
        stages = [
            stage for stage in (*list(Stage)[self._stage :], *list(Stage)[: self._stage]) if stage not in self._failed
        ]
        if not is_news and (plan := self._plan_from_one(batches, window, stages, is_routine)):
            self._adopt(plan, is_routine)
            return
        plan, planner = self._examiner.plan(self._examples, window.global_batches, stages, trusts_zeros=is_news)
        if plan is not None:
            self._adopt(plan, is_routine)
        elif planner.met_nan and not planner.is_conclusive:
            self._met_nan = not is_routine
        elif not is_routine or planner.is_conclusive:
            self._checks.stop("loss", reason if reason and not stages else planner.problem(reason))
            self.plan, self._is_unchecked = None, True

    def _plan_from_one(
        self, batches: Sequence[MicroBatch], window: Window, stages: list[Stage], is_routine: bool
    ) -> Plan | None:
        """One batch that can be cut is enough to confirm a formula, or to find a single mean.

        The latter is tried only for a model's own loss, where each trial costs a forward pass.
        """
        known = self.plan.formula if is_routine and self.plan is not None else None
        chosen = [micro for micro in batches if micro.samples > 1][:1]
        if not chosen or not (known or self._examiner.is_own):
            return None
        stages = stages[:1] if known else stages
        plan, planner = self._examiner.plan(chosen, window.global_batches, stages, is_routine=is_routine)
        if plan is None or plan.formula is None:
            return None
        is_enough = plan.formula.signature == known.signature if known else plan.formula.is_one_mean
        return plan if is_enough and not planner.saw_items_read else None

    def _adopt(self, plan: Plan, is_routine: bool) -> None:
        if plan.formula is not None and self.plan is not None and self.plan.formula is not None:
            if is_routine and self.plan.formula.finds_counts and not plan.formula.finds_counts:
                return  # Batches without padding fit a plain mean too, which earlier ones have refuted.
            plan.formula = plan.formula.with_what_is_known(self.plan.formula)
        self.plan, self._stage = plan, plan.stage
        if plan.traces_model and self._examiner.modules.is_compiled:
            self._announce_once(
                "compiled", "the model runs uncompiled, since its loss is no single mean; count_fn keeps it compiled"
            )

    def _check_the_count(self, window: Window) -> None:
        if not (batches := self._first_batches(window)):
            self._announce_once("count", "count_fn is taken on trust, since the batches cannot be pickled")
            return
        with self._examiner.evidence(batches, window.global_batches) as evidence:
            planner = Planner(evidence)
            faults = faults_of_the_count(planner, self._counter, max(1e-3, self._tolerance / 3))
        self._faults = comm.broadcast_object("judge count_fn", faults)
        if not (faults or planner.is_conclusive or planner.met_nan or evidence.communicator):
            error = f" ({planner.last_error()})" if planner.last_error() else ""
            self._announce_once(
                "count", f"count_fn is taken on trust, since the loss could not be tried on parts of a batch{error}"
            )

    def chosen(self) -> dict[str, Any]:
        return {"loss_route": {"stage": int(self._stage), "surveys": self._first_passes_left}}

    def choose_as(self, stored: Mapping[str, Any]) -> None:
        state = stored.get("loss_route", {"stage": 0, "surveys": 1})
        self._stage, self._first_passes_left = Stage(state["stage"]), state["surveys"]
        self.forget()


def _shapes_in(micro: MicroBatch) -> list[tuple[int, ...]]:
    return [tuple(tensor.shape[1:]) for tensor in nested.tensors((micro.x, micro.y)) if not tensor.is_nested][:16]
