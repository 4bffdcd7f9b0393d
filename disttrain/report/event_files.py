"""The scalars of a folder of TensorBoard event files, which may be unfinished or cut off.

TensorBoard's own reader checks each record in pure Python, which takes minutes on a run with histograms,
and does not say when it gives up on a file.
"""

import math
import os
import struct
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import google_crc32c
from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.util.tensor_util import make_ndarray

PATTERN = "*tfevents*"
# Values by step.
Series = dict[int, float]

_HEADER = struct.Struct("<QI")
_FOOTER = struct.Struct("<I")


@dataclass
class Log:
    """Tags are in the order in which they were first written, which for parameters is the model's."""

    scalars: dict[str, Series] = field(default_factory=lambda: defaultdict(dict))
    notes: list[str] = field(default_factory=list)
    started: float = math.inf
    # The step from which this log replaces what was written before it.
    resumed_at: float = math.inf

    def void_from(self, step: float) -> None:
        for series in self.scalars.values():
            for later in [logged for logged in series if logged >= step]:
                del series[later]


def read_folder(folder: Path) -> Log:
    merged = Log()
    logs = [_read_file(path) for path in sorted(folder.glob(PATTERN)) if path.is_file()]
    for log in sorted(logs, key=lambda log: log.started):
        merged.void_from(log.resumed_at)
        if (repeated := _first_repeated_step(merged, log)) is not None:
            merged.void_from(repeated)
            merged.notes.append(f"A later run in this folder repeats updates from {repeated} on; only it is shown.")
        # The latest run's order wins, in case the model changed.
        earlier = merged.scalars
        merged.scalars = {tag: earlier.get(tag, {}) | log.scalars.get(tag, {}) for tag in [*log.scalars, *earlier]}
        merged.notes += log.notes
    merged.scalars = {tag: dict(sorted(series.items())) for tag, series in merged.scalars.items() if series}
    return merged


def _first_repeated_step(earlier: Log, later: Log) -> int | None:
    pairs = [(earlier.scalars.get(tag), series) for tag, series in later.scalars.items() if series]
    return min((min(new) for old, new in pairs if old and min(new) < max(old)), default=None)


def _read_file(path: Path) -> Log:
    log = Log()
    try:
        for record in _records(path):
            event = Event.FromString(record)
            log.started = min(log.started, event.wall_time)
            if event.session_log.status == SessionLog.START:
                log.void_from(event.step)
                log.resumed_at = min(log.resumed_at, event.step)
            for value in event.summary.value:
                if value.HasField("simple_value"):
                    log.scalars[value.tag][event.step] = value.simple_value
                elif value.metadata.plugin_data.plugin_name == "scalars":
                    log.scalars[value.tag][event.step] = float(make_ndarray(value.tensor).item())
    except EOFError:
        log.notes.append(f"{path.name} ends in the middle of a record: the run is still writing, or was cut off.")
    except (DecodeError, ValueError):
        log.notes.append(f"{path.name} is damaged, and was read only up to the damage.")
    return log


def _records(path: Path) -> Iterator[bytes]:
    """Each record is a length, its checksum, the data and the data's checksum."""
    with path.open("rb") as file:
        # The size is fixed now, so that a run that is still writing cannot keep the reader here.
        left = os.fstat(file.fileno()).st_size
        while left:
            if left < _HEADER.size:
                raise EOFError
            header = file.read(_HEADER.size)
            length, checksum = _HEADER.unpack(header)
            _check(header[:8], checksum)
            left -= _HEADER.size + length + _FOOTER.size
            if left < 0:
                raise EOFError
            data = file.read(length)
            _check(data, *_FOOTER.unpack(file.read(_FOOTER.size)))
            yield data


def _check(data: bytes, masked: int) -> None:
    crc = google_crc32c.value(data)
    if ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF != masked:
        raise ValueError("wrong checksum")
