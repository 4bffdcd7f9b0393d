"""Checks what `balanced` assumes: that a sample's loss does not depend on its padding, or on its neighbours.

A short and a long sample run together, and each with a copy of itself. The sums of their losses must add up.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch

from disttrain import nested
from disttrain.backends import DistributedModel
from disttrain.backends.precision import computes_in_16_bits
from disttrain.data import MicroBatch
from disttrain.data.collating import Collated
from disttrain.losses.copies import copy_of
from disttrain.losses.kinds import Kind
from disttrain.losses.terms import TOTAL, with_total
from disttrain.runtime import comm, rng
from disttrain.runtime.checks import Checks
from disttrain.runtime.placement import MovingOperands
from disttrain.supervised.objective import Objective, WholeBatchCounter
from disttrain.supervised.own_objective import OwnCounter
from disttrain.supervised.rehearsal import Rehearsal, in_eval_mode

# A device may compute in TF32.
_TOLERANCE, _TOLERANCE_ON_A_DEVICE, _TOLERANCE_IN_16_BITS = 5e-5, 1e-3, 3e-2
_DEPENDS_ON_WIDTH = (
    "A sample's loss changes when it is padded beside a longer one, so balanced changes the updates, and they are not "
    "those of one large batch. Mask the padding in the model's attention and pooling, and leave it out of the loss and "
    "of its count. Or leave balanced out."
)


class WidthCheck:
    """All ranks run the same batches, since a sharded model communicates, and so they also fail alike."""

    def __init__(self, backend: DistributedModel, objective: Objective, checks: Checks) -> None:
        self._backend, self._objective, self._checks = backend, objective, checks
        self._rehearsal = Rehearsal(backend, objective.recipe)

    def run(self, trial: list[Collated] | None) -> bool:
        """`trial` counts on rank 0 only. Returns whether it had one."""
        batches = comm.broadcast_object("share batches of two widths", trial and self._split(trial))
        if not batches:
            return batches is not None
        if len({tuple(tensor.shape for tensor in nested.tensors(micro.x)) for micro in batches}) == 1:
            comm.announce("short and long samples give batches of one shape, so balanced saves no padding")
        with self._rehearsal.without_effects(), in_eval_mode(self._backend.model):
            try:
                differs = self._differs(batches)
            except Exception:  # The script's code need not work on these batches, or in eval mode.
                differs = False
        if differs:
            self._checks.tell("padding", _DEPENDS_ON_WIDTH)
        return True

    def _split(self, trial: list[Collated]) -> list[MicroBatch]:
        batches = [MicroBatch(batch, 0, origin=origin) for batch, origin in trial]
        with rng.preserved(self._backend.device), suppress(Exception):
            for micro in batches:
                self._objective.measure(micro, 0, 0)
                micro.batch = None
            if self._objective.recipe.prepare_batch is None or not self._preparing_draws():
                return batches
        return []

    def _preparing_draws(self) -> bool:
        after = rng.host_states()
        rng.seed_all(rng.derive(0, "prepare"))
        return after != rng.host_states()

    def _differs(self, batches: list[MicroBatch]) -> bool:
        if isinstance(self._objective.counter, WholeBatchCounter):
            return self._judge(batches, self._first_rows, self._rows_differ)
        return self._judge(batches, self._sums, self._sums_differ)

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

    def _sums(self, micro: MicroBatch, seed: int) -> list[float]:
        """Each term's loss before its division, and what it is divided by."""
        objective, backend, counter = self._objective, self._backend, self._objective.counter
        rng.seed_all(seed, backend.device)
        if isinstance(counter, OwnCounter):
            measured = self._rehearsal.measure(micro)
            if counter.kind is Kind.MEAN:
                return [measured.total, measured.main.divisor]
            # Any other kind has a warning of its own.
            return [measured.loss] if counter.adds_up else []
        micro, loss_fn = self._rehearsal.predict(micro), copy_of(objective.loss_fn, backend.model)
        with MovingOperands():
            terms = with_total(backend.compute_loss(loss_fn, micro.y_pred, micro.y))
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
        rng.seed_all(seed, self._backend.device)
        outputs = nested.tensors(self._rehearsal.predict(micro).y_pred)
        return [output[0].float().cpu() for output in outputs if output.ndim and output.is_floating_point()]

    def _rows_differ(self, short: Sequence[torch.Tensor], _: object, both: Sequence[torch.Tensor]) -> bool:
        pairs = [(alone, padded) for alone, padded in zip(short, both, strict=False) if alone.shape == padded.shape]
        return any((alone - padded).norm() > 4 * self._tolerance * alone.norm() + 1e-6 for alone, padded in pairs)
