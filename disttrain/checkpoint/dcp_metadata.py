"""Reading the `.metadata` file of `torch.distributed.checkpoint` without running code from it.

torch's own reader hands the file to `pickle.load`.
"""

# Private: three of the names below. They stand in every such file, so torch cannot drop them.
# tests/checkpoint/test_checkpoint_format.py pins them.

import io
import pickle
from typing import Any

import torch
from torch.distributed.checkpoint import Metadata

from disttrain.errors import CheckpointError
from disttrain.stores import Location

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


class _DataOnlyUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _ALLOWED.get(module, ()):
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, and a checkpoint may hold only data")
        return super().find_class(module, name)


def read_metadata(path: Location) -> tuple[Metadata, set[str]]:
    """Return the metadata, and the names of the files that it points to."""
    with io.BytesIO(path.read_bytes()) as file:
        try:
            metadata = _DataOnlyUnpickler(file).load()
            return metadata, {entry.relative_path for entry in metadata.storage_data.values()}
        except Exception as error:
            raise CheckpointError(f"{path} was refused: {error}.") from error
