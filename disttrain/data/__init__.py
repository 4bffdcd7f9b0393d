"""Windows of batches, and the position in the data."""

from disttrain.data.balancing import balanced
from disttrain.data.iterator import BatchIterator
from disttrain.data.sources import sharded
from disttrain.data.window import MicroBatch, Window

__all__ = ["BatchIterator", "MicroBatch", "Window", "balanced", "sharded"]
