"""Runs a sharded model without its backend, whose collectives need every rank to call the same modules."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from disttrain.backends import state_dicts
from disttrain.backends.frozen import worth_sharding
from disttrain.backends.model import DistributedModel, ModelFn
from disttrain.backends.model_info import ModelInfo, uncompiled
from disttrain.backends.precision import AutocastForward, run_in
from disttrain.shards import copy_part
from disttrain.shards.lazy import LazyWeights

# Private: a module's tables of hooks, and the attributes that FSDP and torch.compile put on it.
_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
_SWITCHED_OFF = {"_is_fsdp_managed_module": False, "_compiled_call_impl": None}


@contextmanager
def noting_hooks(info: ModelInfo) -> Iterator[None]:
    """Around the distribution of a model: the hooks and attributes that appear meanwhile are the backend's."""

    def hooks() -> set[int]:
        modules = (module for module in info.modules.values() if not isinstance(module, torch.jit.ScriptModule))
        return {key for module in modules for table in _HOOKS for key in getattr(module, table)}

    before, attributes = hooks(), {path: set(vars(module)) for path, module in info.modules.items()}
    yield
    info.backend_hooks |= hooks() - before
    for path, module in info.modules.items():
        info.backend_attributes.setdefault(path, set()).update(vars(module).keys() - attributes[path])


class Detached:
    """What an evaluator needs of a backend, for a model inside `detached`."""

    def __init__(self, model: nn.Module, backend: DistributedModel) -> None:
        self.model, self.device, self.low_dtype = uncompiled(model), backend.device, backend.low_dtype

    def forward(self, model_fn: ModelFn, x: Any) -> Any:
        if self.low_dtype is None:
            return model_fn(self.model, x)
        return run_in(self.low_dtype, self.device, model_fn, self.model, x)


@contextmanager
def detached(backend: DistributedModel, shards: bool) -> Iterator[None]:
    """The plain model holds a copy of the master weights meanwhile: in shards of our own, or whole. All ranks enter."""
    info = backend.info
    backend.reshard()
    outlines = worth_sharding(info, {name: backend.master_dtype(name) for name in info.shapes})
    lazy = LazyWeights(outlines if shards else {}, backend.device)
    weights: dict[str, Tensor] = {}
    for name in info.shapes:
        weights[name] = backend.gather(backend.weights([name])[0])
        if shards and name in outlines:
            copy_part(weights[name], lazy.shard(name))
            weights[name] = lazy.stand_in(name)
    # ZeRO casts running statistics to the 16 bits of its weights.
    for name, buffer in info.buffers().items():
        if info.has_running_statistics and buffer.dtype == backend.low_dtype:
            weights[name] = buffer.float()
    with state_dicts.holding(info, weights, trainable=False), ExitStack() as undo:
        for module in info.modules.values():
            attributes = vars(module)
            changes: dict[str, Any] = {key: value for key, value in _SWITCHED_OFF.items() if key in attributes}
            for table in _HOOKS:
                kept = ((key, hook) for key, hook in attributes[table].items() if key not in info.backend_hooks)
                changes[table] = OrderedDict(kept)
            if isinstance(forward := attributes.get("forward"), AutocastForward):
                changes["forward"] = forward.__wrapped__
            undo.callback(attributes.update, {key: attributes[key] for key in changes})
            attributes.update(changes)
        yield
        lazy.free()
