"""All that one trainer trains, by plain name: its model's parameters, and those of its loss that an optimizer holds."""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from disttrain.backends.model import DistributedModel
from disttrain.backends.model_info import plain_name
from disttrain.errors import ConfigurationError
from disttrain.runtime import comm
from disttrain.shards import Shard, ShardSpec, whole_shard

LOSS_PREFIX = "loss_fn."


def held_by(optimizers: Sequence[Optimizer], loss_fn: object, model: nn.Module) -> dict[str, nn.Parameter]:
    """The parameters of a loss module that these optimizers step, and that are not the model's."""
    if not isinstance(loss_fn, nn.Module):
        return {}
    held = {id(p) for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]}
    held -= set(map(id, model.parameters()))
    found = {LOSS_PREFIX + plain_name(name): p for name, p in loss_fn.named_parameters() if id(p) in held}
    if taken := found.keys() & {plain_name(name) for name, _ in model.named_parameters(remove_duplicate=False)}:
        raise ConfigurationError(f"Both the model and the loss have a parameter named {min(taken)}. Rename one.")
    return found


class Parameters:
    """The shards of a `DistributedModel`, and beside them the loss's parameters, which are whole on every rank."""

    def __init__(self, backend: DistributedModel, of_loss: Mapping[str, nn.Parameter] | None = None) -> None:
        self.backend, self.of_loss = backend, dict(of_loss or {})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Parameters) and self._identity() == other._identity()

    def _identity(self) -> tuple[int, ...]:
        return id(self.backend), *map(id, self.of_loss.values())

    @property
    def by_name(self) -> dict[str, nn.Parameter]:
        return self.backend.parameters | self.of_loss if self.of_loss else self.backend.parameters

    def is_outside_the_backend(self, name: str) -> bool:
        """Whether every rank holds this parameter whole, and the backend does not know of it."""
        return name in self.of_loss or name in self.backend.left_whole

    def spec(self, name: str) -> ShardSpec:
        if name in self.of_loss:
            return whole_shard(self.of_loss[name], name, owned=comm.world.rank == 0).spec
        return self.backend.specs[name]

    def master_dtype(self, name: str) -> torch.dtype:
        return self.of_loss[name].dtype if name in self.of_loss else self.backend.master_dtype(name)

    def trainable_names(self) -> list[str]:
        return self.backend.trainable_names() + [name for name, p in self.of_loss.items() if p.requires_grad]

    def weights(self, names: Iterable[str] | None = None) -> list[Shard]:
        if not self.of_loss:
            return self.backend.weights(names)
        chosen = list(self.by_name if names is None else names)
        of_model = iter(self.backend.weights(name for name in chosen if name not in self.of_loss))
        return [Shard(self.spec(n), self.of_loss[n].detach()) if n in self.of_loss else next(of_model) for n in chosen]

    def gradients(self, names: Iterable[str] | None = None) -> list[Shard]:
        if not self.of_loss:
            return self.backend.gradients(names)
        chosen = self.trainable_names() if names is None else list(names)
        of_model = iter(self.backend.gradients([name for name in chosen if name not in self.of_loss]))
        return [Shard(self.spec(n), self.of_loss[n].grad) if n in self.of_loss else next(of_model) for n in chosen]

    def gather(self, shard: Shard) -> Tensor:
        name = shard.spec.name
        if name not in self.of_loss:
            return self.backend.gather(shard)
        comm.meet(f"gather {name}")
        return torch.zeros_like(self.of_loss[name]) if shard.data is None else shard.data.to_dense().clone()

    def has_gradient(self, name: str) -> bool:
        """Inside a sharded backend's `stepping`, where the answer is the same on all ranks."""
        if name in self.of_loss:
            return self.of_loss[name].grad is not None
        return name in self.backend.usage.used and self.backend.parameters[name].requires_grad

    def mark_used(self, name: str) -> None:
        if name not in self.of_loss:
            self.backend.mark_used(name)
        elif self.of_loss[name].grad is None:
            self.of_loss[name].grad = torch.zeros_like(self.of_loss[name])

    def clear_gradients(self) -> None:
        self.backend.clear_gradients()
        for parameter in self.of_loss.values():
            parameter.grad = None
