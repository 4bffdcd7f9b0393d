"""The real clients of Weights & Biases and MLflow, offline or on a local store, with their values read back."""

import json
import math
import os
import struct
import sys
import threading
import time
from contextlib import suppress
from types import SimpleNamespace

import mlflow
import pytest
from accelerate.tracking import GeneralTracker
from torch import nn

from disttrain import ConfigurationError, Events, create_accelerator, create_supervised_trainer
from disttrain.handlers import Checkpoint, MLflowLogger, TensorboardLogger, WandBLogger
from disttrain.logs.record import Record
from disttrain.logs.sinks import mlflow_run, trackers, uploader
from disttrain.logs.sinks.mlflow_run import MLflowSink
from tests.event_logs import Log
from tests.forking import Forked
from tests.launching import free_port
from tests.resuming import Crash
from tests.support import Net, loader_of, ragged_data, sgd, toy_batches, toy_trainer

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("trackers")]


def read_wandb(folder):
    """Each offline run's id and rows, oldest first. The file is in LevelDB's log format."""
    from wandb.proto import wandb_internal_pb2

    runs = []
    for path in sorted(folder.glob("wandb/offline-*/*.wandb"), key=lambda path: path.stat().st_mtime):
        data, place, pieces, rows = path.read_bytes(), 7, b"", []
        while place + 7 <= len(data):
            if (left := 32768 - place % 32768) < 7:
                place += left
                continue
            _, length, kind = struct.unpack_from("<IHB", data, place)
            pieces, place = pieces + data[place + 7 : place + 7 + length], place + 7 + length
            if kind in (1, 4):
                items, pieces = wandb_internal_pb2.Record.FromString(pieces).history.item, b""
                rows += [{i.key or ".".join(i.nested_key): json.loads(i.value_json) for i in items}] if items else []
        runs.append((path.stem.removeprefix("run-"), rows))
    return runs


def curve(rows, tag):
    return [(row["update"], row[tag]) for row in rows if tag in row]


def read_mlflow(folder):
    client = mlflow.MlflowClient(str(folder / "mlruns"))
    runs = client.search_runs([found.experiment_id for found in client.search_experiments()], order_by=["start_time"])
    history = client.get_metric_history
    return [
        (r, {k: sorted((m.step, m.value) for m in history(r.info.run_id, k)) for k in r.data.metrics}) for r in runs
    ]


def log_to_all_three(folder):
    model = Net()
    trainer = create_supervised_trainer(model, sgd(model), nn.CrossEntropyLoss(), global_batch_size=12)
    others = [WandBLogger(dir=str(folder)), MLflowLogger(str(folder / "mlruns"), experiment="test", run_name="a")]
    with TensorboardLogger(folder / "events", also=others) as logger:
        logger.watch(trainer, norms_every=2, histograms_every=2)
        trainer.run(loader_of(*ragged_data(48)))


@pytest.mark.parametrize(("config", "ranks"), [("fsdp", 2), pytest.param("deepspeed_zero2", 2, marks=pytest.mark.slow)])
def test_both_get_what_tensorboard_gets_from_rank_0_alone(tmp_path, config, ranks):
    Forked(log_to_all_three, tmp_path, config=config, ranks=ranks).succeed()
    log, ((_, rows),), ((run, metrics),) = Log(tmp_path / "events"), read_wandb(tmp_path), read_mlflow(tmp_path)
    assert metrics.keys() == log.scalars.keys() and len(log.histograms) == 20
    for tag, expected in log.scalars.items():
        for found in (curve(rows, tag), metrics[tag]):
            assert [step for step, _ in found] == list(expected) and dict(found) == pytest.approx(expected, rel=1e-6)
    for tag, by_step in log.histograms.items():
        expected = by_step[4]
        assert dict(curve(rows, f"{tag}.values"))[4] == list(expected.bucket)
        assert dict(curve(rows, f"{tag}.bins"))[4] == [expected.min, *expected.bucket_limit]
    assert (run.info.status, run.info.run_name, run.data.params["global_batch_size"]) == ("FINISHED", "a", "12")


def train(folder, logger, crash_at=99, checkpoints="checkpoints", **options):
    trainer = toy_trainer()

    @trainer.on(Events.ITERATION_STARTED(once=crash_at))
    def crash():
        raise Crash

    with logger, suppress(Crash):
        logger.watch(trainer, norms_every=None, histograms_every=None)
        Checkpoint(folder / checkpoints, **options).attach(trainer, Events.ITERATION_COMPLETED(every=2))
        trainer.run(toy_batches(*[[1]] * 7))


LOSSES = [(update, 1.0 - update) for update in range(1, 8)]


def test_a_resume_continues_the_mlflow_run_with_each_update_once_and_a_branch_gets_its_own(tmp_path):
    train(tmp_path, MLflowLogger(tmp_path / "mlruns"), crash_at=4)
    assert read_mlflow(tmp_path)[0][0].info.status == "FAILED"
    train(tmp_path, MLflowLogger(tmp_path / "mlruns"))
    (before_the_end,) = tmp_path.glob("checkpoints/update-00000006*")
    train(tmp_path, MLflowLogger(tmp_path / "mlruns"), checkpoints="branch", resume=before_the_end)
    (run, metrics), (_, of_the_branch) = read_mlflow(tmp_path)
    assert run.info.status == "FINISHED" and metrics["train/loss"] == LOSSES
    assert of_the_branch["train/loss"] == LOSSES[6:]


def resume_wandb(folder):
    train(folder, WandBLogger(dir=str(folder)), crash_at=4)
    time.sleep(1)  # An offline run's folder is named after its second.
    train(folder, WandBLogger(dir=str(folder)))


@pytest.mark.slow
def test_a_resume_continues_the_wandb_run(tmp_path):
    Forked(resume_wandb, tmp_path).succeed()
    (first, before), (second, after) = read_wandb(tmp_path)
    assert first == second and sorted(set(curve(before + after, "train/loss"))) == LOSSES


def test_what_a_tracker_that_was_down_has_missed_comes_from_the_checkpoint(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with monkeypatch.context() as patch:
        for name in ("RUN_END_SECONDS", "CLOSING_SECONDS"):
            patch.setattr(uploader, name, 1.5)
        train(tmp_path, MLflowLogger(f"http://127.0.0.1:{free_port()}"), crash_at=6)
    output = capsys.readouterr().out
    assert output.count("cannot reach MLflow") == output.count("have not reached MLflow") == 1
    train(tmp_path, MLflowLogger(tmp_path / "mlruns"))
    assert read_mlflow(tmp_path)[0][1]["train/loss"] == LOSSES


def test_a_tracker_that_hangs_holds_up_no_update_and_catches_up(tmp_path, monkeypatch):
    monkeypatch.setattr(trackers, "SEND_SECONDS", 0.01)
    trainer, hangs, released, send = toy_trainer(), threading.Event(), threading.Event(), MLflowSink._send
    monkeypatch.setattr(MLflowSink, "_send", lambda *arguments: hangs.set() or (released.wait(60) and send(*arguments)))
    trainer.add_event_handler(Events.ITERATION_STARTED(once=2), lambda: hangs.wait(60))
    trainer.add_event_handler(Events.COMPLETED, released.set)
    began = time.monotonic()
    with MLflowLogger(tmp_path / "mlruns") as logger:
        logger.watch(trainer, norms_every=None, histograms_every=None)
        trainer.run(toy_batches(*[[1]] * 7))
    assert time.monotonic() - began < 30 and read_mlflow(tmp_path)[0][1]["train/loss"] == LOSSES


def test_odd_tags_and_values_do_not_block_the_rest(tmp_path, capsys):
    with MLflowLogger(tmp_path / "mlruns") as logger:
        logger.write(Record({"top10% [a]": 1.0, "a/../b": 2.0, "nan": math.nan, "plain": 3.0}), 1)
    metrics = read_mlflow(tmp_path)[0][1]
    assert (
        metrics.keys() == {"top10_25_ _5b_a_5d_", "nan", "plain"} and "MLflow refuses a/../b" in capsys.readouterr().out
    )


def test_the_queue_is_bounded(monkeypatch, capsys):
    monkeypatch.setattr(trackers, "MAX_QUEUED_VALUES", 10)
    waiting = trackers.RecordQueue("there")
    for step in range(100):
        waiting.add(step, Record({"a": 1.0, "b": 2.0}))
    assert [entry.step for entry in waiting.oldest(99)] == list(range(95, 100))
    assert capsys.readouterr().out.count("dropped") == 1


class Unreliable(GeneralTracker):
    name, requires_logging_directory, tracker = "unreliable", False, None

    def __init__(self):
        super().__init__()
        self.steps, self.released = [], threading.Event()

    def log(self, values, step=None):
        if step == 2:
            raise ConnectionError("down")
        if step == 3:
            self.released.wait(60)
        self.steps.append(step)


def test_a_tracker_of_accelerate_that_fails_or_hangs_does_not_stop_training(tmp_path, capsys):
    accelerator = create_accelerator(log_with=(tracker := Unreliable()))
    accelerator.init_trackers("test")
    trainer, began = toy_trainer(accelerator=accelerator), time.monotonic()
    trainer.add_event_handler(Events.COMPLETED, tracker.released.set)
    with TensorboardLogger(tmp_path) as logger:
        logger.watch(trainer, norms_every=None, histograms_every=None)
        trainer.run(toy_batches(*[[1]] * 5))
        assert tracker.steps == [1, 3, 4, 5] and time.monotonic() - began < 30
    assert "unreliable misses values" in capsys.readouterr().out


def test_mistakes_are_named(tmp_path, monkeypatch):
    with pytest.raises(ConfigurationError, match="also takes a WandBLogger"):
        TensorboardLogger(tmp_path, also="wandb")
    with pytest.raises(ConfigurationError, match="projekt"):
        WandBLogger(projekt="a")
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(ConfigurationError, match="pip install wandb"):
        WandBLogger()


def log_terms(logger):
    model = Net()
    terms = lambda y_pred, y: {"l1": y_pred.abs().mean(), "l2": y_pred.square().mean()}  # noqa: E731
    trainer = create_supervised_trainer(model, sgd(model, 0.01), terms)
    with logger:
        logger.watch(trainer, norms_every=None, histograms_every=None)
        logger.write(Record({"a/b": 1.0}), 0)
        logger.write(Record({"a": 2.0}), 0)
        trainer.run(loader_of(*ragged_data(), 51), max_epochs=100)


@pytest.mark.parametrize("scheme", ["file", "http"])
def test_keys_that_would_collide_as_paths_are_all_stored(tmp_path, monkeypatch, scheme):
    if scheme == "http":  # Only its refusal shows that a server keeps files.
        monkeypatch.setattr(mlflow_run, "urlparse", lambda uri: SimpleNamespace(scheme=scheme))
    log_terms(MLflowLogger(tmp_path / "mlruns"))
    ((_, metrics),) = read_mlflow(tmp_path)
    for key in ("train/loss", "train/loss.l1", "train/loss.l2"):
        assert {step for step, _ in metrics[key]} == set(range(1, 101)), key
    assert (metrics["a/b"][0], metrics["a.value"][0]) == ((0, 1.0), (0, 2.0))


def follow_mlflow_s_own_settings(folder):
    def train():
        with MLflowLogger() as logger:
            logger.watch(trainer := toy_trainer())
            trainer.run(toy_batches([1]))

    mlflow.set_tracking_uri(str(folder / "mlruns"))
    experiment = mlflow.set_experiment("chosen").experiment_id
    train()
    os.environ["MLFLOW_RUN_ID"] = mlflow.MlflowClient().create_run("0").info.run_id
    train()
    found = {run.info.experiment_id: run.info.run_id for run, metrics in read_mlflow(folder) if "train/loss" in metrics}
    assert found.keys() == {experiment, "0"} and found["0"] == os.environ["MLFLOW_RUN_ID"]


def test_set_experiment_and_the_run_s_variable_are_followed(tmp_path):
    Forked(follow_mlflow_s_own_settings, tmp_path).succeed()


def test_a_run_that_raises_has_failed_there_too(tmp_path):
    with pytest.raises(ZeroDivisionError), MLflowLogger(tmp_path / "mlruns") as logger:
        logger.watch(trainer := toy_trainer())
        trainer.add_event_handler(Events.COMPLETED, lambda: 1 / 0)
        trainer.run(toy_batches([1]))
    assert read_mlflow(tmp_path)[0][0].info.status == "FAILED"
