"""Forward passes that only measure, and leave no trace."""

import dataclasses
import math
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from disttrain import nested
from disttrain.backends import DistributedModel
from disttrain.backends.parts import Borrowed
from disttrain.backends.precision import computes_in_16_bits
from disttrain.data import MicroBatch
from disttrain.data.keywords import Keywords
from disttrain.losses.kinds import Kind, Measured, kind_from_parts, kind_of
from disttrain.losses.own_loss import own_loss
from disttrain.losses.parts import Layout, Outputs, joined
from disttrain.losses.reductions import Reductions
from disttrain.models.buffers import Buffers
from disttrain.runtime import comm, eager, rng
from disttrain.supervised.recipe import Recipe

# A kernel's rounding depends on the size of its batch. The first also covers TF32.
_TOLERANCE, _TOLERANCE_IN_16_BITS = 1e-3, 3e-2


class Rehearsal:
    """All ranks must make the same calls, since a sharded model communicates as it runs."""

    def __init__(self, backend: DistributedModel | Borrowed, recipe: Recipe) -> None:
        self._backend, self._recipe = backend, recipe
        self._buffers = Buffers(backend.model.named_modules())
        # The labels that the loss was seen to ignore.
        self.ignored: set[int] = set()

    @contextmanager
    def without_effects(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(rng.preserved(self._backend.device))
            stack.enter_context(eager.forced())
            stack.enter_context(torch.no_grad())
            # The real pass gives the model's warnings, and checkpointing would complain of the missing gradients.
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            stack.callback(self._backend.reshard)
            yield

    def predict(self, micro: MicroBatch) -> MicroBatch:
        with self._buffers_kept():
            # The model and the loss get copies, since they may write to them.
            x, y = nested.map_all_tensors(Tensor.clone, (micro.x, micro.y))
            return self._recipe.predict(self._backend, dataclasses.replace(micro, x=x, y=y))

    @contextmanager
    def _buffers_kept(self) -> Iterator[None]:
        buffers = self._buffers.copy()
        try:
            yield
        finally:
            self._buffers.restore(buffers, self._backend.device)

    def measure(self, micro: MicroBatch) -> Measured:
        x = nested.map_all_tensors(Tensor.clone, micro.x)
        with self._buffers_kept(), Reductions(x) as reductions:
            y_pred = self._recipe.predict(self._backend, dataclasses.replace(micro, x=x, y=None)).y_pred
        self.ignored |= reductions.ignored
        loss = own_loss(y_pred)
        return Measured(loss.item(), reductions.terms_of(loss))

    def examine(self, micro: MicroBatch) -> Kind:
        """Compare a batch's loss with those of two parts of it. All ranks give the same batch, and so fail alike."""
        rng.seed_all(0, self._backend.device)
        kind = kind_of([self.measure(micro)])
        if _of_first_rank(kind) not in (Kind.MEAN, Kind.SUM):
            return kind
        try:
            with in_eval_mode(self._backend.model):
                return self._examine_parts(micro)
        except Exception:  # A model need not work on a part of a batch, or give a loss in eval mode.
            return Kind.UNKNOWN if kind is Kind.SUM else kind

    def _examine_parts(self, micro: MicroBatch) -> Kind:
        whole, *parts = _whole_and_parts(micro)
        measured, measured_parts = self.measure(whole), [self.measure(part) for part in parts]
        tolerance = (
            _TOLERANCE_IN_16_BITS if computes_in_16_bits(self._backend.model, self._backend.low_dtype) else _TOLERANCE
        )
        kind = _of_first_rank(kind_from_parts(measured, measured_parts, tolerance))
        if kind in (Kind.MEAN, Kind.SUM):
            return kind
        is_random = not math.isclose(self.measure(whole).loss, measured.loss, rel_tol=1e-6)
        return kind_from_parts(measured, measured_parts, None) if is_random else kind


def _of_first_rank(kind: Kind) -> Kind:
    """Devices may round differently, and must still run the same passes."""
    return comm.broadcast_object("judge the model's loss", kind)


def _whole_and_parts(micro: MicroBatch) -> list[MicroBatch]:
    given, samples, has_lists = Outputs(micro.x, None, micro.samples), micro.samples, isinstance(micro.x, Keywords)
    if samples == 1:
        inputs = [joined(given, given, has_lists, any_axis=False), given, given]
    else:
        layout, middle = Layout(samples, (0,), has_lists), max(1, samples // 3)
        inputs = [given, layout.cut(given, 0, middle), layout.cut(given, middle, samples)]
    return [dataclasses.replace(micro, x=part.y_pred, samples=part.samples) for part in inputs]


@contextmanager
def in_eval_mode(model: nn.Module) -> Iterator[None]:
    """Dropout would hide a difference, and BatchNorm has a check of its own."""
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True
