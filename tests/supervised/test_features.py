"""Each script of tests/features.py is exact, and stays so with skips, low precision, resumes, logs and blame."""

import math

import pytest
import torch

from disttrain import Events
from disttrain.guards import guard_of
from disttrain.handlers import Checkpoint, TensorboardLogger
from tests import features
from tests.event_logs import read_log
from tests.exactness import ALL, note_error
from tests.features import EPOCHS, in_plain_torch
from tests.forking import Forked
from tests.layouts import BF16, CPU, DDP, DEVICES_FP16, EVERY, FP16, FSDP, MAIN_DEVICES, ZERO2, ZERO3
from tests.ranks import on_ranks
from tests.resuming import assert_same_tensors
from tests.support import ragged_data, record, update_error, warns, weights_of

FAMILIES = [CPU, DDP, FSDP, ZERO2, ZERO3]


def error_of(trainer, expected):
    return update_error(expected.start, weights_of(trainer), expected.weights)


def test_the_data_has_batches_and_a_window_without_the_rare_term():
    scored = features.is_scored(ragged_data()[1])
    assert [bool(window.any()) for window in scored.split(features.WINDOW)] == [True, True, False]
    assert 2 < sum(bool(batch.any()) for batch in scored.split(2)) < 12


@pytest.mark.per_backend
@on_ranks(ALL, kind=features.ALL)
def test_the_update_is_that_of_one_large_batch(ranks, kind):
    expected, feature = in_plain_torch(kind), kind()
    with warns():
        trainer = feature.trainer()
        seen = record(trainer, "loss", "grad_norm", "loss_terms", "learning_rates")
        trainer.run(feature.loader(), max_epochs=EPOCHS)
    losses, norms, terms, rates = map(list, zip(*seen, strict=True))
    assert losses == pytest.approx(expected.losses, rel=1e-4)
    assert norms == pytest.approx(expected.norms, rel=1e-4)
    assert terms == [pytest.approx(found, rel=1e-4) for found in expected.terms]
    assert rates == [pytest.approx(found) for found in expected.rates]
    error = error_of(trainer, expected)
    assert error < 1e-5, error
    note_error("fp32", error)
    for name, buffer in trainer.backend.info.buffers().items():
        torch.testing.assert_close(buffer.cpu().double(), expected.buffers[name].double(), rtol=1e-5, atol=1e-6)


@on_ranks(FAMILIES + MAIN_DEVICES, kind=features.ALL)
def test_a_nan_is_blamed_on_its_batch_and_leaves_no_trace(ranks, kind):
    x, y = ragged_data()
    x[37] = math.nan
    expected, feature = in_plain_torch(kind, skipped=(2, 5)), kind()
    trainer = feature.trainer()
    reasons = record(trainer, "skip_reason")
    trainer.run(feature.loader((x, y)), max_epochs=EPOCHS)
    assert reasons == [None, "nonfinite", None] * 2
    assert [(incident.stage, 37 in incident.indices) for incident in guard_of(trainer).incidents] == [
        ("input", True)
    ] * 2
    assert (error := error_of(trainer, expected)) < 1e-5, error


@pytest.mark.per_backend
@on_ranks(FP16 + DEVICES_FP16, kind=features.ALL)
def test_an_overflow_in_fp16_skips_everything_together(ranks, kind):
    feature = kind()
    trainer = feature.trainer()

    @trainer.on(Events.ITERATION_STARTED)
    def overflow_in_the_second_update(engine):
        engine.backend.loss_scale.load(2.0**40 if engine.state.iteration == 2 else 256.0, 0)

    reasons, norms = record(trainer, "skip_reason"), record(trainer, "grad_norm")
    trainer.run(feature.loader(), max_epochs=EPOCHS)
    assert reasons == [None, "overflow", None, None, None, None]
    expected = in_plain_torch(kind, skipped=(2,))
    assert [norms[0], *norms[2:]] == pytest.approx(expected.norms, rel=1e-2)
    compared = map(feature.well_conditioned, (expected.start, weights_of(trainer), expected.weights))
    assert (error := update_error(*compared)) < 3e-3 * kind.sensitivity, error


@on_ranks(FP16 + DEVICES_FP16)
def test_given_its_fp16_gradients_muon_steps_as_in_float64(ranks):
    feature, twin = features.MuonAndAdamW(), features.MuonAndAdamW()
    model = twin.model(0).double()
    optimizers = twin.optimizers(model, None)
    twin.plain_start(model, optimizers)
    named = dict(model.named_parameters())
    start = {name: p.detach().clone() for name, p in named.items()}
    trainer = feature.trainer()
    trainer.on(Events.ITERATION_STARTED)(lambda engine: engine.backend.loss_scale.load(256.0, 0))
    trainer.on(Events.EPOCH_COMPLETED)(lambda engine: twin.plain_after_epoch(engine.state.epoch))

    @trainer.on(Events.GRADIENTS_CLIPPED)
    def replay(engine):
        for name, p in named.items():
            p.grad = engine.gradients.full(name).cpu().double()
        for optimizer in optimizers:
            optimizer.step()
        twin.plain_after_step(model)

    trainer.run(feature.loader(), max_epochs=EPOCHS)
    assert trainer.state.skipped_updates == 0
    assert (error := update_error(start, weights_of(trainer), named)) < 1e-5, error


@pytest.mark.slow
@on_ranks(BF16, kind=features.ALL)
def test_bf16_stays_close(ranks, kind):
    feature = kind()
    trainer = feature.trainer()
    trainer.run(feature.loader(), max_epochs=EPOCHS)
    assert 1e-5 < (error := error_of(trainer, in_plain_torch(kind))) < 2e-2 * kind.sensitivity, error


def run_with_checkpoints(kind, folder, max_iters=None, seed=0):
    feature = kind()
    trainer = feature.trainer(seed)
    Checkpoint(folder).attach(trainer, Events.ITERATION_COMPLETED(once=max_iters or 99))
    updates = record(trainer, "iteration")
    trainer.run(feature.loader(), max_epochs=EPOCHS, max_iters=max_iters)
    return trainer, updates


def finish(kind, folder):
    trainer, updates = run_with_checkpoints(kind, folder, seed=1)
    assert updates == [4, 5, 6]
    assert (error := error_of(trainer, in_plain_torch(kind))) < 1e-5, error


@on_ranks(EVERY + MAIN_DEVICES, kind=features.ALL)
def test_a_resume_ends_on_the_same_bits(ranks, kind):
    unbroken, _ = run_with_checkpoints(kind, ranks.tmp / "unbroken")
    run_with_checkpoints(kind, ranks.tmp / "stopped", max_iters=4)
    with warns():
        resumed, updates = run_with_checkpoints(kind, ranks.tmp / "stopped", seed=1)
    assert updates == [5, 6]
    assert_same_tensors(weights_of(resumed), weights_of(unbroken))


def save_all(folder):
    for kind in features.ALL:
        run_with_checkpoints(kind, folder / kind.__name__, max_iters=3)


def finish_all(folder):
    for kind in features.ALL:
        finish(kind, folder / kind.__name__)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("saver", "resumer"),
    [
        (("fsdp", 2), ("cpu", 1)),
        (("cpu", 1), ("fsdp", 3)),
        (("fsdp", 3), ("deepspeed_zero2", 2)),
        pytest.param(("deepspeed_zero3", 2), ("ddp", 3), marks=pytest.mark.matrix),
        pytest.param(("deepspeed_zero2", 3), ("fsdp1", 2), marks=pytest.mark.matrix),
        pytest.param(("ddp", 2), ("deepspeed_zero3", 3), marks=pytest.mark.matrix),
    ],
    ids=lambda layout: f"{layout[0]}-{layout[1]}",
)
def test_another_layout_resumes(tmp_path, saver, resumer):
    for function, (config, ranks) in ((save_all, saver), (finish_all, resumer)):
        Forked(function, tmp_path, config=config, ranks=ranks).succeed()


@on_ranks(FAMILIES, kind=features.ALL)
def test_the_logs_hold_plain_torchs_numbers(ranks, kind):
    expected, feature = in_plain_torch(kind), kind()
    trainer = feature.trainer()
    with TensorboardLogger(ranks.tmp) as logger:
        logger.watch(trainer, scalars_every=1, norms_every=1, histograms_every=3)
        trainer.run(feature.loader(), max_epochs=EPOCHS)
    log = read_log(ranks)
    assert list(log.scalars["train/loss"].values()) == pytest.approx(expected.losses, rel=1e-4)
    for name in expected.terms[0]:
        steps = {step: terms[name] for step, terms in enumerate(expected.terms, 1) if name in terms}
        assert log.scalars[f"train/loss/{name}"] == pytest.approx(steps, rel=1e-4)
    for index, rates in enumerate(zip(*expected.rates, strict=True)):
        assert list(log.scalars[f"lr/group_{index}"].values()) == pytest.approx(rates)
    assert log.names("weights_norm") >= expected.weights.keys() and log.names("weights") == expected.weights.keys()
    for name, gradient in expected.gradients[3].items():
        assert log.of("grads_norm", name)[4] == pytest.approx(gradient.norm().item(), rel=1e-3, abs=1e-6)
        assert log.of("weights_norm", name)[6] == pytest.approx(expected.weights[name].norm().item(), rel=1e-4)
