"""A tiny training problem, and its answer from plain PyTorch in float64."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from disttrain.backends import FileSettings

UPDATES = 4
_FEATURES, _WIDTH, _CLASSES = 9, 15, 5
# How far an update moves the weights. Far less would drown in their rounding.
_STEP_LENGTH = 0.25


class TinyBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.linear = nn.Linear(_WIDTH, _WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        return x + torch.tanh(self.linear(x))


class Model(nn.Module):
    """A small residual network. Its sizes are odd, so that shards are uneven."""

    _no_split_modules = ("TinyBlock",)

    def __init__(self, seed: int = 0) -> None:
        super().__init__()
        torch.manual_seed(seed)
        self.first = nn.Linear(_FEATURES, _WIDTH)
        self.blocks = nn.Sequential(TinyBlock(), TinyBlock())
        self.head = nn.Linear(_WIDTH, _CLASSES)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.blocks(self.first(x)))


@dataclass
class TrialResult:
    losses: list[float] = field(default_factory=list)
    # Before clipping, which would hide a gradient of the wrong scale.
    norms: list[float] = field(default_factory=list)
    weights: Tensor = field(default_factory=lambda: torch.empty(0))


class Problem:
    """Batches with different numbers of targets, and a short last update. The config's own sizes and limit apply."""

    def __init__(self, ranks: int, settings: FileSettings) -> None:
        self.batch_size, self.accumulation = _sizes(ranks, settings)
        self._window = ranks * self.accumulation * self.batch_size
        samples = (UPDATES - 1) * self._window + self._window // 2 + 1
        generator = torch.Generator().manual_seed(0)
        self._x = torch.randn(samples, _FEATURES, generator=generator)
        # A rule to learn keeps the gradient of a large batch from averaging out.
        self._y = self._x[:, :_CLASSES].argmax(1)
        position = torch.arange(samples) % self._window
        self._y[(position % 7 == 1) | (position % 7 == 2)] = -100

        model = Model().double()
        self.start = _flat_weights(model)
        self._backward(model, 0)
        first_norm = nn.utils.clip_grad_norm_(model.parameters(), math.inf).item()
        self.max_grad_norm = settings.max_grad_norm or 0.75 * first_norm
        self._rate = _STEP_LENGTH / min(self.max_grad_norm, first_norm)

    def loader(self) -> DataLoader:
        return DataLoader(TensorDataset(self._x, self._y), batch_size=self.batch_size)

    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        # Adam would hide a gradient of the wrong scale. Momentum gives a resume some state to restore.
        return torch.optim.SGD(model.parameters(), lr=self._rate, momentum=0.5)

    def reference(self) -> TrialResult:
        """Train in one process, with one large batch per update."""
        model, outcome = Model().double(), TrialResult()
        optimizer = self.optimizer(model)
        for update in range(UPDATES):
            outcome.losses.append(self._backward(model, update))
            outcome.norms.append(nn.utils.clip_grad_norm_(model.parameters(), self.max_grad_norm).item())
            optimizer.step()
        outcome.weights = _flat_weights(model)
        return outcome

    def _backward(self, model: nn.Module, update: int) -> float:
        rows = slice(update * self._window, (update + 1) * self._window)
        model.zero_grad()
        loss = nn.functional.cross_entropy(model(self._x[rows].double()), self._y[rows])
        loss.backward()
        return loss.item()


def _sizes(ranks: int, settings: FileSettings) -> tuple[int, int]:
    """The batch size and the accumulation. If the config's numbers do not fit together, the trainer says so."""
    size, steps = settings.batch_size, settings.accumulation_steps
    if settings.global_batch_size is None:
        return size or 3, steps or 2
    per_rank = max(1, settings.global_batch_size // ranks)
    if size is None:
        steps = steps or (1 if per_rank % 2 else 2)
        size = max(1, per_rank // steps)
    return size, steps or max(1, per_rank // size)


def _flat_weights(model: nn.Module) -> Tensor:
    return nn.utils.parameters_to_vector(model.parameters()).detach()
