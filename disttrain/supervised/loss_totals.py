"""An update's loss and gradient norm over all ranks, from one read of the device and one collective."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from disttrain.backends import Parameters
from disttrain.data import MicroBatch
from disttrain.runtime import comm
from disttrain.runtime.devices import read_along
from disttrain.shards.norms import LocalNorms, combine
from disttrain.supervised.side_effects import SideEffects


@dataclass(slots=True)
class Totals:
    terms: dict[str, float]
    grad_norm: float
    # Whether `SideEffects.checksum` is the same on all ranks.
    checksums_agree: bool
    # This rank's losses, by the micro-batch's number in the window.
    local_losses: dict[int, float]
    # The values of the tensors that were read along.
    others: list[np.ndarray]


class LossAccumulator:
    """Collects the micro-batches' losses on the device."""

    def __init__(self, parameters: Parameters, side_effects: SideEffects, norm_type: float) -> None:
        self._parameters, self._side_effects, self._norm_type = parameters, side_effects, norm_type
        # Every term that any rank has reported, in an order that all share.
        self._names = ["loss"]
        self.clear(adds_up=False)

    def clear(self, adds_up: bool) -> None:
        self._adds_up = adds_up
        self._entries: list[tuple[int, str, float]] = []
        self._values: list[Tensor] = []

    def add(self, index: int, terms: dict[str, Tensor], micro: MicroBatch) -> None:
        for name, value in terms.items():
            weight = micro.weight if micro.term_weights is None or name == "loss" else micro.term_weights.get(name)
            if weight:
                self._entries.append((index, name, weight))
                self._values.append(value.detach())

    def finish(self, known_norm: Tensor | None, others: Sequence[Tensor] = ()) -> Totals:
        local_norms = LocalNorms(self._parameters.gradients(), self._norm_type) if known_norm is None else None
        read, arrays = read_along([*self._values, *(local_norms.tensors if local_norms else [known_norm])], others)
        losses, norms = read[: len(self._values)], read[len(self._values) :]
        if local_norms:
            norm = local_norms.total(norms)
        elif comm.world.rank == 0:
            norm = norms[0]
        else:
            # All ranks know the whole norm already, so only one of them may contribute it.
            norm = 0.0
        sums: dict[str, list[float]] = {}
        local_losses = {}
        for (index, name, weight), value in zip(self._entries, losses, strict=True):
            weighted = sums.setdefault(name, [0.0, 0.0])
            weighted[0] += weight * value
            weighted[1] += weight
            if name == "loss":
                local_losses[index] = value
        checksums_agree = True
        if comm.world.size > 1:
            sums, norm, checksums_agree = self._merge(sums, norm, self._side_effects.checksum())
        # A term that only some batches report is the mean over those.
        terms = {name: total if self._adds_up else total / weight for name, (total, weight) in sums.items() if weight}
        return Totals({"loss": math.nan} | terms, norm, checksums_agree, local_losses, arrays)

    def _merge(
        self, sums: dict[str, list[float]], norm: float, usage: int
    ) -> tuple[dict[str, list[float]], float, bool]:
        has_news = any(name not in self._names for name in sums)
        values = [value for name in self._names for value in sums.get(name, (0.0, 0.0))]
        rules: list[comm.Rule] = [max, lambda norms: combine(norms, self._norm_type), comm.common, *[sum] * len(values)]
        any_news, total_norm, common_usage, *totals = comm.merge("step", [has_news, norm, usage, *values], rules)
        if any_news:
            reported = comm.gather_objects("compare the loss terms", list(sums))
            self._names = list(dict.fromkeys(self._names + [name for names in reported for name in names]))
            return self._merge(sums, norm, usage)
        merged = {name: totals[2 * i : 2 * i + 2] for i, name in enumerate(self._names)}
        return merged, total_norm, common_usage == usage
