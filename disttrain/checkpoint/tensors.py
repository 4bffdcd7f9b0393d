"""Shards in and out of `torch.distributed.checkpoint`, each tensor in its real shape.

Its writer and reader are driven directly, so nothing here communicates: a save can run in a thread, and
one process can read what many wrote.
"""

from collections.abc import Collection, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex, StorageMeta, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.checkpoint.storage import WriteResult

from disttrain.checkpoint.dcp_metadata import read_metadata
from disttrain.checkpoint.dcp_stores import StoreFiles
from disttrain.checkpoint.manifest import describe_file
from disttrain.errors import CheckpointError
from disttrain.runtime import progress, torch_compat
from disttrain.shards import Shard, whole_shard
from disttrain.shards import blocks as shard_blocks
from disttrain.stores import Location

INDEX = ".metadata"


class _WrittenBlock(NamedTuple):
    """Rank 0 unpickles one for every block of every rank, which for torch's own plans takes several times as long."""

    key: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    size_in_bytes: int
    # torch's record of the place in the file.
    storage: Any


class Written(NamedTuple):
    """One rank's file."""

    blocks: list[_WrittenBlock]
    # For the manifest.
    description: dict[str, int]


def file_of_rank(rank: int) -> str:
    return f"__{rank}_0.distcp"


def _blocks(shard: Shard) -> Iterator[tuple[torch.Size, Tensor]]:
    return ((torch.Size(offsets), block) for offsets, block in shard_blocks(shard))


class _BlockSource(dcp.DefaultSavePlanner):
    def __init__(self, blocks: dict[MetadataIndex, Tensor]) -> None:
        super().__init__()
        self._blocks = blocks

    def resolve_data(self, write_item: dcp.WriteItem) -> Tensor:
        progress.beat()
        return self._blocks[write_item.index]


class _BlockSink(dcp.DefaultLoadPlanner):
    def __init__(self, blocks: dict[MetadataIndex, Tensor]) -> None:
        super().__init__()
        self._blocks = blocks

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        progress.beat()
        return self._blocks[index]


class _Writer(dcp.FileSystemWriter):
    def __init__(self, folder: Location) -> None:
        self._folder, on_disk = folder, isinstance(folder, Path)
        # To copy ahead, torch would pin each block and wait on the thread's device, which in a new thread is GPU 0.
        super().__init__(str(folder), sync_files=on_disk, per_thread_copy_ahead=0)
        if not isinstance(folder, Path):
            self.fs = StoreFiles(folder)

    def describe(self, name: str) -> dict[str, int]:
        return self.fs.written[name] if isinstance(self.fs, StoreFiles) else describe_file(self._folder / name)

    def storage_meta(self) -> StorageMeta:
        # torch's own would hold the folder's path, as a pickled object.
        return StorageMeta()


def write_shards(folder: Location, rank: int, shards: Mapping[str, Shard]) -> Written:
    """Write and sync one rank's file."""
    blocks, items = {}, []
    for key, shard in shards.items():
        for offsets, block in _blocks(shard):
            index, chunk = MetadataIndex(key, offsets), dcp.ChunkStorageMetadata(offsets, block.shape)
            described = TensorWriteData(chunk, TensorProperties(block.dtype), torch.Size(shard.spec.shape))
            items.append(dcp.WriteItem(index, WriteItemType.SHARD, tensor_data=described))
            blocks[index] = block
    torch_compat.silence_checkpoint_writer()
    writer = _Writer(folder)
    writer.set_up_storage_writer(False, rank=rank, use_collectives=False)
    plan = writer.prepare_local_plan(dcp.SavePlan(items))
    written = []
    for result in writer.write_data(plan, _BlockSource(blocks)).wait():
        key, block = result.index.fqn, blocks[result.index]
        written.append(
            _WrittenBlock(
                key=key,
                shape=shards[key].spec.shape,
                dtype=block.dtype,
                offsets=tuple(result.index.offset or ()),
                sizes=tuple(block.shape),
                size_in_bytes=result.size_in_bytes,
                storage=result.storage_data,
            )
        )
    return Written(written, writer.describe(file_of_rank(rank)))


def write_index(folder: Location, everyone: list[Written]) -> dict[str, int]:
    """Returns its description for the manifest."""
    entries: dict[str, Any] = {}
    results = []
    for block in chain.from_iterable(written.blocks for written in everyone):
        if block.key not in entries:
            entries[block.key] = dcp.TensorStorageMetadata(TensorProperties(block.dtype), torch.Size(block.shape), [])
        offsets = torch.Size(block.offsets)
        entries[block.key].chunks.append(dcp.ChunkStorageMetadata(offsets, torch.Size(block.sizes)))
        results.append(WriteResult(MetadataIndex(block.key, offsets), block.size_in_bytes, block.storage))
    for key, entry in entries.items():
        if (stored := sum(chunk.sizes.numel() for chunk in entry.chunks)) != entry.size.numel():
            raise CheckpointError(f"The ranks hold {stored} of the {entry.size.numel()} elements of {key}.")
    writer = _Writer(folder)
    writer.finish(dcp.Metadata(entries), [results])
    return writer.describe(INDEX)


class TensorReader:
    def __init__(self, folder: Location, files: Collection[str]) -> None:
        self._folder = folder
        self._metadata, needed = read_metadata(folder / INDEX)
        if outside := needed.difference(files):
            raise CheckpointError(f"{folder / INDEX} was refused: {min(outside)} is no file of this checkpoint.")
        self._entries = cast(dict[str, dcp.TensorStorageMetadata], self._metadata.state_dict_metadata)
        self.shapes = {key: tuple(self._entries[key].size) for key in self._entries}

    def dtype_of(self, key: str) -> torch.dtype:
        return self._entries[key].properties.dtype

    def holds(self, prefix: str) -> bool:
        return any(key.startswith(prefix) for key in self.shapes)

    def read_into(self, shards: Mapping[str, Shard]) -> None:
        blocks: dict[MetadataIndex, Tensor] = {}
        items = []
        for key, shard in shards.items():
            if self.shapes.get(key) != shard.spec.shape:
                raise CheckpointError(f"{self._folder} holds no {key} of the shape {list(shard.spec.shape)}.")
            local = {offsets: block for offsets, block in _blocks(shard) if block.numel()}
            chunks = [dcp.ChunkStorageMetadata(offsets, block.shape) for offsets, block in local.items()]
            reads = create_read_items_for_chunk_list(key, self._entries[key], chunks)
            if sum(read.lengths.numel() for read in reads) != sum(block.numel() for block in local.values()):
                raise CheckpointError(f"{self._folder} holds only a part of {key}.")
            blocks |= {MetadataIndex(key, offsets): block for offsets, block in local.items()}
            items += reads
        reader = dcp.FileSystemReader(str(self._folder))
        if not isinstance(self._folder, Path):
            reader.fs = StoreFiles(self._folder)
        reader.set_up_storage_reader(self._metadata, False)
        reader.read_data(dcp.LoadPlan(items), _BlockSink(blocks)).wait()

    def read_whole(self, keys: Collection[str]) -> dict[str, Tensor]:
        found = {key: torch.empty(self.shapes[key], dtype=self.dtype_of(key)) for key in keys}
        self.read_into({key: whole_shard(tensor, key) for key, tensor in found.items()})
        return found
