"""All that knows of DDP, FSDP and DeepSpeed, and each use of another package's private API."""

from typing import cast

from accelerate import Accelerator
from accelerate.utils import DistributedType
from torch import nn
from torch.optim import Optimizer

from disttrain.backends import parts
from disttrain.backends.base import Backend, FileSettings
from disttrain.backends.inventory import Inventory, check_optimizer, refuse_wrapped, uncompiled
from disttrain.backends.replicated import DataParallel, Replicated
from disttrain.backends.startup import create_accelerator, join, settings_of

__all__ = [
    "Backend",
    "FileSettings",
    "backend_of",
    "create_accelerator",
    "join",
    "prepare",
    "settings_of",
    "unprepared",
]


def backend_of(model: nn.Module) -> Backend | None:
    link = vars(uncompiled(model)).get("_disttrain")
    return link.backend if isinstance(link, parts.Link) else None


def prepare(accelerator: Accelerator, model: nn.Module, optimizer: Optimizer) -> Backend:
    """Distribute a model and its optimizer as the accelerator's config says."""
    earlier = backend_of(model)
    kind = _backend_class(accelerator)
    if earlier is None:
        refuse_wrapped(model)
    if earlier is None or earlier.optimizer is not optimizer:
        check_optimizer(model, optimizer, sharded=kind.sharded)
    # A replicated model can be distributed anew, which follows any change of its layers or wrapper.
    if earlier is not None and (earlier.sharded or (earlier.model is model and earlier.holds_the_model())):
        earlier.take_over(optimizer)
        return earlier
    if earlier is not None:
        earlier.retire()
    backend = kind(accelerator, Inventory(model), optimizer)
    vars(uncompiled(model))["_disttrain"] = parts.Link(backend)
    return backend


def unprepared(accelerator: Accelerator, model: nn.Module) -> Backend:
    """A backend for a model that no trainer has prepared: a whole copy on each rank.

    A part of a sharded model, or a module that holds one, runs through that model's backend.
    """
    if owners := parts.owners_of(model):
        if not all(owner.runs_parts for owner in owners):
            parts.refuse_shards(
                model, "Give the evaluator the trainer's model, and a model_transform or a model_fn for the rest."
            )
        return cast(Backend, parts.Borrowed(model, owners))
    refuse_wrapped(model)
    return Replicated(accelerator, Inventory(model), None)


def _backend_class(accelerator: Accelerator) -> type[Backend]:
    # Imported on demand: DeepSpeed is optional, and FSDP is slow to import.
    if accelerator.distributed_type == DistributedType.DEEPSPEED:
        from disttrain.backends.zero.stages import PartitionedWeights, WholeWeights

        return PartitionedWeights if accelerator.deepspeed_plugin.zero_stage == 3 else WholeWeights
    if accelerator.distributed_type == DistributedType.FSDP:
        from disttrain.backends.fsdp.model import Fsdp1, Fsdp2

        return Fsdp2 if accelerator.is_fsdp2 else Fsdp1
    return DataParallel if accelerator.num_processes > 1 else Replicated
