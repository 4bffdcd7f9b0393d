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
from disttrain.data.sizes import Sizer
from disttrain.data.sources import is_same_data
from disttrain.engine.dispatch import Dispatcher
from disttrain.engine.seeds import Seeds
from disttrain.engine.state import State
from disttrain.engine.step import FunctionStep, Step
from disttrain.engine.stopping import Stop, catching_signals
from disttrain.errors import ConfigurationError, DisttrainError, RankMismatchError, require_count
from disttrain.events import Events, InnerEvents
from disttrain.runtime import comm, rng
from disttrain.runtime.checks import Checks


class Meter(Protocol):
    """A metric, as the engine drives it. Every call is made on all ranks."""

    name: str

    def start_epoch(self) -> None: ...
    def observe(self, engine: Engine, micro: MicroBatch, output: Any) -> None: ...
    def end_iteration(self, engine: Engine) -> None: ...
    def end_epoch(self, engine: Engine) -> None: ...
    def reset(self) -> None: ...
    def state_dict(self) -> dict[str, Any]: ...


class Engine(Dispatcher):
    """Runs a step of your own on this rank's share of the data, with events around it.

    A rank with no batch left gets a filler, with `engine.state.micro_batch.is_filler` set.

    Args:
        process_function: `(engine, batch) -> output`. The batch is on the host.
        seed: Decides the data order, augmentation and dropout. Default: rank 0's `torch.initial_seed()`.
        accelerator: Your own, from `create_accelerator`.
        size_fn: `batch ->` its number of samples, for batches that do not show it.
        skip_checks: The names of checks to switch off, as their warnings give them, or "all".

    Example:
        engine = Engine(lambda engine, batch: batch[0].to(engine.accelerator.device).mean())
        engine.run(train_loader)
    """

    # The engines inside `run`, outermost first.
    running: ClassVar[list[Engine]] = []

    def __init__(
        self,
        process_function: Callable[[Engine, Any], Any] | Step,
        *,
        seed: int | None = None,
        accelerator: Accelerator | None = None,
        size_fn: Callable[[Any], int] | None = None,
        skip_checks: str | Collection[str] = (),
    ) -> None:
        super().__init__()
        if isinstance(process_function, Step):
            self.step = process_function
        else:
            self.step = FunctionStep(process_function, Sizer(size_fn), Checks(skip_checks))
        self.accelerator = backends.join(accelerator)
        self.state = State(seed=torch.initial_seed() if seed is None else require_count("seed", seed, 0))
        self.seeds = Seeds(self.accelerator.device)
        self.feed: Feed | None = None
        # The current iteration's batches, on the host.
        self.window: Window | None = None
        self.meters: list[Meter] = []
        # By name, objects with state_dict and load_state_dict that belong in a checkpoint.
        self.stateful: dict[str, Any] = {}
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

        Calling again with a higher limit continues the run; otherwise the counters start again.

        Args:
            data: A DataLoader or any iterable of batches, the same on all ranks. See `sharded` if each has its own.
            max_epochs: The number of epochs.
            max_iters: The number of iterations, which for a trainer are updates.
            epoch_length: Iterations per epoch. The data then runs on from one epoch into the next.

        Example:
            state = trainer.run(train_loader, max_epochs=2)
        """
        if self in Engine.running:
            raise ConfigurationError("This engine is already running. Use another for the inner run.")
        with ExitStack() as self.resources:
            self.resources.enter_context(rng.preserved(self.accelerator.device))
            if self.step.continues and not Engine.running:
                self.resources.enter_context(catching_signals(self.request_stop))
            Engine.running.append(self)
            self.resources.callback(Engine.running.remove, self)
            self._stop = Stop.NO
            self._set_up(data, max_epochs, max_iters, epoch_length)
            self.fire_event(InnerEvents.PREPARED)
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

    def _refuse_ignite_flag(self, wanted: bool) -> None:
        if wanted:
            raise ConfigurationError(
                "disttrain cannot end one epoch early, or pause a run. Pass epoch_length to run(); or call "
                "terminate(), and run() again to go on."
            )

    should_terminate_single_epoch = should_interrupt = property(lambda self: False, _refuse_ignite_flag)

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
        comm.look_for_services()
        self._require_same_handlers(
            [f"The metric {meter.name!r}" for meter in self.meters], self.step.events_before_collectives
        )
        seeds, settings = zip(
            *comm.gather_objects("compare settings", (state.seed, limits | self.step.settings())), strict=True
        )
        for name in settings[0]:
            if len({str(found[name]) for found in settings}) > 1:
                found = comm.describe_ranks([found[name] for found in settings])
                raise RankMismatchError(f"The ranks differ in {name} ({found}). Pass the same on every rank.")
        state.max_epochs, state.max_iters = max_epochs or (None if max_iters else 1), max_iters
        state.seed, self._fixed_epoch_length = seeds[0], epoch_length
        fresh = not self.step.continues or self._is_done()
        if fresh:
            state.iteration = state.epoch = state.skipped_updates = 0
            state.metrics, self._in_epoch = {}, None
        feed = self._feed_for(data, fresh)
        self.step.size_windows(feed)
        state.epoch_length = None
        self._expect(epoch_length or feed.windows_per_pass())
        self.step.start(self, feed)

    def _feed_for(self, data: Any, fresh: bool) -> Feed:
        earlier = self.feed
        if fresh and self.step.continues and earlier is not None:
            self.seeds.first_pass = earlier.data_pass + (1 if earlier.position else 0)
        # The feed is kept if it can be, so that its workers live on.
        is_same = earlier is not None and is_same_data(earlier.data, data)
        if all(comm.gather_objects("compare the data with the last run's", is_same)) and earlier is not None:
            feed = earlier
            if fresh:
                feed.rewind(self.seeds.first_pass)
        else:
            feed = self._new_feed(data)
            feed.rewind(self.seeds.first_pass + self._epochs_done())
        self.feed = feed
        outer = [engine.feed for engine in Engine.running if engine is not self and engine.feed is not None]
        self.resources.enter_context(feed.inside(outer))
        feed.start()
        if earlier is not None and feed is not earlier and self._in_epoch is not None:
            feed.take_over(earlier)
        return feed

    def _new_feed(self, data: Any) -> Feed:
        return Feed(data, self.state.seed, self._measure, self.step.sizer, self.step.checks)

    def _measure(self, micro: MicroBatch, data_pass: int) -> None:
        self.step.measure(micro, self.state.seed, data_pass)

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
                self.step.start_epoch()
                self._fire_seeded(Events.EPOCH_STARTED)
            stop, epoch_is_over = self._run_windows(self.feed)
            if stop <= Stop.TERMINATE and self._in_epoch:
                for meter in self.meters:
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
        self.window, state.batch = window, window.local_batches[0].batch
        self.step.begin(self, window)
        # Each batch seeds for itself, so only these handlers would draw from this seed.
        if self.has_handlers(Events.ITERATION_STARTED):
            self.seeds.seed_event(state, Events.ITERATION_STARTED)
        self.fire_event(Events.ITERATION_STARTED)
        self.step.run(self, window)
        for meter in self.meters:
            meter.end_iteration(self)
        self.fire_event(Events.ITERATION_COMPLETED)

    def run_window_of(self, data: Iterable[Any]) -> None:
        """For `disttrain verify`, from a handler: one more iteration, on the first window of other data."""
        assert self.feed is not None
        feed = self._new_feed(data)
        feed.batches_per_rank, self.feed = self.feed.batches_per_rank, feed
        feed.start()
        window, _ = feed.next_window(Stop.NO)
        assert window is not None
        self._iterate(window)

    def _fire_seeded(self, event: Events) -> None:
        self.seeds.seed_event(self.state, event)
        self.fire_event(event)

    def show_to_metrics(self, micro: MicroBatch, output: Any) -> None:
        """For the step. Metrics see fillers too, since they may communicate."""
        for meter in self.meters:
            meter.observe(self, micro, output)

    def keep_in_checkpoints(self, kind: str, owner: Any, undo: ExitStack) -> None:
        """Put `owner` in `stateful` until `undo` is closed, under a name that the same script gives it again."""
        name = next(name for n in range(len(self.stateful) + 1) if (name := f"{kind} {n}") not in self.stateful)
        self.stateful[name] = owner
        undo.callback(self.stateful.pop, name, None)

    def state_dict(self) -> dict[str, Any]:
        """The counters and the position in the data, as plain data. Call on all ranks, during a run."""
        data = self._feed_to_store().state_dict()
        counters = {name: getattr(self.state, name) for name in _STORED}
        return counters | {"in_epoch": self._in_epoch, "first_pass": self.seeds.first_pass, "data": data}

    def check_state_dict(self, stored: dict[str, Any]) -> None:
        """Raise if the run's data cannot go on from `stored`. Nothing changes."""
        self._feed_to_store().check_state_dict(stored["data"], self._is_between_passes(stored))

    def _is_between_passes(self, stored: dict[str, Any]) -> bool:
        return stored["in_epoch"] is None and self._fixed_epoch_length is None

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        """Call from a handler of `InnerEvents.PREPARED`."""
        feed = self._feed_to_store()
        for name in _STORED:
            setattr(self.state, name, stored[name])
        self._in_epoch, self.seeds.first_pass = stored["in_epoch"], stored.get("first_pass", 0)
        feed.source.seed = self.state.seed
        feed.load_state_dict(stored["data"], self._is_between_passes(stored))
        self._expect(None)

    def _feed_to_store(self) -> Feed:
        if self.feed is None:
            raise DisttrainError(
                "An engine's state is its position in the data, so it has none before run(). To save and resume a "
                "run, attach disttrain.handlers.Checkpoint; for the model's weights, call trainer.full_state_dict()."
            )
        return self.feed


_STORED = ("iteration", "epoch", "seed", "skipped_updates", "loss", "loss_terms", "grad_norm", "learning_rates")
