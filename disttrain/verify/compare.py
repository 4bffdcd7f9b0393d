"""From two records to a verdict."""

from dataclasses import dataclass, field

from disttrain.errors import DisttrainError
from disttrain.verify import causes, measure
from disttrain.verify.measure import TOLERANCES, Tolerance
from disttrain.verify.record import Gradient, Record
from disttrain.verify.recorder import FP16_LOSS_SCALE
from disttrain.verify.samples import paired, sample_difference

_NAMES = {"gradient": "the gradient", "change": "the weight change"}


@dataclass
class Row:
    """One update. Errors are relative; those of tensors are the worst parameter's."""

    update: int
    samples: int
    # None where padding hides it; other samples would still show in the loss and the gradients.
    same_samples: bool | None
    loss: float
    reference_loss: float
    loss_error: float
    gradient_error: float | None
    change_error: float | None
    skipped: str | None = None


@dataclass
class Difference:
    # 0 is before the first update.
    update: int
    quantity: str
    parameter: str | None
    description: str
    cause: str
    advice: str


@dataclass
class Verdict:
    config: str
    reference: str
    tolerance: Tolerance
    updates: list[Row] = field(default_factory=list)
    # The reference's first update against plain PyTorch.
    plain_check: Row | None = None
    notes: list[str] = field(default_factory=list)
    difference: Difference | None = None


def compare(config: Record, reference: Record) -> Verdict:
    return _Comparison(config, reference).verdict


class _Comparison:
    def __init__(self, config: Record, reference: Record) -> None:
        self._config, self._reference = config, reference
        self._precision = max(config.precision, reference.precision, key=list(TOLERANCES).index)
        self.verdict = Verdict(config.describe(), reference.describe(), TOLERANCES[self._precision])
        self._add_notes()
        if not self._same_model():
            return
        self._compare_initial_weights()
        lengths = len(config.updates), len(reference.updates)
        for number in range(1, min(lengths) + 1):
            self._compare_update(number)
        if lengths[0] != lengths[1]:
            text = f"the config ran {lengths[0]} updates and the reference {lengths[1]}"
            self._differ(min(lengths) + 1, "length", None, text, causes.LENGTH)
        if isinstance(reference.plain, str):
            self.verdict.notes.append(f"The plain large-batch check was not made: {reference.plain}.")
        elif not reference.updates[0].skip_reason:
            self._compare_with_plain(reference.plain)
        else:
            self.verdict.notes.append("The plain large-batch check was not made: the first update was skipped.")
        if self.verdict.difference is None and all(row.skipped for row in self.verdict.updates):
            raise DisttrainError(
                f"Both runs skipped every update ({self.verdict.updates[0].skipped}), so there is nothing to compare. "
                "Fix that first, or raise --updates."
            )

    def _differ(self, update: int, quantity: str, parameter: str | None, text: str, cause: causes.Cause) -> None:
        self.verdict.difference = self.verdict.difference or Difference(update, quantity, parameter, text, *cause)

    def _add_notes(self) -> None:
        config, notes = self._config, self.verdict.notes
        notes.append("Dropout was switched off in both runs.")
        if config.file_max_grad_norm is not None:
            notes.append(f"The config file clips at {config.file_max_grad_norm:g}, so the reference did too.")
        if config.mixed_precision == "fp16":
            notes.append(f"A dynamic loss scale started at {FP16_LOSS_SCALE:g}.")
        if self._precision != "fp32":
            notes.append(f"Rounding in {self._precision} hides small faults. Verify in float32 too.")

    def _same_model(self) -> bool:
        first, second = self._config.shapes, self._reference.shapes
        for name in second | first:
            if first.get(name) != second.get(name):
                found = [list(shapes[name]) if name in shapes else "missing" for shapes in (first, second)]
                self._differ(0, "model", name, f"{name} is {found[0]} against {found[1]}", causes.MODEL)
        return first == second

    def _compare_initial_weights(self) -> None:
        errors = measure.weight_errors(self._config.initial_weights, self._reference.initial_weights)
        # ZeRO keeps frozen weights in low precision only.
        limit = self.verdict.tolerance.loss
        if name := _first_above(errors, limit):
            text = f"the initial value of {name} is off by {errors[name]:.1e}"
            self._differ(0, "initial weights", name, text, causes.INITIAL_WEIGHTS)

    def _compare_update(self, number: int) -> None:
        records, tolerance = (self._config, self._reference), self.verdict.tolerance.at(number)
        first, second = (record.updates[number - 1] for record in records)
        samples = sample_difference(first.batches, second.batches)
        skipped = first.skip_reason or second.skip_reason
        loss = measure.relative(first.loss, second.loss, measure.loss_scale(second.batches))
        gradients = {} if skipped else measure.gradient_errors(first.gradients, second.gradients, tolerance)
        changes = measure.change_errors(*records, number, tolerance)
        self.verdict.updates.append(
            Row(
                number, sum(len(batch.checksums) for batch in first.batches), None if samples is None else not samples,
                first.loss, second.loss, loss, max(gradients.values(), default=None), max(changes.values()), skipped,
            )
        )  # fmt: skip
        if samples:
            self._differ(number, "samples", None, f"the runs saw different samples ({samples})", causes.DATA)
        if first.skip_reason != second.skip_reason:
            found = [f"skipped ({u.skip_reason})" if u.skip_reason else "applied" for u in (first, second)]
            text = f"it was {found[0]} under the config and {found[1]} in the reference"
            self._differ(number, "skip", None, text, causes.of_update(*records, number, "loss", loss, self._precision))
        if excess := _first_excess(loss, gradients, changes, tolerance):
            quantity, name, error, text = excess
            unpaired = samples is None and not paired(first.batches, second.batches)
            cause = causes.DATA if unpaired else causes.of_update(*records, number, quantity, error, self._precision)
            self._differ(number, quantity, name, text, cause)

    def _compare_with_plain(self, plain: Gradient) -> None:
        update, tolerance = self._reference.updates[0], self.verdict.tolerance
        loss = measure.relative(update.loss, plain.loss, measure.loss_scale(update.batches))
        gradients = measure.gradient_errors(update.raw_gradients, plain.sketches, tolerance)
        samples = sum(len(batch.checksums) for batch in update.batches)
        self.verdict.plain_check = Row(1, samples, True, update.loss, plain.loss, loss, max(gradients.values()), None)
        if excess := _first_excess(loss, gradients, {}, tolerance):
            _, name, _, text = excess
            small = loss < tolerance.loss and max(gradients.values()) < 2 * tolerance.tensor
            text = f"the layouts agree, but against one plain large batch {text}"
            self._differ(1, "plain check", name, text, causes.of_plain_check(self._reference, small))


def _first_excess(
    loss: float, gradients: dict[str, float], changes: dict[str, float], tolerance: Tolerance
) -> tuple[str, str | None, float, str] | None:
    """The first quantity beyond its tolerance, the parameter, the error, and all that in words."""
    gradient = _first_above(gradients, tolerance.tensor)
    if loss > tolerance.loss:
        also = f", and the gradient of {gradient} by {gradients[gradient]:.1e}" if gradient else ""
        return "loss", gradient, loss, f"the loss is off by {loss:.1e} (tolerance {tolerance.loss:.1e}){also}"
    for quantity, errors in (("gradient", gradients), ("change", changes)):
        if name := _first_above(errors, tolerance.tensor):
            text = f"{_NAMES[quantity]} of {name} is off by {errors[name]:.1e} (tolerance {tolerance.tensor:.1e})"
            return quantity, name, errors[name], text
    return None


def _first_above(errors: dict[str, float], limit: float) -> str | None:
    return next((name for name, error in errors.items() if error > limit), None)
