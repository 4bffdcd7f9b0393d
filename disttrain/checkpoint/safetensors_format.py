"""Writes and reads safetensors files a chunk at a time, on a disk or in a store.

The library opens only local files, and its writer wants all tensors in memory.
"""

import ctypes
import functools
import json
import struct
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from disttrain.checkpoint.source import CHUNK, TensorSource
from disttrain.errors import CheckpointError
from disttrain.runtime import progress
from disttrain.shards import Shard, blocks
from disttrain.stores import Location, read_into, read_range, size_of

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
                    _read_block(file, start + first * dtype.itemsize, dtype, block)
                    progress.beat()


def _read_block(file: Location, start: int, dtype: torch.dtype, block: Tensor) -> None:
    values = block if _is_as_stored(block, dtype) else torch.empty(block.shape, dtype=dtype, device="cpu")
    if read_into(file, start, _bytes_of(values)) < values.nbytes:
        raise CheckpointError(f"{file} became shorter while it was read. Wait until it is written, and start again.")
    if values is block:
        torch.autograd.graph.increment_version(block)
    else:
        block.copy_(values)


def _is_as_stored(tensor: Tensor, dtype: torch.dtype) -> bool:
    """Whether the tensor's memory has the bytes that a file has for it."""
    is_plain = type(tensor) is Tensor and not tensor.is_conj() and not tensor.is_neg()
    return is_plain and tensor.is_cpu and tensor.dtype == dtype and tensor.is_contiguous()


def _bytes_of(tensor: Tensor) -> memoryview:
    """A contiguous tensor's memory. After `Tensor.numpy`, its storage could never again be resized, and so freed."""
    return memoryview((ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr()))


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


@functools.cache
def _code_of(dtype: torch.dtype) -> str:
    """Ask the library for the format's code of a type."""
    sample = safetensors.torch.save({"": torch.empty(0, dtype=dtype)})
    return str(json.loads(sample[8:])[""]["dtype"])


def write_chunk(file: BinaryIO, key: str, chunk: Tensor, dtype: torch.dtype) -> None:
    values = chunk if _is_as_stored(chunk, dtype) else torch.empty(chunk.shape, dtype=dtype, device="cpu").copy_(chunk)
    if dtype != chunk.dtype and _count_finite(values) < _count_finite(chunk):
        raise CheckpointError(f"{key} has values that are too large for {dtype}. Export in bfloat16 or float32.")
    if values.numel():
        file.write(_bytes_of(values))


def _count_finite(values: Tensor) -> int:
    # torch has no such test for the 8-bit types.
    return int((values.float() if values.itemsize == 1 else values).isfinite().sum())
