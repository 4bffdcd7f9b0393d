"""What a run of days meets: a kill between two saves, divergence, a changed script, a folder that misbehaves."""

import json
import math
import os
import shutil
import signal
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.optim import lr_scheduler

import disttrain
from disttrain import CheckpointError, Events, NonFiniteError, create_supervised_trainer
from disttrain.checkpoint import load_weights, lock
from disttrain.checkpoint.folder import Retention
from disttrain.checkpoint.manifest import Damaged, read_manifest
from disttrain.checkpoint.reading import damage_of
from disttrain.checkpoint.saving import Saver
from disttrain.handlers import Checkpoint, TensorboardLogger
from disttrain.runtime import comm
from tests.checkpoint.test_checkpoint_folder import EACH_UPDATE, name, train
from tests.checkpoint.test_resume_layouts import FIXTURE
from tests.event_logs import Log
from tests.forking import Forked, wait_for
from tests.layouts import CPU, FSDP, MAIN, ZERO2
from tests.ranks import on_ranks
from tests.resuming import names_in
from tests.support import Toy, record, sgd, toy_batches, toy_trainer, warns


def save_in_three_folders(folder, order, background, kill_before=None):
    """The best by one score is epoch 2's, and by the other, epoch 3's."""
    trainer, write = toy_trainer(), Saver._write
    scores = {"newest": None, "best": lambda t: -abs(t.state.epoch - 2), "other": lambda t: -abs(t.state.epoch - 3)}
    for kind in order:
        Checkpoint(folder / kind, 1, score_function=scores[kind], background=background).attach(trainer)

    def write_or_die(saver, snapshot, ranks):
        if (saver._folder.path.name, snapshot.position.epoch) == kill_before:
            time.sleep(0.5 * background)  # The other folders must not run ahead meanwhile.
            os.kill(os.getpid(), signal.SIGKILL)
        write(saver, snapshot, ranks)

    Saver._write = write_or_die
    trainer.run(toy_batches([1], [1]), max_epochs=5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("order", "victim", "background", "ranks"),
    [
        (("newest", "best", "other"), ("best", 2), False, 1),
        (("newest", "best", "other"), ("best", 2), True, 1),
        (("best", "other", "newest"), ("other", 3), False, 2),
    ],
)
def test_a_kill_between_two_saves_does_not_lose_the_best(tmp_path, order, victim, background, ranks):
    layout = {"config": "fsdp" if ranks > 1 else "cpu", "ranks": ranks}
    assert -signal.SIGKILL in Forked(save_in_three_folders, tmp_path, order, background, victim, **layout).wait()
    Forked(save_in_three_folders, tmp_path, order, background, **layout).succeed()
    for kind, epoch in (("best", 2), ("other", 3)):
        best, model = Checkpoint(tmp_path / kind).best_checkpoint, Toy()
        load_weights(model, best)
        assert best.name.endswith(f"epoch-000{epoch}-end") and model.w.item() == -epoch * 2 / ranks


@on_ranks(MAIN, every=[1, 2])
def test_saves_during_a_streak_of_skipped_updates_leave_the_last_healthy_checkpoint(ranks, every):
    trainer = toy_trainer()
    Checkpoint(ranks.tmp).attach(trainer, EACH_UPDATE(every=every))
    trainer.add_event_handler(
        Events.STEP_COMPLETED(once=4), lambda: trainer.weights.apply_(lambda w: w.fill_(math.inf))
    )
    with pytest.raises(NonFiniteError):
        trainer.run(toy_batches([1]) * 99)
    ranks.barrier()
    assert names_in(ranks.tmp) == list(map(name, (3, 12, 13) if every == 1 else (2, 10, 12)))
    load_weights(trainer.model, ranks.tmp / name(4 - every))
    assert trainer.weights.full("w").item() == every - 4


@given(st.lists(st.integers(0, 9), min_size=1, max_size=30), st.integers(1, 3), st.integers(0, 2), st.integers(0, 6))
def test_pruning_keeps_whatever_going_back_could_need(scores, keep_last, keep_best, lookback):
    def best_of(iterations):
        return sorted(iterations, key=lambda iteration: (-scores[iteration], iteration))[:keep_best]

    kept = []
    for now in range(len(scores)):
        healthy_until = max(now - lookback, 0)
        retention = Retention(
            keep_last, keep_best, healthy_until, may_roll_back=True, keeps_healthy=True, keeps_successor=True
        )
        kept.append(now)
        kept = [kept[place] for place in sorted(retention.survivors(kept, [scores[i] for i in kept]))]
        assert kept[-keep_last:] == list(range(now + 1))[-keep_last:]
        assert any(healthy_until - lookback <= iteration <= healthy_until for iteration in kept)
        for end in range(healthy_until, now + 1):
            assert best_of([i for i in kept if i <= end]) == best_of(range(end + 1))
        assert len(kept) <= keep_last + 2 + keep_best * (lookback + 1)


SCHEDULES = {
    "none": lambda optimizer: None,
    "object": lambda optimizer: lr_scheduler.StepLR(optimizer, 2, 0.5),
    "function": lambda _: lambda optimizer, total: lr_scheduler.LambdaLR(optimizer, lambda step: 0.5 ** (step // 2)),
    "plateau": lambda optimizer: disttrain.on_plateau(lr_scheduler.ReduceLROnPlateau(optimizer), lambda _: 1.0),
}


def rates_of(folder, rate, schedule, updates, **options):
    model = Toy()
    optimizer = sgd(model, rate)
    trainer = create_supervised_trainer(
        model, optimizer, lambda p, y: p.mean(), lr_scheduler=SCHEDULES[schedule](optimizer)
    )
    Checkpoint(folder, **options).attach(trainer, EACH_UPDATE)
    rates = record(trainer, "learning_rates")
    trainer.run(toy_batches([1]) * 99, max_iters=updates)
    return [rate for (rate,) in rates], trainer.weights.full("w").item()


@on_ranks([CPU, ZERO2], schedule=list(SCHEDULES))
def test_a_changed_rate_stops_and_either_side_can_win(ranks, schedule):
    decay = [0.5 ** (step // 2) if schedule in ("object", "function") else 1 for step in range(8)]
    rates_of(ranks.tmp, 0.1, schedule, 3)
    with pytest.raises(CheckpointError, match=r"0\.1 .*0\.001.*prefer_script=True.*prefer_script=False"):
        rates_of(ranks.tmp, 0.001, schedule, 4)
    with warns():
        assert rates_of(ranks.tmp, 0.001, schedule, 4, prefer_script=False)[0] == pytest.approx([0.1 * decay[3]])
        assert rates_of(ranks.tmp, 0.001, schedule, 6, prefer_script=True)[0] == pytest.approx([0.001 * decay[4]] * 2)
        rates, weight = rates_of(ranks.tmp, 0.001, schedule, 8)
    assert rates == pytest.approx([0.001 * decay[6]] * 2)
    assert weight == pytest.approx(-0.1 * sum(decay[:4]) - 0.001 * sum(decay[4:]))
    assert ranks.rank or ranks.stdout.getvalue().count("the script's values win") == 1


def in_a_closure(trainer, optimizer):
    scheduler = lr_scheduler.StepLR(optimizer, 3)
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: scheduler.step())


def as_an_argument(trainer, optimizer):
    parts = [lr_scheduler.LinearLR(optimizer, 0.1, total_iters=3), lr_scheduler.CosineAnnealingLR(optimizer, 9)]
    trainer.add_event_handler(EACH_UPDATE, lambda _, s: s.step(), lr_scheduler.SequentialLR(optimizer, parts, [3]))


def on_an_evaluator(trainer, optimizer):
    evaluator = disttrain.create_supervised_evaluator(trainer.model)
    plateau = lr_scheduler.ReduceLROnPlateau(optimizer, patience=2)
    evaluator.add_event_handler(Events.COMPLETED, lambda: plateau.step(1.0))
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run(toy_batches([1])))


def in_an_object(trainer, optimizer):
    class Stepper:
        def __init__(self):
            self.schedulers = {"main": lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))}

        def __call__(self):
            self.schedulers["main"].step()

    trainer.add_event_handler(EACH_UPDATE, Stepper())


def on_the_trainer(trainer, optimizer):
    trainer.state.scheduler = lr_scheduler.CosineAnnealingLR(optimizer, 9)
    trainer.add_event_handler(EACH_UPDATE, lambda engine: engine.state.scheduler.step())


def from_ignite(trainer, optimizer):
    from ignite.handlers import PiecewiseLinear

    trainer.add_event_handler(Events.ITERATION_STARTED, PiecewiseLinear(optimizer, "lr", [(0, 1.0), (9, 0.1)]))


@on_ranks(
    [CPU, FSDP], attach=[in_a_closure, as_an_argument, on_an_evaluator, in_an_object, on_the_trainer, from_ignite]
)
def test_a_scheduler_that_a_handler_steps_goes_on_after_a_resume(ranks, attach):
    def run(folder, epochs):
        trainer = toy_trainer()
        Checkpoint(folder).attach(trainer)
        attach(trainer, trainer.optimizer)
        rates = record(trainer, "learning_rates")
        trainer.run(toy_batches(*[[1]] * ranks.size), max_epochs=epochs)
        return rates

    with warns():
        expected = run(ranks.tmp / "unbroken", 8)
        assert run(ranks.tmp / "broken", 2) + run(ranks.tmp / "broken", 8) == expected
    assert expected[-1] != expected[0]


def test_a_scheduler_that_a_resume_cannot_serve(tmp_path):
    trainer = toy_trainer()
    Checkpoint(tmp_path / "a").attach(trainer)
    trainer.add_event_handler(Events.STARTED, lambda: in_a_closure(trainer, trainer.optimizer))
    with warns("StepLR was built after the run had started, so no checkpoint holds it"):
        trainer.run(toy_batches([1], [1]))
    trainer = toy_trainer()
    Checkpoint(tmp_path / "a").attach(trainer)
    with pytest.raises(disttrain.CheckpointError, match="cannot be resumed as it was"):
        trainer.run(toy_batches([1], [1]), max_epochs=2)
    trainer = toy_trainer()
    Checkpoint(tmp_path / "b", prefer_script=True).attach(trainer)
    in_a_closure(trainer, trainer.optimizer)
    with pytest.raises(disttrain.ConfigurationError, match="prefer_script cannot replay the StepLR"):
        trainer.run(toy_batches([1]))


def test_a_new_first_rate_keeps_what_a_plateau_has_taken_off(tmp_path, monkeypatch):
    def plateau(optimizer):
        scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        return disttrain.on_plateau(scheduler, lambda _: 1.0, EACH_UPDATE)

    monkeypatch.setitem(SCHEDULES, "plateau", plateau)
    rates_of(tmp_path, 0.1, "plateau", 3)
    fresh, _ = rates_of(tmp_path / "fresh", 0.02, "plateau", 5)
    assert rates_of(tmp_path, 0.02, "plateau", 5, prefer_script=True)[0] == pytest.approx(fresh[3:]) and fresh[3] < 0.01


def test_a_run_folder_that_is_deleted_is_said_and_written_anew(tmp_path, capsys):
    folder, trainer = tmp_path / "run", toy_trainer()
    Checkpoint(folder / "checkpoints").attach(trainer, EACH_UPDATE)
    trainer.add_event_handler(Events.ITERATION_STARTED(once=3), lambda: shutil.rmtree(folder))
    second_runs = []

    @trainer.on(Events.ITERATION_STARTED(once=4))
    def start_a_second_run():
        second_runs.append(Forked(train, folder / "checkpoints", 9))
        second_runs[0].wait()

    with TensorboardLogger(folder) as logger:
        logger.watch(trainer)
        trainer.run(toy_batches(*[[1]] * 4))
    assert list(Log(folder).scalars["train/loss"]) == [3, 4] and names_in(folder / "checkpoints") == [name(3), name(4)]
    assert capsys.readouterr().out.count("written anew") == 2 and "Another run" in second_runs[0].output


def save_to_a_folder_of_its_own(folder):
    lock._APPEAR_SECONDS = 0.2
    trainer = toy_trainer()
    # One path that leads to two places, as on two machines.
    (folder / str(comm.world.rank)).mkdir()
    os.chdir(folder / str(comm.world.rank))
    Checkpoint("/proc/self/cwd/checkpoints").attach(trainer)
    with pytest.raises(CheckpointError, match=r"do not share .* \(rank 0: sees it; rank 1: does not\).*s3://"):
        trainer.run(toy_batches([1], [1]))
    assert trainer.state.iteration == 0


@pytest.mark.skipif(not os.path.exists("/proc/self/cwd"), reason="needs /proc")
def test_ranks_that_do_not_share_the_folder_raise_at_the_start(tmp_path):
    Forked(save_to_a_folder_of_its_own, tmp_path, config="ddp", ranks=2).succeed()


@pytest.mark.parametrize("version", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_any_flipped_bit_in_a_manifest_is_damage_or_changes_nothing_that_a_resume_needs(tmp_path, version):
    if version == 1:
        folder = shutil.copytree(FIXTURE, tmp_path / FIXTURE.name)
    else:
        train(tmp_path, 1, score_function=lambda _: 0.5)
        folder = tmp_path / name(1)
    path = folder / "manifest.json"
    data, sound, damaged = path.read_bytes(), read_manifest(folder), 0
    for bit in range(8 * len(data)):
        flipped = bytearray(data)
        flipped[bit // 8] ^= 1 << bit % 8
        path.write_bytes(flipped)
        try:
            found = read_manifest(folder)
        except Damaged:
            damaged += 1
            continue
        if found["files"] != sound["files"]:
            assert damage_of(folder), bytes(flipped)
        elif version == 2:
            assert all(found[key] == sound[key] for key in sound.keys() - {"checksum"})
        else:
            assert found.keys() == sound.keys()
    assert damaged > 6 * len(data)


def hold_the_lock(folder, renews, has_a_lease=True):
    """As NFS does for another machine, alive or crashed."""
    with (folder / ".lock").open("w") as lock:
        os.lockf(lock.fileno(), os.F_LOCK, 0)
        print("process 7 on elsewhere", file=lock, flush=True)
        for count in range(600):
            if has_a_lease and (renews or not count):
                lease = {"token": "theirs", "host": "elsewhere", "pid": 7, "started": 0, "renewals": count}
                (folder / ".lease").write_text(json.dumps(lease))
            print("locked", flush=True)
            time.sleep(0.1)


@pytest.mark.parametrize(
    ("renews", "has_a_lease", "refusal"),
    [(False, True, None), (True, True, r"process 7 on elsewhere\) is using"), (False, False, r"delete .*\.lock")],
)
def test_the_lock_of_a_machine_that_has_crashed_is_taken_over(tmp_path, monkeypatch, renews, has_a_lease, refusal):
    monkeypatch.setattr(lock, "RENEW_SECONDS", 0.2)
    monkeypatch.setattr(lock, "LEASE_SECONDS", 20.0 if renews else 0.5)
    train(tmp_path, 1)
    other = Forked(hold_the_lock, tmp_path, renews, has_a_lease)
    try:
        wait_for("locked", lambda: other.output)
        if refusal is None:
            assert train(tmp_path, 2) == [2]
        else:
            with pytest.raises(CheckpointError, match=refusal):
                train(tmp_path, 2)
    finally:
        other.kill()


def test_a_system_without_locks_or_synced_folders_saves_and_resumes(tmp_path, monkeypatch):
    """Windows has neither."""
    monkeypatch.delattr(os, "lockf")
    monkeypatch.delattr(os, "O_DIRECTORY")
    assert train(tmp_path, 2) == [1, 2] and train(tmp_path, 3) == [3]
    assert sorted(os.listdir(tmp_path)) == [name(2), name(3)]
