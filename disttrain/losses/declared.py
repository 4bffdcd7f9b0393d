"""Checks a `count_fn` against what the loss computes."""

import functools
import math
from typing import Any

from disttrain.losses.counting import TargetCounter
from disttrain.losses.planning import STATEFUL, Planner, weighs_right
from disttrain.losses.terms import TOTAL
from disttrain.losses.tracing import Trace
from disttrain.losses.trials import Trials
from disttrain.runtime import comm

_WRONG = (
    "count_fn does not return what {what} is divided by, so weighing the batches by it gives a wrong gradient. Leave "
    "count_fn out, and disttrain follows the loss by itself."
)
_NO_MEAN = (
    "count_fn declares a mean, but {what} is no mean over what it counts, so weighing the batches by it gives a wrong "
    "gradient. Correct count_fn, or leave it out if the loss compares samples."
)


def faults_of_the_count(planner: Planner, counter: TargetCounter, tolerance: float) -> dict[str, str]:
    """By the name of each term that has a part in the total. Where nothing could be tried, the planner says so."""
    evidence = planner.evidence
    if evidence.state and comm.world.size > 1:
        return {TOTAL: STATEFUL.format(evidence.state)}
    counts = counter(evidence.targets[0], 1)
    names = [TOTAL]
    if isinstance(counts, dict) and TOTAL not in counts:
        names = [name for name in counts if any(_is_in_the_total(name, trace) for trace in evidence.reals)]
    found = {name: _fault_of(name, planner, counter, tolerance) for name in names if not evidence.communicator}
    return {name: fault for name, fault in found.items() if fault and not evidence.communicator}


def _fault_of(name: str, planner: Planner, counter: TargetCounter, tolerance: float) -> str | None:
    count, what = functools.partial(_count, counter, name), "the loss" if name == TOTAL else f"the term {name!r}"
    for trials in planner.evidence.tried():
        trials.is_conclusive = False  # That was about another term.
    plan = planner.by_any_trials(only=name) or planner.by_any_trials(only=name, finds_counts=True, counter=count)
    if plan is None:
        tried = planner.evidence.tried()
        can_tell = planner.evidence.is_stacked or any(_traces_of(trials, count, parts_only=True) for trials in tried)
        return _NO_MEAN.format(what=what) if planner.is_conclusive and can_tell else None
    assert plan.formula is not None and planner.trials is not None
    traces = _traces_of(planner.trials, count)
    is_right = weighs_right(plan.formula, traces * 2, None if counter.adds_up else count, tolerance)
    return None if is_right else _WRONG.format(what=what)


def _is_in_the_total(name: str, trace: Trace) -> bool:
    waiting, seen = [trace.terms[TOTAL]], set()
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += node.operands
    return any(name in trace.terms and node.value is trace.terms[name].value for node in seen)


def _count(counter: TargetCounter, name: str, y: Any, samples: int) -> float:
    try:
        count = counter(y, samples)
    except Exception:  # It need not work on a part of a batch, and NaN keeps that part out.
        return math.nan
    return count.get(name, 0.0) if isinstance(count, dict) else count


def _traces_of(trials: Trials, count: Any, parts_only: bool = False) -> list[Trace]:
    """The real batches, and those parts that count_fn can follow. It cannot if it reads a number of the whole batch."""
    traces = [] if parts_only else [example.real for example in trials.examples if example.real]
    for split in trials.judged:
        whole, first, second = (count(trace.y, trace.samples) for trace in split[:3])
        if math.isclose(whole, first + second, rel_tol=1e-5):
            traces += split[:3]
    return list(dict.fromkeys(traces))
