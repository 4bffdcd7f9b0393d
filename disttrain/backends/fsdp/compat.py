"""Drives FSDP's units through its private names, on each supported release of torch.

A unit is a set of parameters that FSDP gathers and reduces together.

Private: FSDP drives a unit from the inputs and outputs of its `forward`, and offers no public way to drive it from
elsewhere. In tests/backends, test_fsdp_passes.py, test_spare_memory.py and test_private_apis.py pin what it uses.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.fsdp import _runtime_utils as runtime
from torch.distributed.fsdp._common_utils import HandleTrainingState, TrainingState

from disttrain.backends.model_info import plain_name
from disttrain.compat.torch_internals import uncompiled, version_of
from disttrain.compat.torch_versions import release
from disttrain.errors import ConfigurationError
from disttrain.runtime import backend_code

Hook = Callable[..., None]


class Unit:
    """What `FsdpGathering` needs of a unit, under either version of FSDP."""

    # Whether the backward pass can itself be differentiated, as a gradient penalty needs.
    allows_double_backward: bool

    def __init__(self, state: Any) -> None:
        self.state = state
        # A zero that the loss must include, for FSDP to notice the end of this unit's backward pass.
        self.anchor: Tensor | None = None
        # Whether freeing only puts the shards back on the modules, and leaves the whole weights in memory.
        self.keeps = False

    def stop_keeping(self) -> None:
        """Free the whole weights, except frozen ones if the unit can gather the others without them."""
        self.keeps = False
        self.drop_kept()

    def drop_kept(self) -> None:
        """Really free the whole weights."""
        raise NotImplementedError

    def holds_frozen_weights(self) -> bool:
        return False

    def note_edit(self) -> None:
        """Learn that the script has written to a shard."""

    def frozen_weights_changed(self) -> bool:
        """Whether those in memory no longer match this rank's shards."""
        return False

    def hook(self, before: Hook, entered: Hook, leaving: Hook, after: Hook) -> None:
        """Hook each call of the unit, on both sides of FSDP's gathering and of its freeing."""
        raise NotImplementedError

    def has_failed(self) -> bool:
        """After a call of the unit: whether an exception has left it in a state that FSDP does not recover from."""
        return False

    def end_call(self) -> None:
        """Do what FSDP does when a call of the unit returns."""
        raise NotImplementedError

    def begin_pass(self) -> None:
        """On the root: do what its own `forward` would do first."""

    def end_pass(self) -> None:
        """On the root: do what its own `forward` would do last."""

    def open(self) -> None:
        """Put the whole weights on the unit's modules. This is a collective, unless they are still in memory."""
        raise NotImplementedError

    def close(self) -> None:
        """End what `open` began, and keep the whole weights in memory."""

    def keep_through_backward(self, keep: bool) -> None:
        """Keep a backward pass from freeing the whole weights halfway, or stop that and free them."""

    def free(self) -> None:
        raise NotImplementedError

    def start_backward(self, *_: Any) -> None:
        """Do what FSDP does when a gradient reaches the unit's output. Repeated calls do nothing."""
        raise NotImplementedError

    def finish_backward(self, root: "Unit", reached: bool) -> None:
        """After a backward pass, reduce what FSDP left behind. `reached`: the pass came to the unit's weights."""
        raise NotImplementedError

    def is_unreduced(self) -> bool:
        raise NotImplementedError

    def shards_are_whole(self) -> bool:
        return False

    def shows_flat_gradients(self) -> bool:
        """Whether a parameter's `.grad` is a flat piece that could pass for the whole, and FSDP is not using it."""
        return False


class Unit2(Unit):
    allows_double_backward = True

    def __init__(self, state: Any) -> None:
        super().__init__(state)
        self._groups = _parameter_groups(state)
        self._members = [member for group in self._groups for member in group.fsdp_params]
        # Otherwise ranks that take different branches would reduce different parameters into each other.
        _reduce_unused_parameters(state)
        self._kept = [_KeptWeights(self, group) for group in self._groups]
        for group in self._groups:
            backend_code.mark_methods(group, "unshard", "post_backward")

    def stop_keeping(self) -> None:
        self.free()
        self.keeps = False
        for kept in self._kept:
            kept.drop(but_frozen=True)

    def drop_kept(self) -> None:
        self.free()
        for kept in self._kept:
            kept.drop(but_frozen=False)

    def holds_frozen_weights(self) -> bool:
        return any(kept.versions for kept in self._kept)

    def note_edit(self) -> None:
        for kept in self._kept:
            kept.was_edited = bool(kept.versions)

    def frozen_weights_changed(self) -> bool:
        return any(kept.is_stale() for kept in self._kept)

    @classmethod
    def find(cls, root: nn.Module) -> dict[str, Unit]:
        """Return the units by plain name. Accelerate may make one unit of several modules."""
        states = {plain_name(n): m._get_fsdp_state() for n, m in root.named_modules() if isinstance(m, FSDPModule)}
        units = {state: cls(state) for state in dict.fromkeys(states.values())}
        return {name: units[state] for name, state in states.items()}

    def hook(self, before: Hook, entered: Hook, leaving: Hook, after: Hook) -> None:
        for module in self.state._modules:
            module.register_forward_pre_hook(before, prepend=True)
            module.register_forward_pre_hook(entered)
            module.register_forward_hook(leaving, prepend=True)
            module.register_forward_hook(after, always_call=True)

    def begin_pass(self) -> None:
        self.state._lazy_init()

    def end_pass(self) -> None:
        _end_unfinished_units(self.state)
        self.state._state_ctx.iter_forward_root = None

    def open(self) -> None:
        for group in self._groups:
            group.unshard()
            group.wait_for_unshard()

    def keep_through_backward(self, keep: bool) -> None:
        for group in self._groups:
            group.reshard_after_backward = not keep
        if not keep:
            self.free()

    def free(self) -> None:
        for group in self._groups:
            group.reshard()

    def start_backward(self, *_: Any) -> None:
        self.state._pre_backward(None)

    def finish_backward(self, root: Unit, reached: bool) -> None:
        if not reached:
            return
        # FSDP reduces when the gradient leaves the unit's inputs. An earlier use of the weights comes after that.
        for group in self._groups:
            if (group.reduce_grads or group._reduce_dtype) and any(map(_has_gradient, group.fsdp_params)):
                idle = group._training_state
                group.post_backward()
                group.finalize_backward()
                group._training_state = idle

    def is_unreduced(self) -> bool:
        return any(_has_gradient(member) or member.unsharded_accumulated_grad is not None for member in self._members)

    def has_run(self) -> bool:
        return all(hasattr(member, "_unsharded_param") for member in self._members)

    def start_sums_of_unused(self) -> None:
        """Give unused parameters fp32 zeros. FSDP cannot reduce a 16-bit gradient beside the others' fp32 sums."""
        sums = [member.unsharded_accumulated_grad for member in self._members]
        begun = next((found for found in sums if found is not None), None)
        for member, found in zip(self._members, sums, strict=True):
            if begun is not None and found is None and member.sharded_param.requires_grad:
                member.unsharded_accumulated_grad = begun.new_zeros(member.sharded_param.shape)


class _KeptWeights:
    """Leaves an FSDP2 group's whole weights in memory when it reshards, and then gathers only those that are missing.

    FSDP's own settings would leave them on the modules too, where handlers expect shards, and cannot tell frozen ones.
    """

    def __init__(self, unit: Unit, group: Any) -> None:
        self._unit, self._group, self._members = unit, group, group.fsdp_params
        # For each member that is in memory, the version of the shard that it was gathered from.
        self.versions: dict[Any, int] = {}
        self.was_edited = False
        self._free = {member: member.free_unsharded_param for member in self._members}
        for member in self._members:
            member.free_unsharded_param = functools.partial(self._free_or_keep, member)
        self._unshard, self._wait = group.unshard, group.wait_for_unshard
        group.unshard, group.wait_for_unshard = self._start_gathering, self._finish_gathering
        # Those that the gather under way is for.
        self._missing: list[Any] = self._members

    def _free_or_keep(self, member: Any) -> None:
        if not self._unit.keeps:
            self.versions.pop(member, None)
            self._free[member]()
        elif member not in self.versions:
            self.versions[member] = _version_of_shard(member)

    def _start_gathering(self, *args: Any, **kwargs: Any) -> None:
        group = self._group
        if group._all_gather_result is None:
            # After a partial resharding, FSDP gathers within a smaller group of ranks, and all members together.
            is_usable = self._unit.keeps and self.versions and group.is_sharded
            self._missing = [m for m in self._members if m not in self.versions] if is_usable else self._members
        if self._missing:
            self._for_the_missing(self._unshard, *args, **kwargs)

    def _finish_gathering(self) -> None:
        group = self._group
        if self._missing is self._members:
            self._wait()
        elif not group.is_unsharded:
            self._for_the_missing(self._wait)
            for member in self.versions:
                member.to_unsharded()
            group._to_unsharded()

    def _for_the_missing(self, method: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._group.fsdp_params = self._missing
        try:
            method(*args, **kwargs)
        finally:
            self._group.fsdp_params = self._members

    def is_stale(self) -> bool:
        changed = (m.sharded_param.requires_grad or _version_of_shard(m) != v for m, v in self.versions.items())
        return self.was_edited or any(changed)

    def drop(self, but_frozen: bool) -> None:
        for member in [m for m in self.versions if m.sharded_param.requires_grad or not but_frozen]:
            del self.versions[member]
            self._free[member]()
        self.was_edited &= but_frozen


def _version_of_shard(member: Any) -> int:
    return version_of(member.sharded_param._local_tensor)


def _has_gradient(member: Any) -> bool:
    return hasattr(member, "_unsharded_param") and member._unsharded_param.grad is not None


class Unit1(Unit):
    allows_double_backward = False

    def __init__(self, state: Any) -> None:
        super().__init__(state)
        self._handle = state._handle
        self._is_open = False
        self._is_unreduced = False
        # Whether the buffer on the host holds a part of this window's gradient.
        self.has_offloaded_gradient = False
        backend_code.mark_methods(state, "clip_grad_norm_")
        backend_code.mark_methods(state._exec_order_data, "record_pre_forward")
        if self._handle is not None:
            backend_code.mark_methods(self._handle, "unshard")
            self._reshard, self._handle.reshard = self._handle.reshard, self._free_or_keep
        if self._handle is not None and self._handle._offload_params:
            # FSDP has just copied the shard to pinned memory. An edit to the original, or a resume, would be lost.
            self._handle._use_sharded_flat_param()

    def _free_or_keep(self, free_unsharded_flat_param: bool) -> None:
        self._reshard(free_unsharded_flat_param and not self.keeps)

    def drop_kept(self) -> None:
        keeps, self.keeps = self.keeps, False
        self.free()
        self.keeps = keeps

    @classmethod
    def find(cls, root: nn.Module) -> dict[str, Unit]:
        """Return the units by plain name. A shared module has several."""
        found = dict(root.named_modules(remove_duplicate=False))
        for module in found.values():
            if isinstance(uncompiled(module), FullyShardedDataParallel) and uncompiled(module) is not module:
                # A compiled block would go on calling the bare block, past the unit now around it.
                module._initialize()
        wrappers = {plain_name(n): m for n, m in found.items() if isinstance(m, FullyShardedDataParallel)}
        # Otherwise the first unit that is used, for example by load_state_dict, would take itself for the root.
        runtime._lazy_init(wrappers[""], wrappers[""])
        units = {wrapper.module: cls(wrapper) for wrapper in wrappers.values()}
        return {name: units[wrapper.module] for name, wrapper in wrappers.items()}

    def hook(self, before: Hook, entered: Hook, leaving: Hook, after: Hook) -> None:
        self.state.register_forward_pre_hook(before, prepend=True)
        self.state.module.register_forward_pre_hook(entered)
        self.state.module.register_forward_hook(leaving)
        self.state.register_forward_hook(after, always_call=True)

    def has_failed(self) -> bool:
        # Activation checkpointing, too, ends a call with an exception, but within the backward pass.
        is_forward = self._handle is None or self._handle._training_state == HandleTrainingState.FORWARD
        return is_forward and self.state.training_state == TrainingState.FORWARD_BACKWARD

    def end_call(self) -> None:
        runtime._post_forward(self.state, self._handle, _show_shards, self.state, None, None)

    def begin_pass(self) -> None:
        runtime._root_pre_forward(self.state, self.state, (), {})

    def open(self) -> None:
        if not self._is_open:
            runtime._pre_forward(self.state, self._handle, runtime._pre_forward_unshard, self.state.module, (), {})
            self._is_open = True
            self._set_anchor()

    def _set_anchor(self) -> None:
        """Keep the flat parameter's node that FSDP has hooked. Each change of dtype or device makes a new one."""
        handle = self._handle
        if self.anchor is not None or handle is None:
            return
        if handle._offload_params or handle.flat_param.dtype != handle._orig_param_dtype:
            zero = handle.flat_param[:0].sum()
            self.anchor = zero if zero.requires_grad else None

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            self.end_call()

    def free(self) -> None:
        self.close()
        handle = self._handle
        if handle is not None and handle.uses_sharded_strategy and not handle.needs_unshard():
            handle.reshard(free_unsharded_flat_param=True)
            handle._prefetched = False

    def start_backward(self, *_: Any) -> None:
        if self._handle is not None and not self._handle._ran_pre_backward_hook:
            self._handle._needs_pre_backward_unshard = True
        runtime._pre_backward_hook(self.state, self.state, self._handle, None)

    def finish_backward(self, root: Unit, reached: bool) -> None:
        if reached:
            self._is_unreduced = not self.state._sync_gradients
            # FSDP leaves this set after a pass without a reduction, and then fails if the next one skips the unit.
            self._handle.flat_param._post_backward_called = False
        elif self._is_unreduced and self.state._sync_gradients:
            self._add_zeros(root)
            self._is_unreduced = False

    @contextmanager
    def adding_to_offloaded_gradient(self) -> Iterator[None]:
        """Make a backward pass add to the gradient on the host, which FSDP would overwrite."""
        on_host = None if self._handle is None else getattr(self._handle.flat_param, "_cpu_grad", None)
        if on_host is None or not self.state._sync_gradients:
            yield
            return
        earlier = on_host.clone() if self.has_offloaded_gradient else None
        on_host.zero_()  # The pass may leave this unit out.
        yield
        if earlier is not None:
            on_host.add_(earlier)  # FSDP has waited for its copy.
        self.has_offloaded_gradient = True

    def _add_zeros(self, root: Unit) -> None:
        """Send a gradient of zeros through a unit that the window's last pass left out, so that FSDP reduces it."""
        units = list(dict.fromkeys([root, self]))
        root.begin_pass()
        zero = torch.zeros((), device=self.state.compute_device)
        for unit in units:
            unit.open()
            if unit.state._handle is not None:
                zero = zero + unit.state._handle.flat_param[:0].sum()
            unit.close()
            unit.anchor = None
        for unit in units:
            zero.register_hook(unit.start_backward)
        zero.backward()

    def is_unreduced(self) -> bool:
        return self._is_unreduced

    def shards_are_whole(self) -> bool:
        summoned = self._handle._training_state == HandleTrainingState.SUMMON_FULL_PARAMS
        return summoned or not self._handle.uses_sharded_strategy

    def shows_flat_gradients(self) -> bool:
        return self._handle.uses_sharded_strategy and self._handle._training_state == HandleTrainingState.IDLE


def _show_shards(state: Any, handle: Any) -> None:
    if handle is not None:
        runtime._reshard(state, handle, free_unsharded_flat_param=False)


def is_freed(tensor: Tensor) -> bool:
    """Whether this is a whole weight, or a view of one, whose memory FSDP has taken back."""
    shares = tensor._base is not None or type(tensor) is nn.Parameter
    if not shares or type(tensor) not in (Tensor, nn.Parameter) or not torch._C._has_storage(tensor):
        return False
    return tensor.numel() > 0 and tensor.untyped_storage().size() == 0


# Where FSDP2 differs between the releases of torch


def refuse_integer_parameters(parameters: Mapping[str, nn.Parameter]) -> None:
    """Refuse what an older FSDP2 cannot shard, since it first makes each shard trainable. Scalars stay whole."""
    if release() >= (2, 12):
        return
    for name, parameter in parameters.items():
        if parameter.ndim and not (parameter.is_floating_point() or parameter.is_complex()):
            raise ConfigurationError(
                f"Before torch 2.12, FSDP2 cannot shard {name}, which is {parameter.dtype}. Make it a buffer, upgrade "
                "torch, or use DDP."
            )


def _parameter_groups(state: Any) -> list[Any]:
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    return [] if state._fsdp_param_group is None else [state._fsdp_param_group]


def _reduce_unused_parameters(state: Any) -> None:
    """Have a unit reduce zeros for the parameters that this rank's pass left out."""
    module = state._modules[0]
    if hasattr(module, "set_reduce_scatter_unused_params"):
        module.set_reduce_scatter_unused_params(True, recurse=False)
        return
    for group in _parameter_groups(state):
        _add_zeros_before_reducing(group)


def _add_zeros_before_reducing(group: Any) -> None:
    post_backward = group.post_backward

    def with_zeros(*arguments: Any) -> None:
        if group.reduce_grads:
            for member in group.fsdp_params:
                whole = getattr(member, "_unsharded_param", None)
                if whole is None or not whole.requires_grad:
                    continue
                if whole.grad is None and member.unsharded_accumulated_grad is None:
                    whole.grad = torch.zeros_like(whole)
        post_backward(*arguments)

    group.post_backward = with_zeros


def _end_unfinished_units(root: Any) -> None:
    """End the forward pass of units of several modules, which otherwise wait for the last of those to run."""
    if hasattr(root, "_force_complete_incomplete_states"):
        root._force_complete_incomplete_states(None)
        return
    for state in reversed(root._state_ctx.all_states):
        if state is not root and state._modules_to_run_forward:
            state._post_forward(None, None, None)
            state._modules_to_run_forward.clear()


def start_gradient(shard: torch.Tensor, *_: Any) -> None:
    """Give a shard of FSDP2 a gradient of zeros, before autograd adds to it on some ranks only.

    Older releases gather a first gradient whose rows do not divide among the ranks. Adding to zeros is local.
    """
    if shard.grad is None:
        shard.grad = torch.zeros_like(shard)
