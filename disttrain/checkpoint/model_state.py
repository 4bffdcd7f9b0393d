"""A model's part of a checkpoint: weights, buffers, and what a state dict needs beside them."""

import contextlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from disttrain.backends import DistributedModel, state_dicts
from disttrain.checkpoint import frozen_checksums, pretrained, serialization
from disttrain.checkpoint.part import Contents, Part, require_serializable
from disttrain.checkpoint.reading import Stored
from disttrain.checkpoint.weights import SavedWeights, names_behind
from disttrain.errors import CheckpointError
from disttrain.models.buffers import is_sparse
from disttrain.runtime import comm
from disttrain.shards import whole_shard

_16_BITS = (torch.bfloat16, torch.float16)


class ModelPart(Part):
    """The weights and buffers, what was frozen or put in eval mode during the run, and the loss scale."""

    def __init__(self, backend: DistributedModel) -> None:
        self._backend = backend
        self._trainable_at_first = self._trainable()
        # The checksums of the frozen weights as the script made them, if checkpoints are to leave those out.
        self._frozen: dict[str, frozen_checksums.Checksums] | None = None

    def start_run(self, only_trainable: bool) -> None:
        require_serializable(self._backend.info.extra_state(), "The model's extra state")
        if not only_trainable:
            self._frozen = None
        elif state_dicts.loads_in_its_own_way(self._backend.info) and self._adds_entries():
            raise CheckpointError(
                "The model's hooks add entries to its state dict and read them back, perhaps with its frozen weights. "
                "Leave only_trainable out."
            )
        elif self._frozen is None:
            self._frozen = self._checksums([name for name, trainable in self._trainable().items() if not trainable])

    def _adds_entries(self) -> bool:
        described = describe(self._backend).get("custom", {})
        return comm.broadcast_object("look at the state dict's entries", bool(described.get("values")))

    def _checksums(self, names: Iterable[str], with_roundings: bool = True) -> dict[str, frozen_checksums.Checksums]:
        self._backend.reshard()
        return frozen_checksums.checksums_of(self._backend.weights(names), with_roundings)

    def _still_frozen(self) -> dict[str, dict[str, Any]]:
        """Describe the weights to leave out. One that has been unfrozen or edited since is saved like any other."""
        frozen, shapes = self._frozen or {}, self._backend.info.shapes
        now = self._checksums([name for name in frozen if not self._backend.parameters[name].requires_grad], False)
        unchanged = (name for name, checksums in now.items() if checksums.items() <= frozen[name].items())
        return {name: {"shape": list(shapes[name]), "checksums": frozen[name]} for name in unchanged}

    def _trainable(self) -> dict[str, bool]:
        return {name: parameter.requires_grad for name, parameter in self._backend.parameters.items()}

    def capture(self, contents: Contents) -> None:
        backend = self._backend
        described = contents.state["model"] = describe(backend)
        if self._frozen:
            described["left_out"] = self._still_frozen()
        frozen = frozen_checksums.stored_in(described)
        buffers = [whole_shard(buffer, name, comm.world.rank == 0) for name, buffer in dense_buffers(backend).items()]
        for shard in [*backend.weights(), *buffers]:
            if shard.spec.name not in frozen:
                contents.shards[f"model/{shard.spec.name}"] = shard
        contents.state["loss_scale"] = backend.loss_scale.state()
        if (hysteresis := backend.loss_scale.hysteresis()) is not None:
            contents.state["loss_scale_hysteresis"] = hysteresis
        contents.state["requires_grad"] = dict(sorted(self._trainable().items() - self._trainable_at_first.items()))
        contents.summary["backend"] = backend.name

    def check(self, stored: Stored) -> None:
        SavedWeights(stored).require_same_model(self._backend.info)

    def compare(self, stored: Stored) -> None:
        backend, saved = self._backend, SavedWeights(stored)
        flags = self._trainable_at_first | stored.state["requires_grad"]
        # Trained weights in 16 bits show that the run had no master weights.
        if backend.wants_masters and any(saved.dtypes.get(name) in _16_BITS for name in flags if flags[name]):
            backend.drop_masters(stored.path)
        if frozen := frozen_checksums.stored_in(saved.described):
            backend.reshard()
            frozen_checksums.require_same(saved.name, saved.described, backend.weights(frozen))

    def undo_changes(self) -> None:
        self._backend.reshard()
        for name, trainable in self._trainable_at_first.items():
            self._backend.parameters[name].requires_grad_(trainable)
        self._backend.modes.undo_changes()

    def restore(self, stored: Stored) -> None:
        backend, state = self._backend, stored.state
        backend.reshard()
        with stored.loading():
            # The handler that froze or unfroze these will not fire again.
            for name, trainable in state["requires_grad"].items():
                backend.parameters[name].requires_grad_(trainable)
            backend.keep_masters()
            backend.modes.load(state["model"].get("modes", {}))
            SavedWeights(stored).restore(backend.info, backend.weights())
            if state["loss_scale"] is not None:
                backend.loss_scale.load(*state["loss_scale"])
            if "loss_scale_hysteresis" in state:
                backend.loss_scale.load_hysteresis(state["loss_scale_hysteresis"])
        backend.weights_changed()
        backend.iteration = state["engine"]["iteration"]


class NoModelPart(Part):
    """Takes the place of `ModelPart` in a plain Engine, whose script keeps its model in `to_save`."""

    def capture(self, contents: Contents) -> None:
        contents.summary["backend"] = None

    def check(self, stored: Stored) -> None:
        if "model" in stored.state:
            raise CheckpointError(f"{stored.path} is a supervised trainer's checkpoint. Choose another folder.")


def meta_weights(backend: DistributedModel) -> dict[str, Tensor]:
    """Each master weight's shape and type, on the meta device."""
    shapes = backend.info.shapes
    return {name: torch.empty(shape, dtype=backend.master_dtype(name), device="meta") for name, shape in shapes.items()}


def dense_buffers(backend: DistributedModel) -> dict[str, Tensor]:
    return {name: buffer for name, buffer in backend.info.buffers().items() if not is_sparse(buffer)}


def describe(backend: DistributedModel) -> dict[str, Any]:
    """Return the model's entry in state.json, with which an export needs no model. All ranks call this."""
    info, buffers = backend.info, backend.info.buffers()
    backend.reshard()
    saved_as = {name: backend.master_dtype(name) for name in backend.parameters}
    saved_as |= {name: buffer.dtype for name, buffer in buffers.items()}
    described = {
        "keys": info.state_keys,
        "aliases": info.aliases,
        "extra": info.extra_state(),
        "sparse": {name: _sparse_parts(buffer) for name, buffer in buffers.items() if is_sparse(buffer)},
        "modes": backend.modes.changed_in_run(),
        "types": {
            name: str(dtype).removeprefix("torch.")
            for name, dtype in info.stored_types.items()
            if dtype != saved_as.get(name, dtype) and dtype.is_floating_point
        },
    }
    if state_dicts.saves_in_its_own_way(info):
        described["custom"] = _describe_state_dict(backend)
    if pretrained.has_config(info):
        try:
            described["pretrained"] = pretrained.describe(info, meta_weights(backend))
        except CheckpointError as error:
            described["pretrained"] = {"problem": str(error)}
        except Exception as error:  # A model that cannot be exported must still be saved.
            described["pretrained"] = {"problem": f"The model could not be described. {type(error).__name__}: {error}"}
    return described


def _sparse_parts(buffer: Tensor) -> dict[str, Any]:
    coordinates = buffer.detach().to_sparse().coalesce()
    return {"indices": coordinates.indices(), "values": coordinates.values(), "shape": list(buffer.shape)}


def _describe_state_dict(backend: DistributedModel) -> dict[str, Any]:
    """Note what the model's state-dict hooks add, rename and drop. All ranks call this, and rank 0's result counts.

    The weights are gathered only if a hook computes with them.
    """
    described: dict[str, Any] = {}
    # A hook that reads values fails on meta tensors. Any other failure comes again below.
    with contextlib.suppress(Exception):
        described = _run_state_dict(backend, meta_weights(backend))
    from_weights = not described or any(getattr(value, "is_meta", False) for value in described["values"].values())
    if comm.broadcast_object("look at the state dict", from_weights):
        whole = backend.gather_weights()
        with comm.failing_together("run the model's state_dict", CheckpointError):
            described = _run_state_dict(backend, whole) if comm.world.rank == 0 else {}
    return described | {"from_weights": from_weights}


def _run_state_dict(backend: DistributedModel, weights: dict[str, Tensor]) -> dict[str, Any]:
    """Return its "keys". Each is either among the "sources", with the name of a tensor, or among the "values".

    Entries that a checkpoint cannot hold are "omitted".
    """
    tensors = weights | backend.info.buffers()
    state = state_dicts.state_dict_from(backend.info, tensors)
    sources, values = names_behind(state, tensors), {}
    for key, value in state.items():
        if isinstance(value, Tensor) and is_sparse(value):
            if key in tensors:
                sources[key] = key
        elif key not in sources and (isinstance(value, Tensor) or serialization.is_serializable(value)):
            values[key] = value
    keys = [key for key in state if key in sources or key in values]
    omitted = [key for key in state if key not in sources and key not in values]
    return {"keys": keys, "sources": sources, "values": values} | ({"omitted": omitted} if omitted else {})
