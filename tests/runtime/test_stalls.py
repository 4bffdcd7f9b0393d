"""A rank that stalls is named, and the job ends in time. A launcher runs only where one is tested."""

import ctypes
import json
import os
import re
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from disttrain import ConfigurationError, Events, create_supervised_evaluator, create_supervised_trainer
from disttrain.checkpoint import dcp_format
from disttrain.cli import main
from disttrain.handlers import Checkpoint, TensorboardLogger, TimeLimit
from disttrain.runtime import comm, stalls, watchdog
from disttrain.runtime.process_group import StoreChannel
from disttrain.runtime.stalls import Limits, Status
from tests.forking import Forked, wait_for
from tests.launching import Job, environment, free_port, launch_command
from tests.layouts import DDP, FP16
from tests.ranks import on_ranks
from tests.resuming import names_in
from tests.support import Net, loader_of, ragged_data, sgd, toy_batches, toy_trainer

WRAPPERS = {"cpu": "Net", "ddp": "DistributedDataParallel", "fsdp": "FSDPModule", "fsdp1": "FullyShardedDataParallel"}


def sleep_for_ever(folder):
    (folder / "stalled").write_text(str(time.time()))
    time.sleep(600)


def train(folder, kind, place, stall, timeout, victim=-1, time_limit=None):
    """The victim stalls in update 4. The limits hold from update 3, since a start on a busy machine takes a while."""
    model = Net()
    trainer = create_supervised_trainer(model, sgd(model, 0.01), nn.CrossEntropyLoss())
    assert WRAPPERS.get(kind, "DeepSpeedEngine") in [base.__name__ for base in type(trainer.backend.module).__mro__]
    is_victim = comm.world.rank == victim % comm.world.size

    def stall_here(*_):
        if is_victim and trainer.state.iteration == (3 if place == "loader" else 4):
            if place in ("stopped", "gil"):
                (folder / "stalled").write_text(str(time.time()))
                os.kill(os.getpid(), signal.SIGSTOP) if place == "stopped" else ctypes.PyDLL(None).sleep(600)
            sleep_for_ever(folder)

    class Data(TensorDataset):
        def __getitem__(self, index):
            if place == "loader":
                stall_here()
            if place == "worker" and is_victim and index >= 6 * comm.world.size:
                (folder / "worker").write_text(str(os.getpid()))
                sleep_for_ever(folder)
            return super().__getitem__(index)

    @trainer.on(Events.ITERATION_STARTED(once=3))
    def set_the_limits():
        os.environ.update(DISTTRAIN_STALL_SECONDS=str(stall), DISTTRAIN_TIMEOUT_SECONDS=str(timeout))
        watchdog.start()

    if place in ("forward", "stopped", "gil"):
        model.blocks[1].fc.register_forward_hook(stall_here)
    elif place == "backward":
        model.blocks[1].fc.register_forward_hook(lambda _, x, out: out.register_hook(stall_here) and None)
    elif place == "handler":
        trainer.add_event_handler(Events.GRADIENTS_COMPUTED, stall_here)
    elif place == "save":
        write = dcp_format.write_shards
        dcp_format.write_shards = lambda *arguments: stall_here() or write(*arguments)
    if time_limit:
        TimeLimit(time_limit).attach(trainer, Events.COMPLETED)
    Checkpoint(folder / "checkpoints").attach(trainer, Events.ITERATION_COMPLETED(every=2))
    with TensorboardLogger(folder) as logger:
        logger.watch(trainer, norms_every=None, histograms_every=None)
        trainer.run(DataLoader(Data(*ragged_data()), 2, num_workers=int(place == "worker")))


def seconds_since_the_stall(folder):
    return time.time() - float((folder / "stalled").read_text())


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "ranks", "place", "victim", "phase"),
    [
        ("ddp", 2, "loader", 1, "reading data"),
        ("fsdp", 2, "backward", 0, "the backward pass"),
        slow("ddp", 3, "backward", 1, "the backward pass"),
        slow("ddp", 2, "worker", 1, "reading data"),
        # With three ranks, one always hears of an inquiry later than the others.
        slow("fsdp", 3, "forward", 2, "the forward pass"),
        slow("fsdp", 2, "save", 1, "saving a checkpoint"),
        slow("fsdp1", 2, "backward", 1, "the backward pass"),
        slow("deepspeed_zero2", 2, "backward", 1, "the backward pass"),
        slow("deepspeed_zero2", 2, "handler", 0, "the handler train.<locals>.stall_here of GRADIENTS_COMPUTED"),
        slow("deepspeed_zero3", 2, "forward", 1, "the forward pass"),
    ],
)
def test_the_rank_that_stalls_is_named_and_all_end(tmp_path, capsys, config, ranks, place, victim, phase):
    job = Forked(train, tmp_path, config, place, 2, 4, victim, config=config, ranks=ranks)
    assert job.wait() == [1] * ranks, job.output
    assert 3.5 < seconds_since_the_stall(tmp_path) < 4 + 10
    notice, last = job.output.split("The job has made no progress")[1:]
    for message, outcome in ((notice, "It ends after 4 s"), (last, "It ends now")):
        assert f"The others wait for rank {victim}, in {phase}, at update 4." in message and outcome in message
        assert re.findall(r"^Rank (\d):", message, re.M) == [str(victim)]
        assert ("in _try_get_data" if place == "worker" else "in sleep_for_ever") in message
    record = json.loads((tmp_path / "incidents" / "stall-00000004.json").read_text())
    assert (record["kind"], record["rank"], record["stage"], record["ended"]) == ("stall", victim, phase, True)
    assert main(["report", str(tmp_path)]) == 0 and "1 stall" in capsys.readouterr().out
    if place == "worker":
        assert not psutil.wait_procs(_processes([int((tmp_path / "worker").read_text())]), timeout=5)[1]


def _processes(pids):
    return [psutil.Process(pid) for pid in pids if psutil.pid_exists(pid) and psutil.Process(pid).status() != "zombie"]


@pytest.mark.slow
@pytest.mark.parametrize(("config", "place", "victim"), [("ddp", "stopped", 0), slow("deepspeed_zero3", "gil", 1)])
def test_a_rank_that_no_longer_answers_is_named_and_killed(tmp_path, config, place, victim):
    job = Forked(train, tmp_path, config, place, 3, 3, victim, config=config, ranks=2)
    statuses = job.wait()
    assert statuses[victim] == -signal.SIGKILL and statuses[1 - victim] == 1, job.output
    assert seconds_since_the_stall(tmp_path) < 3 + 10 and f"Rank {victim} no longer answers" in job.output
    assert json.loads((tmp_path / "incidents" / "stall-00000004.json").read_text())["rank"] == victim


@pytest.mark.slow
@pytest.mark.parametrize(("config", "ranks", "signalled"), [slow("cpu", 1, 0), ("fsdp", 2, 0), slow("ddp", 2, 1)])
def test_sigterm_ends_a_stalled_job_even_from_inside_a_collective(tmp_path, config, ranks, signalled):
    job = Forked(train, tmp_path, config, "backward", 2, 600, config=config, ranks=ranks)
    wait_for("no progress", lambda: job.output)
    os.kill(job.processes[signalled].pid, signal.SIGTERM)
    assert job.wait(10) == [1] * ranks and "since it got a stop signal" in job.output
    assert names_in(tmp_path / "checkpoints") == ["update-00000002-epoch-0001"]


@pytest.mark.slow
def test_a_time_limit_ends_a_stalled_job(tmp_path):
    job = Forked(train, tmp_path, "ddp", "loader", 2, 600, time_limit=1, config="ddp", ranks=2)
    assert job.wait(60) == [1, 1] and "since its TimeLimit has passed" in job.output


def be_slow_but_get_on(folder):
    """An update, an evaluation and a save each outlast both limits, and SIGTERM comes at their start."""
    model = Net()
    trainer = create_supervised_trainer(model, sgd(model, 0.01), nn.CrossEntropyLoss(), gradient_accumulation_steps=8)
    evaluator, loader = create_supervised_evaluator(model), DataLoader(TensorDataset(*ragged_data(16)), 1)
    Checkpoint(folder).attach(trainer, Events.COMPLETED)

    @trainer.on(Events.ITERATION_STARTED(once=3))
    def slow_down():
        os.environ.update(DISTTRAIN_STALL_SECONDS="2", DISTTRAIN_TIMEOUT_SECONDS="2")
        watchdog.start()
        os.kill(os.getpid(), signal.SIGTERM)
        if comm.world.rank == 0:
            model.register_forward_hook(lambda *_: time.sleep(0.5))
            resolve = dcp_format._BlockSource.resolve_data
            dcp_format._BlockSource.resolve_data = lambda *arguments: time.sleep(0.5) or resolve(*arguments)

    trainer.add_event_handler(Events.ITERATION_COMPLETED(once=3), lambda: evaluator.run(loader))
    trainer.run(loader, max_epochs=9)


@pytest.mark.slow
def test_work_that_makes_progress_finishes_while_the_other_rank_waits(tmp_path):
    job = Forked(be_slow_but_get_on, tmp_path, config="ddp", ranks=2)
    assert job.wait() == [143, 143] and "no progress" not in job.output, job.output
    assert names_in(tmp_path)[0].startswith("update-00000003")


def pause_once():
    os.environ.update(DISTTRAIN_STALL_SECONDS="1")
    trainer = toy_trainer()
    trainer.add_event_handler(Events.ITERATION_COMPLETED(once=1), lambda: time.sleep(2.5))
    trainer.add_event_handler(Events.ITERATION_COMPLETED(after=1), lambda: time.sleep(0.4))
    trainer.run(toy_batches([1], [1], [1]))
    time.sleep(2)  # Outside a run, a script's time is its own.


@pytest.mark.slow
def test_a_stall_that_passes_is_told_once():
    output = Forked(pause_once).succeed()
    assert output.count("It is in the handler") == 1 and output.index("no progress") < output.index("progress again")


@pytest.mark.slow
def test_under_the_launcher_a_stopped_rank_ends_in_time(tmp_path):
    job = Job(launch_command("fsdp", "-m", "tests.runtime.test_stalls", tmp_path, "fsdp", "stopped", 1))
    finished = job.wait(180)
    assert finished.returncode == 1 and "Rank 1 no longer answers" in finished.output, finished.output
    assert seconds_since_the_stall(tmp_path) < 3 + 10


@pytest.mark.slow
def test_a_rank_ends_by_itself_if_the_host_of_the_store_is_frozen(tmp_path):
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    command = [sys.executable, "-m", "tests.runtime.test_stalls", tmp_path, "ddp", "stopped", 0]
    first, second = (Job(command, environment(RANK=rank, LOCAL_RANK=rank, **shared)) for rank in range(2))
    try:
        finished = second.wait(180)
        assert finished.returncode == 1 and "store, on rank 0's machine, no longer answers" in finished.output
        assert seconds_since_the_stall(tmp_path) < 3 + 10 and list(tmp_path.glob("incidents/stall-*"))
    finally:
        first.kill()


def test_a_rank_that_comes_late_to_the_store_gets_the_result_of_the_others():
    store = dist.HashStore()
    channels = [StoreChannel(store, "test", rank, 3) for rank in range(3)]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda channel: channel.gather(channel.rank, 60, sum), channels)) == [3] * 3
    assert channels[1].gather("early", 0.1) == channels[0].gather("late", 60) == [None, "early", None]


def stop_the_watchdog():
    earlier = sys.excepthook
    toy_trainer()
    assert sys.excepthook != earlier
    comm.meet("end")
    watchdog.stop()
    assert sys.excepthook == earlier


def test_the_watchdog_gives_the_excepthook_back():
    Forked(stop_the_watchdog, config="ddp", ranks=2).succeed()


def status(rank, idle, collectives=5, phase="the backward pass", signalled=-1.0):
    return Status(rank, idle, phase, 7, 1, signalled, False, collectives, f"stack {rank}")


def test_the_defaults_end_only_a_job_in_which_a_rank_waits(monkeypatch):
    for name in (stalls.STALL_VARIABLE, stalls.TIMEOUT_VARIABLE):
        monkeypatch.delenv(name, raising=False)
    limits = Limits.read()
    assert stalls.judge(limits, [status(0, 470), status(1, 9999, 6)], 2).message is None
    compiling = stalls.judge(limits, [status(0, 9999), status(1, 9999)], 2)
    assert "No rank waits for another" in compiling.message and not compiling.ends
    assert [stalls.judge(limits, [status(0, s), status(1, s, 6)], 2).ends for s in (1780, 1790)] == [False, True]
    signalled = [
        (59, 99, "x"),
        (99, 59, "x"),
        (61, 61, "x"),
        (99, 99, "saving a checkpoint"),
        (481, 1, "saving a checkpoint"),
    ]
    ends = [stalls.judge(limits, [status(0, idle, 5, phase, since)], 1).ends for idle, since, phase in signalled]
    assert ends == [False, False, True, False, True]


def test_of_many_ranks_a_few_are_shown():
    verdict = stalls.judge(Limits(1, 2), [status(rank, 3, 5 + (rank % 50 > 0)) for rank in range(1024)], 1024)
    assert "ranks 0, 50, 100, 150, 200, 250, 300, 350 and 13 more" in verdict.message
    assert verdict.message.count("stack") == 3 and len(verdict.record["ranks"]) == 21


@pytest.mark.parametrize("text", ["0", "-1", "10m", "nan"])
@pytest.mark.parametrize("name", [stalls.STALL_VARIABLE, stalls.TIMEOUT_VARIABLE])
def test_a_limit_that_is_no_number_is_named(monkeypatch, name, text):
    monkeypatch.setenv(name, text)
    with pytest.raises(ConfigurationError, match=f"{name} must be a number of seconds"):
        toy_trainer().run(toy_batches([1]))


if __name__ == "__main__":
    train(Path(sys.argv[1]), sys.argv[2], sys.argv[3], 3, 3, int(sys.argv[4]))


def test_equal_counts_end_the_job_at_its_limit_where_a_kernel_may_hang():
    def verdict(may_wait):
        statuses = [Status(rank, 1800, "the backward pass", 4, 1, -1, False, 9, may_wait=may_wait) for rank in (0, 1)]
        return stalls.judge(Limits(timeout=1785), statuses, 2)

    assert verdict(True).ends and "A GPU or a link may hang" in verdict(True).message
    assert not verdict(False).ends and "only slow" in verdict(False).message


@on_ranks([DDP, replace(FP16[1], sim=True)])
def test_only_a_device_s_collectives_may_hang_unseen(ranks):
    model, seen = Net(), {}
    model.register_forward_hook(lambda *_: seen.update(forward=Status.now(0).may_wait))
    trainer = create_supervised_trainer(model, sgd(model), nn.CrossEntropyLoss())
    trainer.add_event_handler(Events.COMPLETED, lambda: seen.update(handler=Status.now(0).may_wait))
    trainer.run(loader_of(*ragged_data(8)))
    assert seen == {"forward": ranks.layout.sim, "handler": False}


@pytest.mark.slow
@pytest.mark.parametrize("config", ["fsdp", "cpu"])
def test_ranks_whose_launcher_is_killed_save_and_end_and_the_restart_resumes(tmp_path, config):
    command = launch_command(config, "tests/scripts/endless_run.py", tmp_path, ranks=None if config == "cpu" else 2)
    first = Job(command)
    wait_for("training", first.output)
    ranks = first.process.children(recursive=True)
    first.process.kill()
    try:
        trainer = toy_trainer()
        Checkpoint(tmp_path, prefer_script=True).attach(trainer)
        first.process.wait()
        assert trainer.run(toy_batches([1], [2]), max_epochs=1).iteration >= 3
        assert not psutil.wait_procs(ranks, 20)[1] or {rank.status() for rank in ranks} == {psutil.STATUS_ZOMBIE}
    finally:
        for rank in ranks:
            with suppress(psutil.NoSuchProcess):
                rank.kill()
    assert "run the same command to go on" in first.output()
