"""What a handler measured at one step."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from disttrain.shards.histograms import Histogram
from disttrain.shards.moments import Moments


@dataclass(slots=True)
class Record:
    """Values by tag."""

    scalars: dict[str, float] = field(default_factory=dict)
    histograms: dict[str, Histogram] = field(default_factory=dict)

    def to_plain(self) -> dict[str, Any]:
        histograms = {
            tag: [dataclasses.asdict(found.moments), found.limits.tolist(), found.counts.tolist()]
            for tag, found in self.histograms.items()
        }
        return {"scalars": self.scalars, "histograms": histograms}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> Record:
        histograms = {
            tag: Histogram(Moments(**moments), np.array(limits), np.array(counts))
            for tag, (moments, limits, counts) in plain["histograms"].items()
        }
        return cls(plain["scalars"], histograms)


class RecordWriter(Protocol):
    """A logger, as a handler sees it."""

    def write(self, record: Record, step: int) -> None: ...
