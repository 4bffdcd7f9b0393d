"""Watches the first run of a script's trainer, on every rank, and adds updates of its own at the end."""

import dataclasses
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn
from unittest.mock import patch

import torch

from disttrain import backends, nested
from disttrain.data import MicroBatch
from disttrain.errors import ConfigurationError
from disttrain.events import Events, Priority
from disttrain.models.batch_norm import uses_its_batch
from disttrain.runtime import comm, rng, verifying
from disttrain.shards import Shard
from disttrain.supervised.trainer import Trainer
from disttrain.verify import added, determinism, sketch
from disttrain.verify.batches import SampleFinder, Samples
from disttrain.verify.plain import as_one_batch, plain_gradient
from disttrain.verify.record import (
    NOT_ONE_PROCESS,
    SWITCHED_OFF,
    AddedWindow,
    Batch,
    Gradient,
    Request,
    RunRecord,
    Update,
)
from disttrain.verify.sketch import sketch_all

# Layouts start from different scales and overflow at different ones, so they would skip different updates.
FP16_LOSS_SCALE = 1024.0


@contextmanager
def recording(
    request: Request,
    rank: int,
    finish: Callable[[RunRecord], NoReturn],
    keep: Callable[[RunRecord], None] = lambda record: None,
) -> Iterator[None]:
    """Record the script that runs inside this block, and end it by calling `finish`.

    All ranks call `finish`, unless the record has a `failure`. They call `keep` before each added update,
    with the record that stands if that one never ends.
    """
    # Rank 0 draws alike in both runs. The others draw differently from it, as they would in a real run.
    rng.seed_all(rank)
    torch.manual_seed(rank)
    verifying.observer = observer = _Observer(request, finish, keep)
    warn = comm.warn

    def note_and_warn(message: str) -> None:
        observer.warnings.append(message)
        warn(message)

    try:
        with determinism.without_dropout(), observer.finder.watching(), patch.object(comm, "warn", note_and_warn):
            yield
    finally:
        verifying.observer = None


class _Observer:
    """Adjusts each trainer that the script creates to the request, and gives it a recorder."""

    def __init__(
        self, request: Request, finish: Callable[[RunRecord], NoReturn], keep: Callable[[RunRecord], None]
    ) -> None:
        self.request, self.finish, self.keep = request, finish, keep
        self.finder = SampleFinder()
        self.warnings: list[str] = []

    def prepare(self, model: Any, loss_fn: Any) -> None:
        if self.request.isolates:
            determinism.widen(model, loss_fn)

    def attach(self, trainer: Trainer) -> None:
        if self.request.isolates:
            determinism.isolate(trainer)
        if trainer.options.max_grad_norm is None:
            trainer.options.max_grad_norm = self.request.max_grad_norm
        _Recorder(trainer, self)

    def accumulation_steps(self, batch_size: int | None) -> int | None:
        request = self.request
        if request.global_batches is None:
            return None
        wanted, turn = request.global_batches, comm.world.size
        if batch_size and request.batch_size:
            wanted, turn = wanted * request.batch_size, turn * batch_size
        if wanted % turn:
            raise ConfigurationError(
                f"The reference cannot make the global batch of {wanted} from {comm.world.size} ranks with batches "
                f"of {batch_size}. Change the number of processes or the batch size."
            )
        return wanted // turn


class _Recorder:
    """Looks at each update before the script's handlers of an event have run, and after them.

    It attaches before the script does, so it comes first among the handlers of each priority.
    """

    def __init__(self, trainer: Trainer, observer: _Observer) -> None:
        self._trainer, self._observer, self._request = trainer, observer, observer.request
        before = {
            Events.FORWARD_COMPLETED: self._note_prediction,
            Events.LOSS_COMPUTED: self._note_loss,
            Events.GRADIENTS_COMPUTED: self._note_gradients,
            Events.STEP_COMPLETED: self._note_step,
            Events.STEP_SKIPPED: self._note_step,
            # The run must end before the script goes on to save a model that has barely trained.
            Events.TERMINATE: self._end_run,
            Events.COMPLETED: self._end_run,
        }
        after = {
            Events.ITERATION_STARTED: self._begin_update,
            Events.LOSS_COMPUTED: self._note_edited_loss,
            Events.GRADIENTS_COMPUTED: self._note_edited_gradients,
            Events.ITERATION_COMPLETED: self._end_update,
        }
        for event, handler in before.items():
            trainer.add_event_handler(event(priority=Priority.FIRST), handler)
        for event, handler in after.items():
            trainer.add_event_handler(event(priority=Priority.LAST), handler)
        trainer.add_event_handler(Events.ITERATION_COMPLETED(priority=Priority.LAST - 1), self._end_if_due)
        self._record: RunRecord | None = None
        self._first_batches = added.FirstBatches()
        # The kind of window that is being added.
        self._adding: str | None = None

    def _start(self) -> RunRecord:
        trainer, backend = self._trainer, self._trainer.backend
        determinism.clear_dropout_rates(trainer.model)
        if backend.loss_scale.state() is not None:
            backend.loss_scale.load(FP16_LOSS_SCALE, 0)
        self._initial_buffers, self._began = sketch.buffers(trainer), time.monotonic()
        self._other_parameters = sketch.other_loss_parameters(trainer)
        stored = {parameter.dtype for parameter in backend.parameters.values()}
        return RunRecord(
            backend=backend.name,
            ranks=comm.world.size,
            device=backend.device.type,
            threads=torch.get_num_threads(),
            mixed_precision=str(trainer.accelerator.mixed_precision),
            precision="bf16" if torch.bfloat16 in stored else "fp16" if torch.float16 in stored else backend.precision,
            global_batches=comm.world.size * trainer.iterator.batches_per_rank,
            batch_size=trainer.iterator.source.batch_size,
            global_batch_size=trainer.options.global_batch_size,
            drops_last_window=trainer.options.drop_last_window,
            drops_last_batch=getattr(trainer.iterator.loader, "drop_last", False) is True,
            file_max_grad_norm=backends.settings_of(trainer.accelerator).max_grad_norm,
            batch_norms=[],
            shapes={shard.spec.name: shard.spec.shape for shard in self._weights()},
            initial_weights=sketch_all(self._weights()),
            warnings=self._observer.warnings,
            is_balanced=trainer.iterator.source.regroups,
            widens_muon=determinism.widen_muon(trainer.step.optimizers.plain),
        )

    def _weights(self) -> list[Shard]:
        others = [sketch.whole(name, parameter) for name, parameter in self._other_parameters.items()]
        return self._trainer.step.parameters.weights() + others

    def _begin_update(self) -> None:
        trainer, window = self._trainer, self._trainer.window
        self._record = self._record or self._start()
        real = [micro for micro in window.local_batches if not micro.is_filler]
        self._batches, loaded = {}, []
        for micro in real:
            samples, sizes = self._observer.finder.find(trainer, micro, window.data_pass)
            self._batches[micro.position] = _describe(micro, samples, sizes)
            loaded.append(samples)
        if not self._adding:
            self._first_batches.note(real, loaded)
        elif not real:
            self._first_batches.refill(window.local_batches)
            trainer.state.batch = window.local_batches[0].batch

        self._plain: Gradient | str = SWITCHED_OFF
        if self._request.plain_check and (comm.world.size > 1 or trainer.backend.sharded):
            self._plain = NOT_ONE_PROCESS
        elif self._request.plain_check:
            self._plain = plain_gradient(trainer, real, loaded, self._record.precision, self._request)
        if isinstance(self._plain, Gradient) and self._plain.sizes:
            for batch, sizes_by_axis in zip(self._batches.values(), zip(*self._plain.sizes, strict=True), strict=True):
                batch.sizes = batch.sizes or list(sizes_by_axis)
        if self._request.joins_windows and comm.world.size == 1:
            self._join_window(real, loaded)

    def _join_window(self, real: list[MicroBatch], loaded: list[Samples | None]) -> None:
        """Replace the window with one batch, as synchronised BatchNorm saw it in the other run."""
        window, record = self._trainer.window, self._record
        assert record is not None
        if (pair := as_one_batch(self._trainer, real, loaded, record.precision)) is None:
            return
        whole = dataclasses.replace(real[0], x=pair[0], y=pair[1], samples=window.global_samples)
        whole.count, whole.weight = window.global_count, 1.0 if window.global_count else 0.0
        if whole.term_weights is not None:
            whole.term_weights = dict.fromkeys(whole.term_weights, 1.0)
            whole.term_counts = dict.fromkeys(whole.term_counts or (), 0.0) | whole.term_weights
        window.local_batches[:], window.global_batches = [whole], 1
        record.normalises_whole_windows = True

    def _micro_batch(self) -> MicroBatch:
        micro = self._trainer.state.micro_batch
        assert micro is not None
        return micro

    def _note_prediction(self) -> None:
        micro = self._micro_batch()
        self._pair = micro.y_pred, micro.y

    def _note_loss(self) -> None:
        micro = self._micro_batch()
        self._loss = micro.loss.item()

    def _note_edited_loss(self) -> None:
        micro = self._micro_batch()
        y_pred, y = self._pair
        del self._pair
        self._batches[micro.position].loss = final = micro.loss.item()
        same_loss = final == self._loss or (math.isnan(final) and math.isnan(self._loss))
        if isinstance(self._plain, Gradient) and not (same_loss and micro.y_pred is y_pred and micro.y is y):
            self._plain = "a handler changes the prediction or the loss of each batch"

    def _note_gradients(self) -> None:
        record = self._record
        assert record is not None
        if not record.updates:
            self._note_batch_norms(record)
        self._raw_gradients = sketch_all(self._trainer.step.parameters.gradients())
        self._weights_before_step, self._step = sketch_all(self._weights()), sketch.StepSnapshot(self._trainer)

    def _note_batch_norms(self, record: RunRecord) -> None:
        step = self._trainer.step
        norms = {name: norm for name, norm in step.backend.info.modules.items() if uses_its_batch(norm, norm.training)}
        if norms and record.ranks > 1:
            record.spans_batch_norms = all(map(step.side_effects.norms.spans_all_ranks, norms.values()))
            record.normalises_whole_windows = record.spans_batch_norms and record.global_batches == record.ranks
        record.batch_norms = [] if record.normalises_whole_windows else list(norms)

    def _note_edited_gradients(self) -> None:
        shards = self._trainer.step.parameters.gradients()
        self._gradients = sketch_all(shards)
        self._step.weigh_by(shards)

    def _note_step(self) -> None:
        self._weights_after_step = sketch_all(self._weights())

    def _end_update(self) -> None:
        trainer, state, record = self._trainer, self._trainer.state, self._record
        assert record is not None
        everyone = comm.gather_objects("compare the batches", list(self._batches.values()))
        batches = sorted((batch for found in everyone for batch in found), key=lambda batch: batch.position)
        weights, drifted = sketch.weights_and_drift(self._weights())
        changes, resolutions = self._step.changes()
        buffers = sketch.buffers(trainer)
        update = Update(
            added=self._adding,
            data_pass=trainer.window.data_pass,
            batches=batches,
            samples=state.samples,
            loss=state.loss,
            skip_reason=state.skip_reason,
            learning_rates=list(state.learning_rates),
            raw_gradients=self._raw_gradients,
            gradients=self._gradients,
            weights_before_step=self._weights_before_step,
            weights_after_step=self._weights_after_step,
            weights=weights,
            changes=changes,
            resolutions=resolutions,
            drifted=drifted,
            buffers=buffers,
            buffer_changes=sketch.buffer_changes(self._initial_buffers, buffers),
            plain=self._plain,
        )
        record.updates.append(update)

    def _end_if_due(self) -> None:
        assert self._record is not None
        if len(self._record.updates) == self._request.updates and not self._adding:
            self._end_run()

    def _end_run(self) -> None:
        record, request = self._record, self._request
        if record is None:
            return
        record.seconds = time.monotonic() - self._began
        if request.add_windows:
            record.windows = self._first_batches.windows(
                record.global_batches, with_fillers=not record.drops_last_window
            )
        elif request.windows:
            record.windows = request.windows
        if isinstance(record.windows, list):
            self._add(record, record.windows)
        self._observer.finish(record)

    def _add(self, record: RunRecord, windows: list[AddedWindow]) -> None:
        # A script whose batch size follows the number of ranks may rely on having one batch per rank.
        resized = self._request.batch_size not in (None, record.batch_size)
        # A rank may have had nothing but fillers so far.
        collate = self._first_batches.collate or getattr(self._trainer.iterator.loader, "collate_fn", None)
        # Some schedulers raise when they are stepped past their end. A warning would be about verify's batches.
        step = self._trainer.step
        step.checks.skipped.append("batch_size")
        with patch.object(step.schedule, "step"), patch.object(comm, "warn"):
            for window in windows:
                record.failure = "hung or crashed"
                self._observer.keep(record)
                self._adding = window.kind
                try:
                    self._trainer.run_window_of(added.data_of(window, collate, record.batch_size if resized else None))
                except Exception as error:  # Whatever the script raises on such a window goes into the verdict.
                    record.failure = f"raised {type(error).__name__}: {str(error).partition(chr(10))[0].rstrip('.')}"
                    return
        record.failure = None


def _describe(micro: MicroBatch, samples: Samples | None, sizes: list[int]) -> Batch:
    """Record a batch before the forward pass, which may write to its input. The loss is filled in later."""
    checksum = nested.fingerprint((micro.x, micro.y))
    found = [tensor for tensor in nested.tensors((micro.x, micro.y)) if tensor.ndim and not tensor.is_nested]
    if len({len(tensor) for tensor in found}) == 1:
        rows = [nested.fingerprint([tensor[row] for tensor in found]) for row in range(len(found[0]))]
        shapes = str([tuple(tensor.shape[1:]) for tensor in found])
    else:
        # Without rows, the checksums depend on the batch as those of padded rows do. The position says so.
        rows, shapes = [checksum], str(micro.position)
    return Batch(
        rank=comm.world.rank,
        position=micro.position,
        checksum=checksum,
        sample_checksums=None if samples is None else [nested.fingerprint(sample) for sample in samples.copy()],
        row_checksums=rows,
        shapes=shapes,
        sizes=sizes,
        samples=micro.samples,
        loss=float("nan"),
    )
