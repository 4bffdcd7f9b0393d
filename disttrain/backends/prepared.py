"""The state of a model or an optimizer that the script has prepared itself, as for a plain Engine.

Under FSDP2 it is made of DTensors, which any layout can read back. FSDP1's optimizer and all of ZeRO hold flat
pieces that fit only their own rank.
"""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.optim import Optimizer

from disttrain.backends import torch_compat
from disttrain.backends.zero import compat as zero_compat
from disttrain.errors import CheckpointError
from disttrain.runtime import comm
from disttrain.shards import Shard, ShardSpec


def is_dtensor(value: Any) -> bool:
    # The module is slow to import, and no DTensor exists without it.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def plain_number(value: Any) -> Any:
    """Call on all ranks. A DTensor without dimensions, such as a maximum, becomes a plain tensor."""
    return value.full_tensor() if is_dtensor(value) and value.ndim == 0 else value


def shard_of(name: str, tensor: Any) -> Shard | None:
    """A view of this rank's rows of a DTensor. None if it is not cut into rows, or not whole."""
    mesh, shape = tensor.device_mesh, tuple(tensor.shape)
    cuts = [axis for axis, placement in enumerate(tensor.placements) if not placement.is_replicate()]
    if mesh.size() != comm.world.size or len(cuts) > 1 or not all(tensor.placements[a].is_shard(0) for a in cuts):
        return None
    local, position = tensor.detach().to_local(), mesh.get_coordinate()
    first_row = sum(min(shape[0], math.ceil(shape[0] / mesh.size(axis)) * position[axis]) for axis in cuts)
    owned = not any(index for axis, index in enumerate(position) if axis not in cuts)
    if not tensor.numel():
        owned = comm.world.rank == 0
    return Shard(ShardSpec(name, shape, first_row * math.prod(shape[1:]), local.numel(), owned), local)


def distribute_like(whole: Tensor, template: Any) -> Tensor:
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole, template.device_mesh, template.placements, src_data_rank=None)


@dataclass
class RankState:
    """State that differs by rank. All ranks call both functions."""

    # Only a run with the same description can load it.
    layout: str
    capture: Callable[[], Any]
    restore: Callable[[Any], Any]


def rank_state(found: Any, accelerator: Accelerator | None) -> RankState | None:
    """The state of `found`, or None if its `state_dict()` holds all of it. `accelerator` may have prepared it."""
    if (engine := _zero_engine_of(found, accelerator)) is not None:
        layout = f"DeepSpeed ZeRO-{engine.zero_optimization_stage()} on {comm.world.size} ranks"
        part = _ZeroOptimizer(engine) if isinstance(found, Optimizer) else _ZeroModel(engine)
        return RankState(layout, part.capture, part.restore)
    if not any(map(torch_compat.is_flattened, _parameters_of(found))):
        return None
    if isinstance(found, Optimizer):
        return RankState(f"FSDP1 on {comm.world.size} ranks", found.state_dict, found.load_state_dict)
    from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType

    units = FullyShardedDataParallel.fsdp_modules(found, root_only=True)
    inside = {id(parameter) for unit in units for parameter in unit.parameters()}
    if any(torch_compat.is_flattened(p) and id(p) not in inside for p in found.parameters()):
        raise CheckpointError(
            f"FSDP1 has left only pieces of the weights in this {type(found).__name__}. Put the module that "
            "accelerator.prepare returned in to_save."
        )
    for unit in units:
        settings: Any = FullyShardedDataParallel.get_state_dict_type(unit)
        if settings.state_dict_type != StateDictType.FULL_STATE_DICT:
            raise CheckpointError("to_save needs FSDP1's default FULL_STATE_DICT. Do not call set_state_dict_type.")
    return None


def weights_were_loaded(found: Any, accelerator: Accelerator | None) -> None:
    """Copy what a plain `load_state_dict` wrote into ZeRO's master weights, or the next step would undo it."""
    if (engine := _zero_engine_of(found, accelerator)) is not None:
        zero_compat.partitions_of(engine).refresh_masters()


def loads_whole_weights(found: Any, accelerator: Accelerator | None) -> bool:
    engine = _zero_engine_of(found, accelerator)
    return isinstance(found, nn.Module) and (engine is None or engine.zero_optimization_stage() < 3)


def _parameters_of(found: Any) -> list[Tensor]:
    if isinstance(found, Optimizer):
        return [parameter for group in found.param_groups for parameter in group["params"]]
    return list(found.parameters()) if isinstance(found, nn.Module) else []


def _zero_engine_of(found: Any, accelerator: Accelerator | None) -> Any:
    wrapped = getattr(accelerator, "deepspeed_engine_wrapped", None)
    engine = found if type(found).__name__ == "DeepSpeedEngine" else wrapped and wrapped.engine
    if engine is None or not engine.zero_optimization_stage():
        return None
    if isinstance(found, Optimizer):
        steps_it = engine.optimizer is getattr(found, "optimizer", None) or found is engine.client_optimizer
        return engine if steps_it else None
    held = set(map(id, engine.parameters()))
    return engine if any(id(parameter) in held for parameter in _parameters_of(found)) else None


class _ZeroModel:
    """This rank's weights, buffers and master weights."""

    def __init__(self, engine: Any) -> None:
        self._engine, self._partitions = engine, zero_compat.partitions_of(engine)

    def _tensors(self) -> dict[str, Tensor]:
        model = self._engine.module
        if isinstance(self._partitions, zero_compat.Partitions12):
            # The trained weights follow from the masters.
            weights = {name: p for name, p in model.named_parameters() if not self._partitions.is_stepped(p)}
        else:
            self._engine.empty_partition_cache()
            weights = {name: zero_compat.slice_of(parameter) for name, parameter in model.named_parameters()}
        masters = {f"master {index}": master for index, master in enumerate(self._partitions.masters())}
        return {name: tensor.detach() for name, tensor in (weights | dict(model.named_buffers()) | masters).items()}

    def capture(self) -> dict[str, Any]:
        names = [name for name, _ in self._engine.module.named_parameters()]
        return {"names": names, "tensors": self._tensors()}

    def restore(self, state: dict[str, Any]) -> None:
        own = self.capture()
        with comm.failing_together("load the model", CheckpointError):
            shapes = [{name: tensor.shape for name, tensor in part["tensors"].items()} for part in (own, state)]
            if own["names"] != state["names"] or shapes[0] != shapes[1]:
                raise CheckpointError("The checkpoint holds another model. Build the model that was saved.")
        for name, tensor in own["tensors"].items():
            tensor.copy_(state["tensors"][name])
        if isinstance(self._partitions, zero_compat.Partitions12):
            self._partitions.copy_masters_to_model()


class _ZeroOptimizer:
    """This rank's optimizer state. DeepSpeed's own state dict holds pickled objects."""

    def __init__(self, engine: Any) -> None:
        self._partitions = zero_compat.partitions_of(engine)

    def capture(self) -> dict[str, Any]:
        inner = self._partitions.optimizer
        return {
            "class": type(inner).__name__,
            "state": [dict(inner.state.get(master, {})) for master in self._partitions.masters()],
            "shared": {key: value for key, value in inner.state.items() if not isinstance(key, Tensor)},
            "groups": [{key: value for key, value in group.items() if key != "params"} for group in inner.param_groups],
            "loss_scaler": {
                k: v for k, v in self._partitions.scaler_attributes.items() if not isinstance(v, torch.dtype)
            },
        }

    def restore(self, state: dict[str, Any]) -> None:
        inner = self._partitions.optimizer
        if state["class"] != type(inner).__name__ or len(state["groups"]) != len(inner.param_groups):
            raise CheckpointError("The checkpoint holds another optimizer. Build the optimizer that was saved.")
        inner.state.clear()
        inner.state.update(zip(self._partitions.masters(), state["state"], strict=True))
        inner.state.update(state["shared"])
        for group, settings in zip(inner.param_groups, state["groups"], strict=True):
            group.update(settings)
        self._partitions.scaler_attributes.update(state["loss_scaler"])
