"""What one run asks of the recorder, and what it leaves for the comparison."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

# By parameter name.
Sketches = dict[str, Tensor]


@dataclass
class Request:
    updates: int
    plain_check: bool = False
    # The rest makes a reference run match the run before it.
    global_batches: int | None = None
    batch_size: int | None = None
    max_grad_norm: float | None = None


@dataclass
class Batch:
    rank: int
    position: int
    # None unless they index a dataset that all ranks share.
    indices: list[int] | None
    # One per sample.
    checksums: list[int]
    # Of its tensors, less the batch dimension. They vary where batches are padded.
    shapes: str
    count: float
    loss: float


@dataclass
class Gradient:
    """A window's loss and gradients."""

    loss: float
    sketches: Sketches


@dataclass
class Update:
    batches: list[Batch]
    loss: float
    skip_reason: str | None
    learning_rates: list[float]
    # As the backward passes left them, and after the script's handlers.
    raw_gradients: Sketches
    gradients: Sketches
    # After the step.
    weights: Sketches
    # Each element's change times the size of its gradient. Adam takes full steps on gradients that
    # are only rounding noise, and no two layouts share that noise.
    changes: Sketches
    # How far rounding the weights alone can move each of `changes`.
    resolutions: dict[str, float]
    # Parameters whose copies on different ranks are no longer equal.
    drifted: list[str]


@dataclass
class Record:
    backend: str
    ranks: int
    device: str
    threads: int
    # What the launcher asked for, and the coarser of that and the weights' own type.
    mixed_precision: str
    precision: str
    global_batches: int
    batch_size: int | None
    # The trainer's arguments that shape an update.
    settings: dict[str, Any]
    # A clip limit that came from the config file, which a reference run would lack.
    file_max_grad_norm: float | None
    batch_norms: list[str]
    shapes: dict[str, tuple[int, ...]]
    initial_weights: Sketches
    updates: list[Update] = field(default_factory=list)
    # The first window as one batch in plain PyTorch, or why that was not tried.
    plain: Gradient | str = "it was switched off"

    def request_for_reference(self, updates: int, plain_check: bool) -> Request:
        return Request(updates, plain_check, self.global_batches, self.batch_size, self.file_max_grad_norm)

    def describe(self) -> str:
        size = self.global_batches * self.batch_size if self.batch_size else f"of {self.global_batches} batches"
        ranks = f"{self.ranks} rank{'s' * (self.ranks > 1)}"
        return f"{self.backend}, {ranks}, {self.device}, {self.precision}, global batch {size}"
