"""A record as a TensorBoard event."""

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import HistogramProto

from disttrain.logs.record import Record

_LIMITS, _COUNTS = HistogramProto.BUCKET_LIMIT_FIELD_NUMBER, HistogramProto.BUCKET_FIELD_NUMBER


def to_event(record: Record, step: int) -> Event:
    event = Event(step=step)
    add = event.summary.value.add
    for tag, value in record.scalars.items():
        add(tag=tag, simple_value=value)
    for tag, histogram in record.histograms.items():
        moments, written = histogram.moments, add(tag=tag).histo
        written.num, written.min, written.max = moments.count, moments.minimum, moments.maximum
        written.sum, written.sum_squares = moments.total, moments.squares
        written.MergeFromString(_packed(_LIMITS, histogram.limits) + _packed(_COUNTS, histogram.counts))
    return event


def _packed(field_number: int, values: np.ndarray) -> bytes:
    """A repeated double in protobuf's wire format. Adding the numbers one by one takes ten times as long."""
    size = 8 * len(values)
    # Wire type 2, then the size as a varint of two bytes, which holds up to 2,047 numbers.
    return bytes([field_number << 3 | 2, size & 0x7F | 0x80, size >> 7]) + values.astype("<f8").tobytes()
