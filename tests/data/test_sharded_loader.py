"""What is asked of a loader has the same answer inside `sharded`."""

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from disttrain import balanced, create_supervised_trainer, sharded
from disttrain.logs.settings import settings_of
from disttrain.verify.record import Request
from tests.verifying import record

SAMPLES = [(torch.ones(3), torch.ones(1))] * 9


class Stream(IterableDataset):
    def __iter__(self):
        return iter(DataLoader(SAMPLES, 3))


def trained_on(data):
    model = torch.nn.Linear(3, 1)
    trainer = create_supervised_trainer(model, torch.optim.SGD(model.parameters(), 0.1), torch.nn.MSELoss(), seed=0)
    trainer.run(data)
    return trainer


@pytest.mark.parametrize(
    ("data", "kind", "sampler"),
    [
        (DataLoader(SAMPLES, 3, shuffle=True), "list", "RandomSampler"),
        (balanced(DataLoader(SAMPLES, 3), [3] * 9), "list", "SequentialSampler"),
        (Stream(), "Stream", None),
    ],
)
def test_the_recorded_settings(data, kind, sampler):
    settings = settings_of(trained_on(sharded(data)))
    assert (settings["data.class"], settings["data.sampler"]) == (kind, sampler)


@pytest.mark.parametrize("drop_last", [False, True])
def test_verify_knows_whether_it_drops_its_last_batch(drop_last):
    found = record(lambda: trained_on(sharded(DataLoader(SAMPLES, 2, drop_last=drop_last))), Request(2))
    assert found.drops_last_batch is drop_last
