"""The report as plain data, and as text for a terminal."""

import dataclasses
import json
import math
import textwrap
from dataclasses import dataclass
from typing import Any

from disttrain.logs import tags
from disttrain.report.event_files import Series
from disttrain.report.finding import Finding
from disttrain.report.findings import find_problems, unchecked
from disttrain.report.run import Run, finite, typical
from disttrain.wording import counted

_WIDTH = 100
LEGEND = "Medians over the later half of the run. Update ratio: the size of a step over that of the weights."


@dataclass
class SummaryRow:
    name: str
    grad_norm: float
    first_grad_norm: float
    max_grad_norm: float
    weight_norm: float
    update_ratio: float
    # The kinds of the findings that name this layer.
    findings: list[str]


@dataclass
class Summary:
    run: Run
    rows: list[SummaryRow]
    findings: list[Finding]
    notes: list[str]

    @property
    def headline(self) -> str:
        run = self.run
        parts = [f"logged up to update {run.last_update}"]
        if losses := list(finite(run.curve(tags.LOSS)).values()):
            parts.append(f"loss {losses[0]:.4g} at first, {losses[-1]:.4g} at last")
        if skipped := _last(run.curve(tags.SKIPPED_UPDATES), 0):
            parts.append(f"{skipped:.0f} skipped")
        if run.frozen:
            parts.append(f"{counted(len(run.frozen), 'more layer')} frozen or without gradient logs")
        return "; ".join(parts)


def summarize(run: Run) -> Summary:
    findings = find_problems(run)
    named = [(finding.kind, set(finding.layers)) for finding in findings]
    rows = []
    for layer in run.layers:
        norms = list(finite(layer.grad_norm).values()) or [math.nan]
        kinds = [kind for kind, names in named if layer.name in names]
        rows.append(
            SummaryRow(
                name=layer.name,
                grad_norm=typical(layer.grad_norm),
                first_grad_norm=norms[0],
                max_grad_norm=max(norms),
                weight_norm=typical(layer.weight_norm),
                update_ratio=typical(layer.update_ratio),
                findings=kinds,
            )
        )
    return Summary(run, rows, findings, run.notes + unchecked(run))


def as_json(summary: Summary) -> str:
    run = summary.run
    report = {
        "format_version": 1,
        "run_dir": str(run.folder),
        "last_update": run.last_update,
        "last_loss": _last(finite(run.curve(tags.LOSS)), math.nan),
        "skipped_updates": _last(run.curve(tags.SKIPPED_UPDATES), math.nan),
        "findings": [dataclasses.asdict(finding) for finding in summary.findings],
        "layers": [dataclasses.asdict(row) for row in summary.rows],
        "frozen_layers": [layer.name for layer in run.frozen],
        "incidents": run.incidents,
        "interruptions": run.interruptions,
        "settings": run.settings,
        "notes": summary.notes,
    }
    return strict_json(report)


def strict_json(report: dict[str, Any]) -> str:
    return json.dumps(_without_nan(report), indent=2, allow_nan=False)


def as_text(summary: Summary) -> str:
    lines = [f"{summary.run.folder}: {summary.headline}", ""]
    if summary.rows:
        width = max(len("layer"), *(len(row.name) for row in summary.rows))
        columns = "{:<" + str(width) + "}  {:>9}  {:>9}  {:>9}  {:>11}  {:>12}  {}"
        lines.append(columns.format("layer", "grad norm", "(first)", "(max)", "weight norm", "update ratio", ""))
        for row in summary.rows:
            values = (row.grad_norm, row.first_grad_norm, row.max_grad_norm, row.weight_norm, row.update_ratio)
            lines.append(columns.format(row.name, *map(scientific, values), flags(row)))
        lines += [LEGEND, ""]
    for finding in summary.findings:
        lines += [finding.title, *wrapped(finding.message, "  "), *wrapped(finding.advice, "  "), ""]
    if not summary.findings:
        lines += ["No findings.", ""]
    for note in summary.notes:
        lines += wrapped(f"Note: {note}", "")
    return "\n".join(printable(line.rstrip()) for line in lines).rstrip()


def scientific(value: float) -> str:
    return "-" if math.isnan(value) else f"{value:.2e}" if value else "0"


def flags(row: SummaryRow) -> str:
    return ", ".join(kind.replace("_", " ") for kind in row.findings)


def printable(text: str) -> str:
    """Names come from the user's model, and must not steer a terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def wrapped(text: str, indent: str) -> list[str]:
    return textwrap.wrap(
        text, _WIDTH, initial_indent=indent, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )


def _last(series: Series, default: float) -> float:
    return series[max(series)] if series else default


def _without_nan(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nan(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
