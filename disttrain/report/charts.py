"""Heat-map rows as CSS gradients, and curves as SVG. Neither needs a script or a font."""

import bisect
import itertools
import math
from html import escape

import numpy as np

from disttrain.report.event_files import Series
from disttrain.report.run import finite

_MAX_COLUMNS = 100
_MAX_DECADES = 14
# Dark to light in steady steps, so that it reads in grey and to the colour-blind.
_RAMP = np.array([(45, 20, 95), (55, 90, 145), (30, 150, 140), (110, 200, 90), (250, 230, 50)])
ZERO, NONFINITE, MISSING = "#b9bec7", "#e5173f", "#ffffff"

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 360, 170, 54, 14, 10, 22


class HeatScale:
    """One logarithmic colour scale and one set of columns for all the rows of a heat map."""

    def __init__(self, rows: list[Series]) -> None:
        self.steps = sorted({step for row in rows for step in row})
        positive = [value for row in rows for value in row.values() if 0 < value < math.inf] or [1.0]
        self.high = math.floor(math.log10(max(positive))) + 1
        self.low = max(math.floor(math.log10(min(positive))), self.high - _MAX_DECADES)
        # A column reaches from the log before it to its own last, so the axis is linear in updates.
        stride = math.ceil(len(self.steps) / _MAX_COLUMNS) or 1
        self._ends = self.steps[::-stride][::-1]

    def colour(self, value: float) -> str:
        if not math.isfinite(value):
            return NONFINITE
        if value <= 0:
            return ZERO
        return _ramp((math.log10(value) - self.low) / (self.high - self.low))

    def row(self, series: Series) -> str:
        """Where logs share a column, it shows the largest, so that no spike is lost."""
        columns: list[list[float]] = [[] for _ in self._ends]
        for step, value in series.items():
            columns[bisect.bisect_left(self._ends, step)].append(math.inf if math.isnan(value) else value)
        colours = [self.colour(max(values)) if values else MISSING for values in columns]
        # The first column gets a visible width even if it is update 1 of many.
        origin = min(0, self._ends[0] - self._ends[-1] / 50) if self._ends[-1] else -1
        edges = [100 * (end - origin) / (self._ends[-1] - origin) for end in self._ends]
        runs = itertools.groupby(zip(colours, edges, strict=True), key=lambda pair: pair[0])
        stops = [f"{colour} 0 {list(run)[-1][1]:.4g}%" for colour, run in runs]
        return f"linear-gradient(90deg,{','.join(stops)})"

    @staticmethod
    def key() -> str:
        return f"linear-gradient(90deg,{','.join(_ramp(share) for share in np.linspace(0, 1, len(_RAMP)))})"


def _ramp(share: float) -> str:
    position = min(max(share, 0.0), 1.0) * (len(_RAMP) - 1)
    index = min(int(position), len(_RAMP) - 2)
    mixed = _RAMP[index] + (_RAMP[index + 1] - _RAMP[index]) * (position - index)
    return "#" + bytes(mixed.astype(np.uint8)).hex()


def line_chart(title: str, lines: dict[str, Series], last_update: int, incidents: list[int]) -> str:
    """Red marks are incidents and non-finite values. The y-axis turns logarithmic over a wide range."""
    values = [value for series in lines.values() for value in finite(series).values()] or [0.0]
    is_log = min(values) > 0 and max(values) > 50 * min(values)
    scaled = math.log10 if is_log else float
    ticks = _decades(min(values), max(values)) if is_log else _round_ticks(min(values), max(values))
    low, high = scaled(ticks[0]), scaled(ticks[-1])
    right, bottom = _WIDTH - _RIGHT, _HEIGHT - _BOTTOM

    def x(step: float) -> float:
        return round(_LEFT + (right - _LEFT) * step / max(last_update, 1), 1)

    def y(value: float) -> float:
        return round(bottom - (bottom - _TOP) * (scaled(value) - low) / (high - low), 1)

    parts = []
    for tick in ticks:
        parts.append(f'<path class="grid" d="M{_LEFT} {y(tick)}H{right}"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{y(tick) + 4:.1f}" text-anchor="end">{tick:.5g}</text>')
    for step in _round_ticks(0, max(last_update, 1)):
        if step <= last_update and step == int(step):
            parts.append(f'<text x="{x(step)}" y="{_HEIGHT - 5}" text-anchor="middle">{step:.0f}</text>')
    broken = [step for series in lines.values() for step, value in series.items() if not math.isfinite(value)]
    for position in sorted({round(x(step)) for step in [*incidents, *broken]}):
        parts.append(f'<path class="mark" d="M{position} {_TOP}V{bottom}"/>')
    legend = ""
    for number, (name, series) in enumerate(lines.items()):
        points = [f"{x(step)} {y(value)}" for step, value in _thinned(finite(series))]
        if points:  # The closing "h0" draws a lone value as a dot.
            parts.append(f'<path class="line c{number % 4}" d="M{"L".join(points)}h0"/>')
        legend += f' <span class="c{number % 4}">{escape(name)}</span>' if len(lines) > 1 else ""
    return (
        f"<figure><figcaption><b>{escape(title)}</b>{' (log scale)' if is_log else ''}{legend}</figcaption>"
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)}">{"".join(parts)}</svg></figure>'
    )


def _thinned(series: Series) -> list[tuple[int, float]]:
    """The lowest and the highest point of each pixel's worth of updates."""
    points = list(series.items())
    size = math.ceil(len(points) / _WIDTH) or 1
    groups = (points[start : start + size] for start in range(0, len(points), size))
    return sorted({pick(group, key=lambda point: point[1]) for group in groups for pick in (min, max)})


def _decades(low: float, high: float) -> list[float]:
    first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
    stride = math.ceil((last - first) / 5)
    return [10.0**power for power in range(first, last + stride, stride)]


def _round_ticks(low: float, high: float) -> list[float]:
    if high - low <= 1e-3 * abs(high):
        low, high = min(low, 0.0), max(high, 0.0) or float(not low)
    power = 10.0 ** math.floor(math.log10((high - low) / 4))
    stride = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= (high - low) / 4.01)
    # The slack absorbs the float32 rounding of logged values.
    return [n * stride for n in range(math.floor(low / stride + 1e-4), math.ceil(high / stride - 1e-4) + 1)]
