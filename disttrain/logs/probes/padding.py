"""How much of the input is padding."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from disttrain.data import MicroBatch, Window
from disttrain.data.sizes import first_shape
from disttrain.logs import tags
from disttrain.logs.probes.attempts import Attempts
from disttrain.runtime import comm


class Padding:
    """Adds up this rank's batches between two summaries."""

    def __init__(self) -> None:
        self._attempts = Attempts("the padding")
        self.reset()

    def reset(self) -> None:
        # A tensor, for data that lies on the device already, until the summary reads it.
        self._filled: Any = 0
        self._room = 0.0

    def add(self, window: Window) -> None:
        for micro in window.local_batches:
            if not micro.is_filler:
                filled, room = self._attempts.take((0, math.nan), _filling_of, micro)
                self._filled += filled
                self._room += room

    def scalars(self) -> dict[str, float]:
        """All ranks call this."""
        filled, room = comm.merge("log the padding", [float(self._filled), self._room], [sum, sum])
        return {tags.PADDING_SHARE: 1 - filled / room} if room > 0 else {}


def _filling_of(micro: MicroBatch) -> tuple[Any, float]:
    """The positions that hold data, and all of them. Zeros where nothing shows that."""
    mask = micro.x.get("attention_mask") if isinstance(micro.x, Mapping) else None
    if isinstance(mask, Tensor) and mask.ndim == 2:
        return mask.count_nonzero(), mask.numel()
    origin = micro.origin
    if origin is not None and origin.shape and (shape := first_shape(micro.batch)):
        is_stacked = len(shape) == len(origin.shape) + 1 and origin.samples in shape[:2]
        if is_stacked and origin.elements <= math.prod(shape):
            return origin.elements, math.prod(shape)
    if micro.lengths:
        return sum(micro.lengths), len(micro.lengths) * max(micro.lengths)
    return 0, 0
