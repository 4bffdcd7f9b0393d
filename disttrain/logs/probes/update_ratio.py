"""How far an update moves each layer, relative to its size."""

import math
from collections.abc import Sequence
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from disttrain.errors import require_count
from disttrain.events import Events
from disttrain.logs import tags
from disttrain.logs.probes.base import Probe
from disttrain.logs.probes.selection import Selection, Whitelist
from disttrain.logs.record import Record
from disttrain.logs.tags import tag_for
from disttrain.shards import Shard
from disttrain.shards.norms import global_norms
from disttrain.supervised import Trainer


class UpdateRatioHandler(Probe):
    """Logs `update_ratio/<name>`: the norm of an update's change to a weight, over the weight's norm before it.

    It needs a copy of the weights across the step. Beyond `max_elements` in all (40 MB by default), the
    largest tensors are sampled at a regular stride, the same on any layout. Skipped updates, frozen weights
    and weights of zero log nothing.

    Args:
        model, tag, whitelist, depth: As for `WeightsScalarHandler`.
        max_elements: The size of that copy.

    Example:
        logger.attach(trainer, UpdateRatioHandler(model), Events.ITERATION_COMPLETED(every=25))
    """

    begins_at, ends_at = Events.GRADIENTS_CLIPPED, Events.STEP_COMPLETED

    def __init__(
        self,
        model: nn.Module,
        tag: str | None = None,
        whitelist: Whitelist = None,
        *,
        depth: int | None = None,
        max_elements: int = 10_000_000,
    ) -> None:
        self.tag = tag
        self._selection = Selection(model, whitelist, depth)
        self._max_elements = require_count("max_elements", max_elements)
        self._before: list[tuple[Shard, int]] = []

    def bind(self, trainer: Trainer) -> None:
        self._selection.require_trained_by(trainer, self)

    @torch.no_grad()
    def begin(self, trainer: Trainer, cleanup: ExitStack) -> None:
        self._selection.locate(trainer)
        shards = trainer.step.parameters.weights(self._selection.trainable_names())
        strides = strides_within([shard.spec.numel for shard in shards], self._max_elements)
        self._before = [
            (Shard(shard.spec, _sample(shard, stride).clone() if shard.spec.owned else None), stride)
            for shard, stride in zip(shards, strides, strict=True)
        ]
        cleanup.callback(self._before.clear)

    @torch.no_grad()
    def measure(self, trainer: Trainer) -> Record:
        copies = [copy for copy, _ in self._before]
        if not copies:
            return Record()
        sizes = global_norms(copies, 2)
        after = trainer.step.parameters.weights([copy.spec.name for copy in copies])
        for (copy, stride), shard in zip(self._before, after, strict=True):
            if copy.data is not None:
                copy.data.sub_(_sample(shard, stride))
        changes = global_norms(copies, 2)
        record = Record()
        for name, members in self._selection.group(copies).items():
            # A sampled element stands for `stride` of them.
            size, change = (sum(norms[i] ** 2 * self._before[i][1] for i in members) for norms in (sizes, changes))
            if size:
                record.scalars[tag_for(self.tag, tags.UPDATE_RATIO, name)] = math.sqrt(change / size)
        return record


def strides_within(sizes: Sequence[int], budget: int) -> list[int]:
    """A stride per tensor that samples at most `budget` elements, and keeps whole as many tensors as it can."""
    cap = max(sizes, default=1)
    for done, size in enumerate(sorted(sizes)):
        if size > (share := budget // (len(sizes) - done)):
            cap = max(share, 1)
            break
        budget -= size
    strides = []
    for size in sizes:
        stride = -(-size // cap) if size > cap else 1
        # A stride that shares a factor with the rows' length would see only some columns.
        while math.gcd(stride, size) > 1:
            stride += 1
        strides.append(stride)
    return strides


def _sample(shard: Shard, stride: int) -> Tensor:
    assert shard.data is not None
    return shard.data if stride == 1 else shard.data.reshape(-1)[-shard.spec.start % stride :: stride]
