"""The speed of a run: samples, tokens and FLOPs per second, padding, waiting, and peak memory.

Each rank adds up its own work, and one gather per summary combines the ranks. A figure that cannot be measured is
NaN on its rank, and is left out of the logs.
"""

import math
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import psutil
import torch
from torch import Tensor, nn
from torch.utils import flop_counter

from disttrain import nested
from disttrain.compat import torch_versions
from disttrain.compat.torch_internals import TorchDispatchMode
from disttrain.data import MicroBatch
from disttrain.data.sizes import first_shape
from disttrain.errors import DisttrainError
from disttrain.events import Events, EventSpec, InnerEvents, Priority
from disttrain.logs import tags
from disttrain.runtime import comm, messages
from disttrain.runtime.devices import peak_flops_of
from disttrain.supervised import Trainer

T = TypeVar("T")

aten = torch.ops.aten
# torch's counter knows attention's kernels for GPUs only. Those for the CPU begin with the same arguments.
_COUNTED_AS = {
    aten._scaled_dot_product_flash_attention_for_cpu: aten._scaled_dot_product_flash_attention,
    aten._scaled_dot_product_flash_attention_for_cpu_backward: aten._scaled_dot_product_flash_attention_backward,
}


@dataclass
class _Work:
    """One rank's figures since the last summary."""

    updates: float = 0
    # These two are those of all ranks.
    samples: float = 0
    targets: float = 0
    seconds: float = 0
    data_wait_seconds: float = 0
    # For data that lies on the device already, these two are tensors until the summary reads them.
    tokens: Any = 0
    real_positions: Any = 0
    padded_positions: float = 0
    # The size of all inputs, and the size and the cost of those whose FLOPs were counted.
    elements: float = 0
    counted_elements: float = 0
    counted_flops: float = 0
    # The rest is filled in at the summary. The last two are of the latest update alone.
    peak_flops: float = math.nan
    peak_memory: float = math.nan
    compute_seconds: float = math.nan
    window_wait_seconds: float = math.nan


class SpeedMonitor:
    """Adds up a trainer's updates until `summary`. `peak_flops` is one device's, if the user has given it."""

    def __init__(self, trainer: Trainer, peak_flops: float | None) -> None:
        self._trainer, backend = trainer, trainer.backend
        self._flops, self._memory, self._timing = map(BestEffort, ("FLOPs", "its memory", "its waiting"))
        self._tokens, self._padding = BestEffort("the tokens"), BestEffort("the padding")
        self._peak_flops = peak_flops or self._flops.call(None, peak_flops_of, backend.device, backend.precision)
        self._work, self._began, self._is_first_update = _Work(), time.perf_counter(), True
        # These cost time, so they exist only in an update that ends with a summary.
        self._counter: FlopCounter | None = None
        self._timer: _ComputeTimer | None = None
        self._hooks = ExitStack()

    def start_run(self) -> None:
        self._is_first_update = True
        self._trainer.resources.callback(self.remove_hooks)

    def remove_hooks(self) -> None:
        self._hooks.close()
        self._counter = self._timer = None

    def begin_update(self, has_summary: bool) -> None:
        self._began = time.perf_counter()
        self.remove_hooks()
        if has_summary and self._peak_flops is not None:
            self._flops.call(None, self._count_flops)
        # A run's first update starts workers, compiles and checks, so its waits say nothing.
        if has_summary and comm.world.size > 1 and not self._is_first_update:
            self._timer = _ComputeTimer(self._trainer, self._timing, self._hooks.enter_context(ExitStack()))
        self._is_first_update = False

    def _count_flops(self) -> None:
        torch_versions.require_countable()
        counter = self._counter = FlopCounter(self._flops)

        def count(trainer: Trainer, is_backward: bool) -> None:
            trainer.step.phase.enter_context(counter.counting(is_backward))

        for event in (InnerEvents.FORWARD_STARTED, InnerEvents.LOSS_STARTED, InnerEvents.BACKWARD_STARTED):
            last, is_backward = event(priority=Priority.LAST), event is InnerEvents.BACKWARD_STARTED
            self._hooks.enter_context(self._trainer.add_event_handler(last, count, is_backward))

    def end_update(self) -> None:
        work, state, window = self._work, self._trainer.state, self._trainer.window
        work.updates += 1
        work.samples += state.samples
        work.targets += state.targets
        # The clock runs from the request for data to the step, so that evaluations and checkpoints do not count.
        work.seconds += state.data_seconds + time.perf_counter() - self._began
        # A rank that waits for another's handlers does not wait for data.
        work.data_wait_seconds += state.data_seconds - window.waited_seconds
        for micro in window.local_batches:
            if self._counter is not None:
                work.counted_elements += _elements_in(micro.x)
            if not micro.is_filler:
                work.tokens += self._tokens.call(math.nan, _tokens_in, micro.x)
                real, padded = self._padding.call((0, math.nan), _positions_in, micro)
                work.real_positions += real
                work.padded_positions += padded
                if self._peak_flops is not None:
                    work.elements += _elements_in(micro.x)
        if self._counter is not None:
            work.counted_flops += self._counter.flops

    def summary(self) -> dict[str, float]:
        """Return the scalars of the updates since the last call. All ranks call this."""
        own, self._work = self._work, _Work()
        own.peak_flops = self._peak_flops or math.nan
        own.peak_memory = self._memory.call(math.nan, peak_memory, self._trainer.backend.device)
        if self._timer is not None:
            own.compute_seconds, own.window_wait_seconds = self._timer.seconds(), self._trainer.window.waited_seconds
        rows = np.array(comm.gather_objects("log the speed", list(map(float, vars(own).values()))))
        # NumPy's sum and maximum both pass a NaN on.
        total, most = _Work(*rows.sum(0).tolist()), _Work(*rows.max(0).tolist())

        scalars = {tags.PEAK_MEMORY: most.peak_memory / 2**20}
        if own.updates:
            scalars[tags.SAMPLES_PER_SECOND] = own.samples / most.seconds
            scalars[tags.TARGETS_PER_SECOND] = own.targets / most.seconds
            scalars[tags.DATA_WAIT_SECONDS] = most.data_wait_seconds / own.updates
            scalars[tags.UPDATE_SECONDS] = most.seconds / own.updates
        if total.tokens:
            scalars[tags.TOKENS_PER_SECOND] = total.tokens / most.seconds
        if total.counted_elements and not math.isnan(total.peak_flops):
            # Counting is slow, so the updates in between are taken to cost the same per element of their input.
            rate = total.counted_flops * total.elements / total.counted_elements / most.seconds
            scalars[tags.TFLOPS_PER_DEVICE] = rate / comm.world.size / 1e12
            scalars[tags.FLOPS_UTILISATION] = rate / total.peak_flops
        if total.padded_positions:
            scalars[tags.PADDING_SHARE] = 1 - total.real_positions / total.padded_positions
        if not math.isnan(most.compute_seconds):
            # A rank waits for the last one to have its batches, and then for the slowest one to compute.
            ranks = [_Work(*row) for row in rows.tolist()]
            waits = [rank.window_wait_seconds + most.compute_seconds - rank.compute_seconds for rank in ranks]
            scalars[tags.RANK_WAIT_SECONDS] = max(waits) - min(rank.window_wait_seconds for rank in ranks)
            scalars[tags.SLOWEST_RANK] = waits.index(min(waits))
        return {tag: value for tag, value in scalars.items() if not math.isnan(value)}


class BestEffort:
    """Takes one kind of measurement, which must not communicate. A failure gives a fallback, and is reported once."""

    def __init__(self, subject: str) -> None:
        self._subject = subject
        self._has_failed = False

    def call(self, fallback: T, measure: Callable[..., T], *arguments: Any) -> T:
        try:
            return measure(*arguments)
        except Exception as error:  # Formulas and drivers fail in ways that we cannot list.
            if not self._has_failed:
                # No Python warning, since a filter could turn that into an error on this rank alone.
                reason = str(error) if isinstance(error, DisttrainError) else repr(error)
                messages.logger.warning(
                    "rank %d cannot measure %s, so the logs leave that out: %s", comm.world.rank, self._subject, reason
                )
            self._has_failed = True
            return fallback


class _ComputeTimer:
    """Times what this rank computes by itself in one update. It stops, and closes `hooks`, at GRADIENTS_COMPUTED.

    Where each rank has the whole weights, it times each micro-batch up to its last gradient. A sharded model makes the
    ranks meet between its layers, so there it times only the innermost modules, and a loss that is such a module.
    The differences between the ranks are therefore a lower bound on their waits.
    """

    def __init__(self, trainer: Trainer, timing: BestEffort, hooks: ExitStack) -> None:
        backend, step = trainer.backend, trainer.step
        self._device, self._timing = backend.device, timing
        # The start and the end of each timed span: seconds on the host, or events on a device.
        self._spans: list[list[Any]] = []

        def on(event: EventSpec, handler: Callable[[], object]) -> None:
            hooks.enter_context(trainer.add_event_handler(event, handler))

        def stop() -> None:
            hooks.close()

        self._start_span()
        on(InnerEvents.BACKWARD_STARTED, lambda: step.phase.callback(self._start_span))
        on(Events.GRADIENTS_COMPUTED(priority=Priority.FIRST), stop)
        if backend.whole_weights:
            hooks.enter_context(backend.observing_gradients(self._extend_span))
        else:
            on(InnerEvents.FORWARD_STARTED, self._extend_span)
            # These hooks come after the backend's own, which gather the weights.
            for module in filter(_is_innermost, [*backend.info.modules.values(), trainer.loss_fn]):
                hooks.enter_context(module.register_forward_pre_hook(self._start_span))
                hooks.enter_context(module.register_forward_hook(self._extend_span))

    def _start_span(self, *_: object) -> None:
        if not torch.compiler.is_compiling():
            self._spans.append([self._now()] * 2)

    def _extend_span(self, *_: object) -> None:
        if not torch.compiler.is_compiling():
            self._spans[-1][1] = self._now()

    def _now(self) -> Any:
        """The host runs ahead of a device, so there the device notes the time."""
        if self._device.type == "cpu":
            return time.perf_counter()
        return self._timing.call(math.nan, _recorded_event, self._device)

    def seconds(self) -> float:
        """Call this after the update, when the device has passed every event."""
        return sum(self._timing.call(math.nan, _seconds_between, *span) for span in self._spans)


def _is_innermost(module: Any) -> bool:
    takes_hooks = isinstance(module, nn.Module) and not isinstance(module, torch.jit.ScriptModule)
    return takes_hooks and next(module.children(), None) is None


def _recorded_event(device: torch.device) -> Any:
    event = torch.Event(device, enable_timing=True)
    event.record()
    return event


def _seconds_between(start: Any, end: Any) -> float:
    return float(end - start if isinstance(start, float) else start.elapsed_time(end) / 1000)


class FlopCounter(TorchDispatchMode):
    """Counts FLOPs by the formulas of torch's FlopCounterMode.

    That mode itself would count recomputation, put hooks on all modules, and keep compiled code from running.
    """

    supports_higher_order_operators = True

    def __init__(self, counting: BestEffort) -> None:
        super().__init__()
        # NaN once an operation could not be counted.
        self.flops = 0.0
        self._counting = counting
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
            self.flops += self._counting.call(math.nan, _flops_of, function, args, kwargs or {}, result)
        return result


def _flops_of(function: Any, args: Any, kwargs: dict[str, Any], result: Any) -> float:
    kind: Any = getattr(function, "overloadpacket", None)
    if (formula := flop_counter.flop_registry.get(_COUNTED_AS.get(kind, kind))) is None:
        return _grouped_product(*args[:2]) if kind is aten._grouped_mm else 0
    if "_scaled_dot_product" in kind.__name__:
        start = 1 if kind.__name__.endswith("_backward") else 0  # The output's gradient comes first.
        query, *shared = args[start : start + 3]
        args = (*args[: start + 1], *(torch_versions.with_all_heads(query, x) for x in shared), *args[start + 3 :])
    return float(formula(*args, **kwargs, out_val=result))


def _grouped_product(left: Tensor, right: Tensor) -> int:
    """Count a mixture of experts' product. An operand of two dimensions is split among the groups, so counts once."""
    groups = left.shape[0] if left.ndim == right.ndim == 3 else 1
    return 2 * groups * left.shape[-2] * left.shape[-1] * right.shape[-1]


def _tokens_in(x: Any) -> Any:
    """Count an input's tokens, less the padding that a mask shows. An input that is not text has none."""
    if isinstance(x, Tensor):
        return x.numel() if x.ndim == 2 and x.dtype in (torch.int64, torch.int32) else 0
    if not isinstance(x, Mapping) or not isinstance(tokens := x.get("input_ids"), Tensor):
        return 0
    mask = x.get("attention_mask")
    return mask.count_nonzero() if isinstance(mask, Tensor) and mask.shape == tokens.shape else tokens.numel()


def _positions_in(micro: MicroBatch) -> tuple[Any, float]:
    """Count a batch's positions without and with padding. Both are zero if nothing shows the padding."""
    mask = micro.x.get("attention_mask") if isinstance(micro.x, Mapping) else None
    if isinstance(mask, Tensor) and mask.ndim == 2:
        return mask.count_nonzero(), mask.numel()
    origin = micro.origin
    if origin is not None and origin.shape and (shape := first_shape(micro.batch)):
        is_stacked = len(shape) == len(origin.shape) + 1 and origin.samples in shape[:2]
        if is_stacked and origin.elements <= math.prod(shape):
            return origin.elements, math.prod(shape)
    if micro.lengths:
        return sum(micro.lengths), len(micro.lengths) * max(micro.lengths)
    return 0, 0


def _elements_in(x: Any) -> int:
    return max(1, sum(tensor.numel() for tensor in nested.tensors(x)))


def peak_memory(device: torch.device) -> int:
    """Return the most bytes that tensors have taken on an accelerator, or else the process's peak resident size."""
    if device.type not in ("cpu", "mps"):
        return torch.accelerator.max_memory_allocated(device)
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
