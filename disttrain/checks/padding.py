"""Checks what `balanced` assumes: that a sample's loss does not depend on its padding, or on its neighbours.

A short and a long sample run together, and each with a copy of itself. The sums of their losses must add up.
"""

import copy
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from disttrain import nested
from disttrain.backends.precision import computes_in_16_bits
from disttrain.data import MicroBatch
from disttrain.data.balancing import BalancedSource
from disttrain.data.sizes import Collate, Collated
from disttrain.events import InnerEvents
from disttrain.losses.terms import TOTAL
from disttrain.losses.trials import numbers_of
from disttrain.runtime import comm, eager, rng
from disttrain.supervised import Trainer
from disttrain.supervised.dry_run import in_eval_mode, with_copies
from disttrain.supervised.step import TrainingStep

# A device may compute in TF32.
_TOLERANCE, _TOLERANCE_ON_A_DEVICE, _TOLERANCE_IN_16_BITS = 5e-5, 1e-3, 3e-2
# How many windows may pass until one has samples of two lengths, and how many batches are compared with `lengths`.
_MOST_WINDOWS, _COMPARED_BATCHES = 8, 32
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
        self._windows_left = _MOST_WINDOWS if trainer.step.checks.is_on("padding") else 0
        # Of rank 0's first micro-batches: the stated lengths, and the elements per row. None once they are judged.
        self._sizes: list[tuple[list[float], float]] | None = [] if comm.world.rank == 0 else None

    def _check(self, trainer: Trainer) -> None:
        step, source = trainer.step, trainer.iterator.source
        if not isinstance(source, BalancedSource):
            return
        real = [micro for micro in trainer.window.local_batches if not micro.is_filler]
        for micro in real:
            self._compare_with_lengths(micro)
        if self._windows_left and (step.loss.router.plan is not None or step.objective.is_declared):
            self._windows_left -= 1
            if indices := _short_and_long(real, source.shared):
                self._windows_left = 0
                own = _trial_batches(step, source, indices) if comm.world.rank == 0 else []
                if batches := comm.broadcast_object("share batches of two widths", own):
                    with step.side_effects.norms.frozen():
                        _Trial(step).run(batches)

    def _compare_with_lengths(self, micro: MicroBatch) -> None:
        """Announce wrong lengths. They change no update, but cost the gain and the bound on memory."""
        if self._sizes is None or not micro.lengths:
            return
        self._sizes.append((micro.lengths, nested.elements(micro.batch) / len(micro.lengths)))
        # Whether a collate function pads or joins, samples that are all shorter cannot make much larger rows.
        pairs = itertools.permutations(self._sizes, 2)
        if any(short[0] <= long[-1] and row > 2 * other > 0 for (short, row), (long, other) in pairs):
            self._sizes = None
            comm.announce(
                "the lengths given to balanced do not match the batches, so it saves less padding, and max_tokens "
                "does not bound memory; lengths[i] must be that of loader.dataset[i], after any shuffle or split"
            )
        elif len(self._sizes) == _COMPARED_BATCHES:
            self._sizes = None


def _short_and_long(batches: list[MicroBatch], is_shared: bool) -> list[Any]:
    """Return the indices of two samples of the window that rank 0 can load, or none if all are equally long."""
    own = [
        sample
        for micro in batches
        for sample in zip(micro.lengths or (), micro.places or (), micro.indices, strict=False)
    ]
    everyone = comm.gather_objects("choose samples of two lengths", own)
    samples = sorted(itertools.chain(*everyone) if is_shared else everyone[0], key=lambda found: (-found[0], found[1]))
    lengths = [length for length, _, _ in samples]
    if len(set(lengths)) < 2:
        return []
    # The shortest sample may have no target, and the longest is slow.
    short, long = 3 * len(lengths) // 4, len(lengths) // 8
    if lengths[long] < 1.5 * lengths[short]:
        short, long = -1, 0
    return [samples[short][2], samples[long][2]]


def _trial_batches(step: TrainingStep, source: BalancedSource, indices: list[Any]) -> list[MicroBatch]:
    """Return the short sample twice, the long one twice, and the two together. Empty if those cannot be compared."""
    with rng.preserved(step.backend.device):
        try:
            collated = source.load_samples(indices, functools.partial(_collate_pairs, source.fetcher.collate))
            batches = [MicroBatch(batch, 0, origin=origin) for batch, origin in collated]
            for micro in batches:
                step.objective.measure(micro, 0, 0)
                micro.batch = None
        except Exception:  # The script's code need not work on these batches.
            return []
        # `measure` seeds the generators for `prepare_batch`, so seeding them again shows whether that has drawn.
        after = rng.host_states()
        rng.seed_all(rng.derive(0, "prepare"))
        return batches if step.objective.adapter.prepare_batch is None or after == rng.host_states() else []


def _collate_pairs(collate: Collate, samples: Any) -> list[Collated]:
    """Collate the three batches. Empty if that draws, as masking tokens does, since they would differ anyway."""
    if not isinstance(samples, list):
        return []
    before = rng.host_states()
    batches = [collate([copy.deepcopy(samples[n]) for n in pair], 2) for pair in ((0, 0), (1, 1), (0, 1))]
    return batches if rng.host_states() == before else []


class _Trial:
    """Runs the three batches. All ranks run the same, since a sharded model communicates, and so they fail alike."""

    def __init__(self, step: TrainingStep) -> None:
        self._backend, self._objective, self._checks = step.backend, step.objective, step.checks
        self._examiner, self._plan, self._joins = step.loss.examiner, step.loss.router.plan, step.loss.reduction.joins

    def run(self, batches: list[MicroBatch]) -> None:
        if len({tuple(tensor.shape for tensor in nested.tensors(micro.x)) for micro in batches}) == 1:
            comm.announce("short and long samples give batches of one shape, so balanced saves no padding")
        eval_mode = in_eval_mode(self._backend.model, but=set(self._examiner.modules.computing))
        with self._examiner.dry_run() as self._snapshot, eager.forced(), eval_mode:
            try:
                differs = self._differs(batches)
            except Exception as error:  # The script's code need not work on these batches, or in eval mode.
                comm.announce(f"balanced is taken on trust, since batches of two samples raise {type(error).__name__}")
                differs = False
        if differs:
            self._checks.stop("padding", _DEPENDS_ON_WIDTH)

    def _differs(self, batches: list[MicroBatch]) -> bool:
        if self._joins:
            return self._judge(batches, self._first_rows, self._rows_differ)
        return self._judge(batches, self._sums if self._plan is None else self._formula_sums, self._sums_differ)

    def _judge(self, batches: list[MicroBatch], measure: Callable[..., Any], compare: Callable[..., bool]) -> bool:
        """Whether padding changes what `measure` finds. Rank 0 decides, since devices may round differently."""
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

    def _formula_sums(self, micro: MicroBatch, seed: int) -> list[float]:
        """Return the sums in the loss's formula. NaN if these samples take it another way."""
        assert self._plan is not None and self._plan.formula is not None
        self._snapshot.restore()
        rng.seed_all(seed, self._backend.device)
        formula = self._plan.formula
        row = formula.match(self._examiner.trace(micro, self._plan.traces_model))
        return [math.nan] if row is None else numbers_of(formula, row.values)[formula.adds].tolist()

    def _sums(self, micro: MicroBatch, seed: int) -> list[float]:
        """Return each term's loss before its division, and what it is divided by."""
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
        """Return the first sample's outputs. A global loss does not add up, but these have one shape at any width."""
        outputs = nested.tensors(self._predict(micro, seed).y_pred)
        return [output[0].float().cpu() for output in outputs if output.ndim and output.is_floating_point()]

    def _rows_differ(self, short: Sequence[torch.Tensor], _: object, both: Sequence[torch.Tensor]) -> bool:
        pairs = [(alone, padded) for alone, padded in zip(short, both, strict=False) if alone.shape == padded.shape]
        return any((alone - padded).norm() > 4 * self._tolerance * alone.norm() + 1e-6 for alone, padded in pairs)
