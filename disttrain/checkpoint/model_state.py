"""A model's part of a checkpoint: weights, buffers, and what a state dict needs beside them."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from disttrain.backends import DistributedModel, state_dicts
from disttrain.backends.model_info import ModelInfo
from disttrain.checkpoint import custom_keys, frozen_checksums, pretrained, serialization
from disttrain.checkpoint.part import Contents, Part
from disttrain.checkpoint.reading import Stored
from disttrain.errors import CheckpointError
from disttrain.models.buffers import is_sparse
from disttrain.runtime import comm
from disttrain.shards import Shard, whole_shard

_16_BITS = (torch.bfloat16, torch.float16)


class ModelPart(Part):
    """The weights and buffers, what was frozen or put in eval mode during the run, and the loss scale."""

    def __init__(self, backend: DistributedModel) -> None:
        self._backend = backend
        self._trainable_at_first = self._trainable()
        # The frozen weights as the script made them, if a checkpoint is to leave those out.
        self._body: dict[str, frozen_checksums.Checksums] | None = None

    def leave_out_frozen(self, wanted: bool) -> None:
        """All ranks call this when a run starts, before any resume."""
        if not wanted:
            self._body = None
        elif state_dicts.loads_in_its_own_way(self._backend.info) and self._adds_entries():
            raise CheckpointError(
                "The model's hooks add entries to its state dict and read them back, perhaps with its frozen weights. "
                "Leave only_trainable out."
            )
        elif self._body is None:
            self._body = self._checksums([name for name, trainable in self._trainable().items() if not trainable])

    def _adds_entries(self) -> bool:
        described = _capture(self._backend)[0].get("custom", {})
        return comm.broadcast_object("look at the state dict's entries", bool(described.get("values")))

    def _checksums(self, names: Iterable[str], with_roundings: bool = True) -> dict[str, frozen_checksums.Checksums]:
        self._backend.reshard()
        return frozen_checksums.checksums_of(self._backend.weights(names), with_roundings)

    def _unchanged_body(self) -> dict[str, dict[str, Any]]:
        """A weight that has been unfrozen or edited since is saved like any other."""
        body, shapes = self._body or {}, self._backend.info.shapes
        now = self._checksums([name for name in body if not self._backend.parameters[name].requires_grad], False)
        unchanged = (name for name, checksums in now.items() if checksums.items() <= body[name].items())
        return {name: {"shape": list(shapes[name]), "checksums": body[name]} for name in unchanged}

    def _describe_folder(self) -> dict[str, Any] | None:
        """What an export needs, so that it needs no model. A model that cannot be exported must still be saved."""
        try:
            return pretrained.describe(self._backend.info, outlines_of(self._backend))
        except Exception as error:
            return {"problem": f"The model could not be described when it was saved. {error}"}

    def _trainable(self) -> dict[str, bool]:
        return {name: parameter.requires_grad for name, parameter in self._backend.parameters.items()}

    def require_plain(self) -> None:
        with comm.failing_together("check the state to save", CheckpointError):
            serialization.encode(self._backend.info.extra_state(), "The model's extra state", {})

    def capture(self, contents: Contents) -> None:
        contents.state["model"], shards = _capture(self._backend)
        if self._body:
            body = contents.state["model"]["left_out"] = self._unchanged_body()
            shards = {key: shard for key, shard in shards.items() if key.removeprefix("model/") not in body}
        if (folder := self._describe_folder()) is not None:
            contents.state["model"]["pretrained"] = folder
        contents.state["loss_scale"] = self._backend.loss_scale.state()
        if (hysteresis := self._backend.loss_scale.hysteresis()) is not None:
            contents.state["loss_scale_hysteresis"] = hysteresis
        contents.state["requires_grad"] = dict(sorted(self._trainable().items() - self._trainable_at_first.items()))
        contents.shards |= shards
        contents.summary["backend"] = self._backend.name

    def check(self, stored: Stored) -> None:
        require_same_model(stored, self._backend.info)

    def compare(self, stored: Stored) -> None:
        if self._was_trained_without_masters(stored):
            self._backend.drop_masters(stored.path)
        if body := frozen_checksums.left_out_of(stored):
            frozen_checksums.require_same_body(stored, self._checksums(body))

    def _was_trained_without_masters(self, stored: Stored) -> bool:
        keys, flags = weight_keys(stored, None), self._trainable_at_first | stored.state["requires_grad"]
        trained = (keys[name] for name, trains in flags.items() if trains and name in keys)
        return self._backend.wants_masters and any(stored.tensors.dtype_of(key) in _16_BITS for key in trained)

    def undo_changes(self) -> None:
        self._backend.reshard()
        for name, trainable in self._trainable_at_first.items():
            self._backend.parameters[name].requires_grad_(trainable)
        self._backend.modes.undo_changes()

    def restore(self, stored: Stored) -> None:
        backend, state = self._backend, stored.state
        backend.reshard()
        with comm.failing_together(f"load {stored.path}", CheckpointError):
            # The handler that froze or unfroze these will not fire again.
            for name, trainable in state["requires_grad"].items():
                backend.parameters[name].requires_grad_(trainable)
            backend.keep_masters()
            backend.modes.load(state["model"].get("modes", {}))
            restore(stored, backend.info, backend.weights())
            if state["loss_scale"] is not None:
                backend.loss_scale.load(*state["loss_scale"])
            if "loss_scale_hysteresis" in state:
                backend.loss_scale.load_hysteresis(state["loss_scale_hysteresis"])
        backend.weights_changed()
        backend.iteration = state["engine"]["iteration"]


class NoModelPart(Part):
    """Stands in the model's place for a plain Engine, whose script keeps its model in `to_save`."""

    def capture(self, contents: Contents) -> None:
        contents.summary["backend"] = None

    def check(self, stored: Stored) -> None:
        if "model" in stored.state:
            raise CheckpointError(f"{stored.path} is a supervised trainer's checkpoint. Choose another folder.")

    def restore(self, stored: Stored) -> None:
        pass


def outlines_of(backend: DistributedModel) -> dict[str, Tensor]:
    """Each master weight's shape and type, on the meta device."""
    shapes = backend.info.shapes
    return {name: torch.empty(shape, dtype=backend.master_dtype(name), device="meta") for name, shape in shapes.items()}


def _capture(backend: DistributedModel) -> tuple[dict[str, Any], dict[str, Shard]]:
    info = backend.info
    backend.reshard()
    shards = {f"model/{shard.spec.name}": shard for shard in backend.weights()}
    sparse = {}
    for name, buffer in info.buffers().items():
        if is_sparse(buffer):
            sparse[name] = _sparse_parts(buffer)
        else:
            shards[f"model/{name}"] = whole_shard(buffer, name, comm.world.rank == 0)
    described = {
        "keys": info.state_keys,
        "aliases": info.aliases,
        "extra": info.extra_state(),
        "sparse": sparse,
        "modes": backend.modes.changed_in_run(),
    }
    saved_as = {name: backend.master_dtype(name) for name in backend.parameters}
    saved_as |= {name: buffer.dtype for name, buffer in info.buffers().items()}
    described["types"] = {
        name: str(dtype).removeprefix("torch.")
        for name, dtype in info.stored_types.items()
        if dtype != saved_as.get(name, dtype) and dtype.is_floating_point
    }
    if state_dicts.saves_in_its_own_way(info):
        described["custom"] = custom_keys.capture(backend, outlines_of(backend))
    return described, shards


def _sparse_parts(buffer: Tensor) -> dict[str, Any]:
    coordinates = buffer.detach().to_sparse().coalesce()
    return {"indices": coordinates.indices(), "values": coordinates.values(), "shape": list(buffer.shape)}


def _sparse_buffers(stored: Stored) -> dict[str, Tensor]:
    return {
        name: torch.sparse_coo_tensor(parts["indices"], parts["values"], parts["shape"], check_invariants=True)
        for name, parts in stored.state["model"].get("sparse", {}).items()
    }


def weight_keys(stored: Stored, ema: str | None) -> dict[str, str]:
    """By plain name, the stored key of each parameter and buffer. `ema` names an average to prefer."""
    if "model" not in stored.state:
        raise CheckpointError(f"{stored.path} was saved by a plain Engine, and holds no model.")
    keys = {key.removeprefix("model/"): key for key in stored.tensors.shapes if key.startswith("model/")}
    if ema is None:
        return keys
    if ema not in stored.state["objects"]:
        raise CheckpointError(f"{stored.path} holds no average named {ema!r}. Attach an EMAHandler when training.")
    averaged = {name: f"objects/{ema}/{name}" for name in keys}
    return keys | {name: key for name, key in averaged.items() if key in stored.tensors.shapes}


def require_same_model(stored: Stored, info: ModelInfo) -> None:
    theirs = {name: stored.tensors.shapes[key] for name, key in weight_keys(stored, None).items()}
    described = stored.state["model"]
    theirs |= {name: tuple(parts["shape"]) for name, parts in described.get("sparse", {}).items()}
    theirs |= {name: tuple(found["shape"]) for name, found in frozen_checksums.left_out_of(stored).items()}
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
            f"{stored.path} is another model's checkpoint: {'; '.join(faults[:3])}{more}. Build the model that was "
            "saved, or choose another folder."
        )


def restore(stored: Stored, info: ModelInfo, weights: list[Shard], ema: str | None = None) -> None:
    keys = weight_keys(stored, ema)
    body = frozen_checksums.left_out_of(stored)
    stored.tensors.read_into({keys[shard.spec.name]: shard for shard in weights if shard.spec.name not in body})
    slots, described = info.buffer_table.slots, stored.state["model"]
    dense = stored.tensors.read_whole([keys[name] for name in slots if name in keys])
    info.restore_buffers({name: dense[keys[name]] for name in slots if name in keys} | _sparse_buffers(stored))
    info.load_extra_state(described["extra"])
    if described.get("custom", {}).get("values") and state_dicts.loads_in_its_own_way(info):
        tensors = _whole_tensors(stored, None)
        state_dicts.run_load_hooks(info, tensors, custom_keys.state_dict(described["custom"], tensors))


def restore_what_is_no_tensor(stored: Stored, info: ModelInfo) -> None:
    """For `weights=`, which may load another model than was saved: sparse buffers and extra state, where they fit."""
    slots, extra = info.buffer_table.slots, stored.state["model"]["extra"]
    info.restore_buffers({name: buffer for name, buffer in _sparse_buffers(stored).items() if name in slots})
    if extra.keys() >= info.extra_state().keys():
        info.load_extra_state(extra)


def _whole_tensors(stored: Stored, ema: str | None) -> dict[str, Tensor]:
    keys = weight_keys(stored, ema)
    tensors = stored.tensors.read_whole(keys.values())
    return {name: tensors[key] for name, key in keys.items()} | _sparse_buffers(stored)


def state_dict_of(stored: Stored, ema: str | None) -> dict[str, Any]:
    """The state dict of the model that was saved, without that model."""
    tensors, described = _whole_tensors(stored, ema), stored.state["model"]
    if "custom" in described:
        if ema is not None and described["custom"]["from_weights"]:
            raise CheckpointError(
                f"The model in {stored.path} computes entries of its state dict from the weights, and they were not "
                "computed for the average. Use load_weights(model, ..., ema=True), and save model.state_dict()."
            )
        return custom_keys.state_dict(described["custom"], tensors)
    values = tensors | described["extra"]
    names = {key: described["aliases"].get(key, key) for key in described["keys"]}
    # An older checkpoint lists the keys that a hook added, but does not hold them.
    return {key: values[name] for key, name in names.items() if name in values}
