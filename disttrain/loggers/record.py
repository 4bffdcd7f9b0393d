"""What a handler measured at one step."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event

from disttrain.stats.histograms import Histogram
from disttrain.stats.moments import Moments


@dataclass(slots=True)
class Record:
    scalars: dict[str, float] = field(default_factory=dict)
    histograms: dict[str, Histogram] = field(default_factory=dict)

    def to_event(self, step: int) -> Event:
        event = Event(step=step)
        add = event.summary.value.add
        for tag, value in self.scalars.items():
            add(tag=tag, simple_value=value)
        for tag, histogram in self.histograms.items():
            moments, written = histogram.moments, add(tag=tag).histo
            written.num, written.min, written.max = moments.count, moments.minimum, moments.maximum
            written.sum, written.sum_squares = moments.total, moments.squares
            written.bucket_limit.extend(histogram.limits)
            written.bucket.extend(histogram.counts)
        return event

    def to_plain(self) -> dict[str, Any]:
        histograms = {tag: [dataclasses.asdict(h.moments), h.limits, h.counts] for tag, h in self.histograms.items()}
        return {"scalars": self.scalars, "histograms": histograms}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> Record:
        histograms = {tag: Histogram(Moments(**found[0]), *found[1:]) for tag, found in plain["histograms"].items()}
        return cls(plain["scalars"], histograms)
