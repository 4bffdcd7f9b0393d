"""Windows of batches, and the position in the data."""

from disttrain.data.balancing import balanced
from disttrain.data.feed import Feed
from disttrain.data.sources import sharded
from disttrain.data.window import MicroBatch, Window

__all__ = ["Feed", "MicroBatch", "Window", "balanced", "sharded"]
