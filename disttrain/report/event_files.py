"""The scalars of a folder of TensorBoard event files, which may be unfinished or cut off.

TensorBoard's own reader checks each record in pure Python, which takes minutes on a run with histograms,
and does not say when it gives up on a file.
"""

import io
import json
import math
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.util.tensor_util import make_ndarray

from disttrain.logs import tags
from disttrain.logs.sinks.event_file import read_events
from disttrain.stores import Location

PATTERN = "*tfevents*"
# Values by step.
Series = dict[int, float]


@dataclass
class Log:
    """The scalars of event files. Tags are in the order of first writing, which for parameters is the model's."""

    scalars: dict[str, Series] = field(default_factory=lambda: defaultdict(dict))
    notes: list[str] = field(default_factory=list)
    # Those of the latest start.
    settings: dict[str, Any] = field(default_factory=dict)
    started: float = math.inf
    # The step from which this log replaces what was written before it.
    resumed_at: float = math.inf
    # The tags whose steps were not written in rising order.
    unordered: set[str] = field(default_factory=set)

    def read(self, event: Event) -> None:
        self.started = min(self.started, event.wall_time)
        if event.session_log.status == SessionLog.START:
            self.void_from(event.step)
            self.resumed_at = min(self.resumed_at, event.step)
        for value in event.summary.value:
            if value.HasField("simple_value"):
                self.add(value.tag, event.step, value.simple_value)
            elif value.metadata.plugin_data.plugin_name == "scalars":
                self.add(value.tag, event.step, float(make_ndarray(value.tensor).item()))
            elif value.tag == tags.SETTINGS:
                self.settings = dict(json.loads(b"".join(value.tensor.string_val), parse_constant=str))

    def add(self, tag: str, step: int, value: float) -> None:
        series = self.scalars[tag]
        if series and step < next(reversed(series)):
            self.unordered.add(tag)
        series[step] = value

    def put_in_order(self) -> None:
        while self.unordered:
            tag = self.unordered.pop()
            self.scalars[tag] = dict(sorted(self.scalars[tag].items()))

    def void_from(self, step: float) -> None:
        """Drop the values from `step` on. It looks only at those, since a run may have resumed hundreds of times."""
        self.put_in_order()
        for series in self.scalars.values():
            while series and next(reversed(series)) >= step:
                series.popitem()


def read_folder(folder: Location) -> Log:
    merged = Log()
    paths = [path for path in folder.glob(PATTERN) if not isinstance(path, Path) or path.is_file()]
    logs = [_read_file(path) for path in sorted(paths, key=lambda path: path.name)]
    for log in sorted(logs, key=lambda log: log.started):
        merged.void_from(log.resumed_at)
        if (repeated := _first_repeated_step(merged, log)) is not None:
            merged.void_from(repeated)
            merged.notes.append(f"A later run in this folder repeats updates from {repeated} on; only it is shown.")
        for tag, series in log.scalars.items():
            merged.scalars.setdefault(tag, {}).update(series)
        # The latest run's order wins, in case the model changed.
        merged.scalars = {tag: merged.scalars[tag] for tag in [*log.scalars, *merged.scalars]}
        merged.notes += log.notes
        merged.settings = log.settings or merged.settings
    merged.scalars = {tag: series for tag, series in merged.scalars.items() if series}
    return merged


def _first_repeated_step(earlier: Log, later: Log) -> int | None:
    pairs = [(earlier.scalars.get(tag), next(iter(series))) for tag, series in later.scalars.items() if series]
    return min((first for old, first in pairs if old and first < next(reversed(old))), default=None)


def _read_file(path: Location) -> Log:
    log = Log()
    try:
        # In a store, a running job replaces its newest file, so that is fetched in one request.
        with path.open("rb") if isinstance(path, Path) else io.BytesIO(path.read_bytes()) as file:
            for event in read_events(file):
                log.read(event)
    except EOFError:
        log.notes.append(f"{path.name} ends in the middle of a record: the run is still writing, or was cut off.")
    except (DecodeError, ValueError, RecursionError):
        log.notes.append(f"{path.name} is damaged, and was read only up to the damage.")
    log.put_in_order()
    return log
