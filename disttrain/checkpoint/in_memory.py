"""Parts as they are now, kept on each rank's host, to be put back in the same process."""

import copy
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from disttrain.checkpoint.part import Contents, Part
from disttrain.checkpoint.reading import Stored
from disttrain.runtime import comm
from disttrain.shards import Shard


class InMemory:
    """Offers the parts what a `Stored` does, with `state` beside their own. All ranks make the same calls."""

    path = Path("the copy in memory")
    is_own_past = True

    def __init__(self, parts: Sequence[Part], device: torch.device, state: dict[str, Any]) -> None:
        self._parts, self.device, self.tensors = parts, device, self
        contents = Contents()
        for part in parts:
            part.capture(contents)
        self.state = copy.deepcopy(contents.state) | state
        for entry in self.state.values():
            if isinstance(entry, dict) and "by_rank" in entry:  # Only rank 0 has what all ranks gave.
                entry["by_rank"] = comm.broadcast_object("share the optimizer state", entry["by_rank"])
        self.shapes = {key: shard.spec.shape for key, shard in contents.shards.items()}
        self._values = {key: s.data.to("cpu", copy=True) for key, s in contents.shards.items() if s.data is not None}
        # A rank that holds nothing of a tensor is still asked for its type.
        local = {key: values.dtype for key, values in self._values.items()}
        self._dtypes = comm.merge_objects("share the tensors' types", local, _union)

    def restore(self) -> None:
        for part in self._parts:
            part.restore(cast(Stored, self))

    def dtype_of(self, key: str) -> torch.dtype:
        return self._dtypes[key]

    def read_into(self, shards: Mapping[str, Shard]) -> None:
        for key, shard in shards.items():
            if shard.data is not None and shard.spec.length:
                shard.data.copy_(self._values[key].view(shard.data.shape))

    def read_whole(self, keys: Collection[str]) -> dict[str, Tensor]:
        return {key: self._values[key].clone() for key in keys}


def _union(parts: list[dict[str, torch.dtype]]) -> dict[str, torch.dtype]:
    return {key: dtype for part in parts for key, dtype in part.items()}
