"""The report on one run, as JSON, as text and as a page."""

import dataclasses
import math
from dataclasses import dataclass

from disttrain.logs import tags
from disttrain.report import charts, render
from disttrain.report.event_files import Series
from disttrain.report.findings import find_problems, unchecked
from disttrain.report.run import Layer, Run, finite, typical
from disttrain.wording import counted

_LEGEND = "Medians over the later half of the run. Update ratio: the size of a step over that of the weights."
_MAX_LINES, _MAX_OTHER_CURVES = 4, 6
# These have charts of their own, or no bearing on gradients.
_NOT_OTHER_CURVES = (
    *(f"{section}/" for section in (tags.TRAIN, tags.LEARNING_RATE, tags.SPEED, tags.MEMORY)),
    *render.PER_LAYER,
)


@dataclass
class LayerSummary:
    name: str
    grad_norm: float
    first_grad_norm: float
    max_grad_norm: float
    weight_norm: float
    update_ratio: float
    # The kinds of the findings that name this layer.
    findings: list[str]

    @property
    def flags(self) -> str:
        return ", ".join(kind.replace("_", " ") for kind in self.findings)


class Summary:
    def __init__(self, run: Run) -> None:
        self.run, self.findings, self.notes = run, find_problems(run), run.notes + unchecked(run)
        self._named_layers = [(finding.kind, set(finding.layers)) for finding in self.findings]
        self.layers = [self._summarise(layer) for layer in run.layers]

    def _summarise(self, layer: Layer) -> LayerSummary:
        norms = list(finite(layer.grad_norm).values()) or [math.nan]
        return LayerSummary(
            name=layer.name,
            grad_norm=typical(layer.grad_norm),
            first_grad_norm=norms[0],
            max_grad_norm=max(norms),
            weight_norm=typical(layer.weight_norm),
            update_ratio=typical(layer.update_ratio),
            findings=[kind for kind, names in self._named_layers if layer.name in names],
        )

    def _headline(self) -> str:
        run = self.run
        parts = [f"logged up to update {run.last_update}"]
        if losses := list(finite(run.curve(tags.LOSS)).values()):
            parts.append(f"loss {losses[0]:.4g} at first, {losses[-1]:.4g} at last")
        if skipped := _last(run.curve(tags.SKIPPED_UPDATES), 0):
            parts.append(f"{skipped:.0f} skipped")
        if run.frozen:
            parts.append(f"{counted(len(run.frozen), 'more layer')} frozen or without gradient logs")
        return "; ".join(parts)

    def as_json(self) -> str:
        run = self.run
        report = {
            "run_dir": str(run.folder),
            "last_update": run.last_update,
            "last_loss": _last(finite(run.curve(tags.LOSS)), math.nan),
            "skipped_updates": _last(run.curve(tags.SKIPPED_UPDATES), math.nan),
            "findings": [dataclasses.asdict(finding) for finding in self.findings],
            "layers": [dataclasses.asdict(layer) for layer in self.layers],
            "frozen_layers": [layer.name for layer in run.frozen],
            "incidents": run.incidents,
            "interruptions": run.interruptions,
            "settings": run.settings,
            "notes": self.notes,
        }
        return render.to_json(report)

    def as_text(self) -> str:
        lines, rows = [f"{self.run.folder}: {self._headline()}", ""], []
        for layer in self.layers:
            values = layer.grad_norm, layer.first_grad_norm, layer.max_grad_norm, layer.weight_norm, layer.update_ratio
            rows.append([layer.name, *map(_scientific, values), layer.flags])
        if rows:
            head = ["layer", "grad norm", "(first)", "(max)", "weight norm", "update ratio", ""]
            lines += [*render.text_table(head, rows, numbers=range(1, 6)), _LEGEND, ""]
        for finding in self.findings:
            lines += [finding.title, *render.wrapped(finding.message, "  "), *render.wrapped(finding.advice, "  "), ""]
        if not self.findings:
            lines += ["No findings.", ""]
        return render.to_text(lines, self.notes)

    def as_html(self) -> str:
        parts = [f'<p class="quiet">{render.escaped(self._headline().capitalize())}.</p>']
        for finding in self.findings:
            title, advice = render.escaped(finding.title), render.escaped(finding.advice)
            content = f'<b>{title}.</b> {render.with_code(finding.message)}<div class="quiet">{advice}</div>'
            parts.append(render.card(content, "finding"))
        if not self.findings:
            parts.append(render.card("<b>No findings.</b>", "healthy"))
        parts += [render.card(render.escaped(note)) for note in self.notes]
        return render.to_html(
            str(self.run.folder), [*parts, self._heat_maps(), _curves(self.run), _incidents(self.run)]
        )

    def _heat_maps(self) -> str:
        if not self.layers:
            return ""

        def medians(title: str, field: str) -> render.Column:
            return render.column(title, [_scientific(getattr(layer, field)) for layer in self.layers], "number")

        columns = []
        for title, field in {"Gradient norm": "grad_norm", "Update ratio": "update_ratio"}.items():
            if any(series := [getattr(layer, field) for layer in self.run.layers]):
                columns += [render.heat_map(title, series), medians("median", field)]
        columns += [medians("Weight norm", "weight_norm"), render.column("", [x.flags for x in self.layers], "flag")]
        table = render.html_table("Layer", [layer.name for layer in self.layers], columns)
        colours = {charts.ZERO: "exactly zero", charts.NONFINITE: "NaN or inf", charts.MISSING: "not logged"}
        key = " ".join(render.swatch(colour, meaning) for colour, meaning in colours.items())
        return f'<h2>Layers over time</h2>{table}<p class="quiet">{key}<br>{_LEGEND}</p>'


def _curves(run: Run) -> str:
    def named(**by_name: str) -> dict[str, Series]:
        return {name: run.curve(tag) for name, tag in by_name.items() if run.curve(tag)}

    def if_ever(tag: str) -> dict[str, Series]:
        return named(value=tag) if any(run.curve(tag).values()) else {}

    norms = named(unclipped=tags.GRAD_NORM, clipped=tags.GRAD_NORM_CLIPPED)
    if not if_ever(tags.CLIPPED_SHARE):
        norms.pop("clipped", None)
    figures = {
        "Loss": named(total=tags.LOSS) | run.curves_under(tags.LOSS),
        "Gradient norm": norms or named(total=tags.total_of(tags.GRADS_NORM)),
        "Learning rate": run.curves_under(tags.LEARNING_RATE),
        "Share of updates clipped": if_ever(tags.CLIPPED_SHARE),
        "Skipped updates": if_ever(tags.SKIPPED_UPDATES),
        "Loss scale": named(value=tags.LOSS_SCALE),
        "Gradient noise scale": named(value=tags.NOISE_SCALE),
    }
    others = [tag for tag in run.curves if not any(f"/{family}" in f"/{tag}" for family in _NOT_OTHER_CURVES)]
    figures |= {tag: named(value=tag) for tag in others[:_MAX_OTHER_CURVES]}
    incidents = [incident["iteration"] for incident in [*run.incidents, *run.interruptions]]
    figures = {title: dict(list(lines.items())[:_MAX_LINES]) for title, lines in figures.items()}
    return render.curves(figures, run.last_update, incidents, "Red lines mark incidents and non-finite values.")


def _incidents(run: Run) -> str:
    records = sorted([*run.incidents, *run.interruptions], key=lambda record: record["iteration"])
    items = [f"<li>{render.escaped(str(record.get('message') or record['iteration']))}" for record in records]
    return f"<h2>Incidents</h2><ul>{''.join(items)}</ul>" if items else ""


def _scientific(value: float) -> str:
    return "-" if math.isnan(value) else f"{value:.2e}" if value else "0"


def _last(series: Series, default: float) -> float:
    return series[max(series)] if series else default
