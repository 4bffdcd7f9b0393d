"""Checks that no handler changes what an update has already taken as given."""

from typing import Any

from disttrain.errors import ConfigurationError
from disttrain.events import BEFORE_ALL, Events, InnerEvents
from disttrain.supervised import Trainer


class HandlerCheck:
    def attach(self, trainer: Trainer) -> None:
        trainer.add_event_handler(Events.STARTED(priority=BEFORE_ALL), self._note_sizes)
        trainer.add_event_handler(InnerEvents.WINDOW_READ, self._note_the_loss)
        trainer.add_event_handler(InnerEvents.ACCUMULATION_STARTED, self._before_passes)
        trainer.add_event_handler(Events.GRADIENTS_COMPUTED(priority=BEFORE_ALL), self._after_passes)

    def _note_sizes(self, trainer: Trainer) -> None:
        self._sizes = _sizes_of(trainer)

    def _note_the_loss(self, trainer: Trainer) -> None:
        objective = trainer.step.objective
        is_counted = trainer.window.global_batches > 1 and objective.is_declared
        self._settings = objective.counter.settings() if is_counted else None

    def _before_passes(self, trainer: Trainer) -> None:
        if _sizes_of(trainer) != self._sizes:
            raise ConfigurationError(
                "The accumulation or the global batch was assigned during the run, which cannot follow that. End the "
                "run, and create a new trainer for the same model and optimizer."
            )
        # The window will write its own length into Accelerate's settings.
        self._sizes = len(trainer.window.local_batches), *self._sizes[1:]
        if trainer.state.batch is not trainer.window.local_batches[0].batch:
            trainer.step.checks.stop_alone(
                "handlers",
                "A handler assigned state.batch, which a trainer ignores: an update has several batches, and they "
                "are counted before it starts. Change them in prepare_batch=.",
            )

    def _after_passes(self, trainer: Trainer) -> None:
        if self._settings is not None and self._settings != trainer.step.objective.counter.settings():
            trainer.step.checks.stop_alone(
                "handlers",
                "A handler changed the loss's weight, ignore_index or reduction after this update's targets were "
                "counted. Change them between updates, as at ITERATION_COMPLETED or EPOCH_STARTED.",
            )


def _sizes_of(trainer: Trainer) -> tuple[Any, ...]:
    options = trainer.options
    return trainer.accelerator.gradient_state.num_steps, options.global_batch_size, options.gradient_accumulation_steps
