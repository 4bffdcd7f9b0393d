"""The loop: epochs of windows, with events around them."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, ClassVar, Protocol

import torch
from accelerate import Accelerator

from disttrain import backends, comm, nested, rng
from disttrain.data import Feed, MicroBatch, Window
from disttrain.engine.dispatch import Dispatcher
from disttrain.engine.state import State
from disttrain.engine.stopping import Stop, catching_signals
from disttrain.errors import ConfigurationError, RankMismatchError, require_count
from disttrain.events import Events


class Meter(Protocol):
    """A metric, as the engine drives it. Every call is made on all ranks."""

    name: str

    def start_epoch(self) -> None: ...
    def observe(self, engine: Engine, micro: MicroBatch, output: Any) -> None: ...
    def end_iteration(self, engine: Engine) -> None: ...
    def end_epoch(self, engine: Engine) -> None: ...


class Engine(Dispatcher):
    """Runs `process_function(engine, batch)` on this rank's share of the data, for custom steps.

    A rank with no batch left gets a filler, with `engine.state.micro_batch.is_filler` set.

        engine = Engine(lambda engine, batch: model(batch.to(engine.accelerator.device)))
    """

    # The engines inside `run`, outermost first.
    running: ClassVar[list[Engine]] = []
    # Whether a run that was stopped early goes on from there when `run` is called again.
    _continues = True

    def __init__(
        self,
        process_function: Callable[[Engine, Any], Any],
        *,
        seed: int | None = None,
        accelerator: Accelerator | None = None,
    ) -> None:
        super().__init__()
        self.accelerator = backends.join(accelerator)
        self.process_function = process_function
        self.state = State(seed=torch.initial_seed() if seed is None else require_count("seed", seed, 0))
        self.feed: Feed | None = None
        self.meters: list[Meter] = []
        # By name, objects with state_dict and load_state_dict that belong in a checkpoint.
        self.stateful: dict[str, Any] = {}
        # Called before STARTED, once the data is known: the moment to resume.
        self.before_start: list[Callable[[], None]] = []
        # Whether a checkpoint may make this run repeat iterations that were logged before.
        self.resumable = False
        # Open during a run; what handlers push here is undone however the run ends.
        self.resources = ExitStack()
        self._stop = Stop.NO
        self._fixed_epoch_length: int | None = None
        # Windows done in the current epoch; None between epochs.
        self._in_epoch: int | None = None

    def run(
        self,
        data: Iterable[Any],
        max_epochs: int | None = None,
        max_iters: int | None = None,
        epoch_length: int | None = None,
    ) -> State:
        """Run to whichever limit comes first; with none, for one epoch. All ranks call this.

        `epoch_length` counts iterations, and the data then runs on from one epoch into the next.
        Calling again with a higher limit continues the run; otherwise the counters start again.
        """
        if self in Engine.running:
            raise ConfigurationError("This engine is already running. Use another for the inner run.")
        with ExitStack() as self.resources:
            self.resources.enter_context(rng.preserved(self.accelerator.device))
            if self._continues and not Engine.running:
                self.resources.enter_context(catching_signals(self.request_stop))
            Engine.running.append(self)
            self.resources.callback(Engine.running.remove, self)
            self._stop = Stop.NO
            self._set_up(data, max_epochs, max_iters, epoch_length)
            for action in self.before_start:
                action()
            self._fire_seeded(Events.STARTED)
            stop = self._run_epochs()
            if stop > Stop.TERMINATE:
                comm.announce(f"stopping after update {self.state.iteration} ({stop.name})")
                self._fire_seeded(Events.INTERRUPT)
            else:
                if stop:
                    self._fire_seeded(Events.TERMINATE)
                self._fire_seeded(Events.COMPLETED)
        # The launcher kills the rest as soon as one rank exits with a status, so all finish writing first.
        comm.meet("end the run")
        if stop > Stop.TERMINATE:
            raise stop.exception()
        return self.state

    def terminate(self) -> None:
        """End the run on all ranks after the current iteration. One rank's call is enough."""
        self.request_stop(Stop.TERMINATE)

    def request_stop(self, reason: Stop) -> None:
        self._stop = max(self._stop, reason)

    @property
    def global_step(self) -> int:
        """The iteration that logs are drawn against: the trainer's, also when this engine only evaluates."""
        return (Engine.running or [self])[0].state.iteration

    def epoch_may_end(self) -> bool:
        """Whether the current iteration could be its epoch's last."""
        assert self.feed is not None
        return self._epoch_is_over() or (self._fixed_epoch_length is None and self.feed.length is None)

    def _set_up(self, data: Any, max_epochs: int | None, max_iters: int | None, epoch_length: int | None) -> None:
        limits = {"max_epochs": max_epochs, "max_iters": max_iters, "epoch_length": epoch_length}
        for name, limit in limits.items():
            if limit is not None:
                require_count(name, limit)
        state = self.state
        self._require_same_handlers([f"The metric {meter.name!r}" for meter in self.meters])
        seeds, settings = zip(
            *comm.gather_objects("compare settings", (state.seed, limits | self._settings())), strict=True
        )
        for name in settings[0]:
            if len({str(found[name]) for found in settings}) > 1:
                found = comm.describe_ranks([found[name] for found in settings])
                raise RankMismatchError(f"The ranks differ in {name} ({found}). Pass the same on every rank.")
        state.max_epochs, state.max_iters = max_epochs or (None if max_iters else 1), max_iters
        state.seed, self._fixed_epoch_length = seeds[0], epoch_length
        fresh = not self._continues or self._is_done()
        if fresh:
            state.iteration = state.epoch = state.skipped_updates = 0
            state.metrics, self._in_epoch = {}, None
        # Keeping the feed keeps its workers. Ranks that keep and renew it differently still read alike.
        if self.feed is None or self.feed.data is not data:
            self.feed = Feed(data, state.seed, self._measure)
            self.feed.data_pass = 0 if fresh else state.epoch - (self._in_epoch is not None)
        elif fresh:
            self.feed.rewind()
        self.feed.start()
        self._plan_run(self.feed)

    def _settings(self) -> dict[str, Any]:
        """What else must be equal on all ranks."""
        return {}

    def _plan_run(self, feed: Feed) -> None:
        self.state.epoch_length = self._fixed_epoch_length or feed.windows_per_pass()

    def _is_done(self) -> bool:
        state = self.state
        epochs_done = state.max_epochs is not None and state.epoch - (self._in_epoch is not None) >= state.max_epochs
        return epochs_done or self._iterations_are_done()

    def _iterations_are_done(self) -> bool:
        return self.state.max_iters is not None and self.state.iteration >= self.state.max_iters

    def _epoch_is_over(self) -> bool:
        assert self.feed is not None
        if self._fixed_epoch_length is None:
            return self.feed.pass_is_over()
        return (self._in_epoch or 0) >= self._fixed_epoch_length

    def _agree_on_stop(self) -> Stop:
        return Stop(int(max(row[0] for row in comm.exchange("go on after an epoch", [self._stop]))))

    def _run_epochs(self) -> Stop:
        assert self.feed is not None
        while True:
            if self._in_epoch is None:
                if (stop := self._agree_on_stop()) or self._is_done():
                    return Stop.NO if self._is_done() and stop > Stop.TERMINATE else stop
                if self._fixed_epoch_length is None and self.feed.position:
                    self.feed.next_pass()
                self.state.epoch += 1
                self._in_epoch = 0
                for meter in self.meters:
                    meter.start_epoch()
                self._fire_seeded(Events.EPOCH_STARTED)
            stop, epoch_is_over = self._run_windows(self.feed)
            if stop <= Stop.TERMINATE:
                for meter in self.meters if self._in_epoch else ():
                    meter.end_epoch(self)
            if stop or not epoch_is_over:
                return stop
            self.state.epoch_length = self.state.epoch_length or self._in_epoch
            self._in_epoch = None
            self._fire_seeded(Events.EPOCH_COMPLETED)

    def _run_windows(self, feed: Feed) -> tuple[Stop, bool]:
        """Run until the epoch ends or the run must. Returns why it must, and whether the epoch ended."""
        state = self.state
        while not self._epoch_is_over() and not self._iterations_are_done():
            asked = time.perf_counter()
            window, stop = feed.next_window(self._stop)
            if stop or (window is None and self._fixed_epoch_length is None):
                return Stop(stop), not stop
            if window is None:
                feed.next_pass()
                continue
            state.data_seconds = time.perf_counter() - asked
            state.iteration += 1
            self._in_epoch = (self._in_epoch or 0) + 1
            state.samples, state.targets = window.global_samples, window.global_count
            self._begin(window)
            self.seed_iteration()
            self.fire_event(Events.ITERATION_STARTED)
            self._process(window)
            for meter in self.meters:
                meter.end_iteration(self)
            self.fire_event(Events.ITERATION_COMPLETED)
        return self._agree_on_stop(), self._epoch_is_over()

    def _fire_seeded(self, event: Events) -> None:
        """Handlers then draw the same numbers on every rank, and after a resume."""
        rng.seed_all(self._seed_for(event), self.accelerator.device)
        self.fire_event(event)

    def _seed_for(self, event: Events) -> int:
        return rng.derive(self.state.seed, event.value, self.state.iteration)

    def _measure(self, micro: MicroBatch, data_pass: int) -> None:
        micro.count = micro.samples = nested.sample_count(micro.batch)

    def _begin(self, window: Window) -> None:
        self.state.batch = window.local_batches[0].batch

    def _enter(self, micro: MicroBatch, window: Window) -> None:
        self.state.batch, self.state.micro_batch = micro.batch, micro
        self.seed_batch(micro, window)

    def seed_iteration(self) -> None:
        rng.seed_all(self._seed_for(Events.ITERATION_STARTED), self.accelerator.device)

    def seed_batch(self, micro: MicroBatch, window: Window) -> None:
        """A batch's dropout masks depend on its place in the data, not on the rank that got it."""
        seed = rng.derive(self.state.seed, "forward", window.data_pass, micro.position)
        rng.seed_torch(seed, self.accelerator.device)

    def _process(self, window: Window) -> None:
        (micro,) = window.local_batches
        self._enter(micro, window)
        self.state.output = self.process_function(self, micro.batch)
        for meter in self.meters:
            meter.observe(self, micro, self.state.output)

    def state_dict(self) -> dict[str, Any]:
        """The counters and the position in the data, as plain data. Call on all ranks, during a run."""
        assert self.feed is not None
        counters = {name: getattr(self.state, name) for name in _STORED}
        return counters | {"in_epoch": self._in_epoch, "data": self.feed.state_dict()}

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        """Call from `before_start`."""
        assert self.feed is not None
        for name in _STORED:
            setattr(self.state, name, stored[name])
        self._in_epoch = stored["in_epoch"]
        self.feed.source.seed = self.state.seed
        self.feed.load_state_dict(stored["data"], self._in_epoch is None and self._fixed_epoch_length is None)


_STORED = ("iteration", "epoch", "seed", "skipped_updates", "loss", "loss_terms", "grad_norm", "learning_rates")
