"""The run of tests/resuming.py as a process that can be signalled, killed or made to fail.

python -m tests.stoppable FOLDER '{"pause_at": 4}'
"""

import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

import torch

from disttrain import Events
from disttrain.checkpoint.saving import Saver
from disttrain.handlers import TensorboardLogger, TimeLimit
from disttrain.runtime import comm
from tests.resuming import Augmented, Outcome, Run

FILE_CALLS = {"open", "fsync", "mkdir", "rename", "unlink", "rmdir"}


def train(folder, *, pause_at=None, die_at=None, time_limit_at=None, fail=None, kill=None, log=False, **options):
    torch.set_num_threads(1)
    folder = Path(folder)
    run = Run(folder / "checkpoints", **options)
    trainer, rank = run.trainer, comm.world.rank
    if log:
        TensorboardLogger(folder / "logs").watch(trainer, norms_every=None, histograms_every=None)
    if pause_at:
        # In the middle of an update, and only the signal leads on.
        trainer.add_event_handler(Events.GRADIENTS_COMPUTED(once=pause_at), _pause, folder)
    if die_at and rank == 1 and os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0":
        trainer.add_event_handler(Events.GRADIENTS_COMPUTED(once=die_at), _die)
    if time_limit_at and rank == comm.world.size - 1:
        TimeLimit(1e-3).attach(trainer, Events.ITERATION_COMPLETED(after=time_limit_at - 1))
    if fail:
        _plant_failure(run, fail, folder)
    counter = _Killer(*kill) if kill and rank == comm.world.size - 1 - kill[2] else None
    outcome = run.finish()
    if counter:
        print(f"counted {counter.calls} calls", flush=True)
    if rank == 0:
        torch.save(vars(outcome), folder / "outcome.pt")


def outcome_in(folder):
    return Outcome(**torch.load(folder / "outcome.pt"))


def _pause(engine, folder):
    (folder / f"pid-{comm.world.rank}").write_text(str(os.getpid()))
    comm.meet("pause")
    comm.announce("paused")
    while not any(comm.gather_objects("wait for a signal", engine._stop)):
        time.sleep(0.05)


def _die():
    os.kill(os.getpid(), signal.SIGKILL)


class _Killer:
    """Sends this process a real SIGKILL just before its n-th call of a built-in, or of one that touches files."""

    def __init__(self, kind, number, _ranks_before_the_last):
        self.kind, self.number, self.calls, self.saving = kind, number, 0, 0
        threading.setprofile(self.watch)
        sys.setprofile(self.watch)

    def watch(self, frame, event, argument):
        if frame.f_code is Saver._write.__code__ and event in ("call", "return"):
            self.saving += 1 if event == "call" else -1
        if event == "c_call" and (self.kind == "any" or (self.saving and argument.__name__ in FILE_CALLS)):
            self.calls += 1
            if self.calls == self.number:
                print(f"killed {'inside' if self.saving else 'outside'} a save", flush=True)
                _die()


class PlantedError(Exception):
    pass


def _plant_failure(run, place, folder):
    """The last rank fails in update 5 or just before."""
    trainer, is_last = run.trainer, comm.world.rank == comm.world.size - 1

    def fail(*_):
        if is_last and trainer.state.iteration >= 4:
            (folder / "failed").touch()
            raise PlantedError(place)

    if place == "data":
        load = Augmented.__getitem__
        Augmented.__getitem__ = lambda self, index: fail() or load(self, index)
    elif place == "model":
        run.model.blocks[1].register_forward_hook(fail)
    elif place == "state_dict":
        run.losses.state_dict = lambda: fail() or {"seen": []}
    elif place == "averaged weights":

        @trainer.on(Events.ITERATION_COMPLETED(once=4))
        def evaluate():
            with run.ema.applied():
                fail()
                trainer.weights.total_norm()

    else:
        trainer.add_event_handler(Events.ITERATION_COMPLETED(once=4), fail)
    if place == "handler, others busy":
        trainer.add_event_handler(Events.ITERATION_COMPLETED(once=4), lambda: time.sleep(600))


if __name__ == "__main__":
    train(sys.argv[1], **json.loads(sys.argv[2]))
