"""What a model holds, under plain names, noted before a backend rearranges it."""

import functools
import math
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from disttrain.backends.torch_compat import FSDP1_WRAPPED_MODULE
from disttrain.backends.zero.compat import whole_shape
from disttrain.compat import accelerate_internals, torch_internals
from disttrain.compat.torch_internals import power_iteration_vectors, uncompiled
from disttrain.errors import ConfigurationError, RankMismatchError
from disttrain.models.buffers import Buffers
from disttrain.runtime import comm

_WRAPPER = re.compile(rf"(?:^|(?<=\.))(?:_orig_mod|_checkpoint_wrapped_module|{FSDP1_WRAPPED_MODULE})(?:\.|$)")
_WRAPPERS = ("DistributedDataParallel", "DataParallel", "FullyShardedDataParallel", "FSDPModule", "DeepSpeedEngine")
# The attribute under which a model with master weights keeps the 16-bit types that its tensors had, by name.
STORED_TYPES = "_disttrain_stored_types"


@functools.lru_cache(maxsize=2**14)
def plain_name(name: str) -> str:
    return _WRAPPER.sub("", name).rstrip(".")


def compile_in_place(module: Any) -> nn.Module:
    """Remove torch.compile's wrappers, and keep their settings as `Module.compile` would."""
    inner: Any = uncompiled(module)
    if inner is not module:
        torch_internals.compile_like(inner, module)
    for name, child in inner.named_children():
        if (bare := compile_in_place(child)) is not child:
            inner.add_module(name, bare)
    return inner


class ModelInfo:
    """A model's modules, parameters and buffers by plain name, which is their name without any wrapper's part."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        # Where a buffer goes that was None. A backend sets its own.
        self.device = next((p.device for p in model.parameters()), torch.device("cpu"))
        self.modules = {plain_name(name): module for name, module in model.named_modules()}
        # A backend may change a module's class, and add to its parameters.
        self.classes = {path: type(module) for path, module in self.modules.items()}
        self.slots = {
            path: list(torch_internals.parameter_table(module).keys()) for path, module in self.modules.items()
        }
        parameters = self.parameters()
        # ZeRO-3 may have partitioned the model as it was built.
        self.shapes = {name: whole_shape(p) for name, p in parameters.items()}
        first_name = {id(p): name for name, p in parameters.items()}
        everything = {plain_name(n): first_name[id(p)] for n, p in model.named_parameters(remove_duplicate=False)}
        self.aliases = {name: first for name, first in everything.items() if name != first}
        paths = {plain_name(name): module for name, module in model.named_modules(remove_duplicate=False)}
        self.buffer_table = Buffers(paths.items())
        self._first_types = {name: tensor.dtype for name, tensor in (parameters | self.buffers()).items()}
        self._with_extra_state = {
            f"{path}._extra_state".lstrip("."): module
            for path, module in paths.items()
            if type(module).get_extra_state is not nn.Module.get_extra_state
        }
        # The ids of the forward hooks that a backend has put on the modules.
        self.backend_hooks: set[int] = set()
        # By module, the attributes that it has added.
        self.backend_attributes: dict[str, set[str]] = {}
        self._keys = [key for path, module in paths.items() for key in _keys_of(path, module)]
        # Such buffers stay in fp32, and cannot be mixed with weights that were cast to 16 bits.
        self.has_running_statistics = any(
            getattr(module, "track_running_stats", False) or power_iteration_vectors(module)
            for module in self.modules.values()
        )
        self.sparse = {
            everything.get(key := f"{name}.weight".lstrip("."), key)
            for name, module in self.modules.items()
            if isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.sparse
        }

    def parameters(self) -> dict[str, nn.Parameter]:
        return {plain_name(name): parameter for name, parameter in self.model.named_parameters()}

    @property
    def types_before_masters(self) -> dict[str, torch.dtype]:
        return dict(vars(uncompiled(self.model)).get(STORED_TYPES, {}))

    @property
    def stored_types(self) -> dict[str, torch.dtype]:
        """The type in which the script had each tensor, whatever a backend has made of it."""
        return self._first_types | self.types_before_masters

    def owner(self, name: str) -> tuple[nn.Module, str]:
        path, _, attribute = name.rpartition(".")
        return self.modules[path] if path in self.modules else self.model.get_submodule(path), attribute

    @property
    def state_keys(self) -> list[str]:
        """The keys of the model's state dict, in order, before any hook has changed them."""
        present = self.shapes.keys() | self.aliases.keys() | self.buffers().keys() | self._with_extra_state.keys()
        return [key for key in self._keys if key in present]

    def buffers(self) -> dict[str, Tensor]:
        """The buffers that belong in a state dict. Looked up anew, since a module may replace one."""
        return self.buffer_table.current()

    def copy_buffers(self) -> dict[str, Tensor | None]:
        return self.buffer_table.copy()

    def restore_buffers(self, copies: Mapping[str, Tensor | None]) -> None:
        if copies:
            self.buffer_table.restore(copies, self.device)

    def extra_state(self) -> dict[str, Any]:
        return {key: module.get_extra_state() for key, module in self._with_extra_state.items()}

    def load_extra_state(self, state: dict[str, Any]) -> None:
        for key, module in self._with_extra_state.items():
            module.set_extra_state(state[key])

    def largest(self) -> int:
        return max(map(math.prod, self.shapes.values()), default=0)

    def require_same_on_all_ranks(self) -> None:
        local = {
            name: f"{list(self.shapes[name])} {p.dtype}{'' if p.requires_grad else ' frozen'}"
            for name, p in self.parameters().items()
        }
        local |= {name: f"{list(buffer.shape)} {buffer.dtype}" for name, buffer in self.buffers().items()}
        models = comm.gather_objects("compare the models", local)
        for name in dict.fromkeys(name for model in models for name in model):
            found = [model.get(name, "missing") for model in models]
            if len(set(found)) > 1:
                raise RankMismatchError(
                    f"The ranks built different models. For {name}, {comm.describe_ranks(found)}. "
                    "Build the same model on every rank."
                )


def _keys_of(path: str, module: nn.Module) -> list[str]:
    names = [
        *torch_internals.parameter_table(module).keys(),
        *torch_internals.buffer_table(module).keys(),
        torch_internals.EXTRA_STATE,
    ]
    return [f"{path}.{name}".lstrip(".") for name in names]


def refuse_wrapped(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise ConfigurationError(f"model must be a torch.nn.Module, but is a {type(model).__name__}.")
    for module in model.modules():
        wrapper = next((kind.__name__ for kind in type(module).__mro__ if kind.__name__ in _WRAPPERS), None)
        if wrapper or accelerate_internals.is_prepared(module):
            raise ConfigurationError(
                f"The model is already wrapped by {wrapper or 'Accelerator.prepare'}. Pass the plain model: "
                "disttrain distributes it as the config file says."
            )
    if any(isinstance(parameter, nn.parameter.UninitializedParameter) for parameter in model.parameters()):
        raise ConfigurationError("The model has lazy parameters without a shape. Run one batch through it first.")
