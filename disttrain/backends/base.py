"""The protocol that every backend follows, with the behaviour of plain PyTorch as its default."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.optim import Optimizer

from disttrain.backends import parts
from disttrain.backends.inventory import Inventory
from disttrain.backends.precision import LOW_PRECISION, LossScaler, run_in
from disttrain.backends.shard_access import ShardAccess
from disttrain.errors import ConfigurationError
from disttrain.models import replicas
from disttrain.models.buffers import copy_from_first_rank
from disttrain.models.cuda_graphs import check_cuda_graphs
from disttrain.models.gradient_hooks import checking_linearity
from disttrain.models.layers import PowerIteration, check_max_norm
from disttrain.models.loss_parameters import LossParameters
from disttrain.models.modes import Modes
from disttrain.models.usage import Usage
from disttrain.runtime import comm
from disttrain.runtime.checks import Checks
from disttrain.runtime.placement import HostOperands
from disttrain.shards import Place, locate
from disttrain.shards.norms import ACCURATE_CPU_NORM_SIZE

ModelFn = Callable[[Any, Any], Any]


@dataclass
class FileSettings:
    """What the launcher, a config file or the user's `Accelerator` asks for. None means not said."""

    accumulation_steps: int | None = None
    global_batch_size: int | None = None
    batch_size: int | None = None
    max_grad_norm: float | None = None
    sync_each_batch: bool = False


class Backend(ShardAccess):
    """A model and its optimizer, distributed.

    An update is `clear_gradients`, `begin_window`, then `forward` and `backward` per micro-batch,
    `end_window`, and `step` or `discard`. Everything else reads or writes shards by plain name.
    """

    sharded: ClassVar[bool] = False
    # Whether the model's own parameters are whole on every rank.
    whole_weights: ClassVar[bool] = False
    # Whether `forward` can run a model_fn that calls any module of the model, or one around it.
    runs_parts: ClassVar[bool] = False
    # The norms for which accelerator.clip_grad_norm_ is right. Others over- or underflow in fp32.
    accelerate_clips: ClassVar[tuple[float, ...]] = (1.0, 2.0, math.inf)
    name: str
    # What accelerator.accumulate takes.
    module: nn.Module

    def __init__(self, accelerator: Accelerator, inventory: Inventory, optimizer: Optimizer | None) -> None:
        self.accelerator = accelerator
        self.device: torch.device = accelerator.device
        self.inventory, inventory.device = inventory, self.device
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
        self._buffers_before: dict[str, Tensor | None] = {}
        self.modes = Modes(inventory)
        self._power_iteration = PowerIteration(inventory.modules)
        self._loss_parameters = LossParameters()
        self._replicas = replicas.ReplicaCheck()
        # The updates that this run has applied, and the micro-batches of the window under way; 0 between windows.
        self._updates = self._window_length = 0
        self._host_operands = None if self.device.type == "cpu" else HostOperands()
        inventory.require_same_on_all_ranks()
        for parameter in self.model.parameters() if self.sharded else ():
            if not parameter.is_contiguous():  # Such as channels_last, which FSDP2 and ZeRO-3 cannot cut.
                parameter.data = parameter.data.contiguous()
        self._distribute()
        self._take_stock()
        on_host = any(self._weight(name).is_cpu for name in self.parameters)  # Also under offload.
        self.place = self.device.type + " with offload" * (on_host and self.device.type != "cpu")
        self._norms_are_accurate = not on_host or inventory.largest() <= ACCURATE_CPU_NORM_SIZE
        if self.sharded:
            parts.mark(self)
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
        self.modes.start_run()
        self._updates = self._window_length = 0
        self._loss_parameters.discard()
        self._loss_parameters = LossParameters(self._parameters_of_the_loss(loss_fn))
        if self.sharded or comm.world.size > 1:
            check_max_norm(checks, self.inventory.modules)
        if comm.world.size == 1:
            yield
            return
        self._loss_parameters.start_from_first_rank(self.device)
        replicas.trainers_optimizers.add(optimizer)
        with self._replicas.noting_optimizers(lambda: self._window_length > 0):
            yield
        self._compare_replicas()

    def _parameters_of_the_loss(self, loss_fn: Any) -> list[nn.Parameter]:
        if not isinstance(loss_fn, nn.Module):
            return []
        # A loss may hold the model, to read its weights.
        inside = set(map(id, self.parameters.values()))
        return [parameter for parameter in parts.own_parameters(loss_fn) if id(parameter) not in inside]

    def _compare_replicas(self) -> None:
        self._replicas.compare_weights(self.checks, self.parameters if self.whole_weights else {}, self.model)

    def _check_gradients(self) -> None:
        """Check that they were reduced. Called on several ranks, before the step of a few updates."""

    def _replace_optimizer(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer

    def retire(self) -> None:
        self._retired = True
        self.usage.stop()

    def _take_stock(self) -> None:
        self.parameters = self.inventory.parameters()
        self.inventory.buffer_table.adopt()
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
        self.modes.begin_window(self.checks)
        if length > 1 and not self._updates and self.device.type != "cpu":
            check_cuda_graphs(self.checks, self.model, self.accelerator)
        self._window_length = length
        self.usage.used.clear()
        self._buffers_before = self.inventory.copy_buffers()
        if self._power_iteration.slots:
            self._power_iteration.begin_window()
        if self._loss_parameters.parameters:
            self._loss_parameters.begin_window()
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
        if self._host_operands is None:
            return self._call_loss(loss_fn, y_pred, y)
        with self._host_operands.moved_for(loss_fn):
            return self._call_loss(loss_fn, y_pred, y)

    def _call_loss(self, loss_fn: Callable[[Any, Any], Any], y_pred: Any, y: Any) -> Any:
        return loss_fn(y_pred, y)

    def computing_metrics(self) -> AbstractContextManager[Any]:
        """Around an evaluator's metrics, which may read weights."""
        return nullcontext()

    def backward(self, loss: Tensor, weight: float) -> None:
        """Add `weight` times this loss's gradient to the global gradient."""
        first = not self._updates and self._progress is None
        self._progress = "accumulating"
        self.usage.visited.clear()
        factor = weight * comm.world.size  # The backends divide by the ranks.
        if first and (self._window_length > 1 or comm.world.size > 1 or self.precision == "fp16"):
            self._checked_backward(loss, factor)
        else:
            self._backward(loss, factor)
        if self._power_iteration.slots:
            self._power_iteration.after_backward()

    def _checked_backward(self, loss: Tensor, factor: float) -> None:
        """The first of a run, where the gradient comes in parts or is scaled."""
        if self._window_length > 1 and self.checks.wants("replicas"):
            check_max_norm(self.checks, self.inventory.modules, loss)
        with checking_linearity(self.checks, self.parameters if self.checks.wants("gradients") else {}):
            self._backward(loss, factor)

    def _backward(self, loss: Tensor, factor: float) -> None:
        factor *= self.accelerator.gradient_accumulation_steps  # Accelerate divides by them.
        self.accelerator.backward(loss if factor == 1 else loss * factor)

    def end_window(self) -> None:
        self._progress, self._window_length = "reduced", 0
        if self._power_iteration.slots:
            self._power_iteration.end_window()
        if self._loss_parameters.parameters:
            scale = self.loss_scale()
            self._loss_parameters.end_window(scale[0] if scale else 1.0, self.device)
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
        """Equal on ranks whose backward passes reached the same parameters, and whose buffers have the same shapes."""
        checksum = self._gradient_checksum()
        return zlib.crc32(self.inventory.buffer_table.describe(), checksum) if self._buffers_before else checksum

    def _gradient_checksum(self) -> int:
        return self.usage.checksum()

    def step(self, checksums_agree: bool) -> None:
        usage_agrees = checksums_agree
        if not checksums_agree and self._buffers_before:
            rows = comm.exchange("compare the used parameters", [self._gradient_checksum()])
            usage_agrees = all(row == rows[0] for row in rows)
        if comm.world.size > 1 and replicas.is_due(self._updates + 1):
            self._check_gradients()
            self._compare_replicas()
        self._step_optimizer(usage_agrees)
        self._progress = None
        self._updates += 1
        self._loss_parameters.keep()
        if self.scaler is not None:
            self.scaler.update(overflow=False)
        if self._buffers_before and comm.world.size > 1:
            # As DDP does: evaluation and checkpoints then see one model, on every backend.
            self.inventory.buffer_table.share(checksums_agree, self.device)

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
        self._loss_parameters.discard()
        if self.scaler is not None and overflow:
            self.scaler.update(overflow=True)

    def observe_gradients(self, observer: Callable[[Tensor], None] | None) -> None:
        """Show `observer` each parameter's whole gradient from each local micro-batch."""
        self.usage.observer = observer

    def loss_scale(self) -> tuple[float, int] | None:
        """Under fp16, the scale and the number of updates since it last changed."""
        return self.scaler.state() if self.scaler else None

    def can_lower_loss_scale(self) -> bool:
        scale = self.loss_scale()
        return scale is not None and scale[0] > 1

    def load_loss_scale(self, scale: float, good_steps: int) -> None:
        if self.scaler is not None:
            self.scaler.load(scale, good_steps)
