"""A bad update is skipped on all ranks, harms nothing, and gets its culprit named."""

import json
import math

import pytest
import torch
from torch import nn

from disttrain import Events, NonFiniteError, create_supervised_trainer
from disttrain.guards import guard_of
from disttrain.handlers import SpikeGuard
from tests.exactness import ALL
from tests.layouts import BF16, CPU, DDP, DEVICES, FP16, MAIN, MAIN_DEVICES, SHIPPED, ZERO3_TIGHT
from tests.ranks import on_ranks
from tests.support import (
    TOKENS,
    Net,
    distance,
    loader_of,
    ragged_data,
    record,
    sgd,
    toy_batches,
    toy_trainer,
    weights_of,
)

pytestmark = pytest.mark.per_backend


@pytest.mark.contract
@on_ranks(ALL + BF16)
def test_a_nan_batch_leaves_no_trace(ranks):
    """The run equals, bit for bit, one that never had the bad window."""

    def train(x, y):
        model = nn.Sequential(nn.BatchNorm1d(TOKENS), Net())
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        trainer = create_supervised_trainer(
            model, optimizer, nn.CrossEntropyLoss(), global_batch_size=24, lr_scheduler=scheduler, max_grad_norm=1.0
        )
        skips = record(trainer, "iteration", "skip_reason", event=Events.STEP_SKIPPED)
        trainer.run(loader_of(x, y))
        return weights_of(trainer) | dict(model[0].named_buffers()), skips

    x, y = ragged_data(72)
    x[27, 0, 0] = math.nan
    harmed, skips = train(x, y)
    clean, _ = train(*(torch.cat([part[:24], part[48:]]) for part in (x, y)))
    assert skips == [(2, "nonfinite")] and distance(harmed, clean) == 0


MARK = 7.0


class Faulty(nn.Module):
    """Goes wrong on a batch that holds the marked sample."""

    def __init__(self, stage):
        super().__init__()
        self.stage, self.gain = stage, nn.Parameter(torch.ones(1))

    def forward(self, hidden, marked):
        if self.stage == "forward":
            return hidden * self.gain / (1 - marked)
        if self.stage == "backward":  # The root of 0 is finite; its slope is not.
            return hidden + (self.gain * (1 - marked)).sqrt()
        return hidden * self.gain


class Planted(Net):
    def __init__(self, stage):
        super().__init__()
        self.faulty = Faulty(stage)

    def forward(self, x):
        marked = (x[:, :1, :1] == MARK).to(x.dtype)
        return self.finish(self.blocks[1](self.faulty(self.blocks[0](self.embed(x)), marked)))


def planted_loss(y_pred, y):
    loss = nn.functional.cross_entropy(y_pred, y.clamp(max=4))
    return loss * math.inf if (y == 9).any() else loss


@on_ranks([*SHIPPED, ZERO3_TIGHT, BF16[2], *DEVICES], stage=["input", "forward", "loss", "backward"])
def test_blame_names_the_culprit(ranks, stage):
    x, y = ragged_data(72)
    bad = 24 + 2 * (2 * ranks.size - 1)  # The last rank's second batch in update 2.
    x[bad, 0, 0] = {"input": math.inf, "loss": 0.0}.get(stage, MARK)
    y[bad, 0] = 9 if stage == "loss" else 1
    model = Planted(stage)
    trainer = create_supervised_trainer(model, sgd(model), planted_loss, global_batch_size=24, record_batches=True)
    trainer.run_dir = ranks.tmp
    forwards = record(trainer, "iteration", event=Events.FORWARD_COMPLETED)
    state = trainer.run(loader_of(x, y))

    assert state.skipped_updates == 1 and math.isfinite(state.loss) and len(forwards) == 36 // ranks.size
    written = json.loads((ranks.tmp / "incidents" / "update-00000002.json").read_text())
    expected = {"iteration": 2, "stage": stage, "rank": ranks.size - 1, "micro_batch": 1, "indices": [bad, bad + 1]}
    expected["module"] = "faulty" if stage in ("forward", "backward") else None
    assert {key: written[key] for key in expected} == expected
    saved_x, saved_y = torch.load(ranks.tmp / "incidents" / written["batch_file"], weights_only=True)
    assert torch.equal(saved_x, x[bad : bad + 2]) and torch.equal(saved_y, y[bad : bad + 2])
    assert ranks.stdout.getvalue().count(written["message"]) == (ranks.rank == 0)


def test_blame_sees_into_a_compiled_model():
    x, y = ragged_data(4)
    x[2, 0, 0] = MARK
    model = Planted("forward")
    trainer = create_supervised_trainer(torch.compile(model, backend="eager"), sgd(model), planted_loss)
    trainer.run(loader_of(x, y))
    assert [(found.stage, found.module) for found in guard_of(trainer).incidents] == [("forward", "faulty")]


def test_a_mask_of_minus_infinity_is_not_blamed():
    class Mask(nn.Module):
        def forward(self, x):
            return x.masked_fill(x < 0, -math.inf)

    class Log(nn.Module):
        def forward(self, x):
            return x.log()

    model = nn.Sequential(nn.Linear(1, 2), Mask(), nn.Softmax(1), Log())
    model[0].load_state_dict({"weight": torch.tensor([[1.0], [-1.0]]), "bias": torch.zeros(2)})
    trainer = create_supervised_trainer(model, sgd(model), lambda y_pred, y: y_pred.mean())
    trainer.run(toy_batches([1]))
    assert guard_of(trainer).incidents[0].module == "3"


@on_ranks(MAIN)
def test_a_fault_that_does_not_recur_is_said_to_be_unknown(ranks):
    trainer = toy_trainer(2)
    trainer.add_event_handler(Events.GRADIENTS_COMPUTED(once=1), lambda: trainer.gradients.scale_(math.nan))
    trainer.run(toy_batches([[1, 2]]), max_epochs=2)
    assert guard_of(trainer).incidents[0].stage == "unknown" and trainer.weights.full("w").tolist() == [-1, -2]


@on_ranks([*MAIN, FP16[1], FP16[5], *MAIN_DEVICES])
def test_too_many_skips_in_a_row_stop_the_run(ranks):
    trainer = toy_trainer(global_batch_size=2, max_consecutive_skips=3)
    trainer.backend.loss_scale.load(8.0, 0)
    with pytest.raises(NonFiniteError, match=r"3 updates in a row.*input holds NaN"):
        trainer.run(toy_batches(*[[value] for value in (math.nan, math.nan, 1, *[math.nan] * 5) for _ in range(2)]))
    assert trainer.state.iteration == 6 and trainer.weights.full("w").item() == -1


@on_ranks(MAIN)
def test_on_nonfinite_raise(ranks):
    trainer = toy_trainer(on_nonfinite="raise", global_batch_size=2)
    with pytest.raises(NonFiniteError, match=f"Update 2.*on rank {ranks.size - 1}"):
        trainer.run(toy_batches([1], [1], [1], [math.nan]))
    assert trainer.weights.full("w").item() == -1


def test_records_and_messages_are_bounded(tmp_path, capsys):
    for offset in (0, 1):  # A restart adds none.
        trainer = toy_trainer(record_batches=True)
        trainer.run_dir = tmp_path
        assert trainer.run(toy_batches(*[[1]] * offset, *[[math.nan], [1]] * 30)).skipped_updates == 30
    assert len(list(tmp_path.glob("incidents/*.json"))) == len(list(tmp_path.glob("incidents/*.pt"))) == 10
    assert capsys.readouterr().out.count("The update was skipped") == 20


def test_a_record_replaces_no_other_file(tmp_path):
    (mine := tmp_path / "incidents" / "update-00000001.json").parent.mkdir()
    mine.write_text("[]")
    trainer = toy_trainer()
    trainer.run_dir = tmp_path
    assert trainer.run(toy_batches([math.nan], [math.nan], [1])).skipped_updates == 2
    assert mine.read_text() == "[]" and mine.with_name("update-00000002.json").exists()


def test_healthy_updates_run_no_hook_and_one_forward_pass():
    model, calls = Net(), []
    model.register_forward_hook(lambda *_: calls.append([len(m._forward_hooks) for m in model.children()]))
    create_supervised_trainer(model, sgd(model), nn.CrossEntropyLoss()).run(loader_of(*ragged_data(6)))
    assert calls == [[0, 0, 0, 0]] * 3


def calm(updates, level=1.0):
    return [[level + 0.1 * (number % 3)] for number in range(12 * updates)]


@on_ranks(SHIPPED + DEVICES)
def test_the_spike_guard_skips_a_spike_and_names_its_batch(ranks):
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    trainer = create_supervised_trainer(model, sgd(model, 1e-3), lambda y_pred, y: y_pred.mean(), global_batch_size=12)
    SpikeGuard(warmup=4).attach(trainer)
    batches = calm(8)
    batches[71] = [500.0]
    reasons = record(trainer, "skip_reason")
    trainer.run(toy_batches(*batches))
    assert reasons == [None] * 5 + ["spike", None, None]
    assert trainer.weights.full("weight").item() == pytest.approx(1 - 7 * 1.1e-3)
    (incident,) = guard_of(trainer).incidents
    assert (incident.kind, incident.rank, incident.micro_batch) == ("spike", ranks.size - 1, 12 // ranks.size - 1)


@on_ranks([CPU, DDP])
def test_the_spike_guard_accepts_a_lasting_change(ranks):
    trainer = toy_trainer(lr=0.0, global_batch_size=12)
    SpikeGuard(warmup=4, accept_after=2).attach(trainer)
    reasons = record(trainer, "skip_reason")
    trainer.run(toy_batches(*calm(5), *calm(8, level=50)))
    assert reasons == [None] * 5 + ["spike"] * 2 + [None] * 6


def test_the_spike_guard_s_state_carries_over():
    first, second, trainer = SpikeGuard(warmup=4), SpikeGuard(warmup=4), toy_trainer(lr=0.0)
    first.attach(trainer)
    trainer.run(toy_batches(*calm(1)))
    second.load_state_dict(first.state_dict())
    second.attach(trainer := toy_trainer(lr=0.0))
    assert trainer.run(toy_batches([50])).skip_reason == "spike"
    third = SpikeGuard(warmup=4, accept_after=1)
    third.load_state_dict(second.state_dict())
    third.attach(trainer := toy_trainer(lr=0.0))
    assert trainer.run(toy_batches([50])).skip_reason is None


@on_ranks(MAIN)
def test_a_run_that_skips_most_updates_fails(ranks):
    def run(pattern, updates, **options):
        trainer = toy_trainer(**options)
        trainer.run(toy_batches(*([value] for value in pattern for _ in range(ranks.size))), max_iters=updates)

    with pytest.raises(NonFiniteError, match="21 of the last 23 updates were skipped"):
        run([math.nan] * 9 + [1], 100)
    with pytest.raises(NonFiniteError, match="8 of the last 8 updates were skipped"):
        run([math.nan], 8)
    run([math.nan, 1], 100)
    run([math.nan] * 30 + [1] * 70, 100, max_consecutive_skips=31)
