"""Finds what a loss does with the statistics that it reads with `.item()`, `int` or `float`, where no trace can follow.

A few batches do not show that: `max(2, n)` is constant for rare targets, and adds up for frequent ones. So the loss is
given other numbers in their place. Its formula holds if it only logs them, or uses them as counts.
"""

import functools
import math
from collections.abc import Callable

import numpy as np

from disttrain.losses.formula import Formula, is_close
from disttrain.losses.terms import TOTAL
from disttrain.losses.tracing import Trace
from disttrain.losses.trials import Trials, numbers_of, terms_of

# Above any floor that a script puts under a count.
_MANY = 2**20


def escape(formula: Formula, trials: Trials) -> bool:
    """Whether such a number acts on the loss in a way that the formula does not have."""
    if not any(trace.reads_a_statistic for trace in trials.traces()):
        return False
    calls = (functools.partial(trials.trace, example.pair, example.samples, 0) for example in trials.examples)
    error = trials.error
    escapes = any(_escape_in(call, formula, trials.tolerance) for call in calls)
    trials.error = error  # One that a stand-in has caused says nothing of the loss.
    return escapes


def _escape_in(call: Callable[[int], Trace | None], formula: Formula, tolerance: float) -> bool:
    traces: list[Trace] = []
    for number in (1, 2, _MANY):
        # A number that is a size or a length changes the shapes, and must not be tried with the large stand-in.
        if (trace := call(number)) is None or (traces and trace.sizes != traces[0].sizes):
            return False
        traces.append(trace)
    losses = np.array([terms_of(trace).get(TOTAL, math.nan) for trace in traces])
    if not np.isfinite(losses).all() or np.allclose(losses, losses[0], tolerance / 10, 0):
        return False
    if _has_a_fallback(call(0), traces[0], losses, tolerance):
        return True
    one, two, many = (None if row is None else numbers_of(formula, row.values) for row in map(formula.match, traces))
    if two is not None and many is not None and not formula.finds_counts:
        in_python = np.zeros(len(two), bool)
        for found, where in zip(formula.inputs, formula.slices, strict=True):
            in_python[where] = found.shape is None
            if found.shape is not None and not is_close(two[where], many[where], tolerance):
                return True  # It has gone into a sum, as a class weight does.
        if one is not None and np.allclose(many[in_python], (one + (two - one) * (_MANY - 1))[in_python], 1e-6):
            return False  # The formula's inputs are linear in it, so the trials have shown whether they add up.
    # Otherwise it must be a denominator and no more.
    return not is_close(losses[1], (losses[0] + losses[2]) / 2, tolerance / 10)


def _has_a_fallback(at_zero: Trace | None, at_one: Trace, losses: np.ndarray, tolerance: float) -> bool:
    """Whether a count of zero is replaced by one above 1, as in `n or len(y)`."""
    divides = abs(losses[1] - losses[2]) < abs(losses[0] - losses[2])
    if not divides or at_zero is None or at_zero.sizes != at_one.sizes:
        return False
    # That gives a loss between those for 1 and for many.
    low, high = sorted((losses[0], losses[2]))
    margin = tolerance * (high - low)
    return bool(low + margin < terms_of(at_zero).get(TOTAL, math.nan) < high - margin)
