"""`trainer.gradients` and `trainer.weights`: the same by plain parameter name on every backend."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from disttrain.backends import Parameters, state_dicts
from disttrain.errors import ConfigurationError, DisttrainError
from disttrain.runtime import comm
from disttrain.shards import Shard
from disttrain.shards.norms import combine, fused_multiply_, global_norms, parse_norm_type


class TensorView:
    """Every method but `names` needs all ranks, and gives each of them the same result."""

    def __init__(self, parameters: Parameters) -> None:
        self._parameters, self._backend = parameters, parameters.backend

    def names(self) -> list[str]:
        """The parameters' names. A tied parameter appears once, under its first."""
        raise NotImplementedError

    def shards(self, names: Iterable[str] | None = None) -> list[Shard]:
        raise NotImplementedError

    def norms(self, norm_type: float | str = 2, names: Iterable[str] | None = None) -> dict[str, float]:
        """The norm of each of `names`, by default of all. `norm_type` is any p above 0, or "inf"."""
        shards = self.shards(names)
        norms = global_norms(shards, parse_norm_type(norm_type))
        return {shard.spec.name: norm for shard, norm in zip(shards, norms, strict=True)}

    def total_norm(self, norm_type: float | str = 2) -> float:
        """The norm of order `norm_type` of all tensors, taken as one vector."""
        return combine(self.norms(norm_type).values(), parse_norm_type(norm_type))

    def full(self, name: str) -> Tensor:
        """A copy of the whole tensor `name`, in master precision. An absent gradient reads as zeros."""
        (shard,) = self.shards([name])
        return self._parameters.gather(shard)

    def set(self, name: str, value: Tensor) -> None:
        """Replace the tensor `name`. Every rank passes the same whole `value`."""
        (shard,) = self.shards([name])
        spec = shard.spec
        if tuple(value.shape) != spec.shape:
            raise ConfigurationError(f"{name} has the shape {list(spec.shape)}, but the value has {list(value.shape)}.")
        part = value.detach().reshape(-1)[spec.start : spec.start + spec.length]
        self._edit([shard], lambda local: part.view(local.shape))

    def apply_(self, function: Callable[[Tensor], Any], names: Iterable[str] | None = None) -> None:
        """Edit element by element: `gradients.apply_(lambda g: g.clamp_(-1, 1))`.

        `function` gets this rank's elements in no particular shape. It changes them or returns new ones.
        It is applied to each of `names`, by default to all.
        """
        self._edit(self.shards(names), function)

    @torch.no_grad()
    def _edit(self, shards: list[Shard], function: Callable[[Tensor], Any]) -> None:
        for shard in shards:
            data = shard.data
            if data is None or not data.numel():
                continue
            if data.is_sparse:
                values = data.to_dense()
            elif shard.scale != 1:
                values = data.float() / shard.scale
            else:
                values = data
            result = function(values)
            values = result if isinstance(result, Tensor) else values
            if values is not data:
                data.copy_(values.to_sparse(data.sparse_dim()) if data.is_sparse else values * shard.scale)

    def _resolve(self, names: Iterable[str] | None) -> list[str]:
        if names is None:
            return self.names()
        aliases, known = self._backend.info.aliases, dict.fromkeys(self.names())
        resolved = [aliases.get(name, name) for name in ([names] if isinstance(names, str) else names)]
        for name in resolved:
            if name not in known:
                reason = "is frozen" if name in self._parameters.by_name else "is no parameter of the model"
                raise ConfigurationError(f"{name!r} {reason}. Choose from names(), such as {next(iter(known))!r}.")
        return list(dict.fromkeys(resolved))


class Weights(TensorView):
    """The master weights, frozen ones included. Example: `trainer.weights.full("fc.weight")`."""

    def names(self) -> list[str]:
        """The names of all parameters. A tied parameter appears once, under its first."""
        return list(self._parameters.by_name)

    def shards(self, names: Iterable[str] | None = None) -> list[Shard]:
        return self._parameters.weights(self._resolve(names))

    def state_dict(self) -> dict[str, Tensor]:
        """The whole model on rank 0's CPU, and {} on the other ranks."""
        info, whole = self._backend.info, self._backend.gather_weights()
        if comm.world.rank:
            return {}
        whole |= {name: buffer.detach().to("cpu", copy=True) for name, buffer in info.buffers().items()}
        if state_dicts.saves_in_its_own_way(info):
            return state_dicts.state_dict_from(info, whole)
        whole |= info.extra_state()
        return {key: whole[info.aliases.get(key, key)] for key in info.state_keys}

    def _edit(self, shards: list[Shard], function: Callable[[Tensor], Any]) -> None:
        comm.meet("edit the weights")
        super()._edit(shards, function)
        self._backend.weights_changed()


class Gradients(TensorView):
    """The reduced, unscaled gradients, at `GRADIENTS_COMPUTED` and `GRADIENTS_CLIPPED`."""

    _are_whole = False

    def __enter__(self) -> None:
        self._are_whole = True

    def __exit__(self, *_: object) -> None:
        self._are_whole = False

    def names(self) -> list[str]:
        """The names of the trainable parameters. A tied parameter appears once, under its first."""
        return self._parameters.trainable_names()

    def shards(self, names: Iterable[str] | None = None) -> list[Shard]:
        if not self._are_whole:
            raise DisttrainError(
                "Gradients are whole only between the backward pass and the step. Use trainer.gradients in a "
                "handler on Events.GRADIENTS_COMPUTED."
            )
        return self._parameters.gradients(None if names is None else self._resolve(names))

    def set(self, name: str, value: Tensor) -> None:
        """Replace the gradient of `name`, also if it had none. Every rank passes the same whole `value`."""
        self._parameters.mark_used(self.shards([name])[0].spec.name)
        super().set(name, value)

    @torch.no_grad()
    def scale_(self, factor: float) -> None:
        """Multiply all gradients by `factor`."""
        fused_multiply_([shard.data for shard in self.shards() if shard.data is not None], factor)
