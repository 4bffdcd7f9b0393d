"""Which parameters a window's backward passes reached.

Plain PyTorch leaves an unused parameter alone. Distributed backends give it a gradient of zeros, which
weight decay and momentum would act on, so they need to know.
"""

import functools
import zlib
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from disttrain.runtime import comm


class Usage:
    def __init__(self) -> None:
        self.used: set[str] = set()
        # The parameters that the latest backward pass visited, with a gradient or without.
        self.visited: list[str] = []
        # Called with each parameter's gradient from one micro-batch, before any accumulation or reduction.
        self.observers: list[Callable[[Tensor | None], None]] = []
        self.watching = False
        self._hooks: list[tuple[Any, Any]] = []

    def watch(self, parameters: Mapping[str, Tensor], like_ddp: bool = False) -> None:
        """With `like_ddp`, hook the very nodes that DDP hooks. Holding them fixes a shape, which ZeRO-3 changes."""
        self.stop()
        self.watching = True
        for name, parameter in parameters.items():
            if parameter.requires_grad and like_ddp:
                node = get_gradient_edge(parameter).node
                self._hooks.append((node, node.register_prehook(functools.partial(self._visit, name))))
            elif parameter.requires_grad:
                self._hooks.append((None, parameter.register_hook(functools.partial(self.note, name))))

    def stop(self) -> None:
        for _, handle in self._hooks:
            handle.remove()
        self._hooks.clear()

    def note(self, name: str, gradient: Tensor | None) -> None:
        self.visited.append(name)
        if gradient is not None:
            self.used.add(name)
        for observer in self.observers:
            observer(gradient)

    def _visit(self, name: str, gradients: tuple[Tensor | None, ...]) -> None:
        self.note(name, gradients[0])

    def checksum(self) -> int:
        return zlib.crc32("\n".join(sorted(self.used)).encode())

    def used_on_any_rank(self, ranks_agree: bool) -> set[str]:
        if ranks_agree:
            return self.used
        return set().union(*comm.gather_objects("compare the used parameters", self.used))
