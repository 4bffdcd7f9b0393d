"""All of a trainer's schedules: at least one for each optimizer, which may be empty."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch.optim import Optimizer

from disttrain.checkpoint.part import Part
from disttrain.engine import Collective, Engine, State
from disttrain.errors import ConfigurationError
from disttrain.events import Events, InnerEvents, Priority, expand
from disttrain.optim.schedule import Schedule, is_factory, set_rate
from disttrain.optim.timing import EPOCH, SCORE, UPDATE, Timed
from disttrain.runtime import comm
from disttrain.runtime.checks import Checks

# After the script's handlers, which may evaluate, and before a checkpoint is saved.
_PRIORITY = Priority.LAST + 1


class Schedules:
    """Steps the schedules and lists them for checkpoints. `given` is the trainer's `lr_scheduler` argument."""

    def __init__(self, given: Any, optimizers: Sequence[Optimizer], checks: Checks) -> None:
        entries = [_timed(entry) for entry in (given if isinstance(given, (list, tuple)) else [given])]
        if not isinstance(given, (list, tuple)) and is_factory(entries[0].scheduler):
            entries *= len(optimizers)
        owners = [_owner_of(index, entries, optimizers) for index in range(len(entries))]
        members: list[tuple[Timed, int]] = []
        for number, optimizer in enumerate(optimizers):
            own = [entry for entry, owner in zip(entries, owners, strict=True) if owner is optimizer]
            if sum(is_factory(entry.scheduler) for entry in own) > 1:
                raise ConfigurationError(
                    "Two lr_scheduler functions are for one optimizer. Return a SequentialLR or a ChainedScheduler "
                    "from one."
                )
            members += [(entry, number) for entry in own or [Timed(None)]]
        self._members = [
            Schedule(entry, optimizers[number], checks, index=index, count=len(members), owner=number)
            for index, (entry, number) in enumerate(members)
        ]

    @property
    def scheduler(self) -> Any:
        found = [schedule.scheduler for schedule in self._members]
        return found if len(found) > 1 else found[0]

    @scheduler.setter
    def scheduler(self, given: Any) -> None:
        schedulers = list(given) if isinstance(given, (list, tuple)) else [given]
        if len(schedulers) != len(self._members):
            raise ConfigurationError(f"This trainer's lr_scheduler is a list of {len(self._members)}. Assign as many.")
        for schedule, scheduler in zip(self._members, schedulers, strict=True):
            schedule.scheduler = scheduler

    def attach(self, trainer: Engine) -> None:
        trainer.add_event_handler(Events.EPOCH_COMPLETED(priority=_PRIORITY), self._end_epoch)
        trainer.add_event_handler(InnerEvents.STATE_LOADED, self._continue_from)
        for schedule in self._members:
            if schedule.unit == SCORE:
                handler = Collective("on_plateau", functools.partial(_step_with_score, schedule, trainer))
                for when in expand(schedule.timing.event):
                    trainer.add_event_handler(when.at(when.priority or _PRIORITY), handler)

    def parts(self) -> list[Part]:
        return list(self._members)

    def start_run(self, state: State) -> None:
        for schedule in self._members:
            schedule.prepare(state)

    def _continue_from(self, trainer: Engine) -> None:
        state, epochs_done = trainer.state, trainer.epochs_done
        for schedule in self._members:
            schedule.continue_from(state.iteration - state.skipped_updates if schedule.unit == UPDATE else epochs_done)

    def before_update(self, state: State) -> None:
        for schedule in self._members:
            schedule.before_update(state)

    def step(self) -> None:
        """Step the schedules that count updates, after each applied one."""
        for schedule in self._members:
            if schedule.unit == UPDATE:
                schedule.step()

    def _end_epoch(self) -> None:
        for schedule in self._members:
            if schedule.unit == EPOCH:
                schedule.step()


@contextmanager
def scaled_rates(optimizers: Sequence[Optimizer], factor: float) -> Iterator[None]:
    groups = [group for optimizer in optimizers for group in optimizer.param_groups if group.get("lr") is not None]
    rates = [float(group["lr"]) for group in groups]
    for group, rate in zip(groups, rates, strict=True):
        set_rate(group, rate * factor)
    try:
        yield
    finally:
        for group, rate in zip(groups, rates, strict=True):
            set_rate(group, rate)


def _timed(entry: Any) -> Timed:
    return entry if isinstance(entry, Timed) else Timed(entry)


def _owner_of(index: int, entries: list[Timed], optimizers: Sequence[Optimizer]) -> Optimizer | None:
    """A scheduler knows its optimizer. A function is for the one with its own index."""
    scheduler = entries[index].scheduler
    if scheduler is None:
        return None
    if len(optimizers) == 1:
        return optimizers[0]
    if not is_factory(scheduler) and hasattr(scheduler, "optimizer"):
        # One of a foreign optimizer goes to the first, whose schedule refuses it.
        return next((optimizer for optimizer in optimizers if optimizer is scheduler.optimizer), optimizers[0])
    if len(entries) != len(optimizers):
        raise ConfigurationError(
            f"There are {len(optimizers)} optimizers, but lr_scheduler has {len(entries)} entries, and it is not clear "
            "which each is for. Give one per optimizer in their order, with None for no schedule."
        )
    return optimizers[index]


def _step_with_score(schedule: Schedule, trainer: Engine) -> None:
    assert schedule.timing.score_function is not None
    if trainer.is_paused:
        return
    result = schedule.timing.score_function(trainer)
    with comm.failing_together("take the score for on_plateau", ConfigurationError):
        score = None if result is None or comm.world.rank else float(result)
    if (score := comm.broadcast_object("share the score for on_plateau", score)) is not None:
        schedule.step(score)
