"""The protocol that every backend follows, with the behaviour of plain PyTorch as its default."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.optim import Optimizer

from disttrain import comm
from disttrain.backends.inventory import Inventory, copy_from_first_rank
from disttrain.backends.precision import LOW_PRECISION, LossScaler, run_in
from disttrain.backends.usage import Usage
from disttrain.checks import Checks
from disttrain.errors import ConfigurationError
from disttrain.shards import Place, Shard, locate

ModelFn = Callable[[Any, Any], Any]

# On CPU, torch sums a tensor's squares in fp32 in one run; beyond this size its norm drifts past 1e-6.
ACCURATE_CPU_NORM_SIZE = 2**16
# Optimizer state that is one number per parameter, even when the parameter is a single number too.
_SCALAR_STATE = ("step", "mu_product", "eta", "mu")


@dataclass
class FileSettings:
    """What the launcher, a config file or the user's `Accelerator` asks for. None means not said."""

    accumulation_steps: int | None = None
    global_batch_size: int | None = None
    batch_size: int | None = None
    max_grad_norm: float | None = None
    sync_each_batch: bool = False


class Backend:
    """A model and its optimizer, distributed.

    An update is `clear_gradients`, `begin_window`, then `forward` and `backward` per micro-batch,
    `end_window`, and `step` or `discard`. Everything else reads or writes shards by plain name.
    """

    sharded: ClassVar[bool] = False
    # The norms for which accelerator.clip_grad_norm_ is right. Others over- or underflow in fp32.
    accelerate_clips: ClassVar[tuple[float, ...]] = (1.0, 2.0, math.inf)
    name: str
    # What accelerator.accumulate takes.
    module: nn.Module

    def __init__(self, accelerator: Accelerator, inventory: Inventory, optimizer: Optimizer | None) -> None:
        self.accelerator = accelerator
        self.device: torch.device = accelerator.device
        self.inventory = inventory
        self.model = inventory.model
        self.optimizer: Any = optimizer
        self.precision = "fp32" if accelerator.mixed_precision == "no" else str(accelerator.mixed_precision)
        self.low_dtype = LOW_PRECISION.get(self.precision)
        self.usage = Usage()
        # Those of the trainer that is running, or ran last.
        self.checks = Checks()
        self.scaler: LossScaler | None = None
        # The iteration of the trainer that drives this model; evaluators log against it.
        self.iteration = 0
        self._retired = False
        # "accumulating" or "reduced" while an update is under way, and still after an exception cut it short.
        self._progress: str | None = None
        self._buffers_before: dict[str, Tensor] = {}
        self._norms_are_accurate = self.device.type != "cpu" or inventory.largest() <= ACCURATE_CPU_NORM_SIZE
        inventory.require_same_on_all_ranks()
        for parameter in self.model.parameters() if self.sharded else ():
            if not parameter.is_contiguous():  # Such as channels_last, which FSDP2 and ZeRO-3 cannot cut.
                parameter.data = parameter.data.contiguous()
        self._distribute()
        self._take_stock()
        if optimizer is not None:
            self._warn_of_coarse_weights()

    def _distribute(self) -> None:
        """Set `module`, and leave the optimizer holding the parameters that it will step."""
        raise NotImplementedError

    def holds_the_model(self) -> bool:
        return list(map(id, self.inventory.parameters().values())) == list(map(id, self.parameters.values()))

    def take_over(self, optimizer: Optimizer) -> None:
        """Step `optimizer` from now on. Several trainers may take turns on one model."""
        if self._retired or not self.holds_the_model():
            raise ConfigurationError(
                "The model's layers or wrapper changed after its trainer was created. "
                + ("Build the model anew, change it, and then" if self.sharded else "Now")
                + " create a new optimizer and trainer."
            )
        if optimizer is not self.optimizer:
            self._replace_optimizer(optimizer)

    @contextmanager
    def training(self, optimizer: Optimizer, loss_fn: Callable[[Any, Any], Any], checks: Checks) -> Iterator[None]:
        """Open during a trainer's `run`, from before any resume."""
        self.checks = checks
        self.take_over(optimizer)
        yield

    def _replace_optimizer(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer

    def retire(self) -> None:
        self._retired = True
        self.usage.stop()

    def _take_stock(self) -> None:
        self.parameters = self.inventory.parameters()
        self._trainable = [parameter.requires_grad for parameter in self.parameters.values()]
        everyone = comm.gather_objects("locate the shards", [self._local_length(name) for name in self.parameters])
        self.places: dict[str, Place] = {}
        for name, lengths in zip(self.parameters, zip(*everyone, strict=True), strict=True):
            shape = self.inventory.shapes[name]
            start, owned = locate(lengths, comm.world.rank, math.prod(shape))
            self.places[name] = Place(name, shape, start, lengths[comm.world.rank], owned)

    def _local_length(self, name: str) -> int:
        return self._local(name, self.parameters[name]).numel()

    def _start_from_first_rank(self) -> None:
        if comm.world.size > 1:
            copy_from_first_rank([*self.model.parameters(), *self.model.buffers()], self.device)

    def _warn_of_coarse_weights(self) -> None:
        for shard in self.weights(self.trainable_names()):
            if shard.data is not None and shard.data.dtype in LOW_PRECISION.values():
                comm.warn(
                    f"{shard.place.name} is stored in {shard.data.dtype}, which rounds small updates away. "
                    "Keep the model in float32 and launch with --mixed_precision."
                )
                return

    def trainable_names(self) -> list[str]:
        return [name for name, parameter in self.parameters.items() if parameter.requires_grad]

    # An update

    def clear_gradients(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None

    def begin_window(self, length: int, sync_each_batch: bool) -> None:
        if self._progress is not None:
            self._forget_unfinished_update()
        trainable = [parameter.requires_grad for parameter in self.parameters.values()]
        if trainable != self._trainable:
            self._follow_freezing()
            self._trainable = trainable
        if not self.model.training:
            self.model.train()
        self.usage.used.clear()
        self._buffers_before = self.inventory.copy_buffers()
        if self.scaler is not None:
            # accelerator.backward applies whichever it finds, and trainers may share an accelerator.
            self.accelerator.scaler = self.scaler.scaler
        # A short window must still end on a synchronising micro-batch.
        self.accelerator.step = 0
        self.accelerator.gradient_state.plugin_kwargs.update(
            num_steps=length, sync_with_dataloader=False, sync_each_batch=sync_each_batch
        )

    def _forget_unfinished_update(self) -> None:
        """Keep the gradients of an update that an exception ended out of the next one."""
        self._progress = None

    def _follow_freezing(self) -> None:
        """Called when parameters were frozen or unfrozen since the last window."""

    def forward(self, model_fn: ModelFn, x: Any) -> Any:
        if self.low_dtype is None:
            return self._call(model_fn, x)
        return run_in(self.low_dtype, self.device, self._call, model_fn, x)

    def _call(self, model_fn: ModelFn, x: Any) -> Any:
        return model_fn(self.module, x)

    def compute_loss(self, loss_fn: Callable[[Any, Any], Any], y_pred: Any, y: Any) -> Any:
        return loss_fn(y_pred, y)

    def backward(self, loss: Tensor, weight: float) -> None:
        """Add `weight` times this loss's gradient to the global gradient."""
        self._progress = "accumulating"
        self.usage.visited.clear()
        self._backward(loss, weight * comm.world.size)  # The backends divide by the ranks.

    def _backward(self, loss: Tensor, factor: float) -> None:
        factor *= self.accelerator.gradient_accumulation_steps  # Accelerate divides by them.
        self.accelerator.backward(loss if factor == 1 else loss * factor)

    def end_window(self) -> None:
        self._progress = "reduced"
        if self.scaler is not None:
            self.scaler.unscale([shard.data for shard in self.gradients() if shard.data is not None])

    def clip_with_accelerate(self, limit: float, norm_type: float) -> Tensor | None:
        """Clip, and return the norm before. Return None, untouched, where Accelerate would get it wrong."""
        # Under a scaler it would unscale a second time: handlers were shown unscaled gradients already.
        if self.scaler is not None or norm_type not in self.accelerate_clips or not self._norms_are_accurate:
            return None
        parameters = list(self.parameters.values())
        if not self.sharded and any(p.grad is not None and p.grad.is_sparse for p in parameters):
            return None
        norm: Tensor = self.accelerator.clip_grad_norm_(parameters, limit, norm_type)
        return norm

    def usage_checksum(self) -> int:
        """Equal on ranks whose backward passes reached the same parameters."""
        return self.usage.checksum()

    def step(self, usage_agrees: bool) -> None:
        self._step_optimizer(usage_agrees)
        self._progress = None
        if self.scaler is not None:
            self.scaler.update(overflow=False)
        if self._buffers_before and comm.world.size > 1:
            # As DDP does: evaluation and checkpoints then see one model, on every backend.
            copy_from_first_rank(list(self.inventory.buffers().values()), self.device)

    def _step_optimizer(self, usage_agrees: bool) -> None:
        if self.sharded or comm.world.size > 1:
            used = self.usage.used_on_any_rank(usage_agrees)
            for name in self.parameters.keys() - used:
                self.parameters[name].grad = None
        self.optimizer.step()

    def discard(self, overflow: bool) -> None:
        """Drop this window's update and what it did to the buffers. `overflow` lowers the loss scale."""
        self._progress = None
        self.inventory.restore_buffers(self._buffers_before)
        if self.scaler is not None and overflow:
            self.scaler.update(overflow=True)

    def observe_gradients(self, observer: Callable[[Tensor], None] | None) -> None:
        """Show `observer` each parameter's whole gradient from each local micro-batch."""
        self.usage.observer = observer

    def settle(self) -> None:
        """Drop gathered copies of the weights: after an evaluation, and before the shards are written to."""

    def loss_scale(self) -> tuple[float, int] | None:
        """Under fp16, the scale and the number of updates since it last changed."""
        return self.scaler.state() if self.scaler else None

    def can_lower_loss_scale(self) -> bool:
        scale = self.loss_scale()
        return scale is not None and scale[0] > 1

    def load_loss_scale(self, scale: float, good_steps: int) -> None:
        if self.scaler is not None:
            self.scaler.load(scale, good_steps)

    # Shards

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

    def _take_optimizer_state(self) -> dict[str, dict[str, Any]]:
        """Remove the state that an optimizer had before sharding, for `_give_optimizer_state`."""
        state = self.optimizer.state
        return {name: state.pop(p) for name, p in self.inventory.parameters().items() if p in state}

    def _give_optimizer_state(self, whole: dict[str, dict[str, Any]]) -> None:
        for name, state in whole.items():
            place = self.places[name]
            for key, value in state.items():
                if not isinstance(value, Tensor) or key in _SCALAR_STATE:
                    self.set_optimizer_value(name, key, value)
                elif (local := self.allocate_optimizer_state(name, key).data) is not None:
                    local.copy_(value.reshape(-1)[place.start : place.start + place.length].view(local.shape))
