"""The loop over epochs and windows, and the dispatch of events."""

from disttrain.engine.dispatch import RemovableEventHandle
from disttrain.engine.loop import Engine
from disttrain.engine.state import State

__all__ = ["Engine", "RemovableEventHandle", "State"]
