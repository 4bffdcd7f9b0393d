"""Compares two runs with each other and with plain PyTorch, and says what the comparison does not cover."""

import math
from collections.abc import Sequence

from disttrain.errors import DisttrainError
from disttrain.verify import causes, measure
from disttrain.verify.measure import TOLERANCES, Tolerance
from disttrain.verify.record import NOT_ONE_PROCESS, RANDOM, SWITCHED_OFF, Gradient, RunRecord, Update
from disttrain.verify.recorder import FP16_LOSS_SCALE
from disttrain.verify.verdict import ComparedRow, Mismatch, Verdict
from disttrain.wording import plural

_NAMES = {"gradient": "the gradient", "change": "the weight change"}
_NEVER_COVERED = [
    "Clipping, the optimizer's step and the order of the data, which are compared between the two runs only.",
    "Later updates and epochs, a second run, checkpoints and resumes, evaluation, metrics, logs, and dropout.",
]


def compare(config: RunRecord, reference: RunRecord, isolated: RunRecord | None = None) -> Verdict:
    """Return the verdict on two runs. With an `isolated` run, the plain check is that one's."""
    return _Comparison(config, reference, isolated).verdict


class _Comparison:
    def __init__(self, config: RunRecord, reference: RunRecord, isolated: RunRecord | None) -> None:
        self._config, self._reference, self._checked = config, reference, isolated or reference
        self._precision = max(config.precision, reference.precision, key=list(TOLERANCES).index)
        self.verdict = verdict = Verdict(config.describe(), reference.describe(), TOLERANCES[self._precision])
        verdict.warnings = list(dict.fromkeys(config.warnings + reference.warnings))
        self._add_notes()
        if not self._same_model():
            verdict.not_covered = ["Every update: the runs built different models."]
            return
        self._compare_initial_weights()
        compared = self._compare_updates()
        unchecked = self._compare_with_plain(compared)
        verdict.not_covered = _not_covered(config, reference, compared, unchecked)
        if verdict.difference is None and all(row.skipped for row in verdict.updates):
            raise DisttrainError(
                f"Both runs skipped every update ({verdict.updates[0].skipped}), so there is nothing to compare. "
                "Fix that first, or raise --updates."
            )

    def _differ(
        self, update: int, quantity: str, parameter: str | None, text: str, cause: str, ranks: Sequence[int] = ()
    ) -> None:
        """Note a difference, if it is the first."""
        if self.verdict.difference is None:
            self.verdict.difference = Mismatch(
                update, quantity, parameter, text, cause, causes.advice_for(cause, ranks)
            )

    def _add_notes(self) -> None:
        config, notes = self._config, self.verdict.notes
        notes.append("Dropout was switched off in both runs.")
        if config.file_max_grad_norm is not None:
            notes.append(f"The config file clips at {config.file_max_grad_norm:g}, so the reference did too.")
        if config.widens_muon:
            notes.append("Muon iterated in the gradients' own type in both runs, and not in bfloat16.")
        if self._reference.normalises_whole_windows and self._reference.ranks == 1:
            notes.append("BatchNorm spans the ranks, so the reference ran each window as one batch.")
        if config.mixed_precision == "fp16":
            notes.append(f"A dynamic loss scale started at {FP16_LOSS_SCALE:g}.")
        if self._checked is not self._reference:
            notes.append(
                "The plain check had a run of its own: one process in float32, with random draws held still and "
                "BatchNorm on its running statistics."
            )
        if self._precision != "fp32":
            notes.append(f"Rounding in {self._precision} hides small faults of the layout. Verify in float32 too.")

    def _same_model(self) -> bool:
        first, second = self._config.shapes, self._reference.shapes
        for name in second | first:
            if first.get(name) != second.get(name):
                found = [list(shapes[name]) if name in shapes else "missing" for shapes in (first, second)]
                self._differ(0, "model", name, f"{name} is {found[0]} against {found[1]}", "model")
        return first == second

    def _compare_initial_weights(self) -> None:
        errors = measure.weight_errors(self._config.initial_weights, self._reference.initial_weights)
        # ZeRO keeps frozen weights in low precision only.
        if name := _first_above(errors, self.verdict.tolerance.loss):
            text = f"the initial value of {name} is off by {errors[name]:.1e}"
            self._differ(0, "initial weights", name, text, "initial weights")

    def _compare_updates(self) -> int:
        """Return how many were compared."""
        config, reference = self._config, self._reference
        own = len(config.script_updates), len(reference.script_updates)
        compared = min(len(config.updates), len(reference.updates)) if own[0] == own[1] else min(own)
        for number in range(1, compared + 1):
            self._compare_counts(number)
            self._compare_update(number)
            self._compare_copies(number)
        if own[0] != own[1]:
            text = f"the config ran {own[0]} updates and the reference {own[1]}"
            self._differ(compared + 1, "length", None, text, "run length")
        elif config.failure and len(reference.updates) > compared:
            # A loader that drops its last batch never gives the script a smaller one.
            may_happen = reference.updates[compared].added == "short" or not config.drops_last_batch
            if may_happen:
                text = f"the reference made this update, but the run under the config {config.failure}"
                self._differ(compared + 1, "failure", None, text, "incomplete window")
        return compared

    def _compare_counts(self, number: int) -> None:
        if self._reference.updates[number - 1].plain == SWITCHED_OFF:
            return
        for record in (self._config, self._reference):
            if text := measure.miscount(record.updates[number - 1]):
                self._differ(number, "sample count", None, text, "batch size")
            if text := measure.wrong_global_batch(record, number):
                self._differ(number, "sample count", None, text, "global batch")

    def _compare_update(self, number: int) -> None:
        records, precision, tolerance = (
            (self._config, self._reference),
            self._precision,
            self.verdict.tolerance.at(number),
        )
        first, second = (record.updates[number - 1] for record in records)
        samples = measure.sample_difference(first.batches, second.batches)
        skipped = first.skip_reason or second.skip_reason
        loss = measure.relative(first.loss, second.loss, measure.loss_scale(second.batches))
        gradients = {} if skipped else measure.gradient_errors(first.gradients, second.gradients, tolerance)
        edits = measure.edit_errors(*records, number, measure.edit_rounding(precision))
        steps = measure.change_errors(*records, number, tolerance)
        changes = {name: max(error, edits[name]) for name, error in steps.items()}
        row = ComparedRow(
            update=number,
            samples=first.true_samples or second.true_samples or first.samples,
            same_samples=None if samples is None else not samples,
            loss=first.loss,
            reference_loss=second.loss,
            loss_error=loss,
            gradient_error=max(gradients.values(), default=None),
            change_error=max(changes.values()),
            skipped=skipped,
            added=first.added,
        )
        (self.verdict.added_updates if first.added else self.verdict.updates).append(row)
        if samples:
            self._differ(number, "samples", None, f"the runs saw different samples ({samples})", "data order")
        if first.skip_reason != second.skip_reason:
            found = [f"skipped ({u.skip_reason})" if u.skip_reason else "applied" for u in (first, second)]
            text = f"it was {found[0]} under the config and {found[1]} in the reference"
            self._differ(number, "skip", None, text, *causes.of_update(*records, number, "skip", loss, precision))
        if excess := _first_excess(loss, gradients, changes, tolerance):
            quantity, name, error, text = excess
            if samples is None and not first.batches_shared_with(second):
                self._differ(number, quantity, name, text, "data order")
            else:
                self._differ(
                    number, quantity, name, text, *causes.of_update(*records, number, quantity, error, precision)
                )

    def _compare_copies(self, number: int) -> None:
        """Compare the ranks' copies and the buffers, for faults that have not reached the loss yet."""
        first, second = self._config.updates[number - 1], self._reference.updates[number - 1]
        for name in first.drifted + second.drifted:
            self._differ(number, "change", name, f"the ranks hold different values of {name}", "ranks drift apart")
        for name, change in first.buffer_changes.items():
            constant = not any(update.buffer_changes.get(name, 1) for update in self._reference.updates)
            if constant and change > self.verdict.tolerance.loss:
                text = f"the buffer {name} changed by {change:.1e} under the config, and not in the reference"
                self._differ(number, "buffer", name, text, "buffer")
        # Other batches, or a synchronised BatchNorm's, give other statistics with reason.
        if first.has_the_batches_of(second) and not self._config.spans_batch_norms:
            errors = measure.weight_errors(
                first.buffers, {n: row for n, row in second.buffers.items() if n in first.buffers}
            )
            if odd := _first_above(errors, self.verdict.tolerance.at(number).tensor):
                self._differ(number, "buffer", odd, f"the buffer {odd} is off by {errors[odd]:.1e}", "buffer")

    def _compare_with_plain(self, compared: int) -> dict[int, str]:
        """Return, by the update's number, why a check was not made."""
        verdict, updates, unchecked = self.verdict, self._checked.updates[:compared], {}
        layouts_agree = verdict.difference is None
        # Two passes may have drawn alike by chance, so one window that shows draws speaks for all.
        draws = any(update.plain == RANDOM for update in updates)
        for number, update in enumerate(updates, 1):
            if draws or isinstance(update.plain, str):
                unchecked[number] = RANDOM if draws else str(update.plain)
            elif update.skip_reason and not (update.skip_reason == "nonfinite" and math.isnan(update.loss)):
                unchecked[number] = "the update was skipped"
            elif doubt := self._compare_one_with_plain(number, update, update.plain):
                unchecked[number] = doubt
        if 1 in unchecked:
            verdict.notes.append(f"The plain large-batch check was not made: {unchecked[1]}.")
        else:
            verdict.plain_check = verdict.plain_checks[0]
        longest = max(len(update.batches) for update in updates)
        is_precise = self._checked.precision == "fp32"
        verdict.independent = is_precise and any(
            len(updates[row.update - 1].batches) >= min(2, longest) for row in verdict.plain_checks
        )
        plains = [u.plain for u in self._reference.updates if isinstance(u.plain, Gradient) and len(u.batches) > 1]
        if self._reference.batch_norms or plains:
            verdict.depends_on_the_batch = bool(self._reference.batch_norms) or any(
                p.depends_on_the_batch for p in plains
            )
        may_help = not is_precise or draws or updates[0].plain == NOT_ONE_PROCESS
        may_help |= bool(self._checked.batch_norms) and not verdict.independent
        verdict.wants_proof = updates[0].plain != SWITCHED_OFF
        verdict.needs_isolation = layouts_agree and may_help and verdict.wants_proof
        return unchecked

    def _compare_one_with_plain(self, number: int, update: Update, plain: Gradient) -> str | None:
        """Compare one update. If it differs for a reason that is no fault, return that reason."""
        # Both start from the same weights, so the tolerance does not grow.
        tolerance = TOLERANCES[self._checked.precision]
        loss = measure.relative(update.loss, plain.loss, measure.loss_scale(update.batches))
        gradients = measure.gradient_errors(update.raw_gradients, plain.sketches, tolerance)
        row = ComparedRow(
            update=number,
            samples=update.true_samples or update.samples,
            same_samples=True,
            loss=update.loss,
            reference_loss=plain.loss,
            loss_error=loss,
            gradient_error=max(gradients.values()),
            change_error=None,
            added=update.added,
        )
        excess = _first_excess(loss, gradients, {}, tolerance)
        if excess and plain.doubt:
            return plain.doubt
        self.verdict.plain_checks.append(row)
        if excess:
            _, name, _, text = excess
            small = loss < tolerance.loss and max(gradients.values()) < 2 * tolerance.tensor
            text = f"the layouts agree, but against one plain large batch {text}"
            self._differ(number, "plain check", name, text, causes.of_plain_check(self._checked, small))
        return None


def _first_excess(
    loss: float, gradients: dict[str, float], changes: dict[str, float], tolerance: Tolerance
) -> tuple[str, str | None, float, str] | None:
    """Return the first quantity beyond its tolerance, the parameter, the error, and all that in words."""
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


def _not_covered(config: RunRecord, reference: RunRecord, compared: int, unchecked: dict[int, str]) -> list[str]:
    """List what the first `compared` updates do not cover. `unchecked` says, by number, why one had no plain check."""
    found = _without_plain_check(config, compared, unchecked) + _windows_left_out(config, reference, compared)
    pairs = list(zip(config.updates[:compared], reference.updates, strict=False))
    own = [pair for pair in pairs if not pair[0].added]
    if all(update.true_samples is None for pair in own for update in pair):
        found.append("state.samples and global_batch_size: the true number of samples is not known.")
    if any(first.buffers and not first.has_the_batches_of(second) for first, second in own):
        found.append("Buffers that follow the batches: the runs cut their windows into different ones.")
    return found + _NEVER_COVERED


def _without_plain_check(config: RunRecord, compared: int, unchecked: dict[int, str]) -> list[str]:
    found = []
    for reason in dict.fromkeys(unchecked.values()):
        numbers = [number for number in unchecked if unchecked[number] == reason]
        kinds = [config.updates[number - 1].added for number in numbers]
        own = [str(number) for number, kind in zip(numbers, kinds, strict=True) if not kind]
        names = [f"{plural(len(own), 'update')} {', '.join(own)}"] if own else []
        names += [f"the {kind} window" for kind in kinds if kind]
        which = "" if len(numbers) == compared else f" for {' and '.join(names)}"
        found.append(f"The plain large-batch check was not made{which}: {reason}.")
    return found


def _windows_left_out(config: RunRecord, reference: RunRecord, compared: int) -> list[str]:
    if isinstance(config.windows, str):
        return [f"A short and an uneven window: {config.windows}."]
    found = []
    if config.drops_last_window:
        found.append("A short window, and fillers: the script passes drop_last_window=True.")
    done = len([update for update in config.updates[:compared] if update.added])
    for number, window in enumerate(config.windows):
        if number >= done:
            reason = "the runs parted before it"
            for title, record in (("the reference", reference), ("the run under the config", config)):
                if record.failure and len(record.updates) - len(record.script_updates) == number:
                    reason = f"{title} {record.failure}"
            found.append(f"The {window.kind} window: {reason}.")
        elif window.kind == "uneven" and not all(window.sizes):
            found.append("Batches of unequal size: the script's batches have no axis along which to cut them.")
    return found
