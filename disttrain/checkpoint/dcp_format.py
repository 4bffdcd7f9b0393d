"""Writes and reads shards in the format of `torch.distributed.checkpoint`, each tensor in its real shape.

Its writer and reader are driven directly, so nothing here communicates: a save can run in a thread, and
one process can read what many wrote.
"""

import io
import pickle
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.filesystem import FileSystem
from torch.distributed.checkpoint.metadata import MetadataIndex, StorageMeta, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.checkpoint.storage import WriteResult

from disttrain.checkpoint.manifest import describe_file
from disttrain.checkpoint.source import TensorSource
from disttrain.compat import torch_versions
from disttrain.errors import CheckpointError
from disttrain.runtime import progress
from disttrain.shards import Shard
from disttrain.shards import blocks as shard_blocks
from disttrain.stores import Location, RemotePath

INDEX = ".metadata"
# A store's client copies what it is given, so a large tensor goes to it in chunks.
_UPLOAD_BYTES = 2**23
# All that the index may refer to. Private: three of these names. Every index holds them, so torch cannot drop them.
_ALLOWED = {
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
}


class _WrittenBlock(NamedTuple):
    """Describes a block for the index. Rank 0 unpickles all of these, several times as fast as torch's own plans."""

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


class _StoreFiles(FileSystem):
    """Lets torch's writer and reader use a store. Its paths are the names of the files within one checkpoint."""

    def __init__(self, folder: RemotePath) -> None:
        self._folder = folder
        # Each file's size and checksum, which spares reading it back.
        self.written: dict[str, dict[str, int]] = {}

    @contextmanager
    def create_stream(self, path: Any, mode: str) -> Iterator[Any]:
        # An object appears whole, so the index needs no temporary name.
        name = str(path).removesuffix(".tmp")
        with (self._folder / name).open(mode) as stream:
            if mode == "rb":
                yield stream
            else:
                yield (checked := _ChecksumStream(stream))
                self.written[name] = {"bytes": checked.size, "crc32": checked.checksum}

    def concat_path(self, path: Any, suffix: str) -> str:
        return suffix

    def rename(self, path: Any, new_path: Any) -> None:
        pass

    def mkdir(self, path: Any) -> None:
        pass

    def exists(self, path: Any) -> bool:
        return False


class _ChecksumStream(io.RawIOBase):
    """Passes writes on to `stream`, and keeps their size and checksum."""

    def __init__(self, stream: Any) -> None:
        self._stream, self.size, self.checksum = stream, 0, 0

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self.size

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        for start in range(0, len(view), _UPLOAD_BYTES):
            chunk = view[start : start + _UPLOAD_BYTES]
            self._stream.write(chunk)
            self.size, self.checksum = self.size + len(chunk), zlib.crc32(chunk, self.checksum)
            progress.beat()
        return len(view)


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
            self.fs = _StoreFiles(folder)

    def describe(self, name: str) -> dict[str, int]:
        return self.fs.written[name] if isinstance(self.fs, _StoreFiles) else describe_file(self._folder / name)

    def storage_meta(self) -> StorageMeta:
        # torch's own would hold the folder's path, as a pickled object.
        return StorageMeta()


@torch_versions.silencing_checkpoint_writer()
def write_shards(folder: Location, rank: int, shards: Mapping[str, Shard]) -> Written:
    """Write and sync one rank's file."""
    blocks, items = {}, []
    for key, shard in shards.items():
        for offsets, block in _blocks(shard):
            index, chunk = MetadataIndex(key, offsets), dcp.ChunkStorageMetadata(offsets, block.shape)
            described = TensorWriteData(chunk, TensorProperties(block.dtype), torch.Size(shard.spec.shape))
            items.append(dcp.WriteItem(index, WriteItemType.SHARD, tensor_data=described))
            blocks[index] = block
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
    """Write the index of all ranks' files, and return its description for the manifest."""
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


class _DataOnlyUnpickler(pickle.Unpickler):
    """Reads the index without running code from it. torch's own reader hands it to `pickle.load`."""

    def find_class(self, module: str, name: str) -> Any:
        if name not in _ALLOWED.get(module, ()):
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, and a checkpoint may hold only data")
        return super().find_class(module, name)


class DcpReader(TensorSource):
    """The tensors of the checkpoint in `folder`, whose manifest lists `files`."""

    def __init__(self, folder: Location, files: Collection[str]) -> None:
        self.name, self._folder = str(folder), folder
        index = io.BytesIO((folder / INDEX).read_bytes())
        try:
            self._metadata: dcp.Metadata = _DataOnlyUnpickler(index).load()
            needed = {entry.relative_path for entry in self._metadata.storage_data.values()}
        except Exception as error:  # A broken pickle can raise anything.
            raise CheckpointError(f"{folder / INDEX} was refused: {error}.") from error
        if outside := needed.difference(files):
            raise CheckpointError(f"{folder / INDEX} was refused: {min(outside)} is no file of this checkpoint.")
        self._entries = cast(dict[str, dcp.TensorStorageMetadata], self._metadata.state_dict_metadata)
        self.shapes = {key: tuple(entry.size) for key, entry in self._entries.items()}
        self.dtypes = {key: entry.properties.dtype for key, entry in self._entries.items()}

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
            reader.fs = _StoreFiles(self._folder)
        reader.set_up_storage_reader(self._metadata, False)
        reader.read_data(dcp.LoadPlan(items), _BlockSink(blocks)).wait()
