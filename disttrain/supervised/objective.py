"""What training minimises: how a batch is counted, how it becomes a prediction, and how that becomes a loss."""

import functools
import itertools
import math
from typing import Any

from torch import Tensor

from disttrain import nested
from disttrain.backends.model import DistributedModel, LossFn
from disttrain.data import MicroBatch, Window
from disttrain.errors import ConfigurationError
from disttrain.losses.counting import TargetCounter
from disttrain.losses.model_loss import model_loss
from disttrain.losses.terms import TOTAL, named_terms, require_counts, weighted_total, with_total
from disttrain.losses.tracing import Trace
from disttrain.models.pretrained import predicts_the_next_token
from disttrain.runtime import comm
from disttrain.runtime.placement import HostOperands
from disttrain.supervised.batch_adapter import BatchAdapter


class Objective:
    """The objective that the user's callbacks and `loss_fn` describe."""

    def __init__(self, adapter: BatchAdapter, loss_fn: LossFn, counter: TargetCounter) -> None:
        self.adapter, self.loss_fn, self.counter = adapter, loss_fn, counter
        self._host_operands = HostOperands()

    @property
    def is_declared(self) -> bool:
        """Whether the count is known to be what the loss divides by."""
        return self.counter.knows_the_loss or self.counter.has_count_fn

    def measure(self, micro: MicroBatch, seed: int, data_pass: int) -> None:
        """On the host: split the batch, and count the items that its loss will average over."""
        self.adapter.split(micro, seed, data_pass)
        if micro.is_filler:
            return
        count = self.counter(micro.y, micro.samples)
        if isinstance(count, dict):
            micro.term_counts, micro.count = count, math.fsum(count.values())
        else:
            micro.count = count

    def weigh(self, window: Window) -> None:
        """Give each batch its share of the update, once all ranks have counted."""
        adds_up = self.counter.adds_up
        for micro in window.local_batches:
            if adds_up or (window.global_batches == 1 and not self.is_declared):
                micro.weight = 0.0 if micro.is_filler else 1.0
            else:
                micro.weight = micro.count / window.global_count if micro.count else 0.0
        # A filler is a copy of a batch that was counted, so all ranks agree on this.
        if window.local_batches[0].term_counts is not None and not adds_up:
            _weigh_terms(window)

    def terms(self, backend: DistributedModel, micro: MicroBatch, trace: Trace | None = None) -> dict[str, Tensor]:
        """The named terms of a batch's loss, with their total under "loss"."""
        loss_fn = self.loss_fn if backend.device.type == "cpu" else self._loss_on_device
        if trace is not None:
            return backend.compute_loss(functools.partial(trace.of, loss_fn), micro.y_pred, micro.y)
        result = backend.compute_loss(loss_fn, micro.y_pred, micro.y)
        if micro.term_weights is None:
            return with_total(result)
        terms, counts = named_terms(result), micro.term_counts or {}
        require_counts(terms, counts)
        # The total is scaled so that the batch's one weight gives each term its own.
        factors = {name: weight / (micro.weight or 1.0) for name, weight in micro.term_weights.items()}
        return {name: term.reshape(()) for name, term in terms.items()} | {
            TOTAL: weighted_total(terms, counts, factors)
        }

    def _loss_on_device(self, y_pred: Any, y: Any) -> Any:
        if all(tensor.is_cpu for tensor in itertools.islice(nested.tensors(y_pred), 1)):
            return self.loss_fn(y_pred, y)  # An examination on the host says nothing of what a real call needs.
        with self._host_operands.moved_for(self.loss_fn):
            return self.loss_fn(y_pred, y)


def _weigh_terms(window: Window) -> None:
    """A term that has no item in the whole window gets no weight at all."""
    for micro in window.local_batches:
        if micro.is_filler:
            micro.term_counts = dict.fromkeys(micro.term_counts or (), 0.0)
    local = _add_by_name([micro.term_counts or {} for micro in window.local_batches])
    totals = comm.merge_objects("count the terms", local, _add_by_name)
    for micro in window.local_batches:
        counts = micro.term_counts or {}
        micro.term_weights = {name: counts.get(name, 0.0) / total for name, total in totals.items() if total}


def _add_by_name(parts: list[dict[str, float]]) -> dict[str, float]:
    names = dict.fromkeys(name for part in parts for name in part)
    return {name: math.fsum(part.get(name, 0.0) for part in parts) for name in names}


class WholeBatchCounter(TargetCounter):
    """For `global_loss`, which takes its own mean. A batch's weight only says which share of it the batch reports."""

    def __init__(self, loss_fn: LossFn, count_fn: Any) -> None:
        if count_fn is not None:
            raise ConfigurationError("global_loss sees the whole global batch, so it needs no count_fn. Leave it out.")
        super().__init__(loss_fn)
        self.knows_the_loss = True

    @property
    def adds_up(self) -> bool:
        return False

    def settings(self) -> tuple[Any, ...]:
        return ()

    def counts_samples(self, y: Any) -> bool:
        return False

    def __call__(self, y: Any, samples: int) -> float:
        return max(samples, 1)


class ModelLossCounter(TargetCounter):
    """For a model's own loss. Without a count_fn, the count is only a first guess, and what the logs call targets."""

    def __init__(self, model: Any, count_fn: Any) -> None:
        super().__init__(model_loss, count_fn)
        self._is_shifted = count_fn is None and predicts_the_next_token(model)

    def __call__(self, y: Any, samples: int) -> float:
        is_text = self._is_shifted and isinstance(y, Tensor) and y.ndim == 2
        count = super().__call__(y[:, 1:] if is_text else y, samples)
        if isinstance(count, dict):
            raise ConfigurationError(
                "count_fn returns a dict of terms, but the model's own loss is one number. Leave count_fn out."
            )
        return count
