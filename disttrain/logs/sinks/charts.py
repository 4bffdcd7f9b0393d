"""The layout of TensorBoard's Custom Scalars tab."""

from tensorboard.compat.proto import event_pb2, types_pb2
from tensorboard.plugins.custom_scalar import layout_pb2, metadata

from disttrain.logs import tags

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


def layout_event(step: int) -> event_pb2.Event:
    layout = layout_pb2.Layout()
    for section, charts in _CHARTS.items():
        category = layout.category.add(title=section, closed=section in _CLOSED_SECTIONS)
        for title, patterns in charts.items():
            category.chart.add(title=title).multiline.tag.extend(f"^{pattern}$" for pattern in patterns)
    event = event_pb2.Event(step=step)
    value = event.summary.value.add(tag=metadata.CONFIG_SUMMARY_TAG, metadata=metadata.create_summary_metadata())
    value.tensor.dtype = types_pb2.DT_STRING
    value.tensor.string_val.append(layout.SerializeToString())
    return event
