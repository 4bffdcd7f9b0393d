"""Two runs side by side: what differs in their settings, where their curves part, and in which layer that starts."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from disttrain.logs import tags
from disttrain.report.event_files import Series
from disttrain.report.run import Layer, Run
from disttrain.wording import counted

# Relative gaps that rounding alone stays below, for a while.
TOLERANCE, LOW_PRECISION_TOLERANCE = 1e-4, 2e-2
# Within one update, each of these follows from the one before.
KINDS = {"grad_norm": "gradient", "update_ratio": "update", "weight_norm": "weights"}
NOT_SET = "(not set)"
# These are about the machine, or add up over an interval that the logger chose.
_NOT_COMPARED = (f"{tags.SPEED}/", f"{tags.MEMORY}/", tags.CLIPPED_SHARE, tags.LOSS_SCALE, tags.NOISE_SCALE)
# A norm below this share of the largest layer's is rounding noise, as is the gradient of a bias before a BatchNorm.
_NOISE = 1e-5


@dataclass
class Setting:
    name: str
    a: Any
    b: Any


@dataclass
class Parting:
    tag: str
    update: int
    a: float
    b: float
    # The last update before it at which both runs logged this, if any.
    agreed_at: int | None


@dataclass
class LayerParting:
    name: str
    update: int
    # One of the values of KINDS.
    what: str
    gap: float


@dataclass
class Comparison:
    a: Run
    b: Run
    tolerance: float
    settings: list[Setting] = field(default_factory=list)
    # Earliest first.
    curves: list[Parting] = field(default_factory=list)
    # For each layer that parts, the likeliest origin first.
    layers: list[LayerParting] = field(default_factory=list)
    # By layer, the largest gap among its norms at each update.
    gaps: dict[str, Series] = field(default_factory=dict)
    # The last update that both have logged.
    compared_until: int | None = None
    origin: str = ""
    notes: list[str] = field(default_factory=list)

    @property
    def first_update(self) -> int | None:
        return min([curve.update for curve in self.curves] + [layer.update for layer in self.layers], default=None)


def compare(a: Run, b: Run, tolerance: float | None) -> Comparison:
    is_rounded = any(run.settings.get("precision", "fp32") != "fp32" for run in (a, b))
    found = Comparison(a, b, tolerance or (LOW_PRECISION_TOLERANCE if is_rounded else TOLERANCE))
    if a.settings and b.settings:
        pairs = {
            name: (a.settings.get(name, NOT_SET), b.settings.get(name, NOT_SET)) for name in a.settings | b.settings
        }
        found.settings = [Setting(name, *pair) for name, pair in pairs.items() if pair[0] != pair[1]]
        found.settings.sort(
            key=lambda setting: (setting.name.startswith(tags.LAYOUT), setting.name.startswith(tags.MODULES))
        )
    common = [tag for tag in a.curves if tag in b.curves and not tag.startswith(_NOT_COMPARED)]
    partings = (_parting(tag, a.curves[tag], b.curves[tag], found.tolerance) for tag in common)
    found.curves = sorted(filter(None, partings), key=lambda parting: (parting.update, parting.tag != tags.LOSS))
    _compare_layers(found)
    steps = [a.curves[tag].keys() & b.curves[tag].keys() for tag in common] + [set(g) for g in found.gaps.values()]
    found.compared_until = max((max(some) for some in steps if some), default=None)
    found.origin = _origin(found)
    found.notes = list(_notes(found))
    return found


def gap(first: float, second: float, floor: float = 0.0) -> float:
    if first == second or (math.isnan(first) and math.isnan(second)):
        return 0.0
    if not math.isfinite(first) or not math.isfinite(second):
        return math.inf
    return abs(first - second) / max(abs(first), abs(second), floor)


def _parting(tag: str, first: Series, second: Series, tolerance: float) -> Parting | None:
    agreed_at = None
    for step, value in first.items():
        if step in second:
            if gap(value, second[step]) > tolerance:
                return Parting(tag, step, value, second[step], agreed_at)
            agreed_at = step
    return None


def _layers_of(run: Run) -> dict[str, Layer]:
    return {layer.name: layer for layer in [*run.layers, *run.frozen]}


def _compare_layers(found: Comparison) -> None:
    ours, theirs = _layers_of(found.a), _layers_of(found.b)
    names = [name for name in ours if name in theirs]
    partings: dict[str, LayerParting] = {}
    for kind, what in KINDS.items():
        largest: Series = {}
        for name in names:
            for step, value in getattr(ours[name], kind).items():
                largest[step] = max(largest.get(step, 0.0), value if math.isfinite(value) else 0.0)
        for name in names:
            first, second, gaps = (
                getattr(ours[name], kind),
                getattr(theirs[name], kind),
                found.gaps.setdefault(name, {}),
            )
            for step in sorted(first.keys() & second.keys()):
                size = gap(
                    first[step], second[step], _NOISE * largest[step] / found.tolerance if kind == "grad_norm" else 0
                )
                gaps[step] = max(gaps.get(step, 0.0), size)
                if size > found.tolerance and (name not in partings or step < partings[name].update):
                    partings[name] = LayerParting(name, step, what, size)
    found.gaps = {name: dict(sorted(gaps.items())) for name, gaps in found.gaps.items() if gaps}
    if not partings:
        return
    first_update = min(parting.update for parting in partings.values())
    if _forward_agrees(found, first_update):
        # The backward pass starts at the last layer, and carries a difference to all that come before.
        def rank(parting: LayerParting) -> tuple[float, ...]:
            is_gradient = parting.what == "gradient"
            return parting.update, not is_gradient, -names.index(parting.name) if is_gradient else -parting.gap

    else:
        # Weights that have parted change all gradients alike, and their own layer's norms the most.
        def rank(parting: LayerParting) -> tuple[float, ...]:
            weights = ours[parting.name].weight_norm, theirs[parting.name].weight_norm
            apart = gap(*(series.get(parting.update, math.nan) for series in weights))
            return parting.update, -apart if apart > found.tolerance else 0, -found.gaps[parting.name][parting.update]

    found.layers = sorted(partings.values(), key=rank)


def _forward_agrees(found: Comparison, update: int) -> bool:
    is_logged = all(update in run.curve(tags.LOSS) for run in (found.a, found.b))
    return is_logged and not any(parting.tag == tags.LOSS and parting.update <= update for parting in found.curves)


def _origin(found: Comparison) -> str:
    if not found.layers:
        return ""
    first, *others = (layer for layer in found.layers if layer.update == found.layers[0].update)
    size = f"by {first.gap:.2%}" if math.isfinite(first.gap) else "in being finite"
    verb = "differ" if first.what == "weights" else "differs"
    seen = f"`{first.name}`, whose {first.what} {verb} {size} at update {first.update}"
    if not others:
        return f"It starts in {seen}. No other layer differs there."
    everywhere = len(others) + 1 == sum(first.update in gaps for gaps in found.gaps.values())
    if not _forward_agrees(found, first.update):
        advice = " Log with watch(norms_every=1) to see where it starts." if first.update != found.first_update else ""
        return (
            f"The loss has parted by then, so {counted(len(others) + 1, 'layer')} differ at once. The furthest apart "
            f"is {seen}.{advice}"
        )
    if first.what == "gradient":
        return f"The loss still agrees, so it starts in the backward pass, at {seen}. Earlier layers inherit that."
    if everywhere:
        return f"The loss and the gradients still agree, so it starts in the optimizer, in all layers, most in {seen}."
    return f"It starts in {seen}, and in {counted(len(others), 'more layer')}. The gradients still agree."


def _notes(found: Comparison) -> Iterator[str]:
    for label, run, other in (("A", found.a, found.b), ("B", found.b, found.a)):
        yield from (f"{label}: {note}" for note in run.notes)
        yield from (f"{label}: {record.get('message')}" for record in run.interruptions)
        if not run.settings:
            yield f"{label} has not recorded its settings, so they are not compared."
        theirs = _layers_of(other)
        if theirs and (only := [name for name in _layers_of(run) if name not in theirs]):
            yield f"Only {label} has logged {counted(len(only), 'layer')}, such as `{only[0]}`."
    if not found.gaps:
        yield "The runs have no layer's norms at a common update. Log both with the same `logger.watch(trainer)`."
    if found.a.last_update != found.b.last_update:
        yield f"A is logged up to update {found.a.last_update}, and B up to {found.b.last_update}."
