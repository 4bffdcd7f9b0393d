"""Norms, other reductions and histograms of weights and gradients, computed where the shards lie."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from disttrain.engine import Engine
from disttrain.errors import ConfigurationError
from disttrain.logs import tags
from disttrain.logs.probes.base import Probe, Reading
from disttrain.logs.probes.selection import Selection, Whitelist
from disttrain.logs.record import Record
from disttrain.logs.tags import tag_for
from disttrain.runtime import comm
from disttrain.shards import Shard
from disttrain.shards.histograms import global_histograms
from disttrain.shards.moments import Moments, global_moments
from disttrain.shards.norms import combine, global_norms, parse_norm_type
from disttrain.supervised import Trainer
from disttrain.wording import shown

Reduction = Callable[[Tensor], Any]

_FROM_MOMENTS: dict[Any, Callable[[Moments], float]] = {
    torch.mean: lambda moments: moments.mean,
    torch.sum: lambda moments: moments.total,
    torch.min: lambda moments: moments.minimum,
    torch.amin: lambda moments: moments.minimum,
    torch.max: lambda moments: moments.maximum,
    torch.amax: lambda moments: moments.maximum,
    torch.var: lambda moments: moments.variance(correction=1),
    torch.std: lambda moments: math.sqrt(moments.variance(correction=1)),
}


class _TensorHandler:
    """A handler is a source of shards (weights or gradients) and a summary of them (scalars or histograms)."""

    needs_all_ranks = True
    _kind: str

    def __init__(
        self, model: nn.Module, tag: str | None = None, whitelist: Whitelist = None, *, depth: int | None = None
    ) -> None:
        self.tag = tag
        self._selection = Selection(model, whitelist, depth)

    def _summarise(self, shards: list[Shard], whole: Callable[[str], Tensor], complete: bool) -> Record:
        """`complete` says that `shards` are all that the model has."""
        raise NotImplementedError

    def _count_nonfinite(self, record: Record, name: str, moments: Moments) -> None:
        if moments.nonfinite:
            record.scalars[tag_for(self.tag, tags.family(self._kind, tags.NONFINITE), name)] = moments.nonfinite


class _OfWeights(_TensorHandler, Reading):
    _kind = tags.WEIGHTS

    def read(self, engine: Engine, event_name: Any) -> Record:
        parameters = self._selection.locate(engine)
        shards = self._selection.weights()
        complete = parameters is not None and len(shards) == len(parameters.by_name)
        return self._summarise(shards, self._selection.whole_weight, complete)


class _OfGradients(_TensorHandler, Probe):
    _kind = tags.GRADS

    def bind(self, trainer: Trainer) -> None:
        self._selection.require_trained_by(trainer, self)
        if not self._selection.trainable_names():
            comm.warn(f"{type(self).__name__} covers only frozen parameters, which have no gradient to log.")

    def measure(self, trainer: Trainer) -> Record:
        self._selection.locate(trainer)
        shards = trainer.gradients.shards(self._selection.trainable_names())
        return self._summarise(shards, trainer.gradients.full, len(shards) == len(trainer.gradients.names()))


class _Scalars(_TensorHandler):
    def __init__(
        self,
        model: nn.Module,
        reduction: Reduction = torch.norm,
        tag: str | None = None,
        whitelist: Whitelist = None,
        *,
        norm_type: float | str = 2,
        depth: int | None = None,
    ) -> None:
        super().__init__(model, tag, whitelist, depth=depth)
        self._reduction, self._norm_type = reduction, parse_norm_type(norm_type)
        _check_reduction(reduction, self._norm_type, depth)
        name = getattr(getattr(reduction, "func", reduction), "__name__", type(reduction).__name__)
        self._label = tags.family(self._kind, name if self._norm_type == 2 else f"{name}_{self._norm_type:.12g}")

    def _summarise(self, shards: list[Shard], whole: Callable[[str], Tensor], complete: bool) -> Record:
        record, groups = Record(), self._selection.group(shards)
        values: dict[str, float] = {}
        if self._reduction is torch.norm:
            norms = global_norms(shards, self._norm_type) if shards else []
            for name, members in groups.items():
                parts = [norms[index] for index in members]
                values[name] = parts[0] if len(parts) == 1 else combine(parts, self._norm_type)
            if complete:  # For a part of the model, a total under the same tag would mislead.
                record.scalars[tag_for(self.tag, tags.total_of(self._label))] = combine(norms, self._norm_type)
        elif self._reduction in _FROM_MOMENTS:
            local = [[shards[i] for i in members] for members in groups.values()]
            for name, moments in zip(groups, global_moments(local), strict=True):
                self._count_nonfinite(record, name, moments)
                if moments.count or moments.nonfinite:
                    values[name] = math.nan if moments.nonfinite else _FROM_MOMENTS[self._reduction](moments)
        else:
            for name, (index,) in groups.items():
                if shards[index].spec.numel:
                    values[name] = float(self._reduction(whole(shards[index].spec.name)))
        record.scalars |= {tag_for(self.tag, self._label, name): value for name, value in values.items()}
        return record


class _Histograms(_TensorHandler):
    def _summarise(self, shards: list[Shard], whole: Callable[[str], Tensor], complete: bool) -> Record:
        record, groups = Record(), self._selection.group(shards)
        histograms = global_histograms([[shards[i] for i in members] for members in groups.values()])
        for name, histogram in zip(groups, histograms, strict=True):
            self._count_nonfinite(record, name, histogram.moments)
            if histogram.moments.count:
                record.histograms[tag_for(self.tag, self._kind, name)] = histogram
        return record


class WeightsScalarHandler(_Scalars, _OfWeights):
    """Logs `weights_norm/<name>` for every weight, frozen ones too, and `weights_norm_total`.

    Args:
        model: The trainer's model, or one of its modules.
        reduction: torch's `norm`, `mean`, `sum`, `min`, `max`, `std` and `var` are computed on the shards. Any
            other function gets whole tensors, gathered one at a time.
        tag: Goes in front of every tag.
        whitelist: Substrings of the names to log, or `(name, parameter) -> bool`.
        norm_type: Any p above 0, or "inf".
        depth: Log one value per module this many levels down, not one per parameter.

    Example:
        logger.attach(trainer, WeightsScalarHandler(model, norm_type="inf"), Events.ITERATION_COMPLETED(every=10))
    """


class GradsScalarHandler(_Scalars, _OfGradients):
    """Logs `grads_norm/<name>` and `grads_norm_total` of the update's gradient: reduced, unscaled, unclipped.

    Args:
        model, reduction, tag, whitelist, norm_type, depth: As for `WeightsScalarHandler`.

    Example:
        logger.attach(trainer, GradsScalarHandler(model), Events.ITERATION_COMPLETED(every=10))
    """


class WeightsHistHandler(_Histograms, _OfWeights):
    """Logs the histogram `weights/<name>` of every weight, frozen ones too.

    NaN and inf are counted separately, under `weights_nonfinite/<name>`.

    Args:
        model, tag, whitelist, depth: As for `WeightsScalarHandler`.

    Example:
        logger.attach(trainer, WeightsHistHandler(model, whitelist=["attn"]), Events.EPOCH_COMPLETED)
    """


class GradsHistHandler(_Histograms, _OfGradients):
    """Logs the histogram `grads/<name>` of the update's gradient: reduced, unscaled, unclipped.

    NaN and inf are counted separately, under `grads_nonfinite/<name>`.

    Args:
        model, tag, whitelist, depth: As for `WeightsScalarHandler`.

    Example:
        logger.attach(trainer, GradsHistHandler(model), Events.ITERATION_COMPLETED(every=100))
    """


def _check_reduction(reduction: Reduction, norm_type: float, depth: int | None) -> None:
    if not callable(reduction):
        raise ConfigurationError(f"reduction must be a function from a tensor to a number, but is {shown(reduction)}.")
    if reduction is torch.norm:
        return
    if norm_type != 2:
        raise ConfigurationError("Pass either reduction or norm_type: norm_type applies to the default reduction.")
    if reduction in _FROM_MOMENTS:
        return
    if depth is not None:
        raise ConfigurationError(
            "depth works with torch's norm, mean, sum, min, max, std and var. Another reduction sees one tensor "
            "at a time; leave depth out."
        )
    result = reduction(torch.ones(4, 2))
    if not isinstance(result, numbers.Real) and not (isinstance(result, Tensor) and result.numel() == 1):
        raise ConfigurationError(f"reduction must return one number, but returned {shown(result)}.")
