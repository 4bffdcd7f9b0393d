"""A run folder as layers, curves and incidents."""

import json
import math
import re
import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from disttrain.errors import ConfigurationError
from disttrain.logs import tags
from disttrain.logs.tags import tag_to_name
from disttrain.report import event_files
from disttrain.report.event_files import Series
from disttrain.stores import Location

# These are also the names of the fields of `Parameter`.
_PER_PARAMETER = (
    tags.GRADS_NORM,
    tags.WEIGHTS_NORM,
    tags.UPDATE_RATIO,
    tags.family(tags.GRADS, tags.NONFINITE),
    tags.family(tags.WEIGHTS, tags.NONFINITE),
)
_PREFIXED = re.compile(rf"(.*?/)??(?:{tags.GRADS_NORM}/.+|{tags.WEIGHTS_NORM}/.+|{tags.LOSS}|{tags.GRAD_NORM})")


@dataclass
class Parameter:
    name: str
    grads_norm: Series = field(default_factory=dict)
    weights_norm: Series = field(default_factory=dict)
    update_ratio: Series = field(default_factory=dict)
    grads_nonfinite: Series = field(default_factory=dict)
    weights_nonfinite: Series = field(default_factory=dict)


class Layer:
    """A module's weight and bias, taken as one vector.

    Alone, a bias misleads: it often starts at zero, and before a BatchNorm its gradient is rounding noise.
    """

    def __init__(self, name: str, parameters: list[Parameter]) -> None:
        self.name, self.parameters = name, parameters
        self.grad_norm = _joint_norm([parameter.grads_norm for parameter in parameters])
        self.weight_norm = _joint_norm([parameter.weights_norm for parameter in parameters])
        self.update_ratio = _joint_ratio(parameters)


@dataclass
class Run:
    folder: Location
    last_update: int
    # Those with logged gradients or updates, in the model's order.
    layers: list[Layer]
    # Those with logged weights only.
    frozen: list[Layer]
    # Every scalar that belongs to no parameter, by tag.
    curves: dict[str, Series]
    incidents: list[dict[str, Any]]
    # What limits the report.
    notes: list[str]
    # The records of stalls and rollbacks.
    interruptions: list[dict[str, Any]]
    settings: dict[str, Any]

    def curve(self, tag: str) -> Series:
        return self.curves.get(tag, {})

    def curves_under(self, section: str) -> dict[str, Series]:
        """Return the curves whose tags start with `section/`, by the rest of their tags."""
        prefix = f"{section}/"
        return {tag.removeprefix(prefix): series for tag, series in self.curves.items() if tag.startswith(prefix)}


def read_run(folder: Location, tag: str | None = None) -> Run:
    """Read a run's folder. `tag` chooses among the prefixes that the run logged under."""
    if not folder.is_dir():
        raise ConfigurationError(f"{folder} is no folder. Pass the one that you gave to TensorboardLogger.")
    log = event_files.read_folder(folder)
    notes = log.notes
    prefix = _choose_prefix(list(log.scalars), tag, notes)
    parameters: dict[str, Parameter] = {}
    curves = {}
    for logged, series in log.scalars.items():
        family, _, name = logged.removeprefix(prefix).partition("/")
        if family in _PER_PARAMETER and name and logged.startswith(prefix):
            setattr(parameters.setdefault(name, Parameter(tag_to_name(name))), family, series)
        elif logged.startswith(prefix) or prefix + logged not in log.scalars:
            curves[logged.removeprefix(prefix)] = series
    incidents = _read_incidents(folder / "incidents", curves.get(tags.SKIPPED_UPDATES, {}), notes)
    interruptions = [
        found for kind in ("rollback", "stall") for _, found in _records(folder / "incidents", kind, notes)
    ]
    if not log.scalars and not incidents and not interruptions:
        raise ConfigurationError(_why_empty(folder, notes))

    everything = _layers_of(list(parameters.values()))
    layers = [layer for layer in everything if layer.grad_norm or layer.update_ratio]
    frozen = [layer for layer in everything if not layer.grad_norm and not layer.update_ratio]
    steps = [max(series) for series in log.scalars.values()] + [incident["iteration"] for incident in incidents]
    return Run(
        folder=folder,
        last_update=max(steps, default=0),
        layers=layers,
        frozen=frozen,
        curves=curves,
        incidents=incidents,
        notes=notes,
        interruptions=interruptions,
        settings=log.settings,
    )


def _layers_of(parameters: list[Parameter]) -> list[Layer]:
    stems = [re.sub(r"(^|[._])(weight|bias)$", "", parameter.name) or "(model)" for parameter in parameters]
    modules = {stem for stem, p in zip(stems, parameters, strict=True) if p.name.startswith(f"{stem}.")}
    grouped = defaultdict(list)
    for stem, parameter in zip(stems, parameters, strict=True):
        # `gate_weight` beside a module `gate` is no part of that module.
        is_separate = stem in modules and parameter.name.startswith(f"{stem}_")
        grouped[parameter.name if is_separate else stem].append(parameter)
    return [Layer(name, members) for name, members in grouped.items()]


def finite(series: Series) -> Series:
    return {step: value for step, value in series.items() if math.isfinite(value)}


def later_half(series: Series) -> Series:
    """The finite values from the second half of the updates that they span."""
    values = finite(series)
    middle = (min(values, default=0) + max(values, default=0)) / 2
    return {step: value for step, value in values.items() if step >= middle}


def typical(series: Series) -> float:
    """The median of the later half; NaN if there is none."""
    values = later_half(series)
    return statistics.median(values.values()) if values else math.nan


def _joint_norm(norms: list[Series]) -> Series:
    steps = sorted({step for series in norms for step in series})
    return {step: math.hypot(*(series[step] for series in norms if step in series)) for step in steps}


def _joint_ratio(parameters: list[Parameter]) -> Series:
    """The ratios' root mean square, weighted by the size of the weights; without those, the first ratio."""
    moving = [parameter for parameter in parameters if parameter.update_ratio]
    joint = {}
    for step in sorted({step for parameter in moving for step in parameter.update_ratio}):
        pairs = [(p.update_ratio[step], p.weights_norm.get(step, math.nan)) for p in moving if step in p.update_ratio]
        # The norm is logged after the update, but the ratio refers to the one before it.
        usable = [(ratio, norm / math.hypot(1, ratio)) for ratio, norm in pairs if math.isfinite(ratio) and norm > 0]
        size = math.hypot(*(norm for _, norm in usable))
        joint[step] = math.hypot(*(ratio * norm for ratio, norm in usable)) / size if usable else pairs[0][0]
    return joint


def _choose_prefix(logged: list[str], wanted: str | None, notes: list[str]) -> str:
    found = sorted({match[1] or "" for tag in logged if (match := _PREFIXED.fullmatch(tag))})
    with_gradients = [
        prefix for prefix in found if any(tag.startswith(f"{prefix}{tags.GRADS_NORM}/") for tag in logged)
    ]
    if wanted is not None:
        prefix = f"{wanted.rstrip('/')}/" if wanted else ""
        if prefix not in found:
            raise ConfigurationError(f"Nothing was logged under the tag {wanted!r}. The run has: {_listed(found)}.")
        return prefix
    prefix, *others = with_gradients or found or [""]
    if others and with_gradients:
        notes.append(f"Gradients under {_listed(others)} are not part of this report. Choose them with --tag.")
    return prefix


def _listed(prefixes: list[str]) -> str:
    return ", ".join(repr(prefix.rstrip("/")) for prefix in prefixes) or "no tag"


def _records(folder: Location, kind: str, notes: list[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    paths: list[Location] = list(folder.glob(f"{kind}-*.json"))
    for path in sorted(paths, key=str):
        try:
            record = json.loads(path.read_bytes(), parse_constant=str)
        except (OSError, ValueError, RecursionError):
            record = None
        if isinstance(record, dict) and isinstance(record.get("iteration"), int):
            yield path.name, record
        else:
            notes.append(f"The incident record {path.name} cannot be read.")


def _read_incidents(folder: Location, skipped: Series, notes: list[str]) -> list[dict[str, Any]]:
    incidents = []
    for name, incident in _records(folder, "update", notes):
        if _was_applied(incident["iteration"], skipped):
            notes.append(f"The incident record {name} is left out: a later run made that update without fault.")
        else:
            incidents.append(incident)
    return incidents


def _was_applied(update: int, skipped: Series) -> bool:
    """Whether the running count of skipped updates stood still across this one."""
    before = [count for step, count in skipped.items() if step < update]
    after = [count for step, count in skipped.items() if step >= update]
    return bool(after) and after[0] == (before[-1] if before else 0)


def _why_empty(folder: Location, notes: list[str]) -> str:
    if any(folder.glob(event_files.PATTERN)):
        return " ".join([f"{folder} holds no logged update yet. Is `logger.watch(trainer)` in the script?", *notes])
    if inside := sorted(str(path) for path in folder.iterdir() if any(path.glob(event_files.PATTERN))):
        return f"{folder} is no run, but holds some. Pass one of them: {', '.join(inside[:10])}."
    return f"{folder} holds no TensorBoard event file. Pass the folder that you gave to TensorboardLogger."
