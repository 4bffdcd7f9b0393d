"""Evaluating during training, with the logs, checkpoints and early stopping that go by the result."""

import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any, Literal

from disttrain.checkpoint import load_weights
from disttrain.checkpoint.serialization import is_serializable
from disttrain.checks import attach_evaluator_checks
from disttrain.engine import Collective
from disttrain.errors import ConfigurationError, DisttrainError, require_count, require_flag
from disttrain.events import Events, EventSpec, InnerEvents, Priority, expand
from disttrain.handlers.checkpoint import Checkpoint
from disttrain.handlers.checkpoint_manager import BETWEEN_UPDATES
from disttrain.handlers.stopping import EarlyStopping
from disttrain.logs.logger import Logger
from disttrain.losses.model_loss import model_loss
from disttrain.metrics import Accuracy, Loss, as_metric
from disttrain.models.snapshot import Snapshot, holders_in_loss
from disttrain.runtime import comm
from disttrain.runtime.checks import Checks
from disttrain.supervised import Evaluator, Trainer
from disttrain.supervised.evaluator import EvaluationStep
from disttrain.wording import shown

_NAME = "validation"


class Validation:
    """Evaluates at an event and at the end of a run, and keeps the checkpoint with the best result.

    Batches are prepared and predicted as the trainer does it. `metrics` holds the latest results, and `checkpoint` is
    the `Checkpoint` for `dirname`, which also resumes the run.

    Args:
        data: A loader, or a dict of loaders by name. The results' names are then "name/metric".
        metrics: By name, as for an evaluator. The trainer's loss is added as "loss", unless that name is taken.
        dirname: Save a checkpoint here after each evaluation, and keep the best beside the newest.
        best: The name of the result that decides. Default: the loss, on the first of several loaders.
        mode: Whether "min" or "max" is better. Needed unless the metric is a `Loss`, an `Accuracy` or one of
            torchmetrics that says so.
        patience: End the run after this many evaluations in a row without a better result.
        load_best: End with the best checkpoint's weights in the model.
        logger: Log the results there, under "validation/" or under each loader's name.
        options: For the `Checkpoint`, such as `keep_last` or `only_trainable`.

    Example:
        validation = Validation(validation_loader, {"accuracy": Accuracy()}, dirname="runs/a/best", best="accuracy")
        validation.attach(trainer, Events.ITERATION_COMPLETED(every=100))
    """

    def __init__(
        self,
        data: Iterable[Any] | Mapping[str, Iterable[Any]],
        metrics: Mapping[str, Any] | None = None,
        *,
        dirname: str | os.PathLike[str] | None = None,
        best: str | None = None,
        mode: Literal["min", "max"] | None = None,
        patience: int | None = None,
        load_best: bool = False,
        logger: Logger | None = None,
        **options: Any,
    ) -> None:
        self._data = dict(data) if isinstance(data, Mapping) else {"": data}
        if not self._data or (isinstance(data, Mapping) and not all(isinstance(name, str) and name for name in data)):
            raise ConfigurationError("Validation takes a loader, or a dict of at least one loader by name.")
        if any(isinstance(loader, Iterator) for loader in self._data.values()):
            raise ConfigurationError("Validation reads its data many times, but got an iterator. Pass a DataLoader.")
        if dirname is None and (require_flag("load_best", load_best) or options):
            raise ConfigurationError(f"{'load_best' if load_best else min(options)} needs checkpoints. Pass dirname=.")
        self._given, self._logger, self._loads_best = dict(metrics or {}), logger, load_best
        self._patience = None if patience is None else require_count("patience", patience)
        self._best = best or _joined(next(iter(self._data)), "loss")
        self._sign = self._sign_for(mode)
        self.checkpoint = None if dirname is None else Checkpoint(dirname, score_function=self._score, **options)
        self.metrics: dict[str, Any] = {}
        self._evaluated_at: int | None = None
        self._evaluators: dict[str, Evaluator] = {}

    def _sign_for(self, mode: str | None) -> int:
        name = next(
            (self._best.removeprefix(f"{key}/") for key in self._data if self._best.startswith(f"{key}/")), None
        )
        name = name or self._best
        if mode is None:
            metric = self._given.get(name)
            if isinstance(metric, Loss) or (metric is None and name == "loss"):
                mode = "min"
            elif (is_higher := isinstance(metric, Accuracy) or getattr(metric, "higher_is_better", None)) is not None:
                mode = "max" if is_higher else "min"
        if mode not in ("min", "max"):
            raise ConfigurationError(
                f'mode must say whether "min" or "max" is better for {self._best!r}, but is {shown(mode)}.'
            )
        return 1 if mode == "max" else -1

    def attach(self, trainer: Trainer, event: EventSpec = Events.EPOCH_COMPLETED) -> "Validation":
        """Evaluate at each `event` of `trainer`, and at the end of its run. All ranks call this."""
        if not isinstance(trainer, Trainer):
            raise ConfigurationError("Validation needs a trainer from create_supervised_trainer.")
        if self._evaluators:
            raise ConfigurationError("This Validation is attached already. Join several events with |.")
        if late := [when.event.name for when in expand(event) if when.event not in BETWEEN_UPDATES]:
            raise ConfigurationError(f"Validation cannot run at {late[0]}. Use ITERATION_COMPLETED or EPOCH_COMPLETED.")
        self._trainer = trainer
        self._evaluators = {name: self._evaluator_for(name) for name in self._data}
        self._stopper = None
        if self._patience is not None:
            mode: Literal["min", "max"] = "max" if self._sign > 0 else "min"
            self._stopper = EarlyStopping(self._patience, lambda _: self.metrics[self._best], trainer, mode=mode)
        trainer.keep_in_checkpoints(_NAME, self, ExitStack())
        trainer.add_event_handler(InnerEvents.PREPARED(priority=Priority.FIRST), self._reset_for_a_new_run)
        trainer.add_event_handler(event | Events.COMPLETED, Collective("Validation", self._evaluate))
        if self.checkpoint is not None:
            self.checkpoint.attach(trainer, event | Events.COMPLETED)
        if self._loads_best:
            # The last weights are saved first, so that the run can still go on from them.
            after_saving = Events.COMPLETED(priority=Priority.LAST - 1)
            trainer.add_event_handler(after_saving, Collective("Validation", self._load_best))
        return self

    def _evaluator_for(self, name: str) -> Evaluator:
        trainer, objective = self._trainer, self._trainer.step.objective
        adapter = dataclasses.replace(objective.adapter)
        step = EvaluationStep(trainer.model, adapter, None, Checks(trainer.step.checks.skipped))
        evaluator = Evaluator(step, seed=0, accelerator=trainer.accelerator)
        attach_evaluator_checks(evaluator)
        metrics = dict(self._given)
        if "loss" not in metrics:
            loss_fn = None if trainer.loss_fn is model_loss else trainer.loss_fn
            metrics = {"loss": Loss(loss_fn, count_fn=objective.counter.count_fn)} | metrics
        for key, metric in metrics.items():
            as_metric(metric).attach(evaluator, key)
        if self._logger is not None:
            self._logger.attach_output_handler(evaluator, Events.COMPLETED, tag=name or _NAME, metric_names="all")
        return evaluator

    def _reset_for_a_new_run(self) -> None:
        if self._trainer.state.iteration == 0:
            self.metrics, self._evaluated_at = {}, None

    def _evaluate(self) -> None:
        trainer = self._trainer
        is_last = trainer.last_event_name is Events.COMPLETED
        if self._evaluated_at == trainer.state.iteration or trainer.should_roll_back:
            return
        # A loss with state, such as a memory bank, must not take the validation data into training.
        loss_before = Snapshot(holders_in_loss(trainer.step.objective.loss_fn, trainer.model))
        self.metrics = {
            _joined(name, key): value
            for name, evaluator in self._evaluators.items()
            for key, value in evaluator.run(self._data[name]).metrics.items()
        }
        loss_before.restore()
        self._evaluated_at = trainer.state.iteration
        if self._best not in self.metrics:
            raise ConfigurationError(f"best is {self._best!r}, but the results are {list(self.metrics)}. Choose one.")
        numbers = (f"{name} {value:.4g}" for name, value in self.metrics.items() if isinstance(value, (int, float)))
        comm.announce(f"validation after update {trainer.state.iteration}: {', '.join(numbers)}")
        if self._stopper is not None and not is_last:
            self._stopper(trainer)

    def _score(self, trainer: Trainer) -> float | None:
        """Higher is better. None if the latest results are those of other weights."""
        return self._sign * float(self.metrics[self._best]) if self._evaluated_at == trainer.state.iteration else None

    def _load_best(self) -> None:
        assert self.checkpoint is not None
        best = self.checkpoint.best_checkpoint if comm.world.rank == 0 else None
        if (path := comm.broadcast_object("find the best checkpoint", None if best is None else str(best))) is None:
            raise DisttrainError(f"No evaluation gave a finite {self._best!r}, so there are no best weights to load.")
        load_weights(self._trainer.model, path)

    def state_dict(self) -> dict[str, Any]:
        results = {name: value for name, value in self.metrics.items() if is_serializable(value)}
        return {"metrics": results, "evaluated_at": self._evaluated_at}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.metrics, self._evaluated_at = state["metrics"], state["evaluated_at"]


def _joined(loader: str, metric: str) -> str:
    return f"{loader}/{metric}" if loader else metric
