"""This rank's current phase and its heartbeat, a count that rises with each bit of work. The watchdog reads both."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from disttrain.events import InnerEvents

READING, STEP = "reading data", "the step"
FORWARD, LOSS = InnerEvents.FORWARD_STARTED.value, InnerEvents.LOSS_STARTED.value
BACKWARD, STEPPING = InnerEvents.BACKWARD_STARTED.value, InnerEvents.STEP_STARTED.value
SAVING, UPLOADING = "saving a checkpoint", "saving a checkpoint to a store"
REDUCING = "reducing and clipping the gradients"


@dataclass(slots=True)
class Progress:
    beats: int = 0
    # It is turned into text only for a message.
    phase: object = "the script"
    # The engines that are running, outermost first.
    runs: list[Any] = field(default_factory=list)
    # How many of our own collectives this rank has entered, and how many it is in.
    collectives: int = 0
    waiting: int = 0
    # On the monotonic clock: when a stop signal came, and when the run's time limit is reached.
    signalled_at: float = math.inf
    deadline: float = math.inf


now = Progress()


def beat() -> None:
    now.beats += 1


def enter(phase: object) -> None:
    now.phase = phase
    now.beats += 1


@contextmanager
def during(phase: str) -> Iterator[None]:
    before = now.phase
    enter(phase)
    try:
        yield
    finally:
        enter(before)


@contextmanager
def running(engine: Any) -> Iterator[None]:
    now.runs.append(engine)
    try:
        with during("the start of a run"):
            yield
    finally:
        now.runs.pop()
        if not now.runs:
            now.deadline = math.inf
