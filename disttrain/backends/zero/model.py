"""What the stages of ZeRO share.

`accelerator.backward` would also step and clear, and `accelerator.clip_grad_norm_` ignores its arguments,
so this backend drives the engine itself.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from disttrain.backends.model import DistributedModel, ModelFn, UpdateStage
from disttrain.backends.zero import compat
from disttrain.backends.zero import precision as zero_precision
from disttrain.backends.zero.edits import Edits
from disttrain.backends.zero.order import ReductionOrder
from disttrain.errors import ConfigurationError, RankMismatchError
from disttrain.runtime import backend_code, comm
from disttrain.runtime.checks import is_due
from disttrain.shards import Shard


class Zero(DistributedModel):
    """A model in DeepSpeed's engine. That needs an optimizer, so it runs only once an updater has called `start`."""

    sharded = runs_parts = takes_one_optimizer = makes_masters = True
    accelerate_clips = ()
    # DeepSpeed's engine.
    module: Any = None
    # The parameters that the engine keeps master weights for.
    stepped: set[str]
    edits: Edits
    partitions: compat.Partitions
    _order: ReductionOrder
    _gradient_hooks: Sequence[Any] = ()

    @classmethod
    def can_decline_masters(cls, accelerator: Accelerator) -> bool:
        return False

    def check_model(self, stepped: set[str]) -> None:
        """Refuse a model that the engine could not run, if it were to step these parameters."""
        if sparse := self.info.sparse & stepped:
            raise ConfigurationError(
                f"ZeRO cannot reduce the sparse gradient of {min(sparse)}. Set sparse=False, or use DDP."
            )
        for name, parameter in self.parameters.items():
            if parameter.is_complex() and name in stepped:
                raise ConfigurationError(
                    f"{name} is complex, but ZeRO's master weights are real. Store its view_as_real, or use DDP."
                )
            if parameter.dtype == torch.float64 and self.low_dtype is None:
                raise ConfigurationError(
                    f"{name} is torch.float64, which ZeRO would round to float32. Convert it with .float(), make a "
                    "constant a buffer, or use DDP."
                )
        if self.precision == "fp16" and not compat.runs_fp16():
            raise ConfigurationError(
                f"The model is stored in fp16, which DeepSpeed does not run on this machine's {self.device.type}. "
                "Convert it with .float() or .bfloat16()."
            )

    @backend_code.marked
    def start(self, stepped: set[str], build_engine: Callable[[nn.Module], Any]) -> None:
        """Hand the model to a new engine. The master weights of an earlier one carry over."""
        earlier_masters = [] if self.module is None else self._stop_engine()
        self.stepped = stepped
        self.clear_gradients()
        exact_weights: dict[str, Tensor] = {}
        if not any(map(compat.is_partitioned, self.parameters.values())):
            self._start_from_first_rank()
            if self.low_dtype is not None:
                # DeepSpeed rounds the model first and makes its master weights from the rounded one.
                exact_weights = {name: self.parameters[name].data for name in stepped - self._unfilled}
        self._reserve(torch.device("cpu"), self.low_dtype)
        self._attach(build_engine(self._model_for_engine()))
        self._unfilled.clear()
        self._locate_shards()
        for shard in self.weights(exact_weights):
            spec = shard.spec
            assert shard.data is not None
            shard.data.copy_(exact_weights[spec.name].reshape(-1)[spec.start : spec.start + spec.length])
        self._watch_gradients()
        self.edits.forget()
        for earlier in earlier_masters:
            if earlier.spec.name in stepped:
                (shard,) = self.weights([earlier.spec.name])
                if shard.spec == earlier.spec and shard.data is not None and earlier.data is not None:
                    shard.data.copy_(earlier.data)
        self.edits.forget()
        self._note_placement()

    def _stop_engine(self) -> list[Shard]:
        """Destroy the engine, and return copies of its master weights."""
        masters = [Shard(s.spec, s.data.clone()) for s in self.weights(self.stepped) if s.data is not None]
        self.reshard()
        self.module.destroy()
        self.accelerator.deepspeed_engine_wrapped = None
        return masters

    def _model_for_engine(self) -> nn.Module:
        raise NotImplementedError

    def before_engine(self, config: dict[str, Any]) -> None:
        """Called with the engine's config, just before it is built."""

    def _attach(self, engine: Any) -> None:
        self.module, self.partitions = engine, compat.partitions_of(engine)
        self.name = f"DeepSpeed ZeRO-{engine.zero_optimization_stage()}"
        self.can_reduce_once = self.partitions.can_reduce_once()
        self.loss_scale = compat.ZeroLossScale(self.partitions.zero, is_fp16=self.precision == "fp16")
        # The engine's own forward is skipped: it would halve the gradients that torch.autograd.grad returns.
        self._runs = self.model
        self._engine_started({name: p for name, p in self.parameters.items() if name in self.stepped})
        self.edits = Edits(self, self.partitions.masters())
        # A parameter that got a gradient outside the trainer's backward passes.
        self._stray_gradient: str | None = None
        self._in_backward = False
        if self.low_dtype is not None:
            zero_precision.cast_at_the_edges(self.model, self.low_dtype, self.device)

    def _engine_started(self, stepped: dict[str, nn.Parameter]) -> None:
        """Set `_order`, and whatever else the stage needs of a new engine."""
        raise NotImplementedError

    def _watch_gradients(self) -> None:
        self.usage.watch({name: self.parameters[name] for name in self.stepped})
        for handle in self._gradient_hooks:
            handle.remove()
        self._gradient_hooks = [
            self.parameters[name].register_post_accumulate_grad_hook(lambda _, name=name: self._note_gradient(name))
            for name in self.stepped
        ]

    def _note_gradient(self, name: str) -> None:
        # Between its windows, another trainer's loss may pass through this model.
        if not self._in_backward and (self.in_window or self._progress is not UpdateStage.BETWEEN_UPDATES):
            self._stray_gradient = name

    def _follow_freezing(self) -> None:
        changed = min(self.stepped.symmetric_difference(self.trainable_names()))
        raise ConfigurationError(
            f"{changed} was frozen or unfrozen during the run, which ZeRO cannot follow. Use FSDP or DDP, or "
            "create a new optimizer and trainer after the change."
        )

    def forward(self, model_fn: ModelFn, x: Any) -> Any:
        if not self.in_window:
            self.edits.publish()
        if self.low_dtype is not None and isinstance(self.model, torch.jit.ScriptModule):
            x = zero_precision.cast(x, self.low_dtype)
        return super().forward(model_fn, x)

    def _call(self, model_fn: ModelFn, x: Any) -> Any:
        return model_fn(self._runs, x)

    def bytes_to_keep(self) -> int:
        return self._bytes_in_a_pass(self.stepped) if self.can_reduce_once else 0

    def _forget_unfinished_update(self) -> None:
        self._drop_gradients()

    def _backward(self, loss: Tensor, factor: float) -> None:
        self._in_backward = True
        self._order.defers = self.reduces_once and self.can_reduce_once and not self.accelerator.sync_gradients
        self._order.begin_pass(loss)
        try:
            compat.backward(self.module, loss * factor, ends_window=self.accelerator.sync_gradients)
        except AssertionError as error:
            if len(set(self.usage.visited)) == len(self.usage.visited):
                raise
            raise ConfigurationError(
                "A parameter got two gradients in one backward pass, which ZeRO cannot reduce. Reentrant "
                "checkpointing of a layer that is used twice does this: pass use_reentrant=False."
            ) from error
        finally:
            self._in_backward = self._order.defers = False
            self._order.begin_pass(None)

    def begin_window(self, length: int, sync_each_batch: bool) -> None:
        self.edits.sync()
        super().begin_window(length, sync_each_batch=False)
        self._order.clear()

    def end_window(self) -> None:
        self.partitions.wait_for_gradients()
        super().end_window()
        self.edits.take_gradient_read()

    def usage_checksum(self) -> int:
        return self._order.checksum ^ super().usage_checksum()

    def stepping(self, usage_agrees: bool, number: int) -> AbstractContextManager[Any]:
        if not usage_agrees and len(set(comm.gather_objects("compare the reductions", self._order.checksum))) > 1:
            raise RankMismatchError(
                "The ranks used different parameters in this update, or their modules in a different order, so ZeRO "
                "mixed up their gradients. Use ZeRO-2 or DDP for a model whose branches depend on the batch."
            )
        self.usage.used = self.usage.used_on_any_rank(usage_agrees)
        self._stop_at_missed_gradients()
        self.edits.sync()
        if is_due(number):
            self.edits.check()
        return nullcontext()

    def _stop_at_missed_gradients(self) -> None:
        if name := self._stray_gradient:
            self.checks.stop_alone(
                "gradients",
                f"{name} got a gradient from a backward() call of the script's own, which ZeRO does not reduce as "
                "the trainer's. Add the term to loss_fn instead.",
            )
        if name := self.edits.take_gradient_read():
            self.checks.stop_alone(
                "gradients",
                f"A handler used the .grad of {name}, but ZeRO keeps the reduced gradients elsewhere, so reading or "
                "editing it has no effect. Use trainer.gradients.",
            )

    def gradients(self, names: Iterable[str] | None = None) -> list[Shard]:
        chosen = self.trainable_names() if names is None else names
        scale, shards = self.partitions.loss_scale, []
        for name in chosen:
            gradient = None if self.stepped_tensor(name) is None else self.partitions.gradient(self.parameters[name])
            shards.append(Shard(self.specs[name], gradient, scale))
        return shards

    @backend_code.marked
    def weights(self, names: Iterable[str] | None = None) -> list[Shard]:
        chosen = list(self.parameters if names is None else names)
        self.edits.absorb(chosen)
        return super().weights(chosen)

    @backend_code.marked
    def weights_changed(self) -> None:
        self.partitions.copy_masters_to_model()
        self.edits.forget()

    def stepped_tensor(self, name: str) -> Tensor | None:
        return self.partitions.master_of(self.parameters[name]) if name in self.stepped else None

    def local_part(self, name: str, tensor: Tensor) -> Tensor:
        return self.partitions.local_part(self.parameters[name], tensor)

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
        master = self.stepped_tensor(name)
        return torch.empty(0, device=self.device) if master is None else self.local_part(name, master)

    def _frozen_weight(self, name: str) -> Tensor:
        return self.parameters[name]

    def master_dtype(self, name: str) -> torch.dtype:
        dtype = self.parameters[name].dtype
        return torch.float32 if dtype.is_floating_point else dtype

    def _local_length(self, name: str) -> int:
        return self._weight(name).numel()

    def discard_update(self, overflow: bool) -> None:
        self._drop_gradients()
        super().discard_update(overflow)

    @backend_code.marked
    def _drop_gradients(self) -> None:
        self.partitions.drop_gradients()
