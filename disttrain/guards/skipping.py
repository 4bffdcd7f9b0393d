"""Reports the updates that are skipped for a fault, and ends a run that has too many. All ranks judge alike."""

import math
from collections import deque
from typing import Any, Protocol

from disttrain.engine import State
from disttrain.errors import DisttrainError, NonFiniteError
from disttrain.events import AFTER_ALL, BEFORE_ALL, Events, InnerEvents
from disttrain.guards.health import Health
from disttrain.guards.incidents import Incident, IncidentLog
from disttrain.runtime import comm
from disttrain.supervised import Trainer

# A run ends once it has skipped over half of its last `_SPAN * max_consecutive_skips` updates.
_SPAN = 4


class Recovery(Protocol):
    """What the guard, the checkpoints and the logs ask of a `RollBack`."""

    @property
    def has_tries(self) -> bool: ...
    def healthy_until(self, iteration: int) -> int: ...
    def give_up(self, state: State) -> None: ...
    def count(self, iteration: int) -> int: ...


def guard_of(trainer: Trainer) -> "SkipGuard":
    guard: SkipGuard = trainer.stateful["guard"]
    return guard


class SkipGuard:
    """Every trainer has one, which attaches itself."""

    def __init__(self, trainer: Trainer) -> None:
        self._options, self.log = trainer.options, IncidentLog(trainer)
        self.recovery: Recovery | None = None
        # What a handler that skips an update as a spike has seen.
        self.spike: str | None = None
        self._health = Health()
        self._error: type[DisttrainError] = NonFiniteError
        self._start_afresh()
        trainer.stateful["guard"] = self
        trainer.add_event_handler(InnerEvents.PREPARED(priority=BEFORE_ALL), self._start_run)
        trainer.add_event_handler(InnerEvents.UPDATE_MEASURED(priority=AFTER_ALL), self._count_if_sound)
        trainer.add_event_handler(Events.STEP_SKIPPED(priority=BEFORE_ALL), self._count_fault)
        trainer.add_event_handler(InnerEvents.STALLED, lambda fields: self.log.record_of_the_run("stall", fields))
        # A run that has failed is saved first.
        trainer.add_event_handler(Events.COMPLETED(priority=AFTER_ALL), self._end_run)

    def _start_run(self, trainer: Trainer) -> None:
        if not trainer.state.iteration:
            self._start_afresh()

    def _start_afresh(self) -> None:
        self._in_a_row = 0
        self._health.reset()
        # Of the latest updates, whether each was skipped for a fault.
        self._faults: deque[bool] = deque(maxlen=_SPAN * self._options.max_consecutive_skips)

    @property
    def incidents(self) -> list[Incident]:
        return self.log.incidents

    def healthy_until(self, iteration: int) -> float:
        """The last update after which the weights are known to have been sound."""
        if self.recovery is not None:
            return self.recovery.healthy_until(iteration)
        return self._health.healthy_until

    def _count_if_sound(self, trainer: Trainer) -> None:
        if trainer.state.skip_reason is None:
            self._in_a_row = 0
            self._faults.append(False)
            self._health.observe(trainer.state.iteration, trainer.state.loss)

    def _count_fault(self, trainer: Trainer) -> None:
        reason, options = trainer.state.skip_reason, self._options
        if reason not in ("nonfinite", "spike"):
            return
        self._in_a_row += 1
        self._faults.append(True)
        self._health.observe(trainer.state.iteration, math.nan)
        message = self.log.record(self.spike if reason == "spike" else None)
        if reason == "nonfinite" and options.on_nonfinite == "raise":
            raise NonFiniteError(message)
        self._error = NonFiniteError if reason == "nonfinite" else DisttrainError
        if self._in_a_row >= options.max_consecutive_skips:
            if self.recovery is not None and not self.recovery.has_tries:
                self.recovery.give_up(trainer.state)
            raise self._error(
                f"{self._in_a_row} updates in a row were skipped; the weights are those from before. {message} "
                "Fix the cause, or raise max_consecutive_skips."
            )
        if 2 * sum(self._faults) > _SPAN * options.max_consecutive_skips:
            raise self._mostly_skipped(f"{message} ")
        if self.log.is_news:
            comm.announce(f"{message} The update was skipped.")

    def _end_run(self) -> None:
        """A run may be too short to reach the limit, and still have failed."""
        faults = sum(self._faults)
        if 2 * faults > len(self._faults) and 2 * faults >= max(self._options.max_consecutive_skips, 10):
            raise self._mostly_skipped("")

    def _mostly_skipped(self, latest: str) -> DisttrainError:
        return self._error(
            f"{sum(self._faults)} of the last {len(self._faults)} updates were skipped, so the run hardly trains. "
            f"{latest}Fix the cause, or raise max_consecutive_skips."
        )

    def state_dict(self) -> dict[str, Any]:
        return {"in_a_row": self._in_a_row, "faults": list(self._faults), "health": self._health.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._start_afresh()
        self._in_a_row = state["in_a_row"]
        self._faults.extend(state.get("faults", ()))
        if "health" in state:
            self._health.load_state_dict(state["health"])
