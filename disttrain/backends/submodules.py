"""Modules that are a part of a sharded model, or that hold one."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from torch import nn

from disttrain.backends import torch_compat
from disttrain.backends.model import DistributedModel, ModelFn
from disttrain.backends.optimizers import Optimizers
from disttrain.compat import torch_internals
from disttrain.errors import ConfigurationError
from disttrain.models.tensors import copy_from_first_rank
from disttrain.runtime import comm

_MARK = "_disttrain_part"


class Link:
    """Ties a module to its backend, for as long as the module lives. A copy of the module is tied to none."""

    def __init__(self, backend: DistributedModel, optimizers: Optimizers | None = None) -> None:
        self.backend = backend
        # Those of the model's newest trainer.
        self.optimizers = optimizers

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return tuple, ()


def mark(backend: DistributedModel) -> None:
    """Let each module that holds parameters of a sharded model lead to its backend."""
    for name in [*backend.parameters, *backend.info.aliases]:
        vars(backend.info.owner(name)[0])[_MARK] = Link(backend)


def owners_of(model: nn.Module) -> list[DistributedModel]:
    """The sharded backends that hold some of the model's parameters."""
    links = (vars(module).get(_MARK) for module in model.modules())
    return list(dict.fromkeys(link.backend for link in links if isinstance(link, Link)))


def own_parameters(model: nn.Module) -> list[nn.Parameter]:
    """The parameters that belong to no sharded model."""
    free = (module for module in model.modules() if not isinstance(vars(module).get(_MARK), Link))
    found = (parameter for module in free for parameter in module.parameters(recurse=False))
    return list({id(p): p for p in found if not torch_compat.is_flat_parameter(p)}.values())


def refuse_shards(model: nn.Module, fix: str) -> None:
    """Refuse a model whose parameters are shards of another, and would be taken for the whole."""
    for owner in owners_of(model):
        if not owner.whole_weights:
            raise ConfigurationError(
                f"This {type(model).__name__} is a part of a model that {owner.name} has sharded, or holds one, so "
                f"its weights are not whole on any rank. {fix}"
            )


class SubmoduleRunner:
    """Evaluates a part of a sharded model, or a module around it, through the backend that owns its parameters."""

    def __init__(self, model: nn.Module, owners: list[DistributedModel]) -> None:
        self.model, self.owners = model, owners
        self.device, self.low_dtype = owners[0].device, owners[0].low_dtype
        owned = {id(module) for owner in owners for module in owner.model.modules()}
        for module in model.modules():
            if id(module) not in owned:
                # `to` would also move the children, which their backend has placed.
                torch_internals.convert_tensors(module, lambda tensor: tensor.to(self.device), recurse=False)
        if comm.world.size > 1:
            copy_from_first_rank(list(own_parameters(model)), self.device)

    def own_modules(self) -> dict[str, nn.Module]:
        wrappers = {m for owner in self.owners for m in set(owner.model.modules()) - set(owner.own_modules().values())}
        return {name: module for name, module in self.model.named_modules() if module not in wrappers}

    def computing_metrics(self) -> AbstractContextManager[Any]:
        return self.owners[0].computing_metrics()

    @contextmanager
    def keeping_weights(self) -> Iterator[None]:
        with ExitStack() as stack:
            for owner in self.owners:
                stack.enter_context(owner.keeping_weights())
            yield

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
