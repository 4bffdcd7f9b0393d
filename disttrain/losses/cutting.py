"""Cuts samples and positions out of a batch or its outputs, for a loss that is examined on parts of one.

`Layout.fold` puts the samples first in every tensor. `take` then cuts, and `unfold` turns back.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence

from disttrain import nested
from disttrain.data.sizes import is_list_of_like_items

# Outputs of more elements than this are examined on some of their positions and rows.
SMALL = 2**20
_FEWEST_POSITIONS, _MANY_CLASSES = 4, 1000


@dataclass
class Shared:
    """Wraps a tensor that has no row per sample, and so must be the same in all batches."""

    value: Tensor


@dataclass
class Rows:
    """Wraps a list that has an item per sample."""

    value: Any


@dataclass
class Folded:
    """Wraps a tensor whose samples were not its rows, reshaped to (samples, rows of a sample, ...)."""

    tensor: Tensor
    axis: int
    interleaved: bool


@dataclass(frozen=True)
class Layout:
    """Where the samples lie in a batch or in its outputs."""

    # The rows that make one sample, as two views or a chosen and a rejected answer do.
    views: int = 1
    # Whether a sample's rows are neighbours. If not, all first views come first.
    interleaved: bool = False
    # The axis that counts if two have the batch's size.
    axis: int = 0
    lists_are_rows: bool = False
    # Whether there is a row per token or node, and not per sample.
    is_flat: bool = False

    def samples_in(self, pair: Any, rows: int) -> int:
        """Return the number of samples, or zero if the layout does not fit."""
        if not rows:
            return 0
        if self.is_flat:
            # Only a plain target is sure to hold no index into the other rows.
            y = pair[1]
            return len(y) if isinstance(y, Tensor) and y.ndim else 0
        leading = {len(tensor) for part in pair for tensor in itertools.islice(nested.tensors(part), 1) if tensor.ndim}
        if not self.axis and len(leading) == 1 and min(leading) % rows == 0 and isinstance(pair[1], Tensor):
            rows = min(leading)  # The collate function has made several rows of each sample.
        return 0 if rows % self.views else rows // self.views

    def fold(self, value: Any, samples: int) -> Any:
        """Put the samples first in every tensor, and wrap whatever is not simply a tensor with a row per sample."""

        def convert(item: Any) -> Any:
            if isinstance(item, Tensor):
                return self._fold_tensor(item, samples) if item.ndim else item
            if isinstance(item, (PackedSequence, np.ndarray)):
                return item
            is_rows = is_list_of_like_items(item) and len(item) == samples and not isinstance(item, torch.Size)
            if is_rows and (self.lists_are_rows or isinstance(item[0], nested.SCALARS)) and item[0] is not None:
                return Rows(item)
            return nested.DESCEND

        return tuple(nested.rebuild(convert, part) for part in value)

    def _fold_tensor(self, tensor: Tensor, samples: int) -> Any:
        if tensor.layout != torch.strided or tensor.is_nested:
            return Shared(tensor)
        axes = [axis for axis in dict.fromkeys((self.axis, 0, 1, tensor.ndim - 1)) if axis < tensor.ndim]
        axis = next((axis for axis in axes if tensor.shape[axis] in (samples, samples * self.views)), 0)
        rows, rest = divmod(tensor.shape[axis], samples)
        if rest or not rows:
            return Shared(tensor)
        if rows == 1 and not axis:
            return tensor
        tensor = tensor.movedim(axis, 0)
        if self.interleaved:
            return Folded(tensor.unflatten(0, (samples, rows)), axis, True)
        return Folded(tensor.unflatten(0, (rows, samples)).transpose(0, 1), axis, False)


# The likeliest first.
LAYOUTS = (
    Layout(),
    Layout(interleaved=True),
    Layout(lists_are_rows=True),
    *(Layout(views) for views in (2, 3, 4)),
    Layout(2, interleaved=True),
    Layout(is_flat=True),
)


def unfold(value: Any) -> Any:
    """Undo `Layout.fold`."""

    def convert(item: Any) -> Any:
        if isinstance(item, Folded):
            tensor = item.tensor if item.interleaved else item.tensor.transpose(0, 1)
            return tensor.flatten(0, 1).movedim(0, item.axis).contiguous()
        if isinstance(item, (Shared, Rows)):
            return item.value
        return item if isinstance(item, (Tensor, PackedSequence)) else nested.DESCEND

    return nested.rebuild(convert, value)


def items_of(folded: Any) -> list[Any]:
    """Return the arrays and the wrappers in a folded value."""
    return nested.instances((Tensor, PackedSequence, np.ndarray, Folded, Shared, Rows), folded)


def take(folded: Any, samples: int, chosen: Sequence[int]) -> Any:
    """Cut the chosen samples out of a folded batch."""
    rows = list(chosen)

    def convert(item: Any) -> Any:
        if isinstance(item, PackedSequence):
            sequences = unpack_sequence(item)
            return pack_sequence([sequences[row] for row in rows], enforce_sorted=False)
        if isinstance(item, (Tensor, np.ndarray)):
            return item[rows] if item.ndim and len(item) == samples else item
        if isinstance(item, Rows):
            return Rows(type(item.value)(item.value[row] for row in rows))
        if isinstance(item, torch.Size):  # A distribution keeps the shape of its batch.
            return torch.Size([len(rows), *item[1:]]) if item[:1] == (samples,) else item
        return item if isinstance(item, Shared) else nested.DESCEND

    return nested.rebuild(convert, folded)


def shortened(pair: Any, samples: int, share: float) -> Any:
    """Keep that share of the positions along the target's longest axis, evenly spread so that some are padding."""
    sizes = [size for tensor in nested.tensors(pair[1]) if tensor.ndim > 1 for size in tensor.shape if size != samples]
    length = max(sizes, default=0)
    kept = max(_FEWEST_POSITIONS, math.floor(length * share))
    if kept + 2 >= length:
        return pair

    def shorten(tensor: Tensor) -> Tensor:
        for axis, size in enumerate(tensor.shape):
            # Inputs and labels may be shifted against each other, and the first axis may hold all rows' positions.
            rows = samples if not axis and size % samples == 0 and abs(size // samples - length) <= 1 else 1
            if abs((width := size // rows) - length) <= 1 and size != samples and tensor.layout == torch.strided:
                chosen = torch.linspace(0, width - 1, kept + width - length).long()
                chosen = (width * torch.arange(rows)[:, None] + chosen).flatten()
                tensor = tensor.index_select(axis, chosen.to(tensor.device))
        return tensor

    return nested.map_all_tensors(shorten, pair)


def shrunk(pair: Any, samples: int) -> tuple[Any, int]:
    """Return a small copy of a batch's outputs, and its number of rows."""
    # Scores for thousands of classes show no more of a loss than their positions do.
    elements = nested.elements(pair)
    limit = SMALL // 8 if elements > _MANY_CLASSES * nested.elements(pair[1]) else SMALL
    if elements > limit:
        pair = shortened(pair, samples, limit / elements)
    if (elements := nested.elements(pair)) > SMALL:
        # The same rows of each block, in case the blocks are views.
        layout = Layout(next(views for views in (6, 4, 3, 2, 1) if samples % views == 0))
        blocks = samples // layout.views
        kept = min(blocks, max(2, blocks * SMALL // elements // 2 * 2))
        pair, samples = unfold(take(layout.fold(pair, blocks), blocks, range(kept))), kept * layout.views
    return nested.map_all_tensors(lambda tensor: tensor.detach().clone(), pair), samples
