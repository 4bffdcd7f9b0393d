"""Where FSDP2 and FSDP1 differ."""

import functools
from contextlib import ExitStack
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.experimental import implicit_replication

from disttrain.backends.fsdp.compat import Unit, Unit1, Unit2, refuse_integer_parameters
from disttrain.backends.fsdp.model import Fsdp
from disttrain.backends.fsdp.weights import Weight
from disttrain.backends.precision import LOW_PRECISION
from disttrain.compat import torch_internals
from disttrain.errors import ConfigurationError
from disttrain.models.stateful_layers import has_max_norm
from disttrain.runtime import comm

_HOST = torch.device("cpu")


class Fsdp2(Fsdp):
    @property
    def name(self) -> str:  # type: ignore[override]
        replicas = getattr(self.accelerator.parallelism_config, "dp_replicate_size", 1)
        return f"HSDP {replicas} x {comm.world.size // replicas}" if replicas > 1 else "FSDP2"

    def _refuse_unusual_parameters(self) -> None:
        super()._refuse_unusual_parameters()
        refuse_integer_parameters(self.parameters)

    def _find_units(self) -> dict[str, Unit]:
        return Unit2.find(self.module)

    def _prepare(self) -> nn.Module:
        module = super()._prepare()
        if self._unfilled:
            offloads = isinstance(self.accelerator.state.fsdp_plugin.cpu_offload, CPUOffloadPolicy)
            device = _HOST if offloads else self.device
            # `to_empty` does this to all tensors, and would wipe those that have values.
            torch_internals.convert_tensors(
                module, lambda tensor: torch.empty_like(tensor, device=device) if tensor.is_meta else tensor
            )
        return module

    def _can_shard(self, parameter: nn.Parameter) -> bool:
        # For mixed precision, Accelerate casts a trainable complex parameter to its real part.
        return not (parameter.is_complex() and parameter.requires_grad and self.low_dtype is not None)

    def _watch_weights(self, originals: dict[str, nn.Parameter]) -> None:
        super()._watch_weights(originals)
        for weights in self.gathering.weights.values():
            trainable = {weight.name: weight.shard.dtype for weight in weights if weight.shard.requires_grad}
            if len(set(trainable.values())) > 1:
                raise self._mixed_types(trainable)

    def _backward(self, loss: Tensor, factor: float) -> None:
        if self.low_dtype is None:
            super()._backward(loss, factor)
            return
        units = cast(list[Unit2], list(self.gathering.weights))
        for unit in units:
            # In low precision, FSDP's backward pass fails on a unit that it has never gathered.
            if not unit.has_run():
                unit.open()
                unit.free()
        super()._backward(loss, factor)
        if not self.accelerator.sync_gradients and self.usage.used != set(self.trainable_names()):
            for unit in units:
                unit.start_sums_of_unused()

    def _run_accumulation_hooks(self, weight: Weight) -> None:
        """Run them once, on the reduced gradient, as after one large batch."""
        if weight.shard.grad is not None:
            with torch.no_grad(), implicit_replication():
                for hook in list(weight.accumulation_hooks.values()):
                    hook(weight.shard)

    def local_part(self, name: str, tensor: Tensor) -> Tensor:
        return tensor.to_local() if isinstance(tensor, DTensor) else tensor


class Fsdp1(Fsdp):
    name = "FSDP1"

    def _configure(self, plugin: Any) -> None:
        # Without this, parameters lose their names and optimizer groups.
        plugin.use_orig_params = True
        for name, module in self.info.modules.items():
            if has_max_norm(module) and any(p.requires_grad for p in module.parameters()):
                raise ConfigurationError(
                    f"FSDP1 cannot train {name or 'the model'}, whose max_norm rescales its weight as it runs. "
                    "Remove max_norm, and normalise the looked-up vectors in forward."
                )
        super()._configure(plugin)
        for parameter in self.model.parameters():
            if self.low_dtype is not None and parameter.dtype in LOW_PRECISION.values():
                # Accelerate would widen only the flat copy, and leave the named parameters behind.
                parameter.data = parameter.data.float()
        for buffer in self.model.buffers():
            if not buffer.is_meta:  # FSDP allocates those, and fills them from rank 0.
                buffer.data = buffer.data.to(self.device)

    def _find_units(self) -> dict[str, Unit]:
        return Unit1.find(self.module)

    def _can_shard(self, parameter: nn.Parameter) -> bool:
        return parameter.is_floating_point()

    def _prepare(self) -> nn.Module:
        # On the meta device, FSDP1 would make new parameters. From the host it takes one unit at a time.
        self._reserve(_HOST)
        try:
            return super()._prepare()
        except ValueError as error:
            if "uniform dtype" not in str(error):
                raise
            raise self._mixed_types(self.parameters) from error

    def _watch_weights(self, originals: dict[str, nn.Parameter]) -> None:
        super()._watch_weights(originals)
        for weight in self._weights.values():
            for module, attribute in weight.owners:
                module.register_load_state_dict_pre_hook(functools.partial(_load_own_part, weight, attribute))

    def _backward(self, loss: Tensor, factor: float) -> None:
        units = cast(list[Unit1], list(self.gathering.weights))
        with ExitStack() as stack:
            for unit in units:
                stack.enter_context(unit.adding_to_offloaded_gradient())
            super()._backward(loss, factor)

    def begin_window(self, length: int, sync_each_batch: bool) -> None:
        super().begin_window(length, sync_each_batch)
        units = cast(list[Unit1], list(self.gathering.weights))
        for unit in units:
            unit.has_offloaded_gradient = False

    def _run_accumulation_hooks(self, weight: Weight) -> None:
        self.checks.stop(
            "gradients",
            f"FSDP1 never calls the post-accumulate hook of {weight.name}. Use register_hook, or set fsdp_version: 2.",
        )

    def _untied(self) -> set[str]:
        # Each unit flattens a copy of its own, while the names still show one parameter.
        units, aliases = self._units, self.info.aliases
        flattened = [path for path, name in aliases.items() if name not in self.left_whole]
        return {path for path in flattened if units[self._unit_of(path)] is not units[self._unit_of(aliases[path])]}

    def stepped_tensor(self, name: str) -> Tensor | None:
        return self.parameters[name] if self.specs[name].length else None


def _load_own_part(
    weight: Weight, attribute: str, _: nn.Module, state: dict[str, Any], prefix: str, *rest: Any
) -> None:
    """Let `load_state_dict` take whole weights."""
    value = state.get(prefix + attribute)
    if isinstance(value, Tensor) and value.shape == weight.spec.shape != weight.current().shape:
        state[prefix + attribute] = weight.own_part(value)
