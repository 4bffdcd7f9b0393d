"""Checks for `Embedding(max_norm=)`, which rescales a row in place when it is looked up."""

from typing import cast

from torch import Tensor

from disttrain import graphs
from disttrain.models.stateful_layers import has_max_norm
from disttrain.runtime import comm
from disttrain.supervised import Trainer


def check_copies(trainer: Trainer) -> None:
    """On replicas and shards, the edit reaches no other copy."""
    if trainer.backend.sharded or comm.world.size > 1:
        for name, module in trainer.backend.info.modules.items():
            if has_max_norm(module):
                _stop(trainer, name, "only in the copy that looks them up")


def check_readers(trainer: Trainer) -> None:
    """In one process it is exact, unless the window has several micro-batches and something else reads the table."""
    if len(trainer.window.local_batches) > 1 and (micro := trainer.state.micro_batch) is not None:
        for name, module in trainer.backend.info.modules.items():
            if has_max_norm(module) and _has_other_readers(cast(Tensor, module.weight), micro.loss):
                _stop(trainer, name, "of one micro-batch at a time, while the model also reads the other rows")


def _stop(trainer: Trainer, name: str, harm: str) -> None:
    trainer.step.checks.stop_alone(
        "replicas",
        f"{name or 'The model'} has a max_norm, which rescales the rows {harm}, so the update differs from a "
        "large batch's. Remove max_norm, and normalise the looked-up vectors in forward.",
    )


def _has_other_readers(weight: Tensor, loss: Tensor) -> bool:
    return any(
        getattr(earlier, "variable", None) is weight
        for node in graphs.nodes_behind([loss])
        if "Embedding" not in node.name()
        for earlier, _ in node.next_functions
    )
