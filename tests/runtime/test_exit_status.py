"""A rank ends with its script's own status, whatever gloo's threads are still doing.

The thread that ran a collective frees its tensors afterwards, and needs the GIL for that. If the interpreter has
begun to end by then, the process aborts. A busy machine makes the thread that late now and then; these tests always do.
"""

import atexit
import ctypes
import signal
import sys
import threading
import time
import weakref

import psutil
import pytest
import torch
import torch.distributed as dist

from disttrain import Events
from disttrain.handlers import Checkpoint
from disttrain.runtime import comm
from tests import exits
from tests.forking import Forked
from tests.support import toy_batches, toy_trainer

LATE_SECONDS = 1.5


def make_a_worker_late(group):
    """On rank 0, return while a thread of `group` is in the middle of freeing a tensor."""
    freeing, tensor = threading.Event(), torch.ones(1)
    if dist.get_rank() == 0:
        weakref.finalize(tensor, _take_long, freeing).atexit = False
        dist.all_reduce(tensor, group=group, async_op=True)
        del tensor
        # The collective ends only after this, so its thread holds the last reference.
        dist.send(torch.ones(1), 1)
        assert freeing.wait(60)
    else:
        dist.recv(torch.ones(1), 0)
        dist.all_reduce(tensor, group=group)


def _take_long(freeing):
    assert threading.current_thread() is not threading.main_thread()
    freeing.set()
    end = time.monotonic() + LATE_SECONDS
    while time.monotonic() < end:
        time.sleep(0.001)
    print("the tensor is freed", flush=True)


def as_a_script(function, *args):
    """End as the interpreter does. A forked process would leave by `os._exit`, which skips what is tested here."""
    if sys.version_info >= (3, 12, 4):
        atexit.register(weakref.finalize._exitfunc)  # There multiprocessing drops the hooks that a child inherits.
    status = 0
    try:
        function(*args)
    except SystemExit as exit:
        status = exit.code
    except Exception:
        sys.excepthook(*sys.exc_info())
        status = 1
    ctypes.pythonapi.Py_Exit(status)


# A script's globals keep the wrapped model alive to the end, and with it the groups.
alive = []


def train_and_end(folder, which, ending):
    trainer = toy_trainer(2)
    Checkpoint(folder, background=True).attach(trainer, Events.COMPLETED)
    trainer.run(toy_batches([[1, 2]], [[3, 4]]))
    group = comm.world.group if which == "ours" else dist.new_group() if which == "the script's" else dist.group.WORLD
    alive.extend([trainer, group])
    make_a_worker_late(group)
    if ending == "destroy":
        dist.destroy_process_group()
    elif ending == "end_training":
        trainer.accelerator.end_training()
    elif ending == "sys.exit":
        sys.exit(7)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "group", "ending", "status"),
    [
        ("fsdp", "ours", "return", 0),
        ("fsdp", "default", "destroy", 0),
        ("ddp", "the script's", "sys.exit", 7),
        pytest.param("ddp", "ours", "end_training", 0, marks=pytest.mark.slow),
        pytest.param("fsdp1", "default", "end_training", 0, marks=pytest.mark.slow),
        pytest.param("deepspeed_zero2", "default", "return", 0, marks=pytest.mark.slow),
        pytest.param("deepspeed_zero3", "ours", "destroy", 0, marks=pytest.mark.slow),
    ],
)
def test_a_late_gloo_thread_does_not_abort_a_finished_run(tmp_path, config, group, ending, status):
    job = Forked(as_a_script, train_and_end, tmp_path, group, ending, config=config, ranks=2)
    assert job.wait() == [status, status], job.output
    assert "the tensor is freed" in job.output and "Traceback" not in job.output, job.output


def leave_early(how):
    trainer = toy_trainer(2)
    alive.append(trainer)

    @trainer.on(Events.GRADIENTS_COMPUTED(once=2))
    def leave():
        if comm.world.rank == 0:
            return
        # A collective that no other rank joins keeps one of gloo's threads blocked to the end.
        dist.all_reduce(torch.ones(1), group=alive[-1], async_op=True)
        if how == "sys.exit":
            sys.exit(3)
        if how == "exception":
            raise ValueError("planted")
        signal.raise_signal(signal.SIGTERM if how == "SIGTERM" else signal.SIGKILL)

    alive.append(dist.new_group())
    trainer.run(toy_batches([[1, 2]], [[3, 4]]), max_epochs=5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "how", "statuses"),
    [
        ("fsdp", "sys.exit", [1, 3]),
        ("ddp", "exception", [1, 1]),
        pytest.param("deepspeed_zero2", "sys.exit", [1, 3], marks=pytest.mark.slow),
        pytest.param("fsdp", "SIGTERM", [143, 143], marks=pytest.mark.slow),
        pytest.param("fsdp", "SIGKILL", [1, -9], marks=pytest.mark.slow),
    ],
)
def test_no_rank_hangs_or_aborts_when_one_leaves_early(config, how, statuses):
    job = Forked(as_a_script, leave_early, how, config=config, ranks=2)
    assert job.wait() == statuses, job.output


def outlive_the_other_rank(pids):
    alive.append(toy_trainer())
    dist.all_gather_object(pids, psutil.Process().pid)
    if comm.world.rank == 0:
        assert not psutil.wait_procs([psutil.Process(pids[1])], timeout=60)[1]


@pytest.mark.slow
def test_a_finished_rank_does_not_wait_for_one_that_still_works():
    Forked(as_a_script, outlive_the_other_rank, [None, None], config="ddp", ranks=2).succeed()


@pytest.mark.slow
def test_the_starter_script_exits_with_0_in_a_real_launch(tmp_path):
    assert exits.main(["--launches", "1", "--log", str(tmp_path / "log")]) == 0
    assert (tmp_path / "log").read_text().startswith("1 fsdp ok")
