"""ZeRO-3 gathers a weight while its module runs forward, and again when the gradient of the module's output arrives.

A script may need it at other times: in `loss_fn`, in another method than `forward`, behind an output that ZeRO-3
cannot see into, or in a second derivative. Such a weight is gathered here, and stays whole until the step.

Private: all that this module takes from DeepSpeed.
"""

import numbers
import sys
from collections import deque
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

import torch
from deepspeed.runtime.zero import parameter_offload
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from deepspeed.runtime.zero.partitioned_param_coordinator import iter_params
from deepspeed.utils import z3_leaf_module
from torch import nn
from torch.overrides import TorchFunctionMode

from disttrain.backends.zero.edits import FIX
from disttrain.errors import ConfigurationError

# Stands among the modules that are using a parameter. ZeRO-3 frees it when there are none, and at the step.
_US = -1
# What a freed parameter still knows.
_DESCRIPTIONS = {"dtype", "device", "requires_grad", "is_leaf", "grad", "grad_fn", "layout", "is_cuda", "_version"}
# These only pass on another's call. DeepSpeed puts a function of its own in the place of torch's `linear`.
_RELAYS = (
    "torch.",
    "disttrain.backends.zero.watched",
    "disttrain.runtime.placement",
    "deepspeed.runtime.zero.linear",
    "disttrain.losses.tracing",
)


class ZeroGathering:
    def __init__(self, offload: Any, compiled: bool) -> None:
        self.in_our_backward = False
        self._offload, self._compiled = offload, compiled
        self._fetched: set[int] = set()
        # The latest model_fns, each with its grad mode and whether it reads weights outside their modules.
        self._seen: deque[tuple[Any, bool, bool]] = deque(maxlen=16)
        # The weights that the trainer's loss has read, in an order that all ranks share.
        self._read_by_loss: dict[Any, None] = {}
        self._fetch = offload.pre_sub_module_backward_function
        self._release = offload.post_sub_module_backward_function
        offload.pre_sub_module_backward_function = self._before_backward_of
        offload.post_sub_module_backward_function = self._after_backward_of
        theirs = {handle.id for handle in offload.forward_hooks}
        for module in offload.module.modules():
            for key in theirs.intersection(module._forward_hooks):
                module._forward_hooks[key] = self._seeing_any_output(module._forward_hooks[key])
            if module._parameters and _refuse_loading not in (
                h.hook for h in module._load_state_dict_pre_hooks.values()
            ):
                module.register_load_state_dict_pre_hook(_refuse_loading)

    @torch.no_grad()
    def keep_whole(self, parameters: Iterable[Any]) -> None:
        for parameter in parameters:
            if parameter.ds_status == ZeroParamStatus.INFLIGHT:
                self._offload.module.ds_inflight_param_registry.pop(parameter).wait()
            elif parameter.ds_status == ZeroParamStatus.NOT_AVAILABLE:
                parameter.all_gather()
            parameter.ds_active_sub_modules.add(_US)

    def let_go(self) -> None:
        """For a window that ends without a step."""
        for parameter in iter_params(self._offload.module, recurse=True):
            parameter.ds_active_sub_modules.discard(_US)

    def _keep_module_whole(self, module: nn.Module) -> None:
        self.keep_whole(iter_params(module, recurse=z3_leaf_module(module)))

    def _seeing_any_output(self, hook: Callable[..., None]) -> Callable[..., None]:
        @torch.compiler.disable
        def after_forward(module: nn.Module, inputs: Any, output: Any) -> None:
            if torch.is_grad_enabled() and _hides_tensors(output):
                self._keep_module_whole(module)
            # DeepSpeed's hook takes any other object for one that has a __dict__.
            readable = isinstance(output, (tuple, list, dict)) or hasattr(output, "__dict__")
            hook(module, inputs, output if readable else (output,))

        return after_forward

    def _before_backward_of(self, module: Any) -> None:
        if self.in_our_backward:
            self._fetched.add(module.ds_id)
            self._fetch(module)
        else:
            # torch.autograd.grad uses up the one call that the module gets, and the real pass is still to come.
            self._keep_module_whole(module)

    def _after_backward_of(self, module: Any) -> None:
        # DeepSpeed fails on releasing a module that it has not fetched.
        if module.ds_id in self._fetched:
            self._fetched.remove(module.ds_id)
            self._release(module)

    def end_backward(self) -> None:
        self.in_our_backward = False
        self._fetched.clear()

    def call_loss(self, loss_fn: Callable[[Any, Any], Any], y_pred: Any, y: Any) -> Any:
        with _GatherOnRead(self) as watcher:
            loss = loss_fn(y_pred, y)
        self._read_by_loss |= watcher.gathered
        return loss

    def gather_for_metrics(self) -> None:
        """A metric may compute the same loss. It cannot gather, since it skips the ranks that have a filler."""
        self.keep_whole(self._read_by_loss)

    def call_model(self, model_fn: Callable[[Any, Any], Any], model: nn.Module, x: Any) -> Any:
        """Looking at every operation is slow, so after its first call that is done only if `model_fn` needs it."""
        training, key = torch.is_grad_enabled(), getattr(model_fn, "stands_for", model_fn)
        reads = next((reads for seen, mode, reads in self._seen if seen is key and mode == training), None)
        if self._compiled or reads is False:
            return model_fn(model, x)
        with _GatherOnRead(self) as watcher:
            output = model_fn(model, x)
        if reads is None:
            self._seen.append((key, training, bool(watcher.gathered)))
        return output


class _OnRead(TorchFunctionMode):
    """Sees each use of a weight while its module is not running."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for argument in (*args, *kwargs.values()):
            for item in argument if isinstance(argument, (tuple, list)) else (argument,):
                if isinstance(item, nn.Parameter) and hasattr(item, "ds_status"):
                    self._notice(item, function)
        return function(*args, **kwargs)

    def _notice(self, parameter: Any, function: Any) -> None:
        if parameter.ds_active_sub_modules - {_US} or _is_external(parameter) or _is_deepspeed(sys._getframe(2)):
            return
        if getattr(getattr(function, "__self__", None), "__name__", None) not in _DESCRIPTIONS:
            self._read(parameter)

    def _read(self, parameter: Any) -> None:
        raise NotImplementedError


class _GatherOnRead(_OnRead):
    def __init__(self, gathering: ZeroGathering) -> None:
        super().__init__()
        self._gathering = gathering
        self.gathered: dict[Any, None] = {}

    def _read(self, parameter: Any) -> None:
        self.gathered[parameter] = None
        self._gathering.keep_whole([parameter])


class RefusingFreedWeights(_OnRead):
    def _read(self, parameter: Any) -> None:
        if parameter.ds_status == ZeroParamStatus.NOT_AVAILABLE:
            raise ConfigurationError(
                "A metric reads a weight that ZeRO-3 has freed, and would take it for empty. Compute that term in the "
                "evaluator's model_fn, or from trainer.weights in a handler."
            )


def _is_external(parameter: Any) -> bool:
    """Whether ZeRO-3 saw the running module read this parameter of another, and gathers it for both."""
    running = parameter_offload.FWD_MODULE_STACK[-1]
    return parameter.ds_status == ZeroParamStatus.AVAILABLE and id(parameter) in running._external_params


def _is_deepspeed(frame: FrameType | None) -> bool:
    """Whether the nearest caller outside torch is DeepSpeed or this package, which handle freed parameters."""
    while frame is not None:
        package = frame.f_globals.get("__name__", "")
        if not package.startswith(_RELAYS):
            return package.startswith(("deepspeed.", "disttrain.backends.", "disttrain.models."))
        frame = frame.f_back
    return False


def _hides_tensors(output: Any) -> bool:
    if isinstance(output, (tuple, list, dict)):
        return any(map(_hides_tensors, output.values() if isinstance(output, dict) else output))
    return not isinstance(output, (torch.Tensor, numbers.Number, str))


def _refuse_loading(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for name, parameter in module.named_parameters(recurse=False):
        if prefix + name in state and getattr(parameter, "ds_status", None) == ZeroParamStatus.NOT_AVAILABLE:
            raise ConfigurationError(f"load_state_dict cannot write {prefix}{name}, which ZeRO-3 has sharded. {FIX}")
