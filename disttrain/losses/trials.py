"""Calls a loss on batches, on their parts and on their unions, to learn how batches combine."""

import dataclasses
import itertools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from disttrain import nested
from disttrain.losses.cutting import LAYOUTS, Folded, Layout, Shared, items_of, shortened, shrunk, take, unfold
from disttrain.losses.deriving import DeriveOptions, NonFiniteTrace, Split, derive, on_host
from disttrain.losses.formula import Formula, is_close, terms_are_close
from disttrain.losses.joining import CannotJoin, Joiner, Joining, columns_of, is_ragged, padded, shuffled, stacked
from disttrain.losses.rules import ignored_labels
from disttrain.losses.terms import TOTAL
from disttrain.losses.tracing import Trace
from disttrain.models.snapshot import Holder, Snapshot

_MOST_FILLS = 48
# (pair, rows, seed, the trace's stand_in) -> the trace of the user's code on a copy of the pair.
Call = Callable[[Any, int, int, int | None], Trace]


@dataclass
class Example:
    """`pair` is a batch's (y_pred, y) or its (x, y), perhaps shrunk. `real` is the trace of the batch as it is."""

    pair: Any
    samples: int
    real: Trace | None = None


class FoldedBatch(NamedTuple):
    """A folded pair."""

    pair: Any
    samples: int


def example_of(y_pred: Any, y: Any, samples: int) -> Example:
    """Small, and with outputs that differ: those of a layer that starts at zero would fit any formula."""
    (y_pred, y), samples = shrunk((y_pred, y), samples)
    generator = torch.Generator().manual_seed(0)

    def varied(tensor: Tensor) -> Tensor:
        if type(tensor) is not Tensor or tensor.layout != torch.strided or tensor.is_nested:
            return tensor
        if not (tensor.is_floating_point() and tensor.ndim and len(tensor) > 1 and bool((tensor == tensor[:1]).all())):
            return tensor
        noise = (0.1 * torch.rand(tensor.shape, generator=generator)).to(tensor)
        return tensor * (1 - noise) if tensor.any() else noise

    found = [tensor for tensor in nested.tensors(y_pred) if tensor.is_floating_point() and tensor.ndim]
    is_flat = all(varied(tensor) is not tensor for tensor in found)
    return Example((nested.map_all_tensors(varied, y_pred) if is_flat else y_pred, y), samples)


def terms_of(trace: Trace) -> dict[str, float]:
    return {name: float(on_host(node.value)) for name, node in trace.terms.items()}


def tolerance_for(outputs: Any, is_coarse: bool, device: torch.device) -> float:
    """A kernel's rounding depends on the size of its batch, and a device may compute in TF32."""
    if is_coarse or any(tensor.is_floating_point() and tensor.itemsize < 4 for tensor in nested.tensors(outputs)):
        return 3e-2
    return 1e-4 if device.type == "cpu" else 1e-3


def state_in(holders: Sequence[Holder], call: Callable[[], Trace]) -> str | None:
    """The name of something that a call of the loss changes, if that is a buffer or makes the next call differ."""
    snapshot = Snapshot(holders)
    try:
        first, changed = terms_of(call()), snapshot.changed()
        if changed and not terms_are_close(first, terms_of(call()), 1e-7):
            return changed[0].name
    except Exception:  # The trials that follow meet the same error, and report it.
        return None
    finally:
        snapshot.restore()
    return next((holder.name for holder in changed if holder.is_buffer), None)


class Trials:
    """With `are_inputs`, a call runs the model too, which costs a forward pass."""

    # Whether the parts are cut from a batch.
    cuts = True

    def __init__(self, examples: Sequence[Example], call: Call, tolerance: float, are_inputs: bool = False) -> None:
        self.examples, self._call, self.tolerance, self._are_inputs = examples, call, tolerance, are_inputs
        # The latest error of the user's code, whether any split could be judged, and whether NaN was in the way.
        self.error: Exception | None = None
        self.is_conclusive = self.met_nan = False
        # The splits of the latest verdict.
        self.judged: list[Split] = []
        self._splits: dict[tuple[Layout, bool], list[Split]] = {}

    def trace(self, pair: Any, rows: int, seed: int = 0, stand_in: int | None = None) -> Trace | None:
        try:
            with warnings.catch_warnings(action="ignore"):  # They would be about batches that the user never had.
                return self._call(pair, rows, seed, stand_in)
        except Exception as error:  # The user's code need not work on these batches. `error` tells why it did not.
            self.error = error.with_traceback(None)
            return None

    def prefer_the_host(self) -> None:
        """A label may be an index into its batch's rows, and on a part of those it would end a GPU's process."""
        if all(tensor.is_cpu for tensor in nested.tensors(self.examples[0].pair)):
            return
        moved = [dataclasses.replace(e, pair=nested.to_device(e.pair, torch.device("cpu"))) for e in self.examples]
        if self.trace(moved[0].pair, moved[0].samples) is not None:
            self.examples = moved
        self.error = None

    def draws(self) -> bool:
        """Whether the loss may be random. A batch without targets, whose loss is NaN or zero, does not show that."""
        for example in self.examples:
            first, second = (self.trace(example.pair, example.samples, seed) for seed in (0, 1))
            if first is not None and second is not None:
                terms = terms_of(first)
                if math.isnan(sum(terms.values())) or not terms_are_close(terms, terms_of(second), 1e-6):
                    return True
        return False

    def formula(self, redraws: bool = False, **options: Any) -> Formula | None:
        """Any layout will do under which the sums add up."""
        for splits in self.all_splits(redraws):
            if formula := self._derive(splits, DeriveOptions(self.tolerance, are_cut=self.cuts, **options)):
                return formula
        return None

    def all_splits(self, redraws: bool) -> Iterator[list[Split]]:
        for layout, batches in self._layouts():
            if (layout, redraws) not in self._splits:
                self._splits[layout, redraws] = list(self._make_splits(layout, batches, redraws))
            yield self._splits[layout, redraws]

    def _layouts(self) -> Iterator[tuple[Layout, list[FoldedBatch]]]:
        tried = set()
        # A loss may add up along time too, so that axis is taken for the samples' only where the shapes show it.
        shapes = [[t.shape[:2] for t in nested.tensors(e.pair) if t.shape[1:2] == (e.samples,)] for e in self.examples]
        is_time_first = all(shapes) and any(shape[0] != shape[1] for found in shapes for shape in found)
        for layout in (*[Layout(axis=1)] * is_time_first, *LAYOUTS):
            counts = [layout.samples_in(example.pair, example.samples) for example in self.examples]
            if not all(counts):
                continue
            batches = [FoldedBatch(layout.fold(e.pair, n), n) for e, n in zip(self.examples, counts, strict=True)]
            items = list(items_of(batches[0].pair))
            shared = [item.value for item in items if isinstance(item, Shared)]
            if all(isinstance(item, Shared) or getattr(item, "ndim", 1) == 0 for item in items_of(batches[0].pair[0])):
                continue
            if any(not t.is_floating_point() and (self._are_inputs or not t.is_cpu) for t in shared):
                continue  # They may be indices into the rows, and a wrong index ends a GPU's process.
            folding = (
                counts[0],
                *((type(i), i.axis, i.interleaved) if isinstance(i, Folded) else type(i) for i in items),
            )
            if folding not in tried:
                tried.add(folding)
                yield layout, batches

    def _make_splits(self, layout: Layout, batches: list[FoldedBatch], redraws: bool) -> Iterator[Split]:
        def split(whole: FoldedBatch, cut: int, is_doubled: bool = False) -> Iterator[Split]:
            parts = [_part(whole, range(cut)), _part(whole, range(cut, whole.samples))]
            calls = [(whole, 0), (parts[0], 0), *[(parts[1], 0)] * (not is_doubled), *[(whole, 1)] * redraws]
            traces = []
            for batch, seed in calls:
                if (trace := self.trace(unfold(batch.pair), batch.samples * layout.views, seed)) is None:
                    return
                traces.append(trace)
            yield Split(traces[0], traces[1], traces[1 if is_doubled else 2], traces[-1 if redraws else 0], is_doubled)
            if self._are_inputs and not is_doubled and len({trace.path() for trace in traces[:3]}) > 1:
                # A term that only one part has would seem to add up.
                for part in parts:
                    yield from together(part, part)

        def together(first: FoldedBatch, second: FoldedBatch) -> Iterator[Split]:
            try:
                both = stacked(first.pair, second.pair, [first.samples, second.samples])
            except CannotJoin:
                return
            yield from split(FoldedBatch(both, first.samples + second.samples), first.samples, first is second)

        for batch in batches:
            if batch.samples > 1:
                yield from split(batch, max(1, batch.samples // 3))
        pieces = batches
        if self._are_inputs and len({example.real and example.real.path() for example in self.examples}) == 1:
            pieces = [_small_piece(batch) for batch in batches]
        # A batch's own parts show as much as the batch twice, and with inputs each call costs a forward pass.
        twice = [(p, p) for p, batch in zip(pieces, batches, strict=True) if not self._are_inputs or batch.samples == 1]
        for first, second in (*twice, *((pieces[0], piece) for piece in pieces[1:])):
            yield from together(first, second)
        if not self._are_inputs and len(batches) > 1 and batches[0].samples < 3:
            # Some losses compare samples only once two labels come twice each.
            with suppress(CannotJoin):
                sizes = [batch.samples for batch in batches[:2]]
                both = FoldedBatch(stacked(batches[0].pair, batches[1].pair, sizes), sum(sizes))
                yield from together(both, both)

    def _derive(self, splits: list[Split], options: DeriveOptions) -> Formula | None:
        """A part may take a branch that no real batch takes, or one on which a batch adds nothing."""
        splits = [split for split in splits if all((options.only or TOTAL) in trace.terms for trace in split[:4])]
        empty = [part for split in splits for part in _empty_parts(split, self.tolerance)]
        paths = {part.path() for part in empty}
        others = [split for split in splits if paths.isdisjoint(trace.path() for trace in split[:3])]
        choices = [(splits, []), *[(others or _without_empty_parts(splits, empty), empty)] * bool(empty)]
        if options.only or len({example.real.path() for example in self.examples if example.real} - paths) < 2:
            alike = [split for split in others if len({trace.path() for trace in split[:3]}) == 1]
            # What only a larger batch does, such as finding a triplet, the window would do too.
            if len(alike) < len(others) and _wholes_in(others) == _wholes_in(alike):
                choices.append((alike, empty))
        is_single = len(self.examples) == 1 and all(split.is_doubled for split in splits)
        for chosen, adding_nothing in choices:
            if not chosen or (all(split.is_doubled for split in chosen) and not (is_single or adding_nothing)):
                continue
            try:
                formula = derive(chosen, options)
            except NonFiniteTrace:
                self.met_nan = True
                continue
            self.is_conclusive, self.judged = True, chosen
            if formula is not None and self._confirm(formula, chosen, adding_nothing):
                return formula
        return None

    def traces(self) -> list[Trace]:
        """Those of the real batches, and those behind the latest verdict."""
        reals = [example.real for example in self.examples if example.real]
        return list(dict.fromkeys([*reals, *(trace for split in self.judged for trace in split[:3])]))

    def _confirm(self, formula: Formula, splits: list[Split], empty: list[Trace]) -> bool:
        """Whether the formula gives the loss of each trace, so that no part of it was out of sight."""
        for trace in empty:
            if (path := trace.path(formula.has_loop)) not in formula.paths:
                formula.empty_paths.setdefault(path, set()).add(trace.blanks)
        formula.is_provisional = all(split.is_doubled for split in splits) and not empty
        reals = [example.real for example in self.examples if example.real and not formula.is_empty(example.real)]
        reals = [trace for trace in reals if formula.total in trace.terms]
        if formula.finds_counts and not formula.is_provisional and not empty:
            # Any trace matches a found count, and any batch is the mean of itself twice.
            proven = {trace.path() for split in splits if not split.is_doubled for trace in split[:3]}
            if any(trace.path() not in proven for trace in reals):
                return False
        for trace in dict.fromkeys([*(trace for split in splits for trace in split[:3]), *reals]):
            if (row := formula.match(trace)) is None:
                return False
            try:
                found, expected = formula.evaluate(numbers_of(formula, row.values))[0], terms_of(trace)
            except (RuntimeError, TypeError, IndexError, ValueError):  # An operation takes only its own types.
                return False
            for name, value in found.items():
                if math.isfinite(value + expected[name]) and not is_close(value, expected[name], self.tolerance, 1.0):
                    return False
        formula.paths |= {trace.path(formula.has_loop) for trace in reals}
        return True

    def joining(self, rows_are_samples: bool) -> Joining | None:
        """How to join the outputs, if the result is surely what one large batch would give."""
        is_square = all(getattr(e.pair[1], "shape", ())[:2] == (e.samples, e.samples) for e in self.examples)
        if is_square and not rows_are_samples and self.examples[0].samples > 1:
            self.error = CannotJoin("The targets are as long as a batch is large, so time may be their first axis.")
            return None
        for layout, batches in self._layouts():
            batches = (batches * 2)[: max(2, len(batches))]
            for fills in _fills_for([batch.pair for batch in batches]):
                try:
                    if found := self._joining(Joining(layout, fills=fills), batches, rows_are_samples):
                        return found
                except CannotJoin as error:
                    self.error = self.error or error
        return None

    def _joining(self, joining: Joining, batches: list[FoldedBatch], rows_are_samples: bool) -> Joining | None:
        layout, (pairs, samples) = joining.layout, zip(*batches, strict=True)

        def joined(joining: Joining, wider: bool) -> tuple[FoldedBatch, Joiner, dict[str, list[Tensor]]]:
            parts, joiner = pairs if joining.fills is None else padded(pairs, joining, wider), Joiner(samples)
            whole = [joiner.join([pair[n] for pair in parts], name) for n, name in enumerate(("y_pred", "y"))]
            differing = {path: values for path, values in joiner.single_values if not _are_equal(values)}
            return FoldedBatch(tuple(_with_nan_for(differing, whole)), sum(samples)), joiner, differing

        whole, joiner, differing = joined(joining, wider=False)
        trace = self.trace(unfold(whole.pair), whole.samples * layout.views)
        if trace is None or any(not values[0].is_floating_point() for values in differing.values()):
            return None
        if (differing or joining.fills) and not math.isfinite(terms_of(trace)[TOTAL]):
            return None
        if joining.fills is not None:
            outputs = (
                tensor for tensor in nested.all_tensors([pair[0] for pair in pairs]) if tensor.is_floating_point()
            )
            joining = joining._replace(are_probabilities=all(bool(((t >= 0) & (t <= 1)).all()) for t in outputs))
            other = self.trace(unfold(joined(joining, wider=True)[0].pair), whole.samples * layout.views)
            if other is None or not terms_are_close(terms_of(other), terms_of(trace), self.tolerance / 10):
                return None
        is_plain = not layout.is_flat and not any(isinstance(item, Folded) for item in items_of(whole.pair))
        suspect = [rows for path, rows in joiner.rows if path.startswith("y_pred") or not rows_are_samples]
        if any(map(_is_repeated, suspect)) and not all(map(_are_equal, suspect)):
            return None
        joining = joining._replace(unused=frozenset(differing), ignores_order=not (rows_are_samples and is_plain))
        return None if joining.ignores_order and not self._ignores_the_order(whole, layout, trace) else joining

    def _ignores_the_order(self, whole: FoldedBatch, layout: Layout, trace: Trace) -> bool:
        """Then it cannot matter where one large batch would have put each sample."""
        for seed in range(2):
            other = self.trace(unfold(_part(whole, shuffled(whole.samples, seed)).pair), whole.samples * layout.views)
            if other is None or not terms_are_close(terms_of(other), terms_of(trace), self.tolerance):
                return False
        return True


class CollatedTrials(Trials):
    """On batches and their parts as the loader's own collate function makes them, which no layout need explain."""

    cuts = False

    def __init__(
        self, examples: Sequence[Example], batches: Sequence[Sequence[Example]], call: Call, tolerance: float
    ) -> None:
        super().__init__(examples, call, tolerance, are_inputs=True)
        self._batches = batches

    def all_splits(self, redraws: bool) -> Iterator[list[Split]]:
        splits = []
        for whole, *parts in self._batches:
            traces = [self.trace(batch.pair, batch.samples) for batch in (whole, *parts)]
            traces.append(self.trace(whole.pair, whole.samples, 1) if redraws else traces[0])
            if None not in traces:
                splits.append(Split(*traces))  # type: ignore[arg-type]
        yield splits


def numbers_of(formula: Formula, values: Sequence[Any]) -> np.ndarray:
    return formula.flatten(on_host(value).reshape(-1) for value in values)


def _fills_for(folded: Sequence[Any]) -> Iterator[tuple[float, ...] | None]:
    """What a loss may take for padding. None if no width differs."""
    columns = columns_of(folded)
    if not any(map(is_ragged, columns)):
        yield None
        return
    choices: list[Sequence[float]] = []
    for column in columns:
        if not is_ragged(column) or column[0].dtype == torch.bool:
            choices.append([0])
        elif column[0].is_floating_point():
            choices.append([0, 0.5, -100] if len(choices) >= len(nested.all_tensors(folded[0][0])) else [0, 0.5])
        else:
            limits = torch.iinfo(column[0].dtype)
            choices.append([fill for fill in ignored_labels(column) if limits.min <= fill <= limits.max])
    yield from itertools.islice(itertools.product(*choices), _MOST_FILLS)


def _part(batch: FoldedBatch, chosen: Sequence[int]) -> FoldedBatch:
    return FoldedBatch(take(batch.pair, batch.samples, chosen), len(chosen))


def _small_piece(batch: FoldedBatch) -> FoldedBatch:
    """Two of these must need no more memory than a batch does."""
    if batch.samples > 1:
        return _part(batch, range(min(2, batch.samples // 2)))
    is_text = any(t.ndim == 2 and t.shape[1] > 32 and not t.is_floating_point() for t in nested.tensors(batch.pair[1]))
    return FoldedBatch(shortened(batch.pair, 1, 0.5), 1) if is_text else batch


def _empty_parts(split: Split, tolerance: float) -> Iterator[Trace]:
    """Those without targets that took a short cut to a loss of zero, and without which the whole has the same loss."""
    whole = terms_of(split.whole)
    for part, other in ((split.first, split.second), (split.second, split.first)):
        is_zero = part.path() != split.whole.path() and not terms_of(part)[TOTAL] and any(part.blanks)
        if is_zero and whole[TOTAL] and terms_are_close(terms_of(other), whole, tolerance):
            yield part


def _wholes_in(splits: list[Split]) -> set[Any]:
    """The paths of their wholes. A batch taken twice shows less than one that is cut, and so cannot stand for it."""
    return {(split.whole.path(), level) for split in splits for level in range(1 if split.is_doubled else 2)}


def _without_empty_parts(splits: list[Split], empty: list[Trace]) -> list[Split]:
    return [split for split in splits if split.first not in empty and split.second not in empty]


def _are_equal(tensors: Sequence[Tensor]) -> bool:
    return all(torch.equal(tensors[0], other.to(tensors[0].device)) for other in tensors[1:])


def _is_repeated(tensors: Sequence[Tensor]) -> bool:
    """As prototypes are, or labels that only number a batch's own rows. Equal rows come from a layer of zeros."""
    return _are_equal(tensors) and not bool((tensors[0] == tensors[0][:1]).all())


def _with_nan_for(differing: dict[str, list[Tensor]], joined: Any) -> Any:
    """A loss that uses one of these then shows it."""
    places = {values[0].data_ptr() for values in differing.values() if values[0].is_floating_point()}
    return nested.map_all_tensors(lambda t: torch.full_like(t, math.nan) if t.data_ptr() in places else t, joined)
