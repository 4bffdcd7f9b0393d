"""The step: what an engine does with each window of batches. The engine runs the loop around it."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, ClassVar, Protocol

from accelerate import Accelerator

from disttrain.checkpoint.model_state import NoModelPart
from disttrain.checkpoint.part import Choices, Part
from disttrain.data import BatchIterator, MicroBatch, Window
from disttrain.data.iterator import GlobalBatch
from disttrain.data.sizes import Sizer, origin_of
from disttrain.engine.state import Seeds, State
from disttrain.events import EventEnum
from disttrain.runtime.checks import Checks
from disttrain.runtime.devices import shapes_in


class Loop(Protocol):
    """The engine, as its step sees it."""

    state: State
    seeds: Seeds
    accelerator: Accelerator
    resources: ExitStack

    @property
    def meters(self) -> list[Any]: ...
    def fire_event(self, event_name: EventEnum) -> None: ...
    def pass_over_event(self, event_name: EventEnum) -> None: ...
    def has_handlers(self, event: EventEnum) -> bool: ...
    def has_user_handlers(self, events: Iterable[EventEnum]) -> bool: ...
    def show_to_metrics(self, micro: MicroBatch, output: Any) -> None: ...


class Step:
    """The work of one iteration. A subclass needs only `run`. All ranks make the same calls."""

    # Whether a run that was stopped early goes on from there when `run` is called again.
    continues: ClassVar[bool] = True
    # Whether a window may have any number of batches on a rank.
    accumulates: ClassVar[bool] = False
    # Whether the script calls accelerator.prepare itself, so that the objects it saves may be sharded.
    script_prepares: ClassVar[bool] = True

    # For metrics: the loss that `state.loss` is the value of, and whether that may be more than a mean of the batches'.
    trained_loss: Any = None
    combines_losses = False

    @property
    def loss_is_per_label(self) -> bool:
        """For metrics: whether the model's own loss is known to be a mean over the labels of the next tokens."""
        return False

    def __init__(self, sizer: Sizer, checks: Checks) -> None:
        self.sizer, self.checks = sizer, checks

    # Each iteration, in order

    def measure(self, micro: MicroBatch, seed: int, data_pass: int) -> None:
        """Fill in a batch's `samples` and `count`. This runs on the host, while the window is read."""
        micro.samples, micro.size_is_known = self.sizer.of_batch(micro.batch, micro.origin)
        micro.count = micro.samples

    def begin(self, loop: Loop, window: Window) -> None:
        """Called before the handlers of ITERATION_STARTED."""

    def run(self, loop: Loop, window: Window) -> None:
        raise NotImplementedError

    def enter_only_batch(self, loop: Loop, window: Window) -> MicroBatch:
        """For a step with one batch per rank: put that batch in the state, and seed for it."""
        (micro,) = window.local_batches
        state = loop.state
        # As in Ignite, a handler at ITERATION_STARTED may have put another batch in the state.
        if state.batch is not micro.batch:
            was_filler = micro.is_filler
            micro = MicroBatch(state.batch, micro.position, micro.indices, origin=origin_of(micro.batch, micro.samples))
            self.measure(micro, state.seed, window.data_pass)
            if was_filler:
                micro.is_filler, micro.samples, micro.count = True, 0, 0.0
        state.batch, state.micro_batch = micro.batch, micro
        loop.seeds.seed_batch(state, micro, window)
        return micro

    # The start of a run, and checkpoints

    def size_windows(self, iterator: BatchIterator) -> None:
        """Tell the iterator how many batches make a window. By default, each rank gets one."""

    def take_global_batch(self, wanted: GlobalBatch, iterator: BatchIterator) -> bool:
        """Make the windows of this size, if that can be done."""
        return False

    def start(self, loop: Loop, iterator: BatchIterator) -> None:
        """Called once the run's length is known, and before any resume."""

    def parts(self) -> list[Part]:
        """What a checkpoint holds of this step, in the order of restoring."""
        return [NoModelPart()]

    def choices(self) -> list[Choices]:
        """Those of the parts that the engine's `state_dict` holds too."""
        return []

    def settings(self) -> dict[str, Any]:
        """What must be equal on all ranks."""
        return {"skip_checks": self.checks.skipped}

    def normalises_each_batch(self) -> bool:
        """Whether a BatchNorm makes the update depend on the loader's batch size."""
        return False

    def hyperparameters(self) -> dict[str, Any]:
        """What shapes the updates, and no other part of a checkpoint compares."""
        return {}

    def loss_tracer_for(self, loss_fn: Any, compute: Callable[..., Any]) -> Any:
        """For a metric whose loss begins inside the model: what traces it there, if this step can."""
        return None

    # After an error

    def abandon(self) -> bool:
        """Called when a check has ended the iteration. Undo it, and return whether that could be done."""
        return False

    def advise_on_memory(self, window: Window | None, iterator: BatchIterator | None) -> str:
        """On a rank that has run out of memory, alone: what it was working on, and what would help."""
        found = "" if window is None else f"The batch holds {shapes_in(window.local_batches[0].batch)}. "
        return f"{found}Lower this loader's batch_size, and keep no outputs on the device from batch to batch."


class FunctionStep(Step):
    """Calls the user's `process_function(engine, batch)`."""

    def __init__(self, process_function: Callable[[Any, Any], Any], sizer: Sizer, checks: Checks) -> None:
        super().__init__(sizer, checks)
        self._function = process_function

    def run(self, loop: Loop, window: Window) -> None:
        micro = self.enter_only_batch(loop, window)
        loop.state.output = self._function(loop, micro.batch)
        loop.show_to_metrics(micro, loop.state.output)
