"""Writing safetensors files a piece at a time. The library's own writer wants all tensors in memory."""

import json
import os
import struct
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, cast

import safetensors.torch
import torch
from torch import Tensor

from disttrain.errors import CheckpointError
from disttrain.runtime import comm
from disttrain.stores import Location


class Staging:
    """Rank 0's files in a scratch folder, which are moved to their places once all are written."""

    def __init__(self, folder: Location, purpose: str) -> None:
        self._folder, self._purpose = folder, purpose
        self._scratch: Any = folder / f".unfinished.{uuid.uuid4().hex[:8]}"
        self._cleanup = ExitStack()

    @contextmanager
    def opened(self) -> Iterator[None]:
        with self._cleanup:
            self.on_first_rank(self._make_scratch)
            yield

    def _make_scratch(self) -> None:
        self._scratch.mkdir(parents=True, exist_ok=True)
        self._cleanup.callback(self._delete_scratch)

    def _delete_scratch(self) -> None:
        with suppress(OSError):
            for path in list(self._scratch.iterdir()):
                path.unlink()
            if isinstance(self._scratch, Path):
                self._scratch.rmdir()

    def on_first_rank(self, action: Callable[..., Any], *arguments: Any) -> Any:
        """If it fails, all ranks raise."""
        result = None
        with comm.failing_together(self._purpose, CheckpointError):
            if comm.world.rank == 0:
                result = action(*arguments)
        return result

    def write_text(self, name: str, text: str) -> None:
        self.on_first_rank((self._scratch / name).write_text, text, "utf-8")

    def write_tensors(
        self, name: str, outlines: Mapping[str, Tensor], pieces: Callable[[str], Iterator[Tensor]]
    ) -> None:
        """`outlines` have the types that the file is to hold."""
        # Wider types come first, which keeps every tensor aligned.
        keys = sorted(outlines, key=lambda key: -outlines[key].element_size())
        file = self.on_first_rank(self._begin_file, name, {key: outlines[key] for key in keys})
        for key in keys:
            for piece in pieces(key):
                self.on_first_rank(_append, file, key, piece, outlines[key].dtype)
        self.on_first_rank(_end_file, file, isinstance(self._folder, Path))

    def _begin_file(self, name: str, outlines: Mapping[str, Tensor]) -> BinaryIO:
        # Transformers refuses a file without this mark.
        header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
        end = 0
        for key, outline in outlines.items():
            start, end = end, end + outline.nbytes
            header[key] = {"dtype": _code_of(outline.dtype), "shape": list(outline.shape), "data_offsets": [start, end]}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        file = self._cleanup.enter_context((self._scratch / name).open("wb"))
        file.write(struct.pack("<Q", len(text)) + text)
        return cast(BinaryIO, file)

    def publish(self, is_outdated: Callable[[str], Any] = lambda name: False) -> None:
        """Also delete the folder's earlier files that would be taken for a part of these."""

        def move() -> None:
            written = sorted(path.name for path in self._scratch.iterdir())
            earlier: list[Location] = list(self._folder.iterdir())
            for path in earlier:
                if is_outdated(path.name) and path.name not in written:
                    path.unlink()
            for name in written:
                (self._scratch / name).replace(self._folder / name)
            self._cleanup.close()

        self.on_first_rank(move)


def _code_of(dtype: torch.dtype) -> str:
    """The format's name for a type, as the library writes it."""
    sample = safetensors.torch.save({"": torch.empty(0, dtype=dtype)})
    return str(json.loads(sample[8:])[""]["dtype"])


def _append(file: BinaryIO, key: str, piece: Tensor, dtype: torch.dtype) -> None:
    values = piece.to("cpu", dtype).contiguous()
    if dtype != piece.dtype and values.isinf().sum().item() > piece.isinf().sum().item():
        raise CheckpointError(f"{key} has values that are too large for {dtype}. Export in bfloat16 or float32.")
    if values.numel():
        file.write(values.reshape(-1).view(torch.uint8).numpy().data)


def _end_file(file: BinaryIO, on_disk: bool) -> None:
    if on_disk:
        file.flush()
        os.fsync(file.fileno())
    file.close()
