"""TensorBoard's events for a record, for a run's settings, and for the layout of the Custom Scalars tab."""

import json
from typing import Any

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import HistogramProto
from tensorboard.compat.proto.types_pb2 import DT_STRING
from tensorboard.plugins.custom_scalar import layout_pb2, metadata

from disttrain.logs import tags
from disttrain.logs.record import Record

_LIMITS, _COUNTS = HistogramProto.BUCKET_LIMIT_FIELD_NUMBER, HistogramProto.BUCKET_FIELD_NUMBER
# By section and title, patterns that match the whole tags which each chart draws.
_CHARTS = {
    "Training": {
        "Loss": [f"{tags.LOSS}(/.*)?", "(validation|val|test)/loss"],
        "Gradient norm, before and after clipping": [f"{tags.GRAD_NORM}(_clipped)?"],
        "Learning rate": [f"{tags.LEARNING_RATE}/.*"],
    },
    "Health and speed": {
        "Skipped updates": [tags.SKIPPED_UPDATES],
        "Share of updates clipped": [tags.CLIPPED_SHARE],
        "Loss scale (fp16)": [tags.LOSS_SCALE],
        "Samples per second": [tags.SAMPLES_PER_SECOND],
        "Seconds waiting for data": [tags.DATA_WAIT_SECONDS],
    },
    "Layers": {
        "Gradient norm": [f"{tags.GRADS_NORM}/.*"],
        "Update over weight": [f"{tags.UPDATE_RATIO}/.*"],
        "Weight norm": [f"{tags.WEIGHTS_NORM}/.*"],
    },
}
# If it were open, it would fetch hundreds of curves for a large model.
_CLOSED_SECTIONS = ("Layers",)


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


def layout_event(step: int) -> Event:
    layout = layout_pb2.Layout()
    for section, charts in _CHARTS.items():
        category = layout.category.add(title=section, closed=section in _CLOSED_SECTIONS)
        for title, patterns in charts.items():
            category.chart.add(title=title).multiline.tag.extend(f"^{pattern}$" for pattern in patterns)
    event = Event(step=step)
    value = event.summary.value.add(tag=metadata.CONFIG_SUMMARY_TAG, metadata=metadata.create_summary_metadata())
    value.tensor.dtype = DT_STRING
    value.tensor.string_val.append(layout.SerializeToString())
    return event


def _packed(field_number: int, values: np.ndarray) -> bytes:
    """Encode a repeated double in protobuf's wire format. Adding the numbers one by one takes ten times as long."""
    size = 8 * len(values)
    # Wire type 2, then the size as a varint of two bytes, which holds up to 2,047 numbers.
    return bytes([field_number << 3 | 2, size & 0x7F | 0x80, size >> 7]) + values.astype("<f8").tobytes()
