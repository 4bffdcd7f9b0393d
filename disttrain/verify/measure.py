"""How far two runs are apart, and how far rounding may take them."""

import math
from dataclasses import dataclass

from torch import Tensor

from disttrain.verify.record import Batch, Record, Sketches, Update


@dataclass(frozen=True)
class Tolerance:
    """Relative errors that the first update may have."""

    loss: float
    # Well above the rounding itself: a value that rounds across the kink of a ReLU changes a whole term.
    tensor: float
    # A gradient below this share of the whole model's is measured against that share. Some are zero but
    # for rounding, such as that of an attention key's bias.
    floor: float

    def at(self, update: int) -> "Tolerance":
        """Each update starts from weights that the earlier ones rounded differently."""
        growth = math.sqrt(update)
        return Tolerance(self.loss * growth, self.tensor * growth, self.floor)


# From fine to coarse.
TOLERANCES = {
    "fp32": Tolerance(loss=1e-4, tensor=3e-3, floor=1e-3),
    "fp16": Tolerance(loss=2e-3, tensor=5e-2, floor=1e-2),
    "bf16": Tolerance(loss=1e-2, tensor=1.5e-1, floor=3e-2),
}


def relative(first: float, second: float, scale: float = 0.0) -> float:
    if first == second or (math.isnan(first) and math.isnan(second)):
        return 0.0
    return _ratio(abs(first - second), max(abs(first), abs(second), scale))


def loss_scale(batches: list[Batch]) -> float:
    """A loss that takes both signs may average to nearly nothing; its rounding does not."""
    sizes = [abs(batch.loss) for batch in batches if math.isfinite(batch.loss)]
    return sum(sizes) / len(sizes) if sizes else 0.0


def weight_errors(first: Sketches, second: Sketches) -> dict[str, float]:
    return {name: _error(first[name], second[name]) for name in second}


def gradient_errors(first: Sketches, second: Sketches, tolerance: Tolerance) -> dict[str, float]:
    floor = _floor(second, tolerance)
    return {
        name: _error(first[name], second[name], floor) if name in first and name in second else math.inf
        for name in second | first
    }


def change_errors(config: Record, reference: Record, number: int, tolerance: Tolerance) -> dict[str, float]:
    first, second = config.updates[number - 1], reference.updates[number - 1]
    before = [r.updates[number - 2].weights if number > 1 else r.initial_weights for r in (config, reference)]
    floor, errors = _floor(second.gradients, tolerance), {}
    for name, weight in second.weights.items():
        size = _largest_gradient([first, second], name)
        if size and name in first.changes and name in second.changes and not second.skip_reason:
            error = _error(first.changes[name], second.changes[name], allowance=second.resolutions[name])
            # The changes are weighted by the gradients, and so hold their error too.
            shared = _error(first.gradients[name], second.gradients[name])
            error = error if math.isinf(error) else max(0.0, error - shared)
        else:
            # Frozen, unused or skipped; momentum, weight decay or a handler may still move it.
            changes = first.weights[name] - before[0][name], weight - before[1][name]
            error = _error(*changes, allowance=1e-7 * _norm(weight))
            size = _largest_gradient(config.updates[:number] + reference.updates[:number], name)
        # The step of a gradient that is mostly rounding is mostly rounding too.
        errors[name] = error * min(1.0, _ratio(size, floor)) if size else error
    return errors


def _largest_gradient(updates: list[Update], name: str) -> float:
    return max((_norm(u.gradients[name]) for u in updates if name in u.gradients and not u.skip_reason), default=0.0)


def _error(first: Tensor, second: Tensor, floor: float = 0.0, allowance: float = 0.0) -> float:
    distance = _norm(first - second)
    return 0.0 if distance <= allowance else _ratio(distance - allowance, max(_norm(first), _norm(second), floor))


def _floor(gradients: Sketches, tolerance: Tolerance) -> float:
    return tolerance.floor * math.hypot(*map(_norm, gradients.values()))


def _norm(sketch: Tensor) -> float:
    return float(sketch.norm())


def _ratio(part: float, whole: float) -> float:
    """Never NaN, which would pass for agreement."""
    ratio = part / whole if whole else math.inf
    return math.inf if math.isnan(ratio) else ratio
