"""A model that is only run, such as a teacher. It needs no gradients, so no backend's wrapper either."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from disttrain.backends.model import DistributedModel
from disttrain.backends.model_info import ModelInfo
from disttrain.models.buffers import copy_from_first_rank
from disttrain.models.memory import reserve
from disttrain.models.stateful_layers import has_max_norm
from disttrain.shards import Shard, ShardSpec, copy_part
from disttrain.shards.lazy import LazyWeights


def worth_sharding(info: ModelInfo, dtypes: Mapping[str, torch.dtype]) -> dict[str, Tensor]:
    """The outlines of the matrices, but for those that their layer writes to or flattens. Vectors stay whole."""

    def can_be_sharded(name: str) -> bool:
        owner = info.owner(name)[0]
        return not isinstance(owner, (nn.RNNBase, torch.jit.ScriptModule)) and not has_max_norm(owner)

    outlines = {name: torch.empty(shape, dtype=dtypes[name], device="meta") for name, shape in info.shapes.items()}
    return {
        name: found for name, found in outlines.items() if found.ndim > 1 and found.numel() and can_be_sharded(name)
    }


class Frozen(DistributedModel):
    """With `shards`, each rank keeps a part of the matrices, and the modules hold stand-ins for them."""

    name = "disttrain.frozen"
    runs_parts = True

    def __init__(self, accelerator: Accelerator, info: ModelInfo, shards: bool) -> None:
        super().__init__(accelerator, info)
        self.model.requires_grad_(False)
        dtypes = {name: parameter.dtype for name, parameter in self.parameters.items()}
        self._outlines = worth_sharding(info, dtypes) if shards else {}
        self._lazy = LazyWeights(self._outlines, self.device)
        for module in self.model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(self.device))
        self._copy_from_first_rank(list(self.model.buffers()))
        self.specs = {}
        for name in list(self.parameters):
            self._spec(name)
        for alias, name in info.aliases.items():
            setattr(*info.owner(alias), self.parameters[name])
        info.buffer_table.adopt()
        self._stay_frozen()

    def _stay_frozen(self) -> None:
        self.module = self.model.eval()
        # A loss or a model that holds this one would put it back in training mode.
        self.model.train = functools.partial(_stay_in_eval_mode, self.model)  # type: ignore[method-assign]
        if self._outlines:
            self.model.register_forward_hook(_Freeing(self._lazy), always_call=True)

    def _spec(self, name: str) -> None:
        """One parameter at a time, so that the device never holds the whole model."""
        parameter, shape = self.parameters[name], self.info.shapes[name]
        if hasattr(parameter, "ds_id"):
            from disttrain.backends.zero.stages import whole_copy_of

            parameter = nn.Parameter(whole_copy_of(parameter), requires_grad=False)
        if name in self._outlines:
            shard = self._lazy.shard(name)
            if name not in self._unfilled:
                whole = parameter.detach().to(self.device, copy=True)
                self._copy_from_first_rank([whole])
                copy_part(whole, shard)
            self.specs[name], parameter = shard.spec, self._lazy.stand_in(name)  # type: ignore[assignment]
        else:
            if name in self._unfilled:
                reserve(parameter, self.device)
            else:
                parameter.data = parameter.data.to(self.device)
                self._copy_from_first_rank([parameter])
            self.specs[name] = ShardSpec(name, shape, 0, parameter.numel(), self.accelerator.is_main_process)
        if parameter is not self.parameters[name]:
            self.parameters[name] = parameter
            setattr(*self.info.owner(name), parameter)

    def _copy_from_first_rank(self, tensors: list[Tensor]) -> None:
        if self.accelerator.num_processes > 1:
            copy_from_first_rank(tensors, self.device)

    def weights(self, names: Iterable[str] | None = None) -> list[Shard]:
        return [
            self._lazy.shard(name)
            if name in self._outlines
            else Shard(self.specs[name], self.parameters[name].detach())
            for name in (self.parameters if names is None else names)
        ]

    def reshard(self) -> None:
        self._lazy.free()


class _Freeing:
    """A forward hook. A copy of the model shares the shards, and so this too."""

    def __init__(self, weights: LazyWeights) -> None:
        self._weights = weights

    def __call__(self, *_: Any) -> None:
        self._weights.free()

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Freeing":
        return self


def _stay_in_eval_mode(model: nn.Module, mode: bool = True) -> nn.Module:
    return type(model).train(model, False)
