"""Gathers ZeRO-3's weights wherever a pass needs them.

ZeRO-3 gathers a weight while its module runs forward, and again when the gradient of the module's output arrives. A
script may need it at other times: in `loss_fn`, in another method than `forward`, behind an output that ZeRO-3 cannot
see into, or in a second derivative. Such a weight is gathered here, and stays whole until the step.
"""

import numbers
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from disttrain.backends.model import LossFn, ModelFn
from disttrain.backends.zero import compat
from disttrain.errors import ConfigurationError
from disttrain.runtime import backend_code

# What a freed parameter still knows.
_DESCRIPTIONS = {"dtype", "device", "requires_grad", "is_leaf", "grad", "grad_fn", "layout", "is_cuda", "_version"}
_ENCODER_ARGUMENTS = ("src", "mask", "src_key_padding_mask")


class _FirstCall(NamedTuple):
    model_fn: ModelFn
    had_gradients: bool
    # Whether it read weights outside their modules.
    read_weights: bool


class ZeroGathering:
    """Sits in ZeRO-3's hooks. `on_call` is told of each module before its weights are gathered."""

    def __init__(self, partitions: compat.Partitions3, compiled: bool, on_call: Callable[[nn.Module], None]) -> None:
        self.in_our_backward = False
        self._partitions, self._compiled, self._on_call = partitions, compiled, on_call
        self._fetched: set[nn.Module] = set()
        self._first_calls: deque[_FirstCall] = deque(maxlen=16)
        # The weights that the trainer's loss has read, in an order that all ranks share.
        self._read_by_loss: dict[nn.Parameter, None] = {}
        partitions.mark_backend_code()
        partitions.hide_external_parameters()
        partitions.intercept_module_hooks(
            self._before_forward, self._after_forward, self._before_backward, self._after_backward
        )

    def _before_forward(self, fetch: compat.Method, module: nn.Module) -> None:
        self._on_call(module)
        fetch(module)

    def _after_forward(self, release: compat.Method, module: nn.Module, inputs: Any, output: Any) -> None:
        if torch.is_grad_enabled() and _hides_tensors(output):
            self._partitions.keep_whole(compat.parameters_gathered_with(module))
        # DeepSpeed's hook takes any other object for one that has a __dict__.
        readable = isinstance(output, (tuple, list, dict)) or hasattr(output, "__dict__")
        release(module, inputs, output if readable else (output,))

    def _before_backward(self, fetch: compat.Method, module: nn.Module) -> None:
        if self.in_our_backward:
            self._fetched.add(module)
            fetch(module)
        else:
            # torch.autograd.grad uses up the one call that the module gets, and the real pass is still to come.
            self._partitions.keep_whole(compat.parameters_gathered_with(module))

    def _after_backward(self, release: compat.Method, module: nn.Module) -> None:
        # DeepSpeed fails on releasing a module that it has not fetched.
        if module in self._fetched:
            self._fetched.remove(module)
            release(module)

    def end_backward(self) -> None:
        self.in_our_backward = False
        self._fetched.clear()

    def call_loss(self, loss_fn: LossFn, y_pred: Any, y: Any) -> Any:
        return self._gathering_into(self._read_by_loss, loss_fn, y_pred, y)

    def gather_for_metrics(self) -> None:
        """Gather what the loss reads. A metric may compute it too, but cannot gather, since fillers skip metrics."""
        self._partitions.keep_whole(self._read_by_loss)

    def call_model(self, model_fn: ModelFn, model: nn.Module, x: Any) -> Any:
        """Call `model_fn`. Watching every operation is slow, so later calls are watched only if the first needed it."""
        has_gradients, key = torch.is_grad_enabled(), getattr(model_fn, "stands_for", model_fn)
        first = next((c for c in self._first_calls if c.model_fn is key and c.had_gradients == has_gradients), None)
        if self._compiled or (first is not None and not first.read_weights):
            return model_fn(model, x)
        gathered: dict[nn.Parameter, None] = {}
        output = self._gathering_into(gathered, model_fn, model, x)
        if first is None:
            self._first_calls.append(_FirstCall(key, has_gradients, bool(gathered)))
        return output

    def _gathering_into(self, gathered: dict[nn.Parameter, None], function: Callable[..., Any], *args: Any) -> Any:
        def gather(parameter: nn.Parameter) -> None:
            gathered[parameter] = None
            self._partitions.keep_whole([parameter])

        with WeightReads(gather):
            return function(*args)


class WeightReads(TorchFunctionMode):
    """Calls `on_read` before the script uses a weight that ZeRO-3 has not gathered for a running module."""

    def __init__(self, on_read: Callable[[nn.Parameter], None]) -> None:
        super().__init__()
        self._on_read = on_read

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        attribute = getattr(getattr(function, "__self__", None), "__name__", None)
        if attribute in _DESCRIPTIONS or backend_code.is_running():
            return function(*args, **kwargs)
        for argument in (*args, *kwargs.values()):
            for item in argument if isinstance(argument, (tuple, list)) else (argument,):
                is_weight = isinstance(item, nn.Parameter) and compat.is_partitioned(item)
                if is_weight and not compat.is_gathered_for_a_module(item):
                    self._on_read(item)
        return function(*args, **kwargs)


def refuse_freed_weight(parameter: nn.Parameter) -> None:
    if compat.is_freed(parameter):
        raise ConfigurationError(
            "A metric reads a weight that ZeRO-3 has freed, and would take it for empty. Compute that term in the "
            "evaluator's model_fn, or from trainer.weights in a handler."
        )


def _hides_tensors(output: Any) -> bool:
    if isinstance(output, (tuple, list, dict)):
        return any(map(_hides_tensors, output.values() if isinstance(output, dict) else output))
    return not isinstance(output, (torch.Tensor, numbers.Number, str))


def delay_leaf_reductions(model: nn.Module) -> None:
    """ZeRO-3 reduces a leaf module's gradients when that of its input arrives, and without one before they exist."""
    for module in filter(compat.is_gathered_whole, model.modules()):
        if any(parameter.requires_grad for parameter in module.parameters()):
            module.register_forward_pre_hook(_with_a_gradient, prepend=True)


@torch.compiler.disable
def _with_a_gradient(module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
    floats = [item for item in inputs if isinstance(item, Tensor) and item.is_floating_point()]
    if not torch.is_grad_enabled() or any(item.requires_grad for item in floats):
        return None
    if not floats:
        raise ConfigurationError(
            f"{type(module).__name__} is a leaf module of ZeRO-3, which loses its gradients unless it is given a "
            "floating-point tensor by position. Call it so, or take it out of zero_optimization.leaf_module."
        )
    return tuple(item.detach().requires_grad_() if item is floats[0] else item for item in inputs)


class _WithoutNestedTensors:
    """Keeps a `TransformerEncoder` from evaluating padded batches as nested tensors, which ZeRO-3's hooks break.

    It gives the result of that path: zeros in place of the padding.
    """

    def __init__(self, encoder: nn.TransformerEncoder) -> None:
        self._padding: Tensor | None = None
        encoder.use_nested_tensor = False
        encoder.register_forward_pre_hook(self._note_padding, with_kwargs=True)
        encoder.layers[-1].register_forward_hook(self._zero_padding)

    def _note_padding(self, encoder: Any, args: Any, kwargs: dict[str, Any]) -> None:
        given = dict(zip(_ENCODER_ARGUMENTS, args, strict=False)) | kwargs
        source, mask, padding = map(given.get, _ENCODER_ARGUMENTS)
        self._padding = None
        # These are torch's conditions for the nested path.
        if encoder.layers[0].training or torch.is_grad_enabled() or torch.is_autocast_enabled():
            return
        if source is None or source.ndim != 3 or padding is None or mask is not None:
            return
        if torch.backends.mha.get_fastpath_enabled():
            is_padding = padding != 0
            self._padding = is_padding & (is_padding[:, 1:] >= is_padding[:, :-1]).all()

    def _zero_padding(self, layer: nn.Module, inputs: Any, output: Tensor) -> Tensor | None:
        padding, self._padding = self._padding, None
        return None if padding is None else output.masked_fill(padding.unsqueeze(-1), 0)


def keep_encoders_plain(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder) and module.use_nested_tensor:
            _WithoutNestedTensors(module)
