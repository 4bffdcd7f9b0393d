"""Finds where an update first went non-finite, by running it again with every module watched.

Seeds depend only on the position in the run, so the replay draws the same numbers, and a healthy update
needs no hooks at all.
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from disttrain import graphs, nested
from disttrain.data import MicroBatch, Window
from disttrain.events import Events, InnerEvents
from disttrain.runtime import eager
from disttrain.supervised import Trainer

# When ranks report different stages, the earliest is the cause.
STAGES = ("input", "forward", "loss", "unknown", "backward", "spike")


@dataclass
class NanSource:
    stage: str
    module: str | None
    micro_batch: int
    loss: float = 0.0


def replay(trainer: Trainer, window: Window) -> NanSource | None:
    """Run the window again on all ranks, without the run's handlers, and change nothing. Returns this rank's source."""
    step, state, tracer = trainer.step, trainer.state, _Tracer(trainer.backend.info.modules)
    before = state.micro_batch, step.is_repeating
    with eager.forced(), trainer.without_handlers():
        tracer.attach(trainer)
        step.is_repeating = True
        step.parameters.clear_gradients()
        step.loss.reduction.first_pass(trainer, window)
        step.accumulate(trainer, window)
        step.side_effects.discard(overflow=False)
    state.micro_batch, step.is_repeating = before
    return min(tracer.findings, key=lambda finding: STAGES.index(finding.stage), default=None)


# Inside activation checkpointing, a recorded operation would not come again in the backward pass.
@torch.no_grad()
def _is_finite(value: Any) -> bool:
    found = (tensor.coalesce().values() if tensor.is_sparse else tensor for tensor in nested.tensors(value))
    return all(bool(tensor.isfinite().all()) for tensor in found)


class _Tracer:
    """Follows the non-finite values of each micro-batch to the module that made them."""

    def __init__(self, modules: dict[str, nn.Module]) -> None:
        self._modules = modules
        self.findings: list[NanSource] = []

    def attach(self, trainer: Trainer) -> None:
        self._state, self._index = trainer.state, -1
        trainer.add_event_handler(InnerEvents.FORWARD_STARTED, self._watch_the_modules)
        trainer.add_event_handler(Events.FORWARD_COMPLETED, lambda: self._claim(self._micro.y_pred, ""))
        trainer.add_event_handler(Events.LOSS_COMPUTED, self._after_loss)
        trainer.add_event_handler(Events.BACKWARD_COMPLETED, self._after_backward)

    @property
    def _micro(self) -> MicroBatch:
        assert self._state.micro_batch is not None
        return self._state.micro_batch

    def _watch_the_modules(self, trainer: Trainer) -> None:
        self._waiting, self._index = self._micro, self._index + 1
        # The modules that are running, each with whether its input was finite.
        self._open: list[tuple[str, bool]] = []
        # The module that made the non-finite values now in flight.
        self._origin: str | None = None
        self._claimed: set[Any] = set()
        self._backward: list[str | None] = []
        for name, module in self._modules.items():
            enter, leave = functools.partial(self._enter, name), functools.partial(self._leave, name)
            trainer.step.phase.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
            trainer.step.phase.enter_context(module.register_forward_hook(leave))

    def _after_loss(self) -> None:
        self._claim(self._micro.loss, None)
        self._output_is_finite = _is_finite(self._micro.y_pred)

    def _after_backward(self) -> None:
        micro = self._micro
        self._claimed.clear()
        if not micro.weight or (_is_finite(micro.loss) and not self._backward):
            return
        if not _is_finite((self._waiting.x, self._waiting.y)):
            stage, module = "input", None
        elif _is_finite(micro.loss):
            stage, module = "backward", self._backward[0]
        elif self._output_is_finite:
            stage, module = "loss", None
        else:
            stage, module = "forward", self._origin or ""
        self.findings.append(NanSource(stage, module, self._index))

    def _enter(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        enclosing = self._open[-1][0] if self._open else ""
        self._claim((args, kwargs), enclosing)
        finite = _is_finite((args, kwargs))
        if not finite and self._origin is None:
            self._origin = enclosing
        self._open.append((name, finite))

    def _leave(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        _, began_finite = self._open.pop()
        self._claim(output, name)
        if not _is_finite(output):
            self._origin = name if self._origin is None else self._origin
        elif not began_finite:
            self._origin = None  # The module absorbed them, as attention absorbs the -inf of a mask.

    def _claim(self, values: Any, module: str | None) -> None:
        """Put the operations that no inner module ran down to `module`; None is the loss function."""
        for node in list(graphs.nodes_behind(nested.tensors(values), self._claimed)):
            self._claimed.add(node)
            node.register_hook(functools.partial(self._check_backward, module))

    def _check_backward(self, module: str | None, passed_on: Any, received: Any) -> None:
        if not self._backward and _is_finite(received) and not _is_finite(passed_on):
            self._backward.append(module)
