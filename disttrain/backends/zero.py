"""DeepSpeed ZeRO, stages 1 to 3.

`accelerator.backward` would also step and clear, and `accelerator.clip_grad_norm_` ignores its arguments,
so this backend drives the engine itself. DeepSpeed's public getters gather or copy, one collective per
parameter; the local pieces are reached through its private attributes, pinned by tests/test_private_apis.py.
"""

import functools
import math
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from disttrain import comm
from disttrain.backends import zero_config
from disttrain.backends.base import Backend, ModelFn
from disttrain.backends.inventory import compile_in_place, uncompiled
from disttrain.backends.precision import run_in
from disttrain.errors import ConfigurationError, NonFiniteError, RankMismatchError
from disttrain.nested import map_tensors
from disttrain.shards import Shard


class _Zero(Backend):
    sharded = True
    accelerate_clips = ()
    module: Any

    def _distribute(self) -> None:
        self.parameters = self.inventory.parameters()
        self._groups = super().group_names()
        self._check_model()
        self._earlier_state = self._take_optimizer_state()
        self.clear_gradients()
        self._exact_weights: dict[str, Tensor] = {}
        if not any(hasattr(parameter, "ds_id") for parameter in self.parameters.values()):
            self._start_from_first_rank()
            if self.low_dtype is not None:
                # DeepSpeed rounds the model first and makes its master weights from the rounded one.
                self._exact_weights = {name: self.parameters[name].data for name in self._stepped}
        self._start_engine()
        self._order = 0
        if self.low_dtype is not None:
            self._cast_at_the_edges()

    def _check_model(self) -> None:
        grouped = [name for group in self._groups for name in group]
        self._stepped = {n for n in grouped if self.parameters[n].requires_grad and all(self.inventory.shapes[n])}
        if sparse := self.inventory.sparse & self._stepped:
            raise ConfigurationError(
                f"ZeRO cannot reduce the sparse gradient of {min(sparse)}. Set sparse=False, or use DDP."
            )
        if outside := set(self.trainable_names()) - set(grouped):
            raise ConfigurationError(
                f"{min(outside)} requires a gradient but is not in the optimizer, so ZeRO would not reduce it. "
                "Freeze it with requires_grad_(False), or add it to the optimizer."
            )
        if frozen := [name for name in grouped if not self.parameters[name].requires_grad]:
            comm.warn(
                f"Under ZeRO, frozen parameters such as {frozen[0]} cannot be unfrozen during the run. To keep them "
                "frozen without this warning, leave them out of the optimizer."
            )

    def _start_engine(self) -> None:
        plugin = self.accelerator.deepspeed_plugin
        shared = plugin.deepspeed_config
        padded_size = sum(math.prod(shape) + 2 * comm.world.size for shape in self.inventory.shapes.values())
        plugin.deepspeed_config = plugin.hf_ds_config.config = zero_config.for_engine(shared, self.model, padded_size)
        groups = zip(self.optimizer.param_groups, self._groups, strict=True)
        self._live_groups = [index for index, (_, names) in enumerate(groups) if self._stepped.intersection(names)]
        steps = self.accelerator.gradient_accumulation_steps
        # Else Accelerate tells the user that it replaced their accumulation, which the trainer decides alone.
        self.accelerator.gradient_accumulation_steps = plugin.deepspeed_config["gradient_accumulation_steps"]
        try:
            with self._only_live_groups():
                self.module, _ = self.accelerator.prepare(self._model_for_engine(), self.optimizer)
        finally:
            # The next trainer in this process starts from the user's config again.
            plugin.deepspeed_config = plugin.hf_ds_config.config = shared
            self.accelerator.gradient_accumulation_steps = steps
        self.zero = self.module.optimizer
        self.name = f"DeepSpeed ZeRO-{self.module.zero_optimization_stage()}"

    def _model_for_engine(self) -> nn.Module:
        return self.model

    @contextmanager
    def _only_live_groups(self) -> Iterator[None]:
        """DeepSpeed crashes on a group of frozen parameters, while schedulers count on every group."""
        groups = self.optimizer.param_groups
        self.optimizer.param_groups = [groups[index] for index in self._live_groups]
        try:
            yield
        finally:
            self.optimizer.param_groups = groups

    def _cast_at_the_edges(self) -> None:
        """DeepSpeed casts the weights, but neither the inputs nor BatchNorm's statistics."""
        dtype, device = self.low_dtype, self.device
        assert dtype is not None

        def forward(model: Any, *args: Any, **kwargs: Any) -> Any:
            args, kwargs = map_tensors(lambda x: x.to(dtype) if x.is_floating_point() else x, (args, kwargs))
            return run_in(dtype, device, type(model).forward, model, *args, **kwargs)

        # A bound method, so that a copy of the model runs its own weights.
        model = uncompiled(self.model)
        model.forward = MethodType(functools.wraps(type(model).forward)(forward), model)
        for module in self.model.modules():
            if getattr(module, "track_running_stats", False) and module.weight is not None:
                module.running_mean, module.running_var = module.running_mean.to(dtype), module.running_var.to(dtype)

    def _take_stock(self) -> None:
        super()._take_stock()
        if self._earlier_state:
            self.clear_optimizer_state()
            self._give_optimizer_state(self._earlier_state)
        for shard in self.weights(self._exact_weights):
            place = shard.place
            assert shard.data is not None
            shard.data.copy_(self._exact_weights[place.name].reshape(-1)[place.start : place.start + place.length])
        self._earlier_state, self._exact_weights = {}, {}
        self.usage.watch({name: self.parameters[name] for name in self._stepped})

    def _replace_optimizer(self, optimizer: Optimizer) -> None:
        known = set(map(id, self.parameters.values()))
        if not all(group["params"] and id(group["params"][0]) in known for group in optimizer.param_groups):
            raise ConfigurationError(
                "ZeRO has rebuilt this model for a newer trainer, and cannot go back to an older one. "
                "Create each trainer when its turn comes."
            )
        masters = {s.place.name: (s.place, s.data.clone()) for s in self.weights(self._stepped) if s.data is not None}
        self.settle()
        self.module.destroy()
        self.accelerator.deepspeed_engine_wrapped = None
        self.optimizer = optimizer
        self._distribute()
        self._take_stock()
        for shard in self.weights(self._stepped & masters.keys()):
            place, values = masters[shard.place.name]
            if place == shard.place and shard.data is not None:
                shard.data.copy_(values)

    def _follow_freezing(self) -> None:
        changed = min(self._stepped.symmetric_difference(self.trainable_names()))
        raise ConfigurationError(
            f"{changed} was frozen or unfrozen during the run, which ZeRO cannot follow. Use FSDP or DDP, or "
            "create a new optimizer and trainer after the change."
        )

    def group_names(self) -> list[list[str]]:
        return self._groups

    def forward(self, model_fn: ModelFn, x: Any) -> Any:
        return model_fn(self.module, x)

    def _forget_unfinished_update(self) -> None:
        self._drop_gradients()
        super()._forget_unfinished_update()

    def _backward(self, loss: Tensor, factor: float) -> None:
        self.module.set_gradient_accumulation_boundary(self.accelerator.sync_gradients)
        self.module.backward(loss * factor, scale_wrt_gas=False)
        if self.module.zero_optimization_partition_gradients():
            self._order = zlib.crc32("\n".join(self.usage.visited).encode(), self._order)

    def begin_window(self, length: int, sync_each_batch: bool) -> None:
        if len(self.optimizer.param_groups) != len(self._groups):
            raise ConfigurationError("ZeRO cannot take a new parameter group during the run. Use FSDP or DDP.")
        super().begin_window(length, sync_each_batch=False)
        self._order = 0

    def usage_checksum(self) -> int:
        # From stage 2 on, gradients are reduced in the order in which each backward pass makes them.
        return self._order ^ super().usage_checksum()

    def gradients(self, names: Iterable[str] | None = None) -> list[Shard]:
        chosen = self.trainable_names() if names is None else names
        scale = float(self.zero.loss_scale)
        return [
            Shard(self.places[n], self._gradient(n) if self._holder(n) is not None else None, scale) for n in chosen
        ]

    def _gradient(self, name: str) -> Tensor:
        raise NotImplementedError

    def _weight(self, name: str) -> Tensor:
        if name not in self._stepped:
            return self._frozen_weight(name)
        holder = self._holder(name)
        return torch.empty(0, device=self.device) if holder is None else self._local(name, holder)

    def _frozen_weight(self, name: str) -> Tensor:
        return self.parameters[name]

    def master_dtype(self, name: str) -> torch.dtype:
        return torch.float32 if self.parameters[name].is_floating_point() else self.parameters[name].dtype

    def _local_length(self, name: str) -> int:
        return self._weight(name).numel()

    def optimizer_states(self) -> Any:
        # Not self.optimizer's: DeepSpeed rebuilds an Adagrad.
        return self.zero.optimizer.state

    def _step_optimizer(self, usage_agrees: bool) -> None:
        if not usage_agrees:
            raise RankMismatchError(
                "The ranks used different parameters in this update, so ZeRO mixed up their gradients. "
                "Use DDP for a model whose branches depend on the batch."
            )
        # ZeRO steps one flat tensor, unused parameters included. Put those back afterwards.
        unused = sorted(self._stepped - self.usage.used)
        before = [self._copy_of(name) for name in unused]
        with self._only_live_groups():
            self.module.step()
        if self.zero.overflow:
            raise NonFiniteError(
                "DeepSpeed found an overflow in gradients that a handler had repaired, and refused them."
            )
        for name, copies in zip(unused, before, strict=True):
            for key, current in self._tensors_of(name).items():
                current.copy_(copies[key]) if key in copies else current.zero_()
        if unused:
            self.weights_changed()

    def _tensors_of(self, name: str) -> dict[str, Tensor]:
        state = self.optimizer_state(name) | {"": self.weights([name])[0]}
        return {key: s.data for key, s in state.items() if isinstance(s, Shard) and s.data is not None}

    def _copy_of(self, name: str) -> dict[str, Tensor]:
        return {key: tensor.clone() for key, tensor in self._tensors_of(name).items()}

    def discard(self, overflow: bool) -> None:
        super().discard(overflow)
        self._drop_gradients()
        if overflow and self.zero.dynamic_loss_scale:
            self.zero.loss_scaler.update_scale(True)

    def _drop_gradients(self) -> None:
        raise NotImplementedError

    def loss_scale(self) -> tuple[float, int] | None:
        if self.precision != "fp16":
            return None
        scaler = self.zero.loss_scaler
        good_steps = scaler.cur_iter - scaler.last_overflow_iter - 1 if scaler.dynamic else 0
        return float(scaler.cur_scale), good_steps

    def can_lower_loss_scale(self) -> bool:
        scaler = self.zero.loss_scaler
        return bool(scaler.dynamic and scaler.cur_scale > max(1, scaler.min_scale))

    def load_loss_scale(self, scale: float, good_steps: int) -> None:
        scaler = self.zero.loss_scaler
        if self.precision == "fp16" and scaler.dynamic:
            scaler.cur_scale, scaler.cur_iter, scaler.last_overflow_iter = scale, good_steps, -1


class WholeWeights(_Zero):
    """Stages 1 and 2: each rank owns a range of each group's flat master weights."""

    def _holder(self, name: str) -> Tensor | None:
        fragment = getattr(self.parameters[name], "_hp_mapping", None)
        return None if fragment is None else self.zero.single_partition_of_fp32_groups[fragment.param_group_index]

    def _local(self, name: str, tensor: Tensor) -> Tensor:
        address = self.parameters[name]._hp_mapping.hp_fragment_address  # type: ignore[attr-defined]
        return tensor.narrow(0, address.start, address.numel)

    def _gradient(self, name: str) -> Tensor:
        parameter: Any = self.parameters[name]
        gradient: Tensor = parameter._hp_mapping.get_lp_grad_fragment(parameter._index_in_param_group)
        return gradient

    def weights_changed(self) -> None:
        self.zero.update_lp_params()

    def _drop_gradients(self) -> None:
        # Only its overflow path clears all that an offloaded optimizer has accumulated.
        checked = self.zero.check_grad_overflow
        self.zero.check_grad_overflow = True
        self.zero.has_overflow = lambda *_, **__: True
        self.zero._update_scale = lambda _: None
        try:
            self.zero.step()
        finally:
            self.zero.check_grad_overflow = checked
            del self.zero.has_overflow, self.zero._update_scale
        self.zero.all_grad_tensors.clear()  # The sums of a window that never reached its end.


class PartitionedWeights(_Zero):
    """Stage 3: each rank owns an equal, padded slice of every parameter."""

    def _model_for_engine(self) -> nn.Module:
        # Stage 3 swaps each module's table of parameters, which torch.compile's wrapper does not allow.
        return compile_in_place(self.model)

    def _real_length(self, name: str) -> int:
        parameter: Any = self.parameters[name]
        size = parameter.ds_tensor.ds_numel
        return int(max(0, min(size, parameter.ds_numel - comm.world.rank * size)))

    def _position(self, name: str) -> tuple[int, int, int]:
        return self.zero.grad_position[self.zero.get_param_id(self.parameters[name])]

    def _holder(self, name: str) -> Tensor | None:
        return self.zero.fp32_partitioned_groups_flat[self._position(name)[0]] if name in self._stepped else None

    def _local(self, name: str, tensor: Tensor) -> Tensor:
        return tensor.narrow(0, self._position(name)[1], self._real_length(name))

    def _frozen_weight(self, name: str) -> Tensor:
        return self.parameters[name].ds_tensor[: self._real_length(name)]  # type: ignore[attr-defined]

    def _gradient(self, name: str) -> Tensor:
        padded, _ = self.zero._get_fp32_grad_state_partition(self.parameters[name], release_swap_buffers=False)
        return padded[: self._real_length(name)]

    def settle(self) -> None:
        self.zero._partition_all_parameters()

    def weights_changed(self) -> None:
        self.settle()
        for index in range(len(self.zero.fp32_partitioned_groups_flat)):
            self.zero._reassign_or_swap_out_partitioned_parameters(index)
        self.zero.invalidate_secondary_tensor()

    def _drop_gradients(self) -> None:
        self.zero._pre_step()
        self.zero._overflow_clean_up(self.zero.loss_scale)
        # Its overflow check reads the whole buffer, padding included.
        for buffer in self.zero.grad_partitions_flat_buffers.values():
            buffer.zero_()
