"""A few numbers that stand for a tensor's values, however it is sharded.

A sketch is linear, so the sketches of a tensor's shards add up to that of the whole. It is a random
projection, so two sketches are about as far apart as their tensors. Small tensors are kept as they are.
"""

import functools
import math

import torch
from torch import Tensor, nn

from disttrain.runtime import comm
from disttrain.shards import Shard, ShardSpec
from disttrain.supervised.trainer import Trainer
from disttrain.verify.measure import weight_errors
from disttrain.verify.record import Sketches

WIDTH = 128
# The flat tensor is read in rows of this length. A prime, so that they do not line up with the tensor's own.
_ROW = 2039
_ROWS_AT_ONCE = 512


def values_of(shard: Shard) -> Tensor:
    """Return a flat copy of a shard's true values, on the host."""
    if shard.data is None:
        return torch.zeros(shard.spec.length, device="cpu")
    flat = shard.data.detach().to_dense().reshape(-1)
    values = flat.to("cpu", torch.promote_types(flat.dtype, torch.float32), copy=True)
    return values if shard.scale == 1 else values.div_(shard.scale)


def sketch(spec: ShardSpec, values: Tensor) -> Tensor:
    """Return what the flat `values` at `spec` add to their tensor's sketch."""
    start, numel = spec.start, spec.numel
    if values.is_complex():
        values, start, numel = torch.view_as_real(values).reshape(-1), 2 * start, 2 * numel
    if numel <= WIDTH:
        return torch.nn.functional.pad(values.double(), (start, WIDTH - start - len(values)))
    signs = _signs(math.ceil(numel / _ROW), seed=1)
    folded = torch.zeros(_ROW, dtype=torch.float64, device="cpu")
    for offset in range(0, len(values), _ROW * _ROWS_AT_ONCE):
        part = values[offset : offset + _ROW * _ROWS_AT_ONCE]
        first_row, before = divmod(start + offset, _ROW)
        rows = torch.nn.functional.pad(part, (before, -(before + len(part)) % _ROW)).double().view(-1, _ROW)
        folded += signs[first_row : first_row + len(rows)] @ rows
    return folded @ _projection()


def _combine(specs: list[ShardSpec], local: list[Tensor]) -> Sketches:
    """Add up the ranks' rows, one per shard. Copies are averaged, so that a fault in any of them shows."""
    if not specs:
        return {}
    shares = [[spec.length / spec.numel if spec.numel else 1.0] for spec in specs]
    table = torch.cat([torch.stack(local), torch.tensor(shares, dtype=torch.float64, device="cpu")], dim=1)
    comm.meet("compare the update")
    comm.reduce_(table)
    rows = table[:, :-1] / table[:, -1:].round().clamp(min=1)
    # As a view, each row would keep the whole table, and be pickled with it.
    return {spec.name: row.clone() for spec, row in zip(specs, rows, strict=True)}


def sketch_all(shards: list[Shard]) -> Sketches:
    """Sketch the tensors of which these are this rank's shards. Call on all ranks."""
    return _combine([shard.spec for shard in shards], [sketch(shard.spec, values_of(shard)) for shard in shards])


def weights_and_drift(shards: list[Shard]) -> tuple[Sketches, list[str]]:
    """As `sketch_all`, and also return the names of those whose copies on different ranks are not equal."""
    specs = [shard.spec for shard in shards]
    local = [sketch(shard.spec, values_of(shard)) for shard in shards]
    weights = _combine(specs, local)
    owners = comm.reduce_(torch.stack([row * spec.owned for spec, row in zip(specs, local, strict=True)]))
    pairs = zip(weights.items(), owners, strict=True)
    return weights, [name for (name, mean), owned in pairs if (mean - owned).norm() > 1e-9 * mean.norm()]


def other_loss_parameters(trainer: Trainer) -> dict[str, nn.Parameter]:
    """Return the trainable parameters of a loss module that the script steps, and not the trainer."""
    loss_fn = trainer.step.objective.loss_fn
    if not isinstance(loss_fn, nn.Module):
        return {}
    known = set(map(id, (*trainer.model.parameters(), *trainer.step.parameters.by_name.values())))
    return {f"loss_fn.{name}": p for name, p in loss_fn.named_parameters() if p.requires_grad and id(p) not in known}


def buffers(trainer: Trainer) -> Sketches:
    """Sketch this rank's buffers, of those that belong in a state dict."""
    found = trainer.backend.info.buffers()
    shards = [whole(name, buffer) for name, buffer in found.items() if buffer is not None]
    # An attention mask holds infinities.
    return {shard.spec.name: sketch(shard.spec, values_of(shard).nan_to_num_(0, 1, -1)) for shard in shards}


def buffer_changes(initial: Sketches, now: Sketches) -> dict[str, float]:
    """Return how far each has moved, on the rank where it moved most. Call on all ranks."""
    local = weight_errors(initial, {name: row for name, row in now.items() if name in initial})
    everyone = comm.gather_objects("compare the buffers", local)
    return {name: max(found.get(name, 0.0) for found in everyone) for name in local}


class StepSnapshot:
    """What one step does to the trainable weights. Create it before the step."""

    def __init__(self, trainer: Trainer) -> None:
        self._parameters = parameters = trainer.step.parameters
        self._before = {s.spec.name: values_of(s) for s in parameters.weights(parameters.trainable_names())}
        self._sizes: dict[str, Tensor] = {}

    def weigh_by(self, gradients: list[Shard]) -> None:
        self._sizes = {shard.spec.name: values_of(shard).abs() for shard in gradients}

    def changes(self) -> tuple[Sketches, dict[str, float]]:
        """Return `Update.changes` and `Update.resolutions`. Call on all ranks."""
        specs, rows = [], []
        for shard in self._parameters.weights(name for name in self._before if name in self._sizes):
            spec, after = shard.spec, values_of(shard)
            size, before = self._sizes.pop(spec.name), self._before[spec.name]
            last_digit = torch.finfo(after.dtype if shard.data is None else shard.data.dtype).eps
            squared: Tensor = (last_digit * torch.linalg.vector_norm(after * size).double()) ** 2
            specs.append(spec)
            rows.append(torch.cat([sketch(spec, after.sub_(before).mul_(size)), squared.view(1)]))
        self._before = {}
        found = _combine(specs, rows)
        return {name: row[:-1] for name, row in found.items()}, {n: row[-1].item() ** 0.5 for n, row in found.items()}


def whole(name: str, tensor: Tensor) -> Shard:
    return Shard(ShardSpec(name, tuple(tensor.shape), 0, tensor.numel(), comm.world.rank == 0), tensor)


def _signs(count: int, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(2, (count,), generator=generator, dtype=torch.float64, device="cpu") * 2 - 1


@functools.cache
def _projection() -> Tensor:
    return _signs(_ROW * WIDTH, seed=2).view(_ROW, WIDTH) / math.sqrt(WIDTH)
