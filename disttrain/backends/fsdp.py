"""FSDP, versions 1 and 2, and their hybrid forms."""

import copy
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor

from disttrain import comm
from disttrain.backends.base import Backend
from disttrain.backends.inventory import plain_name, uncompiled
from disttrain.backends.precision import LOW_PRECISION, LossScaler
from disttrain.errors import ConfigurationError, DisttrainError

_TORCH_BLOCKS = (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)


class _Fsdp(Backend):
    sharded = True
    # Through Accelerate, the inf-norm raises on a rank with an empty shard while the others hang.
    accelerate_clips = (2.0,)

    def _distribute(self) -> None:
        if self.inventory.sparse:
            raise ConfigurationError(
                f"FSDP cannot reduce the sparse gradient of {min(self.inventory.sparse)}. Set sparse=False, or use DDP."
            )
        self.parameters = self.inventory.parameters()
        self._groups = self.group_names()
        self._earlier_state = self._take_optimizer_state()
        self.clear_gradients()
        with self._own_plugin() as plugin:
            self._configure(plugin)
            self.module = self.accelerator.prepare(self.model)
        self._units = self._find_units()
        self.settle()
        now = self.inventory.parameters()
        if untied := self._untied():
            raise ConfigurationError(
                f"FSDP untied {min(untied)}, because the modules that share it lie in different units. "
                "Choose an fsdp_auto_wrap_policy that keeps them in one."
            )
        for group, names in zip(self.optimizer.param_groups, self._groups, strict=True):
            group["params"][:] = [now[name] for name in names]
        if self.precision == "fp16":
            self.scaler = LossScaler(self.accelerator)
        self._watch_usage()

    def holds_the_model(self) -> bool:
        self.settle()  # After a bare forward pass, the model lists gathered stand-ins.
        return super().holds_the_model()

    def _forget_unfinished_update(self) -> None:
        if self._progress == "accumulating":
            raise DisttrainError(
                "An exception ended the last update halfway, and FSDP still holds its gradients. Build the model "
                "anew, or start the script again; a Checkpoint then resumes it."
            )
        super()._forget_unfinished_update()

    def _take_stock(self) -> None:
        super()._take_stock()
        self._give_optimizer_state(self._earlier_state)
        self._earlier_state = {}

    @contextmanager
    def _own_plugin(self) -> Iterator[Any]:
        """Accelerate writes one model's classes into its plugin, which the next model would inherit."""
        state, native_amp = self.accelerator.state, self.accelerator.native_amp
        shared = state.fsdp_plugin
        state.fsdp_plugin = copy.copy(shared)
        # forward() applies autocast itself, and leaves the user's model as it is.
        self.accelerator.native_amp = False
        try:
            yield state.fsdp_plugin
        finally:
            state.fsdp_plugin, self.accelerator.native_amp = shared, native_amp

    def _configure(self, plugin: Any) -> None:
        if plugin.ignored_modules:
            raise ConfigurationError("FSDP does not reduce the gradients of fsdp_ignored_modules. Remove that setting.")
        on_meta = any(comm.gather_objects("look for empty weights", any(p.is_meta for p in self.model.parameters())))
        if not on_meta:
            # Accelerate's own way of copying rank 0's weights unties those of models without tie_weights().
            plugin.cpu_ram_efficient_loading = False
            self._start_from_first_rank()
        elif not plugin.cpu_ram_efficient_loading:
            raise ConfigurationError("The model is on the meta device. Load its weights before creating the trainer.")
        # Private: the list in which Hugging Face models name their blocks.
        if plugin.transformer_cls_names_to_wrap is None and not getattr(self.model, "_no_split_modules", None):
            blocks = {type(module).__name__ for module in self.model.modules() if isinstance(module, _TORCH_BLOCKS)}
            plugin.transformer_cls_names_to_wrap = sorted(blocks)
        policy = plugin.mixed_precision_policy
        if self.low_dtype is not None and policy.param_dtype == policy.reduce_dtype == self.low_dtype:
            # Sum gradients in fp32, as DDP does. BatchNorm cannot mix cast weights with its fp32 statistics.
            cast = None if self.inventory.has_running_statistics else self.low_dtype
            plugin.mixed_precision_policy = type(policy)(param_dtype=cast, reduce_dtype=torch.float32)

    def _find_units(self) -> dict[str, nn.Module]:
        """By plain name, the modules that run with their own parameters gathered."""
        raise NotImplementedError

    def _unit_of(self, path: str) -> str:
        return max((unit for unit in self._units if not unit or path.startswith(f"{unit}.")), key=len)

    def _untied(self) -> set[str]:
        return self.inventory.parameters().keys() - self.parameters.keys()

    def _watch_usage(self) -> None:
        """FSDP computes with gathered stand-ins for the parameters, which exist only inside their unit."""
        inside: dict[str, list[tuple[str, nn.Module, str]]] = {unit: [] for unit in self._units}
        for path, name in ({name: name for name in self.parameters} | self.inventory.aliases).items():
            inside[self._unit_of(path)].append((name, *self.inventory.owner(path)))
        for unit, module in self._units.items():
            module.register_forward_pre_hook(torch.compiler.disable(functools.partial(self._watch_unit, inside[unit])))

    def _watch_unit(self, members: list[tuple[str, nn.Module, str]], *_: Any) -> None:
        if not torch.is_grad_enabled():
            return
        for name, module, attribute in members:
            gathered = getattr(module, attribute)
            if gathered.requires_grad and "_disttrain_watched" not in vars(gathered):
                gathered._disttrain_watched = True
                gathered.register_hook(functools.partial(self.usage.note, name))


class Fsdp2(_Fsdp):
    @property
    def name(self) -> str:  # type: ignore[override]
        replicas = getattr(self.accelerator.parallelism_config, "dp_replicate_size", 1)
        return f"HSDP {replicas} x {comm.world.size // replicas}" if replicas > 1 else "FSDP2"

    def _configure(self, plugin: Any) -> None:
        for name, shape in self.inventory.shapes.items():
            if not shape:
                raise ConfigurationError(f"FSDP2 cannot shard {name}, which has no dimension. Give it the shape (1,).")
        super()._configure(plugin)

    def _find_units(self) -> dict[str, nn.Module]:
        units: dict[str, Any] = {plain_name(n): m for n, m in self.module.named_modules() if isinstance(m, FSDPModule)}
        for unit in units.values():
            # Else ranks that take different branches reduce different parameters into each other.
            unit.set_reduce_scatter_unused_params(True, recurse=False)
        return units

    def _backward(self, loss: Tensor, factor: float) -> None:
        super()._backward(loss, factor)
        if self.low_dtype and not self.accelerator.sync_gradients and self.usage.used != set(self.trainable_names()):
            self._start_sums_of_unused()

    def _start_sums_of_unused(self) -> None:
        """Private: FSDP refuses to reduce a low-precision gradient beside the fp32 sums of a unit's others."""
        units: list[Any] = list(self._units.values())
        for group in (group for unit in units for group in unit._get_fsdp_state()._fsdp_param_groups):
            sums = [member.unsharded_accumulated_grad for member in group.fsdp_params]
            begun = next((found for found in sums if found is not None), None)
            for member, found in zip(group.fsdp_params, sums, strict=True):
                if begun is not None and found is None and member.sharded_param.requires_grad:
                    member.unsharded_accumulated_grad = begun.new_zeros(member.sharded_param.shape)

    def settle(self) -> None:
        for unit in self._units.values():
            unit.reshard()  # type: ignore[operator]

    def _local(self, name: str, tensor: Tensor) -> Tensor:
        return tensor.to_local() if isinstance(tensor, DTensor) else tensor


class Fsdp1(_Fsdp):
    name = "FSDP1"

    def _configure(self, plugin: Any) -> None:
        # Without it, parameters lose their names and optimizer groups.
        plugin.use_orig_params = True
        super()._configure(plugin)
        for parameter in self.model.parameters():
            if self.low_dtype is not None and parameter.dtype in LOW_PRECISION.values():
                # Accelerate would widen only the flat copy, and leave the named parameters behind.
                parameter.data = parameter.data.float()
        for buffer in self.model.buffers():
            buffer.data = buffer.data.to(self.device)

    def _find_units(self) -> dict[str, nn.Module]:
        found = dict(self.module.named_modules(remove_duplicate=False))
        for module in found.values():
            if isinstance(uncompiled(module), FullyShardedDataParallel) and uncompiled(module) is not module:
                # Private: a compiled block would go on calling the bare block, past the unit now around it.
                module._initialize()
        return {plain_name(n): m.module for n, m in found.items() if isinstance(m, FullyShardedDataParallel)}

    def _untied(self) -> set[str]:
        # Each unit flattens a copy of its own, while the names still show one parameter.
        units, aliases = self._units, self.inventory.aliases
        return {path for path in aliases if units[self._unit_of(path)] is not units[self._unit_of(aliases[path])]}

    def settle(self) -> None:
        for unit in FullyShardedDataParallel.fsdp_modules(self.module):
            # Private: after a forward pass alone, the root keeps weights that would go stale, and nothing
            # public frees them.
            handle = unit._handle
            if handle is not None and handle.uses_sharded_strategy and unit._is_root is not None:
                handle.reshard(free_unsharded_flat_param=True)

    def _holder(self, name: str) -> Tensor | None:
        return self.parameters[name] if self.places[name].length else None
