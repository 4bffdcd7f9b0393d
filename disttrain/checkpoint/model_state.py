"""A model's part of a checkpoint: weights, buffers, and what a state dict needs beside them."""

from typing import Any

from disttrain import comm
from disttrain.backends import Backend
from disttrain.backends.inventory import Inventory
from disttrain.checkpoint.reading import Stored
from disttrain.checkpoint.tensors import whole
from disttrain.errors import CheckpointError
from disttrain.shards import Shard


def capture(backend: Backend) -> tuple[dict[str, Any], dict[str, Shard]]:
    inventory = backend.inventory
    backend.settle()
    shards = {f"model/{shard.place.name}": shard for shard in backend.weights()}
    shards |= {f"model/{name}": whole(name, b, comm.world.rank == 0) for name, b in inventory.buffers().items()}
    return {"keys": inventory.state_keys, "aliases": inventory.aliases, "extra": inventory.extra_state()}, shards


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


def require_same_model(stored: Stored, inventory: Inventory) -> None:
    theirs = {name: stored.tensors.shapes[key] for name, key in weight_keys(stored, None).items()}
    # A module may resize a buffer as it trains.
    ours = inventory.shapes | {name: theirs.get(name, ()) for name in inventory.buffers()}
    faults = [f"it lacks {name}" for name in ours if name not in theirs]
    faults += [f"the model lacks {name}" for name in theirs if name not in ours]
    faults += [
        f"{name} is {list(theirs[name])} there but {list(shape)} here"
        for name, shape in ours.items()
        if theirs.get(name, shape) != shape
    ]
    described = stored.state["model"]
    if not faults and (described["aliases"] != inventory.aliases or set(described["keys"]) != {*inventory.state_keys}):
        faults = ["it ties other weights, or has other extra state"]
    if faults:
        more = f"; and {len(faults) - 3} more" if len(faults) > 3 else ""
        raise CheckpointError(
            f"{stored.path} is another model's checkpoint: {'; '.join(faults[:3])}{more}. Build the model that was "
            "saved, or choose another folder."
        )


def restore(stored: Stored, inventory: Inventory, weights: list[Shard], ema: str | None = None) -> None:
    keys = weight_keys(stored, ema)
    stored.tensors.read_into({keys[shard.place.name]: shard for shard in weights})
    buffers = stored.tensors.read_whole([keys[name] for name in inventory.buffers()])
    inventory.restore_buffers({name: buffers[keys[name]] for name in inventory.buffers()})
    inventory.load_extra_state(stored.state["model"]["extra"])
