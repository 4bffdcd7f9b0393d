"""Keeps Ignite's metrics from reducing across ranks, for when each rank has already seen all the data."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def ignite_as_one_process() -> Iterator[None]:
    # Private: Ignite finds the process group by itself, and has no public switch against that.
    utils: Any = importlib.import_module("ignite.distributed.utils")
    model, needs_sync = utils._model, utils._need_to_sync
    utils._model, utils._need_to_sync = utils._SerialModel(), False
    try:
        yield
    finally:
        utils._model, utils._need_to_sync = model, needs_sync
