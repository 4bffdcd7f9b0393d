"""The layout of TensorBoard's Custom Scalars tab."""

from collections.abc import Collection, Mapping, Sequence

from tensorboard.compat.proto import event_pb2, types_pb2
from tensorboard.plugins.custom_scalar import layout_pb2, metadata


def layout_event(
    sections: Mapping[str, Mapping[str, Sequence[str]]], closed: Collection[str], step: int
) -> event_pb2.Event:
    """`sections` gives, by section and chart title, patterns that match whole tags."""
    layout = layout_pb2.Layout()
    for section, charts in sections.items():
        category = layout.category.add(title=section, closed=section in closed)
        for title, patterns in charts.items():
            category.chart.add(title=title).multiline.tag.extend(f"^{pattern}$" for pattern in patterns)
    event = event_pb2.Event(step=step)
    value = event.summary.value.add(tag=metadata.CONFIG_SUMMARY_TAG, metadata=metadata.create_summary_metadata())
    value.tensor.dtype = types_pb2.DT_STRING
    value.tensor.string_val.append(layout.SerializeToString())
    return event
