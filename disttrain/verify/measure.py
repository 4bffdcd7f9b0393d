"""How far two runs are apart, and how far rounding may take them."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from disttrain.verify.record import Batch, RunRecord, Sketches, Update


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


def edit_rounding(precision: str) -> float:
    """Return the share of a weight by which an edit may be off: some backends apply it to a copy in low precision."""
    return 1e-6 if precision == "fp32" else TOLERANCES[precision].loss


def loss_scale(batches: list[Batch]) -> float:
    """Return the mean size of the losses. One with both signs may average to nothing, but its rounding does not."""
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


def change_errors(config: RunRecord, reference: RunRecord, number: int, tolerance: Tolerance) -> dict[str, float]:
    """Compare how an update has changed each weight."""
    first, second = config.updates[number - 1], reference.updates[number - 1]
    before = first.weights_before_step, second.weights_before_step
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
            error = _error(*changes, allowance=torch.finfo(torch.float32).eps * _norm(weight))
            size = _largest_gradient(config.updates[:number] + reference.updates[:number], name)
        # The step of a gradient that is mostly rounding is mostly rounding too.
        errors[name] = error * min(1.0, _ratio(size, floor)) if size else error
    return errors


def edit_errors(config: RunRecord, reference: RunRecord, number: int, rounding: float) -> dict[str, float]:
    """Compare what the script did to the weights since the last update, apart from the step."""

    def stages(record: RunRecord) -> list[tuple[Sketches, Sketches]]:
        update = record.updates[number - 1]
        earlier = record.updates[number - 2].weights if number > 1 else record.initial_weights
        return [(earlier, update.weights_before_step), (update.weights_after_step, update.weights)]

    errors = dict.fromkeys(reference.initial_weights, 0.0)
    for (first, first_edited), (second, second_edited) in zip(stages(config), stages(reference), strict=True):
        for name in errors:
            # An edit may depend on the weights, which differ a little already.
            allowance = 3 * _norm(first[name] - second[name]) + rounding * _norm(second[name])
            edits = first_edited[name] - first[name], second_edited[name] - second[name]
            errors[name] = max(errors[name], _error(*edits, allowance=allowance))
    return errors


def sample_difference(first: list[Batch], second: list[Batch]) -> str | None:
    """Say how two windows' samples differ. "" if they do not; None if padding hides whether they do."""
    windows, is_padded = (first, second), len({batch.shapes for batch in first + second}) > 1
    found = [sorted(row for batch in window for row in batch.row_checksums) for window in windows]
    if found[0] == found[1]:
        return ""
    if all(batch.sample_checksums is not None for batch in first + second):
        found = [sorted(sample for batch in window for sample in batch.sample_checksums or ()) for window in windows]
        if found[0] == found[1]:
            cut_alike = [batch.sample_checksums for batch in first] == [batch.sample_checksums for batch in second]
            return "" if is_padded and not cut_alike else "the same samples give other batches"
    elif is_padded:
        return None
    return "other values" if len(found[0]) == len(found[1]) else f"{len(found[0])} samples against {len(found[1])}"


def miscount(update: Update) -> str | None:
    """Say where the trainer's count of the samples is not the true one."""
    true = update.true_samples
    if true is None:
        return None
    if true != update.samples:
        return f"state.samples is {update.samples}, but the update had {true} samples"
    for batch in update.batches:
        if batch.samples not in batch.sizes:
            return f"a batch of {batch.sizes[0]} samples was taken for one of {batch.samples}"
    return None


def wrong_global_batch(record: RunRecord, number: int) -> str | None:
    """Say how an update misses `global_batch_size`."""
    asked, (update, *later) = record.global_batch_size, record.updates[number - 1 :]
    true = update.true_samples
    if asked is None or true is None or update.added:
        return None
    fewest, most = (sum(limit(_numbers(batch)) for batch in update.batches) for limit in (min, max))
    # Too few are right at the end of the data, or after a batch that came out smaller than the rest.
    following = [b for u in later[:1] if not u.added and u.data_pass == update.data_pass for b in u.batches[:1]]
    even = len({max(_numbers(batch)) for batch in update.batches + following if batch.sizes}) == 1
    steady = bool(following) and even and len(update.batches) == record.global_batches
    if fewest > asked or (steady and most < asked):
        return f"the update had {true} samples, but global_batch_size is {asked}"
    return None


def _numbers(batch: Batch) -> list[int]:
    """A loader's batch size counts the samples before its collate function drops or multiplies any."""
    return batch.sizes + ([] if batch.sample_checksums is None else [len(batch.sample_checksums)])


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
    """Divide, but never give NaN, which would pass for agreement."""
    ratio = part / whole if whole else math.inf
    return math.inf if math.isnan(ratio) else ratio
