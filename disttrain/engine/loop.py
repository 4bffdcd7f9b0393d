"""The loop: epochs of windows, with events around them."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack
from typing import Any, ClassVar, Protocol

import torch
from accelerate import Accelerator

from disttrain import backends
from disttrain.data import Feed, MicroBatch, Window
from disttrain.data.collating import origin_of
from disttrain.data.sizes import Sizer
from disttrain.data.sources import is_same_data
from disttrain.engine.dispatch import Dispatcher
from disttrain.engine.state import State
from disttrain.engine.stopping import Stop, catching_signals
from disttrain.errors import ConfigurationError, DisttrainError, RankMismatchError, require_count
from disttrain.events import Events
from disttrain.runtime import comm, rng
from disttrain.runtime.checks import Checks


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

    `seed`, `size_fn` and `skip_checks` are as for `create_supervised_trainer`.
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
        size_fn: Callable[[Any], int] | None = None,
        skip_checks: str | Collection[str] = (),
    ) -> None:
        super().__init__()
        self.checks, self.sizer = Checks(skip_checks), Sizer(size_fn)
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
        # The number of this run's first pass over the data. It goes on from run to run, so that each has a new order.
        self._first_pass = 0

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

    @property
    def should_terminate(self) -> bool:
        """Whether this rank has asked to end the run. Setting it is Ignite's other way to `terminate`."""
        return self._stop is Stop.TERMINATE

    @should_terminate.setter
    def should_terminate(self, wanted: bool) -> None:
        if wanted:
            self.terminate()
        elif self._stop is Stop.TERMINATE:
            self._stop = Stop.NO

    def _refuse_ignite_s_flag(self, wanted: bool) -> None:
        if wanted:
            raise ConfigurationError(
                "disttrain cannot end one epoch early, or pause a run. Pass epoch_length to run(); or call "
                "terminate(), and run() again to go on."
            )

    should_terminate_single_epoch = should_interrupt = property(lambda self: False, _refuse_ignite_s_flag)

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
        self._plan_run(self._feed_for(data, fresh))

    def _feed_for(self, data: Any, fresh: bool) -> Feed:
        earlier, state = self.feed, self.state
        if fresh and self._continues and earlier is not None:
            self._first_pass = earlier.data_pass + (1 if earlier.position else 0)
        # Keeping the feed keeps its workers.
        is_same = earlier is not None and is_same_data(earlier.data, data)
        if all(comm.gather_objects("compare the data with the last run's", is_same)) and earlier is not None:
            feed = earlier
            if fresh:
                feed.rewind(self._first_pass)
        else:
            feed = Feed(data, state.seed, self._measure, self.sizer, self.checks)
            feed.rewind(self._first_pass + self._epochs_done())
        self.feed = feed
        outer = [engine.feed for engine in Engine.running if engine is not self and engine.feed is not None]
        self.resources.enter_context(feed.inside(outer))
        feed.start()
        if earlier is not None and feed is not earlier and self._in_epoch is not None:
            feed.take_over(earlier)
        return feed

    def _settings(self) -> dict[str, Any]:
        """What else must be equal on all ranks."""
        return {"skip_checks": self.checks.skipped}

    def _plan_run(self, feed: Feed) -> None:
        self.state.epoch_length = None
        self._expect(self._fixed_epoch_length or feed.windows_per_pass())

    def _expect(self, epoch_length: int | None) -> None:
        """Take this to be the length of the current epoch and of all that follow."""
        state = self.state
        state.epoch_length = epoch_length or state.epoch_length
        if state.epoch_length is not None:
            before_this_epoch = state.iteration - (self._in_epoch or 0)
            state.surplus = before_this_epoch - self._epochs_done() * state.epoch_length

    def _epochs_done(self) -> int:
        return self.state.epoch if self._in_epoch is None else self.state.epoch - 1

    def _is_done(self) -> bool:
        state = self.state
        epochs_done = state.max_epochs is not None and self._epochs_done() >= state.max_epochs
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
            if self.feed.length is None:
                self._expect(self._in_epoch)
            self._in_epoch = None
            self._fire_seeded(Events.EPOCH_COMPLETED)

    def _run_windows(self, feed: Feed) -> tuple[Stop, bool]:
        """Run until the epoch ends or the run must. Returns why it must, and whether the epoch ended."""
        state = self.state
        feed.open_pass()
        self._expect(self._fixed_epoch_length or feed.windows_per_pass())
        while not self._epoch_is_over() and not self._iterations_are_done():
            asked = time.perf_counter()
            window, stop = feed.next_window(self._stop)
            if stop or (window is None and self._fixed_epoch_length is None):
                return Stop(stop), not stop
            if window is None:
                feed.next_pass()
                feed.open_pass()
                continue
            state.data_seconds = time.perf_counter() - asked
            self._iterate(window)
        return self._agree_on_stop(), self._epoch_is_over()

    def _iterate(self, window: Window) -> None:
        state = self.state
        state.iteration += 1
        self._in_epoch = (self._in_epoch or 0) + 1
        state.samples, state.targets = window.global_samples, window.global_count
        self._begin(window)
        # Each batch seeds for itself, so only these handlers would draw from this seed.
        if self._attached.get(Events.ITERATION_STARTED):
            self.seed_iteration()
        self.fire_event(Events.ITERATION_STARTED)
        self._process(window)
        for meter in self.meters:
            meter.end_iteration(self)
        self.fire_event(Events.ITERATION_COMPLETED)

    def run_window_of(self, data: Iterable[Any]) -> None:
        """For `disttrain verify`, from a handler: one more iteration, on the first window of other data."""
        assert self.feed is not None
        feed = Feed(data, self.state.seed, self._measure, self.sizer, self.checks)
        feed.batches_per_rank, self.feed = self.feed.batches_per_rank, feed
        feed.start()
        window, _ = feed.next_window(Stop.NO)
        assert window is not None
        self._iterate(window)

    def _fire_seeded(self, event: Events) -> None:
        """Handlers then draw the same numbers on every rank, and after a resume."""
        rng.seed_all(self._seed_for(event), self.accelerator.device)
        self.fire_event(event)

    def _seed_for(self, event: Events) -> int:
        return rng.derive(self.state.seed, event.value, self.state.iteration, self._first_pass)

    def _measure(self, micro: MicroBatch, data_pass: int) -> None:
        micro.samples, micro.size_is_known = self.sizer.of_batch(micro.batch, micro.origin)
        micro.count = micro.samples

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
        rng.seed_all(seed, self.accelerator.device)

    def _only_batch(self, window: Window) -> MicroBatch:
        """As in Ignite, a handler at ITERATION_STARTED may have put another batch in the state."""
        (micro,) = window.local_batches
        if self.state.batch is micro.batch:
            return micro
        replaced = MicroBatch(
            self.state.batch, micro.position, micro.indices, origin=origin_of(micro.batch, micro.samples)
        )
        self._measure(replaced, window.data_pass)
        if micro.is_filler:
            replaced.is_filler, replaced.samples, replaced.count = True, 0, 0.0
        return replaced

    def _process(self, window: Window) -> None:
        micro = self._only_batch(window)
        self._enter(micro, window)
        self.state.output = self.process_function(self, micro.batch)
        for meter in self.meters:
            meter.observe(self, micro, self.state.output)

    def state_dict(self) -> dict[str, Any]:
        """The counters and the position in the data, as plain data. Call on all ranks, during a run."""
        data = self._feed_to_store().state_dict()
        counters = {name: getattr(self.state, name) for name in _STORED}
        return counters | {"in_epoch": self._in_epoch, "first_pass": self._first_pass, "data": data}

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        """Call from `before_start`."""
        feed = self._feed_to_store()
        for name in _STORED:
            setattr(self.state, name, stored[name])
        self._in_epoch, self._first_pass = stored["in_epoch"], stored.get("first_pass", 0)
        feed.source.seed = self.state.seed
        feed.load_state_dict(stored["data"], self._in_epoch is None and self._fixed_epoch_length is None)
        self._expect(None)

    def _feed_to_store(self) -> Feed:
        if self.feed is None:
            raise DisttrainError(
                "An engine's state is its position in the data, so it has none before run(). To save and resume a "
                "run, attach disttrain.handlers.Checkpoint; for the model's weights, call trainer.full_state_dict()."
            )
        return self.feed


_STORED = ("iteration", "epoch", "seed", "skipped_updates", "loss", "loss_terms", "grad_norm", "learning_rates")
