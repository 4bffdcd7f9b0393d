"""The learning-rate schedule of a trainer: a scheduler, or a function that builds one for each run."""

from typing import Any

from torch.optim import Optimizer

from disttrain.checks import Checks
from disttrain.engine import State
from disttrain.errors import ConfigurationError


class Schedule:
    def __init__(self, given: Any, optimizer: Optimizer, checks: Checks) -> None:
        self._optimizer, self._checks = optimizer, checks
        is_factory = callable(given) and (isinstance(given, type) or not hasattr(given, "step"))
        self._factory = given if is_factory else None
        self.scheduler: Any = None if is_factory else given
        if self.scheduler is not None:
            _check_scheduler(self.scheduler, optimizer)

    def start_run(self, state: State) -> None:
        """Called once the run's length is known, and before any resume."""
        if self._factory is None or (self.scheduler is not None and state.iteration):
            return
        if state.total_iterations is None:
            raise ConfigurationError(
                "The lr_scheduler function needs the number of updates, but the data has no known length. "
                "Pass max_iters or epoch_length to run()."
            )
        self.scheduler = self._factory(self._optimizer, state.total_iterations)
        _check_scheduler(self.scheduler, self._optimizer)

    def step(self, state: State) -> None:
        """Called after each applied update."""
        if self.scheduler is not None:
            self.scheduler.step()


def _check_scheduler(scheduler: Any, optimizer: Optimizer) -> None:
    if type(scheduler).__name__ == "ReduceLROnPlateau":
        raise ConfigurationError("ReduceLROnPlateau needs a metric. Step it from a handler on the evaluator instead.")
    if not hasattr(scheduler, "step"):
        raise ConfigurationError(
            f"lr_scheduler must be a scheduler or (optimizer, total_updates) -> scheduler, but gave {scheduler!r}."
        )
    if getattr(scheduler, "optimizer", optimizer) is not optimizer:
        raise ConfigurationError("lr_scheduler belongs to another optimizer. Build it on the trainer's.")
