"""The tensors of a trainer or a checkpoint, read a piece at a time for an export."""

import functools
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from disttrain.backends import DistributedModel
from disttrain.checkpoint import model_state
from disttrain.checkpoint.reading import Stored
from disttrain.errors import CheckpointError
from disttrain.models.buffers import is_sparse
from disttrain.runtime import comm
from disttrain.shards import Shard, ShardSpec

_UP_TO_THE_LAYER = re.compile(r".*?\.\d+\.")
_PIECE = 2**22


class Tensors:
    """A model's dense weights and buffers by plain name, wherever they lie. All ranks make the same calls."""

    # Each one's shape and type, on the meta device.
    outlines: dict[str, Tensor]

    def pieces(self, name: str) -> Iterator[Tensor]:
        """Flat, in order. Only rank 0's hold the values."""
        raise NotImplementedError

    def whole(self, name: str) -> Tensor:
        """On rank 0's CPU. The other ranks get the outline."""
        outline, done = self.outlines[name], 0
        whole = torch.empty(outline.shape, dtype=outline.dtype, device="meta" if comm.world.rank else "cpu")
        for piece in self.pieces(name):
            whole.view(-1)[done : done + len(piece)].copy_(piece)
            done += len(piece)
        return whole


class LiveTensors(Tensors):
    def __init__(self, backend: DistributedModel) -> None:
        self._backend = backend
        backend.reshard()
        self._buffers = {name: buffer for name, buffer in backend.info.buffers().items() if not is_sparse(buffer)}
        self.outlines = model_state.outlines_of(backend)
        self.outlines |= {name: torch.empty_like(buffer, device="meta") for name, buffer in self._buffers.items()}

    def pieces(self, name: str) -> Iterator[Tensor]:
        if name in self._buffers:
            yield self._buffers[name].detach().reshape(-1)
            return
        (shard,) = self._backend.weights([name])
        assert shard.data is not None
        spec, flat = shard.spec, shard.data.reshape(-1)
        for start in range(0, spec.numel, _PIECE):
            length = min(_PIECE, spec.numel - start)
            first, stop = (min(max(index - start, 0), length) for index in (spec.start, spec.start + spec.length))
            own = flat[start + first - spec.start :][: stop - first] if first < stop else flat[:0]
            yield self._backend.gather(Shard(ShardSpec(name, (length,), first, stop - first, spec.owned), own))


class StoredTensors(Tensors):
    def __init__(self, stored: Stored, ema: str | None) -> None:
        self._reader, self._keys = stored.tensors, model_state.weight_keys(stored, ema)
        self.outlines = {
            name: torch.empty(self._reader.shapes[key], dtype=self._reader.dtype_of(key), device="meta")
            for name, key in self._keys.items()
        }

    def pieces(self, name: str) -> Iterator[Tensor]:
        whole, key = self.outlines[name], self._keys[name]
        with comm.failing_together(f"read {name}", CheckpointError):
            if comm.world.rank == 0:
                whole = self._reader.read_whole([key])[key]
        yield from whole.view(-1).split(_PIECE)


class WholeTensors(Tensors):
    """Those that rank 0 has in memory."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors
        described = {name: (tuple(tensor.shape), tensor.dtype) for name, tensor in tensors.items()}
        self.outlines = {
            name: torch.empty(shape, dtype=dtype, device="meta")
            for name, (shape, dtype) in comm.broadcast_object("list the tensors to write", described).items()
        }

    def pieces(self, name: str) -> Iterator[Tensor]:
        yield from self._tensors.get(name, self.outlines[name]).detach().reshape(-1).split(_PIECE)


class AsPublished(Tensors):
    """The tensors under the keys and in the shapes of published files, as other programs expect them.

    Transformers renames some as it loads them, and joins others, such as a layer's experts. Those are split again one
    layer at a time.
    """

    def __init__(self, tensors: Tensors, keys: Mapping[str, str], config: str | None) -> None:
        self._tensors, self._keys = tensors, keys
        self._model = None if config is None else _empty_model(config)
        ours = {key: tensors.outlines[name].detach() for key, name in keys.items()}
        self.outlines = self._revert(ours)
        key_of = {id(outline): key for key, outline in ours.items()}
        self._renamed = {key: key_of[id(found)] for key, found in self.outlines.items() if id(found) in key_of}
        layers: dict[str, list[str]] = defaultdict(list)
        for key in sorted(ours.keys() - self._renamed.values()):
            layers[found[0] if (found := _UP_TO_THE_LAYER.match(key)) else ""].append(key)
        # For each key that is computed, the model's keys that it is computed with.
        self._made_from = {
            published: tuple(members)
            for members in layers.values()
            for published in self._revert({key: ours[key] for key in members})
        }
        self._compute = functools.lru_cache(1)(self._compute_layer)

    def _revert(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        if self._model is None:
            return state
        # Private: the step of save_pretrained that does this.
        from transformers.core_model_loading import revert_weight_conversion

        return dict(revert_weight_conversion(self._model, state))

    def _compute_layer(self, keys: tuple[str, ...]) -> dict[str, Tensor]:
        return self._revert({key: self._tensors.whole(self._keys[key]) for key in keys})

    def pieces(self, name: str) -> Iterator[Tensor]:
        if name in self._renamed:
            yield from self._tensors.pieces(self._keys[self._renamed[name]])
        else:
            yield self._compute(self._made_from[name])[name].reshape(-1)


def _empty_model(config: str) -> Any:
    """None for a class of the user's own, whose keys stay as they are."""
    import transformers

    settings = json.loads(config)
    kind = getattr(transformers, settings["architectures"][0], None)
    if kind is None or "auto_map" in settings:
        return None
    with torch.device("meta"):
        return kind(kind.config_class.from_dict(settings))
