"""What a pass used: the parameters that its backward pass reached, and the modules that it called."""

import functools
import zlib
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from disttrain.errors import RankMismatchError
from disttrain.runtime import comm

_END = "no further module"


class Usage:
    """Records which parameters a window's backward passes reached.

    Plain PyTorch leaves an unused parameter alone. Distributed backends give it a gradient of zeros, which weight
    decay and momentum would act on, so they need to know.
    """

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


class CallOrder:
    """Stops ranks that call different modules, before the backend's own collectives would abort or hang.

    The ranks compare each call of their first pass. Later they meet only where a pass differs from that.
    """

    def __init__(self) -> None:
        # By kind of pass, the calls that all ranks have made. None once these were seen to vary.
        self._agreed: dict[Hashable, list[str] | None] = {}
        self._calls: list[str] | None = None
        self._expected: list[str] | None = None

    @contextmanager
    def recording(self, kind: Hashable) -> Iterator[None]:
        """Record one forward pass, and compare it with the earlier ones of its `kind`."""
        if self._calls is not None or comm.world.size == 1:
            yield
            return
        calls = self._calls = []
        self._expected = self._agreed.get(kind)
        try:
            yield
            self.note(_END)
        finally:
            self._calls = None
        self._agreed[kind] = calls if self._agreed.get(kind, calls) == calls else None

    def note(self, name: str) -> None:
        """Record a call of the module `name`, before it gathers its weights."""
        if self._calls is None:
            return
        if self._expected is not None and self._expected[len(self._calls)] != name:
            self._expected = None
            # A rank that has gone on as before is inside the backend, and cannot answer.
            comm.expect_all(f"{name}, unlike in earlier passes")
        self._calls.append(name)
        if self._expected is None and len(set(names := comm.gather_objects("run the model's next module", name))) > 1:
            raise RankMismatchError(
                f"The ranks call different modules ({comm.describe_ranks(names)}), but each module's weights are "
                "gathered from all of them. Call the same modules for every batch, or use ZeRO-2 or DDP."
            )
