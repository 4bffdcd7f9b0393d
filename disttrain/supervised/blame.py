"""Finds where an update first went non-finite, by running it again with every module watched.

Seeds depend only on the position in the run, so the replay draws the same numbers, and a healthy update
needs no hooks at all.
"""

from __future__ import annotations

import functools
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from disttrain import graphs, nested
from disttrain.data import MicroBatch, Window
from disttrain.supervised.totals import loss_terms

if TYPE_CHECKING:
    from disttrain.supervised.trainer import Trainer

# When ranks report different stages, the earliest is the cause.
STAGES = ("input", "forward", "loss", "unknown", "backward", "spike")


@dataclass
class Finding:
    stage: str
    module: str | None
    micro_batch: int
    loss: float = 0.0


def replay(trainer: Trainer, window: Window) -> Finding | None:
    """Run the window again on all ranks, firing no event and changing nothing. Returns this rank's finding."""
    backend = trainer.backend
    findings = []
    with ExitStack() as stack:
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))  # Compiled code would skip new hooks.
        stack.callback(setattr, backend.usage, "observer", backend.usage.observer)
        backend.usage.observer = None
        backend.clear_gradients()
        backend.begin_window(len(window.local_batches), trainer.options.sync_each_batch)
        trainer.seed_iteration()
        for index, micro in enumerate(window.local_batches):
            with backend.accelerator.accumulate(backend.module):
                trainer.seed_batch(micro, window)
                verdict = _Probe().run(trainer, micro)
            if verdict is not None and micro.weight:
                findings.append(Finding(*verdict, index))
        backend.end_window()
        backend.discard(overflow=False)
    return min(findings, key=lambda finding: STAGES.index(finding.stage), default=None)


def _is_finite(value: Any) -> bool:
    found = (tensor.coalesce().values() if tensor.is_sparse else tensor for tensor in nested.tensors(value))
    return all(bool(tensor.isfinite().all()) for tensor in found)


class _Probe:
    """Watches one micro-batch."""

    def __init__(self) -> None:
        self._open: list[tuple[str, bool]] = []
        # The module that made the non-finite values now in flight.
        self._origin: str | None = None
        self._claimed: set[Any] = set()
        self._backward: list[str | None] = []

    def run(self, trainer: Trainer, waiting: MicroBatch) -> tuple[str, str | None] | None:
        with ExitStack() as hooks:
            for name, module in trainer.backend.inventory.modules.items():
                enter, leave = functools.partial(self._enter, name), functools.partial(self._leave, name)
                hooks.callback(module.register_forward_pre_hook(enter, with_kwargs=True).remove)
                hooks.callback(module.register_forward_hook(leave).remove)
            micro = trainer.recipe.predict(trainer.backend, waiting)
        self._claim(micro.y_pred, "")
        micro.loss = loss_terms(trainer.backend.compute_loss(trainer.loss_fn, micro.y_pred, micro.y))["loss"]
        self._claim(micro.loss, None)
        trainer.backward(micro)
        if _is_finite(micro.loss) and not self._backward:
            return None
        if not _is_finite((waiting.x, waiting.y)):
            return "input", None
        if _is_finite(micro.loss):
            return "backward", self._backward[0]
        return ("loss", None) if _is_finite(micro.y_pred) else ("forward", self._origin or "")

    def _enter(self, name: str, module: Any, args: Any, kwargs: Any) -> None:
        enclosing = self._open[-1][0] if self._open else ""
        self._claim((args, kwargs), enclosing)
        finite = _is_finite((args, kwargs))
        if not finite and self._origin is None:
            self._origin = enclosing
        self._open.append((name, finite))

    def _leave(self, name: str, module: Any, args: Any, output: Any) -> None:
        _, began_finite = self._open.pop()
        self._claim(output, name)
        if not _is_finite(output):
            self._origin = name if self._origin is None else self._origin
        elif not began_finite:
            self._origin = None  # Absorbed, as attention absorbs the -inf of a mask.

    def _claim(self, values: Any, module: str | None) -> None:
        """Put the operations that no inner module ran down to `module`; None is the loss function."""
        for node in list(graphs.nodes_behind(nested.tensors(values), self._claimed)):
            self._claimed.add(node)
            node.register_hook(functools.partial(self._check_backward, module))

    def _check_backward(self, module: str | None, passed_on: Any, received: Any) -> None:
        if not self._backward and _is_finite(received) and not _is_finite(passed_on):
            self._backward.append(module)
