"""The report on two runs: which settings differ, where their curves part, and in which layer that starts."""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from disttrain.logs import tags
from disttrain.report import charts, render
from disttrain.report.event_files import Series
from disttrain.report.run import Layer, Run, finite
from disttrain.wording import counted

# Relative gaps that rounding alone stays below, for a while.
TOLERANCE, LOW_PRECISION_TOLERANCE = 1e-4, 2e-2
# The fields of `Layer`, and their names in the report. Within one update, each follows from the one before.
_NORMS = {"grad_norm": "gradient", "update_ratio": "update", "weight_norm": "weights"}
_NOT_SET = "(not set)"
# These are about the machine, or add up over an interval that the logger chose.
_NOT_COMPARED = (f"{tags.SPEED}/", f"{tags.MEMORY}/", tags.CLIPPED_SHARE, tags.LOSS_SCALE, tags.NOISE_SCALE)
# A norm below this share of the largest layer's is rounding noise, as is the gradient of a bias before a BatchNorm.
_NOISE = 1e-5
_MAX_SETTINGS, _MAX_CURVES, _MAX_LAYERS, _MAX_CHARTS = 25, 6, 8, 8


@dataclass
class SettingDifference:
    name: str
    a: Any
    b: Any


@dataclass
class CurveDifference:
    """The first update at which a curve differs."""

    tag: str
    update: int
    a: float
    b: float
    # The last update before it at which both runs logged this, if any.
    agreed_at: int | None


@dataclass
class LayerDifference:
    """The first update at which one of a layer's norms differs."""

    name: str
    update: int
    # One of the values of _NORMS.
    what: str
    gap: float


class Comparison:
    def __init__(self, a: Run, b: Run, tolerance: float | None) -> None:
        is_rounded = any(run.settings.get("precision", "fp32") != "fp32" for run in (a, b))
        self.a, self.b, self.tolerance = a, b, tolerance or (LOW_PRECISION_TOLERANCE if is_rounded else TOLERANCE)
        self.settings = _compare_settings(a.settings, b.settings) if a.settings and b.settings else []
        common = [tag for tag in a.curves if tag in b.curves and not tag.startswith(_NOT_COMPARED)]
        self.curves = [found for tag in common if (found := self._compare_curve(tag))]
        self.curves.sort(key=lambda curve: (curve.update, curve.tag != tags.LOSS))
        # By layer, the largest gap among its norms at each update.
        self.gaps: dict[str, Series] = {}
        # The likeliest origin comes first.
        self.layers = self._by_likelihood(self._compare_layers())
        self.first_update = min([x.update for x in self.curves] + [x.update for x in self.layers], default=None)
        steps = [a.curves[tag].keys() & b.curves[tag].keys() for tag in common] + list(map(set, self.gaps.values()))
        self.compared_until = max((max(some) for some in steps if some), default=None)
        self.notes = list(self._notes())

    def _compare_curve(self, tag: str) -> CurveDifference | None:
        agreed_at, theirs = None, self.b.curves[tag]
        for step, value in self.a.curves[tag].items():
            if step in theirs:
                if _gap(value, theirs[step]) > self.tolerance:
                    return CurveDifference(tag, step, value, theirs[step], agreed_at)
                agreed_at = step
        return None

    def _compare_layers(self) -> list[LayerDifference]:
        """Fill in `gaps`, and return the first difference of each layer that has one."""
        ours, theirs = _layers_of(self.a), _layers_of(self.b)
        gaps: dict[str, Series] = {name: {} for name in ours if name in theirs}
        differences: dict[str, LayerDifference] = {}
        for field, what in _NORMS.items():
            floors: Series = {}
            for name in gaps if field == "grad_norm" else ():
                for step, norm in finite(ours[name].grad_norm).items():
                    floors[step] = max(floors.get(step, 0.0), _NOISE * norm / self.tolerance)
            for name, by_step in gaps.items():
                first, second = getattr(ours[name], field), getattr(theirs[name], field)
                for step in sorted(first.keys() & second.keys()):
                    gap = _gap(first[step], second[step], floors.get(step, 0.0))
                    by_step[step] = max(by_step.get(step, 0.0), gap)
                    if gap > self.tolerance and (name not in differences or step < differences[name].update):
                        differences[name] = LayerDifference(name, step, what, gap)
        self.gaps = {name: dict(sorted(by_step.items())) for name, by_step in gaps.items() if by_step}
        return list(differences.values())

    def _by_likelihood(self, layers: list[LayerDifference]) -> list[LayerDifference]:
        ours, theirs, order = _layers_of(self.a), _layers_of(self.b), list(self.gaps)

        def last_gradient_first(layer: LayerDifference) -> tuple[float, ...]:
            # The backward pass starts at the last layer, and carries a difference to all that come before.
            is_gradient = layer.what == "gradient"
            return layer.update, not is_gradient, -order.index(layer.name) if is_gradient else -layer.gap

        def furthest_weights_first(layer: LayerDifference) -> tuple[float, ...]:
            # Weights that have parted change all gradients alike, and their own layer's norms the most.
            gap = _gap(*(side[layer.name].weight_norm.get(layer.update, math.nan) for side in (ours, theirs)))
            return layer.update, -gap if gap > self.tolerance else 0, -self.gaps[layer.name][layer.update]

        if layers and self._loss_agrees(min(layer.update for layer in layers)):
            return sorted(layers, key=last_gradient_first)
        return sorted(layers, key=furthest_weights_first)

    def _loss_agrees(self, update: int) -> bool:
        is_logged = all(update in run.curve(tags.LOSS) for run in (self.a, self.b))
        return is_logged and not any(curve.tag == tags.LOSS and curve.update <= update for curve in self.curves)

    # In words

    def _headline(self) -> str:
        if self.compared_until is None:
            return "The runs have logged nothing at a common update."
        if self.first_update is None:
            return f"The curves agree within {self.tolerance:g} up to update {self.compared_until}."
        return f"The curves part at update {self.first_update}, by more than {self.tolerance:g}."

    def _explanation(self) -> str:
        sentences = [self._origin()]
        if self.curves:
            first = self.curves[0]
            since = (
                "" if first.agreed_at in (None, first.update - 1) else f" It last agreed at update {first.agreed_at}."
            )
            seen = f"At update {first.update}, `{first.tag}` is {first.a:.6g} in A and {first.b:.6g} in B.{since}"
            sentences.insert(0 if first.update == self.first_update else 1, seen)
        return " ".join(filter(None, sentences))

    def _origin(self) -> str:
        if not self.layers:
            return ""
        first, *others = (layer for layer in self.layers if layer.update == self.layers[0].update)
        size = f"by {first.gap:.2%}" if math.isfinite(first.gap) else "in being finite"
        verb = "differ" if first.what == "weights" else "differs"
        seen = f"`{first.name}`, whose {first.what} {verb} {size} at update {first.update}"
        if not others:
            return f"It starts in {seen}. No other layer differs there."
        everywhere = len(others) + 1 == sum(first.update in gaps for gaps in self.gaps.values())
        if not self._loss_agrees(first.update):
            advice = (
                " Log with watch(norms_every=1) to see where it starts." if first.update != self.first_update else ""
            )
            return (
                f"The loss has parted by then, so {counted(len(others) + 1, 'layer')} differ at once. The furthest "
                f"apart is {seen}.{advice}"
            )
        if first.what == "gradient":
            return f"The loss still agrees, so it starts in the backward pass, at {seen}. Earlier layers inherit that."
        if everywhere:
            return (
                f"The loss and the gradients still agree, so it starts in the optimizer, in all layers, most in {seen}."
            )
        return f"It starts in {seen}, and in {counted(len(others), 'more layer')}. The gradients still agree."

    def _notes(self) -> Iterator[str]:
        for label, run, other in (("A", self.a, self.b), ("B", self.b, self.a)):
            yield from (f"{label}: {note}" for note in run.notes)
            yield from (f"{label}: {record.get('message')}" for record in run.interruptions)
            if not run.settings:
                yield f"{label} has not recorded its settings, so they are not compared."
            theirs = _layers_of(other)
            if theirs and (only := [name for name in _layers_of(run) if name not in theirs]):
                yield f"Only {label} has logged {counted(len(only), 'layer')}, such as `{only[0]}`."
        if not self.gaps:
            yield "The runs have no layer's norms at a common update. Log both with the same `logger.watch(trainer)`."
        if self.a.last_update != self.b.last_update:
            yield f"A is logged up to update {self.a.last_update}, and B up to {self.b.last_update}."

    def _about_the_settings(self) -> str:
        if not self.settings:
            return "The recorded settings are the same." if self.a.settings and self.b.settings else ""
        more = len(self.settings) - _MAX_SETTINGS
        sentences = [f"{more} more differ; --json lists all."] if more > 0 else []
        if any(setting.name.startswith(tags.LAYOUT) for setting in self.settings):
            sentences.append(
                "The settings under `layout.` change an update only by rounding, dropout and augmentation."
            )
        return " ".join(sentences)

    # The three forms

    def as_json(self) -> str:
        report = {
            "a": str(self.a.folder),
            "b": str(self.b.folder),
            "tolerance": self.tolerance,
            "compared_until": self.compared_until,
            "first_update": self.first_update,
            "first_layer": self.layers[0].name if self.layers else None,
            **{name: list(map(dataclasses.asdict, getattr(self, name))) for name in ("settings", "curves", "layers")},
            "notes": self.notes,
        }
        return render.to_json(report)

    def as_text(self) -> str:
        settings = [[x.name, str(x.a), str(x.b)] for x in self.settings[:_MAX_SETTINGS]]
        curves = [[x.tag, str(x.update), f"{x.a:.6g}", f"{x.b:.6g}"] for x in self.curves[:_MAX_CURVES]]
        layers = [[x.name, str(x.update), x.what, f"{x.gap:.2e}"] for x in self.layers[:_MAX_LAYERS]]
        sections = [
            [f"A: {self.a.folder}", f"B: {self.b.folder}"],
            [self._headline(), *render.wrapped(self._explanation(), "  ")],
            [*render.text_table(["setting", "A", "B"], settings), *render.wrapped(self._about_the_settings())],
            render.text_table(["curve", "parts at", "A", "B"], curves),
            render.text_table(["layer", "parts at", "in its", "gap"], layers),
        ]
        return render.to_text([line for section in sections if section for line in (*section, "")], self.notes)

    def as_html(self) -> str:
        kind = "healthy" if self.first_update is None and self.compared_until is not None else "finding"
        a, b = (render.escaped(str(run.folder)) for run in (self.a, self.b))
        parts = [
            f'<p class="quiet runs"><b class="c0">A</b> {a}<br><b class="c1">B</b> {b}</p>',
            render.card(f"<b>{self._headline()}</b> {render.with_code(self._explanation())}", kind),
            *(render.card(render.with_code(note)) for note in self.notes),
        ]
        if self.settings or self._about_the_settings():
            shown = self.settings[:_MAX_SETTINGS]
            columns = [render.column("A", [str(x.a) for x in shown]), render.column("B", [str(x.b) for x in shown])]
            parts += [
                "<h2>Settings that differ</h2>",
                render.html_table("Setting", [setting.name for setting in shown], columns, "plain"),
                f'<p class="quiet">{render.with_code(self._about_the_settings())}</p>',
            ]
        return render.to_html("Two runs compared", [*parts, self._charts(), self._heat_map()])

    def _charts(self) -> str:
        a, b = self.a, self.b
        wanted = dict.fromkeys([tags.LOSS, tags.GRAD_NORM, *(curve.tag for curve in self.curves)])
        left_out = (tags.GRAD_NORM_CLIPPED, *render.PER_LAYER)
        shown = [tag for tag in wanted if a.curve(tag) and b.curve(tag) and not tag.startswith(left_out)]
        figures = [(tag, {"A": a.curve(tag), "B": b.curve(tag)}) for tag in shown[:_MAX_CHARTS]]
        ours, theirs = a.curve(tags.LOSS), b.curve(tags.LOSS)
        gaps = {step: _gap(ours[step], theirs[step]) for step in ours if step in theirs}
        if any(gaps.values()):
            figures.insert(1, ("Relative gap of the losses", {"gap": gaps}))
        marks = [] if self.first_update is None else [self.first_update]
        legend = "Red lines mark where the runs part, and non-finite values."
        return render.curves(dict(figures), max(a.last_update, b.last_update), marks, legend)

    def _heat_map(self) -> str:
        if not self.gaps:
            return ""
        # Gaps within the tolerance are drawn as none, so that the first colour in a row is where that layer parts.
        rows = [{step: gap if gap > self.tolerance else 0.0 for step, gap in row.items()} for row in self.gaps.values()]
        by_name = {layer.name: layer for layer in self.layers}
        layers = [by_name.get(name) for name in self.gaps]
        columns = [
            render.heat_map("Relative gap", rows, "heat wide"),
            render.column("Parts at", [str(layer.update) if layer else "" for layer in layers], "number"),
            render.column("In its", [layer.what if layer else "" for layer in layers]),
            render.column("", ["first" if layer and layer is self.layers[0] else "" for layer in layers], "flag"),
        ]
        return (
            f"<h2>Where the layers part</h2>{render.html_table('Layer', list(self.gaps), columns)}"
            f'<p class="quiet">{render.swatch(charts.ZERO, "within the tolerance")}. The gap is the largest among the '
            "norms of the layer's gradient, update and weights.</p>"
        )


def _compare_settings(a: dict[str, Any], b: dict[str, Any]) -> list[SettingDifference]:
    """Those of the modules come after the others, and those of the layout last."""
    pairs = [SettingDifference(name, a.get(name, _NOT_SET), b.get(name, _NOT_SET)) for name in a | b]
    pairs.sort(key=lambda pair: (pair.name.startswith(tags.LAYOUT), pair.name.startswith(tags.MODULES)))
    return [pair for pair in pairs if pair.a != pair.b]


def _gap(first: float, second: float, floor: float = 0.0) -> float:
    if first == second or (math.isnan(first) and math.isnan(second)):
        return 0.0
    if not math.isfinite(first) or not math.isfinite(second):
        return math.inf
    return abs(first - second) / max(abs(first), abs(second), floor)


def _layers_of(run: Run) -> dict[str, Layer]:
    return {layer.name: layer for layer in [*run.layers, *run.frozen]}
