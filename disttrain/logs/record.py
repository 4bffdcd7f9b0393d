"""What a handler measured at one step."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import HistogramProto

from disttrain.shards.histograms import Histogram
from disttrain.shards.moments import Moments

_LIMITS, _COUNTS = HistogramProto.BUCKET_LIMIT_FIELD_NUMBER, HistogramProto.BUCKET_FIELD_NUMBER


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
            written.MergeFromString(_packed(_LIMITS, histogram.limits) + _packed(_COUNTS, histogram.counts))
        return event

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


def _packed(field_number: int, values: np.ndarray) -> bytes:
    """A repeated double in protobuf's wire format. Adding the numbers one by one takes ten times as long."""
    size = 8 * len(values)
    # Wire type 2, then the size as a varint of two bytes, which holds up to 2,047 numbers.
    return bytes([field_number << 3 | 2, size & 0x7F | 0x80, size >> 7]) + values.astype("<f8").tobytes()
