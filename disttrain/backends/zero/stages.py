"""Where the stages of ZeRO differ."""

import functools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import deepspeed
import torch
from torch import Tensor, nn

from disttrain.backends.model import LossFn, ModelFn
from disttrain.backends.model_info import compile_in_place
from disttrain.backends.zero import compat
from disttrain.backends.zero.config import without_auto
from disttrain.backends.zero.edits import FIX
from disttrain.backends.zero.gathering import (
    WeightReads,
    ZeroGathering,
    delay_leaf_reductions,
    keep_encoders_plain,
    refuse_freed_weight,
)
from disttrain.backends.zero.model import Zero
from disttrain.backends.zero.order import FullOrder, ReductionOrder
from disttrain.compat import torch_internals
from disttrain.errors import ConfigurationError
from disttrain.models.stateful_layers import has_max_norm
from disttrain.runtime import comm

# How torch's messages show the shape of a parameter that ZeRO-3 has freed.
_EMPTY_SHAPE = re.compile(r"\[0\]|\(0\)|\b0x\d|\dx0\b|\bsize 0\b")


class Zero12(Zero):
    """Stages 1 and 2: the model is whole on every rank, and its master weights are sharded."""

    whole_weights = True
    what_is_kept = "the whole gradient"
    partitions: compat.Partitions12

    def _model_for_engine(self) -> nn.Module:
        # The engine puts hooks on its module, which a scripted one refuses.
        return nn.ModuleList([self.model]) if isinstance(self.model, torch.jit.ScriptModule) else self.model

    def _engine_started(self, stepped: dict[str, nn.Parameter]) -> None:
        self._order = FullOrder(self.partitions, stepped, lambda: self.in_window)
        # Each parameter's place in ZeRO's flat buffer.
        self._homes = {name: parameter.data for name, parameter in stepped.items()}

    def model_part(self, name: str) -> Tensor:
        return self.partitions.owned_part(self.parameters[name], self._homes[name])

    def collect_edit(self, name: str, written: bool, has_aliases: bool) -> bool:
        if name not in self.stepped or not (written or has_aliases):
            return False
        # `p.data = ...` takes the parameter out of ZeRO's flat buffer. A model that was cast or moved is left alone.
        parameter, home = self.parameters[name], self._homes[name]
        alike = (parameter.shape, parameter.dtype, parameter.device) == (home.shape, home.dtype, home.device)
        if alike and not parameter.is_set_to(home):
            parameter.data = home.copy_(parameter.detach().clone())
        return True


class Zero3(Zero):
    """Stage 3: the model's own weights are sharded too."""

    what_is_kept = "the gathered weights and the whole gradient"
    partitions: compat.Partitions3
    _keeps = False

    def _model_for_engine(self) -> nn.Module:
        if self.module is None:
            keep_encoders_plain(self.model)
            for path, module in self.info.modules.items():
                if self.info.slots[path]:
                    module.register_load_state_dict_pre_hook(_refuse_loading)
        # Stage 3 swaps each module's table of parameters, which torch.compile's wrapper does not allow.
        return compile_in_place(self.model)

    def check_model(self, stepped: set[str]) -> None:
        super().check_model(stepped)
        name, first = next(iter(self.parameters.items()))
        cast = self.low_dtype is not None and first.is_floating_point()
        if not cast and first.dtype not in (torch.float32, torch.bfloat16, torch.float16):
            raise ConfigurationError(
                f"ZeRO-3 takes the model's type from its first parameter, but {name} is {first.dtype}. Keep weights "
                "in float32 and constants in buffers, or use ZeRO-2 or DDP."
            )
        if empty := next((name for name, shape in self.info.shapes.items() if not all(shape)), None):
            raise ConfigurationError(
                f"{empty} has no elements, and ZeRO-3 cannot gather such a parameter. Make it a buffer, or use FSDP."
            )
        for name, module in self.info.modules.items():
            if isinstance(module, torch.jit.ScriptModule):
                raise ConfigurationError(
                    f"{name or 'The model'} is TorchScript, which takes none of the hooks that ZeRO-3 gathers weights "
                    "with. Pass the plain module, or use ZeRO-2 or DDP."
                )

    def before_engine(self, config: dict[str, Any]) -> None:
        """Partition an empty model a parameter at a time. The engine would first put all of it on the device."""
        if not self._unfilled:
            return
        for parameter in self.parameters.values():
            if self.low_dtype is not None and parameter.is_floating_point():
                parameter.data = parameter.data.to(self.low_dtype)
        deepspeed.zero.Init(module=self.model, config_dict_or_path=without_auto(config), dtype=self.low_dtype)

    def _engine_started(self, stepped: dict[str, nn.Parameter]) -> None:
        self._order = ReductionOrder(self.partitions, stepped, lambda: self.in_window)
        self._runs = self.module.module
        names = {module: path for path, module in self.info.modules.items() if path and self.info.slots[path]}

        def note_call(module: nn.Module) -> None:
            if module in names:
                self.calls.note(names[module])

        compiled = any(torch_internals.compiled_call(module) is not None for module in self._runs.modules())
        self._gathering = ZeroGathering(self.partitions, compiled, note_call)
        delay_leaf_reductions(self._runs)
        self._slice_versions = {name: self._slice_version(name) for name in self.parameters}
        self.note_gradient_buffers()

    def note_gradient_buffers(self) -> None:
        """Call after each step, which may replace the buffers that offloaded gradients are copied to."""
        self._offloaded_gradients = [master.grad for master in self.partitions.masters()]

    def begin_window(self, length: int, sync_each_batch: bool) -> None:
        # A script's own optimizer.zero_grad() drops the buffers that offloaded gradients are copied to.
        for master, gradient in zip(self.partitions.masters(), self._offloaded_gradients, strict=True):
            master.grad = gradient
        super().begin_window(length, sync_each_batch)

    def bytes_to_keep(self) -> int:
        return self._bytes_in_a_pass(self.parameters) + super().bytes_to_keep()

    @contextmanager
    def _keeping_weights(self) -> Iterator[None]:
        before, self._keeps = self._keeps, self.may_keep
        try:
            yield
        finally:
            if self._keeps:
                self.reshard()
            self._keeps = before

    def _call(self, model_fn: ModelFn, x: Any) -> Any:
        if self._keeps:
            self.partitions.keep_once_gathered(self.parameters.values())
        with _naming_freed_weights():
            output = self._gathering.call_model(model_fn, self._runs, x)
        if not torch.is_grad_enabled():
            self._gathering.gather_for_metrics()
        return output

    @contextmanager
    def computing_metrics(self) -> Iterator[None]:
        with super().computing_metrics(), WeightReads(refuse_freed_weight):
            yield

    def compute_loss(self, loss_fn: LossFn, y_pred: Any, y: Any) -> Any:
        comm.serve_the_others()
        with _naming_freed_weights():
            return super().compute_loss(functools.partial(self._gathering.call_loss, loss_fn), y_pred, y)

    def _backward(self, loss: Tensor, factor: float) -> None:
        self._gathering.in_our_backward = True
        try:
            with _naming_freed_weights():
                super()._backward(loss, factor)
        finally:
            self._gathering.end_backward()

    def model_part(self, name: str) -> Tensor:
        return self._frozen_weight(name)

    def _slice_version(self, name: str) -> int:
        return torch_internals.version_of(compat.slice_of(self.parameters[name]))

    def collect_edit(self, name: str, written: bool, has_aliases: bool) -> bool:
        # deepspeed.zero.GatheredParameters writes an edit back to each rank's slice.
        if (version := self._slice_version(name)) != self._slice_versions[name]:
            self._slice_versions[name] = version
            return name in self.stepped
        if written and not has_max_norm(self.info.owner(name)[0]):
            self.checks.stop_alone(
                "weight_edits", f"{name} was edited in the model. ZeRO-3 has sharded it, so the edit is lost. {FIX}"
            )
        return False

    def _frozen_weight(self, name: str) -> Tensor:
        parameter = self.parameters[name]
        return compat.slice_of(parameter)[: self.partitions.real_length(parameter)]

    def reshard(self) -> None:
        self.partitions.free_weights()

    def weights_changed(self) -> None:
        super().weights_changed()
        self._slice_versions = {name: self._slice_version(name) for name in self.parameters}


def _refuse_loading(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for name, parameter in module.named_parameters(recurse=False):
        if prefix + name in state and compat.is_freed(parameter):
            raise ConfigurationError(f"load_state_dict cannot write {prefix}{name}, which ZeRO-3 has sharded. {FIX}")


@contextmanager
def _naming_freed_weights() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if type(error) is not RuntimeError or not _EMPTY_SHAPE.search(str(error)):
            raise
        raise ConfigurationError(
            f"An operation met an empty tensor: {error}\nUnder ZeRO-3 that is usually a weight, used while its module "
            "is not running. Use each weight in the forward method of its module, and return all that is computed "
            "from it; or use ZeRO-2."
        ) from error
