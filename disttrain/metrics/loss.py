"""A loss over all the data."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from disttrain import nested
from disttrain.data import MicroBatch
from disttrain.data.collating import Origin
from disttrain.data.counting import TargetCounter
from disttrain.data.sizes import Sizer
from disttrain.engine import Engine
from disttrain.errors import ConfigurationError
from disttrain.losses import LossProbe
from disttrain.losses.global_loss import GlobalLoss
from disttrain.losses.own_loss import own_loss
from disttrain.losses.terms import TOTAL, named_terms, parts_of_total, require_counts, with_total
from disttrain.metrics.base import Metric, in_float64, predictions_and_targets
from disttrain.metrics.whole_loss import WholeLoss
from disttrain.models.loss_parameters import move_loss
from disttrain.runtime import comm
from disttrain.runtime.devices import read_together
from disttrain.runtime.placement import HostOperands

# How many of a rank's first batches are probed.
_PROBED_BATCHES = 4
# Among the terms, what the total holds beside them.
_REST = ""


class _OrWholeLoss(Metric):
    """A `global_loss` needs other state, and all ranks' batches, so `Loss` then makes a metric of another class."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls is Loss and isinstance(args[0] if args else kwargs.get("loss_fn"), GlobalLoss):
            return WholeLoss(*args, **kwargs)
        return super().__new__(cls)


class Loss(_OrWholeLoss):
    """What a loss would give on all the data as one batch.

    Args:
        loss_fn: `(y_pred, y) ->` a mean, or a dict of terms. One in `global_loss` gets all the data at once, which
            waits on the host until then. Default: the `loss` that the model returns.
        output_transform: `engine.state.output ->` what the metric sees.
        count_fn: `y ->` the number of items that the loss averaged over, or a dict of that for each term. Each
            term is then stored too, as "<name>/<term>".

    Example:
        Loss(loss_fn).attach(evaluator, "loss")
    """

    summed = ("total", "count", "terms")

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
        self._loss_fn = own_loss if loss_fn is None else loss_fn
        self._count_fn = count_fn
        self._counter = TargetCounter(self._loss_fn, count_fn)
        self._sizer = Sizer()
        needs_probe = loss_fn is not None and not self._counter.knows_the_loss
        self._probe = LossProbe(self._loss_fn, self._counter) if needs_probe else None
        self._probed = 0
        # `terms` as `compute` last saw them.
        self._of_all_ranks: dict[str, list[float]] = {}
        self._for_the_loss, self._for_the_count = HostOperands(), HostOperands()
        # The engine and the batch that `update` is called for, unless the user calls it.
        self._engine: Engine | None = None
        self._origin: Origin | None = None
        super().__init__(output_transform)

    def reset(self) -> None:
        self.total: Any = 0.0
        self.count: Any = 0.0
        # By term: its items, and its value and its part of the total, each times its items.
        self.terms: dict[str, Tensor] = {}
        self._batches = 0

    def attach(self, engine: Engine, name: str) -> None:
        """Store the result under `engine.state.metrics[name]` at the end of each epoch."""
        if self._loss_fn is own_loss:
            self._counter = engine.step.count_own_loss(self._count_fn)
        super().attach(engine, name)

    def _select(self, engine: Engine, micro: MicroBatch, output: Any) -> Any:
        self._engine, self._origin = engine, Origin(micro.samples) if micro.size_is_known else None
        return own_loss(micro.y_pred) if self._loss_fn is own_loss else super()._select(engine, micro, output)

    def update(self, output: Any) -> None:
        if self._loss_fn is own_loss:
            self._add_own_loss(output)
        else:
            self._add(output)

    def _add_own_loss(self, loss: Tensor) -> None:
        engine, self._engine = self._engine, None
        if engine is None:
            raise ConfigurationError("Loss() without a loss_fn cannot count a batch by itself. Attach it to an engine.")
        count = 1.0 if self._counter.adds_up else self.batch_count
        if count:
            self.total, self.count = self.total + in_float64(loss).reshape(()) * count, self.count + count

    def _add(self, output: Any) -> None:
        y_pred, y = predictions_and_targets(self, output)
        origin, self._origin = self._origin, None
        samples = self._sizer.of_parts((y_pred, y), origin).samples
        first = next(nested.tensors(y_pred), None)
        on_device = first is not None and not first.is_cpu
        count = self._count(y, samples, on_device)
        if not isinstance(count, (Tensor, dict)) and not count:
            return
        if isinstance(self._loss_fn, nn.Module) and first is not None and not self._batches:
            move_loss(self._loss_fn, getattr(self._engine, "model", None), first.device)
        self._batches += 1
        engine, self._engine = self._engine, None
        if self._probe and engine and engine.step.checks.wants("loss") and self._probed < _PROBED_BATCHES:
            self._probed += 1
            self._probe.examine(y_pred, y, samples, getattr(engine, "model", None))
        with self._for_the_loss.moved_for(self._loss_fn) if on_device else nullcontext():
            if isinstance(count, dict):
                self._add_terms(y_pred, y, count)
            else:
                loss = with_total(self._loss_fn(y_pred, y))[TOTAL]
                self.total, self.count = self.total + _times(loss, count), self.count + count

    def _add_terms(self, y_pred: Any, y: Any, counts: dict[str, Any]) -> None:
        # Only a graph tells the factor with which a "loss" of the user's own holds each term.
        with torch.enable_grad():
            y_pred = nested.map_tensors(
                lambda t: t.detach().requires_grad_().clone() if t.is_floating_point() else t, y_pred
            )
            terms = named_terms(self._loss_fn(y_pred, y))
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

    def _count(self, y: Any, samples: int, on_device: bool) -> Any:
        if self._counter.adds_up:
            return 1.0
        if not on_device:
            return self._counter(y, samples)
        with self._for_the_count.moved_for(self._counter):
            return nested.map_tensors(in_float64, self._counter.on_device(y, samples))

    def _publish(self, engine: Engine, result: Any) -> None:
        super()._publish(engine, result)
        for name, (count, value, _) in self._of_all_ranks.items():
            if name not in (TOTAL, _REST):
                engine.state.metrics[f"{self.name}/{name}"] = value / count if count else math.nan

    def end_epoch(self, engine: Engine) -> None:
        super().end_epoch(engine)
        if self._probe is None or not engine.step.checks.wants("loss"):
            return
        found = comm.gather_objects(f"check the metric {self.name}", (self._batches, self._probe.complaint))
        if sum(batches for batches, _ in found) > 1:
            self._probe = None
            if complaint := next((complaint for _, complaint in found if complaint), None):
                engine.step.checks.tell(
                    "loss", f"The metric {self.name!r} depends on how the data is batched. {complaint}"
                )

    def compute(self) -> float:
        if self._counter.adds_up:
            return float(self.total)
        self._of_all_ranks = dict(zip(self.terms, read_together(list(self.terms.values())), strict=True))
        sums = [(count, part) for count, _, part in self._of_all_ranks.values()] or [(float(self.count), self.total)]
        if not all(math.isfinite(count) for count, _ in sums):
            raise ConfigurationError(f"count_fn must return a finite number from 0 up, and did not for {self.name!r}.")
        means = [float(total) / count for count, total in sums if count]
        return sum(means) if means else math.nan


def _times(loss: Tensor, count: float | Tensor) -> Tensor:
    """The mean of no targets is NaN, but adds nothing."""
    loss = in_float64(loss)
    if isinstance(count, Tensor):
        return (loss * count).where(count != 0, 0.0)
    return loss * count if count else torch.zeros_like(loss)
