"""Finds the schedulers that the script steps from its own handlers, so that a checkpoint holds them too.

Otherwise such a scheduler would start again after a resume, in silence. Neither torch nor an optimizer knows its
schedulers, so the only way to one is to follow what the handlers refer to: closures, globals and attributes.
"""

import copy
import functools
import inspect
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from accelerate import Accelerator
from torch.optim import Optimizer

from disttrain import nested
from disttrain.checkpoint import serialization
from disttrain.checkpoint.reading import Stored
from disttrain.checkpoint.serialization import differences
from disttrain.compat import torch_internals
from disttrain.engine import Engine
from disttrain.errors import CheckpointError
from disttrain.optim import timing
from disttrain.runtime import comm

NAME = "$schedulers in handlers"
# The limits of the search. A function that steps an object's scheduler is within them; a data set's samples are not.
_DEEPEST, _WIDEST, _MOST_VALUES = 5, 64, 20_000
_ADVICE = "so no checkpoint holds it. Pass it as lr_scheduler, with disttrain.per_epoch or on_plateau, or in to_save."


class _Schedulers:
    """The schedulers that were found, as one object with a state."""

    def __init__(self, schedulers: list[Any]) -> None:
        self.schedulers = schedulers
        # How the script has built them. One that has stepped in an earlier run no longer shows that.
        self.first_states = copy.deepcopy(list(map(timing.state_of, schedulers)))

    def names(self) -> list[str]:
        return [type(scheduler).__name__ for scheduler in self.schedulers]

    def state_dict(self) -> dict[str, Any]:
        states = list(map(timing.state_of, self.schedulers))
        return {"classes": self.names(), "states": states, "first": self.first_states}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["classes"] != self.names():
            raise CheckpointError(
                f"The checkpoint's handlers stepped {', '.join(state['classes'])}, and this script's step "
                f"{', '.join(self.names())}. Use the same schedulers, or take only the weights with "
                "disttrain.checkpoint.load_weights."
            )
        for scheduler, stored in zip(self.schedulers, state["states"], strict=True):
            timing.load_state(scheduler, stored)
        self.first_states = state.get("first", self.first_states)


def _find(engine: Engine, optimizers: Sequence[Optimizer], known: Sequence[Any]) -> list[Any]:
    found = [value for value in _reachable(engine, known) if _is_scheduler_of(value, optimizers)]
    inner = [member for value in [*found, *known] for member in torch_internals.members_of(value)]
    return [value for value in found if not any(value is other for other in inner)]


def warn_of_new(engine: Engine, optimizers: Sequence[Optimizer], known: Sequence[Any]) -> None:
    """Warn of a scheduler that a handler has built, and that a resume would thus not find. All ranks call this."""
    late = [type(value).__name__ for value in _find(engine, optimizers, known)]
    if names := max(comm.gather_objects("look for new schedulers in the handlers", late), key=len):
        _note_unsaved(engine, f"The scheduler {names[0]} was built after the run had started, {_ADVICE}")


def _note_unsaved(engine: Engine, message: str) -> None:
    """Warn, and make a resume stop. This run is right, but one that resumes it would not be."""
    engine.unsaved = message
    comm.warn(message)


def register(engine: Engine, optimizers: Sequence[Optimizer], known: Sequence[Any]) -> list[Any]:
    """Find the schedulers, add them to the engine's state, and return them. All ranks call this before a resume.

    `known` are the objects that a checkpoint holds anyway.
    """
    earlier = engine.stateful.pop(NAME, None)
    found = _find(engine, optimizers, known)
    described = [(type(value).__name__, serialization.is_serializable(timing.state_of(value))) for value in found]
    everyone = comm.gather_objects("look for schedulers in the handlers", described)
    if any(other != described for other in everyone):
        _note_unsaved(engine, f"Only some ranks' handlers use the scheduler {max(everyone, key=len)[0][0]}, {_ADVICE}")
    elif odd := [name for name, can_be_saved in described if not can_be_saved]:
        _note_unsaved(engine, f"A handler uses the scheduler {odd[0]}, whose state is not just data, {_ADVICE}")
    elif found:
        engine.stateful[NAME] = earlier if earlier is not None and earlier.schedulers == found else _Schedulers(found)
    return found


def compare(engine: Engine, stored: Stored) -> None:
    """Stop if the script has built a scheduler with other arguments than the checkpoint's."""
    ours, theirs = engine.stateful.get(NAME), stored.state["objects"].get(NAME)
    if not ours or not theirs or stored.prefer_script is not None or theirs["classes"] != ours.names():
        return
    for name, then, now in zip(ours.names(), theirs.get("first", ()), ours.first_states, strict=False):
        if then.get("last_epoch") == now.get("last_epoch") and (found := next(differences(then, now), None)):
            engine.step.checks.stop(
                "schedule",
                f"{stored.path} was trained with another schedule: in {name}, {found}. Undo the change, or let the "
                "checkpoint win with Checkpoint(..., prefer_script=False).",
                CheckpointError,
            )


def _is_scheduler_of(value: Any, optimizers: Sequence[Optimizer]) -> bool:
    kind = type(value)
    # A backend's wrapper of the optimizer has the same attributes, and the methods of an optimizer too.
    if isinstance(value, Engine) or hasattr(kind, "zero_grad"):
        return False
    if not (hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict")):
        return False
    return any(getattr(value, "optimizer", None) is optimizer for optimizer in optimizers)


def _reachable(engine: Engine, known: Sequence[Any]) -> Iterator[Any]:
    """What the handlers refer to, in an order that the same script gives again."""
    queue: deque[tuple[Any, int]] = deque([(engine, 0)])
    # The values are kept, so that no id is used again.
    seen = {id(value): value for value in (engine, *known)}
    while queue and len(seen) < _MOST_VALUES:
        value, depth = queue.popleft()
        yield value
        if depth == _DEEPEST:
            continue
        for other in _referred_to_by(value):
            if id(other) not in seen and not isinstance(other, nested.SCALARS):
                seen[id(other)] = other
                queue.append((other, depth + 1))


def _referred_to_by(value: Any) -> list[Any]:
    if isinstance(value, Engine):
        # Scripts also hang their objects on the engine or its state.
        return [*value.handlers_with_arguments(), *vars(value).values(), *vars(value.state).values()]
    if isinstance(value, Accelerator) or hasattr(type(value), "zero_grad"):
        return []
    if inspect.ismethod(value):
        return [value.__self__, value.__func__]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, (list, tuple, dict)):
        return list(islice(value.values() if isinstance(value, dict) else value, _WIDEST))
    home = value.__module__ if inspect.isfunction(value) else type(value).__module__
    if (
        inspect.ismodule(value)
        or isinstance(value, type)
        or str(home).partition(".")[0] in ("disttrain", "torch", "builtins")
    ):
        return []
    if not inspect.isfunction(value):
        attributes = getattr(value, "__dict__", {})
        return [*islice(attributes.values(), _WIDEST), *([type(value).__call__] if callable(value) else [])]
    found = [value.__globals__.get(name) for name in value.__code__.co_names]
    for cell in value.__closure__ or ():
        with suppress(ValueError):  # The variable has no value yet.
            found.append(cell.cell_contents)
    return [*found, *(value.__defaults__ or ())]
