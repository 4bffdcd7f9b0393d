"""A marker stands in every place that we read. Nothing that a run logs or prints may hold it."""

import dataclasses
import math
import traceback

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import StepLR
from torch.utils.data import DataLoader

import disttrain
from disttrain import DisttrainError, Events, create_supervised_trainer
from disttrain.cli import main
from disttrain.handlers import Checkpoint, MLflowLogger, ProgressBar, TensorboardLogger, WandBLogger
from disttrain.logs.sinks import uploader
from disttrain.metrics import Average, Loss, as_metric
from disttrain.wording import masked
from tests.forking import Forked
from tests.launching import free_port
from tests.support import toy_batches, toy_trainer

MARKER = "hunter2"


def train(folder, secret, trackers=False):
    """Update 2 has a NaN, so that an incident is written."""

    def marked(value):
        vars(value).update(token=secret, url=f"https://me:{secret}@host/x", names=[secret], more={"key": secret})
        return value

    class Texts(dict):
        def __getitem__(self, key):
            return {"x": super().__getitem__(key), "text": secret}

    model = marked(nn.Sequential(marked(nn.Linear(1, 1))))
    optimizer = marked(torch.optim.SGD([{"params": model.parameters(), "name": secret}], lr=0.1))
    trainer = create_supervised_trainer(
        model,
        optimizer,
        marked(nn.MSELoss()),
        lr_scheduler=marked(StepLR(optimizer, 2)),
        prepare_batch=lambda batch: (batch["x"], batch["x"]),
    )
    data = marked(Texts({f"{secret}/{n}": torch.tensor([math.nan if n == 1 else 1.0]) for n in range(4)}))
    marked(Average()).attach(trainer, "mean")
    trainer.state.metrics["note"] = trainer.state.note = secret
    ProgressBar().attach(trainer)
    others = [WandBLogger(dir=str(folder)), MLflowLogger(str(folder / "mlruns"))] if trackers else []
    with TensorboardLogger(folder, also=others) as logger:
        logger.watch(trainer)
        logger.attach_output_handler(trainer, Events.COMPLETED, tag="train", metric_names="all")
        assert trainer.run(marked(DataLoader(data, sampler=list(data)))).skipped_updates == 1


def assert_clean(folder, printed):
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert [path for path in files if MARKER.encode() in path.read_bytes() + bytes(path)] == []
    assert MARKER not in printed and files


def test_logs_records_and_reports(tmp_path, capsys):
    train(tmp_path / "a", MARKER)
    train(tmp_path / "b", f"{MARKER}x")
    for runs in ([tmp_path / "a"], [tmp_path / "a", tmp_path / "b"]):
        assert main(["report", *map(str, runs), "--json", "--html"]) == main(["report", *map(str, runs)]) == 0
    printed = "".join(capsys.readouterr())
    assert_clean(tmp_path, printed)
    assert "batch 1 of the pass" in printed and not list(tmp_path.rglob("*.pt"))


@pytest.mark.slow
def test_trackers(tmp_path):
    assert_clean(tmp_path, Forked(train, tmp_path, MARKER, trackers=True).succeed())
    assert list(tmp_path.glob("mlruns/*/*/params/loss.reduction"))


@dataclasses.dataclass
class Settings:
    token: str = MARKER


def resume_with_other_texts(folder):
    for secret in ("", "x"):
        model = nn.Linear(1, 1)
        scheduler = StepLR(optimizer := torch.optim.SGD(model.parameters()), 2)
        scheduler.token = MARKER + secret
        trainer = create_supervised_trainer(model, optimizer, lambda p, y: p.mean(), lr_scheduler=scheduler)
        Checkpoint(folder).attach(trainer)
        trainer.run(toy_batches([1]))


def saving_to(url):
    Checkpoint(url).attach(trainer := toy_trainer())
    trainer.run(toy_batches([1]))


MISTAKES = {
    "a login for S3": lambda _: saving_to(f"s3://key:{MARKER}@bucket/run"),
    "one with a slash": lambda _: saving_to(f"s3://key:{MARKER}/{MARKER}@bucket/run"),
    "an unknown store": lambda _: saving_to(f"nothing://key:{MARKER}@bucket/run"),
    "a server that is down": lambda _: saving_to(f"ftp://me:{MARKER}@127.0.0.1:{free_port()}/run"),
    "a URL in a Path": lambda folder: saving_to(type(folder)(f"s3://key:{MARKER}@{'b' * 90}")),
    "a signed URL": lambda _: toy_trainer(weights=f"http://127.0.0.1:{free_port()}/w.safetensors?sig={MARKER}"),
    "a local path": lambda _: disttrain.handlers.Profiler(f"s3://key:{MARKER * 20}@bucket"),
    "an object for a folder": lambda _: Checkpoint(Settings()),
    "an object for a number": lambda _: toy_trainer(max_grad_norm=Settings()),
    "an object for a metric": lambda _: as_metric(Settings()),
    "an object for a loss": lambda _: Loss(Settings()),
    "samples for lengths": lambda _: disttrain.balanced(DataLoader([1, 2]), [MARKER, MARKER]),
    "a handler's default": lambda _: toy_trainer().add_event_handler(Events.STARTED, lambda a, b, c=MARKER: None),
    "a scheduler's attribute": resume_with_other_texts,
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_errors(tmp_path, capsys, mistake):
    with pytest.raises(DisttrainError) as raised:
        MISTAKES[mistake](tmp_path)
    assert MARKER not in "".join([*traceback.format_exception(raised.value), repr(raised.value), *capsys.readouterr()])


@pytest.mark.slow
def test_a_tracker_s_url(capsys, monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    monkeypatch.setattr(uploader, "CLOSING_SECONDS", 2)
    monkeypatch.setattr(uploader, "RUN_END_SECONDS", 2)
    with MLflowLogger(f"http://me:{MARKER}@127.0.0.1:{free_port()}") as logger:
        logger.watch(trainer := toy_trainer())
        trainer.run(toy_batches([1]))
    printed = "".join(capsys.readouterr())
    assert "cannot reach MLflow" in printed and MARKER not in printed


def test_masking_leaves_the_rest_of_a_message():
    assert masked("at s3://k:a/b@c@bucket/run, or http://host:80/a.") == "at s3://***@bucket/run, or http://host:80/a."
    assert masked("(https://token@host/x?sig=1&b=2).") == "(https://***@host/x?***)."
    assert masked("abfs://container@account/x me@home") == "abfs://container@account/x me@home"


def test_a_checkpoint_holds_no_text_of_a_metric(tmp_path):
    class Remote(Average):
        def __init__(self):
            super().__init__()
            self.token = f"{MARKER}-Ab/9"

    trainer = toy_trainer()
    Remote().attach(trainer, "mean")
    Checkpoint(tmp_path).attach(trainer)
    trainer.run(toy_batches([1]))
    (state,) = tmp_path.rglob("state.json")
    assert "token" in state.read_text() and MARKER not in state.read_text()
