"""Reads the user's data as windows: the batches of one iteration, on all ranks.

`BatchIterator` takes each window from a `Source`. There is one for a loader over a map-style data set (indexed.py), for
a list (sources.py), for any other iterable (streams.py) and for `balanced` (balancing.py).
"""

from disttrain.data.balancing import balanced
from disttrain.data.batches import MicroBatch, Window
from disttrain.data.iterator import BatchIterator
from disttrain.data.sources import sharded

__all__ = ["BatchIterator", "MicroBatch", "Window", "balanced", "sharded"]
