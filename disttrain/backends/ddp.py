"""DistributedDataParallel."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import DistributedDataParallelKwargs
from torch import Tensor, nn

from disttrain.backends import torch_compat
from disttrain.backends.model import ModelFn
from disttrain.backends.model_info import ModelInfo
from disttrain.backends.replicated import Replicated
from disttrain.errors import ConfigurationError
from disttrain.models.batch_norm import hidden_from_ddp

_DECIDED_HERE = ("find_unused_parameters", "static_graph", "broadcast_buffers", "forward_sync_buffers")


class _Shell(nn.Module):
    """Sits between DDP and the model, so that `model_fn` gets the user's model with all its methods."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.work: Callable[[], Any] = tuple

    def forward(self, _: None) -> Any:
        return self.work()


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
        with hidden_from_ddp(self.model):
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
        if self.module.require_backward_grad_sync:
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
