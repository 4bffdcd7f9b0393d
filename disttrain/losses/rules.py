"""Ways to count a batch's items from its target, for a loss that hides what it divides by."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from disttrain import nested

_MOST_TENSORS = 8


@dataclass(frozen=True)
class CountRule:
    """It counts the samples, or the elements of one of the target's tensors."""

    tensor: int | None = None
    # Leave out the first position, which nothing predicts in a causal language model.
    shifted: bool = False
    ignored: int | None = None

    def __call__(self, y: Any, samples: int) -> Any:
        tensors = _tensors_of(y)
        if self.tensor is None or self.tensor >= len(tensors):
            return samples
        tensor = tensors[self.tensor][..., 1:] if self.shifted else tensors[self.tensor]
        if self.ignored is None:
            return tensor.numel()
        count = (tensor.long() != self.ignored).sum()
        return int(count) if count.is_cpu else count


def rules_for(targets: Sequence[Any]) -> list[CountRule]:
    rules = [CountRule()]
    for number, tensor in enumerate(_tensors_of(targets[0])):
        if tensor.is_floating_point():
            rules.append(CountRule(number))
            continue
        for ignored in ignored_labels([found[number] for found in map(_tensors_of, targets) if number < len(found)]):
            rules += [
                CountRule(number, shifted, ignored) for shifted in ((False, True) if tensor.ndim > 1 else (False,))
            ]
    return rules


def ignored_labels(tensors: Sequence[Tensor]) -> list[int]:
    """The values that may mark padding in these labels: what rows end in, and the usual ones."""
    ends = [tensor[..., -1].flatten().cpu().long() for tensor in tensors if tensor.ndim > 1 and tensor.numel()]
    found = [int(value) for end in ends for value in (end.mode().values, end.max(), end.min())]
    return list(dict.fromkeys([*sorted(found[:6], key=lambda label: -abs(label)), -100, 0, 255, -1]))


def _tensors_of(y: Any) -> list[Tensor]:
    dense = (t for t in nested.tensors(y) if t.ndim and not (t.is_sparse or t.is_nested or t.is_complex()))
    return list(dense)[:_MOST_TENSORS]
