"""Checksums of tensors' bits, to compare them between ranks or over time."""

import zlib
from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from disttrain.runtime import comm

# A prime, so that no usual shape lines up with the grid, and the sign bits of a negated row do not cancel.
_COLUMNS = 1021
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@torch.no_grad()
def checksums(tensors: Mapping[str, Tensor]) -> dict[str, int]:
    """A checksum of each tensor's bits, with one wait for each device."""
    digests: dict[torch.device, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        digests[tensor.device][name] = _digest(tensor)
    found = {}
    for on_a_device in digests.values():
        joined = torch.cat(list(on_a_device.values())).cpu()
        for name, digest in zip(on_a_device, joined.split([len(each) for each in on_a_device.values()]), strict=True):
            found[name] = zlib.crc32(digest.numpy().data)
    return {name: found[name] for name in tensors}


def _digest(tensor: Tensor) -> Tensor:
    """The bits are laid out in a grid of integers, whose rows and columns are summed. Returns those sums as bytes.

    Integer sums wrap around, so no order of addition changes them. They need no wider copy of the tensor, which would
    take several times as long. A change escapes only if it cancels in its row and in its column.
    """
    if tensor.layout != torch.strided:
        tensor = tensor.to_sparse().coalesce().values()
    tensor = tensor.detach().resolve_conj().resolve_neg()
    flat = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).reshape(-1)
    words, rows = flat.view(_INTEGERS[flat.element_size()]), flat.numel() // _COLUMNS
    grid, rest = words[: rows * _COLUMNS].reshape(rows, _COLUMNS), words[rows * _COLUMNS :]
    return torch.cat([grid.sum(0, dtype=words.dtype), grid.sum(1, dtype=words.dtype), rest]).view(torch.uint8)


def first_difference(purpose: str, tensors: Mapping[str, Tensor]) -> str | None:
    """The name of a tensor that differs between ranks. All ranks call this, and get the same answer."""
    mine = checksums(tensors)
    # In the usual case, one number per rank is enough.
    if comm.all_equal(purpose, hash(tuple(mine.values())) % 2**52):
        return None
    everyone = comm.gather_objects(purpose, mine)
    shared = (name for name in everyone[0] if all(name in found for found in everyone))
    return next((name for name in shared if len({found[name] for found in everyone}) > 1), None)
