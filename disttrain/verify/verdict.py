"""A verdict, and its forms as text and as JSON."""

import dataclasses
import json
import math
import textwrap
from dataclasses import dataclass, field
from typing import Any

from disttrain.verify.measure import Tolerance
from disttrain.wording import counted

_COLUMNS = "{:>12}  {:>12}  {:>11}  {:>11}  {:>10}  {:>14}  {:>12}"
_SAME = {True: "same", False: "differ", None: "?"}
_KINDS = {
    True: ["A sample's loss depends on its batch, so the loader's batch size is a part of this model. Keep it fixed."],
    False: ["The model treats each sample by itself, so any loader batch size gives the same update."],
    None: [],
}


@dataclass
class ComparedRow:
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
    # "short" or "uneven", for a window that verify added.
    added: str | None = None


@dataclass
class Mismatch:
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
    # The script's own updates, and those that verify added after them.
    updates: list[ComparedRow] = field(default_factory=list)
    added_updates: list[ComparedRow] = field(default_factory=list)
    # The reference against plain PyTorch: its first update, and all that could be checked.
    plain_check: ComparedRow | None = None
    plain_checks: list[ComparedRow] = field(default_factory=list)
    # Whether those could have shown a fault that both runs share. A window of one batch hides most.
    independent: bool = False
    # Whether the loader's batch size is a part of the model, as with BatchNorm. None where that was not found out.
    depends_on_the_batch: bool | None = None
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    not_covered: list[str] = field(default_factory=list)
    difference: Mismatch | None = None
    # Whether a run for the plain check alone may settle what the reference has left open.
    needs_isolation: bool = False
    # False if the user has asked to compare only the layouts.
    wants_proof: bool = True

    @property
    def outcome(self) -> str:
        if self.difference:
            return "different"
        return "agree" if self.independent or not self.wants_proof else "no proof"


def as_text(verdict: Verdict) -> str:
    lines = [f"config:    {verdict.config}", f"reference: {verdict.reference}", ""]
    if verdict.updates:
        titles = ("update", "samples", "loss", "reference", "loss error", "gradient error", "change error")
        lines.append(_COLUMNS.format(*titles))
        lines += [_line(row.added or row.update, row) for row in verdict.updates + verdict.added_updates]
        lines += [_line(f"plain {row.added or row.update}", row) for row in verdict.plain_checks]
        tolerance = verdict.tolerance
        limits = map(_error, (tolerance.loss, tolerance.tensor, tolerance.tensor))
        lines += [_COLUMNS.format("limit", "", "", "", *limits) + "  x sqrt(update)", ""]
    lines += _list("The script gave these warnings:", verdict.warnings) + _list("Not covered:", verdict.not_covered)
    lines += [note for note in verdict.notes if not note.startswith("The plain large-batch check")]
    if found := verdict.difference:
        lines += [f"DIFFERENT {_when(verdict, found)}: {found.description}.", f"Likely cause: {found.cause}."]
        lines += textwrap.wrap(found.advice, 100)
    else:
        lines += _KINDS[verdict.depends_on_the_batch]
        lines.append(_agreement(verdict))
    return "\n".join(lines)


def _list(title: str, items: list[str]) -> list[str]:
    return [title, *(f"- {item}" for item in items), ""] if items else []


def _when(verdict: Verdict, found: Mismatch) -> str:
    if not found.update:
        return "before the first update"
    added = next((row.added for row in verdict.added_updates if row.update == found.update), None)
    if added or found.quantity == "failure":
        return f"at update {found.update}, {f'the {added}' if added else 'a'} window that verify added"
    return f"at update {found.update}"


def _agreement(verdict: Verdict) -> str:
    own, added, checked = len(verdict.updates), len(verdict.added_updates), len(verdict.plain_checks)
    same = f"{verdict.outcome.upper()}: both runs made the same {f'{own} updates' if own > 1 else 'update'}"
    if added:
        same += f" and {counted(added, 'added one')}"
    if not verdict.independent:
        return f"{same}, but this is no proof: without the plain check in float32, a fault that they share goes unseen."
    if checked < own + added:
        return f"{same}. The plain check was made for only {checked} of them, and passed."
    plain = "a plain loop over the loader's batches" if verdict.depends_on_the_batch else "one plain large batch"
    return f"{same}, and each matches {plain}."


def as_json(verdict: Verdict) -> str:
    fields = {"verdict": verdict.outcome} | dataclasses.asdict(verdict)
    del fields["needs_isolation"], fields["wants_proof"]
    return json.dumps(_finite(fields), indent=2)


def _line(label: int | str, row: ComparedRow) -> str:
    errors = map(_error, (row.loss_error, row.gradient_error, row.change_error))
    samples = f"{row.samples} {_SAME[row.same_samples]}"
    line = _COLUMNS.format(label, samples, f"{row.loss:#.6g}", f"{row.reference_loss:#.6g}", *errors)
    return f"{line}  skipped ({row.skipped})" if row.skipped else line


def _error(error: float | None) -> str:
    return "-" if error is None else f"{error:.1e}"


def _finite(value: Any) -> Any:
    """Replace NaN and infinity, which JSON lacks, with None."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
