"""Holds gradients back, and hands them to ZeRO in a fixed order.

ZeRO reduces gradients in the order in which they arrive, and takes for granted that all ranks share that order. They
may not: a batch may leave a head unused, and an LSTM takes another kernel if its sequences are equally long.
"""

import zlib
from collections import defaultdict
from collections.abc import Callable, Mapping

from torch import Tensor

from disttrain import graphs
from disttrain.backends.zero.compat import Partitions, Partitions12
from disttrain.errors import ConfigurationError

# With this many gradients waiting, the graph is asked whether the one that they wait for will come.
_MOST_HELD = 32


class ReductionOrder:
    """For stage 3, whose ranks call the same modules: a module's gradients go once all have come, in its own order.

    `is_ours` says whether the running backward pass is that of this model's trainer.
    """

    def __init__(self, partitions: Partitions, parameters: Mapping[str, Tensor], is_ours: Callable[[], bool]) -> None:
        # Equal on ranks that handed over the same gradients in the same order, since `clear`.
        self.checksum = 0
        self._parameters, self._is_ours = parameters, is_ours
        self._names = {id(parameter): name for name, parameter in parameters.items()}
        self._members: dict[str, list[str]] = defaultdict(list)
        for name in parameters:
            self._members[name.rpartition(".")[0]].append(name)
        # The arguments with which ZeRO would have reduced each gradient.
        self._held: dict[str, tuple[Tensor | int, ...]] = {}
        # Whether this pass leaves its gradients whole, for a later one to add to, and those that wait so.
        self.defers = False
        self._deferred: dict[str, tuple[Tensor | int, ...]] = {}
        self._reduce, self._finish = partitions.intercept_reduction(self._take, self._end_pass)

    def clear(self) -> None:
        self.checksum = 0
        self._held.clear()
        self._deferred.clear()

    def begin_pass(self, loss: Tensor | None) -> None:
        pass

    def _take(self, parameter: Tensor, *group: int) -> None:
        if not self._is_ours():
            parameter.grad = None  # As the zero_grad before this model's own backward pass would.
            return
        name = self._names[id(parameter)]
        if self.defers:
            self._deferred[name] = (parameter, *group)
        else:
            self._held[name] = (parameter, *group)
            self._arrived(name)

    def _arrived(self, name: str) -> None:
        members = self._members[name.rpartition(".")[0]]
        if self._held.keys() >= set(members):
            self._hand_over(members)

    def _hand_over(self, names: list[str]) -> None:
        for name in names:
            self.checksum = zlib.crc32(f"{name}\n".encode(), self.checksum)
            self._deferred.pop(name, None)
            self._reduce(*self._held.pop(name))

    def _flush(self) -> None:
        self._held |= self._deferred
        self._hand_over(sorted(self._held))

    def _end_pass(self) -> None:
        if self._is_ours() and not self.defers:
            self._flush()
            self.checksum = zlib.crc32(b"end", self.checksum)
            self._finish()


class FullOrder(ReductionOrder):
    """For stages 1 and 2: every gradient goes, from the last parameter to the first, and an absent one as zeros."""

    def __init__(self, partitions: Partitions12, parameters: Mapping[str, Tensor], is_ours: Callable[[], bool]) -> None:
        super().__init__(partitions, parameters, is_ours)
        self._partitions = partitions
        self._order = list(parameters)[::-1]
        self._groups = partitions.groups_by_id()
        self.begin_pass(None)

    def begin_pass(self, loss: Tensor | None) -> None:
        self._loss, self._next = loss, 0
        self._unreached: set[str] | None = None
        self._zeroed: set[str] = set()
        self._has_arrivals = False

    def _arrived(self, name: str) -> None:
        if not self._partitions.reduces_this_pass():
            del self._held[name]
            return
        if name in self._zeroed:
            raise ConfigurationError(
                f"{name} got a gradient from a backward pass within the backward pass, after ZeRO had taken it for "
                "unused. For activation checkpointing, pass use_reentrant=False."
            )
        self._has_arrivals = True
        if self._unreached is None and len(self._held) > _MOST_HELD:
            self._unreached = self._find_unreached()
        self._advance(lambda name: name in self._held or name in (self._unreached or ()))

    def _find_unreached(self) -> set[str]:
        nodes = {} if self._loss is None else graphs.readers(self._loss)
        # Reentrant checkpointing hides parameters from the graph.
        if not nodes or any("Checkpoint" in node.name() for node in nodes):
            return set()
        reached = {id(node.variable) for node in nodes if hasattr(node, "variable")}
        return {name for name, parameter in self._parameters.items() if id(parameter) not in reached}

    def _advance(self, is_ready: Callable[[str], bool]) -> None:
        while self._next < len(self._order) and is_ready(name := self._order[self._next]):
            if name not in self._held:
                self._hold_zeros_for(name)
            self._next += 1
            self._hand_over([name])

    def _hold_zeros_for(self, name: str) -> None:
        parameter = self._parameters[name]
        self._partitions.fill_absent_gradient(parameter)
        self._zeroed.add(name)
        self._held[name] = parameter, self._groups[id(parameter)]

    def _flush(self) -> None:
        if self._has_arrivals or self._deferred:
            self._advance(lambda _: True)
        # What is left has come twice, which ZeRO itself reports.
        super()._flush()
        self.begin_pass(self._loss)
