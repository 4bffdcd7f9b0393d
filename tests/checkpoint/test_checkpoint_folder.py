"""What stays in a folder of checkpoints, and what happens when it, the disk or the script is not as it should be."""

import errno
import json
import math
import os
import resource
import shutil
import threading
from contextlib import contextmanager

import pytest
import torch
from torch import nn

from disttrain import (
    CheckpointError,
    ConfigurationError,
    DisttrainWarning,
    Events,
    RankMismatchError,
    create_supervised_evaluator,
)
from disttrain.checkpoint import dcp_format, export_weights
from disttrain.events import InnerEvents, Priority
from disttrain.handlers import Checkpoint
from disttrain.runtime import verifying
from tests.layouts import DDP, FSDP, MAIN, ZERO2
from tests.ranks import on_ranks
from tests.resuming import Losses, Run, Tied, assert_identical, assert_same_tensors, names_in
from tests.support import Net, Toy, record, sgd, toy_batches, toy_trainer, weights_of

EACH_UPDATE = Events.ITERATION_COMPLETED


def train(folder, max_iters, event=EACH_UPDATE, **options):
    """After update n the weight is -n. Returns the updates that ran."""
    trainer = toy_trainer()
    Checkpoint(folder, **options).attach(trainer, event)
    updates = record(trainer, "iteration")
    trainer.run(toy_batches(*[[1]] * 99), max_iters=max_iters)
    assert trainer.model.w.item() == -max_iters
    return updates


def name(update, suffix=""):
    return f"update-{update:08d}-epoch-0001{suffix}"


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize(("keep_last", "kept"), [(1, [5]), (2, [4, 5]), (None, [1, 2, 3, 4, 5])])
def test_the_newest_stay(tmp_path, keep_last, kept, background):
    assert train(tmp_path / "new" / "folder", 5, keep_last=keep_last, background=background) == [1, 2, 3, 4, 5]
    assert names_in(tmp_path / "new" / "folder") == [name(update) for update in kept]


def test_the_best_stay_across_a_resume(tmp_path):
    scores = [0.1, 0.9, math.nan, None, torch.tensor(0.5), 0.9, 0.2, 0.3]
    options = {"keep_last": 1, "keep_best": 2, "score_function": lambda trainer: scores[trainer.state.iteration - 1]}
    train(tmp_path, 5, **options)
    assert names_in(tmp_path) == [name(2), name(5)]
    train(tmp_path, 8, **options)
    assert names_in(tmp_path) == [name(2), name(6), name(8)]
    checkpoint = Checkpoint(tmp_path)
    assert (checkpoint.best_checkpoint, checkpoint.last_checkpoint) == (tmp_path / name(2), tmp_path / name(8))


def test_the_score_is_that_of_an_evaluation_attached_later(tmp_path):
    trainer, latest = toy_trainer(), {}
    Checkpoint(tmp_path, score_function=lambda _: latest["score"]).attach(trainer, EACH_UPDATE)
    trainer.add_event_handler(EACH_UPDATE, lambda: latest.update(score=trainer.model.w.item()))
    trainer.run(toy_batches([7], [1]))
    assert json.loads((tmp_path / name(2) / "manifest.json").read_text())["score"] == -8


def test_nothing_is_deleted_that_someone_else_wrote(tmp_path, capsys):
    folder = tmp_path / "run"
    train(folder, 3, keep_last=None)
    shutil.copytree(folder / name(1), folder / name(1, "-mine"))
    (folder / name(2)).rename(tmp_path / "elsewhere")
    (folder / name(2)).symlink_to(tmp_path / "elsewhere")
    foreign = ["notes.txt", name(1, "/model.safetensors"), name(0, "/data.bin"), name(7, ".partial/notes.txt")]
    for path in foreign:
        (folder / path).parent.mkdir(exist_ok=True)
        (folder / path).write_text("mine")
    train(folder, 6, keep_last=1)
    assert all((folder / path).read_text() == "mine" for path in foreign)
    assert all((folder / kept / "manifest.json").exists() for kept in (name(1), name(1, "-mine"), name(2), name(6)))
    assert not any((folder / name(update)).exists() for update in (3, 4, 5))
    assert capsys.readouterr().out.count(f"keeping {folder / name(1)},") == 1


def test_all_is_synced_before_the_rename_and_that_before_pruning(tmp_path, monkeypatch):
    train(tmp_path, 1)
    calls, fsync, rename = [], os.fsync, os.rename
    monkeypatch.setattr(os, "fsync", lambda descriptor: calls.append(os.fstat(descriptor).st_ino) or fsync(descriptor))
    monkeypatch.setattr(os, "rename", lambda old, new: calls.append(os.path.basename(new)) or rename(old, new))
    train(tmp_path, 2, keep_last=1)
    commit = calls.index(name(2))
    written = [tmp_path / name(2), *(tmp_path / name(2)).iterdir()]
    assert {path.stat().st_ino for path in written} <= set(calls[:commit])
    assert calls[commit + 1 :] == [tmp_path.stat().st_ino, name(1, ".discarded")]


def test_without_resume_a_used_folder_is_refused(tmp_path):
    train(tmp_path, 2, resume=False)
    with pytest.raises(CheckpointError, match="holds checkpoints, and resume is False"):
        train(tmp_path, 4, resume=False)
    assert names_in(tmp_path) == [name(1), name(2)]


def test_a_named_checkpoint_starts_a_branch_that_then_resumes_itself(tmp_path):
    train(tmp_path / "a", 5, keep_last=None)
    assert train(tmp_path / "b", 4, resume=tmp_path / "a" / name(2)) == [3, 4]
    assert train(tmp_path / "b", 6, resume=tmp_path / "a" / name(2)) == [5, 6]
    assert train(tmp_path / "c", 6, resume=str(tmp_path / "a")) == [6]
    with pytest.raises(CheckpointError, match="would mix two runs"):
        train(tmp_path / "a", 6, resume=tmp_path / "a" / name(2))
    with pytest.raises(CheckpointError, match="neither a checkpoint nor a folder that holds one"):
        train(tmp_path / "d", 6, resume=tmp_path / "typo")


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[0] ^= 1
    path.write_bytes(data)


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


@pytest.mark.parametrize("damage", [os.remove, truncate, flip_a_bit])
@pytest.mark.parametrize("file", ["__0_0.distcp", ".metadata", "state.json", "manifest.json"])
def test_damage_falls_back_to_the_older_checkpoint_and_says_so(tmp_path, capsys, file, damage):
    train(tmp_path, 4)
    damage(tmp_path / name(4) / file)
    assert train(tmp_path, 4, keep_last=1) == [4]
    output = capsys.readouterr().out
    assert f"{name(4)} is damaged: {file}" in output and f"falling back to {name(3)}" in output
    assert names_in(tmp_path) == [name(4), name(4, ".damaged")]
    assert train(tmp_path, 5) == [5]


def test_with_only_damaged_checkpoints_a_run_does_not_start_afresh(tmp_path):
    train(tmp_path, 4)
    for update in (3, 4):
        truncate(tmp_path / name(update) / "__0_0.distcp")
    with pytest.raises(CheckpointError, match=r"No checkpoint in .* can be loaded.* bytes instead of"):
        train(tmp_path, 5)
    assert names_in(tmp_path) == [name(3), name(4)]


@on_ranks([FSDP, ZERO2])
def test_all_ranks_fall_back_when_one_shard_is_damaged(ranks):
    expected = Run().finish()
    Run(ranks.tmp).crash_after(5)
    if ranks.rank == 0:
        truncate(ranks.tmp / "update-00000005-epoch-0002" / "__1_0.distcp")
    resumed = Run(ranks.tmp, Events.COMPLETED)
    assert_identical(resumed.finish(), expected)
    assert resumed.updates[0] == 5


def test_a_newer_format_is_an_error_and_no_reason_to_fall_back(tmp_path):
    train(tmp_path, 2)
    (tmp_path / name(2) / "manifest.json").write_text('{"format": "disttrain checkpoint", "format_version": 4}')
    with pytest.raises(CheckpointError, match=r"format version 4, but this disttrain reads up to version 3\. Upgrade"):
        train(tmp_path, 3)


def untied():
    model = Tied()
    model.second.weight = nn.Parameter(model.first.weight.detach().clone())
    return model


def wider_head():
    model = Tied()
    model.head = nn.Linear(7, 9)
    return model


def swapped_groups(model):
    trainable = [p for p in model.parameters() if p.requires_grad]
    return torch.optim.AdamW([{"params": [p for p in trainable if (p.ndim > 1) == kind]} for kind in (False, True)])


def assert_refused(run, message):
    trainer, group, rates = run.trainer, run.trainer.optimizer.param_groups[0], []
    before = weights_of(trainer)
    # Between building the schedule, which sets the first rate, and the resume.
    trainer.add_event_handler(InnerEvents.PREPARED(priority=Priority.EARLY), lambda: rates.append(group["lr"]))
    with pytest.raises(CheckpointError, match=message):
        run.finish()
    assert_same_tensors(weights_of(trainer), before)
    assert (trainer.state.iteration, trainer.state.epoch, [group["lr"]]) == (0, 0, rates)


@on_ranks(MAIN)
def test_another_runs_checkpoint_is_refused_before_anything_changes(ranks):
    Run(ranks.tmp).crash_after(1)
    for options, message in [
        ({"model": Net()}, "another model's checkpoint: the model lacks"),
        ({"model": untied()}, "another model's checkpoint: it lacks second.weight"),
        ({"model": wider_head()}, r"head.weight is \[5, 7\] there but \[9, 7\] here"),
        ({"make_optimizer": lambda model: sgd(model, momentum=0.9)}, "trained with AdamW, not SGD"),
        ({"make_optimizer": swapped_groups}, "other parameter groups"),
        ({"trainer_options": {"lr_scheduler": None}}, "trained with OneCycleLR, but this trainer has no scheduler"),
        ({"batch_size": 5, "trainer_options": {"global_batch_size": None}}, "cannot continue"),
    ]:
        assert_refused(Run(ranks.tmp, seed=1, **options), message)


@contextmanager
def files_limited_to(size):
    """The system then refuses writes as on a full disk. Python ignores the signal that comes with that."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@on_ranks(MAIN, background=[False, True])
def test_a_full_disk_on_one_rank_stops_all_and_loses_nothing(ranks, background):
    expected, event = Run().finish(), EACH_UPDATE(every=2)
    Run(ranks.tmp, event, keep_last=1).crash_after(2)
    failing = Run(ranks.tmp, event, keep_last=1, background=background)
    completed = record(failing.trainer, "iteration", event=Events.COMPLETED)
    victim = ranks.size - 1 if ranks.layout.is_sharded else 0
    limit = 3000 if ranks.rank == victim else resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    message = f"Could not save .*update-00000004-epoch-0002.*{os.strerror(errno.EFBIG)}"
    with files_limited_to(limit), pytest.raises(CheckpointError, match=message):
        failing.finish()
    assert not completed and names_in(ranks.tmp) == ["update-00000002-epoch-0001"]
    assert_identical(Run(ranks.tmp, event).finish(), expected)


@pytest.mark.parametrize("max_iters", [1, 10**6])
def test_a_background_error_surfaces_without_a_further_save(tmp_path, monkeypatch, max_iters):
    def no_space(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", no_space)
    with pytest.raises(CheckpointError, match="No space left on device"):
        train(tmp_path, max_iters, EACH_UPDATE(once=1), background=True)
    assert names_in(tmp_path) == []


def test_training_goes_on_during_a_background_save_and_does_not_leak_into_it(tmp_path, monkeypatch):
    expected, trained, write = Run().finish(), threading.Event(), dcp_format.write_shards
    with monkeypatch.context() as patch:
        patch.setattr(dcp_format, "write_shards", lambda *args: trained.wait(60) and write(*args))
        first = Run(tmp_path, EACH_UPDATE(once=2), background=True)
        first.trainer.add_event_handler(Events.COMPLETED, trained.set)
        first.finish()
    shutil.rmtree(first.checkpoint.last_checkpoint)
    resumed = Run(tmp_path, seed=1)
    assert_identical(resumed.finish(), expected)
    assert resumed.updates[0] == 3


@on_ranks([DDP])
def test_ranks_that_disagree_raise(ranks):
    trainer = toy_trainer()
    Checkpoint(ranks.tmp / str(ranks.rank)).attach(trainer)
    with pytest.raises(RankMismatchError, match="different checkpoint folders"):
        trainer.run(toy_batches([1]))
    trainer = toy_trainer()
    if ranks.rank == 0:
        Checkpoint(ranks.tmp).attach(trainer)
    with pytest.raises(RankMismatchError, match="Checkpoint on EPOCH_COMPLETED needs all ranks"):
        trainer.run(toy_batches([1]))


def test_a_file_that_rank_0_cannot_see_is_named(tmp_path, monkeypatch):
    """As when each machine has its own disk under the same path."""
    monkeypatch.setattr(dcp_format, "describe_file", lambda path: path.unlink() or {})
    with pytest.raises(CheckpointError, match="choose a folder that all machines share"):
        train(tmp_path, 1)


def test_a_folder_is_locked_during_a_run_only(tmp_path):
    trainer = toy_trainer()
    Checkpoint(tmp_path).attach(trainer)
    trainer.add_event_handler(Events.STARTED, lambda: train(tmp_path, 1))
    with pytest.raises(CheckpointError, match="Another Checkpoint in this process"):
        trainer.run(toy_batches([1]))
    assert train(tmp_path, 1) == [1]


def test_a_folder_that_cannot_be_made_fails_at_the_start(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(CheckpointError, match=r"Could not use .*file"):
        train(tmp_path / "file", 1)


def test_state_that_is_not_data_is_refused_before_the_first_update(tmp_path):
    losses, trainer = Losses(), toy_trainer()
    losses.seen = [1.0, object()]
    Checkpoint(tmp_path, to_save={"losses": losses}).attach(trainer)
    with pytest.raises(CheckpointError, match=r"to_save\['losses'\].state_dict\(\)\['seen'\]\[1\] is a object"):
        trainer.run(toy_batches([1]))
    assert trainer.state.iteration == 0


def test_an_object_that_the_checkpoint_lacks_is_announced(tmp_path):
    train(tmp_path, 1)
    with pytest.warns(DisttrainWarning, match=r"holds nothing for to_save\['losses'\]"):
        train(tmp_path, 2, to_save={"losses": Losses()})


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda t, d: Checkpoint({"model": t.model}, d), "takes a folder"),
        (lambda t, d: Checkpoint("nowhere://bucket/run"), "fsspec cannot open"),
        (lambda t, d: Checkpoint(d, outage_seconds=0), "outage_seconds"),
        (lambda t, d: Checkpoint(d, keep_last=0), "keep_last"),
        (lambda t, d: Checkpoint(d, keep_best=-1), "keep_best"),
        (lambda t, d: Checkpoint(d, resume=None), "resume must be"),
        (lambda t, d: Checkpoint(d, score_function="accuracy"), "score_function must be"),
        (lambda t, d: Checkpoint(d, to_save=[Losses()]), "to_save must be a dict"),
        (lambda t, d: Checkpoint(d, to_save={"n": 1}), "needs the methods"),
        (lambda t, d: Checkpoint(d, to_save={"model": t.model}).attach(t), "already. Leave it out"),
        (lambda t, d: Checkpoint(d, to_save={"guard": Losses()}).attach(t), "is taken"),
        (lambda t, d: Checkpoint(d).attach(t, Events.STEP_COMPLETED), "cannot resume from STEP_COMPLETED"),
        (lambda t, d: Checkpoint(d).attach(t).attach(t), "attached already"),
        (lambda t, d: Checkpoint(d).attach(create_supervised_evaluator(Toy())), "Attach Checkpoint to the trainer"),
        (lambda t, d: t.add_event_handler(EACH_UPDATE, Checkpoint(d)), r"Use Checkpoint\(...\).attach"),
        (lambda t, d: Checkpoint(d, score_function=lambda _: "good").attach(t), "must return a number"),
    ],
)
def test_mistakes_are_named(tmp_path, mistake, message):
    trainer = toy_trainer()
    with pytest.raises(ConfigurationError, match=message):
        mistake(trainer, tmp_path)
        trainer.run(toy_batches([1]))


def test_a_dry_run_neither_resumes_nor_writes(tmp_path, monkeypatch):
    train(tmp_path, 1)
    trainer = toy_trainer()
    monkeypatch.setattr(verifying, "observer", type("Observer", (), {"accumulation_steps": lambda *_: None})())
    Checkpoint(tmp_path).attach(trainer, EACH_UPDATE)
    updates = record(trainer, "iteration")
    trainer.run(toy_batches([1], [1]))
    export_weights(trainer, tmp_path / "model.safetensors")
    assert updates == [1, 2] and names_in(tmp_path) == [name(1)]
