"""The interface of everything that tensors are read from: a checkpoint, safetensors files, or a copy in memory."""

import functools
import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from disttrain.shards import Shard, ShardSpec, whole_shard

# How many elements of a large tensor are read, sent or written at a time.
CHUNK = 2**22


class TensorSource:
    """Tensors by key. Any rank can read any part of one, without the other ranks."""

    # For messages.
    name: str
    # The text of the generation_config.json that came with the tensors.
    generation_config: str | None = None
    shapes: dict[str, tuple[int, ...]]
    dtypes: dict[str, torch.dtype]

    def read_into(self, shards: Mapping[str, Shard]) -> None:
        """Fill each shard with its elements of the tensor under that key."""
        raise NotImplementedError

    @functools.cached_property
    def meta(self) -> dict[str, Tensor]:
        """The tensors without their values, on the meta device."""
        return {key: torch.empty(shape, dtype=self.dtypes[key], device="meta") for key, shape in self.shapes.items()}

    def read_whole(self, keys: Iterable[str]) -> dict[str, Tensor]:
        found = {key: torch.empty(self.shapes[key], dtype=self.dtypes[key], device="cpu") for key in keys}
        self.read_into({key: whole_shard(tensor, key) for key, tensor in found.items()})
        return found

    def read(self, key: str) -> Tensor:
        return self.read_whole([key])[key]

    def are_equal(self, key: str, other: str) -> bool:
        """Compare two tensors bit by bit, a chunk at a time."""
        if (shape := self.shapes[key]) != self.shapes[other]:
            return False
        for start in range(0, math.prod(shape), CHUNK):
            spec = ShardSpec(key, shape, start, min(CHUNK, math.prod(shape) - start), True)
            first, second = torch.empty(2, spec.length, dtype=self.dtypes[key])
            self.read_into({key: Shard(spec, first), other: Shard(spec, second)})
            if not torch.equal(first.view(torch.uint8), second.view(torch.uint8)):
                return False
        return True
