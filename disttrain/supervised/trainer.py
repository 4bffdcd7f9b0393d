"""The engine that trains, with what users read from it."""

import dataclasses
from typing import Any

from accelerate import Accelerator
from torch import Tensor

from disttrain.engine import Engine
from disttrain.errors import ConfigurationError
from disttrain.events import BEFORE_ALL, Events, InnerEvents
from disttrain.paths import location
from disttrain.stores import Location
from disttrain.supervised.options import Options
from disttrain.supervised.step import TrainingStep
from disttrain.supervised.views import Weights

# The arguments of `create_supervised_trainer` that a script may take for attributes.
_FIXED = {field.name for field in dataclasses.fields(Options) if field.name != "batch_size"} | {
    *("model", "optimizer", "loss_fn", "count_fn", "size_fn", "prepare_batch", "model_fn", "model_transform"),
    *("output_transform", "seed", "skip_checks", "master_weights"),
}


class _Fixed:
    """Refuses to be assigned once the trainer stands. A `__setattr__` would slow every other assignment."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, trainer: Any, _: Any = None) -> Any:
        if trainer is None:
            return self
        if self._name not in vars(trainer):
            raise AttributeError(f"A trainer has no attribute {self._name}.")
        return vars(trainer)[self._name]

    def __set__(self, trainer: Any, value: Any) -> None:
        if hasattr(trainer, "weights"):
            raise ConfigurationError(
                f"{self._name} is fixed when the trainer is created, so assigning it would do nothing. Create a new "
                "trainer for the same model and optimizer."
            )
        vars(trainer)[self._name] = value


class Trainer(Engine):
    """What `create_supervised_trainer` returns: an `Engine` whose iteration is one update.

    Attributes:
        model, optimizer, loss_fn: The objects that it was given.
        weights: The master weights by plain parameter name, on any backend. The loss's begin with "loss_fn.".
        gradients: The reduced gradients likewise, at `GRADIENTS_COMPUTED` and `GRADIENTS_CLIPPED`.
    """

    step: TrainingStep

    def __init__(
        self, step: TrainingStep, accelerator: Accelerator, seed: int | None, optimizer: Any, loss_fn: Any
    ) -> None:
        super().__init__(step, seed=seed, accelerator=accelerator)
        self.backend, self.options = step.backend, step.options
        self.model, self.optimizer, self.loss_fn = step.backend.model, optimizer, loss_fn
        self.gradients, self.weights = step.gradients, Weights(step.parameters)
        self._run_dir: Location | None = None
        # This comes before the other handlers, so that their `bn.eval()` has the last word after a `model.eval()`.
        self.add_event_handler(Events.EPOCH_STARTED(priority=BEFORE_ALL), self.backend.modes.train)
        self.add_event_handler(InnerEvents.DATA_CHANGED(priority=BEFORE_ALL), lambda: step.follow_data(self.iterator))
        step.schedule.attach(self)

    @property
    def run_dir(self) -> Location | None:
        """Where incident records go. A TensorboardLogger sets it to its folder."""
        return self._run_dir

    @run_dir.setter
    def run_dir(self, folder: str | Location | None) -> None:
        self._run_dir = None if folder is None else location("run_dir", folder)

    @property
    def lr_scheduler(self) -> Any:
        """The scheduler, or a list if there are several. One that a function builds exists once a run starts."""
        return self.step.schedule.scheduler

    @lr_scheduler.setter
    def lr_scheduler(self, scheduler: Any) -> None:
        self.step.schedule.scheduler = scheduler

    def full_state_dict(self) -> dict[str, Tensor]:
        """Call on all ranks. Rank 0 gets the whole model on the CPU, in master precision; the others get {}."""
        return self.weights.state_dict()


for _name in _FIXED:
    setattr(Trainer, _name, _Fixed(_name))
