"""Modules that are a part of a sharded model, or that hold one."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, nn

from disttrain.backends.model import DistributedModel, ModelFn
from disttrain.backends.prepared import is_dtensor
from disttrain.backends.updaters import Optimizers
from disttrain.errors import ConfigurationError
from disttrain.models.buffers import copy_from_first_rank
from disttrain.runtime import comm

_MARK = "_disttrain_part"
_WHOLE = (
    "Call trainer.full_state_dict() on all ranks and save rank 0's result, or use "
    "disttrain.checkpoint.export_weights or a Checkpoint."
)


class Link:
    """Ties a module to its backend, for as long as the module lives. A copy of the module is tied to none."""

    def __init__(self, backend: DistributedModel, updaters: Optimizers | None = None) -> None:
        self.backend = backend
        # These are the updaters of the model's newest trainer.
        self.updaters = updaters

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return tuple, ()


def mark(backend: DistributedModel) -> None:
    """Let each module that holds parameters of a sharded model lead to its backend."""
    for name in [*backend.parameters, *backend.info.aliases]:
        vars(backend.info.owner(name)[0])[_MARK] = Link(backend)


def guard_state_dict(backend: DistributedModel) -> None:
    """`torch.save(model.state_dict())` would write one rank's shards, which pass for the model."""
    sizes: dict[nn.Module, dict[str, int]] = {}
    for name in [*backend.parameters, *backend.info.aliases]:
        module, attribute = backend.info.owner(name)
        sizes.setdefault(module, {})[attribute] = backend.specs[backend.info.aliases.get(name, name)].numel
    for module, of_module in sizes.items():
        module.register_state_dict_post_hook(functools.partial(_keep_shards_out_of_pickles, of_module))
    backend.model.register_load_state_dict_pre_hook(_refuse_other_ranks_shards)


def _keep_shards_out_of_pickles(
    sizes: dict[str, int], _: nn.Module, state: dict[str, Any], prefix: str, *__: Any
) -> None:
    for attribute, size in sizes.items():
        entry = state.get(prefix + attribute)
        if (
            isinstance(entry, Tensor)
            and not isinstance(entry, nn.Parameter)
            and (is_dtensor(entry) or entry.numel() != size)
        ):
            entry.__reduce_ex__ = _refuse_to_pickle  # type: ignore[method-assign]


def _refuse_to_pickle(protocol: int) -> None:
    raise ConfigurationError(
        f"model.state_dict() holds only this rank's shards, so this file would not hold the model. {_WHOLE}"
    )


def _refuse_other_ranks_shards(_: nn.Module, state: dict[str, Any], *__: Any) -> None:
    meshes = [value.device_mesh for value in state.values() if is_dtensor(value)]
    if not meshes:
        return
    # A pickled mesh keeps the coordinate of the rank that saved it.
    coordinate = meshes[0].get_coordinate()
    if any(comm.gather_objects("load a state dict", int(meshes[0].mesh[tuple(coordinate)]) != comm.world.rank)):
        raise ConfigurationError(f"This state dict holds one rank's shards, and not the model. {_WHOLE}")


def owners_of(model: nn.Module) -> list[DistributedModel]:
    """The sharded backends that hold some of the model's parameters."""
    links = (vars(module).get(_MARK) for module in model.modules())
    return list(dict.fromkeys(link.backend for link in links if isinstance(link, Link)))


def own_parameters(model: nn.Module) -> list[nn.Parameter]:
    """Those that belong to no sharded model."""
    free = (module for module in model.modules() if not isinstance(vars(module).get(_MARK), Link))
    found = (parameter for module in free for parameter in module.parameters(recurse=False))
    # Private: FSDP1's mark on the flat parameter that it adds to a unit.
    return list({id(p): p for p in found if not getattr(p, "_is_flat_param", False)}.values())


def refuse_shards(model: nn.Module, fix: str) -> None:
    """Refuse a model whose parameters are shards of another, and would be taken for the whole."""
    for owner in owners_of(model):
        if not owner.whole_weights:
            raise ConfigurationError(
                f"This {type(model).__name__} is a part of a model that {owner.name} has sharded, or holds one, so "
                f"its weights are not whole on any rank. {fix}"
            )


class SubmoduleRunner:
    """Evaluates such a module through the backend that owns its parameters."""

    def __init__(self, model: nn.Module, owners: list[DistributedModel]) -> None:
        self.model, self.owners = model, owners
        self.device, self.low_dtype = owners[0].device, owners[0].low_dtype
        owned = {id(module) for owner in owners for module in owner.model.modules()}
        for module in model.modules():
            if id(module) not in owned:
                # Private: `to` would also move the children, which their backend has placed.
                module._apply(lambda tensor: tensor.to(self.device), recurse=False)
        if comm.world.size > 1:
            copy_from_first_rank(list(own_parameters(model)), self.device)

    def own_modules(self) -> dict[str, nn.Module]:
        wrappers = {m for owner in self.owners for m in set(owner.model.modules()) - set(owner.own_modules().values())}
        return {name: module for name, module in self.model.named_modules() if module not in wrappers}

    def computing_metrics(self) -> AbstractContextManager[Any]:
        return self.owners[0].computing_metrics()

    def forward(self, model_fn: ModelFn, x: Any) -> Any:
        call: Callable[[Any], Any] = functools.partial(model_fn, self.model)
        for owner in self.owners:
            call = functools.partial(owner.forward, _as_model_fn(call))
        return call(x)

    def reshard(self) -> None:
        for owner in self.owners:
            owner.reshard()


def _as_model_fn(call: Callable[[Any], Any]) -> ModelFn:
    return lambda model, x: call(x)
