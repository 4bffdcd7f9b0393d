"""Only the weights of a checkpoint, into a model."""

import os

import torch
from torch import nn

from disttrain import backends
from disttrain.backends import submodules
from disttrain.backends.model_info import ModelInfo, refuse_wrapped
from disttrain.checkpoint import frozen_checksums, model_state
from disttrain.checkpoint.reading import find, open_checkpoint
from disttrain.errors import CheckpointError, ConfigurationError
from disttrain.paths import location
from disttrain.runtime import comm, private_names
from disttrain.shards import whole_shard

_HOST = torch.device("cpu")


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
    stored = open_checkpoint(find(path), _HOST if backend is None else backend.device)
    with comm.failing_together(f"load {stored.path}", CheckpointError):
        model_state.require_same_model(stored, info)
        whole = (whole_shard(p, name, comm.world.rank == 0) for name, p in info.parameters().items())
        weights = backend.weights() if backend else list(whole)
        if any(shard.data is not None and shard.data.is_meta for shard in weights):
            raise CheckpointError("The model is on the meta device. Pass the checkpoint to the trainer as weights=.")
    if frozen := frozen_checksums.left_out_of(stored):
        body = [shard for shard in weights if shard.spec.name in frozen]
        frozen_checksums.require_same_body(stored, frozen_checksums.checksums_of(body))
    with comm.failing_together(f"load {stored.path}", CheckpointError):
        model_state.restore(stored, info, weights, average_named(ema))
    if backend is not None:
        backend.weights_changed()
    comm.announce(f"loaded the {kind_of_weights(ema)} of {stored.path}")


def kind_of_weights(ema: bool | str) -> str:
    return "averaged weights" if ema else "weights"


def average_named(ema: bool | str) -> str | None:
    if isinstance(ema, str):
        return ema
    return "ema" if ema else None
