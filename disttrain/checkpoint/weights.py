"""Only the weights: into a model, or out to a safetensors file."""

import os
import tempfile
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from disttrain import backends
from disttrain.backends import parts
from disttrain.backends.inventory import Inventory, refuse_wrapped
from disttrain.checkpoint import model_state
from disttrain.checkpoint.reading import find, open_checkpoint
from disttrain.errors import CheckpointError, ConfigurationError
from disttrain.models.buffers import is_sparse
from disttrain.paths import local_path
from disttrain.runtime import comm, dry_run
from disttrain.shards import whole_shard

_HOST = torch.device("cpu")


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
    path = local_path("checkpoint", checkpoint)
    backend = backends.backend_of(model)
    if backend is None:
        parts.refuse_shards(model, "Load the weights before creating the trainer, or into the trainer's model.")
        refuse_wrapped(model)
    else:
        backend.reshard()
    inventory = Inventory(model) if backend is None else backend.inventory
    stored = open_checkpoint(find(path), _HOST if backend is None else backend.device)
    with comm.failing_together(f"load {stored.path}", CheckpointError):
        model_state.require_same_model(stored, inventory)
        weights = backend.weights() if backend else [whole_shard(p, name) for name, p in inventory.parameters().items()]
        if any(shard.data is not None and shard.data.is_meta for shard in weights):
            raise CheckpointError("The model is on the meta device. Give it memory first, with to_empty().")
        model_state.restore(stored, inventory, weights, _average_named(ema))
    if backend is not None:
        backend.weights_changed()
    comm.announce(f"loaded the {_kind_of_weights(ema)} of {stored.path}")


class _Trained(Protocol):
    """What an export needs of a trainer."""

    state: Any
    stateful: dict[str, Any]

    def full_state_dict(self) -> dict[str, Tensor]: ...


def export_weights(
    source: _Trained | str | os.PathLike[str], file: str | os.PathLike[str], *, ema: bool | str = False
) -> None:
    """Write a safetensors file that the plain model loads strictly. All ranks call this, and rank 0 writes.

    Args:
        source: A trainer, a checkpoint, or a folder of checkpoints, for its newest.
        file: The file to write.
        ema: As for `load_weights`.

    Example:
        export_weights(trainer, "model.safetensors")
    """
    if not isinstance(source, (str, os.PathLike)) and not hasattr(source, "full_state_dict"):
        raise ConfigurationError(f"export_weights takes a trainer or a path, but got a {type(source).__name__}.")
    path = local_path("file", file)
    if dry_run.observer is not None:
        return
    stored, state = None, {}
    if isinstance(source, (str, os.PathLike)):
        stored = open_checkpoint(find(local_path("source", source)), _HOST)
        origin = str(stored.path)
    else:
        state, origin = _state_of(source, _average_named(ema)), f"update {source.state.iteration}"
    with comm.failing_together(f"write {file}", CheckpointError):
        if comm.world.rank == 0:
            _write(state if stored is None else model_state.state_dict_of(stored, _average_named(ema)), path)
    comm.announce(f"wrote the {_kind_of_weights(ema)} of {origin} to {file}")


def _state_of(trainer: _Trained, average: str | None) -> dict[str, Tensor]:
    if average is None:
        return trainer.full_state_dict()
    if not hasattr(trainer.stateful.get(average), "applied"):
        raise ConfigurationError(f"The trainer has no average named {average!r}. Attach an EMAHandler.")
    with trainer.stateful[average].applied():
        return trainer.full_state_dict()


def _kind_of_weights(ema: bool | str) -> str:
    return "averaged weights" if ema else "weights"


def _average_named(ema: bool | str) -> str | None:
    if isinstance(ema, str):
        return ema
    return "ema" if ema else None


def _write(state: dict[str, Any], file: Path) -> None:
    tensors, seen = {}, set()
    for key, value in state.items():
        if not isinstance(value, Tensor) or is_sparse(value):
            kind = "dense tensor" if isinstance(value, Tensor) else "tensor"
            comm.announce(f"{key} is no {kind}, so safetensors cannot hold it; load the file with strict=False")
            continue
        # Strict loading wants a tied weight under each of its names, and safetensors wants no shared memory.
        memory = value.untyped_storage().data_ptr()
        tensors[key] = (value.clone() if memory in seen else value).contiguous()
        seen.add(memory)
    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=file.parent, prefix=f".{file.name}.") as scratch:
        unfinished = Path(scratch) / file.name
        # transformers refuses a file without this mark.
        save_file(tensors, unfinished, metadata={"format": "pt"})
        with unfinished.open("r+b") as written:
            os.fsync(written.fileno())
        unfinished.replace(file)
