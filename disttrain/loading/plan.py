"""Checks where each weight will come from, and fills the shards once the model is distributed."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from disttrain import backends
from disttrain.backends import DistributedModel
from disttrain.backends.model_info import ModelInfo, refuse_wrapped
from disttrain.checkpoint.source import CHUNK, TensorSource
from disttrain.checkpoint.weights import SavedWeights
from disttrain.errors import CheckpointError, ConfigurationError, RankMismatchError
from disttrain.loading import empty, pretrained
from disttrain.loading.initialiser import Initialiser
from disttrain.loading.matching import Match, match
from disttrain.loading.sources import open_source
from disttrain.models.pretrained import generating_part
from disttrain.runtime import comm
from disttrain.shards import Shard, copy_part
from disttrain.wording import counted, some


class InitialWeights:
    """Loads or initialises a model's weights, straight into its shards.

    All ranks create this before the model is distributed, and then call `release` and `fill`. Whatever is wrong is
    raised by the constructor, which changes nothing.
    """

    def __init__(
        self, model: nn.Module, weights: Any, skipped: str | Collection[str], seed: int | None, trains: bool = True
    ) -> None:
        self._model, self._match = model, Match()
        self._source: TensorSource | None = None
        self._initialiser = Initialiser()
        self._generation_config: Any = None
        skipped = [skipped] if isinstance(skipped, str) else list(skipped)
        if skipped and weights is None:
            raise ConfigurationError("skip_weights names what is not to be loaded from weights=, which is not given.")
        backend = backends.backend_of(model) if isinstance(model, nn.Module) else None
        if backend is None:
            refuse_wrapped(model)
        is_empty = any(parameter.is_meta for parameter in model.parameters())
        # Under FSDP, Transformers may leave the model empty on all ranks but the first, which is then copied.
        is_empty = comm.broadcast_object("look for empty weights", is_empty)
        if not is_empty and weights is None:
            return
        info = backend.info if backend is not None and not backend.whole_weights else ModelInfo(model)
        if weights is not None:
            self._source = open_source(weights, model)
            with comm.failing_together("load the weights", CheckpointError):
                self._match = match(info, self._source, skipped, may_have_new_head=trains)
                if (text := self._source.generation_config) and (part := generating_part(model)) is not None:
                    self._generation_config = pretrained.generation_config_for(part, text)
                if comm.world.rank == 0:
                    self._check_ties(self._source)
        with comm.failing_together("initialise the model", ConfigurationError):
            if is_empty:
                self._initialiser.find(info, self._match, self._source, seed)
        plans = comm.gather_objects("compare the weights", (sorted(self._match.loaded), list(self._initialiser.views)))
        if any(plan != plans[0] for plan in plans):
            raise RankMismatchError(
                "The ranks would load or initialise different tensors. Build the same model on every rank, and give "
                "each the same weights=."
            )

    def _check_ties(self, source: TensorSource) -> None:
        for name, alias, key, other_key in self._match.ties:
            if not source.are_equal(key, other_key):
                raise CheckpointError(
                    f"The model ties {alias} to {name}, but {source.name} holds other values for each. Untie them "
                    f"where you build the model, as from_pretrained would: model.{alias} = "
                    f"torch.nn.Parameter(model.{alias}.detach().clone())."
                )

    def release(self) -> None:
        """Leave plain parameters for the backend, and buffers that it can copy."""
        if self._generation_config is not None:
            generating_part(self._model).generation_config = self._generation_config
        for buffer, value in self._initialiser.buffers:
            buffer.detach().copy_(value)
        for parameter in self._model.parameters():
            empty.make_ordinary(parameter)
        if self._source is not None:
            for module in self._model.modules():
                for name, buffer in module.named_buffers(recurse=False):
                    if buffer.is_meta:
                        setattr(module, name, torch.zeros_like(buffer, device="cpu"))

    @torch.no_grad()
    def fill(self, backend: DistributedModel) -> None:
        if self._source is None and not self._initialiser.views:
            return
        backend.reshard()
        self._initialise(backend)
        if self._source is not None:
            with comm.failing_together("load the weights", CheckpointError):
                self._load(backend, self._source)
            self._announce(self._source)
        else:
            comm.announce(
                f"initialised {counted(len(self._initialiser.views), 'tensor')} afresh, as no weights= are given"
            )
        backend.weights_changed()

    def _initialise(self, backend: DistributedModel) -> None:
        """Rank 0 computes one tensor at a time, so the model is rank 0's, as one that is built whole would be."""
        # The largest come first, while the other shards take no memory yet.
        for name in sorted(self._initialiser.views, key=lambda name: -backend.specs[name].numel):
            with comm.failing_together(f"initialise {name}", ConfigurationError):
                whole = self._initialiser.compute(name) if comm.world.rank == 0 else None
            _share(whole, self._initialiser.views[name].dtype, backend.weights([name])[0], backend.device)

    def _load(self, backend: DistributedModel, source: TensorSource) -> None:
        buffers, values = backend.info.buffers(), {}
        for name, key in self._match.keys.items():
            if name in buffers:
                values[name] = source.read(key)
            else:
                source.read_into({key: backend.weights([name])[0]})
        for conversion, results in self._match.conversions:
            converted = conversion.run(source.read) if results else {}
            for name, result in results.items():
                if name in buffers:
                    values[name] = converted[result]
                else:
                    copy_part(converted[result], backend.weights([name])[0])
        backend.info.restore_buffers(values)
        if isinstance(source, SavedWeights) and not self._match.new and not self._match.resized:
            source.restore_extras(backend.info)

    def _announce(self, source: TensorSource) -> None:
        found = self._match
        message = f"loaded {counted(len(found.loaded), 'tensor')} from {source.name}"
        copied = [name for name in found.new if name in self._initialiser.derived]
        for label, names in {
            "resized": list(found.resized),
            "computed from those": copied,
            "initialised afresh": [name for name in found.new if name not in copied],
            "not used": found.dropped,
        }.items():
            message += f"; {label}: {some(names)}" if names else ""
        comm.announce(message)


def _share(flat: Tensor | None, dtype: torch.dtype, shard: Shard, device: torch.device) -> None:
    """Give each rank its part of rank 0's tensor, a chunk at a time."""
    spec = shard.spec
    if comm.world.size == 1:
        assert flat is not None
        copy_part(flat, shard)
        return
    assert shard.data is not None
    # A whole tensor in another memory format has no flat view.
    own = (
        shard.data
        if shard.data.is_contiguous()
        else torch.empty_like(shard.data, memory_format=torch.contiguous_format)
    )
    for start in range(0, spec.numel, CHUNK):
        length = min(CHUNK, spec.numel - start)
        chunk = (
            torch.empty(length, dtype=dtype, device=device) if flat is None else flat[start : start + length].to(device)
        )
        torch.distributed.broadcast(chunk.view(torch.uint8), src=0)
        first, stop = max(start, spec.start), min(start + length, spec.start + spec.length)
        if first < stop:
            own.view(-1)[first - spec.start : stop - spec.start].copy_(chunk[first - start : stop - start])
    if own is not shard.data:
        shard.data.copy_(own)
