"""Checks that no layer takes statistics of a batch which differs from one layout to another."""

from disttrain.models.batch_norm import uses_its_batch
from disttrain.runtime import comm
from disttrain.supervised import Trainer


def check(trainer: Trainer) -> None:
    if trainer.window.global_batches > 1 and trainer.step.checks.is_on("batchnorm"):
        if trainer.iterator.source.regroups:
            _check_regrouped(trainer)
        if (steps := len(trainer.window.local_batches)) > 1:
            _check_synchronised(trainer, steps)


def _check_regrouped(trainer: Trainer) -> None:
    for name, module in trainer.backend.info.modules.items():
        sees_its_batch = uses_its_batch(module, module.training)
        is_synchronised = module in trainer.step.side_effects.norms
        if (sees_its_batch and not is_synchronised) or getattr(module, "scale_grad_by_freq", False):
            trainer.step.checks.stop(
                "batchnorm",
                f"{_called(name)} is a {type(module).__name__} that takes statistics of its batch, and balanced "
                "cuts the batches anew, which would change the update. Leave balanced out, or use LayerNorm.",
            )


def _check_synchronised(trainer: Trainer, steps: int) -> None:
    norms, checks = trainer.step.side_effects.norms, trainer.step.checks
    for name, norm in norms.modules.items():
        if norms.spans_all_ranks(norm) and (norm.running_mean is None or norm.training):
            # One process does what plain PyTorch would.
            (checks.stop if comm.world.size > 1 else checks.warn)(
                "batchnorm",
                f"{_called(name)} is a BatchNorm that spans the ranks but not the {steps} accumulation steps, so "
                "the update depends on the number of ranks. Use one batch per rank and update, or a plain "
                "BatchNorm without sync_batchnorm, which normalises each batch by itself on any layout.",
            )
            return


def _called(name: str) -> str:
    return f"The module {name}" if name else "The model"
