"""ZeRO reduces gradients in the order in which they arrive, and takes for granted that all ranks share that order.

Within a layer they may not: an LSTM takes another kernel for a batch whose sequences are equally long. So a module's
gradients are held until the last has come, and are then handed over in the order of its parameters.

Private: the two methods of ZeRO's optimizer that take a gradient, and that end a backward pass.
"""

import zlib
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from torch import Tensor


class ReductionOrder:
    def __init__(self, zero: Any, parameters: Mapping[str, Tensor]) -> None:
        # Equal on ranks that handed over the same gradients in the same order, since `clear`.
        self.checksum = 0
        self._zero = zero
        self._every_pass = getattr(zero, "partition_gradients", True)
        self._names = {id(parameter): name for name, parameter in parameters.items()}
        self._members: dict[str, list[str]] = defaultdict(list)
        for name in parameters:
            self._members[name.rpartition(".")[0]].append(name)
        self._held: dict[str, tuple[Any, ...]] = {}
        self._arrived: set[str] = set()
        self._reduce = zero.reduce_ready_partitions_and_remove_grads
        self._finish = zero.overlapping_partition_gradients_reduce_epilogue
        zero.reduce_ready_partitions_and_remove_grads = self._take
        zero.overlapping_partition_gradients_reduce_epilogue = self._end_pass

    def clear(self) -> None:
        self.checksum = 0
        self._held.clear()
        self._arrived.clear()

    def _take(self, parameter: Tensor, *group: int) -> None:
        name = self._names[id(parameter)]
        self._held[name] = (parameter, *group)
        # Stage 1 sums locally until the last micro-batch. What that one does not use stays held until its end.
        if not self._every_pass and not self._zero.is_gradient_accumulation_boundary():
            return
        self._arrived.add(name)
        members = self._members[name.rpartition(".")[0]]
        if self._arrived.issuperset(members):
            self._hand_over(members)

    def _hand_over(self, names: list[str]) -> None:
        for name in names:
            if name in self._held:
                self._arrived.discard(name)
                self.checksum = zlib.crc32(f"{name}\n".encode(), self.checksum)
                self._reduce(*self._held.pop(name))

    def _end_pass(self) -> None:
        self._hand_over(sorted(self._held))
        self.checksum = zlib.crc32(b"end", self.checksum)
        self._finish()
