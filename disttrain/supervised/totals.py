"""An update's loss and gradient norm over all ranks, from one read of the device and one collective."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from disttrain.backends import Backend
from disttrain.errors import ConfigurationError
from disttrain.runtime import comm
from disttrain.runtime.devices import read_together
from disttrain.shards.norms import LocalNorms, combine


def loss_terms(result: Any) -> dict[str, Tensor]:
    """Check what `loss_fn` returned, and give it as named zero-dimensional tensors."""
    if isinstance(result, Tensor) and not result.ndim:
        return {"loss": result}
    terms = dict(result) if isinstance(result, Mapping) else {"loss": result}
    if "loss" not in terms:
        raise ConfigurationError(f'loss_fn returned the terms {list(terms)}. Put their total under "loss".')
    for name, term in terms.items():
        if isinstance(term, (int, float)):
            term = torch.tensor(float(term))
        if not isinstance(term, Tensor) or term.numel() != 1:
            found = f"has the shape {list(term.shape)}" if isinstance(term, Tensor) else f"is a {type(term).__name__}"
            raise ConfigurationError(f"loss_fn must return a scalar, but its {name!r} {found}. Return the mean.")
        terms[name] = term.reshape(())
    return terms


@dataclass(slots=True)
class Totals:
    terms: dict[str, float]
    grad_norm: float
    usage_agrees: bool
    # This rank's losses, by the micro-batch's number in the window.
    local_losses: dict[int, float]


class Tally:
    """Collects the micro-batches' losses on the device."""

    def __init__(self) -> None:
        # Every term that any rank has reported, in an order that all share.
        self._names = ["loss"]
        self.clear(adds_up=False)

    def clear(self, adds_up: bool) -> None:
        self._adds_up = adds_up
        self._entries: list[tuple[int, str, float]] = []
        self._values: list[Tensor] = []

    def add(self, index: int, terms: dict[str, Tensor], weight: float) -> None:
        for name, value in terms.items():
            self._entries.append((index, name, weight))
            self._values.append(value.detach())

    def finish(self, backend: Backend, norm_type: float, known_norm: Tensor | None) -> Totals:
        local_norms = LocalNorms(backend.gradients(), norm_type) if known_norm is None else None
        read = read_together([*self._values, *(local_norms.tensors if local_norms else [known_norm])])
        losses, norms = read[: len(self._values)], read[len(self._values) :]
        norm = local_norms.total(norms) if local_norms else norms[0] * (comm.world.rank == 0)
        sums: dict[str, list[float]] = {}
        local_losses = {}
        for (index, name, weight), value in zip(self._entries, losses, strict=True):
            weighted = sums.setdefault(name, [0.0, 0.0])
            weighted[0] += weight * value
            weighted[1] += weight
            if name == "loss":
                local_losses[index] = value
        usage_agrees = True
        if comm.world.size > 1:
            sums, norm, usage_agrees = self._merge(sums, norm, norm_type, backend.usage_checksum())
        # A term that only some batches report is the mean over those.
        terms = {name: total if self._adds_up else total / weight for name, (total, weight) in sums.items() if weight}
        return Totals({"loss": math.nan} | terms, norm, usage_agrees, local_losses)

    def _merge(
        self, sums: dict[str, list[float]], norm: float, norm_type: float, usage: int
    ) -> tuple[dict[str, list[float]], float, bool]:
        has_news = any(name not in self._names for name in sums)
        values = [value for name in self._names for value in sums.get(name, (0.0, 0.0))]
        rules: list[comm.Rule] = [max, lambda norms: combine(norms, norm_type), comm.common, *[sum] * len(values)]
        any_news, total_norm, common_usage, *totals = comm.merge("step", [has_news, norm, usage, *values], rules)
        if any_news:
            reported = comm.gather_objects("compare the loss terms", list(sums))
            self._names = list(dict.fromkeys(self._names + [name for names in reported for name in names]))
            return self._merge(sums, norm, norm_type, usage)
        merged = {name: totals[2 * i : 2 * i + 2] for i, name in enumerate(self._names)}
        return merged, total_norm, common_usage == usage
