"""Models that are only run: a frozen teacher, the EMA's teacher, and the trained model inside `predict`.

They need no gradients, so no backend's wrapper either. All three are plain modules whose matrices are `LazyWeights`.
"""

import functools
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor, nn

from disttrain.backends import plain_model
from disttrain.backends.model import DistributedModel, ModelFn
from disttrain.backends.model_info import ModelInfo
from disttrain.backends.precision import run_in
from disttrain.backends.zero import compat as zero_compat
from disttrain.compat.torch_internals import uncompiled
from disttrain.models.stateful_layers import has_max_norm
from disttrain.models.tensors import copy_from_first_rank, reserve
from disttrain.runtime import comm
from disttrain.shards import Shard, copy_part, whole_shard
from disttrain.shards.lazy import LazyWeights, gather_flat
from disttrain.shards.routes import fill_buckets

# The elements of whole weights that travel in one collective.
_BUCKET = 2**22


def _lazy_weights(backend: DistributedModel, shard: bool, sources: Mapping[str, Shard] | None = None) -> LazyWeights:
    """With `shard`, the model's matrices, but for those that their layer writes to or flattens. Vectors stay whole."""
    metas = {}
    for name, shape in backend.info.shapes.items():
        layer = backend.info.owner(name)[0]
        must_be_whole = isinstance(layer, (nn.RNNBase, torch.jit.ScriptModule)) or has_max_norm(layer)
        if shard and len(shape) > 1 and all(shape) and not must_be_whole:
            metas[name] = torch.empty(shape, dtype=backend.master_dtype(name), device="meta")
    return LazyWeights(metas, backend.device, sources)


def _float32_buffers(backend: DistributedModel) -> dict[str, Tensor]:
    """The buffers that must be widened to fit the master weights. ZeRO casts running statistics to 16 bits."""
    buffers = backend.info.buffers() if backend.info.has_running_statistics else {}
    return {name: buffer.float() for name, buffer in buffers.items() if buffer.dtype == backend.low_dtype}


class ReadOnlyModel(DistributedModel):
    """A model that stays in eval mode. Its modules hold stand-ins for the weights in `lazy`."""

    runs_parts = True
    lazy: LazyWeights

    def _lock(self) -> None:
        self.module = self.model.eval()
        # A loss or a model that holds this one would put it back in training mode.
        self.model.train = functools.partial(_stay_in_eval_mode, self.model)  # type: ignore[method-assign]
        if self.lazy:
            self.model.register_forward_hook(_Freeing(self.lazy), always_call=True)

    def reshard(self) -> None:
        self.lazy.free()


class FrozenModel(ReadOnlyModel):
    """Has rank 0's weights. With `shard`, each rank keeps a part of the matrices."""

    name = "disttrain.frozen"

    def __init__(self, accelerator: Accelerator, info: ModelInfo, shard: bool) -> None:
        super().__init__(accelerator, info)
        self.model.requires_grad_(False)
        self.lazy = _lazy_weights(self, shard)
        for module in self.model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(self.device))
        self._copy_from_first_rank(list(self.model.buffers()))
        # One parameter at a time, so that the device never holds the whole model.
        for name in list(self.parameters):
            if (placed := self._place(name)) is not self.parameters[name]:
                self.parameters[name] = placed  # type: ignore[assignment]
                setattr(*info.owner(name), placed)
        for alias, name in info.aliases.items():
            setattr(*info.owner(alias), self.parameters[name])
        self.specs = {found.spec.name: found.spec for found in self.weights()}
        info.buffer_table.adopt()
        self._lock()

    def _place(self, name: str) -> Tensor:
        """Bring a weight to the device, and return what its module is to hold."""
        parameter = self.parameters[name]
        if zero_compat.is_partitioned(parameter):
            parameter = nn.Parameter(zero_compat.whole_copy_of(parameter), requires_grad=False)
        if name in self.lazy:
            if name in self._unfilled:
                return self.lazy.stand_in(name)
            whole = parameter.detach().to(self.device, copy=True)
            self._copy_from_first_rank([whole])
            return self.lazy.keep(name, whole)
        if name in self._unfilled:
            reserve(parameter, self.device)
        else:
            parameter.data = parameter.data.to(self.device)
            self._copy_from_first_rank([parameter])
        return parameter

    def _copy_from_first_rank(self, tensors: list[Tensor]) -> None:
        if self.accelerator.num_processes > 1:
            copy_from_first_rank(tensors, self.device)

    def weights(self, names: Iterable[str] | None = None) -> list[Shard]:
        is_first = self.accelerator.is_main_process
        return [
            self.lazy.shard(name) if name in self.lazy else whole_shard(self.parameters[name], name, owned=is_first)
            for name in (self.parameters if names is None else names)
        ]


class EmaTeacher(ReadOnlyModel):
    """A clone of a distributed model, whose weights are another's shards, such as an average's.

    With `shard`, its matrices take no memory: they are gathered from those shards when an operation needs them.
    """

    name = "EMAHandler.teacher"

    def __init__(self, student: DistributedModel, shard: bool) -> None:
        student.reshard()
        self._student = student
        self._sources: dict[str, Shard] = {}
        self.lazy = _lazy_weights(student, shard, self._sources)
        tensors = _float32_buffers(student)
        for name, shape in student.info.shapes.items():
            if name in self.lazy:
                tensors[name] = self.lazy.stand_in(name)
            else:
                memory = torch.empty(shape, dtype=student.master_dtype(name), device=student.device)
                tensors[name] = nn.Parameter(memory, requires_grad=False)
        super().__init__(student.accelerator, ModelInfo(plain_model.clone(student.info, tensors)))
        self.specs = student.specs
        self._lock()

    @torch.no_grad()
    def follow(self, sources: Mapping[str, Shard], changed: Iterable[str] = ()) -> None:
        """Read from `sources` from now on, of which those named in `changed` have new values. All ranks call this."""
        self.lazy.free()
        self._sources.update(sources)
        whole = [name for name in changed if name not in self.lazy]
        if self._student.sharded and comm.world.size > 1:
            self._gather(whole)
        else:
            for name in whole:
                self._take(name)
        self.info.restore_buffers(self._student.info.buffers())

    def _take(self, name: str) -> None:
        parameter, source = self.parameters[name], self._sources[name].data
        assert source is not None
        is_alike = (source.shape, source.dtype, source.device) == (parameter.shape, parameter.dtype, parameter.device)
        # cuDNN keeps a recurrent layer's weights in one block of its own.
        if is_alike and not isinstance(self.info.owner(name)[0], nn.RNNBase):
            parameter.data = source
        else:
            copy_part(source, Shard(self.specs[name], parameter))

    def _gather(self, names: list[str]) -> None:
        comm.meet("update the teacher")
        sizes = {name: np.array([self.specs[name].numel]) for name in names}
        for bucket in fill_buckets(sizes, {name: self.parameters[name].dtype for name in names}, _BUCKET):
            lengths, dtype = [self.specs[name].numel for name in bucket], self.parameters[bucket[0]].dtype
            flat = gather_flat([self._sources[name] for name in bucket], lengths, dtype, self.device)
            for name, values in zip(bucket, flat.split(lengths), strict=True):
                self.parameters[name].copy_(values.view(self.specs[name].shape))

    def weights(self, names: Iterable[str] | None = None) -> list[Shard]:
        return [self._sources[name] for name in (self.parameters if names is None else names)]


@contextmanager
def detached(backend: DistributedModel, shard: bool) -> Iterator[None]:
    """Run a sharded model without its backend, whose collectives need every rank to call the same modules.

    Meanwhile the model holds a copy of the master weights, with `shard` as `LazyWeights`. All ranks enter.
    """
    backend.reshard()
    lazy, tensors = _lazy_weights(backend, shard), _float32_buffers(backend)
    for name in backend.info.shapes:
        tensors[name] = backend.gather(backend.weights([name])[0])
        if name in lazy:
            tensors[name] = lazy.keep(name, tensors[name])
    with plain_model.holding(backend.info, tensors, as_parameters=False):
        yield
        lazy.free()


class DetachedRunner:
    """What an evaluator needs of a backend, for a model inside `detached`."""

    def __init__(self, model: nn.Module, backend: DistributedModel) -> None:
        self.model, self.device, self.low_dtype = uncompiled(model), backend.device, backend.low_dtype

    def forward(self, model_fn: ModelFn, x: Any) -> Any:
        if self.low_dtype is None:
            return model_fn(self.model, x)
        return run_in(self.low_dtype, self.device, model_fn, self.model, x)


class _Freeing:
    """A forward hook that drops the gathered weights. A copy of the model shares the shards, and so this too."""

    def __init__(self, weights: LazyWeights) -> None:
        self._weights = weights

    def __call__(self, *_: Any) -> None:
        self._weights.free()

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Freeing":
        return self


def _stay_in_eval_mode(model: nn.Module, mode: bool = True) -> nn.Module:
    return type(model).train(model, False)
