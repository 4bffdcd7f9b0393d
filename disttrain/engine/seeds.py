"""An engine's seeds. They depend only on the position in the run, so any layout and any resume draw the same."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from disttrain.data import MicroBatch, Window
from disttrain.engine.state import State
from disttrain.events import Events
from disttrain.runtime import rng


class Seeds:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        # The number of this run's first pass over the data. It goes on from run to run, so that each has a new order.
        self.first_pass = 0

    def of_event(self, state: State, event: Events) -> int:
        return rng.derive(state.seed, event.value, state.iteration, self.first_pass)

    def seed_event(self, state: State, event: Events) -> None:
        """Handlers then draw the same numbers on every rank."""
        rng.seed_all(self.of_event(state, event), self._device)

    @contextmanager
    def batches_drawing(self, state: State, handlers_have_drawn: bool) -> Iterator[None]:
        """Each batch seeds NumPy and `random` for itself. Afterwards they must be alike on all ranks again."""
        if handlers_have_drawn:
            with rng.numpy_and_random_preserved():
                yield
        else:
            # Seeding is far cheaper than copying the generators' state.
            yield
            self.seed_event(state, Events.ITERATION_STARTED)

    def seed_batch(self, state: State, micro: MicroBatch, window: Window) -> None:
        """A batch's dropout masks depend on its place in the data, not on the rank that got it."""
        rng.seed_all(rng.derive(state.seed, "forward", window.data_pass, micro.position), self._device)
