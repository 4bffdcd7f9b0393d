"""Looks after what a pass changes beside the model's gradients, so that it is the same on any layout."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from torch import Tensor, nn

from disttrain.backends import DistributedModel, submodules
from disttrain.data import MicroBatch
from disttrain.models.batch_norm import SyncBatchNorms, uses_its_batch
from disttrain.models.buffers import Buffers
from disttrain.models.loss_parameters import LossParameters
from disttrain.models.running_statistics import RunningStatistics
from disttrain.models.stateful_layers import PowerIteration
from disttrain.runtime import comm, progress
from disttrain.supervised.objective import Objective


class _Copies(NamedTuple):
    of_model: dict[str, Tensor | None]
    of_loss: dict[str, Tensor | None]


class SideEffects:
    """The buffers of the model and of the loss, `spectral_norm`'s vectors, and the gradients of a loss's parameters.

    An update is `begin_window`, `around` for each micro-batch and `end_window`, and then `keep` or `discard`.
    """

    def __init__(self, backend: DistributedModel, objective: Objective, sync_batchnorm: bool) -> None:
        self._backend, self._objective = backend, objective
        of_model, of_loss = backend.info.modules, self._modules_of_the_loss()
        self.norms = SyncBatchNorms(of_model | of_loss, sync_batchnorm)
        self._all_statistics = [
            RunningStatistics(module for module in modules.values() if module not in self.norms)
            for modules in (of_model, of_loss)
        ]
        self._statistics: list[RunningStatistics] = []
        self._power_iteration = PowerIteration(of_model)
        self.loss_parameters = LossParameters()
        self._loss_buffers = Buffers(of_loss.items())
        self._before = _Copies({}, {})
        self._joins = False
        # Whether a window has begun and is neither kept nor discarded, and whether none has been kept in this run.
        self.is_open, self.is_first_update = False, True
        # The batch whose passes are running, or were when an exception ended them.
        self.current: MicroBatch | None = None

    def _modules_of_the_loss(self) -> dict[str, nn.Module]:
        loss_fn, of_model = self._objective.loss_fn, set(map(id, self._backend.model.modules()))
        found = loss_fn.named_modules(prefix="loss_fn") if isinstance(loss_fn, nn.Module) else []
        return {name: module for name, module in found if id(module) not in of_model}

    def parameters_of_the_loss(self) -> list[nn.Parameter]:
        """Those that it owns. A loss may also hold the model, to read its weights."""
        loss_fn = self._objective.loss_fn
        return self._backend.foreign(submodules.own_parameters(loss_fn)) if isinstance(loss_fn, nn.Module) else []

    def normalises_each_batch(self) -> bool:
        trained, modules = self._backend.modes.trained(), self._backend.info.modules
        return any(uses_its_batch(norm, name in trained) for name, norm in modules.items() if norm not in self.norms)

    @contextmanager
    def training(self) -> Iterator[None]:
        """Open during a trainer's `run`, from before any resume."""
        self._backend.modes.start_run()
        self.is_open, self.is_first_update = False, True
        self.loss_parameters = LossParameters(self.parameters_of_the_loss())
        if comm.world.size > 1:
            self.loss_parameters.start_from_first_rank(self._backend.device)
        of_model, of_loss = self._all_statistics
        try:
            with self.norms.installed(), of_model.counting_calls(), of_loss.counting_calls():
                yield
        finally:
            # An exception may have left half a window's gradient in them.
            self.loss_parameters.discard()

    def _copy_buffers(self) -> _Copies:
        return _Copies(self._backend.info.copy_buffers(), self._loss_buffers.copy())

    def _restore_buffers(self, copies: _Copies) -> None:
        self._backend.info.restore_buffers(copies.of_model)
        self._loss_buffers.restore(copies.of_loss, self._backend.device)

    @contextmanager
    def first_pass(self, joins: bool) -> Iterator[None]:
        """Around a dry run of the window's batches, before `begin_window`."""
        copies, self._joins = self._copy_buffers(), joins
        self._power_iteration.begin_window()
        yield
        self._restore_buffers(copies)

    def begin_window(self, joins: bool) -> None:
        """`joins` says that the loss is given the outputs of all ranks' batches."""
        self._backend.modes.begin_window()
        self.is_open, self._joins, self._before = True, joins, self._copy_buffers()
        if self._power_iteration.slots:
            self._power_iteration.begin_window()
        if self.loss_parameters.parameters:
            self.loss_parameters.begin_window()
        of_model, of_loss = self._all_statistics
        # A loss that is given the joined outputs sees all batches on every rank, so its statistics need no merging.
        self._statistics = [found for found in ([of_model] if joins else [of_model, of_loss]) if found.layers]
        for statistics in self._statistics:
            statistics.begin_window()

    @contextmanager
    def around(self, micro: MicroBatch) -> Iterator[None]:
        """Around the passes over one batch. Buffers such as BatchNorm's must never learn of a filler."""
        progress.enter(progress.FORWARD)
        self.current, norms = micro, self.norms
        copies = [(table, table.copy()) for table in self._changed_by_a_filler()] if micro.is_filler else ()
        norms.in_pass, norms.is_filler = True, micro.is_filler
        try:
            yield
        finally:
            norms.in_pass = False
        if self._power_iteration.slots:
            self._power_iteration.after_batch()
        for table, copy in copies:
            # Statistics that span the ranks have followed the others' real batches.
            own = {name: values for name, values in copy.items() if table.slots[name][0] not in norms}
            table.restore(own, self._backend.device)
        if self.is_open:
            for statistics in self._statistics:
                statistics.after_batch(micro.position, micro.is_filler)
        self.current = None

    def _changed_by_a_filler(self) -> list[Buffers]:
        # A loss that sees all batches sees no filler, also on a rank that has one. torch's own change no buffer.
        if self._joins or self._objective.counter.knows_the_loss:
            return [self._backend.info.buffer_table]
        return [self._backend.info.buffer_table, self._loss_buffers]

    def end_window(self) -> None:
        if self._power_iteration.slots:
            self._power_iteration.end_window()
        if self.loss_parameters.parameters:
            self.loss_parameters.end_window(self._backend.loss_scale.value(), self._backend.device)

    def checksum(self) -> int:
        """Equal on ranks whose backward passes reached the same parameters, and whose buffers have the same shapes."""
        checksum = self._backend.usage_checksum()
        return zlib.crc32(self._backend.info.buffer_table.describe(), checksum) if self._before.of_model else checksum

    def usage_agrees(self, checksums_agree: bool) -> bool:
        """Whether all ranks' backward passes reached the same parameters."""
        if checksums_agree or not self._before.of_model:
            return checksums_agree
        return comm.all_equal("compare the used parameters", self._backend.usage_checksum())

    def keep(self, checksums_agree: bool) -> None:
        """Make the buffers of all ranks equal, once the optimizers have stepped."""
        self.is_open = self.is_first_update = False
        self.loss_parameters.keep()
        self._backend.finish_update()
        for statistics in self._statistics:
            statistics.merge()
        if self._before.of_model and comm.world.size > 1:
            # Of the other buffers rank 0's win, as under DDP, so that evaluation and checkpoints see one model.
            self._backend.info.buffer_table.share(checksums_agree, self._backend.device)

    def discard(self, overflow: bool) -> None:
        """Drop this window's gradients and what it did to the buffers. `overflow` lowers the loss scale."""
        self.is_open = False
        self._restore_buffers(self._before)
        self.loss_parameters.discard()
        self._backend.discard_update(overflow)
