"""Every way in which collated batches could hold their samples, and joining or cutting them in that way."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence

from disttrain.verify.structure import DEEPEST, is_graph_batch, lengths, parts, with_parts

# The axis of a tensor; a plan for each part of a container; or one of the two words below.
Plan = int | dict[Any, Any] | str
_ITEMS, _SAME = "one item per sample", "the same in every batch"
# Numbers are not among them: one that is equal in all batches may well be their size.
_SETTINGS = (type(None), bool, str, torch.dtype, torch.device)
_MOST_PLANS = 16


@dataclass
class SampleAxes:
    """The batches would have these numbers of samples, if they lay as the plan says."""

    sizes: tuple[int, ...]
    plan: Plan

    def join(self, batches: list[Any]) -> Any:
        return _join(self.plan, batches)

    def first(self, batch: Any, samples: int) -> Any:
        return _first(self.plan, batch, samples)


def readings(batches: list[Any]) -> list[SampleAxes]:
    """Those that the shapes allow: every part of a batch must have the same number of samples."""
    found = [lengths(batch) for batch in batches]
    candidates = dict.fromkeys(tuple(batch.get(place, 0) for batch in found) for place in found[0])
    return [SampleAxes(sizes, plan) for sizes in candidates if all(sizes) for plan in _plans(batches, sizes)]


def _plans(values: list[Any], sizes: tuple[int, ...], depth: int = 0) -> list[Plan]:
    first = values[0]
    if depth > DEEPEST or any(type(value).__name__ != type(first).__name__ for value in values):
        return []
    if isinstance(first, _SETTINGS):
        return [_SAME] if all(value == first for value in values) else []
    if isinstance(first, (Tensor, np.ndarray)):
        axes = range(min(value.ndim for value in values))
        return [axis for axis in axes if tuple(value.shape[axis] for value in values) == sizes]
    if isinstance(first, PackedSequence) or is_graph_batch(first):
        return [_ITEMS] if tuple(lengths(value)[()] for value in values) == sizes else []
    plans: list[Plan] = []
    fields = [parts(value) for value in values]
    keys = list(fields[0])
    if keys and all(found.keys() == fields[0].keys() for found in fields):
        choices = [_plans([found[key] for found in fields], sizes, depth + 1) for key in keys]
        chosen = itertools.islice(itertools.product(*choices), _MOST_PLANS)
        plans += [dict(zip(keys, choice, strict=True)) for choice in chosen]
    # A batch's outermost two items are its input and its target.
    is_pair = depth == 0 and set(sizes) == {2}
    if type(first) in (list, tuple) and tuple(map(len, values)) == sizes and not is_pair:
        plans.append(_ITEMS)
    return plans


def _join(plan: Plan, values: list[Any]) -> Any:
    first = values[0]
    if isinstance(plan, dict):
        fields = [parts(value) for value in values]
        return with_parts(first, {key: _join(inner, [found[key] for found in fields]) for key, inner in plan.items()})
    if isinstance(plan, int):
        return torch.cat(values, plan) if isinstance(first, Tensor) else np.concatenate(values, plan)
    if plan == _SAME:
        return first
    return _of_items(first, [item for value in values for item in _items(value)])


def _first(plan: Plan, value: Any, samples: int) -> Any:
    if isinstance(plan, dict):
        return with_parts(value, {key: _first(plan[key], part, samples) for key, part in parts(value).items()})
    if isinstance(plan, int):
        rows = value[(slice(None),) * plan + (slice(samples),)]
        return rows.contiguous() if isinstance(rows, Tensor) else rows
    if plan == _SAME:
        return value
    return _of_items(value, _items(value)[:samples])


def _items(value: Any) -> list[Any]:
    if isinstance(value, PackedSequence):
        return unpack_sequence(value)
    return list(value.to_data_list() if is_graph_batch(value) else value)


def _of_items(like: Any, items: list[Any]) -> Any:
    if isinstance(like, PackedSequence):
        return pack_sequence(items, enforce_sorted=False)
    if is_graph_batch(like):
        # A batch's own class is made on the fly from `Batch` and the graphs' class.
        batch_class = next(kind for kind in type(like).__mro__ if "from_data_list" in vars(kind))
        return batch_class.from_data_list(items)  # type: ignore[attr-defined]
    return type(like)(items)
