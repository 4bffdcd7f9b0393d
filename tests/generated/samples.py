"""Ragged sequences that carry their ids, so that any batch says which samples it holds."""

import functools
from dataclasses import dataclass

import torch

STEPS, FEATURES, CLASSES, VOCABULARY = 4, 6, 5, 23
# The columns of a sample's rows. The model reads the token and the features.
ID, TOKEN, FIRST_FEATURE = 0, 1, 2


@dataclass(frozen=True)
class Sample:
    id: int
    length: int
    # [STEPS, 2 + FEATURES], zero past the length.
    rows: torch.Tensor
    # [STEPS] and [STEPS, CLASSES], from which each loss makes its target.
    labels: torch.Tensor
    values: torch.Tensor

    @property
    def mask(self):
        return torch.arange(STEPS) < self.length


@functools.lru_cache(maxsize=1024)
def sample(seed, id):
    generator = torch.Generator().manual_seed(seed * 1000 + id)
    length = int(torch.randint(1, STEPS + 1, (), generator=generator))
    rows = torch.randn(STEPS, FIRST_FEATURE + FEATURES, generator=generator)
    rows[:, ID] = id
    rows[:, TOKEN] = torch.randint(1, VOCABULARY, (STEPS,), generator=generator)
    rows[length:] = 0
    labels = torch.randint(CLASSES, (STEPS,), generator=generator)
    return Sample(id, length, rows, labels, torch.randn(STEPS, CLASSES, generator=generator))


def ids_in(rows):
    return rows[:, 0, ID].long().tolist()
