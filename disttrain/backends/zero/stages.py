"""Where each stage of ZeRO keeps a rank's weights and gradients. Private, as in model.py."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import deepspeed
import torch
from torch import Tensor, nn

from disttrain.backends.model import LossFn, ModelFn
from disttrain.backends.model_info import compile_in_place
from disttrain.backends.zero.config import without_auto
from disttrain.backends.zero.edits import FIX
from disttrain.backends.zero.encoders import keep_encoders_plain
from disttrain.backends.zero.gathering import RefusingFreedWeights, ZeroGathering
from disttrain.backends.zero.model import Zero
from disttrain.backends.zero.order import FullOrder
from disttrain.errors import ConfigurationError
from disttrain.models.stateful_layers import has_max_norm
from disttrain.runtime import comm

# How torch's messages show the shape of a parameter that ZeRO-3 has freed.
_EMPTY_SHAPE = re.compile(r"\[0\]|\(0\)|\b0x\d|\dx0\b|\bsize 0\b")


class Zero12(Zero):
    """Stages 1 and 2: each rank owns a range of each group's flat master weights."""

    whole_weights = True
    order_class = FullOrder

    def _model_for_engine(self) -> nn.Module:
        # The engine puts hooks on its module, which a scripted one refuses.
        return nn.ModuleList([self.model]) if isinstance(self.model, torch.jit.ScriptModule) else self.model

    def _engine_started(self) -> None:
        self._homes = {name: self.parameters[name].data for name in self.stepped}

    def masters(self) -> list[Tensor]:
        return list(self.zero.single_partition_of_fp32_groups)

    def model_part(self, name: str) -> Tensor:
        fragment = getattr(self.parameters[name], "_hp_mapping", None)
        flat = self._homes[name].view(-1)
        if fragment is None:
            return flat[:0]
        return flat.narrow(0, fragment.lp_fragment_address.start, fragment.lp_fragment_address.numel)

    def collect_edit(self, name: str, written: bool, has_aliases: bool) -> bool:
        if name not in self.stepped or not (written or has_aliases):
            return False
        # `p.data = ...` takes the parameter out of ZeRO's flat buffer. A model that was cast or moved is left alone.
        parameter, home = self.parameters[name], self._homes[name]
        alike = (parameter.shape, parameter.dtype, parameter.device) == (home.shape, home.dtype, home.device)
        if alike and not parameter.is_set_to(home):
            parameter.data = home.copy_(parameter.detach().clone())
        return True

    def stepped_tensor(self, name: str) -> Tensor | None:
        fragment = getattr(self.parameters[name], "_hp_mapping", None)
        return None if fragment is None else self.zero.single_partition_of_fp32_groups[fragment.param_group_index]

    def local_part(self, name: str, tensor: Tensor) -> Tensor:
        address = self.parameters[name]._hp_mapping.hp_fragment_address  # type: ignore[attr-defined]
        return tensor.narrow(0, address.start, address.numel)

    def _wait_for_gradients(self) -> None:
        self.zero._wait_for_offload_copies()

    def _gradient(self, name: str) -> Tensor:
        parameter: Any = self.parameters[name]
        gradient: Tensor = parameter._hp_mapping.get_lp_grad_fragment(parameter._index_in_param_group)
        return gradient

    def _copy_masters_to_model(self) -> None:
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


class Zero3(Zero):
    """Stage 3: each rank owns an equal, padded slice of every parameter."""

    def _model_for_engine(self) -> nn.Module:
        keep_encoders_plain(self.model)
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
        if empty := next(
            (name for name, found in self.parameters.items() if not getattr(found, "ds_numel", found.numel())), None
        ):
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
        """The engine would first put the whole model on the device. Partition it now, a parameter at a time."""
        if not self._unfilled:
            return
        for parameter in self.parameters.values():
            if self.low_dtype is not None and parameter.is_floating_point():
                parameter.data = parameter.data.to(self.low_dtype)
        deepspeed.zero.Init(module=self.model, config_dict_or_path=without_auto(config), dtype=self.low_dtype)

    def _engine_started(self) -> None:
        self._runs = self.module.module
        compiled = any(module._compiled_call_impl is not None for module in self._runs.modules())
        self._gathering = ZeroGathering(self.zero.parameter_offload, compiled)
        self._compare_calls(self.zero.parameter_offload)
        self._slice_versions = {name: self._slice_version(name) for name in self.parameters}
        self.note_gradient_buffers()

    def masters(self) -> list[Tensor]:
        return list(self.zero.fp32_partitioned_groups_flat)

    def _compare_calls(self, offload: Any) -> None:
        fetch = offload.pre_sub_module_forward_function
        names = {module: path for path, module in self.info.modules.items() if path and self.info.slots[path]}

        @torch.compiler.disable
        def note_and_fetch(module: nn.Module) -> None:
            if module in names:
                self.calls.note(names[module])
            fetch(module)

        offload.pre_sub_module_forward_function = note_and_fetch

    def note_gradient_buffers(self) -> None:
        """Call after each step, which may replace the buffers that offloaded gradients are copied to."""
        self._offloaded_gradients = [master.grad for master in self.masters()]

    def begin_window(self, length: int, sync_each_batch: bool) -> None:
        # A script's own optimizer.zero_grad() drops the buffers that offloaded gradients are copied to.
        for master, gradient in zip(self.masters(), self._offloaded_gradients, strict=True):
            master.grad = gradient
        super().begin_window(length, sync_each_batch)

    def _call(self, model_fn: ModelFn, x: Any) -> Any:
        with _naming_freed_weights():
            output = self._gathering.call_model(model_fn, self._runs, x)
        if not torch.is_grad_enabled():
            self._gathering.gather_for_metrics()
        return output

    def computing_metrics(self) -> AbstractContextManager[Any]:
        return RefusingFreedWeights()

    def compute_loss(self, loss_fn: LossFn, y_pred: Any, y: Any) -> Any:
        comm.serve_the_others()
        with _naming_freed_weights():
            return self._gathering.call_loss(loss_fn, y_pred, y)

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
        return self.parameters[name].ds_tensor._version  # type: ignore[attr-defined]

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

    def _real_length(self, name: str) -> int:
        parameter: Any = self.parameters[name]
        size = parameter.ds_tensor.ds_numel
        return int(max(0, min(size, parameter.ds_numel - comm.world.rank * size)))

    def _position(self, name: str) -> tuple[int, int, int]:
        return self.zero.grad_position[self.zero.get_param_id(self.parameters[name])]

    def stepped_tensor(self, name: str) -> Tensor | None:
        return self.zero.fp32_partitioned_groups_flat[self._position(name)[0]] if name in self.stepped else None

    def local_part(self, name: str, tensor: Tensor) -> Tensor:
        return tensor.narrow(0, self._position(name)[1], self._real_length(name))

    def _frozen_weight(self, name: str) -> Tensor:
        return self.parameters[name].ds_tensor[: self._real_length(name)]  # type: ignore[attr-defined]

    def _gradient(self, name: str) -> Tensor:
        # DeepSpeed's own getter waits for the device, once per parameter.
        if self.zero.offload_optimizer:
            return self.local_part(name, self.masters()[self._position(name)[0]].grad)  # type: ignore[arg-type]
        slices = self.zero._DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition
        return slices[self.parameters[name].ds_id][: self._real_length(name)]  # type: ignore[attr-defined]

    def _wait_for_gradients(self) -> None:
        # Each backward pass ends with a wait for the stream that reduces and offloads them.
        self.zero._apply_all_deferred_grad_scales()

    def reshard(self) -> None:
        self.zero._partition_all_parameters()

    def _copy_masters_to_model(self) -> None:
        self.reshard()
        for index in range(len(self.zero.fp32_partitioned_groups_flat)):
            self.zero._reassign_or_swap_out_partitioned_parameters(index)
        self.zero.invalidate_secondary_tensor()
        self._slice_versions = {name: self._slice_version(name) for name in self.parameters}

    def _drop_gradients(self) -> None:
        self._gathering.let_go()
        self.zero._pre_step()
        self.zero._overflow_clean_up(self.zero.loss_scale)
        # Its overflow check reads the whole buffer, padding included.
        for buffer in self.zero.grad_partitions_flat_buffers.values():
            buffer.zero_()


def whole_copy_of(parameter: nn.Parameter) -> Tensor:
    """Of a parameter that `zero3_init_flag` partitioned as it was built. All ranks call this."""
    with deepspeed.zero.GatheredParameters([parameter]):
        return parameter.detach().clone()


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
