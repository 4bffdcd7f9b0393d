"""What both versions of FSDP share."""

import copy
import functools
import math
import warnings
import zlib
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.distributed.fsdp.wrap import size_based_auto_wrap_policy
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from disttrain.backends import masters
from disttrain.backends.fsdp.compat import Unit
from disttrain.backends.fsdp.gathering import FsdpGathering
from disttrain.backends.fsdp.weights import Finding, Role, Weight, weight_behind
from disttrain.backends.fsdp.wrapping import Scalars, Wrapping
from disttrain.backends.model import ON_META_DEVICE, DistributedModel, LossFn, ModelFn, UpdateStage
from disttrain.backends.model_info import ModelInfo
from disttrain.backends.optimizers import trainers_optimizers
from disttrain.compat import accelerate_internals
from disttrain.errors import CheckpointError, ConfigurationError, DisttrainError
from disttrain.runtime import backend_code, comm, devices
from disttrain.runtime.checks import Checks, is_due
from disttrain.shards import Shard
from disttrain.wording import gibibytes


class Fsdp(DistributedModel):
    """A model whose weights, gradients and optimizer state FSDP has sharded."""

    sharded = accumulates_whole_gradients = fills_from_first_rank = True
    # Through Accelerate, the inf-norm raises on a rank with an empty shard while the others hang.
    accelerate_clips = (2.0,)
    what_is_kept = "the gathered weights"

    def __init__(self, accelerator: Accelerator, info: ModelInfo) -> None:
        super().__init__(accelerator, info)
        if self.info.sparse:
            raise ConfigurationError(
                f"FSDP cannot reduce the sparse gradient of {min(self.info.sparse)}. Set sparse=False, or use DDP."
            )
        self._refuse_unusual_parameters()
        self.clear_gradients()
        self._scalars = Scalars(info, self.device)
        self.left_whole = set(self._scalars.parameters)
        with self._own_plugin() as plugin:
            self._configure(plugin)
            wrapping = Wrapping(info)
            if plugin.transformer_cls_names_to_wrap is None:
                plugin.transformer_cls_names_to_wrap = wrapping.block_classes()
            by_size = plugin.auto_wrap_policy is size_based_auto_wrap_policy
            blocks = None if by_size else plugin.transformer_cls_names_to_wrap
            with wrapping.embeddings_hidden_if_unfit(blocks), self._scalars.hidden():
                self.module = self._prepare()
        self._units = self._find_units()
        if untied := self._untied():
            raise ConfigurationError(
                f"FSDP untied {min(untied)}, because the modules that share it lie in different units. "
                "Choose an fsdp_auto_wrap_policy that keeps them in one."
            )
        originals = self.parameters
        self._locate_shards()
        self._watch_weights(originals)
        self._follow_freezing()
        self._note_placement()

    def _refuse_unusual_parameters(self) -> None:
        for name, module in self.info.modules.items():
            if isinstance(module, torch.jit.ScriptModule) and list(module.parameters()):
                raise ConfigurationError(
                    f"FSDP cannot shard {name or 'the model'}, which is TorchScript. Pass the module from before "
                    "torch.jit.script or trace, or use DDP."
                )
        for name, parameter in self.parameters.items():
            if parameter.ndim and not self._can_shard(parameter):
                raise ConfigurationError(
                    f"{type(self).__name__.upper()} cannot shard {name}, which is {parameter.dtype}. Make a constant a "
                    "buffer, store complex weights as real pairs for torch.view_as_complex, or use DDP."
                )

    def _can_shard(self, parameter: nn.Parameter) -> bool:
        raise NotImplementedError

    def _prepare(self) -> nn.Module:
        return self.accelerator.prepare(self.model)

    def _mixed_types(self, names: Iterable[str]) -> ConfigurationError:
        examples = {self.info.parameters()[name].dtype: name for name in names}
        found = " and ".join(f"{name} is {dtype}" for dtype, name in examples.items())
        return ConfigurationError(
            f"FSDP needs one dtype for the parameters of a unit, but {found}. Give them one dtype, or use DDP."
        )

    def is_unchanged(self) -> bool:
        self.reshard()  # After a bare forward pass, the model lists gathered stand-ins.
        return super().is_unchanged()

    @classmethod
    def can_decline_masters(cls, accelerator: Accelerator) -> bool:
        return bool(accelerator.mixed_precision == "no")

    def keep_masters(self) -> None:
        if self.wants_masters and (names := masters.lacking(self.model)):
            raise ConfigurationError(
                f"{names[0]} was frozen in 16 bits when FSDP sharded it, and can no longer get a master weight. Freeze "
                "it only after creating the trainer, or convert it with .float() before that."
            )

    def drop_masters(self, checkpoint: object) -> None:
        if self.can_decline_masters(self.accelerator):
            raise CheckpointError(
                f"{checkpoint} was trained without master weights, which FSDP cannot give up once it has sharded the "
                "model. To go on as before, pass master_weights=False to the trainer. To gain them, start a new run "
                "with the checkpoint as weights=."
            )

    def _follow_freezing(self) -> None:
        self.usage.watch(self._scalars.parameters)

    def _forget_unfinished_update(self) -> None:
        if self._progress is UpdateStage.ACCUMULATING:
            raise DisttrainError(
                "An exception ended the last update halfway, and FSDP still holds its gradients. Build the model "
                "anew, or start the script again; a Checkpoint then resumes it."
            )

    def _watch_weights(self, originals: dict[str, nn.Parameter]) -> None:
        """Make the sharded parameters, and the `originals` that they replaced, behave like whole ones."""
        self._windows = 0
        # The findings that the ranks' latest checksums covered.
        self._compared_findings: set[Finding] = set()
        self.gathering = FsdpGathering(
            self._units[""], list(dict.fromkeys(self._units.values())), self.usage, self._stop_alone
        )
        self._weights: dict[str, Weight] = {}
        names = {unit: path for path, unit in self._units.items() if unit is not self._units[""]}
        self.gathering.on_call = lambda unit: self.calls.note(names[unit]) if unit in names else None
        owners: dict[str, list[tuple[nn.Module, str]]] = {name: [self.info.owner(name)] for name in self.specs}
        for alias, name in self.info.aliases.items():
            owners[name].append(self.info.owner(alias))
        for name, spec in self.specs.items():
            if name in self.left_whole:
                continue
            unit = self._units[self._unit_of(name)]
            self._weights[name] = Weight(self.gathering, unit, spec, owners[name], originals[name])
            self.gathering.weights[unit].append(self._weights[name])
        self.gathering.install(self.model)

    @contextmanager
    def _own_plugin(self) -> Iterator[Any]:
        """Yield a copy of the plugin. Accelerate writes a model's classes into it, which the next would inherit."""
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
        if not self._only_first_rank_is_filled:
            # Accelerate's own way of copying rank 0's weights unties those of models without tie_weights().
            plugin.cpu_ram_efficient_loading = False
            self._start_from_first_rank()
        elif not plugin.cpu_ram_efficient_loading:
            raise ConfigurationError(ON_META_DEVICE)
        if self.low_dtype is not None and plugin.mixed_precision_policy is None:
            plugin.set_mixed_precision(self.precision, override=True)
        policy = plugin.mixed_precision_policy
        if self.low_dtype is not None and policy.param_dtype == policy.reduce_dtype == self.low_dtype:
            # Sum gradients in fp32, as DDP does. BatchNorm cannot mix cast weights with its fp32 statistics.
            cast = None if self.info.has_running_statistics else self.low_dtype
            plugin.mixed_precision_policy = type(policy)(param_dtype=cast, reduce_dtype=torch.float32)

    def _find_units(self) -> dict[str, Unit]:
        """Return the units by the plain name of the module that runs with the unit's parameters gathered."""
        raise NotImplementedError

    def _unit_of(self, path: str) -> str:
        return max((unit for unit in self._units if not unit or path.startswith(f"{unit}.")), key=len)

    def _untied(self) -> set[str]:
        return self.info.parameters().keys() - self.parameters.keys()

    # An update

    @contextmanager
    def training(self, checks: Checks) -> Iterator[None]:
        with super().training(checks), register_optimizer_step_pre_hook(self._check_other_optimizer), _views_allowed():
            try:
                yield
            finally:
                self.gathering.reset()
                self.gathering.drop_kept()

    def _check_other_optimizer(self, optimizer: Optimizer, *_: Any) -> None:
        if optimizer in trainers_optimizers or not self.checks.is_on("optimizers"):
            return
        for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
            if weight := weight_behind(parameter, Role.REPLACED):
                self.checks.stop_alone(
                    "optimizers",
                    f"A second {type(optimizer).__name__} holds {weight.name} from before FSDP replaced it, so its "
                    "step moves nothing. Give the trainer a list of optimizers, or create that one after the trainer.",
                )
                return

    def foreign(self, parameters: Iterable[nn.Parameter]) -> list[nn.Parameter]:
        # One that FSDP replaced still stands for the model's own.
        return [p for p in super().foreign(parameters) if weight_behind(p, Role.REPLACED) is None]

    def _stop_alone(self, check: str, message: str) -> None:
        self.checks.stop_alone(check, message)

    def must_reduce_each_batch(self) -> str | None:
        trainable = set(self.trainable_names())
        whole = sum(self.specs[name].numel * self.master_dtype(name).itemsize for name in trainable)
        # Beside a trainable shard lie its gradient and, with Adam, two moments.
        held = sum(
            shard.data.nbytes * (4 if shard.spec.name in trainable else 1)
            for shard in self.weights()
            if shard.data is not None and shard.data.device.type == self.device.type
        )
        memory = devices.memory_of(self.device)
        (room,) = comm.merge("look at the memory", [math.inf if memory is None else memory - held], [min])
        # The activations and the gathered weights need the other half.
        if comm.world.size == 1 or whole <= room / 2:
            return None
        return f"the whole gradient takes {gibibytes(whole)}, and a rank has {gibibytes(max(room, 0))} left"

    def bytes_to_keep(self) -> int:
        return self._bytes_in_a_pass(self._weights)

    @contextmanager
    def _keeping_weights(self) -> Iterator[None]:
        units = self.gathering.weights
        is_stale = not self.may_keep
        if self.may_keep and any(unit.holds_frozen_weights() for unit in units):
            # An edit may have reached only one rank's shard.
            own = any(unit.frozen_weights_changed() for unit in units)
            is_stale = bool(comm.merge("look for edits to frozen weights", [own], [max])[0])
        if is_stale:
            self.gathering.drop_kept()
        try:
            with self.gathering.keeping() if self.may_keep else nullcontext():
                yield
        finally:
            if not self._is_training:
                self.gathering.drop_kept()

    def weights_changed(self) -> None:
        self.gathering.drop_kept()

    def begin_window(self, length: int, sync_each_batch: bool) -> None:
        super().begin_window(length, sync_each_batch)
        self._windows += 1
        self.gathering.reset()
        self.gathering.in_window = True
        self.gathering.looks_for_edits = is_due(self._windows) and self.checks.is_on("weight_edits")

    def _call(self, model_fn: ModelFn, x: Any) -> Any:
        return self.gathering.forward(functools.partial(super()._call, model_fn, x))

    def compute_loss(self, loss_fn: LossFn, y_pred: Any, y: Any) -> Any:
        comm.serve_the_others()
        return self.gathering.loss(functools.partial(super().compute_loss, loss_fn, y_pred, y))

    def _backward(self, loss: Tensor, factor: float) -> None:
        with self.gathering.backward(loss) as anchored:
            super()._backward(anchored, factor)

    def end_window(self) -> None:
        self._scalars.average_gradients()
        super().end_window()
        self.gathering.in_window = self.gathering.looks_for_edits = False
        self.gathering.look_for_unreduced()
        for weight in self._weights.values():
            if weight.accumulation_hooks:
                self._run_accumulation_hooks(weight)
        self._note_findings()

    def clipping(self) -> AbstractContextManager[None]:
        return accelerate_internals.only_model(self.accelerator, self.module)

    def _note_findings(self) -> None:
        self._compared_findings = {finding for finding in self.gathering.findings if self.checks.is_on(finding.check)}

    def usage_checksum(self) -> int:
        """Cover the findings too. The ranks compare this in any case, so a finding reaches them all at no cost."""
        self._note_findings()  # The handlers that have seen the gradients may have added some.
        return zlib.crc32(repr(sorted(self._compared_findings)).encode(), super().usage_checksum())

    def _run_accumulation_hooks(self, weight: Weight) -> None:
        raise NotImplementedError

    @contextmanager
    def stepping(self, usage_agrees: bool, number: int) -> Iterator[None]:
        self._agree_on_usage(usage_agrees)
        # A handler may have called the model since the backward pass.
        self.reshard()
        with self.gathering.unwatched(), super().stepping(True, number):
            yield

    def _agree_on_usage(self, usage_agrees: bool) -> None:
        """Make `usage.used` that of all ranks, and stop at any rank's findings."""
        findings = self._compared_findings
        if not usage_agrees:
            everyone = comm.gather_objects("compare the used parameters", (self.usage.used, findings))
            self.usage.used = {name for used, _ in everyone for name in used}
            findings = {finding for _, found in everyone for finding in found}
        for finding in sorted(findings):
            self.checks.stop(finding.check, finding.message)
        self.gathering.findings = {finding for finding in self.gathering.findings if self.checks.is_on(finding.check)}

    def reshard(self) -> None:
        self.gathering.reshard()

    @backend_code.marked
    def gradients(self, names: Iterable[str] | None = None) -> list[Shard]:
        return super().gradients(names)

    def _weight(self, name: str) -> Tensor:
        return self.parameters[name] if name in self.left_whole else self._weights[name].local()


@contextmanager
def _views_allowed() -> Iterator[None]:
    """Silence FSDP2's warning that it loses track of an output that is edited in place. `FsdpGathering` does not."""
    warnings.filterwarnings("ignore", r"FSDP2-wrapped module .* returned a view tensor")
    added = warnings.filters[0]
    try:
        yield
    finally:
        # `catch_warnings` would also drop the filters that the script adds during the run.
        with suppress(ValueError):
            warnings.filters.remove(added)  # type: ignore[attr-defined]
