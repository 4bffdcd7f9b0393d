"""The loop over epochs and windows, and the dispatch of events."""

from disttrain.engine.dispatch import Collective, RemovableEventHandle
from disttrain.engine.loop import Engine
from disttrain.engine.state import State
from disttrain.engine.step import Loop, Step

__all__ = ["Collective", "Engine", "Loop", "RemovableEventHandle", "State", "Step"]
