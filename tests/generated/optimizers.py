"""Kinds of optimizer, with their schedules."""

from dataclasses import dataclass, field

import torch
from torch import nn
from torch.optim import lr_scheduler

from tests.features import WideMuon


class Several(list):
    """Optimizers, which a plain loop and a handler can treat as one."""

    @property
    def param_groups(self):
        return [group for optimizer in self for group in optimizer.param_groups]

    def step(self):
        for optimizer in self:
            optimizer.step()

    def zero_grad(self):
        for optimizer in self:
            optimizer.zero_grad()


@dataclass(frozen=True)
class Optimizer:
    kind: type = torch.optim.SGD
    settings: dict = field(default_factory=dict)
    # Whether the biases are a group with half the rate.
    groups: bool = False
    # A second optimizer's class, which gets the matrices.
    for_matrices: type | None = None
    max_grad_norm: float | None = None
    # The factor on the first optimizer's rate after each "update", each "epoch", or each "plateau" of one update.
    decay: float | None = None
    per: str = "update"

    def build(self, model, loss_fn, lr):
        """The optimizer or several, and a scheduler or None."""
        parameters = [*model.parameters(), *(loss_fn.parameters() if isinstance(loss_fn, nn.Module) else [])]
        parameters = [p for p in parameters if p.requires_grad]
        matrices, rest = [p for p in parameters if p.ndim == 2], [p for p in parameters if p.ndim != 2]
        if self.groups:
            parameters = [{"params": matrices}, {"params": rest, "lr": lr / 2}]
        first = self.kind(rest if self.for_matrices else parameters, lr=lr, **self.settings)
        return Several([first, self.for_matrices(matrices, lr=lr / 4)]) if self.for_matrices else first, self._schedule(
            first
        )

    def _schedule(self, optimizer):
        if self.decay and self.per == "plateau":
            return lr_scheduler.ReduceLROnPlateau(optimizer, factor=self.decay, patience=1)
        return self.decay and lr_scheduler.ExponentialLR(optimizer, self.decay)


# Clipping and Adam hide a wrong scale, so most are plain SGD.
OPTIMIZERS = {
    "sgd": Optimizer(),
    "momentum": Optimizer(settings={"momentum": 0.5, "weight_decay": 0.05}),
    "groups": Optimizer(groups=True),
    "scheduled": Optimizer(decay=0.8),
    "per_epoch": Optimizer(decay=0.5, per="epoch"),
    "plateau": Optimizer(decay=0.5, per="plateau"),
    "clipped": Optimizer(max_grad_norm=0.5),
    # A large eps, since a small one blows up the rounding of gradients near zero.
    "adamw": Optimizer(torch.optim.AdamW, {"eps": 0.1}),
    "adafactor": Optimizer(torch.optim.Adafactor, {"eps": (0.03, 1e-3)}),
    "two": Optimizer(torch.optim.AdamW, {"eps": 0.1}, for_matrices=torch.optim.SGD, max_grad_norm=0.5, decay=0.8),
    "muon": Optimizer(for_matrices=WideMuon),
}
