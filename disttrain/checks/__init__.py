"""Checks of the user's model, loss and handlers: what lets several batches on several ranks stand for one large batch.

Each is a set of handlers on the trainer's events. The step does not know them.
"""

from disttrain.checks import batch_norm, cuda_graphs, eval_mode, gradient_hooks, max_norm
from disttrain.checks.batch_size import BatchSizeCheck
from disttrain.checks.documents import DocumentCheck
from disttrain.checks.handlers import HandlerCheck
from disttrain.checks.padding import PaddingCheck
from disttrain.checks.ranks import EvaluationCheck, PassCheck, ReplicaCheck
from disttrain.events import BEFORE_ALL, InnerEvents
from disttrain.runtime import comm
from disttrain.supervised import Evaluator, Trainer

__all__ = ["attach_checks", "attach_evaluator_checks"]


def attach_checks(trainer: Trainer) -> None:
    HandlerCheck().attach(trainer)
    BatchSizeCheck().attach(trainer)
    trainer.add_event_handler(InnerEvents.PREPARED(priority=BEFORE_ALL), max_norm.check_copies)
    trainer.add_event_handler(InnerEvents.ACCUMULATION_STARTED, batch_norm.check)
    trainer.add_event_handler(InnerEvents.ACCUMULATION_STARTED, _check_the_first_update)
    DocumentCheck().attach(trainer, lambda: trainer.step.loss.examiner)
    PaddingCheck().attach(trainer)
    if comm.world.size > 1:
        PassCheck().attach(trainer)
        ReplicaCheck().attach(trainer)


def attach_evaluator_checks(evaluator: Evaluator) -> None:
    DocumentCheck().attach(evaluator, evaluator.step.examiner)
    if comm.world.size > 1:
        EvaluationCheck().attach(evaluator)


def _check_the_first_update(trainer: Trainer) -> None:
    """These run until an update has been applied."""
    if not trainer.step.side_effects.is_first_update:
        return
    eval_mode.check(trainer)
    cuda_graphs.check(trainer)

    def check_first_backward() -> None:
        handle.remove()
        max_norm.check_readers(trainer)
        gradient_hooks.check(trainer)

    handle = trainer.add_event_handler(InnerEvents.BACKWARD_STARTED, check_first_backward)
    trainer.resources.enter_context(handle)
