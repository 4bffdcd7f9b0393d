"""Ways to tell from a batch, on the host, what the model's own loss will be divided by.

All that fit a batch's shapes and types are candidates, and each measured batch rules some out. While those that are
left agree on a batch, it need not be measured.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from disttrain.data import MicroBatch

# Transformers' label for "no target", and a mask's value for "no token".
_USUALLY_IGNORED = (-100, 0)
# Class weights are summed in another order here than in a script's count_fn.
TOLERANCE = 1e-5
# The batches that a rule must explain, if the model computes its divisor from values in a way that we did not see.
_EVIDENCE = 16


@dataclass(frozen=True)
class Rule:
    """By default it counts the samples, and with a `key` the elements of that tensor."""

    key: str | None = None
    # Leave out the first position, which nothing predicts in a causal language model.
    shifted: bool = False
    # Count only the elements that differ from this.
    ignored: int | None = None
    # Count only the positions that lie inside the sequences of this other tensor, as for the answer to a question.
    inside: str | None = None
    # Count along the first two axes only, as for a vector per token.
    tokens: bool = False

    @property
    def reads_values(self) -> bool:
        return self.ignored is not None or self.inside is not None

    def count(self, tensors: Mapping[str, Tensor], samples: int) -> float:
        """NaN if the batch lacks what this rule reads."""
        if self.key is None:
            return samples
        tensor, sequences = tensors.get(self.key), tensors.get(self.inside or self.key)
        if tensor is None or sequences is None or (self.reads_values and tensor.is_floating_point()):
            return math.nan
        if self.shifted:
            tensor = tensor[..., 1:]
        if self.ignored is not None:
            return int(np.count_nonzero(tensor.numpy(force=True) != self.ignored))
        if self.inside is not None:
            return int(np.count_nonzero(tensor.numpy(force=True) < sequences.shape[-1]))
        return math.prod(tensor.shape[:2]) if self.tokens else tensor.numel()


def named_tensors(micro: MicroBatch) -> dict[str, Tensor]:
    """The arrays of a batch that have the same place in every batch."""
    found: dict[str, Any] = {}
    for name, part in (("x", micro.x), ("y", micro.y)):
        if isinstance(part, Mapping):
            found |= {f"{name}.{key}": value for key, value in part.items()}
        elif isinstance(part, (tuple, list)):
            found |= {f"{name}.{index}": value for index, value in enumerate(part)}
        else:
            found[name] = part
    return {name: value for name, value in found.items() if _is_dense_array(value)}


def _is_dense_array(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0 and not (value.is_sparse or value.is_nested)


def candidates(micro: MicroBatch, ignored: Iterable[int]) -> list[Rule]:
    # A dict's labels are both an input and the target.
    tensors = dict({id(tensor): (name, tensor) for name, tensor in named_tensors(micro).items()}.values())
    sequences = next((name for name, tensor in tensors.items() if tensor.ndim == 2 and tensor.shape[1] > 1), None)
    rules = [Rule()]
    for key, tensor in tensors.items():
        shifts = (False, True) if tensor.ndim > 1 else (False,)
        rules += [Rule(key, shifted) for shifted in shifts]
        if tensor.ndim > 2:
            rules.append(Rule(key, tokens=True))
        if not (tensor.is_floating_point() or tensor.is_complex()):
            rules += [
                Rule(key, shifted, value) for shifted in shifts for value in sorted({*_USUALLY_IGNORED, *ignored})
            ]
            if sequences is not None and tensor.numel() == len(tensor):
                rules.append(Rule(key, inside=sequences))
    return rules


class Rules:
    """The rules that have explained every measured batch. Each may be off by a constant factor."""

    def __init__(self, rules: Iterable[Rule]) -> None:
        # For each, a measured divisor and the rule's count of that batch. None until one was not zero.
        self._scales: dict[Rule, tuple[float, float] | None] = dict.fromkeys(rules)
        self._follows_values = False
        self._explained = 0

    def __bool__(self) -> bool:
        return bool(self._scales)

    @property
    def are_trusted(self) -> bool:
        """A divisor that comes from values may match by chance, so it must be seen to vary, and to match often."""
        rules = self._scales
        if self._follows_values and (self._explained < _EVIDENCE or not all(rule.reads_values for rule in rules)):
            return False
        return bool(rules) and None not in rules.values()

    def counts(self, micro: MicroBatch) -> list[float]:
        tensors = named_tensors(micro)
        return [rule.count(tensors, micro.samples) for rule in self._scales]

    def predict(self, micro: MicroBatch) -> float:
        """The batch's divisor, or NaN if it must be measured."""
        if not self.are_trusted:
            return math.nan
        first, *others = map(_scaled, self.counts(micro), self._scales.values())
        return first if all(math.isclose(first, other, rel_tol=TOLERANCE) for other in others) else math.nan

    def learn(self, batches: Sequence[tuple[float, Sequence[float]]], follows_values: bool) -> None:
        """`batches` has each measured divisor, with the `counts` of its batch."""
        self._follows_values |= follows_values
        self._explained += sum(divisor > 0 for divisor, _ in batches)
        for index, (rule, scale) in enumerate(list(self._scales.items())):
            pairs = [(divisor, counts[index]) for divisor, counts in batches]
            scale = scale or next((pair for pair in pairs if all(pair)), None)
            if all(math.isclose(divisor, _scaled(count, scale), rel_tol=TOLERANCE) for divisor, count in pairs):
                self._scales[rule] = scale
            else:
                del self._scales[rule]


def _scaled(count: float, scale: tuple[float, float] | None) -> float:
    # The product comes first, so that whole numbers stay exact.
    return count if scale is None else count * scale[0] / scale[1]
