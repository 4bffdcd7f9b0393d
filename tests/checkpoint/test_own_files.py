"""We replace or delete only what we wrote, and keep what a run may need."""

import json
import math
import os
import signal
import time
import uuid

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn
from torch.optim.lr_scheduler import MultiStepLR

from disttrain import CheckpointError, ConfigurationError, Events, create_supervised_trainer, find_lr
from disttrain.checkpoint import export_pretrained, export_weights
from disttrain.checkpoint.staging import Staging
from disttrain.cli import main
from disttrain.guards.health import Health
from disttrain.handlers import Checkpoint, Profiler, RollBack, TensorboardLogger
from tests.architectures import ARCHITECTURES
from tests.checkpoint.test_checkpoint_folder import train
from tests.forking import Forked, wait_for
from tests.layouts import MAIN
from tests.ranks import on_ranks
from tests.resuming import names_in
from tests.support import Net, loader_of, ragged_data, record, sgd, toy_batches, toy_trainer


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def language_model():
    model = ARCHITECTURES["qwen3"].build()
    return create_supervised_trainer(model, sgd(model))


@pytest.mark.parametrize("theirs", ["another model", "only its config", "an edited export", "a loose shard"])
def test_an_export_leaves_other_files_alone_unless_told_to_overwrite(tmp_path, theirs):
    trainer = language_model()
    if theirs == "another model":
        trainer.model.save_pretrained(tmp_path, max_shard_size=2000)
    elif theirs == "a loose shard":
        save_file({"w": torch.ones(1)}, tmp_path / "model-00001-of-00002.safetensors")
    else:
        if theirs == "an edited export":
            export_pretrained(trainer, tmp_path)
        (tmp_path / "config.json").write_text('{"mine": 1}')
    before = files_in(tmp_path)
    with pytest.raises(CheckpointError, match=r"would replace or delete (config|gener|model-).*overwrite=True"):
        export_pretrained(trainer, tmp_path)
    assert files_in(tmp_path) == before
    export_pretrained(trainer, tmp_path, overwrite=True)
    assert names_in(tmp_path) == ["config.json", "generation_config.json", "model.safetensors"]


def test_edited_weights_are_left_alone_though_they_kept_the_metadata_of_an_export(tmp_path):
    trainer, file = toy_trainer(), tmp_path / "model.safetensors"
    export_weights(trainer, file)
    with safe_open(file, "pt") as exported:
        edited, metadata = {"w": exported.get_tensor("w") + 1}, exported.metadata()
    save_file(edited, file, metadata)
    with pytest.raises(CheckpointError, match=r"model\.safetensors.*overwrite=True"):
        export_weights(trainer, file)
    assert torch.equal(load_file(file)["w"], edited["w"])


@on_ranks(MAIN)
def test_one_file_is_refused_on_all_ranks(ranks):
    trainer, file = toy_trainer(), ranks.tmp / "theirs.safetensors"
    if ranks.rank == 0:
        save_file({"theirs": torch.ones(1)}, file)
    with pytest.raises(CheckpointError, match=r"theirs\.safetensors"):
        export_weights(trainer, file)
    assert list(load_file(file)) == ["theirs"]
    export_weights(trainer, file, overwrite=True)
    export_weights(trainer, file)
    assert list(load_file(file)) == ["w"]


def test_the_command_overwrites_only_when_told_to(tmp_path):
    trainer, file = toy_trainer(), tmp_path / "out.safetensors"
    Checkpoint(tmp_path / "run").attach(trainer)
    trainer.run(toy_batches([1]))
    file.write_text("notes")
    assert main(["export", str(tmp_path / "run"), str(file)]) == 2 and file.read_text() == "notes"
    assert main(["export", str(tmp_path / "run"), str(file), "--overwrite"]) == 0


def export_until(file, how):
    Staging._end_file = lambda *_: os.kill(os.getpid(), signal.SIGKILL) if how == "killed" else stay()
    export_weights(toy_trainer(), file)


def stay():
    print("writing", flush=True)
    time.sleep(60)


def test_the_next_export_removes_what_a_killed_one_left_but_not_a_running_one(tmp_path):
    running = Forked(export_until, tmp_path / "a.safetensors", "running")
    wait_for("writing", lambda: running.output)
    (its_own,) = names_in(tmp_path)
    assert Forked(export_until, tmp_path / "b.safetensors", "killed").wait() == [-signal.SIGKILL]
    assert len(names_in(tmp_path)) == 2
    export_weights(toy_trainer(), tmp_path / "c.safetensors")
    assert names_in(tmp_path) == [its_own, "c.safetensors"]
    running.kill()


def test_remains_from_another_machine_go_with_an_export_of_the_same_file(tmp_path):
    for number, name in enumerate(("a.safetensors", "b.safetensors")):
        (scratch := tmp_path / f".unfinished.0000000{number}").mkdir()
        (scratch / "owner.json").write_text(json.dumps({"host": "elsewhere", "pid": 1, "started": 0, "names": [name]}))
    export_weights(toy_trainer(), tmp_path / "a.safetensors")
    assert names_in(tmp_path) == [".unfinished.00000001", "a.safetensors"]


class CopiesLater(MemoryFileSystem):
    """As Azure: the target is empty at first, and stays so if the source goes before the copy has ended."""

    protocol = "later"
    store, pseudo_dirs, pending = {}, [""], {}

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("later://"))

    def cp_file(self, source, target):
        self.pipe_file(target, b"")
        self.pending[target] = source, time.monotonic() + 0.3

    def info(self, path, **options):
        for target, (source, due) in list(self.pending.items()):
            if time.monotonic() > due and self.pending.pop(target) and source in self.store:
                self.pipe_file(target, self.cat_file(source))
        return super().info(path, **options)


def test_a_store_that_copies_in_the_background_keeps_the_source_until_then():
    fsspec.register_implementation("later", CopiesLater, clobber=True)
    export_weights(toy_trainer(size=3), "later://bucket/model.safetensors")
    assert list(CopiesLater.store) == ["/bucket/model.safetensors"] and not CopiesLater.pending
    assert CopiesLater().size("/bucket/model.safetensors") > 12


def test_a_store_in_memory_takes_a_checkpoint_and_resumes():
    """The tests on a real server are slow."""
    url = f"memory://{uuid.uuid4().hex}/run"
    assert train(url, 2) == [1, 2] and train(url, 3) == [3]


def test_pages_curves_and_profiles_replace_only_their_own(tmp_path):
    trainer = toy_trainer()
    Profiler(tmp_path, skip=0, updates=1).attach(trainer)
    with TensorboardLogger(tmp_path) as logger:
        logger.watch(trainer)
        trainer.run(toy_batches([1], [2]))
    curve = find_lr(toy_trainer(), toy_batches([1]), updates=10)

    def report():
        if main(["report", str(tmp_path), "--html"]):
            raise ConfigurationError("did not write it")

    writers = {"report.html": report, "curve.svg": lambda: curve.save(tmp_path / "curve.svg")}
    for name, write in (writers | {"rank-0.json": lambda: trainer.run(toy_batches([1], [2]))}).items():
        write()
        write()
        (tmp_path / name).write_text("mine")
        with pytest.raises(ConfigurationError, match="did not write it"):
            write()
        assert (tmp_path / name).read_text() == "mine"


@pytest.mark.parametrize("name", [".lock", ".lease", "rollbacks.json"])
def test_a_file_with_the_name_of_one_of_ours_stays(tmp_path, name):
    (tmp_path / name).write_text('{"mine": 1}')
    trainer = toy_trainer()
    RollBack(Checkpoint(tmp_path).attach(trainer)).attach(trainer)
    if name == "rollbacks.json":
        assert trainer.run(toy_batches(*[[0]] * 3, *[[math.nan]] * 5, [0])).skipped_updates
    else:
        with pytest.raises(CheckpointError, match="did not write it"):
            trainer.run(toy_batches([1]))
    assert (tmp_path / name).read_text() == '{"mine": 1}'


def log_and_train(folder, waits):
    trainer = toy_trainer()
    with TensorboardLogger(folder) as logger:
        logger.writer.add_text("arguments", "none")
        logger.watch(trainer)
        Checkpoint(folder / "checkpoints").attach(trainer)
        trainer.add_event_handler(Events.ITERATION_COMPLETED(once=2), stay if waits else lambda: None)
        trainer.run(toy_batches([1], [2]))


def test_a_job_that_is_refused_leaves_no_trace(tmp_path):
    first = Forked(log_and_train, tmp_path, waits=True)
    wait_for("writing", lambda: first.output)
    before = files_in(tmp_path).keys()
    with pytest.raises(CheckpointError, match="Another run"):
        log_and_train(tmp_path, waits=False)
    assert files_in(tmp_path).keys() == before
    first.kill()


@on_ranks(MAIN)
def test_the_end_of_a_run_is_saved(ranks):
    trainer = toy_trainer(global_batch_size=2)
    Checkpoint(ranks.tmp).attach(trainer, Events.ITERATION_COMPLETED(every=5))
    trainer.run(toy_batches([1]) * 24)
    assert names_in(ranks.tmp) == ["update-00000010-epoch-0001", "update-00000012-epoch-0001-end"]


@pytest.mark.parametrize("resumed_at", [None, 4])
def test_a_checkpoint_from_before_a_finite_divergence_stays(tmp_path, resumed_at):
    for epochs in filter(None, (resumed_at, 8)):
        model = Net()
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        trainer = create_supervised_trainer(
            model, optimizer, nn.CrossEntropyLoss(), lr_scheduler=MultiStepLR(optimizer, [12], 1e4)
        )
        Checkpoint(tmp_path).attach(trainer)
        losses = record(trainer, "loss")
        trainer.run(loader_of(*ragged_data(48), 12), max_epochs=epochs)
    assert all(map(math.isfinite, losses)) and [int(name[7:15]) for name in names_in(tmp_path)] == [12, 28, 32]


@pytest.mark.parametrize(
    ("losses", "healthy_until"),
    [
        ([2 * 0.98**n + 0.1 * math.sin(n * n) for n in range(300)], math.inf),
        ([1.0] * 30 + [9.0] + [1.0] * 5, math.inf),
        ([1.0] * 30 + [1e4, 50.0, 0.0, 50.0, 0.0, 50.0], 29),
        # It settles at the loss of guessing, which the run's first updates had too.
        ([2.3 - 0.05 * n for n in range(30)] + [1e4] + [2.3] * 50, 29),
        ([1.0] * 30 + [1.02**n for n in range(200)], 46),
    ],
    ids=["noise", "a spike that heals", "lucky batches", "a collapse", "a slow rise"],
)
def test_health_follows_the_loss(losses, healthy_until):
    health = Health()
    for iteration, loss in enumerate(losses, 1):
        health.observe(iteration, loss)
    assert health.healthy_until == healthy_until
