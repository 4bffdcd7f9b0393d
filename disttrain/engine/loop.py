"""The loop: epochs of windows, with events around them.

`run` calls `_run_epochs`, which calls `_run_windows`, which calls `_iterate` for each window. That runs the step.
"""

from __future__ import annotations

import copy
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import ExitStack
from typing import Any, ClassVar

import torch
from accelerate import Accelerator

from disttrain import backends
from disttrain.data import BatchIterator, MicroBatch, Window
from disttrain.data.sizes import Sizer
from disttrain.engine.controls import NO_DATA, Controls, ExceptionHandling, Stop, catching_signals
from disttrain.engine.meters import Meters
from disttrain.engine.position import LIMITS, Cut, DataReader, Position, with_all_counters
from disttrain.engine.state import Seeds, State
from disttrain.engine.step import FunctionStep, Step
from disttrain.errors import CheckpointError, ConfigurationError, DisttrainError, RankMismatchError, require_count
from disttrain.events import Events, InnerEvents
from disttrain.runtime import comm, devices, private_names, progress, rng
from disttrain.runtime.checks import Checks


class Engine(Controls):
    """Runs a step of your own on this rank's share of the data, with events around it.

    A rank with no batch left gets a filler, with `engine.state.micro_batch.is_filler` set.

    Args:
        process_function: `(engine, batch) -> output`. The batch is on the host.
        seed: Decides the data order, augmentation and dropout. Default: rank 0's `torch.initial_seed()`.
        accelerator: Your own, from `create_accelerator`.
        size_fn: `batch ->` its number of samples, for batches that do not show it.
        skip_checks: The names of checks to switch off, as their errors give them, or "all".

    Example:
        engine = Engine(lambda engine, batch: batch[0].to(engine.accelerator.device).mean())
        engine.run(train_loader)
    """

    # The engines inside `run`, outermost first.
    running: ClassVar[list[Engine]] = progress.now.runs

    # What the script keeps that no checkpoint holds, and how it differs from the run that it has resumed.
    unsaved: str | None = None
    other_setting: str | None = None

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
        self.given_seed = seed
        self.seeds = Seeds(self.accelerator.device)
        self._position = Position(self.state)
        self.reading = DataReader(self.step, self._position, self.seeds)
        self._window: Window | None = None
        self.meters = Meters(self._position)
        # By name, objects with state_dict and load_state_dict that belong in a checkpoint.
        self.stateful: dict[str, Any] = {}
        # Whether a checkpoint may make this run repeat iterations that were logged before.
        self.resumable = False
        # Whether updates are being left out on purpose, so that a score which stands still means nothing.
        self.is_paused = False
        # Open during a run; what handlers push here is undone however the run ends.
        self.resources = ExitStack()
        self._exception_handling: ExceptionHandling | None = None
        self._is_between_updates = True
        # What `load_state_dict` was given, until the next run.
        self._loaded: dict[str, Any] | None = None

    @property
    def iterator(self) -> BatchIterator:
        """What reads the data, once a run has started."""
        return self.reading.current

    @property
    def window(self) -> Window:
        """The current iteration's batches, on the host."""
        assert self._window is not None
        return self._window

    @property
    def global_step(self) -> int:
        """The iteration that logs are drawn against: the trainer's, also when this engine only evaluates."""
        return (Engine.running or [self])[0].state.iteration

    @property
    def epochs_done(self) -> int:
        return self._position.epochs_done

    def epoch_may_end(self) -> bool:
        """Whether the current iteration could be its epoch's last."""
        return self._epoch_is_over() or (self._position.length is None and self.iterator.length is None)

    def is_past_its_limits(self, counters: Mapping[str, Any]) -> bool:
        return self._position.is_behind(counters)

    # The loop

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
        self._exception_handling = None
        try:
            with private_names.explained(), ExitStack() as self.resources:
                stop = self._run(data, {"max_epochs": max_epochs, "max_iters": max_iters, "epoch_length": epoch_length})
        except Exception as error:
            if self._exception_handling is None or not self._exception_handling.handle(error):
                raise
            return self.state
        # The launcher kills the rest as soon as one rank exits with a status, so all finish writing first.
        comm.meet("end the run")
        if stop > Stop.TERMINATE:
            raise stop.exception()
        return self.state

    def _run(self, data: Any, limits: dict[str, int | None]) -> Stop:
        began, resources, checks = time.perf_counter(), self.resources, self.step.checks
        resources.enter_context(rng.preserved(self.accelerator.device))
        if self.step.continues and not Engine.running:
            resources.enter_context(catching_signals(self.request_stop))
        resources.enter_context(progress.running(self))
        resources.enter_context(
            devices.explaining_out_of_memory(lambda: self.step.advise_on_memory(self._window, self.reading.iterator))
        )
        self._set_up(data, limits)
        self.fire_event(InnerEvents.PREPARED)
        self._fire_seeded(Events.STARTED)

        first, stop = self.state.iteration, Stop.NO
        if not self.is_past_its_limits(vars(self.state)):
            try:
                stop = self._run_epochs(data)
            except DisttrainError as error:
                # A check that ends the run has it saved first.
                if error is checks.failure and self._undo_iteration() and self.state.iteration > first:
                    self.fire_event(InnerEvents.CHECK_FAILED)
                raise
            finally:
                self.meters.is_open = False
            if self.resumable and self.state.iteration == first > 0 and stop <= Stop.TERMINATE:
                self._require_the_same_run()

        if stop > Stop.TERMINATE:
            comm.announce(f"stopping after update {self.state.iteration} ({stop.name})")
            self._fire_seeded(Events.INTERRUPT)
            return stop
        if stop:
            self._fire_seeded(Events.TERMINATE)
        self._fire_timed(Events.COMPLETED, began)
        return stop

    def _run_epochs(self, data: Any) -> Stop:
        position = self._position
        while True:
            began = time.perf_counter()
            if position.in_epoch is None:
                if (stop := self._agree_on_stop()) or position.is_done:
                    return Stop.NO if position.is_done and stop > Stop.TERMINATE else stop
                self._start_epoch()
            stop, epoch_is_over = self._run_windows()
            if self.should_roll_back:
                self._roll_back(data)
                continue
            if stop <= Stop.TERMINATE and position.in_epoch:
                self.meters.end_epoch(self)
            self.meters.is_open = False
            if stop or not epoch_is_over:
                return stop
            self._end_epoch(began)

    def _run_windows(self) -> tuple[Stop, bool]:
        """Run until the epoch ends or the run must. Returns why it must, and whether the epoch ended."""
        state, position, iterator = self.state, self._position, None
        self.meters.is_open = self._is_between_updates = True
        if self.reading.awaits_data:
            self._follow_requests()
            self.reading.stop_waiting()
        while True:
            if state.epoch_length != position.expected_length:
                raise ConfigurationError("state.epoch_length cannot be assigned. Pass epoch_length to run().")
            # Data that is set after an epoch's last update is opened by the next epoch, whose handlers may change it.
            if iterator is not self.iterator and not (position.kept_length and self._epoch_is_over()):
                iterator = self.iterator
                iterator.open_pass()
                position.expect(position.length or iterator.windows_per_pass())
            if self._epoch_is_over() or position.iterations_are_done:
                is_over = self._epoch_is_over()
                return self._agree_on_stop(), is_over or position.cut is not Cut.NO
            assert iterator is not None
            asked = time.perf_counter()
            # The last window must not stay in memory beside the next.
            window = self._window = None
            progress.enter(progress.READING)
            window, stop = iterator.next_window(self._own_stop())
            if stop:
                self._follow_requests()
                if stop != Stop.REQUEST:
                    return Stop(stop), False
            elif window is not None:
                state.data_seconds = time.perf_counter() - asked
                self._is_between_updates, state.micro_batch = False, None
                self._iterate(window)
                self._is_between_updates = True
                if self.should_roll_back:
                    return Stop.NO, False
            elif position.length is None:
                return Stop.NO, True
            else:
                iterator.next_pass()
                iterator.open_pass()

    def _iterate(self, window: Window) -> None:
        state = self.state
        state.iteration += 1
        progress.enter(progress.STEP)
        self._position.in_epoch = (self._position.in_epoch or 0) + 1
        state.samples, state.targets = window.global_samples, window.global_count
        self._window, state.batch = window, window.local_batches[0].batch
        self.step.begin(self, window)
        self.fire_event(InnerEvents.WINDOW_READ)
        # Each batch seeds for itself, so only these handlers would draw from this seed.
        if self.has_handlers(Events.ITERATION_STARTED):
            self.seeds.seed_event(state, Events.ITERATION_STARTED)
        self.fire_event(Events.ITERATION_STARTED)
        self.step.run(self, window)
        for meter in self.meters:
            meter.end_iteration(self)
        self.fire_event(Events.ITERATION_COMPLETED)
        progress.enter("the end of an iteration")

    def _start_epoch(self) -> None:
        if self._position.fixed_length is None and self.iterator.position:
            self.iterator.next_pass()
        self.state.epoch += 1
        self._position.in_epoch = 0
        self.meters.start_epoch()
        self._fire_seeded(Events.EPOCH_STARTED)

    def _end_epoch(self, began: float) -> None:
        iterator, position = self.iterator, self._position
        if cut := position.cut:
            if position.fixed_length is not None and iterator.position:
                iterator.next_pass()
            self._fire_seeded(Events.TERMINATE_SINGLE_EPOCH)
        elif iterator.length is None and position.kept_length is None:
            position.expect(position.in_epoch)
        position.end_epoch()
        if cut is not Cut.WITHOUT_EPOCH_COMPLETED:
            self._fire_timed(Events.EPOCH_COMPLETED, began)

    def _epoch_is_over(self) -> bool:
        position = self._position
        if position.cut:
            return True
        length = position.length
        return self.iterator.pass_is_over() if length is None else (position.in_epoch or 0) >= length

    def _fire_seeded(self, event: Events) -> None:
        progress.enter(f"the event {event.name}")
        self.seeds.seed_event(self.state, event)
        self.fire_event(event)

    def _fire_timed(self, event: Events, began: float) -> None:
        """Fire an event and record its time. As in Ignite, that includes the handlers only once they are done."""
        self.state.times[event.name] = time.perf_counter() - began
        self._fire_seeded(event)
        self.state.times[event.name] = time.perf_counter() - began

    def show_to_metrics(self, micro: MicroBatch, output: Any) -> None:
        """Give a batch's output to the metrics. They see fillers too, since they may communicate."""
        for meter in self.meters:
            meter.observe(self, micro, output)

    # Leaving the straight path

    def _agree_on_stop(self) -> Stop:
        stop = Stop(int(comm.merge("go on after an epoch", [self._own_stop()], [max])[0]))
        if stop:
            self._follow_requests()
        return Stop.NO if stop is Stop.REQUEST else stop

    def _follow_requests(self) -> None:
        """Act on `terminate_epoch` and `set_data`. All ranks call this."""
        data, cut = self._take_requests()
        position = self._position
        if position.in_epoch is not None:
            position.cut = max(position.cut, cut)
        if data is not NO_DATA:
            self.reading.replace(data, self.resources)
            self.fire_event(InnerEvents.DATA_CHANGED)

    def _roll_back(self, first_data: Any) -> None:
        """Resume from an earlier state. What the abandoned iterations have asked for is void, but a signal is not."""
        self._clear_requests()
        self.should_terminate = False
        latest, set_at = self.iterator, self._position.data_set_at
        if self.reading.start_again(first_data, self.resources) is not latest:
            self.fire_event(InnerEvents.DATA_CHANGED)
        self.fire_event(InnerEvents.ROLLING_BACK)
        if self.reading.awaits_data and self._position.data_set_at == set_at:
            self._new_data = latest.data
        self._fire_seeded(Events.ROLLED_BACK)

    def _undo_iteration(self) -> bool:
        """Go to the point before an update that a check has ended. Returns whether the run now stands between two."""
        if not self._is_between_updates and self.step.abandon():
            assert self._position.in_epoch is not None
            self.state.iteration -= 1
            self._position.in_epoch -= 1
            self.iterator.put_back()
            for meter in self.meters:
                meter.is_partial |= self.state.micro_batch is not None
            self._is_between_updates = True
        return self._is_between_updates

    def run_window_of(self, data: Iterable[Any]) -> None:
        """Run one more iteration, on the first window of other data. `disttrain verify` calls this from a handler."""
        iterator = self.reading.new_iterator(data)
        iterator.batches_per_rank, self.reading.iterator = self.iterator.batches_per_rank, iterator
        iterator.start()
        window, _ = iterator.next_window(Stop.NO)
        assert window is not None
        self._iterate(window)

    # The start of a run

    def _set_up(self, data: Any, limits: dict[str, int | None]) -> None:
        """Compare the ranks, decide whether the run starts afresh or goes on, and start the data and the step."""
        for name, limit in limits.items():
            if limit is not None:
                require_count(name, limit)
        state, position, step = self.state, self._position, self.step
        self._stop = Stop.NO
        self._clear_requests()
        state.times.update(dict.fromkeys(state.times))
        comm.look_for_services()
        metrics = [f"The metric {meter.name!r}" for meter in self.meters]
        self._require_same_handlers(metrics, fires_micro_batch_events=step.accumulates)
        self.meters.claim_states()
        state.seed, loaded = self._compare_settings(limits)
        if step.checks.skipped and step.continues:
            comm.announce(f"skip_checks switches off these checks: {', '.join(step.checks.skipped)}")

        if loaded:
            position.restore(loaded)
        position.set_limits(limits, loaded or {})
        fresh = position.is_done or not (step.continues or loaded)
        if fresh:
            loaded = None
            position.restart()
        iterator = self.reading.start_run(data, fresh, self.resources)
        if loaded and loaded.get("data") is None and position.fixed_length is None:
            # Ignite's state does not say whether its length was the data's own.
            is_own = iterator.windows_per_pass() in (None, loaded.get("epoch_length"))
            position.fixed_length = None if is_own else loaded.get("epoch_length")
        state.epoch_length = None
        position.expect(position.length or iterator.windows_per_pass())
        step.start(self, iterator)
        if loaded:
            self.restore(loaded)
            for choices in step.choices():
                choices.choose_as(loaded)
            self.fire_event(InnerEvents.STATE_LOADED)
            self.meters.reset()

    def _compare_settings(self, limits: dict[str, Any]) -> tuple[int, dict[str, Any] | None]:
        """Raise if the ranks differ in a setting. Returns rank 0's seed, and the state that any rank has loaded."""
        loaded, self._loaded = self._loaded, None
        loaded_at = None if loaded is None else (loaded["iteration"], loaded["epoch"])
        own = self.state.seed, limits | self.step.settings(), self.has_handlers(Events.EXCEPTION_RAISED), loaded_at
        seeds, settings, handle_exceptions, places = zip(*comm.gather_objects("compare settings", own), strict=True)
        if any(handle_exceptions):
            self._exception_handling = ExceptionHandling(self)
        for name in settings[0]:
            if len({str(found[name]) for found in settings}) > 1:
                found = comm.describe_ranks([found[name] for found in settings])
                raise RankMismatchError(f"The ranks differ in {name} ({found}). Pass the same on every rank.")
        if len(set(places) - {None}) > 1:
            found = comm.describe_ranks([place and f"iteration {place[0]}" for place in places])
            raise RankMismatchError(f"The ranks loaded different states ({found}). Load the same, or on one rank only.")
        if any(places):
            source = next(rank for rank, place in enumerate(places) if place)
            loaded = comm.broadcast_object("share the loaded state", loaded, source)
        return seeds[0], loaded

    def _require_the_same_run(self) -> None:
        """Stop if a finished checkpoint is another run's. Two folds that share a folder would otherwise end as one."""
        if not self.step.checks.is_on("data"):
            return
        if self.iterator.is_other_than_the_checkpoint_s():
            other = "other data"
        elif comm.broadcast_object("compare the seeds", self.given_seed not in (None, self.state.seed)):
            other = "another seed"
        elif self.other_setting:
            other = f"other settings ({self.other_setting})"
        else:
            return
        self.step.checks.stop(
            "data",
            f"The checkpoint is that of a finished run with {other}, so this run would train nothing. Give each run a "
            "folder of its own, or raise max_epochs or max_iters to train on.",
            CheckpointError,
        )

    # Saving and loading

    def keep_in_checkpoints(self, kind: str, owner: Any, undo: ExitStack) -> None:
        """Put `owner` in `stateful` until `undo` is closed, under a name that the same script gives it again."""
        name = next(name for n in range(len(self.stateful) + 1) if (name := f"{kind} {n}") not in self.stateful)
        self.stateful[name] = owner
        undo.callback(self.stateful.pop, name, None)

    def state_dict(self) -> dict[str, Any]:
        """The counters, the limits and the place in the data, as plain data. One rank may call it alone.

        It holds no weights, optimizer, scheduler or metric; `Checkpoint` saves all of those too.

        Example:
            trainer.run(train_loader)
            stored = trainer.state_dict()
        """
        if self._loaded is not None:
            return copy.deepcopy(self._loaded)
        if self.reading.iterator is None:
            raise DisttrainError(
                "An engine's state is its position in the data, so it has none before run(). To save and resume a run, "
                "attach disttrain.handlers.Checkpoint; for the model's weights, call trainer.full_state_dict()."
            )
        limits = {name: getattr(self.state, name) for name in (*LIMITS, "epoch_length")}
        stored = self._position.capture() | self.reading.capture(alone=True) | limits
        for choices in self.step.choices():
            stored |= choices.chosen()
        if self._cut:
            stored["cut"] = int(self._cut)
        return copy.deepcopy(stored | {"fixed_length": self._position.fixed_length})

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Have the next `run` go on from there, and to the stored limits if it is given none.

        One rank's call is enough.

        Args:
            state_dict: What `state_dict` returned, or Ignite's form, with "epoch_length" and "epoch" or "iteration".

        Example:
            trainer.load_state_dict({"epoch": 1, "epoch_length": len(train_loader), "max_epochs": 2})
            trainer.run(train_loader)
        """
        if self in Engine.running:
            raise ConfigurationError("load_state_dict cannot move a run that is under way. Call it before run().")
        self._loaded = copy.deepcopy(with_all_counters(state_dict))
        self._position.restore(self._loaded)
        for name in (*LIMITS, "epoch_length"):
            setattr(self.state, name, self._loaded.get(name))

    def capture(self) -> dict[str, Any]:
        """Return the position for a checkpoint, with what the handlers have just asked for. Call on all ranks."""
        self._follow_requests()
        return self._position.capture() | self.reading.capture()

    def restore(self, stored: Mapping[str, Any]) -> None:
        """Go to a captured position. Call once the run is set up, and before STARTED."""
        self._position.restore(stored)
        self.reading.restore(stored)
        self._position.expect(self._position.kept_length)
