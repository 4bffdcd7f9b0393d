"""The metric for a loss over all the data.

`Loss` weighs each batch's loss by its count. That is exact for torch's own losses. For any other, a `LossRecord` also
computes the result, and wins where it has one.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from disttrain import nested
from disttrain.data import MicroBatch
from disttrain.data.sizes import Origin, Sizer
from disttrain.engine import Engine
from disttrain.errors import ConfigurationError
from disttrain.losses.counting import TargetCounter
from disttrain.losses.global_loss import GlobalLoss
from disttrain.losses.joining import Joiner
from disttrain.losses.model_loss import is_a_number, model_loss
from disttrain.losses.terms import TOTAL, named_terms, parts_of_total, require_counts, with_total
from disttrain.losses.tracing import Trace
from disttrain.metrics.base import Metric, copies_of, in_float64, predictions_and_targets
from disttrain.metrics.loss_record import LossRecord
from disttrain.models.loss_parameters import move_loss
from disttrain.models.snapshot import Snapshot, holders_in_loss
from disttrain.runtime import comm, rng
from disttrain.runtime.checks import Checks
from disttrain.runtime.devices import read_together
from disttrain.runtime.placement import HostOperands, MovingOperands

# The name of what the total holds beside its terms.
_REST = ""
_RECORD = "record"


class _OrWholeLoss(Metric):
    """Makes `Loss(global_loss(...))` a `WholeLoss`. On `Loss` itself, `__new__` would hide the signature."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls is Loss and isinstance(args[0] if args else kwargs.get("loss_fn"), GlobalLoss):
            return WholeLoss(*args, **kwargs)
        return super().__new__(cls)


class Loss(_OrWholeLoss):
    """What a loss would give on all the data as one batch.

    Args:
        loss_fn: `(y_pred, y) ->` a number, or a dict of terms. One in `global_loss` gets all the data at once, which
            waits on the host until then. Default: the `loss` that the model returns. On a trainer, that is the
            mean of the updates' losses, each weighted by its targets.
        output_transform: `engine.state.output ->` what the metric sees.
        count_fn: `y ->` the number of items that the loss averaged over, where an error asks for it. With a dict of
            that for each term, each term is stored too, as "<name>/<term>".

    Example:
        Loss(loss_fn).attach(evaluator, "loss")
    """

    summed = ("total", "count", "terms")
    _not_settings = (
        *("_record", "_tracer", "_has_chosen_tracer", "_reads_updates", "_is_over_ranks", "_checks"),
        *("_engine", "_micro", "_batches", "_was_resumed"),
    )

    def __init__(
        self,
        loss_fn: Callable[[Any, Any], Any] | None = None,
        output_transform: Callable[[Any], Any] | None = None,
        count_fn: Callable[[Any], Any] | None = None,
    ) -> None:
        if loss_fn is None and output_transform is not None:
            raise ConfigurationError(
                "Loss() reads the model's output itself. Drop output_transform, or pass a loss_fn."
            )
        self._loss_fn = model_loss if loss_fn is None else loss_fn
        self._counter = TargetCounter(self._loss_fn, count_fn)
        self._sizer = Sizer()
        self._record = None if self._counter.knows_the_loss else LossRecord(loss_fn or model_loss, self._call_loss)
        # Traces the loss from inside the model, if it begins there. The first batch shows that.
        self._tracer: Any = None
        self._has_chosen_tracer = False
        # Whether it averages the trainer's loss of each update, and sees no batch.
        self._reads_updates = False
        # Whether the model's own loss needs no trace, since it is known to be a mean over the labels.
        self._is_per_label = False
        # Whether `compute` is running on all ranks together.
        self._is_over_ranks = False
        self._checks = Checks()
        # The value of each term, from the last `compute`.
        self._term_values: dict[str, float] = {}
        self._for_the_loss, self._for_the_count = HostOperands(), HostOperands()
        # The engine and the batch that `update` is called for, unless the user calls it.
        self._engine: Engine | None = None
        self._micro: MicroBatch | None = None
        super().__init__(output_transform)

    def reset(self) -> None:
        self.total: Any = 0.0
        self.count: Any = 0.0
        # For each term: its count, its value times that, and its part of the total times that.
        self.terms: dict[str, Tensor] = {}
        self._batches, self._was_resumed = 0, False
        if self._record is not None:
            self._record.reset()

    def attach(self, engine: Engine, name: str) -> None:
        """Store the result under `engine.state.metrics[name]` at the end of each epoch."""
        self._tracer, self._has_chosen_tracer = None, False
        # The weights change between updates, so there the model's own loss is the mean of theirs.
        self._reads_updates = self._loss_fn is model_loss and engine.step.trained_loss is model_loss
        self._is_per_label = self._loss_fn is model_loss and engine.step.loss_is_per_label
        if self._loss_fn is model_loss and not (self._reads_updates or self._is_per_label):
            self._tracer, self._has_chosen_tracer = engine.step.loss_tracer_for(model_loss, self._trace_of), True
            if self._tracer is None:
                raise ConfigurationError(
                    "Loss() without a loss_fn needs an evaluator, or a trainer that uses the model's own loss. Pass a "
                    "loss_fn, or use Average."
                )
        super().attach(engine, name)

    @property
    def reads_outputs(self) -> bool:
        return not self._reads_updates

    @property
    def _may_write(self) -> bool:
        return self._record is not None

    def observe(self, engine: Engine, micro: MicroBatch, output: Any) -> None:
        if self._reads_updates:
            return
        if self._is_per_label:
            if not micro.is_filler:
                self._add_mean(
                    model_loss(micro.y_pred)[TOTAL], self._count(micro.y_pred, micro.y[:, 1:], micro.samples)
                )
            return
        if not self._has_chosen_tracer and self._record is not None:
            self._has_chosen_tracer = True
            with rng.preserved(engine.accelerator.device):
                reads_scalars = not micro.is_filler and self._reads_model_scalars(engine, micro, output)
            if comm.merge(f"look at the metric {self.name}", [reads_scalars], [max])[0]:
                self._tracer = engine.step.loss_tracer_for(self._loss_fn, self._trace_of)
        if self._tracer is None:
            super().observe(engine, micro, output)
        else:
            self._add_traced_batch(micro)

    def end_iteration(self, engine: Engine) -> None:
        if self._reads_updates and (state := engine.state).targets and comm.world.rank == 0:
            self.total, self.count = self.total + state.loss * state.targets, self.count + state.targets

    def _reads_model_scalars(self, engine: Engine, micro: MicroBatch, output: Any) -> bool:
        """Whether the loss reads a term that the model has reduced: it turns NaN if those are set to NaN."""
        y_pred, y = predictions_and_targets(self, super()._select(engine, micro, output))
        if not any(map(is_a_number, nested.tensors(y_pred))):
            return False
        marked = nested.map_all_tensors(lambda t: t * math.nan if is_a_number(t) else t.clone(), y_pred)
        snapshot = Snapshot(holders_in_loss(self._loss_fn, getattr(engine, "model", None)))
        with MovingOperands():
            loss = with_total(self._loss_fn(marked, nested.map_all_tensors(Tensor.clone, y)))[TOTAL]
        snapshot.restore()
        return bool(loss.isnan())

    def _trace_of(self, micro: MicroBatch, output: Any, trace: Trace) -> None:
        """For the tracer: continue `trace` from the model's output to the loss."""
        pair = micro.y_pred, micro.y
        if self._loss_fn is not model_loss:
            with trace:
                selected = self._output_transform(output) if self._output_transform else output
                pair = copies_of(predictions_and_targets(self, selected))
        trace.of(self._call_loss, *pair)

    def _call_loss(self, y_pred: Any, y: Any) -> Any:
        """Call the loss, and keep only the terms that are stored."""
        if _is_on_host(y_pred):
            result = self._loss_fn(y_pred, y)
        else:
            with self._for_the_loss.moved_for(self._loss_fn):
                result = self._loss_fn(y_pred, y)
        return result if self._counter.is_by_term else with_total(result)[TOTAL]

    def _add_traced_batch(self, micro: MicroBatch) -> None:
        record, tracer = self._record, self._tracer
        assert record is not None
        trace = tracer.trace(micro)
        is_new = not micro.is_filler and record.needs_examining(trace if record.plan else None)
        if comm.merge(f"follow the metric {self.name}", [is_new], [max])[0]:
            record.adopt(*tracer.plan(is_new, trusts_zeros=record.plan is not None))
            trace = tracer.for_the_plan(trace)
        if not micro.is_filler:
            self._batches += 1
            self._add_mean(trace.terms[TOTAL].value, self._count(micro.y_pred, micro.y, micro.samples))
            record.add(trace)

    def _select(self, engine: Engine, micro: MicroBatch, output: Any) -> Any:
        self._engine, self._micro = engine, micro
        return super()._select(engine, micro, output)

    def update(self, output: Any) -> None:
        if self._loss_fn is model_loss:
            raise ConfigurationError("Loss() without a loss_fn cannot count a batch by itself. Attach it to an engine.")
        y_pred, y = predictions_and_targets(self, output)
        engine, micro, self._engine, self._micro = self._engine, self._micro, None, None
        # torch's own losses count a tensor of targets by its shape.
        samples = 0 if self._record is None and isinstance(y, Tensor) else self._samples_in(y_pred, y, micro)
        count = self._count(y_pred, y, samples)
        model = getattr(engine, "model", None)
        first = None if self._batches else nested.first_tensor(y_pred)
        if first is not None and isinstance(self._loss_fn, nn.Module):
            move_loss(self._loss_fn, model, first.device)
        self._batches += 1
        if self._record is not None:
            self._record.model = model
            self._add_to_the_record(self._record, y_pred, y, samples, count, micro)
        elif isinstance(count, Tensor) or count:
            self._add_mean(self._call_loss(y_pred, y), count)

    def _samples_in(self, y_pred: Any, y: Any, micro: MicroBatch | None) -> int:
        origin = Origin(micro.samples) if micro is not None and micro.size_is_known else None
        return self._sizer.of_parts((y_pred, y), origin).samples

    def _add_to_the_record(
        self, record: LossRecord, y_pred: Any, y: Any, samples: int, count: Any, micro: MicroBatch | None
    ) -> None:
        is_stacked = micro is not None and micro.origin is not None and micro.origin.is_stacked
        is_examined = record.formula is None and record.needs_examining(None)
        if is_examined:
            record.examine(y_pred, y, samples, None, is_stacked)
        record.keep_outputs(self._batches if micro is None else micro.position, y_pred, y, samples)
        if record.joins and not self._counter.has_count_fn:
            record.add(None)
            return
        trace = Trace(y, samples)
        if isinstance(count, dict):
            self._add_terms(y_pred, y, count, trace)
        else:
            self._add_mean(trace.of(self._call_loss, y_pred, y)[TOTAL], count)
        if record.formula is not None and record.needs_examining(trace, is_examined):
            record.examine(y_pred, y, samples, trace, is_stacked)
        record.add(trace)

    def _add_mean(self, loss: Tensor, count: Any) -> None:
        if loss.is_cpu and not isinstance(count, Tensor):
            self.total, self.count = self.total + (loss.item() * count if count else 0.0), self.count + count
        else:
            self.total, self.count = self.total + _times(loss.reshape(()), count), self.count + count

    def _add_terms(self, y_pred: Any, y: Any, counts: dict[str, Any], trace: Trace) -> None:
        results = []

        def call(y_pred: Any, y: Any) -> Any:
            results.append(self._call_loss(y_pred, y))
            return results[0]

        # Only a graph tells the factor with which a "loss" of the user's own holds each term.
        with torch.enable_grad():
            trace.of(call, nested.map_tensors(_with_a_graph, y_pred), y)
            terms = named_terms(results[0])
            require_counts(terms, counts)
            parts, rest = parts_of_total(terms, counts)
        rows = {name: (term, parts.get(name), counts[name]) for name, term in terms.items() if name in counts}
        if rest is not None:
            rows[_REST] = (rest, rest, sum(counts.values()))
        for name, (term, part, count) in rows.items():
            value = _times(term.detach().reshape(()), count)
            share = torch.zeros_like(value) if part is None else _times(part.detach(), count).to(value.device)
            row = torch.stack([torch.zeros_like(value) + count, value, share])
            self.terms[name] = row + self.terms[name].to(row.device) if name in self.terms else row

    def _count(self, y_pred: Any, y: Any, samples: int) -> Any:
        if self._counter.adds_up:
            return 1.0
        if _is_on_host(y_pred):
            return self._counter(y, samples)
        with self._for_the_count.moved_for(self._counter):
            return nested.map_tensors(in_float64, self._counter.on_device(y, samples))

    def end_epoch(self, engine: Engine) -> None:
        self._checks = engine.step.checks
        super().end_epoch(engine)
        engine.state.metrics.update({f"{self.name}/{name}": value for name, value in self._term_values.items()})

    def compute_over_ranks(self) -> Any:
        self._is_over_ranks = True
        try:
            return super().compute_over_ranks()
        finally:
            self._is_over_ranks = False

    def _gather(self, value: Any) -> list[Any]:
        return comm.gather_objects(f"compute the metric {self.name}", value)

    def compute(self) -> float:
        exact, counted = self._exact_terms(), self._counted_terms()
        for name in exact.keys() & counted.keys():
            # With counts, a term without items adds nothing, where the loss itself would be NaN.
            if not (math.isnan(exact[name]) and self._counter.has_count_fn):
                counted[name] = exact[name]
        total, self._term_values = counted.pop(TOTAL), counted
        return total

    def _exact_terms(self) -> dict[str, float]:
        """Return the record's terms. If it has none and the counts may be wrong, stop or withhold the result."""
        if self._record is None or self._reads_updates or self._is_per_label:
            return {}
        gather = self._gather if self._is_over_ranks else lambda value: [value]
        with torch.no_grad():
            terms, failure = self._record.result(gather)
        is_one_batch = sum(gather(self._batches)) < 2 and not self._was_resumed
        if failure and not (is_one_batch or self._counter.has_count_fn or self.is_partial):
            if self._was_resumed:
                self.is_partial = True
            else:
                message = f"The metric {self.name!r} would depend on how the data is batched. {failure}"
                self._checks.stop("loss", message)
        return terms

    def _counted_terms(self) -> dict[str, float]:
        """Return the total and each counted term, as means that are weighted by the batches' counts."""
        if self._counter.adds_up:
            return {TOTAL: float(self.total)}
        rows = dict(zip(self.terms, read_together(list(self.terms.values())), strict=True))
        sums = [(count, part) for count, _, part in rows.values()] or [(float(self.count), self.total)]
        # Counts on a device are checked only here, since looking at each batch's would wait for the device.
        if not all(math.isfinite(count) for count, _ in sums):
            raise ConfigurationError(f"count_fn must return a finite number from 0 up, and did not for {self.name!r}.")
        means = [float(total) / count for count, total in sums if count]
        terms = {
            name: value / count if count else math.nan for name, (count, value, _) in rows.items() if name != _REST
        }
        return terms | {TOTAL: sum(means) if means else math.nan}

    def state_dict(self) -> dict[str, Any]:
        if self._record is None or self._reads_updates:
            return super().state_dict()
        with torch.no_grad():
            return super().state_dict() | {_RECORD: self._record.state_dict(self._gather)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict({name: value for name, value in state.items() if name != _RECORD})
        self._was_resumed = bool(state.get("count") or state.get("terms") or (state.get(_RECORD) or {}).get("terms"))
        if self._record is not None and self._was_resumed:
            # An older checkpoint holds no record, but only the weighted mean.
            self._record.load_state_dict(state.get(_RECORD))
            self._was_resumed = _RECORD in state


class WholeLoss(Metric):
    """`Loss` for a `global_loss`: keeps an epoch's outputs on the host, and gives them to the loss as one batch."""

    _may_write = False

    def __init__(
        self, loss_fn: GlobalLoss, output_transform: Callable[[Any], Any] | None = None, count_fn: Any = None
    ) -> None:
        if count_fn is not None:
            raise ConfigurationError("global_loss sees all the data at once, so it needs no count_fn. Leave it out.")
        self._loss_fn, self._sizer = loss_fn.function, Sizer()
        self._model: nn.Module | None = None
        super().__init__(output_transform)

    def reset(self) -> None:
        self.batches: list[tuple[Any, Any, int]] = []

    def _select(self, engine: Engine, micro: MicroBatch, output: Any) -> Any:
        self._model = getattr(engine, "model", None)
        y_pred, y = predictions_and_targets(self, super()._select(engine, micro, output))
        return {"y_pred": y_pred, "y": y, "samples": micro.samples if micro.size_is_known else None}

    def update(self, output: Any) -> None:
        pair = predictions_and_targets(self, output)
        known = output.get("samples") if isinstance(output, dict) else None
        samples = self._sizer.of_parts(pair, known and Origin(known)).samples
        y_pred, y = nested.map_all_tensors(lambda tensor: tensor.to("cpu", copy=True), pair)
        self.batches.append((y_pred, y, samples))

    def _to_device(self, tensor: Tensor) -> Tensor:
        return tensor

    def compute(self) -> float:
        if not self.batches:
            return torch.nan
        predictions, targets, samples = zip(*self.batches, strict=True)
        joiner = Joiner(samples)
        pair = nested.to_device((joiner.join(predictions, "y_pred"), joiner.join(targets, "y")), self._device)
        if isinstance(self._loss_fn, nn.Module):
            move_loss(self._loss_fn, self._model, self._device)
        return float(with_total(self._loss_fn(*pair))[TOTAL])


def _with_a_graph(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_().clone() if tensor.is_floating_point() else tensor


def _is_on_host(y_pred: Any) -> bool:
    first = nested.first_tensor(y_pred)
    return first is None or first.is_cpu


def _times(loss: Tensor, count: float | Tensor) -> Tensor:
    """Multiply a mean by its count. The mean of no targets is NaN, but adds nothing."""
    loss = in_float64(loss)
    if isinstance(count, Tensor):
        return (loss * count).where(count != 0, 0.0)
    return loss * count if count else torch.zeros_like(loss)
