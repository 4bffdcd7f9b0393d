"""Adapters for the metrics of torchmetrics and Ignite. Their own reduction is off: it ignores fillers and order."""

import importlib
import inspect
import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from disttrain import nested
from disttrain.checkpoint.serialization import is_serializable
from disttrain.data import MicroBatch
from disttrain.engine import Engine
from disttrain.errors import ConfigurationError
from disttrain.metrics.base import Metric
from disttrain.metrics.merging import MergeRule, MergingMetric

# In a state: the metric keeps more than its library declares, which a resume cannot bring back.
_IS_PARTIAL = "$is_partial"


def as_metric(metric: Any) -> Metric:
    """Adapt another library's metric, so that it can be attached to a trainer. Evaluators do this themselves.

    Args:
        metric: One of torchmetrics or of Ignite. One of disttrain's is returned as it is.
    """
    if isinstance(metric, Metric):
        return metric
    packages = {kind.__module__.partition(".")[0] for kind in type(metric).__mro__}
    if "torchmetrics" in packages:
        return _TorchMetric(metric)
    if "ignite" in packages:
        return _IgniteMetric(metric)
    raise ConfigurationError(
        f"A {type(metric).__name__} is no metric of disttrain, torchmetrics or Ignite. Subclass Metric."
    )


def _never() -> bool:
    return False


def _refuse_partial_result() -> bool:
    raise ConfigurationError(
        "Within an epoch, a torchmetrics metric holds only this rank's batches, so compute() covers only those. Read "
        "engine.state.metrics, or call compute_over_ranks() of what as_metric returned, on all ranks."
    )


class _TorchMetric(MergingMetric):
    # Private, as is all of torchmetrics' bookkeeping below: it has no public list of its states' reductions.
    _ignored = ("_defaults", "_device", "_dtype", "_modules", "_parameters", "distributed_available_fn")
    _not_settings = ("_moved_to",)

    def __init__(self, metric: Any) -> None:
        self._library: Any = importlib.import_module("torchmetrics")
        for part in metric.modules():
            if hasattr(part, "distributed_available_fn"):
                part.persistent(True)
            if isinstance(part, self._library.MetricCollection):
                # Members whose states happen to be equal after the first batch would become one for good. Each rank
                # has another first batch, so the result would depend on the layout.
                part.values(copy_state=True)
                part._enable_compute_groups = part._groups_checked = False
                part._init_compute_groups()
        super().__init__(metric, (self._library.Metric, self._library.MetricCollection))

    def state_holders(self) -> list[Any]:
        return [part for part in self._metric.modules() if isinstance(part, self._metric_types)]

    def _rules(self, owner: Any) -> dict[str, MergeRule]:
        if isinstance(owner, self._library.MetricCollection):
            return {}
        data = self._library.utilities.data
        of_tensors = {
            data.dim_zero_sum: MergeRule.SUM,
            data.dim_zero_max: MergeRule.MAX,
            data.dim_zero_min: MergeRule.MIN,
        }
        of_lists = {data.dim_zero_cat: MergeRule.LIST, None: MergeRule.LIST}
        rules = {"_update_count": MergeRule.SUM, "_computed": MergeRule.CACHE}
        for name, reduction in owner._reductions.items():
            if rule := (of_lists if isinstance(owner._defaults[name], list) else of_tensors).get(reduction):
                rules[name] = rule
        return rules

    def _note_split(self, is_split: bool) -> None:
        for part in self._metric.modules():
            if hasattr(part, "distributed_available_fn"):
                part.distributed_available_fn = _refuse_partial_result if is_split else _never

    def _move_to(self, device: torch.device) -> None:
        # The metric is not moved for each batch, since that copies every entry of a list.
        if device != self._moved_to:
            self._metric.to(device)
            self._moved_to: torch.device | None = device

    def reset(self) -> None:
        self._metric.reset()
        self._moved_to = None
        super().reset()

    def update(self, output: Any) -> None:
        if (first := nested.first_tensor(output)) is not None:
            self._move_to(first.device)
        self._metric.update(*(output if isinstance(output, (tuple, list)) else [output]))

    def compute(self) -> Any:
        return self._metric.compute()

    def state_dict(self) -> dict[str, Any]:
        self._merge()
        declared = [getattr(owner, "_defaults", ()) for owner in self.state_holders()]
        return dict(self._metric.state_dict()) | ({_IS_PARTIAL: True} if self._has_more_state(declared) else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.reset()
        self.is_partial |= _IS_PARTIAL in state
        self._metric.load_state_dict({key: value for key, value in state.items() if key != _IS_PARTIAL})


class _IgniteMetric(MergingMetric):
    """Drives the metric from an Ignite engine of its own, which composed metrics such as F1 rely on."""

    _ignored = ("engine",)

    def __init__(self, metric: Any) -> None:
        self._ignite: Any = importlib.import_module("ignite.engine")
        self._library: Any = importlib.import_module("ignite.metrics")
        self._host = self._ignite.Engine(lambda engine, batch: batch)
        metric.attach(self._host, "result")
        # The parts that an earlier metric of the same engine has updated already.
        self._shared: list[Any] = []
        super().__init__(metric, (self._library.Metric,))
        event = self._ignite.Events.ITERATION_COMPLETED
        self._driven = [p for p in self.state_holders() if self._host.has_event_handler(p.iteration_completed, event)]

    def state_holders(self) -> list[Any]:
        owners = [self._metric]
        for owner in owners:
            for item in nested.leaves(vars(owner)):
                if isinstance(item, self._metric_types) and not any(item is known for known in owners):
                    owners.append(item)
        return owners

    def _rules(self, owner: Any) -> dict[str, MergeRule]:
        # Private: what Ignite's metrics learn from a batch, cache, or gather by hand in `compute`.
        rules = {
            "_type": MergeRule.SAME,
            "_num_classes": MergeRule.SAME,
            "_updated": MergeRule.SAME,
            "_result": MergeRule.CACHE,
        }
        if isinstance(owner, (self._library.Precision, self._library.Recall)):
            rules["_weight"] = MergeRule.SUM
        if isinstance(owner, self._library.EpochMetric):
            rules |= {"_predictions": MergeRule.LIST, "_targets": MergeRule.LIST}
        for declared in _reduced_attributes(type(owner)):
            name, _, operation = declared.partition(":")
            if operation != "PRODUCT":
                rules[name] = MergeRule[operation or "SUM"]
        return {name: rule for name, rule in rules.items() if name in vars(owner)}

    def observe(self, engine: Engine, micro: MicroBatch, output: Any) -> None:
        # As in Ignite, a confusion matrix counts a batch once, though it is attached beside an IoU that is made of it.
        earlier = itertools.takewhile(lambda meter: meter is not self, engine.meters if self in engine.meters else ())
        updated = {id(part) for meter in earlier if isinstance(meter, _IgniteMetric) for part in meter._driven}
        self._shared = [part for part in self._driven if id(part) in updated]
        super().observe(engine, micro, output)

    def _fire(self, event: Any) -> None:
        with ignite_as_one_process():
            self._host.fire_event(event)

    def reset(self) -> None:
        self._host.state.metrics = {}
        self._fire(self._ignite.Events.EPOCH_STARTED)
        super().reset()

    def update(self, output: Any) -> None:
        self._host.state.output = tuple(output) if isinstance(output, tuple) else output
        event = self._ignite.Events.ITERATION_COMPLETED
        with ExitStack() as undo:
            for part in self._shared:
                self._host.remove_event_handler(part.iteration_completed, event)
                undo.callback(self._host.add_event_handler, event, part.iteration_completed)
            self._fire(event)
        self._host.state.output = None

    def compute(self) -> Any:
        self._fire(self._ignite.Events.EPOCH_COMPLETED)
        return self._host.state.metrics["result"]

    def state_dict(self) -> dict[str, Any]:
        """Return the merged state. Ignite's own state dict is per rank, so it would not load on another layout."""
        self._merge()
        parts = []
        for owner in self.state_holders():
            # Private: the attributes that Ignite's own state dict holds.
            names = [*self._rules(owner), *getattr(type(owner), "_state_dict_all_req_keys", ())]
            parts.append({name: vars(owner)[name] for name in names if is_serializable(vars(owner).get(name, owner))})
        return {"parts": parts, _IS_PARTIAL: self._has_more_state(parts)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.reset()
        self.is_partial |= state[_IS_PARTIAL]
        for owner, part in zip(self.state_holders(), state["parts"], strict=True):
            vars(owner).update(nested.to_device(part, getattr(owner, "_device", torch.device("cpu"))))


@contextmanager
def ignite_as_one_process() -> Iterator[None]:
    """Keep Ignite's metrics from reducing across ranks."""
    # Private: Ignite finds the process group by itself, and has no public switch against that.
    utils: Any = importlib.import_module("ignite.distributed.utils")
    model, needs_sync = utils._model, utils._need_to_sync
    utils._model, utils._need_to_sync = utils._SerialModel(), False
    try:
        yield
    finally:
        utils._model, utils._need_to_sync = model, needs_sync


def _reduced_attributes(kind: type) -> list[str]:
    """The arguments of `@sync_all_reduce` on the `compute` of a class or its parents."""
    found: list[str] = []
    for parent in kind.__mro__:
        function = vars(parent).get("compute")
        while inspect.isfunction(function):
            # Private: the decorator keeps them nowhere but in its closure.
            if function.__code__.co_qualname.startswith("sync_all_reduce."):
                found += inspect.getclosurevars(function).nonlocals.get("attrs", ())
            function = getattr(function, "__wrapped__", None)
    return found
