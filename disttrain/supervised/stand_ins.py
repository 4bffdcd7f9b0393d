"""Finds a batch's denominators without a forward pass, by giving the loss zeros in place of the outputs."""

import dataclasses
from typing import Any

import numpy as np

from disttrain import nested
from disttrain.data import MicroBatch
from disttrain.losses.formula import Formula
from disttrain.losses.tracing import Trace
from disttrain.losses.trials import numbers_of
from disttrain.supervised.dry_run import with_copies
from disttrain.supervised.examiner import Examiner

_FEW_SHAPES, _MOST_SHAPES = 8, 1024


class StandIns:
    """Zeros will do where they give the same slopes as real outputs, as when the denominators count targets.

    That is tried once for each formula, and the real passes confirm it in every update. Each rank decides for itself,
    so a model with sharded weights, whose passes all ranks must share, always runs.
    """

    def __init__(self, examiner: Examiner) -> None:
        self._examiner = examiner
        # By the shapes of an input, zeros like its outputs. They are expanded, and take no memory.
        self._zeros: dict[Any, Any] = {}
        # By a formula's signature, whether zeros will do.
        self.will_do: dict[str, bool] = {}

    @property
    def save_the_pass(self) -> bool:
        """Whether zeros will do, and the batches have so few shapes that hardly any must run to show its outputs'."""
        return any(self.will_do.values()) and len(self._zeros) <= _FEW_SHAPES

    def trace(self, micro: MicroBatch, formula: Formula) -> tuple[Trace, bool]:
        """Trace a batch's loss inside a dry run. Also returns whether that was on zeros."""
        examiner = self._examiner
        is_settled = not (formula.tests or formula.zeros.any() or formula.unproven.any())
        if not (is_settled and examiner.backend.whole_weights and self.will_do.get(formula.signature, True)):
            return examiner.trace(micro, False), False
        shapes = tuple(tensor.shape for tensor in nested.tensors(micro.x) if not tensor.is_nested)
        is_known = formula.signature in self.will_do and shapes in self._zeros
        if is_known and (trace := self._on_zeros(micro, shapes, formula)):
            return trace, True
        predicted = examiner.predict(with_copies(micro, examiner.backend.device), None)
        if len(self._zeros) < _MOST_SHAPES and not any(tensor.is_nested for tensor in nested.tensors(predicted.y_pred)):
            self._zeros[shapes] = nested.map_all_tensors(lambda t: t.new_zeros(()).expand(t.shape), predicted.y_pred)
        real = Trace(micro.y, micro.samples)
        examiner.compute(predicted, real)
        if formula.signature not in self.will_do and formula.row_of(real) is not None:
            on_zeros = self._on_zeros(micro, shapes, formula)
            self.will_do[formula.signature] = on_zeros is not None and _have_equal_slopes(formula, real, on_zeros)
        return real, False

    def _on_zeros(self, micro: MicroBatch, shapes: Any, formula: Formula) -> Trace | None:
        device, trace = self._examiner.backend.device, Trace(micro.y, micro.samples)
        y = nested.to_device(with_copies(micro, device).y, device)
        try:
            self._examiner.compute(dataclasses.replace(micro, y_pred=self._zeros[shapes], y=y), trace)
        except Exception:  # The user's loss need not work on zeros. The real outputs are then used.
            return None
        return None if formula.row_of(trace) is None else trace


def _have_equal_slopes(formula: Formula, *traces: Trace) -> bool:
    real, on_zeros = (numbers_of(formula, row.values) for row in map(formula.row_of, traces) if row)
    others = ~formula.numerators
    if not np.isfinite(on_zeros).all() or not np.array_equal(real[others], on_zeros[others]):
        return False
    # Doubled numerators show a formula that is not linear in them, such as a root, even if the outputs are near zero.
    doubled = np.where(formula.numerators, 2 * real + 1, real)
    return np.array_equal(formula.slopes(real, None), formula.slopes(doubled, None))
