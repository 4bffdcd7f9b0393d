"""The result of a range test: its curve, the rate that it suggests, and a picture of both."""

import math
import os
from dataclasses import dataclass, field

import numpy as np

from disttrain.errors import ConfigurationError
from disttrain.paths import local_path, require_replaceable
from disttrain.runtime import comm, verifying

# The share of the earlier losses in the smoothed one.
_SMOOTHING = 0.8
_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 640, 360, 64, 24, 36, 46
_MARK = "<desc>disttrain range test</desc>"


@dataclass
class RangeTest:
    """What `find_lr` returns, the same on every rank. A notebook shows it as a picture.

    Attributes:
        rates: The learning rate of each update.
        losses: Each update's loss over its global batch, before its step.
    """

    rates: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)

    def _smoothed(self) -> np.ndarray:
        weights = _SMOOTHING ** np.arange(len(self.losses))
        return np.convolve(self.losses, weights)[: len(weights)] / np.cumsum(weights) if self.losses else weights

    @property
    def has_diverged(self) -> bool:
        """Whether the loss has ended far above its start, by the size of its values or of its fall."""
        if not self.losses:
            return False
        smoothed = self._smoothed()
        return bool(smoothed[-1] - smoothed[0] > 2 * max(abs(smoothed[0]), smoothed[0] - smoothed.min()))

    @property
    def suggestion(self) -> float | None:
        """The rate at which the loss fell fastest, before its lowest point. None if it did not clearly fall."""
        smoothed, span = self._smoothed(), max(1, len(self.losses) // 12)
        # The first few values are hardly smoothed, and a single batch's luck would decide.
        first = min(5, len(smoothed) // 4)
        lowest = first + int(smoothed[first:].argmin()) if len(smoothed) else 0
        # At the lowest rates the loss differs only by its batch, and a fall must stand out from that.
        noise = np.median(np.abs(np.diff(self.losses[: max(2, len(smoothed) // 2)]))) if len(smoothed) > 1 else 0.0
        if lowest - first < span or np.median(self.losses[: lowest // 2 + 1]) - smoothed[lowest] <= 1.5 * noise:
            return None
        falls = smoothed[first : lowest + 1 - span] - smoothed[first + span : lowest + 1]
        # The smoothed curve lags, so the start of its steepest stretch is the middle of the true one.
        return self.rates[first + int(falls.argmax())] if falls.max() > 0 else None

    def __str__(self) -> str:
        tried = f"up to {self.rates[-1]:.2g}" if self.rates else "at any rate, since the first update was not finite"
        if (suggestion := self.suggestion) is None:
            return f"the loss did not clearly fall {tried}"
        return f"the loss fell fastest at a learning rate of {suggestion:.2g}, of {len(self.rates)} tried {tried}"

    def save(self, file: str | os.PathLike[str]) -> None:
        """Draw the curve. All ranks may call this, and rank 0 writes.

        Args:
            file: The name of an SVG file.
        """
        path = local_path("file", file)
        if path.suffix.lower() != ".svg":
            raise ConfigurationError(f"The curve is drawn as SVG. Name the file {path.with_suffix('.svg').name}.")
        if comm.world.rank == 0 and verifying.observer is None:
            require_replaceable(path, _MARK)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(self._repr_svg_(), encoding="utf-8")

    def _repr_svg_(self) -> str:
        title = f'{_MARK}<text x="{_LEFT}" y="20" font-size="13">{str(self).capitalize()}</text>'
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{_HEIGHT}" font-family="sans-serif" '
            f'font-size="12" fill="#1c2330"><rect width="100%" height="100%" fill="#fff"/>{title}'
            f"{self._plot() if len(self.rates) > 1 else ''}</svg>"
        )

    def _plot(self) -> str:
        smoothed, right, bottom = self._smoothed(), _WIDTH - _RIGHT, _HEIGHT - _BOTTOM
        first, last = math.log10(self.rates[0]), math.log10(self.rates[-1])
        # A loss that diverges leaves the picture at the top, so that its fall keeps some height.
        low, start = min(self.losses), max(self.losses[: 1 + int(smoothed.argmin())])
        high = start + ((start - low) / 2 or abs(start) or 1.0)

        def x(rate: float) -> float:
            return round(_LEFT + (right - _LEFT) * (math.log10(rate) - first) / (last - first), 1)

        def y(loss: float) -> float:
            return round(bottom - (bottom - _TOP) * (min(loss, high) - low) / (high - low), 1)

        def line(losses: list[float], style: str) -> str:
            points = " ".join(f"{x(rate)},{y(loss)}" for rate, loss in zip(self.rates, losses, strict=True))
            return f'<polyline points="{points}" fill="none" {style}/>'

        parts = []
        decades = [10.0**power for power in range(math.ceil(first), math.floor(last) + 1)]
        for rate in decades if len(decades) > 1 else [self.rates[0], self.rates[-1]]:
            parts.append(f'<path d="M{x(rate)} {_TOP}V{bottom}" stroke="#e1e4ea"/>')
            parts.append(f'<text x="{x(rate)}" y="{bottom + 16}" text-anchor="middle">{rate:.2g}</text>')
        for loss in np.linspace(low, high, 5):
            parts.append(f'<path d="M{_LEFT} {y(loss)}H{right}" stroke="#e1e4ea"/>')
            parts.append(f'<text x="{_LEFT - 6}" y="{y(loss) + 4}" text-anchor="end">{loss:.3g}</text>')
        parts.append(f'<text x="{(_LEFT + right) / 2}" y="{_HEIGHT - 8}" text-anchor="middle">learning rate</text>')
        parts.append(
            f'<text transform="translate(16 {(_TOP + bottom) / 2}) rotate(-90)" text-anchor="middle">loss</text>'
        )
        parts += [line(self.losses, 'stroke="#a9c1e6"'), line(smoothed.tolist(), 'stroke="#1f5fbf" stroke-width="2"')]
        legend = '<tspan fill="#7f9fd0">each update</tspan> <tspan fill="#1f5fbf">smoothed</tspan>'
        parts.append(f'<text x="{right}" y="{_HEIGHT - 8}" text-anchor="end">{legend}</text>')
        if (suggestion := self.suggestion) is not None:
            parts.append(
                f'<text x="{x(suggestion) - 4}" y="{bottom - 6}" text-anchor="end" fill="#b45f06">suggestion</text>'
            )
            parts.append(f'<path d="M{x(suggestion)} {_TOP}V{bottom}" stroke="#b45f06" stroke-dasharray="4 3"/>')
        return "".join(parts)
