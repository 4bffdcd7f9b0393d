"""What handlers can read about a run, and the seeds that follow from it."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch

from disttrain.data import MicroBatch, Window
from disttrain.events import Events
from disttrain.runtime import rng


@dataclass
class State:
    """What handlers read as `engine.state`.

    All but `batch`, `micro_batch`, `output`, `data_seconds` and `times` are the same on every rank.
    """

    # Updates, from 1, skipped ones included.
    iteration: int = 0
    epoch: int = 0
    # The updates in the current epoch, or in the last for a stream; None while unknown.
    epoch_length: int | None = None
    max_epochs: int | None = None
    max_iters: int | None = None
    seed: int = 0
    metrics: dict[str, Any] = field(default_factory=dict)

    # The latest update. The loss is the mean over the global batch, the norm is from before clipping.
    loss: float = math.nan
    loss_terms: dict[str, float] = field(default_factory=dict)
    grad_norm: float = math.nan
    clipped: bool = False
    learning_rates: list[float] = field(default_factory=list)
    # None, "nonfinite", "overflow" (of fp16), "spike", "no_targets" or "rolled_back".
    skip_reason: str | None = None
    samples: int = 0
    targets: float = 0.0

    skipped_updates: int = 0

    batch: Any = None
    micro_batch: MicroBatch | None = None
    output: Any = None
    # How long this rank waited for the latest window.
    data_seconds: float = 0.0
    # Under Ignite's keys, the seconds that the latest epoch and the run took on this rank. None until they end.
    times: dict[str, float | None] = field(default_factory=lambda: {"EPOCH_COMPLETED": None, "COMPLETED": None})

    # How many more updates the finished epochs had than `epoch_length` each. The engine keeps this up to date.
    surplus = 0

    @property
    def total_iterations(self) -> int | None:
        """The iteration at which the run will end, if known."""
        if not (self.max_epochs and self.epoch_length):
            return self.max_iters or None
        by_epochs = self.max_epochs * self.epoch_length + self.surplus
        return min(by_epochs, self.max_iters or by_epochs)

    @property
    def total_epochs(self) -> int | None:
        """The epoch in which the run will end, if known."""
        by_iterations = None
        if self.max_iters and self.epoch_length:
            by_iterations = math.ceil((self.max_iters - self.surplus) / self.epoch_length)
        return min((limit for limit in (by_iterations, self.max_epochs) if limit), default=None)


class Seeds:
    """Seeds the generators by the position in the run, so that any layout and any resume draw the same."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # The number of this run's first pass over the data. It goes on from run to run, so that each has a new order.
        self.first_pass = 0

    def of_event(self, state: State, event: Events) -> int:
        return rng.derive(state.seed, event.text, state.iteration, self.first_pass)

    def seed_event(self, state: State, event: Events) -> None:
        """Seed so that the event's handlers draw the same numbers on every rank."""
        rng.seed_all(self.of_event(state, event), self._device)

    def seed_after_batches(self, state: State, before: rng.NumpyAndRandom | None) -> None:
        """Make all ranks draw alike again, since noise that a handler adds must not pull the replicas apart.

        NumPy and `random` go on from where the handlers of ITERATION_STARTED left them. Without any, `before` is None,
        since seeding is far cheaper than copying the generators' state.
        """
        if before is None:
            rng.seed_numpy_and_random(self.of_event(state, Events.ITERATION_STARTED))
        else:
            before.restore()
        rng.seed_torch(self.of_event(state, Events.GRADIENTS_COMPUTED), self._device)

    def seed_batch(self, state: State, micro: MicroBatch, window: Window) -> None:
        """Seed so that a batch's dropout masks depend on its place in the data, not on the rank that got it."""
        rng.seed_all(rng.derive(state.seed, "forward", window.data_pass, micro.position), self._device)
