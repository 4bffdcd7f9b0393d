"""Where weights come from: safetensors files, on disk or on the Hugging Face Hub, and our checkpoints."""

import json
import re
import struct
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from disttrain.checkpoint import left_out, model_state
from disttrain.checkpoint.export import PICKLES
from disttrain.checkpoint.folder import folder_at
from disttrain.checkpoint.manifest import MANIFEST
from disttrain.checkpoint.reading import Stored, find, open_checkpoint
from disttrain.errors import CheckpointError
from disttrain.paths import location
from disttrain.runtime import comm, progress
from disttrain.shards import Place, Shard, blocks, whole_shard
from disttrain.stores import Location, RemotePath

SINGLE_FILE, INDEX = "model.safetensors", "model.safetensors.index.json"
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
# The elements that are read at a time. Their pages count as this process's memory while the file is open.
_PIECE = 2**22


class Source:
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
            place = Place(key, tuple(outline.shape), start, min(_PIECE, outline.numel() - start), True)
            first, second = torch.empty(2, place.length, dtype=outline.dtype)
            self.read_into(key, Shard(place, first))
            self.read_into(other, Shard(place, second))
            if not torch.equal(first.view(torch.uint8), second.view(torch.uint8)):
                return False
        return True


class SafetensorsFiles(Source):
    def __init__(self, name: str, files: Collection[Location]) -> None:
        self.name, self.outlines = name, {}
        self._files: dict[str, Any] = {}
        for file in files:
            try:
                self._list(file)
            except (SafetensorError, OSError, ValueError, KeyError, struct.error) as error:
                raise CheckpointError(
                    f"{file} cannot be read as a safetensors file: {error}. Download or write it again; a clone made "
                    "without git-lfs holds only pointers."
                ) from error

    def _list(self, file: Any) -> None:
        with safe_open(file, "pt") as opened:
            for key in opened.keys():  # noqa: SIM118 (It is no dict.)
                part = opened.get_slice(key)
                dtype = (part[:0] if part.get_shape() else opened.get_tensor(key)).dtype
                self.outlines[key] = torch.empty(part.get_shape(), dtype=dtype, device="meta")
                self._files[key] = file

    def read_into(self, key: str, shard: Shard) -> None:
        for offsets, block in blocks(shard, _PIECE):
            with safe_open(self._files[key], "pt") as opened:
                box = tuple(slice(offset, offset + size) for offset, size in zip(offsets, block.shape, strict=True))
                block.copy_(opened.get_slice(key)[box] if box and block.numel() else opened.get_tensor(key))


class RemoteSafetensorsFiles(SafetensorsFiles):
    """The library only maps local files. A shard is a run of elements, and so a range of bytes to fetch."""

    def __init__(self, name: str, files: Collection[Location]) -> None:
        self._starts: dict[str, int] = {}
        super().__init__(name, files)

    def _list(self, file: RemotePath) -> None:
        size, (length,) = file.size(), struct.unpack("<Q", file.read_bytes(0, 8))
        if not 0 < length <= size - 8:
            raise ValueError("its header is longer than the file")
        header = json.loads(file.read_bytes(8, 8 + length))
        header.pop("__metadata__", None)
        for key, entry in header.items():
            outline = torch.empty(entry["shape"], dtype=_dtype_of(entry["dtype"]), device="meta")
            self.outlines[key], self._files[key] = outline, file
            self._starts[key] = 8 + length + entry["data_offsets"][0]
            if self._starts[key] + outline.nbytes > size:
                raise ValueError(f"it ends within {key}")

    def read_into(self, key: str, shard: Shard) -> None:
        outline = self.outlines[key]
        for offsets, block in blocks(shard, _PIECE):
            if block.numel():
                first = sum(offset * stride for offset, stride in zip(offsets, outline.stride(), strict=True))
                start = self._starts[key] + first * outline.element_size()
                data = self._files[key].read_bytes(start, start + block.numel() * outline.element_size())
                block.copy_(torch.frombuffer(bytearray(data), dtype=outline.dtype).view(block.shape))
                progress.beat()


def _dtype_of(code: str) -> torch.dtype:
    """As the library reads the format's name for a type."""
    header = json.dumps({"": {"dtype": code, "shape": [0], "data_offsets": [0, 0]}}).encode()
    return safetensors.torch.load(struct.pack("<Q", len(header)) + header)[""].dtype


class OwnCheckpoint(Source):
    def __init__(self, stored: Stored) -> None:
        self.name, self.stored = str(stored.path), stored
        left_out.require_whole(stored, "Pass the pretrained weights here, and then this checkpoint to load_weights.")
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


def open_source(weights: Any) -> Source:
    """All ranks call this."""
    path = location("weights", weights)
    with comm.failing_together("read the weights", CheckpointError):
        is_ours = path.is_dir() and ((path / MANIFEST).exists() or bool(folder_at(path).checkpoints()))
    if comm.broadcast_object("find the weights", is_ours):
        return OwnCheckpoint(open_checkpoint(find(path), torch.device("cpu")))
    with comm.failing_together("read the weights", CheckpointError):
        kind = SafetensorsFiles if isinstance(path, Path) else RemoteSafetensorsFiles
        source = kind(str(weights), _files_of(weights, path))
    return source


def _files_of(weights: Any, path: Location) -> list[Location]:
    if not path.exists():
        if not isinstance(weights, str) or not _HUB_NAME.fullmatch(weights) or path.suffix == ".safetensors":
            raise CheckpointError(f"weights names {path}, which does not exist.")
        path = _download(weights)
    if path.is_file():
        if path.suffix in PICKLES:
            raise CheckpointError(f"{weights} is a pickle, which cannot be read in parts. Convert it to safetensors.")
        return _files_in_index(path) if path.suffix == ".json" else [path]
    # As in from_pretrained, a single file comes before an index.
    if (path / SINGLE_FILE).exists():
        return [path / SINGLE_FILE]
    if (path / INDEX).exists():
        return _files_in_index(path / INDEX)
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


def _files_in_index(index: Location) -> list[Location]:
    listed = json.loads(index.read_bytes())
    if not isinstance(listed, dict) or "weight_map" not in listed:
        raise CheckpointError(f'{index} is no index of weights, since it has no "weight_map". Name its folder.')
    return [index.parent / name for name in sorted(set(listed["weight_map"].values()))]


def _download(name: str) -> Path:
    try:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError

        with suppress(EntryNotFoundError):
            return Path(hf_hub_download(name, SINGLE_FILE))
        index = Path(hf_hub_download(name, INDEX))
        for file in _files_in_index(index):
            # The index lies in a folder that is named after its commit.
            hf_hub_download(name, file.name, revision=index.parent.name)
        return index
    except Exception as error:
        reason = " ".join(str(error).split())
        raise CheckpointError(
            f"weights={name!r} is no file or folder, and its safetensors could not be fetched from the Hub: "
            f"{type(error).__name__}: {reason:.300}"
        ) from error
