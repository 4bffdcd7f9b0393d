"""When a scheduler steps, and how its `step` is called: torch's way, on a plateau, or timm's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from disttrain.errors import ConfigurationError
from disttrain.events import PER_MICRO_BATCH, Events, EventSpec, expand
from disttrain.wording import shown

UPDATE, EPOCH, SCORE = "update", "epoch", "score"
# timm's plateau scheduler keeps torch's inside, and leaves its counts out of its own state.
_INNER = "$lr_scheduler"


@dataclass(frozen=True)
class Timed:
    """A scheduler, or a function that builds one, and what makes it step."""

    scheduler: Any
    unit: str = UPDATE
    score_function: Callable[[Any], Any] | None = None
    event: EventSpec = Events.EPOCH_COMPLETED


def per_epoch(scheduler: Any) -> Timed:
    """For a trainer's `lr_scheduler`: step at the end of each epoch, after the handlers and before any checkpoint.

    Args:
        scheduler: A scheduler whose lengths count epochs, or `(optimizer, total_epochs) -> scheduler`.

    Example:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        halving = disttrain.per_epoch(torch.optim.lr_scheduler.StepLR(optimizer, step_size=30, gamma=0.5))
        trainer = create_supervised_trainer(model, optimizer, loss_fn, lr_scheduler=halving)
    """
    if scheduler is None or isinstance(scheduler, (Timed, list, tuple)):
        raise ConfigurationError(
            f"per_epoch takes one scheduler, or a function that builds one, but got {shown(scheduler)}."
        )
    return Timed(scheduler, EPOCH)


def on_plateau(
    scheduler: Any, score_function: Callable[[Any], Any], event: EventSpec = Events.EPOCH_COMPLETED
) -> Timed:
    """For a trainer's `lr_scheduler`: step with a score, once the event's handlers have computed it.

    Args:
        scheduler: torch's `ReduceLROnPlateau` or timm's `PlateauLRScheduler`. Its `mode` says which way is better.
        score_function: `trainer ->` a number, or None for no step. All ranks call it, and rank 0's result counts.
        event: The trainer's event at which you evaluate.

    Example:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, mode="max", patience=2)
        plateau = disttrain.on_plateau(scheduler, lambda _: evaluator.run(validation_loader).metrics["accuracy"])
        trainer = create_supervised_trainer(model, optimizer, loss_fn, lr_scheduler=plateau)
    """
    if not takes_a_score(scheduler):
        raise ConfigurationError(
            f"on_plateau takes a ReduceLROnPlateau or timm's PlateauLRScheduler, but got {shown(scheduler)}."
        )
    if not callable(score_function):
        raise ConfigurationError(f"score_function must be a function of the trainer, but is {shown(score_function)}.")
    if early := [when.event.name for when in expand(event) if when.event in PER_MICRO_BATCH]:
        raise ConfigurationError(f"{early[0]} does not fire on all ranks alike. Use ITERATION_COMPLETED.")
    return Timed(scheduler, SCORE, score_function, event)


def takes_a_score(scheduler: Any) -> bool:
    return isinstance(getattr(scheduler, "lr_scheduler", scheduler), ReduceLROnPlateau)


def is_timms(scheduler: Any) -> bool:
    """Whether it is one of timm's, which keep no count and take the number of the update or epoch."""
    return hasattr(scheduler, "step_update") and hasattr(scheduler, "t_in_epochs")


def unit_of(scheduler: Any, asked: str, optimizer: Optimizer, was_built: bool) -> str:
    """Check a scheduler. `was_built` says that a function made it from a total in the unit that was `asked` for."""
    if takes_a_score(scheduler) and asked != SCORE:
        raise ConfigurationError(
            f"{type(scheduler).__name__} needs a metric. Pass disttrain.on_plateau(scheduler, score_function)."
        )
    if not hasattr(scheduler, "step"):
        raise ConfigurationError(
            f"lr_scheduler must be a scheduler or (optimizer, total_updates) -> scheduler, but gave {shown(scheduler)}."
        )
    if getattr(scheduler, "optimizer", optimizer) is not optimizer:
        raise ConfigurationError("lr_scheduler belongs to another optimizer. Build it on the trainer's.")
    if not is_timms(scheduler) or asked == SCORE:
        return asked
    own = EPOCH if scheduler.t_in_epochs else UPDATE
    if own != asked and (was_built or asked == EPOCH):
        raise ConfigurationError(
            f"This {type(scheduler).__name__} counts {own}s, but is to step once per {asked}. Use t_in_epochs=True "
            "together with disttrain.per_epoch, or t_in_epochs=False without it."
        )
    return own


def step(scheduler: Any, unit: str, number: int, score: float | None = None) -> None:
    """Make the scheduler's `number`th step."""
    scores = () if score is None else (score,)
    if not is_timms(scheduler):
        scheduler.step(*scores)
    elif unit == UPDATE:
        scheduler.step_update(number)
    else:
        scheduler.step(number, *scores)


def state_of(scheduler: Any) -> dict[str, Any]:
    # Functions that a scheduler keeps come from the script again.
    state = {key: value for key, value in scheduler.state_dict().items() if not callable(value)}
    if is_timms(scheduler) and takes_a_score(scheduler):
        state[_INNER] = scheduler.lr_scheduler.state_dict() | {"restore_lr": getattr(scheduler, "restore_lr", None)}
    return state


def load_state(scheduler: Any, state: dict[str, Any]) -> None:
    scheduler.load_state_dict({key: value for key, value in state.items() if key != _INNER})
    if _INNER in state:
        inner = dict(state[_INNER])
        scheduler.restore_lr = inner.pop("restore_lr")
        scheduler.lr_scheduler.load_state_dict(inner)
