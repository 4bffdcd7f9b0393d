"""Decides, alike on all ranks, which updates to skip and when to give up."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from disttrain.data import Window
from disttrain.engine import State
from disttrain.errors import DisttrainError, NonFiniteError
from disttrain.runtime import comm
from disttrain.supervised.incidents import Incident, IncidentLog

if TYPE_CHECKING:
    from disttrain.supervised.trainer import Trainer


class Guard:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        # Is shown every finite update, and returns a description if it is a spike.
        self.spike_check: Callable[[State], str | None] | None = None
        self._log = IncidentLog(trainer)
        self._in_a_row = 0
        self._spike = ""

    @property
    def incidents(self) -> list[Incident]:
        return self._log.incidents

    def judge(self, window: Window) -> str | None:
        """Return why this update must be skipped, if it must."""
        state = self._trainer.state
        if not window.global_count and math.isnan(state.loss):
            return "no_targets"
        if not math.isfinite(state.loss):
            return "nonfinite"
        if not math.isfinite(state.grad_norm):
            # With a finite loss under fp16, this is the search for a scale, until no scale is left to try.
            return "overflow" if self._trainer.backend.can_lower_loss_scale() else "nonfinite"
        if self.spike_check is not None and (found := self.spike_check(state)):
            self._spike = found
            return "spike"
        self._in_a_row = 0
        return None

    def skip(self, window: Window, local_losses: dict[int, float]) -> None:
        trainer = self._trainer
        reason, options = trainer.state.skip_reason, trainer.options
        if reason in ("no_targets", "overflow"):
            trainer.backend.discard(overflow=reason == "overflow")
            return
        self._in_a_row += 1
        fatal = reason == "nonfinite" and options.on_nonfinite == "raise"
        trainer.backend.discard(overflow=False)
        message = self._log.record(window, local_losses, self._spike if reason == "spike" else None)
        if fatal:
            raise NonFiniteError(message)
        if self._in_a_row >= options.max_consecutive_skips:
            raise (NonFiniteError if reason == "nonfinite" else DisttrainError)(
                f"{self._in_a_row} updates in a row were skipped; the weights are those from before. {message} "
                "Fix the cause, or raise max_consecutive_skips."
            )
        if self._log.is_news:
            comm.announce(f"{message} The update was skipped.")

    def state_dict(self) -> dict[str, Any]:
        return {"in_a_row": self._in_a_row}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._in_a_row = state["in_a_row"]
