"""The evaluation step, and the engine that runs it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from accelerate import Accelerator
from torch import nn

from disttrain import backends
from disttrain.compat.torch_internals import packing_by_device_lengths
from disttrain.data import BatchIterator, MicroBatch, Window
from disttrain.engine import Engine, Loop, State, Step
from disttrain.events import BEFORE_ALL, Events
from disttrain.losses.model_loss import model_loss
from disttrain.losses.planning import Plan, Planner, Stage
from disttrain.losses.tracing import Trace
from disttrain.runtime import rng
from disttrain.runtime.checks import Checks
from disttrain.supervised.batch_adapter import BatchAdapter
from disttrain.supervised.dry_run import with_copies
from disttrain.supervised.examiner import Examiner, shared


class EvaluationStep(Step):
    continues = False
    # Whether the model runs without its backend.
    detaches = False

    def __init__(
        self, model: nn.Module, adapter: BatchAdapter, output_transform: Callable[..., Any] | None, checks: Checks
    ) -> None:
        super().__init__(adapter.sizer, checks)
        self.model, self.adapter, self._output_transform = model, adapter, output_transform
        self._tracers: list[LossTracer] = []

    def loss_tracer_for(self, loss_fn: Any, compute: Callable[..., Any]) -> "LossTracer":
        self._tracers.append(LossTracer(self, loss_fn, compute))
        return self._tracers[-1]

    def examiner(self) -> Examiner:
        """What runs the model for a check, during a run."""
        return Examiner(self.backend, self.adapter, None, lambda micro, trace: None, is_own=True)

    @property
    def loss_is_per_label(self) -> bool:
        return self.adapter.gives_chunked_loss(self.model)

    def output_of(self, micro: MicroBatch) -> Any:
        transform = self._output_transform
        return transform(micro.x, micro.y, micro.y_pred) if transform else (micro.y_pred, micro.y)

    def start(self, loop: Loop, iterator: BatchIterator) -> None:
        # The backend is looked up now, since the trainer may have been created after this evaluator.
        self.backend = backends.backend_of(self.model) or backends.unprepared(
            loop.accelerator, self.model, self.detaches
        )
        self.iterator = iterator
        loop.resources.enter_context(packing_by_device_lengths(self.backend.device))
        modes = [(module, module.training) for module in self.model.modules()]

        def restore() -> None:
            self.backend.reshard()
            self.model.train(modes[0][1])
            for module, training in modes:
                module.training = training

        loop.resources.callback(restore)
        if not self.detaches:
            loop.resources.enter_context(self.backend.keeping_weights())
        self.model.eval()

    def measure(self, micro: MicroBatch, seed: int, data_pass: int) -> None:
        self.adapter.split(micro, seed, data_pass)

    def run(self, loop: Loop, window: Window) -> None:
        with torch.set_grad_enabled(False):  # Cheaper to enter than `no_grad`.
            self._loop, self._window = loop, window
            self.evaluate(loop, self.enter_only_batch(loop, window))

    def seed_again(self) -> None:
        """For another pass over the current batch, which must draw what the first one drew."""
        self._loop.seeds.seed_batch(self._loop.state, self.waiting, self._window)

    def evaluate(self, loop: Loop, waiting: MicroBatch) -> None:
        state = loop.state
        # The last batch's outputs must not stay in memory beside these.
        state.output = None
        self.waiting, self.trace, tracing = waiting, None, None
        # The model may write to its batch, which a tracer may need again. A metric asks for one at its first batch.
        if self._tracers or (state.iteration == 1 and loop.meters):
            if tracer := next((tracer for tracer in self._tracers if tracer.traces_model), None):
                self.trace = Trace(waiting.y, waiting.samples)
                tracing = tracer.examiner.modules, self.trace
            waiting = with_copies(waiting, self.backend.device)
        micro = state.micro_batch = self.adapter.predict(self.backend, waiting, tracing)
        if not micro.is_filler:
            loop.fire_event(Events.FORWARD_COMPLETED)
            state.output = self.output_of(micro)
        with self.backend.computing_metrics():
            loop.show_to_metrics(micro, state.output)


class LossTracer:
    """Follows a metric's loss into the model. `compute(micro, output, trace)` traces the rest. All ranks call alike."""

    def __init__(self, step: EvaluationStep, loss_fn: Any, compute: Callable[..., Any]) -> None:
        self._step, self._loss_fn, self._compute = step, loss_fn, compute
        self._examiner: Examiner | None = None
        self._earlier: list[MicroBatch] = []
        self.traces_model = False

    @property
    def examiner(self) -> Examiner:
        step = self._step
        if self._examiner is None:
            self._examiner = Examiner(step.backend, step.adapter, self._loss_fn, self._trace_the_rest, is_own=True)
        self._examiner.backend, self._examiner.iterator = step.backend, step.iterator
        return self._examiner

    def _trace_the_rest(self, micro: MicroBatch, trace: Trace) -> None:
        with trace:
            output = self._step.output_of(micro)
        self._compute(micro, output, trace)

    def trace(self, micro: MicroBatch) -> Trace:
        """Of the current batch."""
        step = self._step
        self._traced_the_model = self.traces_model
        self._before_the_loss = None if self._loss_fn is model_loss else rng.Generators(step.backend.device)
        trace = step.trace.continued() if self.traces_model and step.trace else Trace(step.waiting.y, micro.samples)
        self._trace_the_rest(micro, trace)
        return trace

    def for_the_plan(self, trace: Trace) -> Trace:
        """The current batch's `trace`, made anew if the latest plan needs that.

        It has the same draws, since the layout decides which batches are examined.
        """
        step, examiner = self._step, self.examiner
        if not (self.traces_model or self._traced_the_model):
            return trace
        trace = Trace(step.waiting.y, step.waiting.samples)
        with examiner.dry_run(examiner.changing):
            step.seed_again()
            batch = with_copies(step.waiting, step.backend.device)
            micro = examiner.predict(batch, trace if self.traces_model else None)
            if self._before_the_loss is not None:
                self._before_the_loss.restore()
            self._trace_the_rest(micro, trace)
        return trace

    def plan(self, is_suspect: bool, trusts_zeros: bool) -> tuple[Plan | None, Planner]:
        found = shared([self._step.waiting], lambda _: is_suspect)[:2]
        self._earlier = [*self._earlier[:1], *self._earlier[1:][-1:], *found]
        plan, planner = self.examiner.plan(self._earlier, 1, [Stage.LAST], trusts_zeros)
        self.traces_model = plan is not None and plan.traces_model
        return plan, planner


class Evaluator(Engine):
    """What `create_supervised_evaluator` returns. Each run starts from the beginning of its data.

    Its seed is fixed, so that evaluations differ only by the model.
    """

    step: EvaluationStep
    # The `global_step` of its latest complete run.
    evaluated_at: int | None = None
    _readers: ClassVar[list[list["Evaluator"]]] = []

    def __init__(self, step: EvaluationStep, *, seed: int, accelerator: Accelerator | None) -> None:
        super().__init__(step, seed=seed, accelerator=accelerator)
        self.add_event_handler(Events.COMPLETED(priority=BEFORE_ALL), self._note_the_step)

    def _note_the_step(self) -> None:
        self.evaluated_at = self.global_step

    @property
    def state(self) -> State:
        for read in Evaluator._readers:
            read.append(self)
        return self._state

    @state.setter
    def state(self, state: State) -> None:
        self._state = state

    @classmethod
    @contextmanager
    def noting_reads(cls) -> Iterator[list["Evaluator"]]:
        """List the evaluators whose state is read in the block, to tell which weights a score belongs to."""
        read: list[Evaluator] = []
        cls._readers.append(read)
        try:
            yield read
        finally:
            cls._readers.pop()

    @property
    def model(self) -> nn.Module:
        """The model that is evaluated."""
        return self.step.model

    @property
    def global_step(self) -> int:
        """The iteration that logs are drawn against: that of the model's trainer."""
        prepared = backends.backend_of(self.model)
        inside_another = Engine.running and Engine.running[0] is not self
        return prepared.iteration if prepared and not inside_another else super().global_step
