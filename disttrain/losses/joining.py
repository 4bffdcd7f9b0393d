"""Joins batches and their outputs, for a loss that is examined on their union or needs a whole window."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence

from disttrain import nested
from disttrain.errors import ConfigurationError
from disttrain.losses.cutting import Layout, Rows, Shared, unfold

# How much wider a batch is padded, to see that the loss ignores it.
_EXTRA_PADDING = 4


class CannotJoin(ConfigurationError):
    """The batches do not show how one large batch would look."""


class Joiner:
    """Joins batches along their first dimension, and refuses what is not clearly per sample.

    `samples` is the size of each batch, and `places` says where in the result each sample belongs. With `keeps_first`,
    the first batch's constants stand for all.
    """

    def __init__(self, samples: Sequence[int], places: Sequence[int] | None = None, keeps_first: bool = False) -> None:
        self._samples, self._keeps_first = list(samples), keeps_first
        self._order = None if places is None else sorted(range(len(places)), key=places.__getitem__)
        # For each value without a dimension, where it lies and what each batch has there. They must be equal.
        self.single_values: list[tuple[str, list[Tensor]]] = []
        # The same for the tensors that were joined.
        self.rows: list[tuple[str, Sequence[Tensor]]] = []

    def join(self, values: Sequence[Any], path: str) -> Any:
        first = values[0]
        if any(isinstance(value, Tensor) != isinstance(first, Tensor) for value in values):
            raise _unlike(path)
        if isinstance(first, (Shared, Rows)):
            return self._join_wrapped(values, path)
        if isinstance(first, PackedSequence):
            rows = [row for value in values for row in unpack_sequence(value)]
            return pack_sequence(self._in_order(rows), enforce_sorted=False)
        if isinstance(first, Tensor) and not any(value.ndim for value in values):
            return self._once(values, path)
        if isinstance(first, (Tensor, np.ndarray)):
            self._require_rows([tuple(value.shape) for value in values], path)
            if isinstance(first, np.ndarray):
                return self._in_order(np.concatenate(values))
            self.rows.append((path, values))
            return self._in_order(torch.cat(list(values)))
        if isinstance(first, torch.Size):  # A distribution keeps the shape of its batch.
            has_rows = [value[:1] for value in values] == [(samples,) for samples in self._samples]
            return torch.Size([sum(self._samples), *first[1:]]) if has_rows else first
        if self._are_rows(values):
            return type(first)(self._in_order(list(itertools.chain(*values))))
        return self._join_members(values, path)

    def _join_wrapped(self, values: Sequence[Any], path: str) -> Any:
        if any(type(value) is not type(values[0]) for value in values):
            raise _unlike(path)
        held = [value.value for value in values]
        if isinstance(values[0], Rows):
            return Rows(type(held[0])(self._in_order(list(itertools.chain(*held)))))
        if len({tensor.shape for tensor in held}) > 1:
            raise _unlike(path)
        return Shared(self._once(held, path))

    def _in_order(self, rows: Any) -> Any:
        if self._order is None:
            return rows
        if isinstance(rows, Tensor):
            return rows.index_select(0, torch.tensor(self._order).to(rows.device, non_blocking=not rows.is_cpu))
        return rows[self._order] if isinstance(rows, np.ndarray) else [rows[row] for row in self._order]

    def _once(self, values: Sequence[Tensor], path: str) -> Tensor:
        self.single_values.append((path, [value.detach() for value in values]))
        if not any(value.requires_grad for value in values[1:]):
            return values[0]
        # Every batch's backward pass must reach the same parameters, so the others get a gradient of zero.
        return torch.stack([value.to(values[0].device) for value in values])[0]

    def _require_rows(self, shapes: list[tuple[int, ...]], path: str) -> None:
        for shape, samples in zip(shapes, self._samples, strict=True):
            if shape[:1] != (samples,):
                raise CannotJoin(
                    f"Batches are joined along their first dimension, but {path} has the shape {list(shape)} "
                    f"in a batch of {samples} samples. Put the samples first, and return two views as a pair. What "
                    "is the same for all batches must have no dimension, or belong to the loss module."
                )
            if shape[1:] != shapes[0][1:]:
                raise CannotJoin(
                    f"The loss needs {path} of all batches joined, but it has the shape {list(shapes[0])} in one batch "
                    f"and {list(shape)} in another. Pool each sequence in the model or in model_transform, or pad all "
                    "to one length. Compute similarities between samples in the loss, not in the model."
                )

    def _are_rows(self, values: Sequence[Any]) -> bool:
        """Whether these are lists with an item per sample, and not, say, two outputs for a batch of two."""
        if any(type(value) not in (list, tuple) for value in values) or list(map(len, values)) != self._samples:
            return False
        if len(set(self._samples)) > 1 or all(isinstance(item, nested.SCALARS) for item in values[0]):
            return any(item is not None for item in values[0])
        arrays = [item for item in nested.leaves(values, in_objects=True) if isinstance(item, (Tensor, np.ndarray))]
        return any(array.ndim and len(array) != self._samples[0] for array in arrays)

    def _join_members(self, values: Sequence[Any], path: str) -> Any:
        first, everyone = values[0], [nested.parts(value) for value in values]
        if everyone[0] is None:
            if not self._keeps_first and not all(value is first or _are_equal(value, first) for value in values):
                raise CannotJoin(
                    f"The loss needs {path} of all batches joined, but it is a {type(first).__name__} that differs "
                    "between them. Make it a tensor or a list with one entry per sample."
                )
            return first
        if any(found is None or set(found) != set(everyone[0]) for found in everyone):
            raise _unlike(path)
        joined = []
        for key in everyone[0]:
            inner_path = f"{path}[{key!r}]" if isinstance(first, nested.CONTAINERS) else f"{path}.{key}"
            joined.append(self.join([found[key] for found in everyone if found], inner_path))
        return nested.with_members(first, joined)


def _are_equal(first: Any, second: Any) -> bool:
    return type(first) is type(second) and (callable(first) or bool(first == second))


def _unlike(path: str) -> CannotJoin:
    return CannotJoin(
        f"The loss needs {path} of all batches joined, but it has other parts in one batch than in another. Give all "
        "batches the same ones, or keep only what the loss needs with model_transform."
    )


class Joining(NamedTuple):
    """How to join the outputs of a loss that was not marked with `global_loss`."""

    layout: Layout
    # Where the outputs hold single numbers that differ between batches, and that the loss does not use.
    unused: frozenset[str] = frozenset()
    # For each tensor in turn, what to pad it with if its width differs. The loss was seen to ignore that.
    fills: tuple[float, ...] | None = None
    # Whether the outputs must lie between 0 and 1, and whether the joining is right only if the order does not count.
    are_probabilities: bool = False
    ignores_order: bool = False

    @property
    def is_checked(self) -> bool:
        """Whether each update must confirm it, with a second call of the loss."""
        return self.fills is not None or self.ignores_order


def join(
    pairs: Sequence[Any],
    rows: Sequence[int],
    joining: Joining | None,
    places: Sequence[int] | None = None,
    varied: bool = False,
) -> tuple[Any, Joiner]:
    """Join several batches' (y_pred, y). `varied` changes what must not count: the padding and the order."""
    folded, samples = (pairs, list(rows)) if joining is None else _fold_all(pairs, rows, joining.layout)
    if joining is not None and joining.fills is not None:
        folded = padded(folded, joining, varied)
    if varied and joining is not None and joining.ignores_order:
        places = shuffled(sum(samples), 0)
    if places is not None and len(places) != sum(samples):
        raise CannotJoin(
            "The loss needs the samples in the data's order, which cannot be restored under balanced if the collate "
            "function drops or multiplies samples. Do that in the data set, or leave balanced out."
        )
    joiner = Joiner(samples, places)
    joined = tuple(joiner.join([pair[n] for pair in folded], name) for n, name in enumerate(("y_pred", "y")))
    return joined if joining is None else unfold(joined), joiner


def shuffled(count: int, seed: int) -> list[int]:
    """Return an order in which every row changes its half and its partner there, as a random one need not."""
    order = np.random.default_rng(seed).permutation(half := count // 2)
    return [*(order + count - half).tolist(), *range(half, count - half), *np.roll(order, 1).tolist()]


def _fold_all(pairs: Sequence[Any], rows: Sequence[int], layout: Layout) -> tuple[list[Any], list[int]]:
    samples = [layout.samples_in(pair, count) for pair, count in zip(pairs, rows, strict=True)]
    if not all(samples):
        raise CannotJoin("A batch has another number of rows per sample than the first ones had.")
    return [layout.fold(pair, count) for pair, count in zip(pairs, samples, strict=True)], samples


def columns_of(folded: Sequence[Any]) -> list[tuple[Tensor, ...]]:
    """Return each tensor as every batch has it."""
    return list(zip(*map(nested.all_tensors, folded), strict=False))


def is_ragged(column: Sequence[Tensor]) -> bool:
    return len({tensor.ndim for tensor in column}) == 1 and len({tensor.shape[1:] for tensor in column}) > 1


def padded(folded: Sequence[Any], joining: Joining, wider: bool) -> list[Any]:
    """Pad folded batches to one width. `wider` pads further, and fills the outputs' padding with noise."""
    widened: list[Sequence[Tensor]] = []
    outputs = len(nested.all_tensors(folded[0][0]))
    for column, fill in zip(
        columns_of(folded), itertools.chain(joining.fills or (), itertools.repeat(0)), strict=False
    ):
        if not is_ragged(column):
            widened.append(column)
            continue
        sizes = zip(*(tensor.shape[1:] for tensor in column), strict=True)
        widths = [max(found) + (_EXTRA_PADDING if wider and len(set(found)) > 1 else 0) for found in sizes]
        lacking = (
            [n for own, to in zip(t.shape[:0:-1], widths[::-1], strict=True) for n in (0, to - own)] for t in column
        )
        widened.append([F.pad(tensor, pad, value=fill) for tensor, pad in zip(column, lacking, strict=True)])
        if wider and len(widened) <= outputs and column[0].is_floating_point():
            widened[-1] = [
                _with_noise(*both, joining.are_probabilities) for both in zip(widened[-1], column, strict=True)
            ]

    def rebuilt(value: Any, number: int) -> Any:
        tensors = (column[number] for column in widened)
        return nested.map_all_tensors(lambda tensor: next(tensors, tensor), value)

    return [rebuilt(value, number) for number, value in enumerate(folded)]


def _with_noise(wide: Tensor, tensor: Tensor, are_probabilities: bool) -> Tensor:
    """Fill the padding with noise. Padded outputs must not count, even if they would be the worst of the batch."""
    noise = torch.arange(wide.numel(), device=wide.device).view(wide.shape).mul(0.618).frac()
    noise = (0.01 + 0.98 * noise if are_probabilities else 16 * noise - 8).to(wide.dtype)
    noise[tuple(map(slice, tensor.shape))] = tensor
    return noise


def stacked(first: Any, second: Any, samples: Sequence[int]) -> Any:
    """Join two folded batches, with the constants of the first. What differs in width is cut to the narrower."""
    narrowed: dict[int, Tensor] = {}
    for one, other in zip(nested.tensors(first), nested.tensors(second), strict=False):
        if one.ndim == other.ndim and one.shape[1:] != other.shape[1:]:
            common = (slice(None), *map(slice, map(min, one.shape[1:], other.shape[1:])))
            narrowed[id(one)], narrowed[id(other)] = one[common], other[common]

    def narrow(item: Any) -> Any:
        return narrowed.get(id(item), item) if isinstance(item, (Tensor, Rows, PackedSequence)) else nested.DESCEND

    joiner = Joiner(samples, keeps_first=True)
    halves = zip(nested.rebuild(narrow, first), nested.rebuild(narrow, second), strict=True)
    return tuple(joiner.join(both, "") for both in halves)
