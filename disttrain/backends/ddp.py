"""A whole model on every rank: in one process, for evaluation, and under DistributedDataParallel."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import DistributedDataParallelKwargs, DynamoBackend
from torch import Tensor, nn

from disttrain.backends import masters, torch_compat
from disttrain.backends.model import DistributedModel, ModelFn
from disttrain.backends.model_info import ModelInfo
from disttrain.backends.optimizers import trainers_optimizers
from disttrain.backends.precision import AutocastForward
from disttrain.compat.torch_internals import uncompiled
from disttrain.errors import ConfigurationError
from disttrain.runtime import comm

_DECIDED_HERE = ("find_unused_parameters", "static_graph", "broadcast_buffers", "forward_sync_buffers")


class Replicated(DistributedModel):
    """A whole copy of the model on each rank. It reduces no gradients."""

    name = "single process"
    whole_weights = True

    def __init__(self, accelerator: Accelerator, info: ModelInfo) -> None:
        super().__init__(accelerator, info)
        self._reserve(self.device)
        self.module = self.model.to(self.device)
        self._start_from_first_rank()
        self._callable: Any = self.model
        dynamo = accelerator.state.dynamo_plugin
        self.compiles = dynamo.backend != DynamoBackend.NO
        if self.compiles:
            self._callable = torch.compile(self.model, **dynamo.to_kwargs())
        self._locate_shards()
        self._note_placement()

    def _call(self, model_fn: ModelFn, x: Any) -> Any:
        return model_fn(self._callable, x)

    @contextmanager
    def observing_gradients(self, observer: Callable[[Tensor | None], None]) -> Iterator[None]:
        if not self.usage.watching:
            self.usage.watch(self.parameters)
        with super().observing_gradients(observer):
            yield

    def _follow_freezing(self) -> None:
        if self.usage.watching:
            self.usage.watch(self.parameters)

    def keep_masters(self) -> None:
        if self.wants_masters and masters.lacking(self.model):
            masters.note_types(self.model)
            masters.widen(self.model.modules(), list(trainers_optimizers))
            self._follow_types()

    def drop_masters(self, checkpoint: object) -> None:
        self.wants_masters = False
        masters.narrow(self.info)
        self._follow_types()
        comm.announce(
            f"{checkpoint} was trained without master weights, so the run goes on in 16 bits, which loses small "
            "steps; a new run from its weights gets them"
        )

    def _follow_types(self) -> None:
        self._choose_precision()
        vars(self).pop("loss_scale", None)
        self.info.buffer_table.adopt()
        AutocastForward.install(uncompiled(self.model), self.low_dtype if self.has_masters else None, self.device)
        self._follow_freezing()


class _Shell(nn.Module):
    """Sits between DDP and the model, so that `model_fn` gets the user's model with all its methods."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.work: Callable[[], Any] = tuple

    def forward(self, _: None) -> Any:
        return self.work()

    def modules(self, *args: Any, **kwargs: Any) -> Iterator[nn.Module]:
        """Hide each `SyncBatchNorm`, which DDP refuses on the CPU. The trainer synchronises those by itself."""
        return (module for module in super().modules(*args, **kwargs) if not isinstance(module, nn.SyncBatchNorm))


class DataParallel(Replicated):
    """DDP that copes with unused parameters without `find_unused_parameters`.

    That option walks the graph at every step and breaks reentrant checkpointing. Instead, a second,
    empty backward pass reports whichever parameters the real one left out.
    """

    name = "DDP"

    def __init__(self, accelerator: Accelerator, info: ModelInfo) -> None:
        if info.sparse and accelerator.device.type != "cpu":
            raise ConfigurationError(
                f"DDP on GPUs cannot reduce the sparse gradient of {min(info.sparse)}. Set sparse=False."
            )
        super().__init__(accelerator, info)
        self._wrap()

    def _follow_freezing(self) -> None:
        # DDP reduces only what was trainable when it was built.
        self._wrap()

    def _wrap(self) -> None:
        handler = self.accelerator.ddp_handler or DistributedDataParallelKwargs()
        settings = {key: value for key, value in handler.to_kwargs().items() if key not in _DECIDED_HERE}
        self._shell = _Shell(self.model)
        # DDP is built here, since accelerator.prepare would also compile the shell and put it under a second autocast.
        # Buffers are copied once per update, after the step.
        self.module = nn.parallel.DistributedDataParallel(
            self._shell, init_sync=False, **torch_compat.NO_BUFFER_SYNC, **settings
        )
        handler.register_comm_hook(self.module)
        self.parameters = self.info.parameters()
        # DDP lays out its buckets by its first backward pass, and their layout decides the rounding.
        # A fixed first pass gives a resumed run the buckets of an unbroken one.
        with torch.enable_grad():
            self.clear_gradients()
            self._through_ddp(lambda: self._zero_from(self.trainable_names())).backward()
        self.clear_gradients()
        self.usage.watch(self.parameters, like_ddp=True)

    def _through_ddp(self, work: Callable[[], Any]) -> Any:
        self._shell.work = work
        try:
            return self.module(None)
        finally:
            self._shell.work = tuple

    def _call(self, model_fn: ModelFn, x: Any) -> Any:
        if not torch.is_grad_enabled():
            return model_fn(self._callable, x)
        return self._through_ddp(lambda: model_fn(self._callable, x))

    def backward(self, loss: Tensor, weight: float) -> None:
        super().backward(loss, weight)
        if torch_compat.ddp_reduces_this_pass(self.module):
            visited = set(self.usage.visited)
            if missing := [name for name in self.trainable_names() if name not in visited]:
                used = self.usage.used.copy()
                self._zero_from(missing).backward()
                self.usage.used = used

    def _zero_from(self, names: Iterable[str]) -> Tensor:
        """A loss whose gradient is zero for the named parameters, sparse where DDP expects that."""
        total = torch.zeros((), device=self.device)
        for name in names:
            parameter: Tensor = self.parameters[name]
            if name in self.info.sparse:
                first_row = torch.zeros(1, dtype=torch.long, device=self.device)
                parameter = nn.functional.embedding(first_row, parameter, sparse=True)
            total = total + parameter.sum().real * 0
        return total
