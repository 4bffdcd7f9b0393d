"""All private names of DeepSpeed that this package uses, and all methods of its objects that it replaces.

DeepSpeed's public getters gather or copy, with one collective per parameter, and it has no hooks for the order of its
reductions or for its gathering. tests/backends/test_private_apis.py pins these names. A replaced method belongs to
one engine, and ends with it. This module can be imported without DeepSpeed.
"""

import functools
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from disttrain.backends.precision import LossScale
from disttrain.backends.step_counts import StepCounts
from disttrain.runtime import backend_code, comm

Method = Callable[..., None]

# A fake module id that keeps ZeRO-3 from freeing a parameter before the step.
_KEPT = -1


def skip_shared_memory_op() -> None:
    """Spare 40 s of compiling an op that only inference uses. Private: there is no setting for that."""
    import deepspeed.ops

    deepspeed.ops.__compatible_ops__.pop("deepspeed_shm_comm", None)


def backward(engine: Any, loss: Tensor, ends_window: bool) -> None:
    """Run a backward pass without a step. Private: what the engine's own `forward`, which we skip, would arrange."""
    engine.set_gradient_accumulation_boundary(ends_window)
    engine.optimizer.clear_backward_seen_flag()
    engine._backward_prologue()
    engine.backward(loss, scale_wrt_gas=False)


# The attributes that ZeRO-3 puts on a parameter. Private: it has no getters for them.


def is_partitioned(parameter: Tensor) -> bool:
    return hasattr(parameter, "ds_id")


def whole_shape(parameter: Tensor) -> tuple[int, ...]:
    return tuple(getattr(parameter, "ds_shape", parameter.shape))


def is_freed(parameter: Any) -> bool:
    return is_partitioned(parameter) and parameter.ds_status.name == "NOT_AVAILABLE"


def is_gathered_for_a_module(parameter: Any) -> bool:
    """Whether its own module is running, or another that ZeRO-3 has seen reading it."""
    if parameter.ds_active_sub_modules - {_KEPT}:
        return True
    from deepspeed.runtime.zero.parameter_offload import FWD_MODULE_STACK

    return parameter.ds_status.name == "AVAILABLE" and id(parameter) in FWD_MODULE_STACK[-1]._external_params


def slice_of(parameter: Any) -> Tensor:
    """This rank's slice of the model's weight, with its padding."""
    return parameter.ds_tensor


def parameters_gathered_with(module: nn.Module) -> Iterable[nn.Parameter]:
    from deepspeed.runtime.zero.partitioned_param_coordinator import iter_params

    return iter_params(module, recurse=is_gathered_whole(module))


def is_gathered_whole(module: nn.Module) -> bool:
    """Whether it is one of ZeRO-3's "leaf modules", as blocks of experts are by default."""
    from deepspeed.utils import z3_leaf_module

    return bool(z3_leaf_module(module))


def whole_copy_of(parameter: nn.Parameter) -> Tensor:
    """Gather a parameter that `zero3_init_flag` partitioned as it was built. All ranks call this."""
    import deepspeed

    with deepspeed.zero.GatheredParameters([parameter]):
        return parameter.detach().clone()


class Partitions:
    """Where an engine keeps this rank's master weights and gradients. Private: all attributes of `zero`."""

    def __init__(self, engine: Any) -> None:
        # DeepSpeed's optimizer, which holds the one that steps.
        self.zero = engine.optimizer

    @property
    def optimizer(self) -> Optimizer:
        """The optimizer that steps. DeepSpeed builds an Adagrad anew, so it may not be the user's."""
        return self.zero.optimizer

    @property
    def loss_scale(self) -> float:
        return float(self.zero.loss_scale)

    @property
    def step_overflowed(self) -> bool:
        return bool(self.zero.overflow)

    @property
    def scaler_attributes(self) -> dict[str, Any]:
        return vars(self.zero.loss_scaler)

    def can_reduce_once(self) -> bool:
        """Whether it reduces every batch, and summing in `.grad` until the last would lose no precision."""
        raise NotImplementedError

    def _sums_in_the_model_s_type(self) -> bool:
        return bool(self.zero.gradient_accumulation_dtype == self.zero.dtype)

    def masters(self) -> list[Tensor]:
        """The flat tensors that the optimizer steps. An engine without an optimizer has none."""
        raise NotImplementedError

    def group_of(self, master: int) -> int:
        """The index of the optimizer's group that steps the master tensor with this index."""
        raise NotImplementedError

    def master_of(self, parameter: Any) -> Tensor | None:
        """The flat tensor that holds this rank's elements of a stepped parameter, if it has any."""
        raise NotImplementedError

    def local_part(self, parameter: Any, flat: Tensor) -> Tensor:
        """A parameter's elements in a tensor that is laid out like its master tensor."""
        raise NotImplementedError

    def gradient(self, parameter: Any) -> Tensor:
        raise NotImplementedError

    def wait_for_gradients(self) -> None:
        """Wait for offloaded gradients to reach the host, which DeepSpeed does only in its step."""
        raise NotImplementedError

    def drop_gradients(self) -> None:
        raise NotImplementedError

    def copy_masters_to_model(self) -> None:
        raise NotImplementedError

    def refresh_masters(self) -> None:
        self.zero.refresh_fp32_params()

    def intercept_reduction(self, take: Method, end_pass: Method) -> tuple[Method, Method]:
        """Replace the methods that get each gradient and that end a backward pass. Return the originals."""
        zero = self.zero
        originals = zero.reduce_ready_partitions_and_remove_grads, zero.overlapping_partition_gradients_reduce_epilogue
        zero.reduce_ready_partitions_and_remove_grads = take
        zero.overlapping_partition_gradients_reduce_epilogue = end_pass
        return originals

    @contextmanager
    def counting_one_step(self) -> Iterator[None]:
        """Make the engine's step count as one for the optimizer, although it calls `step` once per master tensor."""
        if len(self.masters()) == 1:
            yield
            return
        counts, step = StepCounts(self.optimizer), self.zero._optimizer_step

        def step_a_part(master: int, **settings: Any) -> None:
            counts.call(functools.partial(step, master, **settings), [self.group_of(master)])

        self.zero._optimizer_step = step_a_part
        try:
            yield
        finally:
            del self.zero._optimizer_step
            counts.advance()


class Partitions12(Partitions):
    """Stages 1 and 2: each rank owns a range of each group's flat master weights."""

    def masters(self) -> list[Tensor]:
        return list(getattr(self.zero, "single_partition_of_fp32_groups", ()))

    def can_reduce_once(self) -> bool:
        zero = self.zero
        return (
            bool(self.masters())
            and zero.partition_gradients
            and not zero.cpu_offload
            and self._sums_in_the_model_s_type()
        )

    def group_of(self, master: int) -> int:
        return master

    def is_stepped(self, parameter: Tensor) -> bool:
        return hasattr(parameter, "_hp_mapping")

    def master_of(self, parameter: Any) -> Tensor | None:
        fragment = parameter._hp_mapping
        return None if fragment is None else self.zero.single_partition_of_fp32_groups[fragment.param_group_index]

    def local_part(self, parameter: Any, flat: Tensor) -> Tensor:
        address = parameter._hp_mapping.hp_fragment_address
        return flat.narrow(0, address.start, address.numel)

    def owned_part(self, parameter: Any, whole: Tensor) -> Tensor:
        """Of a tensor of the parameter's shape, the elements whose master weights this rank holds."""
        if (fragment := parameter._hp_mapping) is None:
            return whole.view(-1)[:0]
        return whole.view(-1).narrow(0, fragment.lp_fragment_address.start, fragment.lp_fragment_address.numel)

    def gradient(self, parameter: Any) -> Tensor:
        return parameter._hp_mapping.get_lp_grad_fragment(parameter._index_in_param_group)

    def wait_for_gradients(self) -> None:
        self.zero._wait_for_offload_copies()

    def drop_gradients(self) -> None:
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

    def copy_masters_to_model(self) -> None:
        self.zero.update_lp_params()

    def groups_by_id(self) -> dict[int, int]:
        """The index of each stepped parameter's group."""
        return {id(parameter): index for index, group in enumerate(self.zero.bit16_groups) for parameter in group}

    def reduces_this_pass(self) -> bool:
        """Stage 1 sums locally until the last micro-batch."""
        return bool(self.zero.partition_gradients or self.zero.is_gradient_accumulation_boundary())

    def fill_absent_gradient(self, parameter: Tensor) -> None:
        """Give a parameter zeros to reduce, unless it holds the sum of earlier micro-batches."""
        if self.zero.get_gradient_for_reduction(parameter) is None:
            parameter.grad = torch.zeros_like(parameter)
            if self.zero.use_grad_accum_attribute:
                self.zero._fill_param_grad_accum_attribute(parameter)


class Partitions3(Partitions):
    """Stage 3: each rank owns an equal, padded slice of every parameter."""

    def masters(self) -> list[Tensor]:
        return list(getattr(self.zero, "fp32_partitioned_groups_flat", ()))

    def can_reduce_once(self) -> bool:
        return bool(self.masters()) and not self.zero.offload_optimizer and self._sums_in_the_model_s_type()

    def group_of(self, master: int) -> int:
        return self.zero.sub_group_to_group_id[master]

    def _position(self, parameter: Any) -> tuple[int, int, int]:
        """The index of the parameter's master tensor, its offset there, and its padded length."""
        return self.zero.grad_position[self.zero.get_param_id(parameter)]

    def real_length(self, parameter: Any) -> int:
        """The length of this rank's slice without its padding."""
        size = parameter.ds_tensor.ds_numel
        return int(max(0, min(size, parameter.ds_numel - comm.world.rank * size)))

    def master_of(self, parameter: Any) -> Tensor:
        return self.zero.fp32_partitioned_groups_flat[self._position(parameter)[0]]

    def local_part(self, parameter: Any, flat: Tensor) -> Tensor:
        return flat.narrow(0, self._position(parameter)[1], self.real_length(parameter))

    def gradient(self, parameter: Any) -> Tensor:
        if self.zero.offload_optimizer:
            return self.local_part(parameter, self.master_of(parameter).grad)  # type: ignore[arg-type]
        slices = self.zero._DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition
        return slices[parameter.ds_id][: self.real_length(parameter)]

    def wait_for_gradients(self) -> None:
        # Each backward pass ends with a wait for the stream that reduces and offloads them.
        self.zero._apply_all_deferred_grad_scales()

    def drop_gradients(self) -> None:
        for parameter in self.zero.module.parameters():
            parameter.ds_active_sub_modules.discard(_KEPT)
        self.zero._pre_step()
        self.zero._overflow_clean_up(self.zero.loss_scale)
        # Its overflow check reads the whole buffer, padding included.
        for buffer in self.zero.grad_partitions_flat_buffers.values():
            buffer.zero_()

    def copy_masters_to_model(self) -> None:
        self.free_weights()
        for index in range(len(self.masters())):
            self.zero._reassign_or_swap_out_partitioned_parameters(index)
        self.zero.invalidate_secondary_tensor()

    def free_weights(self) -> None:
        self.zero._partition_all_parameters()

    @backend_code.marked
    @torch.no_grad()
    def keep_whole(self, parameters: Iterable[Any]) -> None:
        """Gather these parameters, and keep them gathered until the step."""
        for parameter in parameters:
            if parameter.ds_status.name == "INFLIGHT":
                self.zero.module.ds_inflight_param_registry.pop(parameter).wait()
            elif is_freed(parameter):
                parameter.all_gather()
            parameter.ds_active_sub_modules.add(_KEPT)

    def keep_once_gathered(self, parameters: Iterable[Any]) -> None:
        """Let ZeRO-3 gather these as it would, but not free them until the step."""
        for parameter in parameters:
            parameter.ds_active_sub_modules.add(_KEPT)

    def hide_external_parameters(self) -> None:
        """ZeRO-3 notes on each module the weights that it reads from others, and then prefetches them.

        A dry run puts back the dicts on a module, after which such a weight would be used while it is still in flight.
        """
        for module in self.zero.module.modules():
            module._external_params = UserDict(module._external_params)

    def mark_backend_code(self) -> None:
        """Mark the methods by which ZeRO-3 gathers and frees weights in the middle of the script's code."""
        coordinator = self.zero.parameter_offload.get_param_coordinator()
        methods = "trace_prologue", "fetch_sub_module", "release_sub_module", "reset_step", "release_and_reset_all"
        backend_code.mark_methods(coordinator, *methods)
        # A hook of the root calls this one, within the reach of torch.compile.
        coordinator.reset_step = torch.compiler.disable(coordinator.reset_step)
        for parameter in self.zero.module.parameters():
            backend_code.mark_methods(parameter, "all_gather", "partition", "item")

    def intercept_module_hooks(
        self, before_forward: Method, after_forward: Method, before_backward: Method, after_backward: Method
    ) -> None:
        """Replace what ZeRO-3 does around each module. Each function gets the original, and then its arguments."""
        offload = self.zero.parameter_offload
        for name, function in {
            "pre_sub_module_forward_function": before_forward,
            "pre_sub_module_backward_function": before_backward,
            "post_sub_module_backward_function": after_backward,
        }.items():
            setattr(offload, name, functools.partial(function, getattr(offload, name)))
        theirs = {handle.id for handle in offload.forward_hooks}
        for hooks in (module._forward_hooks for module in offload.module.modules()):
            for key in theirs.intersection(hooks):
                hooks[key] = torch.compiler.disable(functools.partial(after_forward, hooks[key]))


def partitions_of(engine: Any) -> Partitions:
    return Partitions3(engine) if engine.zero_optimization_stage() == 3 else Partitions12(engine)


class ZeroLossScale(LossScale):
    """DeepSpeed scales the loss and counts good steps by itself. Private: its scaler has no state dict."""

    def __init__(self, zero: Any, is_fp16: bool) -> None:
        self._zero, self._is_fp16 = zero, is_fp16

    def state(self) -> tuple[float, int] | None:
        if not self._is_fp16:
            return None
        scaler = self._zero.loss_scaler
        good_steps = scaler.cur_iter - scaler.last_overflow_iter - 1 if scaler.dynamic else 0
        return float(scaler.cur_scale), good_steps

    def load(self, scale: float, good_steps: int) -> None:
        scaler = self._zero.loss_scaler
        if self._is_fp16 and scaler.dynamic:
            scaler.cur_scale, scaler.cur_iter, scaler.last_overflow_iter = scale, good_steps, -1

    def hysteresis(self) -> int | None:
        return int(self._zero.loss_scaler.cur_hysteresis) if self._is_fp16 and self._zero.loss_scaler.dynamic else None

    def load_hysteresis(self, overflows: int) -> None:
        if self.hysteresis() is not None:
            self._zero.loss_scaler.cur_hysteresis = overflows

    def can_lower(self) -> bool:
        scaler = self._zero.loss_scaler
        return bool(scaler.dynamic and scaler.cur_scale > max(1, scaler.min_scale))

    def note_overflow(self) -> None:
        if self._zero.dynamic_loss_scale:
            self._zero.loss_scaler.update_scale(True)


def runs_fp16() -> bool:
    from deepspeed.accelerator import get_accelerator

    return bool(get_accelerator().is_fp16_supported())
