"""A model on the ranks: its passes, and its shards by plain name. The defaults are those of plain PyTorch."""

import functools
import math
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from enum import Enum, auto
from typing import Any, ClassVar

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from disttrain.backends import masters
from disttrain.backends.model_info import ModelInfo
from disttrain.backends.precision import LOW_PRECISION, LossScale, TorchLossScale, WideningOperands, run_in
from disttrain.backends.usage import CallOrder, Usage
from disttrain.errors import ConfigurationError
from disttrain.models.modes import Modes
from disttrain.models.tensors import copy_from_first_rank, reserve
from disttrain.runtime import backend_code, comm, devices
from disttrain.runtime.checks import Checks
from disttrain.shards import Shard, ShardSpec, locate
from disttrain.shards.norms import ACCURATE_CPU_NORM_SIZE

ModelFn = Callable[[Any, Any], Any]
LossFn = Callable[[Any, Any], Any]
ON_META_DEVICE = (
    "The model is on the meta device. Load its weights on every rank, or build it under disttrain.empty_weights() on "
    "every rank and give it to create_supervised_trainer or disttrain.frozen first."
)


class UpdateStage(Enum):
    """How far an update has come. It stays there if an exception cuts the update short."""

    BETWEEN_UPDATES = auto()
    ACCUMULATING = auto()
    REDUCED = auto()


class DistributedModel:
    """A model, copied to the ranks or sharded over them. It has no optimizer: an `Updater` steps it.

    An update is `clear_gradients` and `begin_window`, then `forward`, `compute_loss` and `backward` for each
    micro-batch, then `end_window`, and at last `stepping` and `finish_update`, or `discard_update`.

    A subclass distributes the model in its constructor, and then calls `_locate_shards` and `_note_placement`.
    """

    sharded: ClassVar[bool] = False
    # Whether the model's own parameters are whole on every rank.
    whole_weights: ClassVar[bool] = False
    # Whether a sharded gradient stays whole on every rank until it is reduced at the end of the window.
    accumulates_whole_gradients: ClassVar[bool] = False
    # Whether `forward` can run a model_fn that calls any module of the model, or one around it.
    runs_parts: ClassVar[bool] = False
    # Whether it shards a model together with one optimizer, and cannot take a second.
    takes_one_optimizer: ClassVar[bool] = False
    # Whether it makes master weights by itself, beside the model's own.
    makes_masters: ClassVar[bool] = False
    # Whether a model may be on the meta device on all ranks but the first.
    fills_from_first_rank: ClassVar[bool] = False
    # The norms for which accelerator.clip_grad_norm_ is right. Others over- or underflow in fp32.
    accelerate_clips: ClassVar[tuple[float, ...]] = (1.0, 2.0, math.inf)
    # What it would hold to communicate less, in words, and whether that includes a gradient that it otherwise reduces.
    what_is_kept = ""
    can_reduce_once = False
    # Whether the trainer has found room for that, and whether this window's gradient is to be reduced only at its end.
    may_keep = reduces_once = False
    # Whether it has compiled the model by itself.
    compiles = False
    name: str
    # What accelerator.accumulate takes.
    module: nn.Module
    # The parameters that a sharded backend cannot take, and that stay plain and whole on every rank.
    left_whole: Collection[str] = ()

    def __init__(self, accelerator: Accelerator, info: ModelInfo) -> None:
        self.accelerator = accelerator
        self.device: torch.device = accelerator.device
        self.info, info.device = info, self.device
        self.model = info.model
        self.parameters = info.parameters()
        self._choose_precision()
        # Whether trainable weights are never to be stepped in 16 bits.
        self.wants_masters = False
        self.usage, self.calls = Usage(), CallOrder()
        self.modes = Modes(info.model, info.modules)
        # The checks and the iteration of the trainer that is running, or ran last. Evaluators log against the latter.
        self.checks = Checks()
        self.iteration = 0
        # The update whose weights `load_weights` has put in, until the next step.
        self.loaded_update: int | None = None
        self.in_window = False
        self._retired = self._is_training = False
        self._progress = UpdateStage.BETWEEN_UPDATES
        info.require_same_on_all_ranks()
        self._unfilled = self._find_unfilled()
        if self.sharded:
            for parameter in self.model.parameters():
                # FSDP2 and ZeRO-3 cannot cut a tensor in another memory format, such as channels_last.
                if not parameter.is_contiguous():
                    parameter.data = parameter.data.contiguous()

    def _choose_precision(self) -> None:
        """Take the launcher's precision, or else the type that a model with master weights was stored in."""
        types = list(self.info.types_before_masters.values())
        self.has_masters = bool(types)
        self.precision = str(self.accelerator.mixed_precision)
        if self.precision == "no":
            self.precision = "fp32" if not types else "bf16" if torch.bfloat16 in types else "fp16"
        self.low_dtype = LOW_PRECISION.get(self.precision)

    def keep_masters(self) -> None:
        """Give master weights to those that the script has unfrozen or converted to 16 bits, or refuse that."""

    def drop_masters(self, checkpoint: object) -> None:
        """Give up the master weights, to resume from a `checkpoint` whose run stepped its weights in 16 bits."""

    def _find_unfilled(self) -> set[str]:
        """The parameters that get their values once they are distributed. Until then, nothing may touch them whole."""
        everyone = comm.gather_objects("look for empty weights", [n for n, p in self.parameters.items() if p.is_meta])
        self._only_first_rank_is_filled = not everyone[0] and any(everyone)
        if self._only_first_rank_is_filled and not self.fills_from_first_rank:
            raise ConfigurationError(ON_META_DEVICE)
        return set(everyone[0])

    def _reserve(self, device: torch.device, dtype: torch.dtype | None = None) -> None:
        """Give the unfilled parameters memory. `dtype` is for those of a floating-point type."""
        for name, parameter in self.parameters.items():
            if name in self._unfilled:
                reserve(parameter, device, dtype if parameter.is_floating_point() else None)

    def _start_from_first_rank(self) -> None:
        if comm.world.size > 1:
            filled = [parameter for name, parameter in self.parameters.items() if name not in self._unfilled]
            copy_from_first_rank([*filled, *self.model.buffers()], self.device)

    def _locate_shards(self) -> None:
        self.parameters = self.info.parameters()
        self.info.buffer_table.adopt()
        self._trainable = [parameter.requires_grad for parameter in self.parameters.values()]
        everyone = comm.gather_objects("locate the shards", [self._local_length(name) for name in self.parameters])
        self.specs: dict[str, ShardSpec] = {}
        for name, lengths in zip(self.parameters, zip(*everyone, strict=True), strict=True):
            shape = self.info.shapes[name]
            start, owned = locate(lengths, comm.world.rank, math.prod(shape))
            self.specs[name] = ShardSpec(name, shape, start, lengths[comm.world.rank], owned)

    def _local_length(self, name: str) -> int:
        return self.local_part(name, self.parameters[name]).numel()

    def _note_placement(self) -> None:
        on_host = any(self._weight(name).is_cpu for name in self.parameters)
        self.is_offloaded = on_host and self.device.type != "cpu"
        self.placement = f"{self.device.type} with offload" if self.is_offloaded else self.device.type
        self._norms_are_accurate = not on_host or self.info.largest() <= ACCURATE_CPU_NORM_SIZE

    @functools.cached_property
    def loss_scale(self) -> LossScale:
        """The model's one loss scale, however many optimizers step it."""
        return TorchLossScale(self.accelerator) if self.precision == "fp16" else LossScale()

    # Trainers, which may take turns on one model

    def is_unchanged(self) -> bool:
        """Whether the user's model still has the parameters that were distributed."""
        return list(map(id, self.info.parameters().values())) == list(map(id, self.parameters.values()))

    def require_unchanged(self) -> None:
        if self._retired or not self.is_unchanged():
            fix = "Build the model anew, change it, and then" if self.sharded else "Now"
            raise ConfigurationError(
                f"The model's layers or wrapper changed after its trainer was created. {fix} create a new optimizer "
                "and trainer."
            )

    def retire(self) -> None:
        """Stop following the model, which is being distributed anew."""
        self._retired = True
        self.usage.stop()

    def own_modules(self) -> dict[str, nn.Module]:
        """The user's modules, without the wrappers that a backend has put among them."""
        return self.info.modules

    def foreign(self, parameters: Iterable[nn.Parameter]) -> list[nn.Parameter]:
        """Those of `parameters` that are not the model's."""
        own = set(map(id, self.parameters.values()))
        return [parameter for parameter in parameters if id(parameter) not in own]

    @contextmanager
    def training(self, checks: Checks) -> Iterator[None]:
        """Open during a trainer's `run`, from before any resume."""
        self.checks = checks
        self.require_unchanged()
        self.keep_masters()
        self.in_window, self._is_training = False, True
        try:
            yield
        finally:
            self._is_training = False

    # An update

    def clear_gradients(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None

    def begin_window(self, length: int, sync_each_batch: bool) -> None:
        if self._progress is not UpdateStage.BETWEEN_UPDATES:
            self._forget_unfinished_update()
            self._progress = UpdateStage.BETWEEN_UPDATES
        trainable = [parameter.requires_grad for parameter in self.parameters.values()]
        if trainable != self._trainable:
            self.keep_masters()
            self._follow_freezing()
            self._trainable = trainable
        self.in_window = True
        self.usage.used.clear()
        self.loss_scale.begin_window()
        # A short window must still end on a synchronising micro-batch.
        self.accelerator.step = 0
        self.accelerator.gradient_state.plugin_kwargs.update(
            num_steps=length, sync_with_dataloader=False, sync_each_batch=sync_each_batch
        )

    def must_reduce_each_batch(self) -> str | None:
        """Why a rank has no room to accumulate the whole gradient, if so. All ranks call this."""
        return None

    def bytes_to_keep(self) -> int:
        """The memory that `keeping_weights` and `reduces_once` take on a rank."""
        return 0

    def _bytes_in_a_pass(self, names: Iterable[str]) -> int:
        """Those of whole tensors, in the type that the model computes in."""
        return sum(self.specs[n].numel * (self.low_dtype or self.parameters[n].dtype).itemsize for n in names)

    def keeping_weights(self) -> AbstractContextManager[Any]:
        """Around passes between which no weight changes, on all ranks. With `may_keep`, they gather only once."""
        if self.may_keep and not self._is_training:
            # The room was found during a run, and the script may have used it since.
            memory = devices.memory_use(self.device)
            has_room = memory is not None and memory.free > 2 * self.bytes_to_keep()
            self.may_keep = bool(comm.merge("look at the memory", [has_room], [min])[0])
        return self._keeping_weights()

    def _keeping_weights(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def ways_to_save_memory(self, syncs_each_batch: bool) -> list[str]:
        """The settings by which a rank would hold less of the weights, the gradient and the optimizer's state."""
        ways = ["spread the model over more ranks" if self.sharded else "shard the model, with an FSDP config"]
        if self.sharded and self.whole_weights:
            ways.append("shard the weights too, with ZeRO-3 or FSDP")
        if self.accumulates_whole_gradients and not syncs_each_batch:
            ways.insert(0, "pass sync_each_batch=True, so that no rank keeps the whole gradient")
        elif self.may_keep:
            ways.insert(0, f"pass sync_each_batch=True, so that no rank keeps {self.what_is_kept}")
        if self.sharded and self.device.type != "cpu" and not self.is_offloaded:
            ways.append("offload to the host in the config")
        ways.append("freeze layers, or use an optimizer with less state")
        return [*ways, masters.TO_DECLINE] if self.has_masters and self.can_decline_masters(self.accelerator) else ways

    @classmethod
    def can_decline_masters(cls, accelerator: Accelerator) -> bool:
        return True

    def _forget_unfinished_update(self) -> None:
        """Keep the gradients of an update that an exception ended out of the next one."""

    def _follow_freezing(self) -> None:
        """Called when parameters were frozen or unfrozen since the last window."""

    def forward(self, model_fn: ModelFn, x: Any) -> Any:
        comm.serve_the_others()
        if self.whole_weights:
            return self._call_in_its_precision(model_fn, x)
        with self.calls.recording((torch.is_grad_enabled(), self.model.training)):
            return self._call_in_its_precision(model_fn, x)

    def _call_in_its_precision(self, model_fn: ModelFn, x: Any) -> Any:
        if self.low_dtype is None:
            return self._call(model_fn, x)
        return run_in(self.low_dtype, self.device, self._call, model_fn, x)

    def _call(self, model_fn: ModelFn, x: Any) -> Any:
        return model_fn(self.module, x)

    def compute_loss(self, loss_fn: LossFn, y_pred: Any, y: Any) -> Any:
        """Call the loss. It may read weights, which a sharded backend must gather for it."""
        if self.low_dtype is None:
            return loss_fn(y_pred, y)
        # With master weights, the script's targets and whatever else its loss reads may be in the stored type.
        with torch.autocast(self.device.type, self.low_dtype) if self.has_masters else self._reading_weights():
            return loss_fn(y_pred, y)

    def _reading_weights(self) -> AbstractContextManager[Any]:
        return WideningOperands(self.low_dtype) if self.sharded and self.low_dtype is not None else nullcontext()

    def computing_metrics(self) -> AbstractContextManager[Any]:
        """Around an evaluator's metrics, which may read weights."""
        return self._reading_weights()

    def backward(self, loss: Tensor, weight: float) -> None:
        """Add `weight` times this loss's gradient to the global gradient."""
        comm.serve_the_others()
        self._progress = UpdateStage.ACCUMULATING
        self.usage.visited.clear()
        # The backends average over the ranks, but the weights already add up to 1 over all of them.
        self._backward(loss, weight * comm.world.size)

    def _backward(self, loss: Tensor, factor: float) -> None:
        # accelerator.backward would divide the loss by the accumulation steps, which the weight has accounted for.
        self.loss_scale.scaled(loss if factor == 1 else loss * factor).backward()

    def end_window(self) -> None:
        """End the window, and leave `gradients` reduced and unscaled."""
        comm.serve_the_others()
        self._progress, self.in_window = UpdateStage.REDUCED, False
        self.loss_scale.unscale(self.gradients)
        self.loss_scale.end_window()

    def accelerate_can_clip(self, norm_type: float, others: Collection[Tensor]) -> bool:
        """Whether `accelerator.clip_grad_norm_` is right here. `others` are parameters beside the model's."""
        # Under fp16 it would unscale a second time: handlers were shown unscaled gradients already.
        if self.precision == "fp16" or norm_type not in self.accelerate_clips or not self._norms_are_accurate:
            return False
        if self.sharded:
            return not (others or self.left_whole)
        for parameter in (*self.parameters.values(), *others):
            if (gradient := parameter.grad) is not None and gradient.is_sparse:
                return False
        return not any(map(_has_a_drifting_norm, others))

    def clipping(self) -> AbstractContextManager[Any]:
        """Around `accelerator.clip_grad_norm_`."""
        return nullcontext()

    def usage_checksum(self) -> int:
        """A number that is equal on ranks whose backward passes reached the same parameters."""
        return self.usage.checksum()

    @contextmanager
    def observing_gradients(self, observer: Callable[[Tensor | None], None]) -> Iterator[None]:
        """Show `observer` each parameter's whole gradient from each local micro-batch, as the backward pass gets it."""
        self.usage.observers.append(observer)
        try:
            yield
        finally:
            self.usage.observers.remove(observer)

    def stepping(self, usage_agrees: bool, number: int) -> AbstractContextManager[Any]:
        """Around the optimizers' steps, which are the run's `number`th.

        `usage_agrees` says that all ranks' backward passes reached the same parameters.
        """
        if self.sharded or comm.world.size > 1:
            # The backend gave unused parameters a gradient of zeros, on which weight decay would act.
            for name in self.parameters.keys() - self.usage.used_on_any_rank(usage_agrees):
                self.parameters[name].grad = None
        return nullcontext()

    def finish_update(self) -> None:
        """Called once the optimizer has stepped."""
        self._progress = UpdateStage.BETWEEN_UPDATES
        self.loaded_update = None
        self.loss_scale.note_step()

    def discard_update(self, overflow: bool) -> None:
        """Drop this window's gradients. `overflow` lowers the loss scale."""
        self._progress = UpdateStage.BETWEEN_UPDATES
        if overflow:
            self.loss_scale.note_overflow()

    # Shards

    def trainable_names(self) -> list[str]:
        return [name for name, parameter in self.parameters.items() if parameter.requires_grad]

    def weights(self, names: Iterable[str] | None = None) -> list[Shard]:
        """The master weights. After writing to them, call `weights_changed` on all ranks."""
        chosen = self.parameters if names is None else names
        with torch.no_grad():
            return [Shard(self.specs[name], self._weight(name).detach()) for name in chosen]

    def _weight(self, name: str) -> Tensor:
        return self.local_part(name, self.parameters[name])

    def gradients(self, names: Iterable[str] | None = None) -> list[Shard]:
        """The reduced gradients, between `end_window` and the step."""
        shards = []
        with torch.no_grad():
            for name in self.trainable_names() if names is None else names:
                gradient = self.parameters[name].grad
                shards.append(Shard(self.specs[name], None if gradient is None else self.local_part(name, gradient)))
        return shards

    @backend_code.marked
    def gather(self, shard: Shard) -> Tensor:
        """A copy of the whole tensor in master precision, on all ranks. An absent gradient reads as zeros."""
        spec = shard.spec
        comm.meet(f"gather {spec.name}")
        whole = torch.zeros(spec.numel, dtype=self.master_dtype(spec.name), device=self.device)
        if shard.data is not None and (spec.owned or not self.sharded):
            part = whole[spec.start : spec.start + spec.length].copy_(shard.data.to_dense().reshape(-1))
            if shard.scale != 1:
                part.div_(shard.scale)
        if self.sharded and comm.world.size > 1:
            # Only one rank has each element, so a sum of bytes keeps every bit, such as a zero's sign, of any type.
            torch.distributed.all_reduce(whole.view(torch.uint8))
        return whole.view(spec.shape)

    def gather_weights(self) -> dict[str, Tensor]:
        """Call on all ranks. Rank 0 gets all weights on the host, and the others get {}."""
        whole = {}
        for name in self.parameters:
            tensor = self.gather(self.weights([name])[0])
            if comm.world.rank == 0:
                whole[name] = tensor.cpu()
        return whole

    def master_dtype(self, name: str) -> torch.dtype:
        return self.parameters[name].dtype

    def reshard(self) -> None:
        """Drop gathered copies of the weights: after an evaluation, and before the shards are written to."""

    def weights_changed(self) -> None:
        self.reshard()

    def mark_used(self, name: str) -> None:
        """Make the step apply this parameter's gradient, even if the backward pass gave it none."""
        self.usage.used.add(name)
        parameter = self.parameters[name]
        if self.stepped_tensor(name) is parameter and parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)

    def stepped_tensor(self, name: str) -> Tensor | None:
        """The tensor that an optimizer steps for this parameter. None if this rank holds nothing of it."""
        return self.parameters[name]

    def local_part(self, name: str, tensor: Tensor) -> Tensor:
        """This rank's elements of a tensor that is laid out like the parameter's `stepped_tensor`."""
        return tensor


def _has_a_drifting_norm(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.numel() > ACCURATE_CPU_NORM_SIZE
