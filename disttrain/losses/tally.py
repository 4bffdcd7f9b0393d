"""The rows of many batches, added up: their loss, and whether their backward passes had the right slopes."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from disttrain.losses.formula import Formula, Row, is_close

# Constants are computed alike in every batch, up to a device's order of additions.
_SAME = 1e-6


class Key(NamedTuple):
    """What the batches of a group share. The first two are arrays."""

    constants: bytes
    guess: bytes = b""
    flow: tuple[bool, ...] = ()
    answers: tuple[bool, ...] = ()
    # Whether a sum that has been zero so far is not.
    proves: bool = False


class Group(NamedTuple):
    sums: np.ndarray
    batches: int
    # Where one of its batches is.
    position: int

    def __add__(self, other: "Group") -> "Group":  # type: ignore[override]
        return Group(self.sums + other.sums, self.batches + other.batches, min(self.position, other.position))


@dataclass
class Tally:
    """Most losses give one group, so its size does not grow with the batches or the ranks."""

    groups: dict[Key, Group] = field(default_factory=dict)
    # The positions of batches that did not compute the formula.
    unmatched: list[int] = field(default_factory=list)
    # Whether some rank has a handler of the user's that sees each batch, and any that sees the gradient.
    is_watched: bool = False
    may_be_edited: bool = False
    # Whether some rank's first pass gave the loss zeros in place of outputs.
    used_zeros: bool = False
    # Whether such a batch's loss is infinite.
    has_infinity: bool = False
    # What handlers have added to the loss.
    added: float = 0.0

    def add(self, formula: Formula, row: Row, numbers: np.ndarray, position: int, guess: bytes = b"") -> None:
        proves = bool(numbers[formula.unproven].any())
        key = Key(np.where(formula.adds, 0.0, numbers).tobytes(), guess, row.flow, row.answers, proves)
        self.add_group(key, Group(np.where(formula.adds, numbers, 0.0), 1, position))

    def add_group(self, key: Key, group: Group) -> None:
        self.groups[key] = self.groups[key] + group if key in self.groups else group

    @staticmethod
    def merge(parts: Iterable["Tally"]) -> "Tally":
        merged = Tally()
        for part in parts:
            for key, group in part.groups.items():
                merged.add_group(key, group)
            merged.unmatched = sorted(merged.unmatched + part.unmatched)[:2]
            merged.is_watched |= part.is_watched
            merged.may_be_edited |= part.may_be_edited
            merged.used_zeros |= part.used_zeros
            merged.has_infinity |= part.has_infinity
            merged.added += part.added
        return merged

    @property
    def batches(self) -> int:
        return sum(group.batches for group in self.groups.values())

    @property
    def sums(self) -> np.ndarray:
        return np.sum([group.sums for group in self.groups.values()], axis=0)

    def is_finite(self) -> bool:
        return bool(np.isfinite(self.sums).all()) and not any(np.isnan(_constants(key)).any() for key in self.groups)

    def suspects(self, formula: Formula, is_whole: bool = True) -> list[int]:
        """The positions of batches that do not fit what the examination has found."""
        if self.unmatched or not self.groups or not self.is_finite():
            return self.unmatched[:2]
        (first, group), *others = self.groups.items()
        for key, other in self.groups.items():
            if _constants(key)[formula.zeros].any() or key.proves:
                return [other.position]
        for key, other in others:
            if not np.allclose(_constants(key)[formula.fixed], _constants(first)[formula.fixed], _SAME, 0):
                return [group.position, other.position]
        if formula.tests and is_whole:
            answers = formula.evaluate(self.sums + _constants(first))[1]
            if any(
                answer not in found for answer, *found in zip(answers, *(k.answers for k in self.groups), strict=True)
            ):
                return [group.position]
        return []

    def terms(self, formula: Formula) -> dict[str, float]:
        """Those of all batches together."""
        if not self.groups:
            return {}
        sums, first = self.sums, _constants(next(iter(self.groups)))
        terms = formula.evaluate(sums + first)[0]
        for key, group in self.groups.items():
            if not np.array_equal(_constants(key), first):
                # Each batch's own constants act on its own numerators.
                share = group.batches / self.batches
                scaled = np.where(formula.numerators, group.sums / share, sums)
                own, common = (formula.evaluate(scaled + constants)[0] for constants in (_constants(key), first))
                terms = {name: value + share * (own[name] - common[name]) for name, value in terms.items()}
        return terms

    def factor(self, formula: Formula, assumed: np.ndarray | None, batches: int, tolerance: float) -> float | None:
        """The number that makes the gradient right, if there is one.

        The backward passes took the sums to be `assumed`, or else their guesses, and took themselves for `batches`.
        """
        if not self.groups or not self.is_finite():
            return 1.0  # The guard deals with it.
        sums, factor = self.sums, None
        if assumed is not None and batches == self.batches and np.array_equal(assumed, sums):
            return 1.0
        for key in self.groups:
            used = np.frombuffer(key.guess) if assumed is None else assumed
            true_slopes = formula.slopes(sums + _constants(key), key.flow) / np.where(formula.adds, 1, self.batches)
            if not np.isfinite(true_slopes).all():
                return math.nan
            # A count of zero leaves no gradient, whatever slope its sum was given.
            slopes = formula.slopes(used + _constants(key), key.flow) / np.where(formula.adds, 1, batches)
            slopes[(true_slopes == 0) & (sums == 0) & formula.adds & self._is_over_nothing(formula, sums)] = 0
            if factor is None and slopes.any():
                largest = np.abs(slopes).argmax()
                factor = float(true_slopes[largest] / slopes[largest])
            if not np.allclose(slopes * (1.0 if factor is None else factor), true_slopes, tolerance, 0):
                return None
        return 1.0 if factor is None or is_close(factor, 1.0, tolerance / 10) else factor

    @staticmethod
    def _is_over_nothing(formula: Formula, sums: np.ndarray) -> bool:
        return bool(formula.counts) and not any(sums[formula.slices[n]].any() for n in formula.counts)


def _constants(key: Key) -> np.ndarray:
    return np.frombuffer(key.constants)
