"""Where weights come from: safetensors files, on disk or on the Hugging Face Hub, and our checkpoints."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from disttrain.checkpoint import frozen_checksums, model_state
from disttrain.checkpoint.export import PICKLES
from disttrain.checkpoint.folder import folder_at
from disttrain.checkpoint.manifest import MANIFEST
from disttrain.checkpoint.reading import Stored, find, open_checkpoint
from disttrain.checkpoint.safetensors_header import read_header
from disttrain.errors import CheckpointError
from disttrain.loading import hub
from disttrain.loading.hub import INDEX, SINGLE_FILE, files_in_index
from disttrain.paths import location
from disttrain.runtime import comm, progress
from disttrain.shards import Shard, ShardSpec, blocks, whole_shard
from disttrain.stores import Location

# The elements that are read at a time.
_PIECE = 2**22


class WeightSource:
    """Tensors by key, of which any rank can read any part."""

    # As the user wrote it.
    name: str
    # Each tensor's shape and type, on the meta device.
    outlines: dict[str, Tensor]

    def read_into(self, key: str, shard: Shard) -> None:
        raise NotImplementedError

    def read(self, key: str) -> Tensor:
        whole = torch.empty_like(self.outlines[key], device="cpu")
        self.read_into(key, whole_shard(whole))
        return whole

    def are_equal(self, key: str, other: str) -> bool:
        outline = self.outlines[key]
        if outline.shape != self.outlines[other].shape:
            return False
        for start in range(0, outline.numel(), _PIECE):
            spec = ShardSpec(key, tuple(outline.shape), start, min(_PIECE, outline.numel() - start), True)
            first, second = torch.empty(2, spec.length, dtype=outline.dtype)
            self.read_into(key, Shard(spec, first))
            self.read_into(other, Shard(spec, second))
            if not torch.equal(first.view(torch.uint8), second.view(torch.uint8)):
                return False
        return True


class SafetensorsFiles(WeightSource):
    """A shard is a run of elements, and so a range of bytes to read."""

    def __init__(self, name: str, files: Collection[Location]) -> None:
        self.name, self.outlines = name, {}
        self._specs: dict[str, tuple[Location, int]] = {}
        for file in files:
            try:
                header = read_header(file)
            except (OSError, ValueError) as error:
                raise CheckpointError(
                    f"{file} cannot be read as a safetensors file: {error}. Download or write it again; a clone made "
                    "without git-lfs holds only pointers."
                ) from error
            self.outlines |= dict(sorted(header.outlines.items()))
            self._specs |= {key: (file, start) for key, start in header.starts.items()}

    def read_into(self, key: str, shard: Shard) -> None:
        outline, (file, start) = self.outlines[key], self._specs[key]
        for offsets, block in blocks(shard, _PIECE):
            if block.numel():
                first = sum(offset * stride for offset, stride in zip(offsets, outline.stride(), strict=True))
                data = _bytes_of(file, start + first * outline.element_size(), block.numel() * outline.element_size())
                block.copy_(torch.from_numpy(data).view(outline.dtype).view(block.shape))
                progress.beat()


def _bytes_of(file: Location, start: int, size: int) -> np.ndarray:
    if isinstance(file, Path):
        return np.fromfile(file, np.uint8, size, offset=start)
    return np.frombuffer(bytearray(file.read_bytes(start, start + size)), np.uint8)


class OwnCheckpoint(WeightSource):
    def __init__(self, stored: Stored) -> None:
        self.name, self.stored = str(stored.path), stored
        frozen_checksums.require_whole(
            stored, "Pass the pretrained weights here, and then this checkpoint to load_weights."
        )
        keys = model_state.weight_keys(stored, None)
        aliases = stored.state["model"]["aliases"]
        self._keys = keys | {alias: keys[name] for alias, name in aliases.items() if name in keys}
        tensors = stored.tensors
        self.outlines = {
            name: torch.empty(tensors.shapes[key], dtype=tensors.dtype_of(key), device="meta")
            for name, key in self._keys.items()
        }

    def read_into(self, key: str, shard: Shard) -> None:
        self.stored.tensors.read_into({self._keys[key]: shard})

    def are_equal(self, key: str, other: str) -> bool:
        return self._keys[key] == self._keys[other] or super().are_equal(key, other)


def open_source(weights: Any, model: nn.Module) -> WeightSource:
    """All ranks call this."""
    path = location("weights", weights)
    with comm.failing_together("read the weights", CheckpointError):
        is_ours = path.is_dir() and ((path / MANIFEST).exists() or bool(folder_at(path).checkpoints()))
    if comm.broadcast_object("find the weights", is_ours):
        return OwnCheckpoint(open_checkpoint(find(path), torch.device("cpu")))
    with comm.failing_together("read the weights", CheckpointError):
        source = SafetensorsFiles(str(weights), _files_of(weights, path, model))
    return source


def _files_of(weights: Any, path: Location, model: nn.Module) -> list[Location]:
    if not path.exists():
        if not isinstance(weights, str) or not hub.NAME.fullmatch(weights) or path.suffix == ".safetensors":
            raise CheckpointError(f"weights names {path}, which does not exist.")
        path = hub.download(weights, model)
    if path.is_file():
        if path.suffix in PICKLES:
            raise CheckpointError(f"{weights} is a pickle, which cannot be read in parts. Convert it to safetensors.")
        return files_in_index(path) if path.suffix == ".json" else [path]
    # As in from_pretrained, a single file comes before an index.
    if (path / SINGLE_FILE).exists():
        return [path / SINGLE_FILE]
    if (path / INDEX).exists():
        return files_in_index(path / INDEX)
    if (path / "adapter_config.json").exists():
        raise CheckpointError(f"{weights} holds only adapters. Pass the base model's weights.")
    found: list[Any] = sorted(path.glob("*.safetensors"))
    if len(found) == 1:
        return found
    if found:
        raise CheckpointError(f"{weights} holds {len(found)} safetensors files, but no {INDEX}. Name one of them.")
    raise CheckpointError(
        f"{weights} holds neither a checkpoint nor {SINGLE_FILE}. Convert a pytorch_model.bin once, with "
        "from_pretrained and save_pretrained."
    )
