"""Skips updates that are finite, but far outside the recent range."""

from collections import deque
from typing import Any

from disttrain.engine import Collective, RemovableEventHandle, State
from disttrain.errors import ConfigurationError, require_count, require_positive
from disttrain.events import InnerEvents
from disttrain.guards import guard_of
from disttrain.guards.health import mean_and_limit
from disttrain.supervised import Trainer

_WATCHED = {"loss": "loss", "grad_norm": "gradient norm"}


class SpikeGuard:
    """Skips an update whose loss or gradient norm is far above its recent mean.

    Args:
        sigmas: How far, in standard deviations.
        window: How many of the last applied updates count as recent.
        warmup: Nothing is skipped before this many of them.
        accept_after: After this many spikes in a row, the new level is taken as normal and the warm-up begins again.

    Example:
        SpikeGuard(sigmas=8).attach(trainer)
    """

    def __init__(self, sigmas: float = 8.0, window: int = 100, warmup: int = 20, accept_after: int = 5) -> None:
        self._sigmas = require_positive("sigmas", sigmas)
        self._warmup = require_count("warmup", warmup, 2)
        self._accept_after = require_count("accept_after", accept_after)
        length = require_count("window", window, self._warmup)
        self._recent: dict[str, deque[float]] = {field: deque(maxlen=length) for field in _WATCHED}
        self._in_a_row = 0
        self._handles: dict[Trainer, RemovableEventHandle] = {}

    def attach(self, trainer: Trainer) -> None:
        """Guard the updates of `trainer`, in place of any earlier SpikeGuard. All ranks call this."""
        if not isinstance(trainer, Trainer):
            raise ConfigurationError("SpikeGuard needs a trainer from create_supervised_trainer.")
        # A trainer has one guard, so that a notebook cell may run again.
        if isinstance(earlier := trainer.stateful.get("spike guard"), SpikeGuard):
            earlier._handles.pop(trainer).remove()
        trainer.stateful["spike guard"] = self

        def skip_a_spike() -> None:
            if trainer.state.skip_reason is None and (spike := self._check(trainer.state)):
                trainer.state.skip_reason, guard_of(trainer).spike = "spike", spike

        handler = Collective("SpikeGuard", skip_a_spike)
        self._handles[trainer] = trainer.add_event_handler(InnerEvents.UPDATE_MEASURED, handler)

    def _check(self, state: State) -> str | None:
        if self._in_a_row >= self._accept_after and self._find_spike(state):
            for values in self._recent.values():
                values.clear()
        if spike := self._find_spike(state):
            self._in_a_row += 1
            return spike
        self._in_a_row = 0
        for field, values in self._recent.items():
            values.append(getattr(state, field))
        return None

    def _find_spike(self, state: State) -> str | None:
        for field, values in self._recent.items():
            if len(values) >= self._warmup:
                mean, limit = mean_and_limit(values, self._sigmas)
                if (value := getattr(state, field)) > limit:
                    return f"the {_WATCHED[field]} spiked to {value:.6g}, from a recent mean of {mean:.6g}"
        return None

    def state_dict(self) -> dict[str, Any]:
        return {"in_a_row": self._in_a_row} | {field: list(values) for field, values in self._recent.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._in_a_row = state["in_a_row"]
        for field, values in self._recent.items():
            values.clear()
            values.extend(state[field])
