"""Writes and reads safetensors files a chunk at a time, on a disk or in a store.

The library opens only local files, and its writer wants all tensors in memory.
"""

import functools
import json
import struct
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from disttrain.checkpoint.source import CHUNK, TensorSource
from disttrain.errors import CheckpointError
from disttrain.runtime import progress
from disttrain.shards import Shard, blocks
from disttrain.stores import Location, read_range, size_of

# The library's own limit.
_LONGEST_HEADER = 10**8


@dataclass
class Header:
    metadata: dict[str, str]
    # By key: the tensor's shape and type on the meta device, and the offset of its first byte in the file.
    tensors: dict[str, Tensor]
    starts: dict[str, int]
    # Whether it has the spaces of `write_header`. The library writes none, so they are gone once a file is saved anew.
    is_spaced: bool


def read_header(file: Location) -> Header:
    """Raises a ValueError for a file that the library would refuse."""
    size = size_of(file)
    length = int.from_bytes(read_range(file, 0, 8), "little") if size > 8 else 0
    if not 0 < length <= min(size - 8, _LONGEST_HEADER):
        raise ValueError("its header is longer than the file")
    try:
        text = read_range(file, 8, 8 + length)
        entries, is_spaced = json.loads(text), text.startswith(b'{"__metadata__": {')
        header, end = Header(dict(entries.pop("__metadata__", None) or {}), {}, {}, is_spaced), 0
        for key, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"]):
            tensor = torch.empty(entry["shape"], dtype=_dtype_of(entry["dtype"]), device="meta")
            if entry["data_offsets"] != [end, end + tensor.nbytes]:
                raise ValueError(f"the offsets of {key} do not fit its size, or overlap, or leave a gap")
            header.tensors[key], header.starts[key] = tensor, 8 + length + end
            end += tensor.nbytes
            if 8 + length + end > size:
                raise ValueError(f"it ends within {key}")
    except (AttributeError, KeyError, TypeError, RuntimeError, SafetensorError) as error:
        raise ValueError(f"its header is malformed ({type(error).__name__})") from error
    if 8 + length + end < size:
        raise ValueError("it goes on after its last tensor")
    return header


@functools.cache
def _dtype_of(code: str) -> torch.dtype:
    """Ask the library which type the format's `code` stands for."""
    header = json.dumps({"": {"dtype": code, "shape": [0], "data_offsets": [0, 0]}}).encode()
    return safetensors.torch.load(struct.pack("<Q", len(header)) + header)[""].dtype


class SafetensorsReader(TensorSource):
    """The tensors of several files. A shard is a run of elements, and so a range of bytes to read."""

    def __init__(self, name: str, files: Collection[Location]) -> None:
        self.name, self.shapes, self.dtypes = name, {}, {}
        self._starts: dict[str, tuple[Location, int]] = {}
        for file in files:
            try:
                header = read_header(file)
            except (OSError, ValueError) as error:
                raise CheckpointError(
                    f"{file} cannot be read as a safetensors file: {error}. Download or write it again; a clone made "
                    "without git-lfs holds only pointers."
                ) from error
            for key, tensor in sorted(header.tensors.items()):
                self.shapes[key], self.dtypes[key] = tuple(tensor.shape), tensor.dtype
                self._starts[key] = file, header.starts[key]

    def read_into(self, shards: Mapping[str, Shard]) -> None:
        for key, shard in shards.items():
            dtype, strides, (file, start) = self.dtypes[key], self.meta[key].stride(), self._starts[key]
            for offsets, block in blocks(shard, CHUNK):
                if block.numel():
                    first = sum(offset * stride for offset, stride in zip(offsets, strides, strict=True))
                    data = _read_bytes(file, start + first * dtype.itemsize, block.numel() * dtype.itemsize)
                    block.copy_(torch.from_numpy(data).view(dtype).view(block.shape))
                    progress.beat()


def _read_bytes(file: Location, start: int, size: int) -> np.ndarray:
    if isinstance(file, Path):
        return np.fromfile(file, np.uint8, size, offset=start)
    return np.frombuffer(bytearray(file.read_bytes(start, start + size)), np.uint8)


def write_header(file: BinaryIO, tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> None:
    """Begin a file for tensors of these shapes and types. Their values must follow in the same order."""
    # Transformers refuses a file without the format.
    header: dict[str, Any] = {"__metadata__": {"format": "pt", **metadata}}
    end = 0
    for key, tensor in tensors.items():
        start, end = end, end + tensor.nbytes
        header[key] = {"dtype": _code_of(tensor.dtype), "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    file.write(struct.pack("<Q", len(text)) + text)


def _code_of(dtype: torch.dtype) -> str:
    """Ask the library for the format's code of a type."""
    sample = safetensors.torch.save({"": torch.empty(0, dtype=dtype)})
    return str(json.loads(sample[8:])[""]["dtype"])


def write_chunk(file: BinaryIO, key: str, chunk: Tensor, dtype: torch.dtype) -> None:
    values = chunk.to("cpu", dtype).contiguous()
    if dtype != chunk.dtype and values.isinf().sum().item() > chunk.isinf().sum().item():
        raise CheckpointError(f"{key} has values that are too large for {dtype}. Export in bfloat16 or float32.")
    if values.numel():
        file.write(values.reshape(-1).view(torch.uint8).numpy().data)
