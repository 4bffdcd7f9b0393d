"""Checks what `balanced` assumes: that a sample's loss does not depend on its padding, or on its neighbours.

A short and a long sample run together, and each with a copy of itself. The sums of their losses must add up.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch

from disttrain import nested
from disttrain.backends.precision import computes_in_16_bits
from disttrain.data import MicroBatch
from disttrain.data.collating import Collated
from disttrain.events import InnerEvents
from disttrain.losses.terms import TOTAL
from disttrain.losses.trials import numbers_of
from disttrain.runtime import comm, eager, rng
from disttrain.supervised import Trainer
from disttrain.supervised.dry_run import in_eval_mode, with_copies
from disttrain.supervised.step import TrainingStep

# A device may compute in TF32.
_TOLERANCE, _TOLERANCE_ON_A_DEVICE, _TOLERANCE_IN_16_BITS = 5e-5, 1e-3, 3e-2
# How many windows may pass until rank 0 has read samples of two lengths.
_LOOKS = 8
_DEPENDS_ON_WIDTH = (
    "A sample's loss changes when it is padded beside a longer one, so balanced changes the updates, and they are not "
    "those of one large batch. Mask the padding in the model's attention and pooling, and leave it out of the loss and "
    "of its count. Or leave balanced out."
)


class PaddingCheck:
    def attach(self, trainer: Trainer) -> None:
        trainer.add_event_handler(InnerEvents.PREPARED | InnerEvents.DATA_CHANGED, self._follow_data)
        trainer.add_event_handler(InnerEvents.ACCUMULATION_STARTED, self._check)

    def _follow_data(self, trainer: Trainer) -> None:
        self._looks = _LOOKS if trainer.iterator.source.regroups and trainer.step.checks.is_on("padding") else 0

    def _check(self, trainer: Trainer) -> None:
        step, source = trainer.step, trainer.iterator.source
        if self._looks and (step.loss.router.plan is not None or step.objective.is_declared):
            batches, source.width_trial = source.width_trial, None
            with step.side_effects.norms.frozen():
                is_done = _Trial(step).run(batches)
            self._looks = 0 if is_done else self._looks - 1


class _Trial:
    """All ranks run the same batches, since a sharded model communicates, and so they also fail alike."""

    def __init__(self, step: TrainingStep) -> None:
        self._backend, self._objective, self._checks = step.backend, step.objective, step.checks
        self._examiner, self._plan, self._joins = step.loss.examiner, step.loss.router.plan, step.loss.reduction.joins

    def run(self, trial: list[Collated] | None) -> bool:
        """`trial` counts on rank 0 only. Returns whether it had one."""
        batches = comm.broadcast_object("share batches of two widths", trial and self._split(trial))
        if not batches:
            return batches is not None
        if len({tuple(tensor.shape for tensor in nested.tensors(micro.x)) for micro in batches}) == 1:
            comm.announce("short and long samples give batches of one shape, so balanced saves no padding")
        calm = in_eval_mode(self._backend.model, but=set(self._examiner.modules.computing))
        with self._examiner.dry_run() as self._snapshot, eager.forced(), calm:
            try:
                differs = self._differs(batches)
            except Exception as error:  # The script's code need not work on these batches, or in eval mode.
                comm.announce(f"balanced is taken on trust, since batches of two samples raise {type(error).__name__}")
                differs = False
        if differs:
            self._checks.stop("padding", _DEPENDS_ON_WIDTH)
        return True

    def _split(self, trial: list[Collated]) -> list[MicroBatch]:
        batches = [MicroBatch(batch, 0, origin=origin) for batch, origin in trial]
        with rng.preserved(self._backend.device), suppress(Exception):
            for micro in batches:
                self._objective.measure(micro, 0, 0)
                micro.batch = None
            if self._objective.adapter.prepare_batch is None or not self._preparing_draws():
                return batches
        return []

    def _preparing_draws(self) -> bool:
        after = rng.host_states()
        rng.seed_all(rng.derive(0, "prepare"))
        return after != rng.host_states()

    def _differs(self, batches: list[MicroBatch]) -> bool:
        if self._joins:
            return self._judge(batches, self._first_rows, self._rows_differ)
        return self._judge(batches, self._sums if self._plan is None else self._inputs, self._sums_differ)

    def _judge(self, batches: list[MicroBatch], measure: Callable[..., Any], compare: Callable[..., bool]) -> bool:
        """By rank 0's verdict, since devices may round differently."""
        short, long, both = (measure(micro, seed=0) for micro in batches)
        if not comm.broadcast_object("judge the padding", compare(short, long, both)):
            return False
        # A model that draws even in eval mode gives other numbers whatever the width.
        again = measure(batches[2], seed=1)
        return not comm.broadcast_object("judge the padding", compare(both, both, again))

    @property
    def _tolerance(self) -> float:
        backend = self._backend
        if computes_in_16_bits(backend.model, backend.low_dtype):
            return _TOLERANCE_IN_16_BITS
        return _TOLERANCE if backend.device.type == "cpu" else _TOLERANCE_ON_A_DEVICE

    def _predict(self, micro: MicroBatch, seed: int) -> MicroBatch:
        self._snapshot.restore()
        rng.seed_all(seed, self._backend.device)
        return self._examiner.predict(with_copies(micro, self._backend.device), None)

    def _inputs(self, micro: MicroBatch, seed: int) -> list[float]:
        """The sums in the loss's formula. NaN if these samples take it another way."""
        assert self._plan is not None and self._plan.formula is not None
        self._snapshot.restore()
        rng.seed_all(seed, self._backend.device)
        formula = self._plan.formula
        row = formula.match(self._examiner.trace(micro, self._plan.traces_model))
        return [math.nan] if row is None else numbers_of(formula, row.values)[formula.adds].tolist()

    def _sums(self, micro: MicroBatch, seed: int) -> list[float]:
        """Each term's loss before its division, and what it is divided by."""
        counter = self._objective.counter
        terms = self._objective.terms(self._backend, self._predict(micro, seed))
        if counter.adds_up:
            return [terms[TOTAL].item()]
        counts = micro.term_counts or {TOTAL: micro.count}
        return [x for name, n in sorted(counts.items()) for x in (terms[name].item() * n if n else 0.0, n)]

    def _sums_differ(self, short: Sequence[float], long: Sequence[float], both: Sequence[float]) -> bool:
        if not all(map(math.isfinite, [*short, *long, *both])):
            return False
        return any(
            abs(first + second - 2 * joined) > self._tolerance * (abs(first) + abs(second)) + 1e-6
            for first, second, joined in zip(short, long, both, strict=False)
        )

    def _first_rows(self, micro: MicroBatch, seed: int) -> list[torch.Tensor]:
        """A global loss does not add up, but the outputs that it joins have one shape at any width."""
        outputs = nested.tensors(self._predict(micro, seed).y_pred)
        return [output[0].float().cpu() for output in outputs if output.ndim and output.is_floating_point()]

    def _rows_differ(self, short: Sequence[torch.Tensor], _: object, both: Sequence[torch.Tensor]) -> bool:
        pairs = [(alone, padded) for alone, padded in zip(short, both, strict=False) if alone.shape == padded.shape]
        return any((alone - padded).norm() > 4 * self._tolerance * alone.norm() + 1e-6 for alone, padded in pairs)
