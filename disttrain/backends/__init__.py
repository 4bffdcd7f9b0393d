"""All that knows of DDP, FSDP and DeepSpeed. Each backend is a `DistributedModel` and an `Updater`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from accelerate import Accelerator
from accelerate.utils import DistributedType
from torch import nn
from torch.optim import Optimizer

from disttrain.backends import masters, plain_model, read_only, state_dicts, submodules
from disttrain.backends.config import FileSettings
from disttrain.backends.ddp import DataParallel, Replicated
from disttrain.backends.model import ON_META_DEVICE, DistributedModel
from disttrain.backends.model_info import ModelInfo, refuse_wrapped
from disttrain.backends.optimizer_plan import OptimizerPlan, fill_empty_state
from disttrain.backends.optimizers import Optimizers, Updater
from disttrain.backends.parameters import Parameters
from disttrain.backends.precision import AutocastForward
from disttrain.backends.startup import create_accelerator, join, settings_of
from disttrain.compat.torch_internals import uncompiled
from disttrain.errors import ConfigurationError
from disttrain.runtime import comm
from disttrain.runtime.checks import Checks
from disttrain.shards.lazy import StandIn

__all__ = [
    "DistributedModel",
    "FileSettings",
    "Optimizers",
    "Parameters",
    "Runner",
    "Updater",
    "backend_of",
    "create_accelerator",
    "for_inference",
    "freeze",
    "join",
    "parameters_of",
    "prepare",
    "settings_of",
    "teacher_for",
    "unprepared",
]

# Whatever can run a model's forward pass.
Runner = DistributedModel | submodules.SubmoduleRunner | read_only.DetachedRunner
# The attribute under which a model keeps its `Link`.
_LINK = "_disttrain"


def backend_of(model: nn.Module) -> DistributedModel | None:
    """The distributed form of a model that a trainer has prepared."""
    link = _link_of(model)
    return None if link is None else link.backend


def parameters_of(model: nn.Module) -> Parameters | None:
    """The parameters of a model that has been distributed, with those of its newest trainer's loss."""
    if (link := _link_of(model)) is None:
        return None
    return Parameters(link.backend) if link.optimizers is None else link.optimizers.parameters


def _link_of(model: nn.Module) -> submodules.Link | None:
    link = vars(uncompiled(model)).get(_LINK)
    return link if isinstance(link, submodules.Link) else None


def prepare(
    accelerator: Accelerator,
    model: nn.Module,
    optimizers: Sequence[Optimizer],
    loss_fn: object = None,
    begin: Callable[[], None] = lambda: None,
    master_weights: bool = True,
    checks: Checks | None = None,
) -> Optimizers:
    """Distribute a model and its optimizers as the accelerator's config says. The model is the result's `backend`.

    `begin` is called once all have been accepted, before the model is changed.
    """
    link, checks = _link_of(model), checks or Checks()
    model_class, updater_class = _classes_for(accelerator)
    if link is None:
        refuse_wrapped(model)
    _refuse_frozen(model, link)
    # A replicated model can be distributed anew, which follows any change of its layers or wrapper.
    if link is not None and (link.backend.sharded or (link.backend.model is model and link.backend.is_unchanged())):
        return _for_another_trainer(link, updater_class, optimizers, loss_fn, master_weights, checks)
    is_known = link is not None and link.optimizers is not None and link.optimizers.are_for(optimizers)
    plan = OptimizerPlan(
        optimizers, ModelInfo(model), loss_fn, model_class.sharded, checks, may_have_lost_layers=is_known
    )
    gets_masters = _check_masters(accelerator, model, optimizers, master_weights)
    if link is not None:
        link.backend.retire()
    for optimizer in optimizers:
        fill_empty_state(optimizer)
    begin()
    if gets_masters := gets_masters and bool(masters.lacking(model)):
        masters.note_types(model)
        of_the_loss = set(loss_fn.modules()) - set(model.modules()) if isinstance(loss_fn, nn.Module) else set()
        unsharded = [module for module in of_the_loss if not submodules.owners_of(module)]
        masters.widen([*unsharded, *(() if model_class.makes_masters else model.modules())], optimizers)
    info = ModelInfo(model)
    plan.note_state(info)
    with plain_model.noting_additions(info):
        backend = model_class(accelerator, info)
        prepared = plan.build(backend, updater_class, came_later=False)
    if backend.sharded:
        submodules.mark(backend)
    if not backend.whole_weights and comm.world.size > 1:
        state_dicts.guard_state_dict(backend)
    backend.wants_masters = master_weights
    if gets_masters and not model_class.makes_masters:
        AutocastForward.install(uncompiled(model), backend.low_dtype, backend.device)
    if gets_masters:
        comm.announce(
            f"the model is stored in 16 bits; it gets float32 master weights, and computes in {backend.precision}"
        )
    vars(uncompiled(model))[_LINK] = submodules.Link(backend, prepared)
    return prepared


def _for_another_trainer(
    link: submodules.Link,
    updater_class: type[Updater],
    optimizers: Sequence[Optimizer],
    loss_fn: object,
    master_weights: bool,
    checks: Checks,
) -> Optimizers:
    """Prepare the optimizers of a model that an earlier trainer has distributed."""
    backend = link.backend
    backend.require_unchanged()
    if backend.has_masters and not master_weights:
        raise ConfigurationError("An earlier trainer gave the model master weights. Leave out master_weights=False.")
    backend.wants_masters = master_weights
    if link.optimizers is None or not link.optimizers.are_for(optimizers):
        plan = OptimizerPlan(optimizers, backend.info, loss_fn, backend.sharded, checks)
        with plain_model.noting_additions(backend.info):
            link.optimizers = plan.build(backend, updater_class, came_later=True)
    return link.optimizers


def _refuse_frozen(model: nn.Module, link: submodules.Link | None) -> None:
    is_frozen = link is not None and isinstance(link.backend, read_only.ReadOnlyModel)
    if is_frozen or any(isinstance(parameter, StandIn) for parameter in model.parameters()):
        raise ConfigurationError(
            "The model is one from disttrain.frozen or an EMA's teacher, or holds a sharded one. Keep that outside the "
            "model that trains, and call it from model_fn or loss_fn; or freeze a part with requires_grad_(False)."
        )


def freeze(accelerator: Accelerator, model: nn.Module, may_shard: bool, begin: Callable[[], None]) -> DistributedModel:
    """Place a model that only runs. It is sharded if the config shards weights. `begin` is as for `prepare`."""
    if isinstance(earlier := backend_of(model), read_only.ReadOnlyModel):
        return earlier
    if any(_link_of(module) for module in model.modules()) or submodules.owners_of(model):
        raise ConfigurationError(
            "A trainer has this model, or a part of it. For a reference model, pass a copy.deepcopy that was made "
            "before the trainer was created."
        )
    refuse_wrapped(model)
    begin()
    shard = may_shard and accelerator.num_processes > 1 and not _classes_for(accelerator)[0].whole_weights
    backend = read_only.FrozenModel(accelerator, ModelInfo(model), shard)
    if shard:
        submodules.mark(backend)
    vars(uncompiled(model))[_LINK] = submodules.Link(backend)
    return backend


def teacher_for(student: DistributedModel, shard: bool) -> read_only.EmaTeacher:
    """A frozen clone of a distributed model, which reads the weights that it is pointed to. All ranks call this."""
    backend = read_only.EmaTeacher(student, shard and student.sharded and comm.world.size > 1)
    if backend.lazy:
        submodules.mark(backend)
    vars(backend.model)[_LINK] = submodules.Link(backend)
    return backend


@contextmanager
def for_inference(backend: DistributedModel | submodules.SubmoduleRunner, shard: bool) -> Iterator[Runner]:
    """Let the ranks call the model's modules in any order and any number of times."""
    owners = backend.owners if isinstance(backend, submodules.SubmoduleRunner) else [backend]
    sharded = [owner for owner in owners if owner.sharded and not owner.whole_weights]
    with ExitStack() as stack:
        for owner in sharded:
            stack.enter_context(read_only.detached(owner, shard))
        yield read_only.DetachedRunner(backend.model, sharded[0]) if sharded else backend


def unprepared(
    accelerator: Accelerator, model: nn.Module, detaches: bool = False
) -> DistributedModel | submodules.SubmoduleRunner:
    """Distribute a model that no trainer has prepared, to evaluate it: a whole copy on each rank.

    A part of a sharded model, or a module that holds one, runs through that model's backend.
    `detaches` says that it will run inside `for_inference`, where any part can.
    """
    if owners := submodules.owners_of(model):
        if not detaches and not all(owner.runs_parts for owner in owners):
            submodules.refuse_shards(
                model, "Give the evaluator the trainer's model, and a model_transform or a model_fn for the rest."
            )
        return submodules.SubmoduleRunner(model, owners)
    refuse_wrapped(model)
    if any(parameter.is_meta for parameter in model.parameters()):
        raise ConfigurationError(ON_META_DEVICE)
    return Replicated(accelerator, ModelInfo(model))


def _classes_for(accelerator: Accelerator) -> tuple[type[DistributedModel], type[Updater]]:
    # These are imported on demand, since DeepSpeed is optional and FSDP is slow to import.
    if accelerator.distributed_type == DistributedType.DEEPSPEED:
        from disttrain.backends.zero.stages import Zero3, Zero12
        from disttrain.backends.zero.updater import Zero3Updater, ZeroUpdater

        return (Zero3, Zero3Updater) if accelerator.deepspeed_plugin.zero_stage == 3 else (Zero12, ZeroUpdater)
    if accelerator.distributed_type == DistributedType.FSDP:
        from disttrain.backends.fsdp.versions import Fsdp1, Fsdp2

        return (Fsdp2 if accelerator.is_fsdp2 else Fsdp1), Updater
    return (DataParallel if accelerator.num_processes > 1 else Replicated), Updater


def _check_masters(accelerator: Accelerator, model: nn.Module, optimizers: Sequence[Optimizer], wanted: bool) -> bool:
    """Whether the model is to get master weights."""
    kind = _classes_for(accelerator)[0]
    if not masters.lacking(model):
        return False
    if not wanted and not kind.can_decline_masters(accelerator):
        raise ConfigurationError(
            "master_weights is False, but ZeRO always keeps them, and so does FSDP under mixed precision. Leave it "
            "out, or use DDP or FSDP without mixed_precision."
        )
    if wanted and not _offloads(accelerator):
        masters.require_room(ModelInfo(model), optimizers, accelerator.device, comm.world.size if kind.sharded else 1)
    return wanted


def _offloads(accelerator: Accelerator) -> bool:
    if accelerator.distributed_type == DistributedType.DEEPSPEED:
        return bool(accelerator.deepspeed_plugin.hf_ds_config.is_offload())
    offload = (
        accelerator.state.fsdp_plugin.cpu_offload if accelerator.distributed_type == DistributedType.FSDP else None
    )
    return bool(getattr(offload, "offload_params", hasattr(offload, "pin_memory")))
