"""The parts of a checkpoint for a loss module: the parameters that the trainer's optimizers hold, and its state."""

from typing import Any

import torch
from torch import Tensor, nn

from disttrain.backends import Parameters, submodules
from disttrain.checkpoint.part import Contents, Part, require_serializable
from disttrain.checkpoint.reading import Stored
from disttrain.errors import CheckpointError
from disttrain.models.buffers import Buffers, is_sparse
from disttrain.models.checksums import checksums
from disttrain.shards import Shard


def key_of(parameters: Parameters, name: str) -> str:
    """Return a weight's key. The loss has a prefix of its own, since the model is exported and loaded without it."""
    return f"loss/{name}" if name in parameters.of_loss else f"model/{name}"


class LossPart(Part):
    """The loss's parameters that an optimizer holds."""

    def __init__(self, parameters: Parameters) -> None:
        self._parameters = parameters
        self._trainable_at_first = self._trainable()

    def _trainable(self) -> dict[str, bool]:
        return {name: parameter.requires_grad for name, parameter in self._parameters.of_loss.items()}

    def _shards(self) -> dict[str, Shard]:
        shards = self._parameters.weights(self._parameters.of_loss)
        return {key_of(self._parameters, shard.spec.name): shard for shard in shards}

    def capture(self, contents: Contents) -> None:
        contents.shards |= self._shards()
        if changed := self._trainable().items() - self._trainable_at_first.items():
            contents.state["loss_requires_grad"] = dict(sorted(changed))

    def check(self, stored: Stored) -> None:
        theirs = {key: shape for key, shape in stored.tensors.shapes.items() if key.startswith("loss/")}
        ours = {key: shard.spec.shape for key, shard in self._shards().items()}
        for key in ours | theirs:
            if ours.get(key) != theirs.get(key):
                there, here = (list(shapes[key]) if key in shapes else "missing" for shapes in (theirs, ours))
                raise CheckpointError(
                    f"{stored.path} was trained with another loss: {key.removeprefix('loss/')} is {there} there but "
                    f"{here} here. Give the optimizers the same parameters of the loss, or take only the weights with "
                    "disttrain.checkpoint.load_weights."
                )

    def undo_changes(self) -> None:
        for name, trainable in self._trainable_at_first.items():
            self._parameters.of_loss[name].requires_grad_(trainable)

    def restore(self, stored: Stored) -> None:
        with stored.loading():
            stored.tensors.read_into(self._shards())
            for name, trainable in stored.state.get("loss_requires_grad", {}).items():
                self._parameters.of_loss[name].requires_grad_(trainable)


class LossStatePart(Part):
    """The loss's buffers, extra state and further parameters, as rank 0 has them.

    A resume restores only the tensors that the run has changed. The others, such as class weights or a teacher, are
    the script's to choose.
    """

    def __init__(self, parameters: Parameters, loss_fn: Any) -> None:
        backend, is_module = parameters.backend, isinstance(loss_fn, nn.Module)
        self._device = backend.device
        of_model, stepped = set(map(id, backend.model.modules())), set(map(id, parameters.of_loss.values()))
        modules = {path: m for path, m in loss_fn.named_modules() if id(m) not in of_model} if is_module else {}
        own = set(map(id, backend.foreign(submodules.own_parameters(loss_fn)))) - stepped if is_module else set()
        self._buffers = Buffers(modules.items())
        self._parameters = {name: p for name, p in loss_fn.named_parameters() if id(p) in own} if is_module else {}
        self._with_extra_state = {
            path: module
            for path, module in modules.items()
            if type(module).get_extra_state is not nn.Module.get_extra_state
        }
        self._at_first = checksums(self._tensors())

    def _tensors(self) -> dict[str, Tensor]:
        found = self._buffers.current() | self._parameters
        return {name: tensor for name, tensor in found.items() if not is_sparse(tensor) and not tensor.is_meta}

    def _extra_state(self) -> dict[str, Any]:
        return {path: module.get_extra_state() for path, module in self._with_extra_state.items()}

    def start_run(self, only_trainable: bool) -> None:
        require_serializable(self._extra_state(), "The loss's extra state")

    def capture(self, contents: Contents) -> None:
        tensors, extra = self._tensors(), self._extra_state()
        changed = [name for name, checksum in checksums(tensors).items() if checksum != self._at_first.get(name)]
        # A rollback also needs the buffers that change only later.
        kept = {name: tensors[name].detach() for name in tensors if name in changed or name not in self._parameters}
        if kept or extra:
            contents.state["loss"] = {"tensors": kept, "changed": changed, "extra": extra}

    def check(self, stored: Stored) -> None:
        state = stored.state.get("loss", {"changed": [], "extra": {}})
        known = self._buffers.slots.keys() | self._parameters.keys() | self._with_extra_state.keys()
        if lacking := [name for name in (*state["changed"], *state["extra"]) if name not in known]:
            raise CheckpointError(
                f"{stored.path} was trained with another loss, which had the state {lacking[0] or 'of its own'}. Build "
                "the same loss, or take only the weights with disttrain.checkpoint.load_weights."
            )

    @torch.no_grad()
    def restore(self, stored: Stored) -> None:
        if (state := stored.state.get("loss")) is None:
            return
        with stored.loading():
            for name in state["tensors"] if stored.is_rollback else state["changed"]:
                if name in self._parameters:
                    self._parameters[name].copy_(state["tensors"][name])
                else:
                    self._buffers.restore({name: state["tensors"][name]}, self._device)
            for path, extra in state["extra"].items():
                self._with_extra_state[path].set_extra_state(extra)
