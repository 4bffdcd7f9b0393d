"""Checks that only matter on several ranks: that they hold one model, and that a pass on one is a pass on any."""

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from disttrain.backends.optimizers import trainers_optimizers
from disttrain.checks.carried_state import CarriedState
from disttrain.events import BEFORE_ALL, Events, InnerEvents
from disttrain.models.checksums import first_difference
from disttrain.runtime import comm
from disttrain.runtime.checks import is_due
from disttrain.runtime.user_collectives import noting_collectives
from disttrain.supervised import Evaluator, Trainer


class PassCheck:
    """Watches the passes of some updates, for the script's own collectives and for state that follows the batches."""

    def __init__(self) -> None:
        self._windows = 0
        # The user's function that was seen to communicate, on any rank and on this one.
        self._communicator: str | None = None
        self._communicator_here: str | None = None

    def attach(self, trainer: Trainer) -> None:
        trainer.add_event_handler(InnerEvents.ACCUMULATION_STARTED, self._before_passes)

    def _before_passes(self, trainer: Trainer) -> None:
        self._windows += 1
        self._check_fillers(trainer)
        if not is_due(self._windows):
            return
        carried = CarriedState(trainer.step.loss.examiner) if trainer.step.checks.is_on("replicas") else None
        undo = trainer.resources.enter_context(ExitStack())
        undo.enter_context(
            trainer.add_event_handler(InnerEvents.FORWARD_STARTED | InnerEvents.LOSS_STARTED, self._watch)
        )
        after = Events.GRADIENTS_COMPUTED(priority=BEFORE_ALL)
        undo.enter_context(trainer.add_event_handler(after, self._after_passes, carried, undo))

    def _watch(self, trainer: Trainer) -> None:
        def note(caller: str) -> None:
            self._communicator_here = caller

        trainer.step.phase.enter_context(noting_collectives(note))

    def _after_passes(self, trainer: Trainer, carried: CarriedState | None, undo: ExitStack) -> None:
        undo.close()
        found = comm.gather_objects("look for the script's collectives", self._communicator_here)
        self._communicator = next(filter(None, found), None)
        self._check_fillers(trainer)
        communicates = self._communicator is not None
        if carried and (fault := carried.fault(trainer.window, trainer.iterator.source.shared, communicates)):
            trainer.step.checks.stop("replicas", fault)

    def _check_fillers(self, trainer: Trainer) -> None:
        if self._communicator is None:
            return
        window = trainer.window
        if window.global_batches < len(window.local_batches) * comm.world.size or trainer.iterator.will_need_fillers():
            trainer.step.checks.stop(
                "collectives",
                f"{self._communicator} uses a collective of its own, and the batches do not divide among the "
                f"{comm.world.size} ranks. A rank without a batch repeats an earlier one, which that collective "
                "then counts. Pass drop_last_window=True to leave out an epoch's incomplete last update.",
            )


class EvaluationCheck:
    """Watches an evaluator's first pass for state that follows the batches, as a generator that the model keeps."""

    def attach(self, evaluator: Evaluator) -> None:
        if evaluator.step.checks.is_on("replicas"):
            self._handles = [
                evaluator.add_event_handler(InnerEvents.WINDOW_READ, self._before_the_pass),
                evaluator.add_event_handler(Events.ITERATION_COMPLETED(priority=BEFORE_ALL), self._after_the_pass),
            ]

    def _before_the_pass(self, evaluator: Evaluator) -> None:
        self._carried: CarriedState | None = CarriedState(evaluator.step.examiner())

    def _after_the_pass(self, evaluator: Evaluator) -> None:
        carried, self._carried = self._carried, None
        assert carried is not None
        if fault := carried.fault(evaluator.window, evaluator.iterator.source.shared, communicates=False):
            evaluator.step.checks.stop("replicas", fault)
        for handle in self._handles:
            handle.remove()


class ReplicaCheck:
    """Compares the tensors that every rank holds whole, before some steps and at the end of a run."""

    def attach(self, trainer: Trainer) -> None:
        trainer.add_event_handler(InnerEvents.PREPARED(priority=BEFORE_ALL), self._start_run)
        trainer.add_event_handler(InnerEvents.STEP_STARTED(priority=BEFORE_ALL), self._before_step)

    def _start_run(self, trainer: Trainer) -> None:
        trainer.resources.enter_context(self._during_a_run(trainer))

    @contextmanager
    def _during_a_run(self, trainer: Trainer) -> Iterator[None]:
        self._other_optimizers: weakref.WeakKeyDictionary[Optimizer, None] = weakref.WeakKeyDictionary()

        def note(optimizer: Optimizer, *_: Any) -> None:
            # One that steps inside a pass works on that rank's own batch.
            if optimizer not in trainers_optimizers and not trainer.backend.in_window:
                self._other_optimizers[optimizer] = None

        with register_optimizer_step_post_hook(note):
            yield
        self._compare_weights(trainer)

    def _before_step(self, trainer: Trainer) -> None:
        if is_due(trainer.step.optimizers.steps + 1):
            if not trainer.backend.sharded:
                self._compare_gradients(trainer)
            self._compare_weights(trainer)

    def _compare_weights(self, trainer: Trainer) -> None:
        checks, backend = trainer.step.checks, trainer.backend
        whole = backend.parameters if backend.whole_weights else {}
        if not checks.is_on("replicas"):
            return
        name = first_difference("compare the replicas", {**whole, **self._outside(backend.model)})
        if name in whole:
            checks.stop(
                "replicas",
                f"The ranks hold different values of {name}, so they no longer train one model. Something edits it "
                "on some ranks only, by the rank's own batch, or with the rank's own random numbers. Make the same "
                "edit on every rank, in a handler on Events.STEP_COMPLETED.",
            )
        elif name is not None:
            checks.stop(
                "replicas",
                f"The ranks hold different values of {name}: it is no part of the model, so its gradient is not "
                "reduced. Move it into the model, or into a loss_fn that is a torch.nn.Module.",
            )

    def _compare_gradients(self, trainer: Trainer) -> None:
        checks, parameters = trainer.step.checks, trainer.backend.parameters
        if not checks.is_on("gradients"):
            return
        gradients = {name: p.grad for name, p in parameters.items() if p.grad is not None}
        if name := first_difference("compare the gradients", gradients):
            checks.stop(
                "gradients",
                f"The gradient of {name} differs between the ranks at the step, so a part of it was not reduced. A "
                "handler that calls backward() or edits gradients by the rank's own batch does this. Add the term "
                "to loss_fn instead.",
            )

    def _outside(self, model: nn.Module) -> dict[str, Tensor]:
        inside = set(map(id, model.parameters()))
        found = {}
        for number, optimizer in enumerate(self._other_optimizers, 2):
            held = (parameter for group in optimizer.param_groups for parameter in group["params"])
            for index, p in enumerate(held):
                if id(p) not in inside and type(p) in (nn.Parameter, Tensor) and not p.is_meta:
                    found[f"parameter {index} of optimizer {number} ({type(optimizer).__name__})"] = p
        return found
