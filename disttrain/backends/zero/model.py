"""DeepSpeed ZeRO, stages 1 to 3.

`accelerator.backward` would also step and clear, and `accelerator.clip_grad_norm_` ignores its arguments,
so this backend drives the engine itself. DeepSpeed's public getters gather or copy, one collective per
parameter; the local pieces are reached through its private attributes, pinned by tests/test_private_apis.py.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from disttrain.backends.base import Backend, ModelFn
from disttrain.backends.zero import config as zero_config
from disttrain.backends.zero import precision as zero_precision
from disttrain.backends.zero.edits import Edits
from disttrain.backends.zero.order import ReductionOrder
from disttrain.errors import ConfigurationError, NonFiniteError, RankMismatchError
from disttrain.models import replicas
from disttrain.runtime import comm
from disttrain.shards import Shard


class Zero(Backend):
    sharded = runs_parts = True
    accelerate_clips = ()
    module: Any
    _gradient_hooks: Sequence[Any] = ()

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
                self._exact_weights = {name: self.parameters[name].data for name in self.stepped}
        self._start_engine()
        self._order = ReductionOrder(self.zero, {n: p for n, p in self.parameters.items() if n in self.stepped})
        # The engine's own forward is passed by: it would halve the gradients that torch.autograd.grad returns.
        self._runs = self.model
        self._engine_started()
        self.edits = Edits(self, self._masters())
        # A parameter that got a gradient outside the trainer's backward passes.
        self._stray_gradient: str | None = None
        self._in_backward = False
        # The parameters that have missed a step which their group has counted.
        self._behind: set[str] = set()
        if self.low_dtype is not None:
            zero_precision.cast_at_the_edges(self.model, self.low_dtype, self.device)

    def _engine_started(self) -> None:
        raise NotImplementedError

    def _check_model(self) -> None:
        grouped = [name for group in self._groups for name in group]
        self.stepped = {n for n in grouped if self.parameters[n].requires_grad and all(self.inventory.shapes[n])}
        if sparse := self.inventory.sparse & self.stepped:
            raise ConfigurationError(
                f"ZeRO cannot reduce the sparse gradient of {min(sparse)}. Set sparse=False, or use DDP."
            )
        for name, parameter in self.parameters.items():
            if parameter.is_complex() and name in self.stepped:
                raise ConfigurationError(
                    f"{name} is complex, but ZeRO's master weights are real. Store its view_as_real, or use DDP."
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
        self._live_groups = [index for index, (_, names) in enumerate(groups) if self.stepped.intersection(names)]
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
        replicas.trainers_optimizers.add(self.zero.optimizer)
        self.name = f"DeepSpeed ZeRO-{self.module.zero_optimization_stage()}"

    def _model_for_engine(self) -> nn.Module:
        raise NotImplementedError

    @contextmanager
    def _only_live_groups(self) -> Iterator[None]:
        """DeepSpeed crashes on a group of frozen parameters, while schedulers count on every group."""
        groups = self.optimizer.param_groups
        self.optimizer.param_groups = [groups[index] for index in self._live_groups]
        try:
            yield
        finally:
            self.optimizer.param_groups = groups

    def _take_stock(self) -> None:
        super()._take_stock()
        if self._earlier_state:
            for holder in [key for key in self.optimizer_states() if isinstance(key, Tensor)]:
                del self.optimizer_states()[holder]
            self._give_optimizer_state(self._earlier_state)
        for shard in self.weights(self._exact_weights):
            place = shard.place
            assert shard.data is not None
            shard.data.copy_(self._exact_weights[place.name].reshape(-1)[place.start : place.start + place.length])
        self._earlier_state, self._exact_weights = {}, {}
        self.usage.watch({name: self.parameters[name] for name in self.stepped})
        for handle in self._gradient_hooks:
            handle.remove()
        self._gradient_hooks = [
            self.parameters[name].register_post_accumulate_grad_hook(lambda _, name=name: self._note_gradient(name))
            for name in self.stepped
        ]
        self.edits.forget()

    def _note_gradient(self, name: str) -> None:
        if not self._in_backward:
            self._stray_gradient = name

    def _replace_optimizer(self, optimizer: Optimizer) -> None:
        known = set(map(id, self.parameters.values()))
        if not all(group["params"] and id(group["params"][0]) in known for group in optimizer.param_groups):
            raise ConfigurationError(
                "ZeRO has rebuilt this model for a newer trainer, and cannot go back to an older one. "
                "Create each trainer when its turn comes."
            )
        masters = {s.place.name: (s.place, s.data.clone()) for s in self.weights(self.stepped) if s.data is not None}
        self.settle()
        self.module.destroy()
        self.accelerator.deepspeed_engine_wrapped = None
        self.optimizer = optimizer
        self._distribute()
        self._take_stock()
        for shard in self.weights(self.stepped & masters.keys()):
            place, values = masters[shard.place.name]
            if place == shard.place and shard.data is not None:
                shard.data.copy_(values)
        self.edits.forget()

    def _follow_freezing(self) -> None:
        changed = min(self.stepped.symmetric_difference(self.trainable_names()))
        raise ConfigurationError(
            f"{changed} was frozen or unfrozen during the run, which ZeRO cannot follow. Use FSDP or DDP, or "
            "create a new optimizer and trainer after the change."
        )

    def group_names(self) -> list[list[str]]:
        return self._groups

    def forward(self, model_fn: ModelFn, x: Any) -> Any:
        if not self._window_length:
            self.edits.publish()
        if self.low_dtype is not None and isinstance(self.model, torch.jit.ScriptModule):
            x = zero_precision.cast(x, self.low_dtype)
        return super().forward(model_fn, x)

    def _call(self, model_fn: ModelFn, x: Any) -> Any:
        return model_fn(self._runs, x)

    def _forget_unfinished_update(self) -> None:
        self._drop_gradients()
        super()._forget_unfinished_update()

    def _backward(self, loss: Tensor, factor: float) -> None:
        self.module.set_gradient_accumulation_boundary(self.accelerator.sync_gradients)
        self.zero.clear_backward_seen_flag()
        self._in_backward = True
        try:
            # The engine's forward would have left a hook for this.
            self.module._backward_prologue()
            self.module.backward(loss * factor, scale_wrt_gas=False)
        except AssertionError as error:
            if len(set(self.usage.visited)) == len(self.usage.visited):
                raise
            raise ConfigurationError(
                "A parameter got two gradients in one backward pass, which ZeRO cannot reduce. Reentrant "
                "checkpointing of a layer that is used twice does this: pass use_reentrant=False."
            ) from error
        finally:
            self._in_backward = False

    def begin_window(self, length: int, sync_each_batch: bool) -> None:
        if len(self.optimizer.param_groups) != len(self._groups):
            raise ConfigurationError("ZeRO cannot take a new parameter group during the run. Use FSDP or DDP.")
        self.edits.sync()
        super().begin_window(length, sync_each_batch=False)
        self._order.clear()

    def end_window(self) -> None:
        self._wait_for_gradients()
        super().end_window()
        self.edits.take_gradient_read()

    def _wait_for_gradients(self) -> None:
        """Offloaded gradients travel to the host in the background, and DeepSpeed waits for them only in its step."""
        raise NotImplementedError

    def _gradient_checksum(self) -> int:
        return self._order.checksum ^ super()._gradient_checksum()

    def _tell_of_missed_gradients(self) -> None:
        if name := self._stray_gradient:
            self.checks.tell(
                "gradients",
                f"{name} got a gradient from a backward() call of the script's own, which ZeRO does not reduce as "
                "the trainer's. Add the term to loss_fn instead.",
            )
        if name := self.edits.take_gradient_read():
            self.checks.tell(
                "gradients",
                f"A handler used the .grad of {name}, but ZeRO keeps the reduced gradients elsewhere, so reading or "
                "editing it has no effect. Use trainer.gradients.",
            )

    def gradients(self, names: Iterable[str] | None = None) -> list[Shard]:
        chosen = self.trainable_names() if names is None else names
        scale = float(self.zero.loss_scale)
        return [
            Shard(self.places[n], self._gradient(n) if self._holder(n) is not None else None, scale) for n in chosen
        ]

    def _gradient(self, name: str) -> Tensor:
        raise NotImplementedError

    def weights(self, names: Iterable[str] | None = None) -> list[Shard]:
        chosen = list(self.parameters if names is None else names)
        self.edits.absorb(chosen)
        return super().weights(chosen)

    def weights_changed(self) -> None:
        self._copy_masters_to_model()
        self.edits.forget()

    def _copy_masters_to_model(self) -> None:
        raise NotImplementedError

    def _masters(self) -> list[Tensor]:
        """The flat tensors that the optimizer steps."""
        raise NotImplementedError

    def model_part(self, name: str) -> Tensor:
        """The model's own copy of the elements whose master weights this rank holds."""
        raise NotImplementedError

    def master_part(self, name: str) -> Tensor:
        return self._weight(name)

    def collect_edit(self, name: str, written: bool, has_aliases: bool) -> bool:
        """Whether `model_part` may hold an edit, given what the parameter's `Watch` saw."""
        raise NotImplementedError

    def _weight(self, name: str) -> Tensor:
        if name not in self.stepped:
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
                "The ranks used different parameters in this update, or their modules in a different order, so ZeRO "
                "mixed up their gradients. Use DDP for a model whose branches depend on the batch."
            )
        self._tell_of_missed_gradients()
        self.edits.sync()
        if replicas.is_due(self._updates + 1):
            self.edits.check()
        # ZeRO steps one flat tensor, unused parameters included. Put those back afterwards.
        unused = sorted(self.stepped - self.usage.used)
        self._tell_of_shared_step_count()
        self._behind.update(unused)
        before = [self._copy_of(name) for name in unused]
        with self._only_live_groups():
            self._step_engine()
        self.edits.forget()
        if self.zero.overflow:
            raise NonFiniteError(
                "DeepSpeed found an overflow in gradients that a handler had repaired, and refused them."
            )
        for name, copies in zip(unused, before, strict=True):
            for key, current in self._tensors_of(name).items():
                if key in copies:
                    current.copy_(copies[key])
                elif key == "z":  # A schedule-free optimizer's second sequence starts at the weights.
                    current.copy_(copies[""])
                else:
                    current.zero_()
        if unused:
            self.weights_changed()

    def note_step_counts(self, counts: dict[str, float]) -> None:
        self._behind.clear()
        for names in self._groups:
            furthest = max((counts.get(name, 0) for name in names), default=0)
            self._behind.update(name for name in names if counts.get(name, 0) < furthest)

    def _tell_of_shared_step_count(self) -> None:
        if not self._behind:
            return
        for group, names in zip(self.optimizer.param_groups, self._groups, strict=True):
            if "betas" in group and (late := self._behind.intersection(names, self.usage.used)):
                self.checks.tell(
                    "optimizers",
                    f"{min(late)} has had fewer steps than its parameter group, but ZeRO keeps one count for both, so "
                    f"{type(self.optimizer).__name__}'s bias correction differs from plain PyTorch's. Use FSDP or DDP.",
                )

    def _step_engine(self) -> None:
        self.module.step()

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
