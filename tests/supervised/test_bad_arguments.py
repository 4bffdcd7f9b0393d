"""Bad input fails at once, names its cause, and leaves the model as it was."""

import math

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from disttrain import ConfigurationError, Events, create_supervised_trainer
from tests.layouts import DDP, MAIN
from tests.ranks import on_ranks
from tests.support import Net, loader_of, ragged_data, sgd, toy_batches, toy_trainer


def trainer_for(loss_fn=None, **kwargs):
    model = Net()
    return create_supervised_trainer(model, sgd(model), loss_fn or nn.CrossEntropyLoss(), **kwargs)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("max_grad_norm", value) for value in (-1, 0, math.nan, "1")],
        *[("norm_type", value) for value in (0, -2, math.nan, "fro", None, True)],
        *[("gradient_accumulation_steps", value) for value in (0, 1.5, True)],
        ("max_grad_value", -0.1), ("global_batch_size", 0), ("on_nonfinite", "ignore"), ("seed", -1),
        ("count_fn", 3), ("lr_scheduler", 0.1), ("max_consecutive_skips", 0), ("loss_fn", nn.MSELoss),
    ],
)  # fmt: skip
def test_a_bad_argument_is_refused_at_construction(name, value):
    with pytest.raises(ConfigurationError, match=name):
        trainer_for(**{name: value})


def test_accumulation_and_global_batch_size_exclude_each_other():
    with pytest.raises(ConfigurationError, match="not both"):
        trainer_for(gradient_accumulation_steps=2, global_batch_size=8)


@on_ranks(MAIN)
def test_mistakes_are_named_on_every_rank_and_the_model_stays_usable(ranks):
    model, loss_fn, (x, y) = Net(), nn.CrossEntropyLoss(), ragged_data()
    with pytest.raises(ConfigurationError, match="10 of the optimizer's 10 parameters do not belong"):
        create_supervised_trainer(model, sgd(Net()), loss_fn)
    trainer = create_supervised_trainer(model, sgd(model), loss_fn, global_batch_size=20)
    with pytest.raises(ConfigurationError, match="no batches"):
        trainer.run(loader_of(x[:0], y[:0]))
    with pytest.raises(ConfigurationError, match=f"Use 18 or {21 if ranks.size == 1 else 24}"):
        trainer.run(loader_of(x, y, 3))
    assert trainer.run(loader_of(x, y, 5)).iteration == 3
    with pytest.raises(ConfigurationError, match=r"scalar, but its 'loss' has the shape \[2, 5, 4\]"):
        trainer_for(lambda y_pred, y: y_pred).run(loader_of(x, y))
    with pytest.raises(ConfigurationError, match="no batches"):
        trainer_for().run(iter([]))


@on_ranks([DDP])
def test_a_wrapped_model_is_refused(ranks):
    model = nn.parallel.DistributedDataParallel(Net())
    with pytest.raises(ConfigurationError, match="already wrapped by DistributedDataParallel"):
        create_supervised_trainer(model, sgd(model), nn.CrossEntropyLoss())


def test_prepared_objects_are_refused():
    accelerator, model = toy_trainer().accelerator, Net()
    with pytest.raises(ConfigurationError, match="unprepared torch optimizer"):
        create_supervised_trainer(model, accelerator.prepare(sgd(model)), nn.CrossEntropyLoss())
    with pytest.raises(ConfigurationError, match=r"wrapped by Accelerator\.prepare"):
        create_supervised_trainer(accelerator.prepare(model), sgd(model), nn.CrossEntropyLoss())


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda data: trainer_for(nn.CrossEntropyLoss(reduction="none")), 'reduction="none"'),
        (lambda data: trainer_for(lambda y_pred, y: y_pred.mean().detach()).run(data), "no gradient"),
        (lambda data: trainer_for(count_fn=lambda y: y).run(data), "count_fn must return one"),
        (lambda data: trainer_for().run([{"x": 1, "y": 2}]), "prepare_batch"),
        (lambda data: trainer_for().run(TensorDataset(*ragged_data())), "Put a dataset in a DataLoader"),
        (lambda data: trainer_for().run(data, max_epochs=0), "max_epochs"),
        (lambda data: trainer_for(lr_scheduler=lambda optimizer, total: None).run(b for b in data), "Pass max_iters"),
        (lambda data: trainer_for(lr_scheduler=torch.optim.lr_scheduler.StepLR(sgd(Net()), 1)), "another optimizer"),
        (lambda data: Events.ITERATION_COMPLETED(every=0), "every"),
        (lambda data: Events.ITERATION_COMPLETED(10), r"every=\.\.\."),
        (lambda data: toy_trainer().weights.full("typo"), "'typo' is no parameter"),
    ],
)
def test_other_mistakes(attempt, message):
    with pytest.raises(ConfigurationError, match=message):
        attempt(loader_of(*ragged_data(4)))


def test_an_engine_cannot_run_inside_itself():
    trainer = toy_trainer()
    trainer.add_event_handler(Events.STARTED, lambda: trainer.run(toy_batches([1])))
    with pytest.raises(ConfigurationError, match="already running"):
        trainer.run(toy_batches([1]))
