"""A model's buffers: copying them, putting them back, and giving every rank those of rank 0."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from disttrain.compat import torch_internals
from disttrain.compat.torch_internals import buffer_of
from disttrain.models.tensors import copy_from_first_rank
from disttrain.runtime import comm


class Buffers:
    """The persistent buffers by plain name. A module may replace one, resize it, or set it to None."""

    def __init__(self, modules: Iterable[tuple[str, nn.Module]]) -> None:
        self.slots = {
            f"{path}.{attribute}".lstrip("."): (module, attribute)
            for path, module in modules
            for attribute in torch_internals.buffer_table(module).keys()  # noqa: SIM118 (A scripted module's table cannot be iterated.)
            if torch_internals.is_persistent(module, attribute)
        }
        self.at_first = set(self.current())
        self.adopt()

    def adopt(self) -> None:
        """Note the tensors that may be written to. One that `forward` puts in their place may be part of a batch."""
        self._own = self.current()
        self._sparse_versions = self._versions_of_sparse()

    def current(self) -> dict[str, Tensor]:
        return {name: buffer for name, slot in self.slots.items() if (buffer := buffer_of(*slot)) is not None}

    def copy(self) -> dict[str, Tensor | None]:
        copies: dict[str, Tensor | None] = {}
        for name, slot in self.slots.items():
            buffer = buffer_of(*slot)
            copies[name] = None if buffer is None else (buffer.detach() if buffer.requires_grad else buffer).clone()
        return copies

    def restore(self, copies: Mapping[str, Tensor | None], device: torch.device) -> None:
        for name, values in copies.items():
            buffer = getattr(*self.slots[name], None)
            if values is None or buffer is None:
                self._replace(name, values, device)
            elif buffer.shape != values.shape:
                self._replace(name, values, buffer.device)
            elif is_sparse(buffer):
                self._replace(name, values.to_sparse(layout=buffer.layout), buffer.device)
            elif self._is_writable(name, buffer):
                buffer.detach().copy_(values)
            else:
                self._replace(name, values.to(buffer.dtype), buffer.device)

    def _is_writable(self, name: str, buffer: Tensor) -> bool:
        expanded = 0 in buffer.stride() and not buffer.is_contiguous()
        return buffer is self._own.get(name) and not expanded

    def _replace(self, name: str, values: Tensor | None, device: torch.device) -> None:
        if values is not None:
            values = self._own[name] = values.detach().to(device, copy=True)
        setattr(*self.slots[name], values)

    def _versions_of_sparse(self) -> dict[str, tuple[Tensor, int]]:
        return {
            name: (buffer, torch_internals.version_of(buffer))
            for name, buffer in self.current().items()
            if is_sparse(buffer)
        }

    def _layouts(self) -> dict[str, str]:
        """What must be equal on all ranks for a buffer to travel in a plain broadcast."""
        layouts = dict.fromkeys(self.slots, "none")
        for name, buffer in self.current().items():
            if is_sparse(buffer):
                earlier, version = self._sparse_versions.get(name, (None, 0))
                layouts[name] = (
                    "unchanged" if buffer is earlier and torch_internals.version_of(buffer) == version else "sparse"
                )
            else:
                layouts[name] = f"{buffer.shape} {buffer.dtype}"
        return layouts

    def describe(self) -> bytes:
        """Equal on ranks whose buffers have the same layouts."""
        return "\n".join(self._layouts().values()).encode()

    def share(self, layouts_agree: bool, device: torch.device) -> None:
        """Give every rank the buffers of rank 0."""
        mine, buffers = self._layouts(), self.current()
        everyone = [mine] if layouts_agree else comm.gather_objects("compare the buffers", mine)
        odd = [name for name in mine if mine[name] == "sparse" or any(found[name] != mine[name] for found in everyone)]
        if odd:
            sent = {name: buffers[name].detach().cpu() for name in odd if name in buffers}
            received = comm.broadcast_object("share the buffers", sent)
            if comm.world.rank:
                for name in odd:
                    self._replace(name, received.get(name), buffers[name].device if name in buffers else device)
            self._sparse_versions = self._versions_of_sparse()
        plain = []
        for name, buffer in buffers.items():
            if name in odd or is_sparse(buffer):
                continue
            if not self._is_writable(name, buffer):
                self._replace(name, buffer.contiguous(), buffer.device)
            plain.append(self._own[name])
        copy_from_first_rank(plain, device)


def is_sparse(tensor: Tensor) -> bool:
    return tensor.layout != torch.strided
