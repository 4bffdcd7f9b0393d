"""The pieces of a report as text, as JSON, and as an HTML page that loads nothing and runs nothing."""

import json
import math
import re
import textwrap
from collections.abc import Sequence
from html import escape
from importlib import resources
from typing import Any, NamedTuple

from disttrain.logs import tags
from disttrain.report import charts
from disttrain.report.event_files import Series

# Every page of ours holds this.
MARK = "disttrain report</title>"
# The tags that have a curve per parameter or module start with these. They would crowd out the other charts.
PER_LAYER = (tags.GRADS, tags.WEIGHTS, tags.UPDATE_RATIO, tags.ACTIVATIONS)
_TEXT_WIDTH, _NUMBER_WIDTH = 100, 9


def printable(text: str) -> str:
    """Escape control characters. Names come from the user's model, and must not steer a terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def to_json(report: dict[str, Any]) -> str:
    return json.dumps(_without_nan({"format_version": 1} | report), indent=2, allow_nan=False)


def _without_nan(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nan(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


# Text


def to_text(lines: list[str], notes: list[str]) -> str:
    lines = [*lines, *(line for note in notes for line in wrapped(f"Note: {note}"))]
    return "\n".join(printable(line.rstrip()) for line in lines).rstrip()


def wrapped(text: str, indent: str = "") -> list[str]:
    return [
        indent + line
        for line in textwrap.wrap(text, _TEXT_WIDTH - len(indent), break_long_words=False, break_on_hyphens=False)
    ]


def text_table(head: list[str], rows: list[list[str]], numbers: Sequence[int] = ()) -> list[str]:
    """Return the lines of a table, or none without rows. The columns in `numbers` are aligned to the right."""
    columns = []
    for index, cells in enumerate(zip(head, *rows, strict=True)):
        width = max(map(len, cells))
        columns.append([c.rjust(max(width, _NUMBER_WIDTH)) if index in numbers else c.ljust(width) for c in cells])
    return ["  ".join(cells) for cells in zip(*columns, strict=True)] if rows else []


# HTML


def to_html(title: str, parts: list[str]) -> str:
    style = resources.files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    body = "\n".join(parts)
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{escaped(title)}: {MARK}
<style>{style}</style>
<h1>{escaped(title)}</h1>
{body}
</html>
"""


def escaped(plain: str) -> str:
    return escape(printable(plain))


def with_code(plain: str) -> str:
    """Escape text, and set what is in backticks as code."""
    return re.sub("`([^`]*)`", r"<code>\1</code>", escaped(plain))


def card(content: str, kind: str = "") -> str:
    return f'<div class="{f"card {kind}".strip()}">{content}</div>'


def swatch(colour: str, meaning: str) -> str:
    return f'<i class="swatch" style="background:{colour}"></i>{meaning}'


class Column(NamedTuple):
    """The cells of a table's column, as HTML."""

    head: str
    cells: list[str]
    foot: str = "<td>"


def column(title: str, values: Sequence[str], css: str = "") -> Column:
    style = f' class="{css}"' if css else ""
    return Column(f"<th{style}>{title}", [f"<td{style}>{escaped(value)}" for value in values])


def heat_map(title: str, rows: list[Series], css: str = "heat") -> Column:
    """Make a column that shows each row's values over the updates, with its colour scale and its axis."""
    scale = charts.HeatScale(rows)
    key = f'<span>1e{scale.low}</span><i style="background:{scale.key()}"></i><span>1e{scale.high}</span>'
    return Column(
        f'<th class="{css}">{title}<div class="axis">{key}</div>',
        [f'<td style="background:{scale.row(row)}">' for row in rows],
        f'<td><div class="axis"><span>update {scale.steps[0]}</span><span>{scale.steps[-1]}</span></div>',
    )


def html_table(title: str, names: Sequence[str], columns: list[Column], css: str = "") -> str:
    """Make a table with a row for each of `names`, or nothing without any."""
    if not names:
        return ""
    heads, cells, feet = zip(*columns, strict=True)
    rows = [f'<tr><th scope="row">{escaped(name)}{"".join(row)}\n' for name, *row in zip(names, *cells, strict=True)]
    return (
        f'<div class="scroll"><table class="{css}"><thead><tr><th>{title}{"".join(heads)}'
        f"<tbody>{''.join(rows)}<tfoot><tr><td>{''.join(feet)}</table></div>"
    )


def curves(figures: dict[str, dict[str, Series]], last_update: int, marks: list[int], legend: str) -> str:
    """Draw a chart for each title that has lines. `legend` says what the red lines at `marks` mean."""
    drawn = "".join(
        charts.line_chart(printable(title), {printable(name): lines[name] for name in lines}, last_update, marks)
        for title, lines in figures.items()
        if lines
    )
    if not drawn:
        return ""
    legend = f'<p class="quiet">{legend}</p>' if 'class="mark"' in drawn else ""
    return f'<h2>Curves by update</h2><div class="charts">{drawn}</div>{legend}'
