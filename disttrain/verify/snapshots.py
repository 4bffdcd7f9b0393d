"""Sketches of a trainer's weights and buffers at one moment. Call each on all ranks."""

import torch
from torch import Tensor, nn

from disttrain.runtime import comm
from disttrain.shards import Shard, ShardSpec
from disttrain.supervised.trainer import Trainer
from disttrain.verify.measure import weight_errors
from disttrain.verify.record import Sketches
from disttrain.verify.sketch import combine, sketch, values_of


def weights_and_drift(shards: list[Shard]) -> tuple[Sketches, list[str]]:
    """Also the names of those whose copies on different ranks are not equal."""
    if not shards:
        return {}, []
    specs = [shard.spec for shard in shards]
    local = [sketch(shard.spec, values_of(shard)) for shard in shards]
    weights = combine(specs, local)
    owners = comm.reduce_(torch.stack([row * spec.owned for spec, row in zip(specs, local, strict=True)]))
    pairs = zip(weights.items(), owners, strict=True)
    return weights, [name for (name, mean), owned in pairs if (mean - owned).norm() > 1e-9 * mean.norm()]


def loss_weights(trainer: Trainer) -> list[Shard]:
    """The trainable parameters of a loss module, less any that it shares with the model."""
    loss_fn = trainer.step.objective.loss_fn
    if not isinstance(loss_fn, nn.Module):
        return []
    in_model = {id(part) for part in (*trainer.model.modules(), *trainer.model.parameters())}
    return [
        _whole(".".join(filter(None, ("loss_fn", path, name))), parameter)
        for path, module in loss_fn.named_modules()
        for name, parameter in module.named_parameters(recurse=False)
        if id(module) not in in_model and id(parameter) not in in_model and parameter.requires_grad
    ]


def buffers(trainer: Trainer) -> Sketches:
    """This rank's, of those that belong in a state dict."""
    found = trainer.backend.info.buffers()
    shards = [_whole(name, buffer) for name, buffer in found.items() if buffer is not None]
    # An attention mask holds infinities.
    return {shard.spec.name: sketch(shard.spec, values_of(shard).nan_to_num_(0, 1, -1)) for shard in shards}


def buffer_changes(initial: Sketches, now: Sketches) -> dict[str, float]:
    """How far each has moved, on the rank where it moved most."""
    local = weight_errors(initial, {name: row for name, row in now.items() if name in initial})
    everyone = comm.gather_objects("compare the buffers", local)
    return {name: max(found.get(name, 0.0) for found in everyone) for name in local}


class StepSnapshot:
    """What one step does to the trainable weights. Create it before the step."""

    def __init__(self, trainer: Trainer) -> None:
        self._backend = backend = trainer.backend
        self._before = {shard.spec.name: values_of(shard) for shard in backend.weights(backend.trainable_names())}
        self._sizes: dict[str, Tensor] = {}

    def weigh_by(self, gradients: list[Shard]) -> None:
        self._sizes = {shard.spec.name: values_of(shard).abs() for shard in gradients}

    def changes(self) -> tuple[Sketches, dict[str, float]]:
        """`Update.changes` and `Update.resolutions`."""
        specs, rows = [], []
        for shard in self._backend.weights(name for name in self._before if name in self._sizes):
            spec, after = shard.spec, values_of(shard)
            size, before = self._sizes.pop(spec.name), self._before[spec.name]
            last_digit = torch.finfo(after.dtype if shard.data is None else shard.data.dtype).eps
            squared: Tensor = (last_digit * torch.linalg.vector_norm(after * size).double()) ** 2
            specs.append(spec)
            rows.append(torch.cat([sketch(spec, after.sub_(before).mul_(size)), squared.view(1)]))
        self._before = {}
        found = combine(specs, rows)
        return {name: row[:-1] for name, row in found.items()}, {n: row[-1].item() ** 0.5 for n, row in found.items()}


def _whole(name: str, tensor: Tensor) -> Shard:
    return Shard(ShardSpec(name, tuple(tensor.shape), 0, tensor.numel(), comm.world.rank == 0), tensor)
