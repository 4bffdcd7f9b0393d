"""Takes a run that diverges back to healthy weights, and skips the data that led there."""

import dataclasses
import json
import math
import statistics
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

from disttrain.engine import Collective, State
from disttrain.errors import CheckpointError, ConfigurationError, DisttrainError, require_count, require_positive
from disttrain.events import Events, EventSpec, InnerEvents, Priority
from disttrain.guards import guard_of
from disttrain.guards.health import mean_and_limit
from disttrain.handlers.checkpoint import Checkpoint
from disttrain.handlers.checkpoint_manager import ROLL_BACK, CheckpointManager, managers_of
from disttrain.optim.schedules import scaled_rates
from disttrain.runtime import comm, progress, verifying
from disttrain.stores import Location
from disttrain.supervised import Trainer
from disttrain.wording import counted, shown

_FILE = "rollbacks.json"
# How many healthy updates count as recent, and how many it takes to judge by them.
_RECENT, _WARMUP = 100, 10
# How many updates after a divergence may be left out for their losses. More take another try.
_MOST_FURTHER = 100
# Without a try left, a run has this many bad updates in a row to recover in. At its end, it is judged by fewer.
_TO_RECOVER, _TO_RECOVER_AT_THE_END = 100, 10


@dataclass(frozen=True)
class _Decision:
    """One rollback. It names only updates, so the run's course does not depend on which checkpoints existed."""

    # The updates that are left out, and the first that was bad.
    first: int
    last: int
    onset: int
    lr_factor: float


class RollBack:
    """When the run diverges, goes back to its last healthy checkpoint, leaves out the data that led there, and goes on.

    An update is bad if it is skipped as non-finite or as a spike, or if its loss is far above the recent mean.

    Args:
        checkpoint: The trainer's `Checkpoint`, which then also keeps one that is old enough to go back to.
        tries: How often the run may go back. After that it goes on, and raises if it does not recover by itself.
        lr_factor: Each try multiplies the learning rates by this, for the rest of the run.
        patience: This many bad updates in a row are a divergence.
        lookback: This many updates before the first bad one are left out too, since the cause comes before the effect.
        sigmas: How far above the mean a bad loss is, in standard deviations. `math.inf` judges by skips alone.

    Example:
        checkpoint = Checkpoint("runs/a/checkpoints").attach(trainer, Events.ITERATION_COMPLETED(every=500))
        RollBack(checkpoint, tries=3, lr_factor=0.5).attach(trainer)
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        tries: int = 3,
        lr_factor: float = 1.0,
        *,
        patience: int = 5,
        lookback: int = 20,
        sigmas: float = 8.0,
    ) -> None:
        if not isinstance(checkpoint, Checkpoint):
            raise ConfigurationError(f"RollBack takes the trainer's Checkpoint first, but got {shown(checkpoint)}.")
        if require_positive("lr_factor", lr_factor) > 1:
            raise ConfigurationError(f"lr_factor must be at most 1, but is {shown(lr_factor)}.")
        self._checkpoint, self._tries, self._lr_factor = checkpoint, require_count("tries", tries), float(lr_factor)
        self._patience, self._lookback = require_count("patience", patience), require_count("lookback", lookback)
        self._sigmas = require_positive("sigmas", sigmas)
        self._undo = ExitStack()

    def attach(self, trainer: Trainer) -> "RollBack":
        """Watch `trainer`, in place of any earlier RollBack. All ranks call this."""
        if not isinstance(trainer, Trainer):
            raise ConfigurationError("RollBack needs a trainer from create_supervised_trainer.")
        if self._patience >= trainer.options.max_consecutive_skips:
            raise ConfigurationError(
                f"The run would raise after {trainer.options.max_consecutive_skips} skipped updates, before RollBack's "
                f"patience of {self._patience} has run out. Lower patience, or raise max_consecutive_skips."
            )
        if trainer.options.on_nonfinite == "raise":
            raise ConfigurationError('With on_nonfinite="raise", the run ends before RollBack can act. Use "skip".')
        if verifying.observer is not None:
            return self
        if isinstance(earlier := trainer.stateful.get(ROLL_BACK), _DivergenceMonitor):
            earlier.settings._undo.close()
        monitor = trainer.stateful[ROLL_BACK] = guard_of(trainer).recovery = _DivergenceMonitor(self, trainer)
        handlers: list[tuple[EventSpec, Any]] = [
            (InnerEvents.PREPARED(priority=Priority.FIRST), monitor.prepare),
            (InnerEvents.PREPARED(priority=Priority.LATE), monitor.load_decisions),
            (Events.STARTED(priority=Priority.LAST), monitor.save_a_first_checkpoint),
            (InnerEvents.UPDATE_MEASURED(priority=Priority.FIRST), monitor.skip_if_marked),
            (InnerEvents.STEP_STARTED, monitor.lower_the_rates),
            (Events.ITERATION_COMPLETED(priority=Priority.FIRST), monitor.observe),
            (InnerEvents.ROLLING_BACK, monitor.roll_back),
            (Events.COMPLETED(priority=Priority.LAST - 1), monitor.check_at_the_end),
        ]
        for event, handler in handlers:
            self._undo.enter_context(trainer.add_event_handler(event, Collective("RollBack", handler)))
        return self


class _DivergenceMonitor:
    """RollBack's state and handlers. Its numbers are the same on all ranks, so it communicates only to roll back."""

    def __init__(self, settings: RollBack, trainer: Trainer) -> None:
        self.settings, self._trainer = settings, trainer
        self._reset()

    def _reset(self) -> None:
        self._decisions: list[_Decision] = []
        self._recent: deque[float] = deque(maxlen=_RECENT)
        # The update after which monitoring began, and so the earliest to go back to.
        self._earliest: int | None = None
        self._onset = self._in_a_row = 0
        # How many good losses in a row must still come before updates are applied again.
        self._good_needed = 0
        self._trainer.is_paused = False
        # The highest loss that would have been good when monitoring began, and the losses of the present bad updates.
        self._first_limit = math.inf
        self._bad: deque[float] = deque(maxlen=_TO_RECOVER)

    @property
    def _manager(self) -> CheckpointManager:
        # A notebook's cell may have replaced the Checkpoint by another for the same folder.
        path = self.settings._checkpoint.folder.path
        for manager in managers_of(self._trainer):
            if manager.folder.path == path:
                return manager
        raise ConfigurationError("RollBack's Checkpoint is not attached to this trainer. Call its attach(trainer).")

    # What the update and the checkpoints ask

    def skip_if_marked(self) -> None:
        state = self._trainer.state
        # The bad data may go on. Its losses show that, now that the weights are healthy, but one good loss may be luck.
        further = _MOST_FURTHER if self._good_needed else 0
        if state.skip_reason != "no_targets" and self._is_marked(state.iteration, further):
            state.skip_reason = "rolled_back"

    def lower_the_rates(self) -> None:
        """Scale the rates during the step alone, since most schedulers would overwrite the factor or compound it."""
        state, step = self._trainer.state, self._trainer.step
        if (factor := self.rate_factor(state.iteration)) != 1:
            step.phase.enter_context(scaled_rates(step.optimizers.plain, factor))
            state.learning_rates = step.optimizers.rates()

    def _is_marked(self, iteration: int, beyond: int = 0) -> bool:
        return any(decision.first <= iteration <= decision.last + beyond for decision in self._decisions)

    def rate_factor(self, iteration: int) -> float:
        return math.prod(decision.lr_factor for decision in self._decisions if iteration >= decision.first)

    def healthy_until(self, iteration: int) -> int:
        return self._first_to_skip(self._onset if self._in_a_row else iteration + 1) - 1

    @property
    def has_tries(self) -> bool:
        return len(self._decisions) < self.settings._tries

    def count(self, iteration: int) -> int:
        return sum(iteration >= decision.first for decision in self._decisions)

    def _first_to_skip(self, onset: int) -> int:
        return max(onset - self.settings._lookback, (self._earliest or 0) + 1)

    def _is_bad(self, loss: float) -> bool:
        if not math.isfinite(loss):
            return True
        return len(self._recent) >= _WARMUP and loss > mean_and_limit(self._recent, self.settings._sigmas)[1]

    # A run

    def prepare(self) -> None:
        trainer = self._trainer
        self._manager.serves_rollback = True
        if isinstance(trainer.iterator.loader, Iterator) and not hasattr(trainer.iterator.loader, "load_state_dict"):
            raise ConfigurationError(
                "RollBack must read data again, but this is an iterator, which can be read only once. Pass a "
                "DataLoader, or an object whose __iter__ starts afresh."
            )
        if not trainer.state.iteration:
            self._reset()

    def load_decisions(self) -> None:
        """Read the folder's list of rollbacks after any resume. A checkpoint has one only from the next save on."""
        path = self._manager.folder.path / _FILE
        stored: list[_Decision] = []
        with comm.failing_together(f"read {path}", CheckpointError):
            if comm.world.rank == 0:
                stored = _decisions_in(path) or []
                if stored and self._manager.saver.latest is None:
                    stored = []
                    path.unlink()
        stored = comm.broadcast_object("share the rollbacks", stored)
        self._decisions = max(self._decisions, stored, key=len)

    def save_a_first_checkpoint(self) -> None:
        """Save at the start of a run that is new, has had no RollBack so far, or has come from another folder."""
        if self._earliest is None or self._manager.saver.latest is None:
            self._earliest = self._trainer.state.iteration
            self._manager.save_now()

    def observe(self) -> None:
        state = self._trainer.state
        if state.skip_reason in ("no_targets", "overflow"):
            return
        is_bad = state.skip_reason in ("nonfinite", "spike") or self._is_bad(state.loss)
        self._trainer.is_paused = state.skip_reason == "rolled_back"
        if self._trainer.is_paused:
            if is_bad or self._is_marked(state.iteration):
                self._good_needed = self.settings._patience
            else:
                self._good_needed -= 1
            if not is_bad and any(found.first <= state.iteration < found.onset for found in self._decisions):
                self._recent.append(state.loss)
        elif not is_bad:
            self._in_a_row = self._good_needed = 0
            self._recent.append(state.loss)
            self._bad.clear()
            if len(self._recent) == _WARMUP:
                self._first_limit = mean_and_limit(self._recent, self.settings._sigmas)[1]
        else:
            self._onset = self._onset if self._in_a_row else state.iteration
            self._in_a_row += 1
            self._bad.append(state.loss)
            if self._in_a_row >= self.settings._patience:
                self._decide(state)

    def check_at_the_end(self) -> None:
        if not self.has_tries and self._is_ruined(_TO_RECOVER_AT_THE_END):
            self.give_up(self._trainer.state)
        if self._trainer.is_paused:
            comm.warn(
                "The run ended while RollBack was still leaving updates out, so its weights are those from before "
                f"update {self._decisions[-1].first}. Look at the data from there on."
            )
        elif self._in_a_row > 1 or (self._in_a_row and not math.isfinite(self._trainer.state.loss)):
            comm.warn(
                f"The run ended after {counted(self._in_a_row, 'bad update')}, which RollBack has not undone, so its "
                "last weights may be ruined. Compare them with an earlier checkpoint."
            )

    def _is_ruined(self, updates: int) -> bool:
        """Whether the loss does not recover. On harder data, it falls again or stays below that of the run's start."""
        losses = [loss for loss in self._bad if math.isfinite(loss)]
        if len(self._bad) < updates or len(losses) < 4:
            return False
        earlier, later = map(statistics.median, (losses[: len(losses) // 2], losses[len(losses) // 2 :]))
        return later > self._first_limit and later - self._first_limit > 0.5 * (earlier - self._first_limit)

    def _divergence(self, state: State) -> tuple[_Decision, str]:
        factor = self.settings._lr_factor
        decision = _Decision(self._first_to_skip(self._onset), state.iteration, self._onset, factor)
        usual = f", against a recent mean of {sum(self._recent) / len(self._recent):.4g}" if self._recent else ""
        seen = f"The run diverged at update {decision.onset}: by {decision.last} its loss was {state.loss:.4g}{usual}."
        return decision, seen

    def _decide(self, state: State) -> None:
        (decision, seen), epoch = self._divergence(state), state.epoch
        if self.has_tries:
            self._pending, self._trainer.should_roll_back = (decision, seen, epoch), True
        elif self._is_ruined(_TO_RECOVER):
            self.give_up(state)
        elif self._in_a_row == self.settings._patience:
            comm.announce(f"{seen} RollBack has no try left, so the run goes on. {self._sound_checkpoints(decision)}")

    def _sound_checkpoints(self, decision: _Decision) -> str:
        return f"The checkpoints up to update {decision.first - 1} in {self._manager.folder.path} are from before that."

    def give_up(self, state: State) -> None:
        decision, seen = self._divergence(state)
        message = (
            f"{seen} RollBack gives up, since it has gone back {counted(self.settings._tries, 'time')} and the loss "
            f"does not recover. {self._sound_checkpoints(decision)} Lower the rate, look at the data, or raise tries; "
            "raise lookback if the cause may lie earlier."
        )
        self._record(decision, state.epoch, message, gave_up=True)
        raise DisttrainError(message)

    def roll_back(self) -> None:
        decision, seen, epoch = self._pending
        manager, decisions, earliest = self._manager, [*self._decisions, decision], self._earliest
        with progress.during("rolling back"):
            path = manager.delete_after(decision.first - 1)
            if comm.world.rank == 0:
                with suppress(OSError):  # The next checkpoint holds it too.
                    if _decisions_in(file := manager.folder.path / _FILE) is not None:
                        file.write_bytes(json.dumps(list(map(dataclasses.asdict, decisions))).encode())
            self._reset()
            manager.roll_back_to(path)
        self._decisions, self._earliest = decisions, earliest
        factor = self.rate_factor(decision.last)
        rate = f", with the learning rate times {factor:.3g} from there on" if factor < 1 else ""
        message = (
            f"{seen} It went back to update {self._trainer.state.iteration}, and leaves out updates {decision.first} "
            f"to {decision.last}{rate} (try {len(decisions)} of {self.settings._tries})."
        )
        comm.announce(message)
        self._record(decision, epoch, message, gave_up=False)

    def _record(self, decision: _Decision, epoch: int, message: str, gave_up: bool) -> None:
        if comm.world.rank == 0:
            fields = {"iteration": decision.last, "epoch": epoch, "message": message, "gave_up": gave_up}
            guard_of(self._trainer).log.record_of_the_run("rollback", fields | dataclasses.asdict(decision))

    def state_dict(self) -> dict[str, Any]:
        counters: dict[str, Any] = {"floor": self._earliest, "onset": self._onset, "in_a_row": self._in_a_row}
        counters |= {"leaving_out": self._trainer.is_paused, "first_limit": self._first_limit, "bad": list(self._bad)}
        decisions = list(map(dataclasses.asdict, self._decisions))
        return counters | {"decisions": decisions, "recent": list(self._recent), "wary": self._good_needed}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._earliest, self._onset, self._in_a_row = state["floor"], state["onset"], state["in_a_row"]
        self._decisions = [_Decision(**fields) for fields in state["decisions"]]
        self._recent, self._good_needed = deque(state["recent"], _RECENT), state["wary"]
        self._trainer.is_paused, self._bad = state["leaving_out"], deque(state.get("bad", ()), _TO_RECOVER)
        recent_limit = mean_and_limit(self._recent, self.settings._sigmas)[1] if self._recent else math.inf
        self._first_limit = state.get("first_limit", recent_limit)


def _decisions_in(path: Location) -> list[_Decision] | None:
    """Return None for a file that is not ours, or is damaged. The run then diverges again, and decides alike."""
    try:
        return [_Decision(**fields) for fields in json.loads(path.read_bytes())]
    except FileNotFoundError:
        return []
    except (ValueError, TypeError, RecursionError):
        return None
