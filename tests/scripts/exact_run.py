"""Trains against the reference with whatever the launcher's config says.

Usage: exact_run.py EXPECTED_CLASS_NAME [CLIP_LIMIT_IN_THE_CONFIG ACCUMULATION_IN_THE_CONFIG]
"""

import copy
import sys

import pytest
from torch import nn

from disttrain import ConfigurationError, create_supervised_trainer
from tests.support import (
    Net,
    loader_of,
    ragged_data,
    reference_run,
    sgd,
    toy_trainer,
    update_error,
    weights_of,
    windows_of,
)


def train_exactly(wrapper, limit=0, steps=1):
    x, y = ragged_data()
    model, loss_fn = Net(), nn.CrossEntropyLoss()
    start, plain = copy.deepcopy(model.state_dict()), copy.deepcopy(model)
    trainer = create_supervised_trainer(model, sgd(model), loss_fn)
    ranks = trainer.accelerator.num_processes
    assert wrapper in [kind.__name__ for kind in type(trainer.backend.module).__mro__]
    trainer.run(loader_of(x, y))
    expected = reference_run(plain, sgd, loss_fn, windows_of(x, y, 2 * ranks * int(steps)), max_grad_norm=float(limit))
    assert update_error(start, weights_of(trainer), expected[-1].weights) < 1e-5
    if float(limit):
        assert trainer.state.clipped
        with pytest.raises(ConfigurationError, match=f"max_grad_norm is 7.0 in the script, but {float(limit)} in"):
            toy_trainer(max_grad_norm=7)
        with pytest.raises(ConfigurationError, match=f"is 7 in the script, but {steps} in"):
            toy_trainer(gradient_accumulation_steps=7)
    print(f"exact on rank {trainer.accelerator.process_index} of {ranks} in {trainer.backend.precision}")
    return trainer


if __name__ == "__main__":
    train_exactly(*sys.argv[1:])
