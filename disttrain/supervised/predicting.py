"""A model's output for each sample, in the data's order."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from accelerate import Accelerator
from torch import Tensor, nn
from torch.utils.data import RandomSampler

from disttrain import backends, nested
from disttrain.data import BatchIterator, MicroBatch
from disttrain.engine import Loop
from disttrain.errors import ConfigurationError, DisttrainError, require_flag
from disttrain.runtime import comm, private_names
from disttrain.runtime.checks import Checks
from disttrain.supervised.batch_adapter import BatchAdapter
from disttrain.supervised.evaluator import EvaluationStep, Evaluator
from disttrain.wording import shown


@private_names.explained()
def predict(
    model: nn.Module,
    data: Iterable[Any],
    *,
    prepare_batch: Callable[..., Any] | None = None,
    model_fn: Callable[[Any, Any], Any] | None = None,
    model_transform: Callable[[Any], Any] | None = None,
    callback: Callable[[list[Any]], Any] | None = None,
    shard: bool = True,
    accelerator: Accelerator | None = None,
    seed: int = 0,
    size_fn: Callable[[Any], int] | None = None,
) -> list[Any]:
    """Run a model in eval mode over the data. Rank 0 gets one entry per sample, in order; the others get [].

    All ranks call this, also from a trainer's handler. `model_fn` may take a different number of steps on each, as
    `generate` does. An entry is the sample's row of a tensor, on the CPU, or its item of a list. A dict or a tuple of
    those gives a dict or a tuple for each sample.

    Args:
        model: The trainer's model, a part of it, a frozen one or any other.
        data: As for an evaluator, unshuffled. A batch needs no target.
        prepare_batch, model_fn, model_transform, accelerator, seed, size_fn: As for an evaluator.
        callback: Gets each batch's entries on rank 0, in order. They are then not kept, and all ranks get [].
        shard: False gives each rank a whole copy of a sharded model meanwhile, which generates much faster.

    Example:
        classes = disttrain.predict(model, validation_loader, model_transform=lambda logits: logits.argmax(1))
    """
    if not isinstance(model, nn.Module):
        raise ConfigurationError(f"model must be a torch.nn.Module, but is a {type(model).__name__}.")
    if callback is not None and not callable(callback):
        raise ConfigurationError(f"callback must be a function of a batch's outputs, but is {shown(callback)}.")
    _require_all_in_order(data)
    outputs: list[Any] = []
    adapter = BatchAdapter(prepare_batch, model_fn, model_transform, size_fn, may_lack_target=True)
    step = _PredictionStep(model, adapter, callback or outputs.extend, require_flag("shard", shard))
    if accelerator is None and (prepared := backends.backend_of(model)) is not None:
        accelerator = prepared.accelerator
    evaluator = Evaluator(step, seed=seed, accelerator=accelerator)
    comm.expect_all("disttrain.predict")
    evaluator.run(data)
    comm.look_for_services()
    return outputs


def _require_all_in_order(data: Any) -> None:
    batches = getattr(data, "batch_sampler", None)
    sampler = getattr(batches, "sampler", None)
    if isinstance(sampler, RandomSampler) or getattr(sampler, "shuffle", False) is True:
        raise ConfigurationError("The loader shuffles, so the outputs could not be told apart. Pass shuffle=False.")
    if getattr(batches, "drop_last", False):
        raise ConfigurationError("The loader would leave out its last samples. Pass drop_last=False.")


class _PredictionStep(EvaluationStep):
    detaches = True

    def __init__(
        self, model: nn.Module, adapter: BatchAdapter, deliver: Callable[[list[Any]], Any], shard: bool
    ) -> None:
        super().__init__(model, adapter, None, Checks())
        self._deliver, self._shard = deliver, shard

    def start(self, loop: Loop, iterator: BatchIterator) -> None:
        super().start(loop, iterator)
        self._runner = loop.resources.enter_context(backends.for_inference(self.backend, self._shard))

    def evaluate(self, loop: Loop, waiting: MicroBatch) -> None:
        micro = self.adapter.predict(self._runner, waiting)
        with comm.failing_together("split the output into samples", ConfigurationError):
            own = None if micro.is_filler else _by_sample(micro.y_pred, micro.samples, "The output")
        # Whole batches travel, since pickling each row would take far longer.
        batches = comm.gather_on_first("collect the outputs", (micro.position, own))
        with comm.failing_together("hand the outputs to the callback", DisttrainError):
            for _, found in sorted(batches, key=lambda batch: batch[0]):
                if found is not None and (entries := found.entries()):
                    self._deliver(entries)


class _Batch(NamedTuple):
    """The parts of an output that have a row for each sample, on the host."""

    # The rows; or with `join`, a `_Batch` for each part, of whose rows `join` makes one sample's entry.
    values: Any
    join: Callable[[Iterable[Any]], Any] | None = None

    def entries(self) -> list[Any]:
        if self.join is None:
            return list(self.values.unbind() if isinstance(self.values, Tensor) else self.values)
        return list(map(self.join, zip(*(part.entries() for part in self.values), strict=True)))


def _as_dict(keys: list[Any], row: Iterable[Any]) -> dict[Any, Any]:
    return dict(zip(keys, row, strict=True))


def _by_sample(output: Any, samples: int, name: str) -> _Batch:
    if isinstance(output, Mapping) or dataclasses.is_dataclass(output):
        members = output if isinstance(output, Mapping) else vars(output)
        # A loss or a cache belongs to the batch, and to no sample.
        columns = {key: _by_sample(value, samples, repr(key)) for key, value in members.items() if _has_rows(value)}
        if columns:
            return _Batch(list(columns.values()), functools.partial(_as_dict, list(columns)))
    elif isinstance(output, tuple) and any(map(_has_rows, output)):
        parts = [_by_sample(part, samples, name) if _has_rows(part) else _Batch([None] * samples) for part in output]
        return _Batch(parts, getattr(type(output), "_make", tuple))
    elif _has_rows(output) and not isinstance(output, tuple):
        if len(output) != samples:
            raise ConfigurationError(
                f"{name} has {len(output)} rows, but the batch has {samples} samples. Pass a model_transform that "
                "returns one row per sample: unflatten(0, (samples, -1)) groups several, and tensors go in a tuple, "
                "not in a list."
            )
        # It is copied, since a view would keep all of a larger tensor in memory.
        return _Batch(nested.map_tensors(lambda tensor: tensor.to("cpu", copy=True), output))
    raise ConfigurationError(
        f"{name} is a {type(output).__name__} with nothing per sample. Pass a model_transform that returns a tensor or "
        "a list with one row per sample."
    )


def _has_rows(value: Any) -> bool:
    if isinstance(value, Tensor) or hasattr(value, "ndim"):
        return bool(value.ndim)
    if isinstance(value, (tuple, Mapping)):
        return any(map(_has_rows, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, list)
