"""The parts of `disttrain verify` that one process can show."""

import json
import math
import pickle
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader

from disttrain import ConfigurationError, DisttrainError, Events, create_supervised_trainer
from disttrain.handlers import Checkpoint, TensorboardLogger
from disttrain.runtime import verifying
from disttrain.shards import Shard, ShardSpec
from disttrain.verify import determinism, plain, sketch
from disttrain.verify.compare import compare
from disttrain.verify.record import Request
from disttrain.verify.verdict import as_json, as_text
from tests.ragged_text import pad
from tests.support import Net, loader_of, ragged_data, sgd, windows_of
from tests.verify_scripts import Attention, adamw, sequences, train
from tests.verifying import against_one_process, record, verify_here


def sketch_of(values, start=0, numel=None):
    return sketch.sketch(ShardSpec("w", (numel or len(values),), start, len(values), True), values)


@given(st.integers(1, 200) | st.integers(2000, 9000), st.lists(st.floats(0, 1), max_size=4), st.booleans())
def test_the_sketches_of_any_shards_add_up_to_that_of_the_whole(numel, cuts, complex_values):
    dtype = torch.cfloat if complex_values else torch.float
    values = torch.randn(numel, generator=torch.Generator().manual_seed(numel), dtype=dtype)
    edges = [0, *sorted(int(cut * numel) for cut in cuts), numel]
    parts = [sketch_of(values[a:b], a, numel) for a, b in zip(edges, edges[1:], strict=False)]  # noqa: RUF007
    torch.testing.assert_close(sum(parts), sketch_of(values), rtol=0, atol=1e-11)


@pytest.mark.parametrize("numel", [5, 129, 2039 * 600 + 1])
def test_a_sketch_keeps_distances(numel):
    values = torch.randn(numel, generator=torch.Generator().manual_seed(0))
    last = torch.zeros(numel).index_fill(0, torch.tensor(numel - 1), 1)
    for other in (values + 0.01, values + last, -values, values.roll(1), values.roll(2039 * 512 + 3)):
        estimate = (sketch_of(values) - sketch_of(other)).norm()
        assert estimate == pytest.approx((values - other).norm().item(), rel=0.25)


def test_a_shard_is_read_unscaled_and_dense():
    spec, values = ShardSpec("w", (3,), 0, 3, True), torch.tensor([0.0, 2, 4])
    assert sketch.values_of(Shard(spec, values.half(), scale=2)).tolist() == [0, 1, 2]
    assert sketch.values_of(Shard(spec, values.to_sparse())).tolist() == [0, 2, 4]
    assert sketch.values_of(Shard(spec, None)).tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    "build",
    [
        Attention,
        lambda: nn.Sequential(nn.Dropout1d(), nn.AlphaDropout(), nn.FeatureAlphaDropout()),
        lambda: nn.LSTM(6, 6, num_layers=2, dropout=0.5),
    ],
)
def test_every_kind_of_dropout_is_switched_off_and_comes_back(build):
    model, x = build(), torch.randn(8, 4, 6)
    assert not torch.equal(model(x)[0], model(x)[0])
    with determinism.without_dropout():
        determinism.clear_dropout_rates(model)
        assert torch.equal(model(x)[0], model(x)[0])
    assert nn.functional.dropout(torch.ones(99)).min() == 0


class Recurrent(Net):
    def __init__(self):
        super().__init__()
        self.rnn = nn.LSTM(6, 6, num_layers=2, dropout=0.5, batch_first=True)

    def forward(self, x):
        return super().forward(self.rnn(x)[0])


def test_dropout_inside_an_rnn_does_not_prevent_the_plain_check():
    assert not isinstance(record(lambda: train(Recurrent()), Request(1, plain_check=True)).updates[0].plain, str)


def test_the_plain_gradient_is_that_of_float64_pytorch():
    x, y = ragged_data()
    model = Net().double()
    loss = nn.functional.cross_entropy(model(x[:24].double()), y[:24])
    loss.backward()
    # A wrong count leaves the plain gradient right.
    found = (
        record(lambda: train(loader=loader_of(x, y), count_fn=len, skip_checks="loss"), Request(1, plain_check=True))
        .updates[0]
        .plain
    )
    assert found.loss == pytest.approx(loss.item(), rel=1e-6)
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(found.sketches[name], sketch_of(parameter.grad.flatten()), rtol=0, atol=1e-6)


def noisy_collate(samples):
    x, y = torch.utils.data.default_collate(samples)
    return x + torch.randn_like(x), y


class Stream:
    def __iter__(self):
        return iter(windows_of(*ragged_data(), 2))


DATA = {
    "padded": lambda: DataLoader(sequences(), 2, collate_fn=pad),
    "random collate": lambda: loader_of(*ragged_data(), collate_fn=noisy_collate),
    "list": lambda: windows_of(*ragged_data(), 2),
    "stream": Stream,
}


@pytest.mark.parametrize("data", DATA)
def test_the_plain_check_tells_a_wrong_count_from_the_right_one(data):
    right = verify_here(lambda: train(loader=DATA[data]()))
    assert right.difference is None and right.plain_check.gradient_error < 1e-5
    assert (
        verify_here(lambda: train(loader=DATA[data](), count_fn=len, skip_checks="loss")).difference.cause == "count_fn"
    )


def test_a_summed_loss_and_a_penalty_on_the_weights_pass_the_plain_check():
    def penalised():
        model = Net()
        train(model, loss_fn=lambda y_pred, y: nn.functional.cross_entropy(y_pred, y) + model.head.weight.norm())

    for script in (
        penalised,
        lambda: train(optimizer=lambda m: sgd(m, 0.01), loss_fn=nn.CrossEntropyLoss(reduction="sum")),
    ):
        verdict = verify_here(script)
        assert verdict.difference is None and verdict.plain_check


def double_the_loss(trainer):
    trainer.state.micro_batch.loss = 2 * trainer.state.micro_batch.loss


NOT_PLAIN = {
    "differ in shape": lambda: train(Recurrent(), loader=[pad(sequences()[i : i + 2]) for i in range(0, 50, 2)]),
    "a handler changes": lambda: train(handlers={Events.LOSS_COMPUTED: double_the_loss}),
    "raised RuntimeError": lambda: train(
        loader=loader_of(*ragged_data(48)), model_transform=lambda y: y.reshape(2, 5, 4)
    ),
}


@pytest.mark.parametrize("reason", NOT_PLAIN)
def test_a_plain_check_that_cannot_be_made_is_said_so(reason):
    verdict = verify_here(NOT_PLAIN[reason])
    assert verdict.difference is None and verdict.plain_check is None
    assert reason in as_text(verdict) and "matches one plain" not in as_text(verdict)


def test_a_window_that_does_not_fit_is_said_so(monkeypatch):
    monkeypatch.setattr(plain.psutil, "virtual_memory", lambda: SimpleNamespace(available=9000))
    verdict = verify_here(train)
    assert verdict.difference is None and "does not fit" in as_text(verdict)


def test_a_run_of_skipped_updates_proves_nothing():
    with pytest.raises(DisttrainError, match="skipped every update"):
        verify_here(lambda: train(model_transform=lambda y_pred: y_pred * math.nan))


def test_json_has_no_nan():
    config = record(lambda: train(model_transform=lambda y_pred: y_pred * math.nan), Request(4))
    found = json.loads(as_json(against_one_process(config, train)), parse_constant=pytest.fail)
    assert (found["verdict"], found["difference"]["quantity"], found["updates"][0]["loss"]) == (
        "different",
        "skip",
        None,
    )


def test_a_frozen_weight_that_moves_is_caught():
    def script(step):
        model = Net()
        model.gate.requires_grad_(False)
        train(model, handlers={Events.STEP_COMPLETED: lambda: model.gate.weight.add_(step)})

    found = against_one_process(record(lambda: script(1e-4), Request(4)), lambda: script(0)).difference
    assert (found.update, found.quantity, found.parameter) == (1, "change", "gate.weight")


@pytest.mark.parametrize("seed", range(8))
def test_adams_steps_on_a_gradient_of_pure_rounding_raise_no_alarm(seed):
    """Softmax ignores a shift, so that gradient is noise, and at times exactly zero in both runs."""

    def script(batch_size):
        model = Net(seed=seed)
        model.shift = nn.Parameter(torch.zeros(1))
        loader = loader_of(*ragged_data(), batch_size=batch_size)
        train(model, adamw, loader=loader, model_transform=lambda y_pred: y_pred + model.shift)

    config, reference = record(lambda: script(24), Request(9)), record(lambda: script(12), Request(9))
    assert (config.updates[-1].weights["shift"] - reference.updates[-1].weights["shift"]).norm() > 1e-5
    verdict = compare(config, reference)
    assert verdict.difference is None, as_text(verdict)


def test_an_overflow_in_one_run_is_put_down_to_precision():
    config, reference = record(train, Request(2)), record(train, Request(2))
    config.updates[1].skip_reason = "overflow"
    assert compare(config, reference).difference.cause == "precision"


def test_a_global_batch_that_the_reference_cannot_make_is_refused():
    with pytest.raises(ConfigurationError, match="cannot make the global batch of 9"):
        record(train, Request(1, global_batches=3, batch_size=3))
    assert verifying.observer is None


def test_the_scripts_checkpoints_and_logs_are_neither_read_nor_written(tmp_path):
    def script(updates=2):
        model = Net()
        trainer = create_supervised_trainer(model, sgd(model), nn.CrossEntropyLoss())
        Checkpoint(tmp_path / "checkpoints").attach(trainer, Events.ITERATION_COMPLETED)
        with TensorboardLogger(tmp_path) as logger:
            logger.watch(trainer)
            trainer.run(loader_of(*ragged_data()), max_iters=updates)
        (tmp_path / f"model-{updates}").touch()

    def files():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    fresh = record(script, Request(9))
    assert len(fresh.updates) == 2 and not files()
    script()
    before = files()
    later = record(lambda: script(3), Request(9))
    assert files() == before
    assert [update.loss for update in later.updates[:2]] == [update.loss for update in fresh.updates]


def test_a_record_grows_no_faster_than_the_number_of_tensors():
    def size_with(tensors):
        return len(pickle.dumps(sketch.sketch_all([sketch.whole(str(n), torch.ones(3)) for n in range(tensors)])))

    assert size_with(200) < 11 * size_with(20)
