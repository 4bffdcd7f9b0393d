"""A frozen twin of a distributed model, whose weights are shards that lie elsewhere, such as an average's."""

from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch import Tensor, nn

from disttrain.backends.clones import twin_of
from disttrain.backends.frozen import Frozen, worth_sharding
from disttrain.backends.model import DistributedModel
from disttrain.backends.model_info import ModelInfo
from disttrain.runtime import comm
from disttrain.shards import Shard, copy_part
from disttrain.shards.lazy import LazyWeights, gather_flat
from disttrain.shards.routes import fill_buckets

# The elements of whole weights that travel in one collective.
_BUCKET = 2**22


class EmaTeacher(Frozen):
    """With `shards`, its matrices take no memory: they are gathered from those shards when an operation needs them."""

    name = "EMAHandler.teacher"

    def __init__(self, leader: DistributedModel, shards: bool) -> None:
        leader.reshard()
        self._leader = leader
        self._sources: dict[str, Shard] = {}
        dtypes = {name: leader.master_dtype(name) for name in leader.parameters}
        self._outlines = worth_sharding(leader.info, dtypes) if shards else {}
        self._lazy = LazyWeights(self._outlines, leader.device, self._sources)
        weights: dict[str, Tensor] = {name: self._lazy.stand_in(name) for name in self._outlines}
        for name, shape in leader.info.shapes.items():
            if name not in weights:
                weights[name] = nn.Parameter(torch.empty(shape, dtype=dtypes[name], device=leader.device), False)
        DistributedModel.__init__(self, leader.accelerator, ModelInfo(twin_of(leader.info, weights)))
        self.specs = leader.specs
        self._stay_frozen()
        for name, buffer in self.info.buffers().items():
            # ZeRO casts running statistics to the 16 bits of its weights.
            if leader.info.has_running_statistics and buffer.dtype == leader.low_dtype:
                setattr(*self.info.buffer_table.slots[name], buffer.float())
        self.info.buffer_table.adopt()

    @property
    def is_lazy(self) -> bool:
        return bool(self._outlines)

    @torch.no_grad()
    def follow(self, sources: Mapping[str, Shard], changed: Iterable[str] = ()) -> None:
        """Read from `sources` from now on, of which those named in `changed` have new values. All ranks call this."""
        self._lazy.free()
        self._sources.update(sources)
        whole = [name for name in changed if name not in self._outlines]
        if self._leader.sharded and comm.world.size > 1:
            self._gather(whole)
        else:
            for name in whole:
                self._take(name)
        self.info.restore_buffers(self._leader.info.buffers())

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
