"""An optimizer inside DeepSpeed's engine."""

import functools
import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from disttrain.backends.optimizers import Updater, WholeState, trainers_optimizers
from disttrain.backends.sharded_optimizers import Idle
from disttrain.backends.zero import config as zero_config
from disttrain.backends.zero.model import Zero
from disttrain.backends.zero.stages import Zero3
from disttrain.errors import ConfigurationError, NonFiniteError
from disttrain.runtime import backend_code, comm
from disttrain.shards import Shard


class ZeroUpdater(Updater):
    """Builds the engine, which replaces that of any earlier updater of the model."""

    backend: Zero

    def _adopt(self, before: WholeState | None) -> None:
        backend = self.backend
        before = before or WholeState.of(self.optimizer, backend.parameters)
        self._groups = before.groups
        stepped = self._check_groups()
        self._live_groups = [index for index, names in enumerate(self._groups) if stepped.intersection(names)]
        # The parameters that have missed a step which their group has counted.
        self._behind: set[str] = set()
        self._drop_state_of_tensors(self.optimizer.state)
        backend.start(stepped, self._build_engine)
        trainers_optimizers.add(backend.partitions.optimizer)
        if before.state:
            self._drop_state_of_tensors(self.states)
            self._shard_state(before)
        backend.edits.forget()
        # A schedule-free optimizer moves the weights in these two, and the script may then use the model directly.
        for name in ("train", "eval"):
            if callable(method := getattr(self.optimizer, name, None)):
                setattr(self.optimizer, name, self._between_syncs(method))

    def _check_groups(self) -> set[str]:
        """Return the names of the parameters that the engine will step."""
        backend = self.backend
        grouped = [name for group in self._groups for name in group]
        stepped = {n for n in grouped if backend.parameters[n].requires_grad and all(backend.info.shapes[n])}
        backend.check_model(stepped)
        if outside := set(backend.trainable_names()) - set(grouped):
            raise ConfigurationError(
                f"{min(outside)} requires a gradient but is not in the optimizer, so ZeRO would not reduce it. "
                "Freeze it with requires_grad_(False), or add it to the optimizer."
            )
        if frozen := [name for name in grouped if not backend.parameters[name].requires_grad]:
            comm.warn(
                f"Under ZeRO, frozen parameters such as {frozen[0]} cannot be unfrozen during the run. To keep them "
                "frozen without this warning, leave them out of the optimizer."
            )

        return stepped

    def _build_engine(self, module: nn.Module) -> Any:
        accelerator, info = self.backend.accelerator, self.backend.info
        plugin = accelerator.deepspeed_plugin
        shared, steps = plugin.deepspeed_config, accelerator.gradient_accumulation_steps
        padded_size = sum(math.prod(shape) + 2 * comm.world.size for shape in info.shapes.values())
        config = zero_config.for_engine(shared, info.model, padded_size, self.backend.precision)
        plugin.deepspeed_config = plugin.hf_ds_config.config = config
        # Otherwise Accelerate tells the user that it replaced their accumulation, which the trainer decides alone.
        accelerator.gradient_accumulation_steps = config["gradient_accumulation_steps"]
        try:
            self.backend.before_engine(config)
            with self._only_live_groups():
                engine, _ = accelerator.prepare(module, self.optimizer)
        finally:
            # The next trainer in this process starts from the user's config again.
            plugin.deepspeed_config = plugin.hf_ds_config.config = shared
            accelerator.gradient_accumulation_steps = steps
        # The reference is weak, so that an older trainer does not keep the memory of an engine that was replaced.
        self._engine = weakref.ref(engine)
        return engine

    @contextmanager
    def _only_live_groups(self) -> Iterator[None]:
        """Hide the groups of frozen parameters, on which DeepSpeed crashes. Schedulers still need every group."""
        groups = self.optimizer.param_groups
        self.optimizer.param_groups = [groups[index] for index in self._live_groups]
        try:
            yield
        finally:
            self.optimizer.param_groups = groups

    def _between_syncs(self, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            if self._was_replaced():
                return method(*args, **kwargs)
            self.backend.edits.sync()
            result = method(*args, **kwargs)
            self.backend.edits.publish()
            return result

        return call

    def _was_replaced(self) -> bool:
        return self.backend.module is not self._engine()

    def begin_run(self) -> None:
        if self._was_replaced():
            raise ConfigurationError(
                "ZeRO has rebuilt this model for a newer trainer, and cannot go back to an older one. "
                "Create each trainer when its turn comes."
            )

    def begin_update(self) -> None:
        if len(self.optimizer.param_groups) != len(self._groups):
            raise ConfigurationError("ZeRO cannot take a new parameter group during the run. Use FSDP or DDP.")

    def group_names(self) -> list[list[str]]:
        return self._groups

    @property
    def states(self) -> Any:
        return self.backend.partitions.optimizer.state

    def step(self) -> None:
        backend = self.backend
        # ZeRO steps one flat tensor, unused parameters included. Put those back afterwards.
        unused = [] if isinstance(self.optimizer, Idle) else sorted(backend.stepped - backend.usage.used)
        self._behind.update(unused)
        before = [self._copy_of(name) for name in unused]
        with self._only_live_groups():
            self._step_engine()
        backend.edits.forget()
        if backend.partitions.step_overflowed:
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
            backend.weights_changed()

    def note_step_counts(self, counts: dict[str, float]) -> None:
        self._behind.clear()
        for names in self._groups:
            furthest = max((counts.get(name, 0) for name in names), default=0)
            self._behind.update(name for name in names if counts.get(name, 0) < furthest)

    def check_step(self) -> None:
        if not self._behind:
            return
        for group, names in zip(self.optimizer.param_groups, self._groups, strict=True):
            if "betas" in group and (late := self._behind.intersection(names, self.backend.usage.used)):
                self.backend.checks.stop(
                    "optimizers",
                    f"{min(late)} has had fewer steps than its parameter group, but ZeRO keeps one count for both, so "
                    f"{type(self.optimizer).__name__}'s bias correction differs from plain PyTorch's. Use FSDP or DDP.",
                )

    @backend_code.marked
    def _step_engine(self) -> None:
        with self.backend.partitions.counting_one_step():
            self.backend.module.step()

    def _tensors_of(self, name: str) -> dict[str, Tensor]:
        state = self.state_of(name) | {"": self.backend.weights([name])[0]}
        return {key: s.data for key, s in state.items() if isinstance(s, Shard) and s.data is not None}

    def _copy_of(self, name: str) -> dict[str, Tensor]:
        return {key: tensor.clone() for key, tensor in self._tensors_of(name).items()}


class Zero3Updater(ZeroUpdater):
    """Also keeps the master weights in the optimizer's groups between steps."""

    backend: Zero3

    def _adopt(self, before: WholeState | None) -> None:
        super()._adopt(before)
        self._show_masters()

    def _show_masters(self) -> None:
        """Put the master weights in the optimizer's groups for a script's edits. Stage 3 leaves those empty."""
        groups = [self.optimizer.param_groups[index] for index in self._live_groups]
        for group in groups:
            group["params"] = []
        for index, master in enumerate(self.backend.partitions.masters()):
            groups[self.backend.partitions.group_of(index)]["params"].append(master)

    def step(self) -> None:
        super().step()
        self._show_masters()
        self.backend.note_gradient_buffers()

    def _step_engine(self) -> None:
        for group in self.optimizer.param_groups:
            group["params"] = []
        super()._step_engine()
