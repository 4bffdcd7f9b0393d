"""Checkpoints, exports, weights, logs and reports at an s3:// URL, on a real server."""

import json
import math
import os
import re
import signal
import sys
import threading
import time

import fsspec
import pytest
import safetensors.torch
import torch
from torch import nn

import disttrain
from disttrain import CheckpointError, ConfigurationError, Events, create_supervised_trainer, empty_weights
from disttrain.checkpoint import export_pretrained, export_weights, load_weights, lock, saving
from disttrain.cli import main
from disttrain.handlers import Checkpoint, RollBack, TensorboardLogger
from disttrain.logs.sinks import store_events
from disttrain.paths import location
from disttrain.runtime import comm
from tests import stores
from tests.checkpoint.test_checkpoint_folder import EACH_UPDATE, name, train
from tests.event_logs import Log
from tests.forking import Forked, wait_for
from tests.resuming import UPDATES, Run, assert_identical, assert_same_tensors
from tests.support import Net, distance, sgd, toy_batches, toy_trainer, weights_of

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("stores")]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with stores.serve(tmp_path_factory.mktemp("store")) as server:
        yield server


@pytest.fixture
def server(served):
    stores.connect(served.port)
    yield served
    served.watcher = None


@pytest.fixture
def url(server):
    # fsspec would take the brackets for a pattern.
    return f"{server.new_bucket()}/run [1]"


def folders(server, url):
    return sorted({key.partition("/")[0] for key in server.keys(url)})


def down_during(server, trainer, updates):
    server.watcher = lambda *_: trainer.state.iteration in updates


def resume_and_load(port, url, tmp_path, wrapper):
    stores.connect(port)
    expected = Run(dropout=0).finish()
    Run(url, EACH_UPDATE(every=2), dropout=0, background=comm.world.size > 1).crash_after(5)
    resumed = Run(url, EACH_UPDATE(every=4), dropout=0, keep_last=None, seed=1)
    assert wrapper in [kind.__name__ for kind in type(resumed.trainer.backend.module).__mro__]
    assert_identical(resumed.finish(), expected)
    assert resumed.updates[0] == 5
    if comm.world.rank == 0:
        torch.save(expected.weights, tmp_path / "expected.pt")

    original = Net(seed=3)
    export_weights(create_supervised_trainer(original, sgd(original), nn.MSELoss()), f"{url}.safetensors")
    with empty_weights():
        model = Net()
    loaded = create_supervised_trainer(model, sgd(model), nn.MSELoss(), weights=f"{url}.safetensors")
    assert distance(weights_of(loaded), dict(Net(seed=3).named_parameters())) == 0


@pytest.mark.parametrize(
    ("config", "ranks", "wrapper"),
    [
        ("fsdp", 2, "FSDPModule"),
        pytest.param("ddp", 2, "DistributedDataParallel", marks=pytest.mark.slow),
        pytest.param("fsdp1", 3, "FullyShardedDataParallel", marks=pytest.mark.slow),
        pytest.param("deepspeed_zero2", 2, "DeepSpeedEngine", marks=pytest.mark.slow),
        pytest.param("deepspeed_zero3", 2, "DeepSpeedEngine", marks=pytest.mark.slow),
    ],
)
def test_ranks_write_their_own_shards_and_any_layout_resumes(server, url, tmp_path, config, ranks, wrapper):
    Forked(resume_and_load, server.port, url, tmp_path, wrapper, config=config, ranks=ranks).succeed()
    shards = [key for key in server.keys(f"{url}/update-00000008-epoch-0003") if key.endswith(".distcp")]
    assert len(shards) == (1 if config == "ddp" else ranks)
    alone = Run(tmp_path / "on", dropout=0, seed=1, batch_size=12 // ranks, resume=f"{url}/update-00000008-epoch-0003")
    weights, expected = alone.finish().weights, torch.load(tmp_path / "expected.pt")
    assert alone.updates == [UPDATES] and distance(weights, expected) < 1e-4


def test_the_newest_and_the_best_stay_and_nothing_else(server, url, tmp_path):
    server.client.pipe_file(f"{url}/notes.txt", b"mine")
    train(url, 5, keep_last=1, score_function=lambda trainer: -abs(trainer.state.iteration - 2))
    assert folders(server, url) == ["notes.txt", name(2), name(5)]
    best = Checkpoint(url).best_checkpoint
    assert str(best) == f"{url}/{name(2)}"
    model = toy_trainer().model
    load_weights(model, best)
    assert model.w.item() == -2
    assert train(tmp_path, 4, resume=str(best)) == [3, 4]
    assert main(["export", url, f"{url}/best.safetensors", "--best"]) == 0
    assert safetensors.torch.load(server.client.cat_file(f"{url}/best.safetensors"))["w"].item() == -2
    assert folders(server, url) == ["best.safetensors", "notes.txt", name(2), name(5)]


def test_the_manifest_is_written_last_and_deleted_first(server, url):
    train(url, 1)
    changes = []
    server.watcher = lambda method, path, _: method in ("PUT", "DELETE") and changes.append((method, path))
    train(url, 2, keep_last=1)
    written = [path for method, path in changes if method == "PUT" and f"{name(2)}/" in path]
    deleted = [path for method, path in changes if method == "DELETE" and f"{name(1)}/" in path]
    assert len(written) == len(deleted) == 4
    assert written[-1].endswith("manifest.json") and deleted[0].endswith("manifest.json")
    assert changes.index(("PUT", written[-1])) < changes.index(("DELETE", deleted[0]))


@pytest.mark.parametrize("file", ["__0_0.distcp", "manifest.json"])
def test_a_checkpoint_that_has_lost_an_object_is_damaged_and_kept_aside(server, url, capsys, file):
    train(url, 3)
    server.client.rm_file(f"{url}/{name(3)}/{file}")
    assert train(url, 3) == [3]
    assert f"{name(3)} is damaged: {file} is missing" in capsys.readouterr().out
    assert folders(server, url) == [name(2), name(3), name(3, ".damaged")]


@pytest.mark.slow
def test_a_checkpoint_is_found_past_the_first_thousand_keys(server, url):
    server.client.pipe({f"{url}/a-{number:04d}": b"" for number in range(1050)}, batch_size=8)
    train(url, 3)
    assert train(url, 4, keep_last=1) == [4]
    assert [key for key in folders(server, url) if key.startswith("update")] == [name(4)]


def train_a_large_model(port, url, updates):
    stores.connect(port)
    # Past twice the client's 50 MiB, a file goes up in parts.
    trainer = toy_trainer(size=28 * 2**20)
    Checkpoint(url).attach(trainer, EACH_UPDATE)
    trainer.run([(torch.ones(1, 1), torch.zeros(1))] * 3, max_iters=updates)
    assert trainer.model.w.unique().tolist() == [-updates]


@pytest.mark.slow
def test_a_kill_during_a_multipart_upload_leaves_nothing_behind(server, url):
    job = Forked(train_a_large_model, server.port, url, 2)

    def kill_in_the_second_part(method, path, query):
        if name(2) in path and "partNumber=2" in query:
            os.kill(job.processes[0].pid, signal.SIGKILL)

    server.watcher = kill_in_the_second_part
    assert job.wait() == [-signal.SIGKILL], job.output
    server.watcher = None
    assert len(server.uploads(url)) == 1 and Checkpoint(url).last_checkpoint.name == name(1)
    output = Forked(train_a_large_model, server.port, url, 1).succeed()
    assert f"ignoring {name(2)}" in output and "(update 1," in output
    assert not server.uploads(url) and folders(server, url) == [name(1)]


@pytest.mark.parametrize("background", [False, True])
def test_an_outage_loses_neither_the_run_nor_the_best(server, url, tmp_path, capsys, background):
    trainer = toy_trainer()
    Checkpoint(tmp_path, keep_last=None).attach(trainer, EACH_UPDATE)
    Checkpoint(url, 1, score_function=lambda t: -abs(t.state.iteration - 3), background=background).attach(
        trainer, EACH_UPDATE
    )
    server.watcher = lambda method, path, _: trainer.state.iteration <= 5 and any(name(n) in path for n in range(2, 6))
    trainer.run(toy_batches(*[[1]] * 9), max_iters=7)
    assert folders(server, url) == [name(3), name(7)]
    output = capsys.readouterr().out
    assert output.count("Saving will be tried again") == output.count("takes checkpoints again") == 1
    # A resume from there would have lost the best.
    assert not (tmp_path / name(4)).exists() and (tmp_path / name(7)).exists()
    model = toy_trainer().model
    load_weights(model, f"{url}/{name(3)}")
    assert model.w.item() == -3


def test_a_save_that_an_outage_has_cut_short_is_made_up_for_at_the_end(server, url, monkeypatch):
    monkeypatch.setattr(saving, "_PAUSE_SECONDS", 0.05)
    failures = iter([True] * 3)
    server.watcher = lambda method, path, _: path.endswith("state.json") and method == "PUT" and next(failures, False)
    train(url, 3, EACH_UPDATE(once=2))
    assert folders(server, url) == [name(3)]


def test_a_long_outage_ends_the_run_and_keeps_the_older_checkpoints(server, url):
    trainer = toy_trainer()
    Checkpoint(url, keep_last=1, outage_seconds=0.5).attach(trainer, EACH_UPDATE)
    down_during(server, trainer, range(3, 10**6))
    with pytest.raises(CheckpointError, match=r"Earlier checkpoints are intact\. The store has been failing for"):
        trainer.run(toy_batches([1]) * 99, max_epochs=10**4)
    server.watcher = None
    assert train(url, 3) == [3]


@pytest.mark.skipif(bool(os.environ.get("WEED")), reason="SeaweedFS itself creates a bucket that is written to")
def test_a_bucket_that_does_not_exist_is_named_at_the_start_and_not_created(server):
    with pytest.raises(CheckpointError, match="Could not use s3://mistyped/run"):
        train("s3://mistyped/run", 1)
    with pytest.raises(ConfigurationError, match="Cannot write logs to s3://mistyped/run"):
        TensorboardLogger("s3://mistyped/run").watch(toy_trainer())
    assert not server.client.exists("mistyped")


def without_the_client():
    sys.modules["s3fs"] = None
    with pytest.raises(ConfigurationError, match=r"s3fs.*extra `s3`"):
        Checkpoint("s3://bucket/run")


def test_a_missing_client_is_named():
    Forked(without_the_client).succeed()


@pytest.fixture
def short_lease(monkeypatch):
    monkeypatch.setattr(lock, "RENEW_SECONDS", 0.2)
    monkeypatch.setattr(lock, "LEASE_SECONDS", 1.0)


def lease_of_another_machine(renewals=0):
    return json.dumps({"token": "theirs", "host": "elsewhere", "pid": 7, "started": 0, "renewals": renewals}).encode()


def test_a_lease_that_is_renewed_keeps_a_second_job_out_and_a_lapsed_one_does_not(server, url, short_lease):
    reads = iter(range(10**6))
    server.client.pipe_file(f"{url}/.lease", lease_of_another_machine())

    def renew(method, path, _):
        if method == "GET" and path.endswith(".lease"):
            server.client.pipe_file(f"{url}/.lease", lease_of_another_machine(next(reads)))

    server.watcher = renew
    with pytest.raises(CheckpointError, match=r"Another run \(process 7 on elsewhere\) is using"):
        train(url, 1)
    server.watcher = None
    assert train(url, 1) == [1] and folders(server, url) == [name(1)]


def test_a_job_that_has_lost_its_lock_saves_no_more(server, url):
    trainer = toy_trainer()
    Checkpoint(url, keep_last=1).attach(trainer, EACH_UPDATE)

    @trainer.on(Events.ITERATION_STARTED(once=2))
    def take_over():
        server.client.pipe({f"{url}/.lease": lease_of_another_machine(), f"{url}/{name(9, '.partial')}": b""})

    with pytest.raises(CheckpointError, match=r"process 7 on elsewhere\) has taken the folder over"):
        trainer.run(toy_batches([1], [1], [1]))
    assert folders(server, url) == [".lease", name(1), name(9, ".partial")]


def test_a_pretrained_folder_goes_up_and_comes_back(server, url, tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(n_embd=8, n_layer=1, n_head=1, vocab_size=50, n_positions=8)
    model = GPT2LMHeadModel(config)
    trainer = create_supervised_trainer(model, sgd(model))
    export_pretrained(trainer, url)
    export_pretrained(trainer, url, max_file_bytes=1000, dtype="bf16")
    assert "model.safetensors" not in server.keys(url) and not any(key.startswith(".") for key in server.keys(url))
    for key in server.keys(url):
        (tmp_path / key).write_bytes(server.client.cat_file(f"{url}/{key}"))
    expected = {key: value.float() for key, value in GPT2LMHeadModel.from_pretrained(tmp_path).named_parameters()}
    with empty_weights():
        empty = GPT2LMHeadModel(config)
    assert_same_tensors(weights_of(create_supervised_trainer(empty, sgd(empty), weights=url)), expected)
    assert 0 < distance(expected, weights_of(trainer)) < 1e-2


@pytest.mark.parametrize("length", [3, 20, -4])
def test_a_file_of_weights_that_is_cut_short_is_named(server, url, length):
    server.client.pipe_file(f"{url}.safetensors", safetensors.torch.save(Net().state_dict())[:length])
    with pytest.raises(CheckpointError, match="cannot be read as a safetensors file"):
        create_supervised_trainer(model := Net(), sgd(model), nn.MSELoss(), weights=f"{url}.safetensors")


def log_until(port, url, checkpoints, last_update):
    stores.connect(port)
    store_events.FILE_BYTES, store_events.UPLOAD_SECONDS = 2000, 3600
    trainer = toy_trainer()
    Checkpoint(checkpoints).attach(trainer, EACH_UPDATE(every=4))
    trainer.add_event_handler(Events.ITERATION_STARTED(once=last_update + 1), lambda: os._exit(0))
    with TensorboardLogger(url) as logger:
        logger.watch(trainer, norms_every=1, histograms_every=None)
        trainer.run(toy_batches(*[[1]] * 9, [math.nan], [1], [1]))


def test_logs_that_a_kill_kept_from_the_store_come_from_the_checkpoint(server, url, tmp_path, capsys):
    for last_update in (6, 9, 99):
        Forked(log_until, server.port, url, tmp_path / "checkpoints", last_update).succeed()
    (tmp_path / "logs").mkdir()
    for key in [key for key in server.keys(url) if key.startswith("events")]:
        (tmp_path / "logs" / key).write_bytes(server.client.cat_file(f"{url}/{key}"))
    losses = Log(tmp_path / "logs").scalars["train/loss"]
    assert list(losses) == list(range(1, 13)) and losses[9] == -8
    assert main(["report", url, "--json", "--html"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["last_update"] == 12 and [found["iteration"] for found in report["incidents"]] == [10]
    assert not [note for note in report["notes"] if "repeats" in note or "damaged" in note]
    assert {"report.html", "incidents/update-00000010.json"} <= set(server.keys(url))


def test_a_slow_store_does_not_hold_up_the_logging_updates(server, url, monkeypatch):
    monkeypatch.setattr(store_events, "UPLOAD_SECONDS", 0.01)
    trainer = toy_trainer()
    times = []
    trainer.add_event_handler(EACH_UPDATE, lambda: (time.sleep(0.02), times.append(time.monotonic())))
    with TensorboardLogger(url) as logger:
        logger.watch(trainer)
        server.watcher = lambda *_: trainer.state.iteration < 20 and time.sleep(2)
        trainer.run(toy_batches(*[[1]] * 20))
    assert times[-1] - times[2] < 1.9
    assert main(["report", url]) == 0


def test_a_rollback_waits_for_the_store(server, url, monkeypatch, capsys):
    monkeypatch.setattr(saving, "_PAUSE_SECONDS", 0.2)
    trainer = toy_trainer()
    RollBack(Checkpoint(url).attach(trainer, EACH_UPDATE(every=4)), lookback=2).attach(trainer)

    @trainer.on(Events.ITERATION_STARTED(once=13))
    def go_down_for_a_second():
        until = time.monotonic() + 1
        server.watcher = server.watcher or (lambda *_: time.monotonic() < until)

    trainer.run(toy_batches(*[[0]] * 8, *[[math.nan]] * 5, *[[0]] * 8))
    assert re.search("(?s)will be tried again.*went back to update 4", capsys.readouterr().out)


def save_until_stopped(url, port):
    stores.connect(port)
    fsspec.config.conf["s3"].pop("config_kwargs")  # With the client's own retries, which take minutes.
    sys.modules["s3fs"].S3FileSystem.retries = 5
    disttrain.stores.ANSWER_SECONDS, saving._INSIST_SECONDS = 1.5, 6.0
    trainer = toy_trainer()
    Checkpoint(url).attach(trainer, EACH_UPDATE)
    trainer.add_event_handler(EACH_UPDATE(once=3), lambda: print("training", flush=True))
    trainer.run(toy_batches([0]), max_iters=10**6)


def test_a_store_that_answers_nothing_is_reported_and_a_signal_ends_the_job_in_time(server, url):
    """The limits are a tenth of the real ones."""
    job, released = Forked(save_until_stopped, url, server.port), threading.Event()
    wait_for("training", lambda: job.output)
    server.watcher = lambda *_: released.wait(60)
    try:
        wait_for("no answer within", lambda: job.output, timeout=15)
        os.kill(job.processes[0].pid, signal.SIGTERM)
        assert job.wait(15) == [1] and "The store has been failing" in job.output
    finally:
        released.set()


def test_the_parts_of_an_upload_have_one_size_as_r2_demands(server, url, monkeypatch):
    path, sizes = location("file", f"{url}/large"), []
    call = path.client.call_s3

    def noting(method, *arguments, **options):
        sizes.extend([len(options["Body"])] if method == "upload_part" else [])
        return call(method, *arguments, **options)

    monkeypatch.setattr(path.client, "call_s3", noting)
    monkeypatch.setattr(path.client, "default_block_size", 5 * 2**20)
    with path.open("wb") as file:
        for megabytes in (6, 7, 3):
            file.write(bytes(megabytes * 2**20))
    assert len(set(sizes[:-1])) == 1 and sum(sizes) == path.size() == 16 * 2**20


def test_overlapping_tensors_are_refused_as_on_a_disk(server, url, tmp_path):
    entry = {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}
    header = json.dumps({"w": entry, "v": entry}).encode()
    for folder in (url, tmp_path):
        (file := location("file", f"{folder}/w.safetensors")).write_bytes(
            len(header).to_bytes(8, "little") + header + bytes(4)
        )
        with pytest.raises(CheckpointError, match=r"w\.safetensors cannot be read.*overlap"):
            toy_trainer(weights=str(file), skip_weights="v")
