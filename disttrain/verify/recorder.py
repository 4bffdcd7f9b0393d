"""Watches the first run of a script's trainer, on every rank."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from disttrain import backends, comm, rehearsal, rng
from disttrain.errors import ConfigurationError
from disttrain.events import Events
from disttrain.supervised.trainer import Trainer
from disttrain.verify import dropout
from disttrain.verify.plain import plain_gradient
from disttrain.verify.record import Batch, Record, Request, Sketches, Update
from disttrain.verify.samples import describe_batch
from disttrain.verify.sketch import combine, sketch, sketch_all, values_of

# Layouts start from different scales and overflow at different ones, so they would skip different updates.
FP16_LOSS_SCALE = 1024.0
_SETTINGS = ("max_grad_norm", "norm_type", "max_grad_value")
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


@contextmanager
def recording(request: Request, rank: int, finish: Callable[[Record], NoReturn]) -> Iterator[None]:
    """Record the script that runs inside this block, and end it by calling `finish` on every rank."""
    # Rank 0 draws alike in both runs. The others draw differently from it, as they would in a real run.
    rng.seed_all(rank)
    torch.manual_seed(rank)
    rehearsal.observer = _Observer(request, finish)
    try:
        with dropout.functions_without_dropout():
            yield
    finally:
        rehearsal.observer = None


class _Observer:
    def __init__(self, request: Request, finish: Callable[[Record], NoReturn]) -> None:
        self._request, self._finish = request, finish

    def attach(self, trainer: Trainer) -> None:
        if trainer.options.max_grad_norm is None:
            trainer.options.max_grad_norm = self._request.max_grad_norm
        _Recorder(trainer, self._request, self._finish)

    def accumulation_steps(self, batch_size: int | None) -> int | None:
        request = self._request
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
    """Its handlers are attached first, so each runs before the script's; what it defers runs after them."""

    def __init__(self, trainer: Trainer, request: Request, finish: Callable[[Record], NoReturn]) -> None:
        self._trainer, self._request, self._finish = trainer, request, finish
        trainer.add_event_handler(Events.ITERATION_STARTED, lambda: trainer.defer(self._begin_update))
        trainer.add_event_handler(Events.FORWARD_COMPLETED, self._note_prediction)
        trainer.add_event_handler(Events.LOSS_COMPUTED, self._note_loss)
        trainer.add_event_handler(Events.GRADIENTS_COMPUTED, self._note_gradients)
        trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: trainer.defer(self._end_update))
        # Before the script goes on to save a model that has barely trained.
        trainer.add_event_handler(Events.TERMINATE | Events.COMPLETED, self._end_run)
        self._record: Record | None = None

    def _start(self) -> Record:
        trainer, backend = self._trainer, self._trainer.backend
        assert trainer.feed is not None and trainer.window is not None
        dropout.clear_rates(trainer.model)
        if backend.loss_scale() is not None:
            backend.load_loss_scale(FP16_LOSS_SCALE, 0)
        # The trainer is about to do the same; only then is it known which BatchNorms use the batch.
        if not trainer.model.training:
            trainer.model.train()
        stored = {parameter.dtype for parameter in backend.parameters.values()}
        record = Record(
            backend=backend.name,
            ranks=comm.world.size,
            device=backend.device.type,
            threads=torch.get_num_threads(),
            mixed_precision=str(trainer.accelerator.mixed_precision),
            precision="bf16" if torch.bfloat16 in stored else "fp16" if torch.float16 in stored else backend.precision,
            global_batches=comm.world.size * trainer.feed.batches_per_rank,
            batch_size=trainer.feed.source.batch_size,
            settings={name: getattr(trainer.options, name) for name in _SETTINGS},
            file_max_grad_norm=backends.settings_of(trainer.accelerator).max_grad_norm,
            batch_norms=[name for name, module in backend.inventory.modules.items() if _uses_the_batch(module)],
            shapes=dict(backend.inventory.shapes),
            initial_weights=sketch_all(backend.weights()),
        )
        if self._request.plain_check:
            alone = comm.world.size == 1 and not backend.sharded
            record.plain = plain_gradient(trainer, trainer.window) if alone else "the reference is not one process"
        return record

    def _begin_update(self) -> None:
        trainer = self._trainer
        assert trainer.feed is not None and trainer.window is not None
        real = [micro for micro in trainer.window.local_batches if not micro.is_filler]
        self._batches = {micro.position: describe_batch(micro, trainer.feed.source.shared) for micro in real}
        self._record = self._record or self._start()
        trainable = trainer.backend.weights(trainer.backend.trainable_names())
        self._before = {shard.place.name: values_of(shard) for shard in trainable}

    def _note_prediction(self) -> None:
        micro: Any = self._trainer.state.micro_batch
        self._pair = micro.y_pred, micro.y

    def _note_loss(self) -> None:
        micro: Any = self._trainer.state.micro_batch
        (y_pred, y), loss = self._pair, micro.loss.item()
        del self._pair

        def after_the_handlers() -> None:
            assert self._record is not None
            self._batches[micro.position].loss = final = micro.loss.item()
            edited = micro.y_pred is not y_pred or micro.y is not y or abs(final - loss) > 0
            if edited and not self._record.updates and not isinstance(self._record.plain, str):
                self._record.plain = "a handler changes the prediction or the loss of each batch"

        self._trainer.defer(after_the_handlers)

    def _note_gradients(self) -> None:
        backend = self._trainer.backend
        self._raw_gradients = sketch_all(backend.gradients())

        def after_the_handlers() -> None:
            shards = backend.gradients()
            self._gradients = sketch_all(shards)
            self._sizes = {shard.place.name: values_of(shard).abs() for shard in shards}

        self._trainer.defer(after_the_handlers)

    def _end_update(self) -> None:
        state, record = self._trainer.state, self._record
        assert record is not None
        everyone = comm.gather_objects("compare the batches", list(self._batches.values()))
        batches: list[Batch] = sorted((batch for found in everyone for batch in found), key=lambda b: b.position)
        weights, drifted = self._weights()
        changes, resolutions = self._changes()
        record.updates.append(
            Update(
                batches, state.loss, state.skip_reason, list(state.learning_rates), self._raw_gradients,
                self._gradients, weights, changes, resolutions, drifted,
            )
        )  # fmt: skip
        if len(record.updates) == self._request.updates:
            self._finish(record)

    def _end_run(self) -> None:
        if self._record is not None:
            self._finish(self._record)

    def _weights(self) -> tuple[Sketches, list[str]]:
        shards = self._trainer.backend.weights()
        places = [shard.place for shard in shards]
        local = [sketch(shard.place, values_of(shard)) for shard in shards]
        weights = combine(places, local)
        owners = comm.reduce_(torch.stack([row * place.owned for place, row in zip(places, local, strict=True)]))
        pairs = zip(weights.items(), owners, strict=True)
        return weights, [name for (name, mean), owned in pairs if (mean - owned).norm() > 1e-9 * mean.norm()]

    def _changes(self) -> tuple[Sketches, dict[str, float]]:
        places, rows = [], []
        for shard in self._trainer.backend.weights(name for name in self._before if name in self._sizes):
            place, after = shard.place, values_of(shard)
            size, before = self._sizes.pop(place.name), self._before[place.name]
            last_digit = torch.finfo(after.dtype if shard.data is None else shard.data.dtype).eps
            squared: Tensor = (last_digit * torch.linalg.vector_norm(after * size).double()) ** 2
            places.append(place)
            rows.append(torch.cat([sketch(place, after.sub_(before).mul_(size)), squared.view(1)]))
        self._before = {}
        found = combine(places, rows)
        return {name: row[:-1] for name, row in found.items()}, {n: row[-1].item() ** 0.5 for n, row in found.items()}


def _uses_the_batch(module: nn.Module) -> bool:
    return isinstance(module, _BATCH_NORMS) and (module.training or module.running_mean is None)
