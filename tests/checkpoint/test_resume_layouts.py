"""What one layout saves, any other resumes.

The stored fixtures stand for checkpoints that users have, so they must never be written anew. They came from
`Forked(save_after_update_4, folder, config="deepspeed_zero2", ranks=2)` and
`Forked(train_with_two_optimizers, folder, max_iters=4, config="fsdp", ranks=2)`.
"""

import json
import math
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR

from disttrain import Events, create_supervised_trainer, per_epoch
from disttrain.handlers import Checkpoint, EMAHandler
from disttrain.runtime import rng
from tests.forking import Forked
from tests.launching import ROOT, launch_command, run
from tests.layouts import DEVICES, EVERY, MAIN_DEVICES
from tests.ranks import on_ranks
from tests.resuming import Run, adamw
from tests.stoppable import outcome_in, train
from tests.support import distance, loader_of, record, reference_run, update_error, warns, weights_of, windows_of

pytestmark = pytest.mark.per_backend

NAME = "update-00000004-epoch-0002"
FIXTURE = ROOT / "tests" / "fixtures" / "checkpoint_v1" / NAME
FIXTURE_2 = ROOT / "tests" / "fixtures" / "checkpoint_v2" / NAME


def wave(*shape):
    """Values that do not depend on torch's generator."""
    return torch.sin(torch.arange(1.0, math.prod(shape) + 1, dtype=torch.float64) ** 2).float().view(shape)


class Tiny(nn.Module):
    def __init__(self, scale=0.5):
        super().__init__()
        self.conv, self.fc = nn.Conv1d(2, 5, 3), nn.Linear(5, 1)
        self.register_buffer("offset", wave(5) * scale)
        for parameter in self.parameters():
            parameter.data = wave(*parameter.shape) * scale

    def forward(self, x):
        return self.fc(torch.tanh(self.conv(x)[..., 0] + self.offset))


DATA = wave(51, 2, 3), wave(51, 1)


def decay(optimizer, total_updates):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def tiny_trainer(model):
    trainer = create_supervised_trainer(model, adamw(model), nn.MSELoss(), global_batch_size=24, lr_scheduler=decay)
    return trainer, EMAHandler(model, 0.25).attach(trainer)


def save_after_update_4(folder):
    trainer, _ = tiny_trainer(Tiny())
    Checkpoint(folder).attach(trainer, Events.COMPLETED)
    trainer.run(loader_of(*DATA), max_iters=4)


def in_plain_torch(count):
    """The last update, the optimizer's state by name, and the average."""
    optimizers, windows = [], windows_of(*DATA, 24, epochs=3)[:count]

    def make_optimizer(model):
        optimizers.append((model, adamw(model)))
        return optimizers[0][1]

    updates = reference_run(Tiny(), make_optimizer, nn.MSELoss(), windows, lr_scheduler=decay)
    average = {name: p.detach() for name, p in Tiny().named_parameters()}
    for update in updates:
        average = {name: 0.75 * average[name] + 0.25 * update.weights[name] for name in average}
    model, optimizer = optimizers[0]
    return updates, {name: optimizer.state[p] for name, p in model.named_parameters()}, average


@pytest.mark.contract
@on_ranks(EVERY + DEVICES)
def test_every_layout_saves_what_plain_torch_has(ranks):
    save_after_update_4(ranks.tmp)
    updates, state, average = in_plain_torch(4)
    expected = {f"model/{name}": weight for name, weight in updates[-1].weights.items()}
    expected |= {"model/offset": Tiny().offset} | {f"objects/ema/{name}": value for name, value in average.items()}
    expected |= {f"optimizer/{name}/{key}": state[name][key] for name in state for key in ("exp_avg", "exp_avg_sq")}

    # With torch's own loader, which knows nothing of disttrain.
    found = {key: torch.empty(value.shape) for key, value in expected.items()}
    with warnings.catch_warnings(action="ignore"):
        dcp.load(found, checkpoint_id=ranks.tmp / NAME, no_dist=True)
    for key, value in expected.items():
        torch.testing.assert_close(found[key], value.float(), rtol=1e-4, atol=1e-7, msg=key)
    assert dcp.FileSystemReader(ranks.tmp / NAME).read_metadata().state_dict_metadata.keys() == expected.keys()
    steps = json.loads((ranks.tmp / NAME / "state.json").read_text())["optimizer"]["state"]
    assert {name: entry["values"]["step"]["value"] for name, entry in steps.items()} == dict.fromkeys(state, 4)
    writers = 2 if ranks.layout.config == "hsdp" else ranks.size if ranks.layout.is_sharded else 1
    assert len(list((ranks.tmp / NAME).glob("*.distcp"))) == writers


@pytest.mark.contract
@on_ranks(EVERY + DEVICES)
def test_every_layout_resumes_the_version_1_fixture(ranks):
    trainer, ema = tiny_trainer(Tiny(scale=-1))
    Checkpoint(ranks.tmp, resume=FIXTURE).attach(trainer, Events.COMPLETED)
    losses = record(trainer, "loss")
    # Batches of 2 were saved.
    trainer.run(loader_of(*DATA, batch_size=1), max_epochs=3)
    updates, _, average = in_plain_torch(9)
    assert losses == pytest.approx([update.loss for update in updates[4:]], rel=1e-5)
    assert update_error(updates[3].weights, weights_of(trainer), updates[-1].weights) < 1e-4
    with ema.applied():
        assert update_error(updates[3].weights, weights_of(trainer), average) < 1e-4


# What format 2 added: several optimizers and schedulers, whole-tensor state, and the loss's parameters.


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_variance = nn.Parameter(torch.tensor(0.5))

    def forward(self, output, y):
        return (output - y).square().mean() * (-self.log_variance).exp() + self.log_variance


def optimizers_and_schedulers(model, loss):
    rest = [model.conv.bias, model.fc.bias, loss.log_variance]
    optimizers = [torch.optim.Adafactor([model.conv.weight, model.fc.weight], 0.1), torch.optim.AdamW(rest, 0.03)]
    return optimizers, [ExponentialLR(optimizer, 0.9) for optimizer in optimizers]


def train_with_two_optimizers(folder, max_iters=None, resume=True):
    model, loss = Tiny(0.5 if resume is True else -1), Scaled()
    optimizers, (first, second) = optimizers_and_schedulers(model, loss)
    trainer = create_supervised_trainer(
        model, optimizers, loss, global_batch_size=24, lr_scheduler=[first, per_epoch(second)], seed=0
    )
    Checkpoint(folder, resume=resume).attach(trainer, Events.COMPLETED)
    trainer.run(loader_of(*DATA), max_epochs=3, max_iters=max_iters)
    return trainer


@pytest.mark.contract
@on_ranks(EVERY + MAIN_DEVICES)
def test_every_layout_resumes_the_version_2_fixture(ranks):
    model, loss, history = Tiny().double(), Scaled().double(), []
    optimizers, schedulers = optimizers_and_schedulers(model, loss)
    for number, (x, y) in enumerate(windows_of(*DATA, 24, epochs=3), 1):
        nn.ModuleList([model, loss]).zero_grad()
        loss(model(x.double()), y.double()).backward()
        for stepped in (*optimizers, *schedulers[: 1 if number % 3 else 2]):
            stepped.step()
        history.append(
            {n: p.detach().clone() for n, p in (*model.named_parameters(), *loss.named_parameters("loss_fn"))}
        )
    with warns():
        trainer = train_with_two_optimizers(ranks.tmp, resume=FIXTURE_2)
    assert update_error(history[3], weights_of(trainer), history[-1]) < 1e-4


@pytest.mark.parametrize(
    ("fixture", "version", "save"),
    [(FIXTURE, 1, save_after_update_4), (FIXTURE_2, 2, lambda folder: train_with_two_optimizers(folder, max_iters=4))],
)
def test_new_checkpoints_have_the_fixtures_fields(tmp_path, fixture, version, save):
    save(tmp_path)
    new, old = (json.loads((path / "manifest.json").read_text()) for path in (tmp_path / NAME, fixture))
    assert new.keys() == old.keys() | {"checksum"} and (old["format_version"], new["format_version"]) == (version, 3)
    new, old = (json.loads((path / "state.json").read_text()) for path in (tmp_path / NAME, fixture))
    assert new.keys() == old.keys() | {"loss_route", "normalises_each_batch", "settings", "unsaved"}


def test_the_seeds_that_stored_runs_resume_on_are_fixed():
    assert [rng.derive(0, "order", 1), rng.derive(7, "load", 2, 3)] == [3578948416, 370186830]


def check_chain(folder, layouts, advance):
    """One update on each layout, with shuffling and augmentation; then the rest in one process."""
    for update, (config, ranks, backend) in enumerate(layouts, 1):
        output = advance(config, ranks, time_limit_at=update, dropout=0.0, batch_size=2, seed=update - 1)
        manifest = json.loads(max((folder / "checkpoints").glob("*/manifest.json")).read_text())
        assert (manifest["iteration"], manifest["backend"], manifest["ranks"]) == (update, backend, ranks), output
        assert update == 1 or f"(update {update - 1}, epoch" in output
    Forked(train, folder, dropout=0.0, batch_size=2, seed=99).succeed()
    unbroken = Run(dropout=0.0, batch_size=2)
    start, expected, found = weights_of(unbroken.trainer), unbroken.finish(), outcome_in(folder)
    assert update_error(start, found.weights, expected.weights) < 1e-4
    assert distance(found.averages, expected.averages) < 1e-4
    assert found.losses == pytest.approx(expected.losses, rel=1e-4)
    assert found.metrics == pytest.approx(expected.metrics, rel=1e-4)


CHAIN = [
    ("fsdp", 3, "FSDP2"),
    ("deepspeed_zero3", 2, "DeepSpeed ZeRO-3"),
    ("fsdp1", 3, "FSDP1"),
    ("deepspeed_zero1", 2, "DeepSpeed ZeRO-1"),
    ("cpu", 1, "single process"),
    ("deepspeed_zero2", 3, "DeepSpeed ZeRO-2"),
    ("ddp", 2, "DDP"),
    ("fsdp", 2, "FSDP2"),
]


@pytest.mark.slow
def test_a_run_passes_through_every_backend(tmp_path):
    def advance(config, ranks, **options):
        job = Forked(train, tmp_path, config=config, ranks=ranks, **options)
        assert job.wait() == [75] * ranks, job.output
        return job.output

    check_chain(tmp_path, CHAIN, advance)


@pytest.mark.slow
def test_a_run_passes_through_launches_of_the_shipped_configs(tmp_path):
    def advance(config, ranks, **options):
        command = launch_command(config, "-m", "tests.stoppable", tmp_path, json.dumps(options), ranks=ranks)
        finished = run(command, check=False)
        assert finished.returncode == 1
        return finished.output

    check_chain(tmp_path, [CHAIN[6], CHAIN[1], CHAIN[0]], advance)
