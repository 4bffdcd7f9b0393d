"""Chooses how a loss's batches are combined: by a formula on sums, by joining their outputs, or not at all."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np

from disttrain.losses import python_numbers
from disttrain.losses.deriving import Counter, mean_by
from disttrain.losses.formula import Formula, Input, Operation, divided, is_close
from disttrain.losses.joining import Joining
from disttrain.losses.rules import rules_for
from disttrain.losses.terms import TOTAL
from disttrain.losses.tracing import Trace
from disttrain.losses.trials import Trials, numbers_of, terms_of
from disttrain.runtime import comm
from disttrain.wording import masked

# Every rank holds the joined outputs, and a language model's logits would fill its memory.
MOST_JOINED = 2**26
# Up to this, outputs are joined also where a formula would probably do.
_CHEAPLY_JOINED = 2**22
_FIXES = (
    "If it is a mean, pass count_fn, which returns its denominator from y, or a dict of them for a dict of terms. If "
    "it compares samples, give it outputs of one shape with a row per sample, and wrap it in disttrain.global_loss."
)
_FIXES_IN_THE_MODEL = (
    "If it compares samples, as a variance does, or has a term in some batches only, return the model's outputs and "
    "compute it in a loss_fn, which may be a disttrain.global_loss. If it is a mean, which noise from a generator of "
    "its own would hide, pass count_fn, which returns its denominator from y."
)
_KEEP_TENSORS = (
    "It reads a number with .item(), int or float: if that goes into the loss, keep it a tensor, as in "
    "count.clamp(min=2)."
)
COMMUNICATES = (
    "{} uses a collective of its own within the loss, so its result depends on the number of ranks. Remove the "
    "collective, since the loss gets the sums or the outputs of all ranks without it. Or pass count_fn, to weigh each "
    "rank's loss as it is."
)
STATEFUL = (
    "The loss keeps state from call to call, in {}, which each rank would advance by its own batches. Change that "
    "state in a handler of ITERATION_COMPLETED, or give the loss outputs that disttrain.global_loss can join."
)


class Stage(IntEnum):
    """In the order of preference. Checkpoints hold the number."""

    SUMS = 0
    JOINED = 1
    # Sums again, now with random values, found counts, and logged terms that are only averaged.
    LAST = 2


@dataclass
class Plan:
    stage: Stage
    formula: Formula | None = None
    joining: Joining | None = None
    # Whether the formula begins inside the model.
    traces_model: bool = False


class Evidence:
    """What is known of a loss from some batches. A subclass can also run the model, and collate samples anew."""

    # None for a model's own loss.
    outputs: Trials | None = None
    # The batches' targets, on the host.
    targets: Sequence[Any] = ()
    # The traces of the loss alone on those batches.
    reals: Sequence[Trace] = ()
    # The size of all outputs that would be joined.
    elements = 0
    # Whether torch's own collate function has stacked the samples, and nothing has changed the batches since.
    is_stacked = False
    # What the loss changes so that its next call differs, and which of its functions communicates.
    state: str | None = None
    communicator: str | None = None

    def inputs(self) -> Trials | None:
        return None

    def collated(self) -> Trials | None:
        return None

    def collates_by_sample(self) -> bool | None:
        """Whether a sample's target is the same in any batch. None if that cannot be tried."""
        return self.is_stacked or None

    def tried(self) -> list[Trials]:
        return [self.outputs] if self.outputs else []


class Planner:
    """All ranks that run the loss on the same evidence make the same calls."""

    def __init__(self, evidence: Evidence, trusts_zeros: bool = False) -> None:
        self.evidence, self._options = evidence, {"trusts_zeros": trusts_zeros}
        # Set once the batches turn out to hold numbers of their own, such as a count, which no cut can follow.
        self._cuts_mislead = False
        # The trials behind the latest formula.
        self.trials: Trials | None = None
        self.ranks_differ = False

    def plan(self, stages: Sequence[Stage]) -> Plan | None:
        if self.evidence.communicator:
            return None
        ways = {Stage.SUMS: self._by_sums, Stage.JOINED: self._by_joining, Stage.LAST: self._at_last}
        plan = next(filter(None, (ways[stage]() for stage in stages)), None)
        # A collective in the model's own code shows only once that has been traced.
        return None if self.evidence.communicator else plan

    def _by_sums(self) -> Plan | None:
        outputs = self.evidence.outputs
        plan = None if outputs is None or self.evidence.state else self._find(Stage.SUMS, outputs)
        traces = self.trials.traces() if plan and self.trials else []
        # A loss that has been zero so far has shown nothing.
        is_hidden = self.saw_items_read or not any(terms_of(trace)[TOTAL] for trace in traces)
        return None if is_hidden and self.evidence.elements <= _CHEAPLY_JOINED else plan

    def _by_joining(self) -> Plan | None:
        evidence = self.evidence
        if evidence.outputs is None or evidence.elements > MOST_JOINED or self._cuts_mislead:
            return None
        joining = evidence.outputs.joining(bool(evidence.collates_by_sample()))
        return joining and Plan(Stage.JOINED, joining=joining)

    def _at_last(self) -> Plan | None:
        if self.evidence.state and comm.world.size > 1:
            return None
        return self.by_any_trials() or self.by_any_trials(finds_counts=True)

    def by_any_trials(self, **options: Any) -> Plan | None:
        evidence = self.evidence
        for make in (lambda: evidence.outputs, evidence.inputs, evidence.collated):
            if (trials := make()) is not None:
                plan = self._find(Stage.LAST, trials, drops_terms=True, **options)
                if plan is None and trials.draws():
                    plan = self._find(Stage.LAST, trials, drops_terms=True, redraws=True, **options)
                if plan is not None:
                    return plan
        return None

    def _find(self, stage: Stage, trials: Trials, **options: Any) -> Plan | None:
        evidence, options = self.evidence, self._options | options
        if (formula := trials.formula(**options)) is None:
            return None
        # A tensor that stays the same when the outputs are cut may be a term that the model has reduced.
        is_doubtful = trials is evidence.outputs and any(found.is_foreign for found in formula.inputs)
        if is_doubtful and (inputs := evidence.inputs()) is not None and (deeper := inputs.formula(**options)):
            trials, formula = inputs, deeper
        if "only" not in options and python_numbers.escape(formula, trials):
            return None
        divides_by_its_own = any(formula.inputs[n].is_given or formula.inputs[n].may_vary for n in formula.divisors)
        if trials.cuts and not evidence.is_stacked and (divides_by_its_own or _is_a_sum(formula, trials)):
            # The collate function may have counted the batch's items, or normalised their weights.
            by_sample = evidence.collates_by_sample()
            is_given = any(formula.inputs[n].is_given for n in formula.divisors)
            if by_sample is False or (by_sample is None and is_given):
                self._cuts_mislead = True
                collated = evidence.collated()
                return None if collated is None else self._find(stage, collated, **options)
        self.trials = trials
        return Plan(stage, formula, traces_model=trials is not evidence.outputs)

    @property
    def met_nan(self) -> bool:
        return any(trials.met_nan for trials in self.evidence.tried())

    @property
    def saw_items_read(self) -> bool:
        """Whether Python or NumPy has read an array. What it does with that is hidden."""
        return self.trials is not None and any(trace.reads_items for trace in self.trials.traces())

    @property
    def is_conclusive(self) -> bool:
        return any(trials.is_conclusive for trials in self.evidence.tried()) and not self._cuts_mislead

    def last_error(self) -> str:
        error = next((trials.error for trials in self.evidence.tried() if trials.error), None)
        return "" if error is None else masked(f"{type(error).__name__}: {str(error).partition(chr(10))[0]:.300}")

    def problem(self, reason: str | None = None) -> str:
        evidence = self.evidence
        if self.ranks_differ:
            return "The ranks compute different losses on the same batch. Give every rank the same loss."
        if evidence.communicator:
            return COMMUNICATES.format(evidence.communicator)
        if evidence.state:
            return STATEFUL.format(evidence.state)
        if self.is_conclusive:
            cause = "The loss is no formula on sums over the samples"
        elif self._cuts_mislead:
            cause = "The loss uses a number or weights that belong to a whole batch"
        else:
            cause = "The loss could not be tried on parts of a batch"
        if evidence.outputs is None:
            joining = "a model's own loss cannot be given the outputs of all batches"
        elif evidence.elements > MOST_JOINED:
            joining = f"its outputs, with over {MOST_JOINED:,} elements in all, are too large to join"
        else:
            joining = "the batches' outputs cannot be joined"
        error = f" ({found})" if (found := reason or self.last_error()) else ""
        fixes = _FIXES_IN_THE_MODEL if evidence.outputs is None else _FIXES
        if any(trace.reads_a_statistic for trials in evidence.tried() for trace in trials.traces()):
            fixes = f"{_KEEP_TENSORS} {fixes}"
        return f"{cause}, and {joining}{error}, so several batches would not give the loss of one. {fixes}"


def _is_a_sum(formula: Formula, trials: Trials) -> bool:
    """Whether twice the batch has clearly another loss."""
    row = formula.match(trials.judged[0].whole)
    assert row is not None
    numbers = numbers_of(formula, row.values)
    once, twice = (formula.evaluate(np.where(formula.adds, n * numbers, numbers))[0][formula.total] for n in (1, 2))
    return not is_close(twice, once, 0.05)


def weighs_right(formula: Formula, traces: Sequence[Trace], count: Counter | None, tolerance: float) -> bool:
    """Whether these batches' terms, each weighted by its share of the counts, have the gradient of their union.

    Without a count, the terms are added up.
    """
    counts = [float(count(trace.y, trace.samples)) if count else 1.0 for trace in traces]
    rows = [(row, found) for trace, found in zip(traces, counts, strict=True) if (row := formula.match(trace))]
    batches = [(numbers_of(formula, row.values), found) for row, found in rows]
    batches = [(numbers, found) for numbers, found in batches if np.isfinite(numbers[formula.adds]).all()]
    sums, total = (
        np.sum([numbers for numbers, _ in batches], axis=0),
        sum(found for _, found in batches) if count else 1,
    )
    for numbers, found in batches:
        true = formula.slopes(np.where(formula.adds, sums, numbers), None)
        used = formula.slopes(numbers, None) * found / total if found else 0.0 * true
        # Where a sum is zero there may be no item, and so no gradient.
        if not np.allclose(used[numbers != 0], true[numbers != 0], tolerance, 0):
            return False
    return True


def as_one_mean(plan: Plan, trials: Trials, untraced: Trace) -> Plan | None:
    """For a compiled model, whose loss a trace would slow: the same plan by a count of the targets, if one fits."""
    assert plan.formula is not None
    formula, traces = plan.formula, trials.traces()
    counters: list[Counter] = [
        rule
        for rule in rules_for([trace.y for trace in traces])
        if weighs_right(formula, traces, rule, 1e-5) and any(rule(trace.y, trace.samples) for trace in traces)
    ]
    if not counters or (inputs := mean_by(counters, traces, untraced.terms[TOTAL].value.dtype)) is None:
        return None
    entries: list[Input | Operation] = [*inputs, Operation(divided, None, tuple(range(len(inputs))))]
    mean = Formula(entries, {TOTAL: len(inputs)}, {}, is_partial=True, paths={untraced.path()})
    mean.finds_counts = True
    return dataclasses.replace(plan, formula=mean, traces_model=False)
