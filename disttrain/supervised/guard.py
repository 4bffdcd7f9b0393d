"""Decides, alike on all ranks, which updates to skip and when to give up."""

import math
from typing import Any, Protocol

from disttrain.data import Window
from disttrain.engine import Loop, State
from disttrain.errors import DisttrainError, NonFiniteError
from disttrain.events import InnerEvents
from disttrain.runtime import comm
from disttrain.supervised.incidents import Incident, IncidentLog
from disttrain.supervised.options import Options
from disttrain.supervised.passes import Passes


class Recovery(Protocol):
    """What the update, the checkpoints and the logs ask of a `RollBack`."""

    # Whether the latest update was left out.
    is_leaving_out: bool

    def leaves_out(self, state: State) -> bool: ...
    def rate_factor(self, iteration: int) -> float: ...
    def healthy_until(self, iteration: int) -> int: ...
    def count(self, iteration: int) -> int: ...


class Guard:
    def __init__(self, passes: Passes, options: Options) -> None:
        self._passes, self._options = passes, options
        self.log = IncidentLog(passes)
        self.recovery: Recovery | None = None
        self._in_a_row = self._last_applied = 0
        self._spike: str | None = None

    @property
    def incidents(self) -> list[Incident]:
        return self.log.incidents

    def healthy_until(self, iteration: int) -> float:
        """The last update after which the weights are known to have been sound."""
        if self.recovery is not None:
            return self.recovery.healthy_until(iteration)
        # The last applied update may be the one that ruined them.
        return self._last_applied - 1 if self._in_a_row else math.inf

    def report_spike(self, description: str) -> None:
        """From a handler of `InnerEvents.UPDATE_MEASURED`, on all ranks: have this update skipped."""
        self._spike = description

    def judge(self, loop: Loop, window: Window) -> str | None:
        """Return why this update must be skipped, if it must."""
        state, self._spike = loop.state, None
        if not window.global_count and math.isnan(state.loss):
            return "no_targets"
        if self.recovery is not None and self.recovery.leaves_out(state):
            return "rolled_back"
        if not math.isfinite(state.loss):
            return "nonfinite"
        if not math.isfinite(state.grad_norm):
            # With a finite loss under fp16, this is the search for a scale, until no scale is left to try.
            return "overflow" if self._passes.backend.loss_scale.can_lower() else "nonfinite"
        loop.fire_event(InnerEvents.UPDATE_MEASURED)
        if self._spike is not None:
            return "spike"
        self._in_a_row, self._last_applied = 0, state.iteration
        return None

    def skip(self, loop: Loop, window: Window, local_losses: dict[int, float]) -> None:
        reason, options = loop.state.skip_reason, self._options
        self._passes.discard(overflow=reason == "overflow")
        if reason in ("no_targets", "overflow", "rolled_back"):
            return
        self._in_a_row += 1
        message = self.log.record(loop, window, local_losses, self._spike)
        if reason == "nonfinite" and options.on_nonfinite == "raise":
            raise NonFiniteError(message)
        if self._in_a_row >= options.max_consecutive_skips:
            raise (NonFiniteError if reason == "nonfinite" else DisttrainError)(
                f"{self._in_a_row} updates in a row were skipped; the weights are those from before. {message} "
                "Fix the cause, or raise max_consecutive_skips."
            )
        if self.log.is_news:
            comm.announce(f"{message} The update was skipped.")

    def state_dict(self) -> dict[str, Any]:
        return {"in_a_row": self._in_a_row, "last_applied": self._last_applied}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._in_a_row, self._last_applied = state["in_a_row"], state.get("last_applied", 0)
