"""Reading and writing a backend's weights, gradients and optimizer state, as shards by plain name."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from disttrain.backends.inventory import Inventory
from disttrain.models.usage import Usage
from disttrain.shards import Place, Shard

# Optimizer state that is one number per parameter, even when the parameter is a single number too.
_SCALAR_STATE = ("step", "mu_product", "eta", "mu")


class ShardAccess:
    """The half of `Backend` that is not about running an update. By default, a rank's shard is the whole tensor."""

    inventory: Inventory
    optimizer: Any
    parameters: dict[str, nn.Parameter]
    places: dict[str, Place]
    usage: Usage

    def trainable_names(self) -> list[str]:
        return [name for name, parameter in self.parameters.items() if parameter.requires_grad]

    def settle(self) -> None:
        """Drop gathered copies of the weights: after an evaluation, and before the shards are written to."""

    def _local(self, name: str, tensor: Tensor) -> Tensor:
        """This rank's elements of a tensor that is laid out like the parameter's holder."""
        return tensor

    def _holder(self, name: str) -> Tensor | None:
        """The tensor that the optimizer steps for this parameter."""
        return self.parameters[name]

    def weights(self, names: Iterable[str] | None = None) -> list[Shard]:
        """The master weights. After writing to them, call `weights_changed` on all ranks."""
        chosen = self.parameters if names is None else names
        with torch.no_grad():
            return [Shard(self.places[name], self._weight(name).detach()) for name in chosen]

    def _weight(self, name: str) -> Tensor:
        return self._local(name, self.parameters[name])

    def master_dtype(self, name: str) -> torch.dtype:
        return self.parameters[name].dtype

    def weights_changed(self) -> None:
        self.settle()

    def mark_used(self, name: str) -> None:
        """Make the step apply this parameter's gradient, even if the backward pass gave it none."""
        self.usage.used.add(name)
        parameter = self.parameters[name]
        if parameter.grad is None and self._holder(name) is parameter:
            parameter.grad = torch.zeros_like(parameter)

    def gradients(self, names: Iterable[str] | None = None) -> list[Shard]:
        """The reduced gradients, between `end_window` and `step`."""
        shards = []
        with torch.no_grad():
            for name in self.trainable_names() if names is None else names:
                gradient = self.parameters[name].grad
                shards.append(Shard(self.places[name], None if gradient is None else self._local(name, gradient)))
        return shards

    def group_names(self) -> list[list[str]]:
        """The names of the parameters in each of the optimizer's groups."""
        names = {id(parameter): name for name, parameter in self.parameters.items()}
        return [[names[id(parameter)] for parameter in group["params"]] for group in self.optimizer.param_groups]

    def optimizer_states(self) -> Any:
        return self.optimizer.state

    @torch.no_grad()
    def optimizer_state(self, name: str) -> dict[str, Any]:
        """A parameter's optimizer state here: a `Shard` for what exists per element, else the value."""
        holder = self._holder(name)
        state = {}
        for key, value in self.optimizer_states().get(holder, {}).items() if holder is not None else ():
            per_element = isinstance(value, Tensor) and value.shape == holder.shape and key not in _SCALAR_STATE  # type: ignore[union-attr]
            state[key] = Shard(self.places[name], self._local(name, value)) if per_element else value
        return state

    def clear_optimizer_state(self) -> None:
        self.optimizer_states().clear()

    @torch.no_grad()
    def allocate_optimizer_state(self, name: str, key: str, dtype: torch.dtype | None = None) -> Shard:
        holder = self._holder(name)
        if holder is None:
            return Shard(self.places[name], None)
        state = self.optimizer_states()[holder]
        if key not in state:
            state[key] = torch.zeros_like(holder, dtype=dtype)
        return Shard(self.places[name], self._local(name, state[key]))

    def set_optimizer_value(self, name: str, key: str, value: Any) -> None:
        holder = self._holder(name)
        if holder is None:
            return
        if isinstance(value, Tensor):
            # As torch does: a step count stays on the host unless the optimizer's kernel reads it.
            in_kernel = any(group.get("fused") or group.get("capturable") for group in self.optimizer.param_groups)
            value = value.to(holder.device if key != "step" or in_kernel else "cpu", copy=True)
        state = self.optimizer_states()[holder]
        # Parameters that share a holder share its step count.
        state[key] = max(state[key], value) if key == "step" and key in state else value

    def note_step_counts(self, counts: dict[str, float]) -> None:
        """After a resume: how often each parameter has been stepped, for a backend that cannot keep them apart."""

    def _take_optimizer_state(self) -> dict[str, dict[str, Any]]:
        """Remove the state that an optimizer had before sharding, for `_give_optimizer_state`."""
        state, parameters = self.optimizer.state, self.inventory.parameters()
        self._dtypes_before_sharding = {name: parameter.dtype for name, parameter in parameters.items()}
        return {name: state.pop(p) for name, p in parameters.items() if p in state}

    def _give_optimizer_state(self, whole: dict[str, dict[str, Any]]) -> None:
        for name, state in whole.items():
            place = self.places[name]
            for key, value in state.items():
                if not isinstance(value, Tensor) or key in _SCALAR_STATE or value.shape != place.shape:
                    self.set_optimizer_value(name, key, value)
                    continue
                # State of the parameter's type follows the master weights; any other keeps its own.
                dtype = None if value.dtype == self._dtypes_before_sharding[name] else value.dtype
                if (local := self.allocate_optimizer_state(name, key, dtype).data) is not None:
                    local.copy_(value.reshape(-1)[place.start : place.start + place.length].view(local.shape))
