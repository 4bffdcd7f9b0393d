"""A record as a TensorBoard event."""

import json
from typing import Any

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import HistogramProto
from tensorboard.compat.proto.types_pb2 import DT_STRING

from disttrain.logs import tags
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


def settings_event(settings: dict[str, Any], step: int) -> Event:
    event = Event(step=step)
    value = event.summary.value.add(tag=tags.SETTINGS)
    value.metadata.plugin_data.plugin_name, value.tensor.dtype = "text", DT_STRING
    # TensorBoard reads text as Markdown, in which indented lines stay as they are.
    lines = json.dumps(settings, indent=0).splitlines()
    value.tensor.string_val.append("\n".join(f"    {line}" for line in lines).encode())
    return event


def _packed(field_number: int, values: np.ndarray) -> bytes:
    """A repeated double in protobuf's wire format. Adding the numbers one by one takes ten times as long."""
    size = 8 * len(values)
    # Wire type 2, then the size as a varint of two bytes, which holds up to 2,047 numbers.
    return bytes([field_number << 3 | 2, size & 0x7F | 0x80, size >> 7]) + values.astype("<f8").tobytes()
