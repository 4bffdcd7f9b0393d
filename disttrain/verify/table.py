"""A verdict as text, and as JSON."""

import dataclasses
import json
import math
import textwrap
from typing import Any

from disttrain.verify.compare import Row, Verdict

_COLUMNS = "{:>6}  {:>12}  {:>11}  {:>11}  {:>10}  {:>14}  {:>12}"
_SAME = {True: "same", False: "differ", None: "?"}


def as_text(verdict: Verdict) -> str:
    lines = [f"config:    {verdict.config}", f"reference: {verdict.reference}", ""]
    if verdict.updates:
        titles = ("update", "samples", "loss", "reference", "loss error", "gradient error", "change error")
        lines += [_COLUMNS.format(*titles), *(_line(row.update, row) for row in verdict.updates)]
        lines += [_line("plain", verdict.plain_check)] if verdict.plain_check else []
        tolerance = verdict.tolerance
        limits = map(_error, (tolerance.loss, tolerance.tensor, tolerance.tensor))
        lines += [_COLUMNS.format("limit", "", "", "", *limits) + "  x sqrt(update)", ""]
    lines += verdict.notes
    if found := verdict.difference:
        when = f"at update {found.update}" if found.update else "before the first update"
        lines += [f"DIFFERENT {when}: {found.description}.", f"Likely cause: {found.cause}."]
        lines += textwrap.wrap(found.advice, 100)
    else:
        count = len(verdict.updates)
        plain = ", and the first matches one plain large batch" if verdict.plain_check else ""
        lines.append(f"AGREE: both runs made the same {f'{count} updates' if count > 1 else 'update'}{plain}.")
    return "\n".join(lines)


def as_json(verdict: Verdict) -> str:
    fields = {"verdict": "different" if verdict.difference else "agree"} | dataclasses.asdict(verdict)
    return json.dumps(_finite(fields), indent=2)


def _line(label: int | str, row: Row) -> str:
    errors = map(_error, (row.loss_error, row.gradient_error, row.change_error))
    samples = f"{row.samples} {_SAME[row.same_samples]}"
    line = _COLUMNS.format(label, samples, f"{row.loss:#.6g}", f"{row.reference_loss:#.6g}", *errors)
    return f"{line}  skipped ({row.skipped})" if row.skipped else line


def _error(error: float | None) -> str:
    return "-" if error is None else f"{error:.1e}"


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
