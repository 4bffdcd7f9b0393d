"""Every rank's nested values on every rank, with the tensors going from device to device."""

from typing import Any

import torch
from torch import Tensor

from disttrain import nested
from disttrain.runtime import comm, torch_compat

# Each tensor starts at a multiple of this many bytes, so that it can be viewed in its own type.
_ALIGNMENT = 16


def gather_nested(purpose: str, value: Any, device: torch.device) -> list[Any]:
    """In rank order. This rank's entry is `value` itself; the others' tensors are on `device`, without a graph."""
    if comm.world.size == 1:
        return [value]
    pieces: list[Tensor] = []

    def outline(tensor: Tensor) -> Tensor:
        flat = tensor.detach().reshape(-1).to(device, copy=True, memory_format=torch.contiguous_format)
        pieces.extend([flat.view(torch.uint8), flat.new_zeros(-flat.nbytes % _ALIGNMENT, dtype=torch.uint8)])
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

    outlines = nested.map_all_tensors(outline, value)
    everyone = comm.gather_objects(purpose, (outlines, sum(map(len, pieces))))
    longest = max(length for _, length in everyone)
    received = torch.empty((comm.world.size, longest), dtype=torch.uint8, device=device)
    if longest:
        own = torch.cat([*pieces, received.new_zeros(longest - everyone[comm.world.rank][1])])
        torch_compat.all_gather_single(received.view(-1), own)
    rows = zip(everyone, received, strict=True)
    return [value if rank == comm.world.rank else _filled(found, row) for rank, ((found, _), row) in enumerate(rows)]


def _filled(outlines: Any, data: Tensor) -> Any:
    done = 0

    def fill(outline: Tensor) -> Tensor:
        nonlocal done
        start, done = done, done + outline.nbytes + -outline.nbytes % _ALIGNMENT
        return data[start : start + outline.nbytes].view(outline.dtype).view(outline.shape)

    return nested.map_all_tensors(fill, outlines)
