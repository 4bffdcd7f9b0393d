"""FSDP, versions 1 and 2, and their hybrid forms."""

import copy
import functools
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.experimental import implicit_replication
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from disttrain.backends.base import Backend, ModelFn
from disttrain.backends.fsdp.gathering import Passes
from disttrain.backends.fsdp.units import Unit, Unit1, Unit2
from disttrain.backends.fsdp.weights import Role, Weight, weight_behind
from disttrain.backends.precision import LOW_PRECISION, LossScaler
from disttrain.errors import ConfigurationError, DisttrainError
from disttrain.models.layers import has_max_norm
from disttrain.runtime import comm
from disttrain.runtime.checks import Checks

# The windows in which a pass is checked for edits of the weights. The check reads from the device.
_CHECKED_WINDOWS = (1, 2, *(10**power for power in range(2, 9)))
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
        self._refuse_unusual_parameters()
        self._groups = self.group_names()
        self._earlier_state = self._take_optimizer_state()
        self.clear_gradients()
        with self._own_plugin() as plugin:
            self._configure(plugin)
            self.module = self._prepare()
        self._units = self._find_units()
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

    def _refuse_unusual_parameters(self) -> None:
        for name, module in self.inventory.modules.items():
            if isinstance(module, torch.jit.ScriptModule) and list(module.parameters()):
                raise ConfigurationError(
                    f"FSDP cannot shard {name or 'the model'}, which is TorchScript. Pass the module from before "
                    "torch.jit.script or trace, or use DDP."
                )
        for name, parameter in self.parameters.items():
            if not parameter.ndim:
                raise ConfigurationError(f"FSDP cannot shard {name}, which has no dimension. Give it the shape (1,).")
            if not self._can_shard(parameter):
                raise ConfigurationError(
                    f"{type(self).__name__.upper()} cannot shard {name}, which is {parameter.dtype}. Make a constant a "
                    "buffer, store complex weights as real pairs for torch.view_as_complex, or use DDP."
                )

    def _can_shard(self, parameter: nn.Parameter) -> bool:
        raise NotImplementedError

    def _prepare(self) -> nn.Module:
        return self.accelerator.prepare(self.model)

    def _mixed_types(self, names: Iterable[str]) -> ConfigurationError:
        examples = {self.inventory.parameters()[name].dtype: name for name in names}
        found = " and ".join(f"{name} is {dtype}" for dtype, name in examples.items())
        return ConfigurationError(
            f"FSDP needs one dtype for the parameters of a unit, but {found}. Give them one dtype, or use DDP."
        )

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
        originals = self.parameters
        super()._take_stock()
        self._give_optimizer_state(self._earlier_state)
        self._earlier_state = {}
        self._windows = 0
        self._passes = Passes(self._units[""], list(dict.fromkeys(self._units.values())), self.usage, self._tell)
        self._weights: dict[str, Weight] = {}
        owners: dict[str, list[tuple[nn.Module, str]]] = {name: [self.inventory.owner(name)] for name in self.places}
        for alias, name in self.inventory.aliases.items():
            owners[name].append(self.inventory.owner(alias))
        for name, place in self.places.items():
            unit = self._units[self._unit_of(name)]
            self._weights[name] = Weight(self._passes, unit, place, owners[name], originals[name])
            self._passes.weights[unit].append(self._weights[name])
        self._passes.install(self.model)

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

    def _find_units(self) -> dict[str, Unit]:
        """By the plain name of the module that runs with the unit's parameters gathered."""
        raise NotImplementedError

    def _unit_of(self, path: str) -> str:
        return max((unit for unit in self._units if not unit or path.startswith(f"{unit}.")), key=len)

    def _untied(self) -> set[str]:
        return self.inventory.parameters().keys() - self.parameters.keys()

    # An update

    @contextmanager
    def training(self, optimizer: Optimizer, loss_fn: Callable[[Any, Any], Any], checks: Checks) -> Iterator[None]:
        # FSDP2 warns that it loses track of an output that is edited in place. Passes does not.
        warnings.filterwarnings("ignore", r"FSDP2-wrapped module .* returned a view tensor")
        with super().training(optimizer, loss_fn, checks), register_optimizer_step_pre_hook(self._check_optimizer):
            try:
                yield
            finally:
                self._passes.reset()

    def _parameters_of_the_loss(self, loss_fn: Any) -> list[nn.Parameter]:
        # One that FSDP replaced still stands for the model's own.
        return [p for p in super()._parameters_of_the_loss(loss_fn) if weight_behind(p, Role.REPLACED) is None]

    def _check_optimizer(self, optimizer: Optimizer, *_: Any) -> None:
        if optimizer is self.optimizer or not self.checks.wants("optimizers"):
            return
        for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
            if weight := weight_behind(parameter, Role.REPLACED):
                self.checks.tell(
                    "optimizers",
                    f"A second {type(optimizer).__name__} holds {weight.name} from before FSDP replaced it, so its "
                    "step moves nothing. Create that optimizer after the trainer.",
                )
                return

    def _tell(self, check: str, message: str) -> None:
        self.checks.tell(check, message)

    def begin_window(self, length: int, sync_each_batch: bool) -> None:
        super().begin_window(length, sync_each_batch)
        self._windows += 1
        self._passes.reset()
        self._passes.in_window = True
        self._passes.looks_for_edits = self._windows in _CHECKED_WINDOWS and self.checks.wants("weight_edits")

    def _call(self, model_fn: ModelFn, x: Any) -> Any:
        return self._passes.forward(functools.partial(super()._call, model_fn, x))

    def compute_loss(self, loss_fn: Callable[[Any, Any], Any], y_pred: Any, y: Any) -> Any:
        return self._passes.loss(functools.partial(super().compute_loss, loss_fn, y_pred, y))

    def _backward(self, loss: Tensor, factor: float) -> None:
        with self._passes.backward(loss) as anchored:
            super()._backward(anchored, factor)

    def end_window(self) -> None:
        super().end_window()
        self._passes.in_window = self._passes.looks_for_edits = False
        self._passes.look_for_unreduced()
        for weight in self._weights.values():
            if weight.accumulation_hooks:
                self._run_accumulation_hooks(weight)
        self._share_findings()

    def clip_with_accelerate(self, limit: float, norm_type: float) -> Tensor | None:
        # Private: Accelerate finds the model by comparing lists of parameters, which raises at any other model's.
        everything, self.accelerator._models = self.accelerator._models, [self.module]
        try:
            return super().clip_with_accelerate(limit, norm_type)
        finally:
            self.accelerator._models = everything

    def _share_findings(self) -> None:
        """The ranks compare what they used in any case, so a finding reaches them all at no cost."""
        self.usage.used |= {f"\0{check}\0{text}" for check, text in self._passes.findings if self.checks.wants(check)}

    def usage_checksum(self) -> int:
        self._share_findings()  # Also those of the handlers that have seen the gradients.
        return super().usage_checksum()

    def _run_accumulation_hooks(self, weight: Weight) -> None:
        raise NotImplementedError

    def _step_optimizer(self, usage_agrees: bool) -> None:
        self.usage.used = self.usage.used_on_any_rank(usage_agrees)
        for finding in sorted(self.usage.used - self.parameters.keys()):
            self.usage.used.remove(finding)
            self.checks.tell(*finding.split("\0")[1:])
        self._passes.findings = {finding for finding in self._passes.findings if self.checks.wants(finding[0])}
        self.settle()  # A handler may have called the model since the backward pass.
        with self._passes.unwatched():
            super()._step_optimizer(usage_agrees=True)

    def settle(self) -> None:
        self._passes.settle()

    def _weight(self, name: str) -> Tensor:
        return self._weights[name].local()


class Fsdp2(_Fsdp):
    @property
    def name(self) -> str:  # type: ignore[override]
        replicas = getattr(self.accelerator.parallelism_config, "dp_replicate_size", 1)
        return f"HSDP {replicas} x {comm.world.size // replicas}" if replicas > 1 else "FSDP2"

    def _find_units(self) -> dict[str, Unit]:
        return Unit2.find(self.module)

    def _can_shard(self, parameter: nn.Parameter) -> bool:
        # For mixed precision, Accelerate casts a trainable complex parameter to its real part.
        return not (parameter.is_complex() and parameter.requires_grad and self.low_dtype is not None)

    def _take_stock(self) -> None:
        super()._take_stock()
        for weights in self._passes.weights.values():
            trainable = {weight.name: weight.shard.dtype for weight in weights if weight.shard.requires_grad}
            if len(set(trainable.values())) > 1:
                raise self._mixed_types(trainable)

    def _backward(self, loss: Tensor, factor: float) -> None:
        units: list[Any] = list(self._passes.weights) if self.low_dtype else []
        for unit in units:
            # In low precision, FSDP's backward pass fails on a unit that it has never gathered.
            if not unit.has_run():
                unit.open()
                unit.free()
        super()._backward(loss, factor)
        if units and not self.accelerator.sync_gradients and self.usage.used != set(self.trainable_names()):
            for unit in units:
                unit.start_sums_of_unused()

    def _run_accumulation_hooks(self, weight: Weight) -> None:
        """Once, on the reduced gradient, as after one large batch."""
        if weight.shard.grad is not None:
            with torch.no_grad(), implicit_replication():
                for hook in list(weight.accumulation_hooks.values()):
                    hook(weight.shard)

    def _local(self, name: str, tensor: Tensor) -> Tensor:
        return tensor.to_local() if isinstance(tensor, DTensor) else tensor


class Fsdp1(_Fsdp):
    name = "FSDP1"

    def _configure(self, plugin: Any) -> None:
        # Without it, parameters lose their names and optimizer groups.
        plugin.use_orig_params = True
        for name, module in self.inventory.modules.items():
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
        try:
            return super()._prepare()
        except ValueError as error:
            if "uniform dtype" not in str(error):
                raise
            raise self._mixed_types(self.parameters) from error

    def _take_stock(self) -> None:
        super()._take_stock()
        for weight in self._weights.values():
            for module, attribute in weight.owners:
                module.register_load_state_dict_pre_hook(functools.partial(_load_own_part, weight, attribute))

    def _backward(self, loss: Tensor, factor: float) -> None:
        units: list[Any] = list(self._passes.weights)
        with ExitStack() as stack:
            for unit in units:
                stack.enter_context(unit.adding_to_offloaded_gradient())
            super()._backward(loss, factor)

    def begin_window(self, length: int, sync_each_batch: bool) -> None:
        super().begin_window(length, sync_each_batch)
        units: list[Any] = list(self._passes.weights)
        for unit in units:
            unit.has_offloaded_gradient = False

    def _run_accumulation_hooks(self, weight: Weight) -> None:
        self.checks.tell(
            "gradients",
            f"FSDP1 never calls the post-accumulate hook of {weight.name}. Use register_hook, or set fsdp_version: 2.",
        )

    def _untied(self) -> set[str]:
        # Each unit flattens a copy of its own, while the names still show one parameter.
        units, aliases = self._units, self.inventory.aliases
        return {path for path in aliases if units[self._unit_of(path)] is not units[self._unit_of(aliases[path])]}

    def _holder(self, name: str) -> Tensor | None:
        return self.parameters[name] if self.places[name].length else None


def _load_own_part(
    weight: Weight, attribute: str, _: nn.Module, state: dict[str, Any], prefix: str, *rest: Any
) -> None:
    """Let `load_state_dict` take whole weights."""
    value = state.get(prefix + attribute)
    if isinstance(value, Tensor) and value.shape == weight.place.shape != weight.current().shape:
        state[prefix + attribute] = weight.own_part(value)
