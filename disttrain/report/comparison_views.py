"""A comparison of two runs as text, as JSON and as a page."""

import dataclasses

from disttrain.logs import tags
from disttrain.report import charts
from disttrain.report.comparison import Comparison, gap
from disttrain.report.page import document, text, with_code
from disttrain.report.summary import printable, strict_json, wrapped

_MOST_SETTINGS, _MOST_CURVES, _MOST_LAYERS, _MOST_CHARTS = 25, 6, 8, 8
_LAYOUT_NOTE = "The settings under `layout.` change an update only by rounding, dropout and augmentation."


def _headline(found: Comparison) -> str:
    if found.compared_until is None:
        return "The runs have logged nothing at a common update."
    if found.first_update is None:
        return f"The curves agree within {found.tolerance:g} up to update {found.compared_until}."
    return f"The curves part at update {found.first_update}, by more than {found.tolerance:g}."


def _explanation(found: Comparison) -> str:
    sentences = [found.origin]
    if found.curves:
        first = found.curves[0]
        since = "" if first.agreed_at in (None, first.update - 1) else f" It last agreed at update {first.agreed_at}."
        seen = f"At update {first.update}, `{first.tag}` is {first.a:.6g} in A and {first.b:.6g} in B.{since}"
        sentences.insert(0 if first.update == found.first_update else 1, seen)
    return " ".join(filter(None, sentences))


def _about_the_settings(found: Comparison) -> str:
    if not found.settings:
        return "The recorded settings are the same." if found.a.settings and found.b.settings else ""
    more = len(found.settings) - _MOST_SETTINGS
    sentences = [f"{more} more differ; --json lists all."] if more > 0 else []
    if any(setting.name.startswith(tags.LAYOUT) for setting in found.settings):
        sentences.append(_LAYOUT_NOTE)
    return " ".join(sentences)


def _setting_rows(found: Comparison) -> list[list[str]]:
    return [[setting.name, str(setting.a), str(setting.b)] for setting in found.settings[:_MOST_SETTINGS]]


def _curve_rows(found: Comparison) -> list[list[str]]:
    return [[c.tag, str(c.update), f"{c.a:.6g}", f"{c.b:.6g}"] for c in found.curves[:_MOST_CURVES]]


def as_json(found: Comparison) -> str:
    lists = {name: list(map(dataclasses.asdict, getattr(found, name))) for name in ("settings", "curves", "layers")}
    head = {"format_version": 1, "a": str(found.a.folder), "b": str(found.b.folder), "tolerance": found.tolerance}
    head |= {"compared_until": found.compared_until, "first_update": found.first_update}
    head |= {"first_layer": found.layers[0].name if found.layers else None}
    return strict_json(head | lists | {"notes": found.notes})


def as_text(found: Comparison) -> str:
    lines = [f"A: {found.a.folder}", f"B: {found.b.folder}", "", _headline(found), *wrapped(_explanation(found), "  ")]
    lines += ["", *_columns(["setting", "A", "B"], _setting_rows(found)), *wrapped(_about_the_settings(found), "")]
    layers = [[x.name, str(x.update), x.what, f"{x.gap:.2e}"] for x in found.layers[:_MOST_LAYERS]]
    for head, rows in (
        (["curve", "parts at", "A", "B"], _curve_rows(found)),
        (["layer", "parts at", "in its", "gap"], layers),
    ):
        lines += ["", *_columns(head, rows)] if rows else []
    lines += ["", *(line for note in found.notes for line in wrapped(f"Note: {note}", ""))]
    return "\n".join(printable(line.rstrip()) for line in lines).rstrip()


def _columns(head: list[str], rows: list[list[str]]) -> list[str]:
    if not rows:
        return []
    widths = [max(map(len, column)) for column in zip(head, *rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)) for row in [head, *rows]]


def as_html(found: Comparison) -> str:
    kind = "healthy" if found.first_update is None and found.compared_until is not None else "finding"
    runs = f'<b class="c0">A</b> {text(str(found.a.folder))}<br><b class="c1">B</b> {text(str(found.b.folder))}'
    parts = [
        f'<p class="quiet runs">{runs}</p>',
        f'<div class="card {kind}"><b>{text(_headline(found))}</b> {with_code(_explanation(found))}</div>',
        *(f'<div class="card">{with_code(note)}</div>' for note in found.notes),
    ]
    if found.settings or _about_the_settings(found):
        parts += ["<h2>Settings that differ</h2>", _table(["Setting", "A", "B"], _setting_rows(found))]
        parts.append(f'<p class="quiet">{with_code(_about_the_settings(found))}</p>')
    return document("Two runs compared", [*parts, _curves(found), _layers(found)])


def _table(head: list[str], rows: list[list[str]]) -> str:
    if not rows:
        return ""
    body = "".join(f'<tr><th scope="row">{text(name)}<td>{"<td>".join(map(text, cells))}' for name, *cells in rows)
    return f'<div class="scroll"><table class="plain"><thead><tr><th>{"<th>".join(head)}<tbody>{body}</table></div>'


def _curves(found: Comparison) -> str:
    a, b = found.a, found.b
    last, marks = max(a.last_update, b.last_update), [] if found.first_update is None else [found.first_update]
    wanted = dict.fromkeys([tags.LOSS, tags.GRAD_NORM, *(parting.tag for parting in found.curves)])
    # Per-parameter families, and those that repeat another curve, would crowd out the rest.
    repeats = (tags.GRAD_NORM_CLIPPED, tags.GRADS, tags.WEIGHTS, tags.UPDATE_RATIO, tags.ACTIVATIONS)
    shown = [tag for tag in wanted if a.curve(tag) and b.curve(tag) and not tag.startswith(repeats)][:_MOST_CHARTS]
    drawn = [charts.line_chart(printable(tag), {"A": a.curve(tag), "B": b.curve(tag)}, last, marks) for tag in shown]
    ours, theirs = a.curve(tags.LOSS), b.curve(tags.LOSS)
    gaps = {step: gap(ours[step], theirs[step]) for step in ours if step in theirs}
    if any(gaps.values()):
        drawn.insert(1, charts.line_chart("Relative gap of the losses", {"gap": gaps}, last, marks))
    if not drawn:
        return ""
    legend = '<p class="quiet">Red lines mark where the runs part, and non-finite values.</p>' if marks else ""
    return f'<h2>Curves by update</h2><div class="charts">{"".join(drawn)}</div>{legend}'


def _layers(found: Comparison) -> str:
    if not found.gaps:
        return ""
    # Gaps within the tolerance are drawn as none, so that the first colour in a row is where that layer parts.
    rows = {
        name: {step: size if size > found.tolerance else 0.0 for step, size in gaps.items()}
        for name, gaps in found.gaps.items()
    }
    scale, partings = charts.HeatScale(list(rows.values())), {layer.name: layer for layer in found.layers}
    key = f'<span>1e{scale.low}</span><i style="background:{scale.key()}"></i><span>1e{scale.high}</span>'
    body = ""
    for name, gaps in rows.items():
        parting = partings.get(name)
        cells = f'{parting.update}<td>{parting.what}<td class="flag">' if parting else "<td><td>"
        cells += "first" if parting is not None and parting is found.layers[0] else ""
        body += f'<tr><th scope="row">{text(name)}<td style="background:{scale.row(gaps)}"><td class="number">{cells}\n'
    return (
        '<h2>Where the layers part</h2><div class="scroll"><table><thead><tr><th>Layer'
        f'<th class="heat wide">Relative gap<div class="axis">{key}</div><th class="number">Parts at<th>In its<th>'
        f'<tbody>{body}<tfoot><tr><td><td><div class="axis"><span>update {scale.steps[0]}</span>'
        f"<span>{scale.steps[-1]}</span></div></table></div>"
        f'<p class="quiet"><i class="swatch" style="background:{charts.ZERO}"></i>within the tolerance. The gap is the '
        "largest among the norms of the layer's gradient, update and weights.</p>"
    )
