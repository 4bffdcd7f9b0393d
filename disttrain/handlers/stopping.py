"""Handlers that end a run: when its score has stopped improving, or when its time is up."""

import itertools
import math
import time
from collections.abc import Callable
from typing import Any, Literal

from disttrain.engine import Engine
from disttrain.engine.controls import Stop
from disttrain.errors import ConfigurationError, require_count, require_positive
from disttrain.events import Events, EventSpec, InnerEvents, Priority
from disttrain.runtime import comm, progress
from disttrain.wording import shown


class EarlyStopping:
    """Terminates `trainer` after `patience` scores in a row that are no better than the best.

    Its count is part of the trainer's checkpoints, and a run that it stopped stays stopped when resumed.

    Args:
        patience: How many such scores end the run.
        trainer: The engine to stop.
        score_function: Gets the engine that this handler is attached to. NaN is never an improvement.
        threshold: How much better a score must be; with `threshold_mode="rel"`, as a share of the best.
        threshold_mode: "abs" or "rel".
        cumulative: Whether gains below the threshold add up.
        mode: Whether "max" or "min" is better.
        min_delta, cumulative_delta: Ignite's earlier names for `threshold` and `cumulative`.

    Example:
        stopper = EarlyStopping(3, lambda evaluator: evaluator.state.metrics["accuracy"], trainer)
        evaluator.add_event_handler(Events.COMPLETED, stopper)
    """

    needs_all_ranks = False

    def __init__(
        self,
        patience: int,
        score_function: Callable[[Any], Any],
        trainer: Engine,
        threshold: float = 0.0,
        cumulative: bool = False,
        threshold_mode: Literal["abs", "rel"] = "abs",
        mode: Literal["min", "max"] = "max",
        *,
        min_delta: float | None = None,
        cumulative_delta: bool | None = None,
    ) -> None:
        threshold = threshold if min_delta is None else min_delta
        if not callable(score_function):
            raise ConfigurationError(
                f"score_function must be a function of the engine, but is {shown(score_function)}."
            )
        if not isinstance(trainer, Engine):
            raise ConfigurationError(f"trainer must be the engine to stop, but is a {type(trainer).__name__}.")
        if not isinstance(threshold, (int, float)) or not threshold >= 0:
            raise ConfigurationError(f"threshold must be a number of at least 0, but is {shown(threshold)}.")
        if threshold_mode not in ("abs", "rel"):
            raise ConfigurationError(f'threshold_mode must be "abs" or "rel", but is {shown(threshold_mode)}.')
        if mode not in ("min", "max"):
            raise ConfigurationError(f'mode must be "min" or "max", but is {shown(mode)}.')
        self.patience = require_count("patience", patience)
        self._score_function, self._trainer = score_function, trainer
        self._threshold, self._relative = threshold, threshold_mode == "rel"
        self._cumulative = cumulative if cumulative_delta is None else cumulative_delta
        self._sign = 1 if mode == "max" else -1
        self.counter = 0
        self.best_score: float | None = None
        names = (f"early stopping {number}" for number in itertools.count(1))
        trainer.stateful[next(name for name in names if name not in trainer.stateful)] = self
        # This must come before any resume.
        trainer.add_event_handler(InnerEvents.PREPARED(priority=Priority.FIRST), self._reset_for_a_new_run)

    def attach(self, engine: Engine, event: EventSpec = Events.COMPLETED) -> "EarlyStopping":
        """Take a score at each `event` of `engine`, which is usually the evaluator."""
        engine.add_event_handler(event, self)
        return self

    def __call__(self, engine: Engine) -> None:
        if self._trainer.is_paused:
            return
        result = self._score_function(engine)
        try:
            score = float(result)
        except (TypeError, ValueError):
            raise ConfigurationError(f"score_function must return a number, but gave {shown(result)}.") from None
        best, sign = self.best_score, self._sign
        if best is None or math.isinf(best):
            improved = not math.isnan(score) and (best is None or sign * score > sign * best)
        else:
            improved = sign * score > sign * best + self._threshold * (abs(best) if self._relative else 1)
        if improved or (best is not None and not self._cumulative and sign * score > sign * best):
            self.best_score = score
        self.counter = 0 if improved else self.counter + 1
        self._stop_if_due()

    def _stop_if_due(self) -> None:
        if self.counter >= self.patience:
            comm.announce(f"stopping early: the last {self.counter} scores did not improve on {self.best_score}")
            self._trainer.terminate()

    def _reset_for_a_new_run(self) -> None:
        if self._trainer.state.iteration == 0:
            self.counter, self.best_score = 0, None

    def state_dict(self) -> dict[str, Any]:
        return {"counter": self.counter, "best_score": self.best_score}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.counter, self.best_score = state["counter"], state["best_score"]
        self._stop_if_due()


class TimeLimit:
    """Stops like a signal, `limit_sec` seconds after it was created: finish the update, save, exit with status 75.

    Leave time for one more update, any evaluation that follows it, and a save.

    Args:
        limit_sec: Seconds of wall-clock time.

    Example:
        TimeLimit(3.5 * 3600).attach(trainer)
    """

    needs_all_ranks = False

    def __init__(self, limit_sec: float = 28800) -> None:
        self._deadline = time.monotonic() + require_positive("limit_sec", limit_sec)

    def attach(self, trainer: Engine, event: EventSpec = Events.ITERATION_COMPLETED) -> "TimeLimit":
        """Look at the clock at each `event` of `trainer`."""
        trainer.add_event_handler(event, self)
        trainer.add_event_handler(Events.STARTED, self._set_watchdog_deadline)
        return self

    def _set_watchdog_deadline(self) -> None:
        """The watchdog needs the limit too, since a run that stalls never reaches the event."""
        progress.now.deadline = min(progress.now.deadline, self._deadline)

    def __call__(self, engine: Engine) -> None:
        self._set_watchdog_deadline()
        if time.monotonic() >= self._deadline:
            # The outermost engine is the one that a checkpoint can resume.
            Engine.running[0].request_stop(Stop.TIME_LIMIT)
