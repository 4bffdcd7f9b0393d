"""The objective of a model that computes its own loss. What that averages over is measured, not assumed.

A batch's weight must be known before its backward pass, so a rule counts each batch on the host. Where no rule can
be trusted, or those that are left disagree, the window first runs forward once more, to be measured.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from disttrain.backends import DistributedModel
from disttrain.backends.parts import Borrowed
from disttrain.data import MicroBatch, Window
from disttrain.data.counting import TargetCounter
from disttrain.engine import Loop
from disttrain.errors import ConfigurationError
from disttrain.losses.kinds import Kind, Measured, kind_of
from disttrain.losses.own_loss import own_loss
from disttrain.losses.rules import TOLERANCE, Rules, candidates
from disttrain.runtime import comm
from disttrain.runtime.checks import Checks
from disttrain.supervised.objective import Objective
from disttrain.supervised.recipe import Recipe
from disttrain.supervised.rehearsal import Rehearsal

# A trusted rule is checked in the first two windows, and then 8 times as late each time.
_SPACING = 8
# After this many windows, a rule is unlikely to become trusted.
_PATIENCE = 32
_HARM = "so several batches do not add up to one large one"
_COMPLAINTS = {
    Kind.MIXED: (
        "The model's loss has terms with different denominators, as with a router's auxiliary loss or a detector's "
        f"boxes, {_HARM}. Batches are weighted for its first mean. Switch the other terms off, use one batch per "
        "update, or return the terms from a loss_fn and their counts from count_fn."
    ),
    Kind.COUPLED: (
        f"The model's loss compares the samples of a batch, as a contrastive loss does, {_HARM}. Have the model "
        "return its embeddings, and compute the loss from them in disttrain.global_loss(loss_fn)."
    ),
    Kind.UNKNOWN: (
        "The model's loss is not made of means or sums that disttrain can follow, so batches are weighted by "
        "{counted}. Pass count_fn=lambda y: ..., which returns the loss's denominator."
    ),
}
_WRONG_RULE = (
    "The model's loss does not average over what earlier batches suggested, so some of them may have had the wrong "
    "weight. Pass count_fn=lambda y: ..., which returns the loss's denominator."
)
_WRONG_COUNT_FN = (
    "count_fn does not return what the model's loss divides by: {counts} for {divisors}. Correct it, or leave it out."
)


class _Report(NamedTuple):
    measured: Measured
    # By each rule, or by the user's count_fn.
    counts: list[float]


class OwnCounter(TargetCounter):
    """Counts by the user's count_fn, or by the targets where the loss cannot be followed."""

    def __init__(self, count_fn: Callable[[Any], Any] | None) -> None:
        super().__init__(own_loss, count_fn)
        self.count_fn = count_fn
        self.knows_the_loss = True
        # None until the first window.
        self.kind: Kind | None = None

    @property
    def adds_up(self) -> bool:
        return self.kind is Kind.SUM

    def __call__(self, y: Any, samples: int) -> float:
        count = super().__call__(y, samples)
        if isinstance(count, dict):
            raise ConfigurationError(
                "count_fn returns a dict of terms, but the model's own loss is one number. Pass a loss_fn that "
                "returns those terms."
            )
        return count

    def counts_samples(self, y: Any) -> bool:
        return self.kind is Kind.UNKNOWN and super().counts_samples(y)


class OwnObjective(Objective):
    counter: OwnCounter

    def __init__(self, recipe: Recipe, count_fn: Callable[[Any], Any] | None, checks: Checks) -> None:
        super().__init__(recipe, own_loss, OwnCounter(count_fn))
        self._checks = checks
        self._rules = Rules([])
        # The first measured batch with targets. All others must have terms in the same proportion.
        self._first: list[Measured] = []
        self._windows, self._next_look = 0, 1
        self._has_relied_on_rules = self._has_announced = False
        self._complaint: str | None = None

    def measure(self, micro: MicroBatch, seed: int, data_pass: int) -> None:
        """A count of NaN spreads to the window's, and so has all ranks measure it."""
        self.recipe.split(micro, seed, data_pass)
        if not micro.is_filler:
            micro.count = self._count(micro)

    def _count(self, micro: MicroBatch) -> float:
        counter = self.counter
        if counter.adds_up:
            return micro.samples
        if counter.has_count_fn or counter.kind is Kind.UNKNOWN:
            return counter(micro.y, micro.samples)
        if counter.kind in (None, Kind.MEAN) or self._rules.are_trusted:
            return self._rules.predict(micro)
        # The weights cannot be exact, which is not worth another pass.
        return counter(micro.y, micro.samples)

    def confirm_counts(self, loop: Loop, backend: DistributedModel | Borrowed, window: Window, joined: bool) -> None:
        self._windows += 1
        is_due = self._windows == self._next_look
        if is_due:
            self._next_look = 2 if self._windows == 1 else self._windows * _SPACING
        wants_a_look = is_due and self.counter.kind is Kind.MEAN and self._checks.wants("loss")
        if self.counter.kind is None or math.isnan(window.global_count) or wants_a_look:
            rehearsal = Rehearsal(backend, self.recipe)
            with rehearsal.without_effects():
                if self.counter.kind is None:
                    self._examine(rehearsal, window)
                self._recount(loop, rehearsal, window)
            self._announce_the_cost()
        else:
            self._has_relied_on_rules = True
        if self._complaint is not None and joined:
            self._checks.tell("loss", self._complaint)

    def _examine(self, rehearsal: Rehearsal, window: Window) -> None:
        own = dataclasses.replace(window.local_batches[0], batch=None)
        (holder,) = comm.merge("find a batch", [math.inf if own.is_filler else comm.world.rank], [min])
        first = comm.broadcast_object("share a batch", own, source=int(holder))
        kind, ignored = comm.broadcast_object("judge the model's loss", (rehearsal.examine(first), rehearsal.ignored))
        self._rules = Rules(candidates(first, ignored))
        self._conclude(kind, first)

    def _conclude(self, kind: Kind, micro: MicroBatch) -> None:
        self.counter.kind = kind
        # Where the loss cannot be followed, the user's count is all there is to go by.
        if kind in _COMPLAINTS and not (kind is Kind.UNKNOWN and self.counter.has_count_fn):
            self._complaint = _COMPLAINTS[kind].format(counted=self.counter.describe(micro.y))

    def _recount(self, loop: Loop, rehearsal: Rehearsal, window: Window) -> None:
        real = [micro for micro in window.local_batches if not micro.is_filler]
        divisors = None
        if self.counter.kind not in (Kind.SUM, Kind.UNKNOWN):
            reports = []
            for micro in window.local_batches:
                # The model may draw what it averages over, such as a mask, and must draw the same in the real pass.
                loop.seeds.seed_batch(loop.state, micro, window)
                measured = rehearsal.measure(micro)
                if not micro.is_filler:
                    reports.append(_Report(measured, self._counts(micro)))
            everyone = comm.gather_objects("measure the model's loss", reports)
            self._learn([report for found in everyone for report in found], window)
            if self.counter.kind is not Kind.UNKNOWN and not self.counter.has_count_fn:
                divisors = [report.measured.main.divisor for report in reports]
        for index, micro in enumerate(real):
            micro.count = self._count(micro) if divisors is None else divisors[index]
        (window.global_count,) = comm.merge("count the targets", [sum(micro.count for micro in real)], [math.fsum])
        loop.state.targets = window.global_count

    def _counts(self, micro: MicroBatch) -> list[float]:
        return [micro.count] if self.counter.has_count_fn else self._rules.counts(micro)

    def _learn(self, reports: list[_Report], window: Window) -> None:
        measured = [report.measured for report in reports]
        kind = kind_of([*self._first, *measured])
        self._first = self._first or [batch for batch in measured if batch.main.divisor][:1]
        if kind in (Kind.SUM, Kind.UNKNOWN):
            # A sum that its parts have not confirmed may have been divided out of sight.
            self._conclude(Kind.UNKNOWN, window.local_batches[0])
            return
        if kind is Kind.MIXED:
            self._conclude(kind, window.local_batches[0])
        batches = [(report.measured.main.divisor, report.counts) for report in reports]
        if self.counter.has_count_fn:
            self._check_count_fn([divisor for divisor, _ in batches], [count for _, (count,) in batches])
            return
        had_rules = bool(self._rules)
        if any(batch.main.is_weighted for batch in measured):
            # A rule could match for long, and then miss a rare class.
            self._rules = Rules([])
        self._rules.learn(batches, any(batch.main.follows_values for batch in measured))
        if had_rules and not self._rules and self._has_relied_on_rules and not math.isnan(window.global_count):
            self._complaint = self._complaint or _WRONG_RULE

    def _check_count_fn(self, divisors: list[float], counts: list[float]) -> None:
        all_divisors, all_counts = math.fsum(divisors), math.fsum(counts)
        for divisor, count in zip(divisors, counts, strict=True):
            if not math.isclose(divisor * all_counts, count * all_divisors, rel_tol=TOLERANCE):
                shown = {"counts": _listed(counts), "divisors": _listed(divisors)}
                self._complaint = self._complaint or _WRONG_COUNT_FN.format(**shown)

    def _announce_the_cost(self) -> None:
        counter = self.counter
        is_costly = counter.kind is Kind.MEAN and not counter.has_count_fn and not self._rules.are_trusted
        if is_costly and (not self._rules or self._windows > _PATIENCE) and not self._has_announced:
            self._has_announced = True
            comm.announce(
                "each batch runs forward twice, since only that shows what the model's loss divides by; "
                "a count_fn saves the first pass"
            )


def _listed(numbers: list[float]) -> str:
    return ", ".join(f"{number:g}" for number in numbers[:8])
