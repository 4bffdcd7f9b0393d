"""What a model's state-dict hooks add, rename and drop, noted so that an export needs no model."""

import contextlib
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from disttrain.backends import DistributedModel, state_dicts
from disttrain.checkpoint import serialization
from disttrain.errors import CheckpointError
from disttrain.models.buffers import is_sparse
from disttrain.runtime import comm


def capture(backend: DistributedModel, outlines: dict[str, Tensor]) -> dict[str, Any]:
    """All ranks call this, and rank 0's result counts. The weights are gathered only if a hook computes with them."""
    described: dict[str, Any] = {}
    # A hook that reads values fails on these. Any other failure comes again below.
    with contextlib.suppress(Exception):
        described = _describe(backend, outlines)
    from_weights = not described or any(getattr(value, "is_meta", False) for value in described["values"].values())
    if comm.broadcast_object("look at the state dict", from_weights):
        whole = backend.gather_weights()
        with comm.failing_together("run the model's state_dict", CheckpointError):
            described = _describe(backend, whole) if comm.world.rank == 0 else {}
    return described | {"from_weights": from_weights}


def _describe(backend: DistributedModel, weights: dict[str, Tensor]) -> dict[str, Any]:
    tensors = weights | backend.info.buffers()
    storages = {name: tensor.untyped_storage() for name, tensor in tensors.items() if not is_sparse(tensor)}
    names = {_identity(tensors[name]): name for name in storages}
    keys, sources, values = [], {}, {}
    for key, value in state_dicts.state_dict_from(backend.info, tensors).items():
        if isinstance(value, Tensor) and is_sparse(value):
            if key not in tensors:
                continue
            sources[key] = key
        elif isinstance(value, Tensor) and _identity(value) in names:
            sources[key] = names[_identity(value)]
        elif isinstance(value, Tensor) or serialization.is_plain(value):
            values[key] = value
        else:
            continue
        keys.append(key)
    return {"keys": keys, "sources": sources, "values": values}


def _identity(tensor: Tensor) -> tuple[Any, ...]:
    """Equal for a tensor and its `detach()`, while its storage object is held."""
    return id(tensor.untyped_storage()), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def state_dict(described: dict[str, Any], tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    values = described["values"] | {key: tensors[name] for key, name in described["sources"].items()}
    return {key: values[key] for key in described["keys"]}
