"""The part of a checkpoint for those of a loss's parameters that the trainer's optimizers hold."""

from disttrain.backends import Parameters
from disttrain.checkpoint.part import Contents, Part
from disttrain.checkpoint.reading import Stored
from disttrain.errors import CheckpointError
from disttrain.runtime import comm
from disttrain.shards import Shard


def key_of(parameters: Parameters, name: str) -> str:
    """A weight's key. The loss's lie apart from the model's, which is exported and loaded without them."""
    return f"loss/{name}" if name in parameters.of_loss else f"model/{name}"


class LossPart(Part):
    def __init__(self, parameters: Parameters) -> None:
        self._parameters = parameters
        self._trainable_at_first = self._trainable()

    def _trainable(self) -> dict[str, bool]:
        return {name: parameter.requires_grad for name, parameter in self._parameters.of_loss.items()}

    def _shards(self) -> dict[str, Shard]:
        shards = self._parameters.weights(self._parameters.of_loss)
        return {key_of(self._parameters, shard.place.name): shard for shard in shards}

    def capture(self, contents: Contents) -> None:
        contents.shards |= self._shards()
        if changed := self._trainable().items() - self._trainable_at_first.items():
            contents.state["loss_requires_grad"] = dict(sorted(changed))

    def check(self, stored: Stored) -> None:
        theirs = {key: shape for key, shape in stored.tensors.shapes.items() if key.startswith("loss/")}
        ours = {key: shard.place.shape for key, shard in self._shards().items()}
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
        with comm.failing_together(f"load {stored.path}", CheckpointError):
            stored.tensors.read_into(self._shards())
            for name, trainable in stored.state.get("loss_requires_grad", {}).items():
                self._parameters.of_loss[name].requires_grad_(trainable)
