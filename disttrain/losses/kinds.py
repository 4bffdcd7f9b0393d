"""Judges what kind of loss a model computes, from measured passes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from disttrain.losses.reductions import Term
from disttrain.losses.rules import TOLERANCE

# A sum is about its parts' total, and a mean about half of that.
_MORE_THAN_A_MEAN = 0.75


class Kind(Enum):
    MEAN = auto()
    SUM = auto()
    # Its terms have different denominators.
    MIXED = auto()
    # Its samples affect each other.
    COUPLED = auto()
    UNKNOWN = auto()


@dataclass
class Measured:
    """The loss of one batch."""

    loss: float
    terms: list[Term]

    @property
    def main(self) -> Term:
        """The term that decides the batch's weight."""
        return next((term for term in self.terms if term.is_mean), self.terms[0])

    @property
    def total(self) -> float:
        """The loss before its division. The mean of no items is NaN, and adds nothing."""
        return self.loss * self.main.divisor if self.main.divisor else 0.0


def kind_of(batches: Sequence[Measured]) -> Kind:
    """What the terms alone show. Only `kind_from_parts` can confirm a sum."""
    # A model may take a short cut for a batch without targets.
    counted = [batch for batch in batches if any(term.divisor for term in batch.terms)]
    if len({len(batch.terms) for batch in counted}) > 1:
        return Kind.UNKNOWN
    if any(math.isnan(batch.main.divisor) for batch in counted):
        return Kind.UNKNOWN
    means = {term.is_mean for batch in counted for term in batch.terms}
    if means == {False}:
        return Kind.UNKNOWN if any(math.isnan(t.divisor) for batch in counted for t in batch.terms) else Kind.SUM
    if len(means) > 1 or not all(_in_proportion(batch, counted[0]) for batch in counted):
        return Kind.MIXED
    return Kind.MEAN


def _in_proportion(batch: Measured, other: Measured) -> bool:
    return all(
        math.isclose(own.divisor * other.main.divisor, theirs.divisor * batch.main.divisor, rel_tol=TOLERANCE)
        for own, theirs in zip(batch.terms, other.terms, strict=True)
    )


def kind_from_parts(whole: Measured, parts: Sequence[Measured], tolerance: float | None) -> Kind:
    """`tolerance` is None for a model that draws random numbers, whose losses can be compared only roughly."""
    kind = kind_of([whole, *parts])
    if kind not in (Kind.MEAN, Kind.SUM) or not whole.main.divisor:
        return kind
    divisor, total = whole.main.divisor, sum(part.total for part in parts)
    if not (math.isfinite(whole.loss) and math.isfinite(total)):
        return kind  # The guard reports this batch.
    if tolerance is None:
        adds_up = abs(whole.total) >= _MORE_THAN_A_MEAN * abs(total)
    else:
        adds_up = math.isclose(whole.loss, total / divisor, rel_tol=tolerance, abs_tol=tolerance)
    if math.isclose(divisor, sum(part.main.divisor for part in parts), rel_tol=tolerance or 1 - _MORE_THAN_A_MEAN):
        return Kind.MEAN if adds_up or tolerance is None else Kind.COUPLED
    is_constant = all(math.isclose(divisor, part.main.divisor, rel_tol=TOLERANCE) for part in parts)
    return Kind.SUM if is_constant and adds_up else Kind.UNKNOWN
