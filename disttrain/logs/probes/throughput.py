"""Tokens per second, and model FLOPs utilisation."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils import flop_counter
from torch.utils._python_dispatch import TorchDispatchMode  # Private: there is no public path to this base class.

from disttrain import nested
from disttrain.data import Window
from disttrain.logs import tags
from disttrain.logs.probes.attempts import Attempts
from disttrain.runtime import comm, torch_compat

aten = torch.ops.aten
# torch's counter knows attention's kernels for GPUs only. Those for the CPU begin with the same arguments.
_COUNTED_AS = {
    aten._scaled_dot_product_flash_attention_for_cpu: aten._scaled_dot_product_flash_attention,
    aten._scaled_dot_product_flash_attention_for_cpu_backward: aten._scaled_dot_product_flash_attention_backward,
}


class FlopCounter(TorchDispatchMode):
    """Counts by the formulas of torch's FlopCounterMode.

    That mode itself would count recomputation, put hooks on all modules, and keep compiled code from running.
    """

    supports_higher_order_operators = True

    def __init__(self, attempts: Attempts) -> None:
        super().__init__()
        # NaN once an operation could not be counted.
        self.flops = 0.0
        self._attempts = attempts
        self._in_backward = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @contextmanager
    def counting(self, is_backward: bool) -> Iterator[None]:
        self._in_backward = is_backward
        with self:
            yield

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        # In a backward pass, gradients are enabled while checkpointing repeats a forward pass.
        if not (self._in_backward and torch.is_grad_enabled()):
            self.flops += self._attempts.take(math.nan, _flops_of, function, args, kwargs or {}, result)
        return result


def _flops_of(function: Any, args: Any, kwargs: dict[str, Any], result: Any) -> float:
    kind: Any = getattr(function, "overloadpacket", None)
    if (formula := flop_counter.flop_registry.get(_COUNTED_AS.get(kind, kind))) is None:
        return _grouped_product(*args[:2]) if kind is aten._grouped_mm else 0
    if "_scaled_dot_product" in kind.__name__:
        start = 1 if kind.__name__.endswith("_backward") else 0  # The output's gradient comes first.
        query, *shared = args[start : start + 3]
        args = (*args[: start + 1], *(torch_compat.with_all_heads(query, x) for x in shared), *args[start + 3 :])
    return float(formula(*args, **kwargs, out_val=result))


def _grouped_product(left: Tensor, right: Tensor) -> int:
    """A mixture of experts' product. A side of two dimensions is cut into the groups, so it counts once."""
    groups = left.shape[0] if left.ndim == right.ndim == 3 else 1
    return 2 * groups * left.shape[-2] * left.shape[-1] * right.shape[-1]


class Throughput:
    """Adds up this rank's work between two summaries. `peak_flops` is one device's, if it is known."""

    def __init__(self, peak_flops: float | None) -> None:
        self.peak_flops = peak_flops
        self._attempts = Attempts("the tokens")
        self.reset()

    def reset(self) -> None:
        # A tensor, for data that lies on the device already, until the summary reads it.
        self._tokens: Any = 0
        self._elements = self._counted_elements = 0
        self._counted_flops = 0.0

    def add(self, window: Window, counter: FlopCounter | None) -> None:
        inputs = [micro.x for micro in window.local_batches if not micro.is_filler]
        self._tokens += sum(self._attempts.take(math.nan, tokens_in, x) for x in inputs)
        if self.peak_flops is not None:
            self._elements += _elements_in(inputs)
        if counter is not None:
            self._counted_flops += counter.flops
            self._counted_elements += _elements_in([micro.x for micro in window.local_batches])

    def scalars(self, seconds: float) -> dict[str, float]:
        """All ranks call this."""
        # The ranks may have different devices. NaN stands for one whose peak is not known.
        local = [
            float(self._tokens),
            self._elements,
            self._counted_elements,
            self._counted_flops,
            self.peak_flops or math.nan,
        ]
        tokens, elements, counted_elements, counted_flops, peak = comm.merge("log the throughput", local, [sum] * 5)
        scalars = {tags.TOKENS_PER_SECOND: tokens / seconds} if tokens > 0 else {}
        if counted_elements and not math.isnan(peak + counted_flops):
            # Counting is slow, so the updates in between are taken to cost the same per element of their input.
            rate = counted_flops * elements / counted_elements / seconds
            scalars |= {tags.TFLOPS_PER_DEVICE: rate / comm.world.size / 1e12, tags.FLOPS_UTILISATION: rate / peak}
        return scalars


def tokens_in(x: Any) -> Any:
    """An input's tokens without padding, where a mask shows that. 0 for an input that is no text."""
    if isinstance(x, Tensor):
        return x.numel() if x.ndim == 2 and x.dtype in (torch.int64, torch.int32) else 0
    if not isinstance(x, Mapping) or not isinstance(tokens := x.get("input_ids"), Tensor):
        return 0
    mask = x.get("attention_mask")
    return mask.count_nonzero() if isinstance(mask, Tensor) and mask.shape == tokens.shape else tokens.numel()


def _elements_in(inputs: list[Any]) -> int:
    return sum(max(1, sum(tensor.numel() for tensor in nested.tensors(x))) for x in inputs)
