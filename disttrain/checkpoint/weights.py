"""Reads a model's weights from a checkpoint, for a resume, `load_weights`, `weights=` and the exports."""

import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from disttrain import backends
from disttrain.backends import state_dicts, submodules
from disttrain.backends.model_info import ModelInfo, refuse_wrapped
from disttrain.checkpoint import frozen_checksums
from disttrain.checkpoint.reading import Stored, find, open_checkpoint
from disttrain.checkpoint.source import TensorSource
from disttrain.errors import CheckpointError, ConfigurationError
from disttrain.models.buffers import is_sparse
from disttrain.paths import location
from disttrain.runtime import comm, private_names
from disttrain.shards import Shard, whole_shard


class SavedWeights(TensorSource):
    """The dense parameters and buffers of a checkpoint's model, by name.

    Args:
        stored: The checkpoint.
        ema: As for `load_weights`.
        with_aliases: Offer a tied weight under each of its names, not only under the first.
    """

    def __init__(self, stored: Stored, ema: bool | str = False, with_aliases: bool = False) -> None:
        if "model" not in stored.state:
            raise CheckpointError(f"{stored.path} was saved by a plain Engine, and holds no model.")
        self.name, self._stored = str(stored.path), stored
        # What `model_state.describe` gave.
        self.described: dict[str, Any] = stored.state["model"]
        tensors = stored.tensors
        keys = {key.removeprefix("model/"): key for key in tensors.shapes if key.startswith("model/")}
        if (average := average_named(ema)) is not None:
            if average not in stored.state["objects"]:
                raise CheckpointError(
                    f"{stored.path} holds no average named {average!r}. Attach an EMAHandler when training."
                )
            keys |= {name: key for name in keys if (key := f"objects/{average}/{name}") in tensors.shapes}
        if with_aliases:
            keys |= {alias: keys[name] for alias, name in self.described["aliases"].items() if name in keys}
        self._keys = keys
        self.shapes = {name: tensors.shapes[key] for name, key in keys.items()}
        self.dtypes = {name: tensors.dtypes[key] for name, key in keys.items()}

    def read_into(self, shards: Mapping[str, Shard]) -> None:
        self._stored.tensors.read_into({self._keys[name]: shard for name, shard in shards.items()})

    def are_equal(self, key: str, other: str) -> bool:
        return self._keys[key] == self._keys[other] or super().are_equal(key, other)

    def _sparse_buffers(self) -> dict[str, Tensor]:
        return {
            name: torch.sparse_coo_tensor(parts["indices"], parts["values"], parts["shape"], check_invariants=True)
            for name, parts in self.described.get("sparse", {}).items()
        }

    def require_same_model(self, info: ModelInfo) -> None:
        described = self.described
        others = described.get("sparse", {}) | frozen_checksums.stored_in(described)
        theirs = self.shapes | {name: tuple(entry["shape"]) for name, entry in others.items()}
        # A module may resize a buffer as it trains, or fill one that was None. Older checkpoints lack those that a hook
        # keeps out of the state dict.
        slots = info.buffer_table.slots
        needed = set() if state_dicts.saves_in_its_own_way(info) else info.buffer_table.at_first
        ours = info.shapes | {name: theirs.get(name, ()) for name in slots if name in theirs or name in needed}
        faults = [f"it lacks {name}" for name in ours if name not in theirs]
        faults += [f"the model lacks {name}" for name in theirs if name not in ours]
        faults += [
            f"{name} is {list(theirs[name])} there but {list(shape)} here"
            for name, shape in ours.items()
            if theirs.get(name, shape) != shape
        ]
        same_extra_state = described["extra"].keys() == info.extra_state().keys()
        if not faults and (described["aliases"] != info.aliases or not same_extra_state):
            faults = ["it ties other weights, or has other extra state"]
        if faults:
            more = f"; and {len(faults) - 3} more" if len(faults) > 3 else ""
            raise CheckpointError(
                f"{self.name} is another model's checkpoint: {'; '.join(faults[:3])}{more}. Build the model that was "
                "saved, or choose another folder."
            )

    def restore(self, info: ModelInfo, weights: list[Shard]) -> None:
        """Load everything into the model that was saved, of which this rank holds `weights`."""
        frozen = frozen_checksums.stored_in(self.described)
        self.read_into({shard.spec.name: shard for shard in weights if shard.spec.name not in frozen})
        dense = self.read_whole(name for name in info.buffer_table.slots if name in self.shapes)
        info.restore_buffers(dense | self._sparse_buffers())
        info.load_extra_state(self.described["extra"])
        custom = self.described.get("custom", {})
        if custom.get("values") and state_dicts.loads_in_its_own_way(info):
            # The hooks made their entries for the weights themselves, not for an average.
            tensors = SavedWeights(self._stored).read_whole(self.shapes) | self._sparse_buffers()
            entries = custom["values"] | {key: tensors[name] for key, name in custom["sources"].items()}
            state_dicts.run_load_hooks(info, tensors, {key: entries[key] for key in custom["keys"]})

    def restore_extras(self, info: ModelInfo) -> None:
        """Load the sparse buffers and the extra state where they fit, since `weights=` may load another model."""
        slots, extra = info.buffer_table.slots, self.described["extra"]
        info.restore_buffers({name: buffer for name, buffer in self._sparse_buffers().items() if name in slots})
        if extra.keys() >= info.extra_state().keys():
            info.load_extra_state(extra)


@private_names.explained()
def load_weights(model: nn.Module, checkpoint: str | os.PathLike[str], *, ema: bool | str = False) -> None:
    """Load a checkpoint's weights and buffers, and nothing else. All ranks call this.

    Args:
        model: A plain model, or one that a trainer has distributed.
        checkpoint: A checkpoint, or a folder of them, for its newest.
        ema: True, or the name given to `EMAHandler.attach`, takes the averaged weights.

    Example:
        Checkpoint("runs/pretraining/checkpoints").attach(trainer)
        trainer.run(train_loader)
        load_weights(model, "runs/pretraining/checkpoints")
    """
    if not isinstance(model, nn.Module):
        raise ConfigurationError(f"load_weights takes the model first, but got a {type(model).__name__}.")
    path = location("checkpoint", checkpoint)
    backend = backends.backend_of(model)
    if backend is None:
        submodules.refuse_shards(model, "Load the weights before creating the trainer, or into the trainer's model.")
        refuse_wrapped(model)
    else:
        backend.reshard()
    info = ModelInfo(model) if backend is None else backend.info
    stored = open_checkpoint(find(path), torch.device("cpu") if backend is None else backend.device)
    with stored.loading():
        saved = SavedWeights(stored, ema)
        saved.require_same_model(info)
        whole = (whole_shard(p, name, comm.world.rank == 0) for name, p in info.parameters().items())
        weights = backend.weights() if backend else list(whole)
        if any(shard.data is not None and shard.data.is_meta for shard in weights):
            raise CheckpointError("The model is on the meta device. Pass the checkpoint to the trainer as weights=.")
    frozen_checksums.require_same(saved.name, saved.described, weights)
    with stored.loading():
        saved.restore(info, weights)
    if backend is not None:
        backend.weights_changed()
        backend.loaded_update = stored.state["engine"]["iteration"]
    comm.announce(f"loaded the {kind_of_weights(ema)} of {stored.path}")


def names_behind(state: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """For each entry of a state dict that is one of the dense `tensors` unchanged, return that tensor's name."""

    def identities(values: Mapping[str, Any]) -> dict[str, tuple[Any, ...]]:
        # A tensor and its `detach()` have the same storage object, also on the meta device.
        return {
            key: (value.untyped_storage(), value.storage_offset(), value.shape, value.stride(), value.dtype)
            for key, value in values.items()
            if isinstance(value, Tensor) and not is_sparse(value)
        }

    names = {identity: name for name, identity in identities(tensors).items()}
    return {key: names[identity] for key, identity in identities(state).items() if identity in names}


def kind_of_weights(ema: bool | str) -> str:
    return "averaged weights" if ema else "weights"


def average_named(ema: bool | str) -> str | None:
    if isinstance(ema, str):
        return ema
    return "ema" if ema else None
