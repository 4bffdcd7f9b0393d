"""Starts the script again and again, plants the faults, and compares the end with an unbroken run."""

import os
import random
import resource
import signal
import time
from collections import Counter
from dataclasses import dataclass, field

import psutil
import pytest
import torch

from disttrain.checkpoint import load_weights
from disttrain.checkpoint.folder import folder_at
from disttrain.checkpoint.reading import damage_of
from disttrain.handlers import Checkpoint
from tests.event_logs import Log
from tests.resuming import Tied
from tests.soak import script
from tests.starting import Launcher
from tests.support import update_error

FSDP = ("fsdp", 2, "FSDPModule")
LAYOUTS = [
    FSDP,
    ("cpu", 1, "Tied"),
    ("ddp", 2, "DistributedDataParallel"),
    ("fsdp", 3, "FSDPModule"),
    ("fsdp1", 2, "FullyShardedDataParallel"),
    ("deepspeed_zero2", 2, "DeepSpeedEngine"),
    ("deepspeed_zero3", 2, "DeepSpeedEngine"),
]
# Each deal of the faults holds these.
DECK = ["kill"] * 3 + ["kill at the start", "SIGTERM", "stopped rank", "full disk", "damaged checkpoint"]
DECK += ["store down", "store down", "kill while the store is down"]
# The seconds within which all ranks must have ended.
LIMITS = {"stopped rank": script.TIMEOUT_SECONDS + 10}
OTHER_LIMIT = 20
_UPDATES_PER_FAULT, _SLACK = 2, 5


@dataclass
class Result:
    faults: Counter = field(default_factory=Counter)
    longest: dict = field(default_factory=dict)
    starts: int = 0
    updates: int = 0
    error: float = 0.0


class Soak:
    def __init__(self, folder, server, faults, seed, changes_layout):
        self._folder, self._server, self._faults, self._changes_layout = (
            folder / "broken",
            server,
            faults,
            changes_layout,
        )
        self._random, self._url = random.Random(seed), server.new_bucket()
        self._epochs = (faults * _UPDATES_PER_FAULT + 4 * _SLACK) // script.UPDATES_PER_EPOCH + 1
        self._layout, self._jobs, self._result = FSDP, [], Result()

    def run(self):
        unbroken = self._folder.with_name("unbroken")
        for folder in (unbroken, self._folder):
            folder.mkdir(parents=True)
        self._finish(unbroken, f"{self._url}/unbroken")
        deals = (self._random.sample(DECK, len(DECK)) for _ in range(self._faults))
        try:
            for number, fault in zip(range(self._faults), (fault for deal in deals for fault in deal), strict=False):
                self._plant(fault, 2 + number * _UPDATES_PER_FAULT)
                self._result.faults[fault] += 1
            self._finish(self._folder, self._url)
        finally:
            self._server.watcher = None
            for job in self._jobs:
                job.kill()
        self._compare(unbroken)
        return self._result

    def _start(self, folder, url):
        config, ranks, wrapper = self._layout
        # Dropout's masks are the same only on the same layout.
        arguments = folder, self._server.port, url, self._epochs, 0.0 if self._changes_layout else 0.2, wrapper
        script.write_number(folder / "reached", 0)
        self._launcher = Launcher()
        self._jobs = self._launcher.start(script.train, *arguments, config=config, ranks=ranks)

    def _restart(self, fault):
        if self._changes_layout:
            fitting = [layout for layout in LAYOUTS if layout[1] > 1 or fault != "stopped rank"]
            before, self._layout = self._layout, self._random.choice(fitting)
            self._result.faults["other layout"] += before != self._layout and self._result.starts > 0
        self._result.starts += 1
        self._start(self._folder, self._url)

    def _finish(self, folder, url):
        script.write_number(folder / "limit", 10**9)
        if not self._jobs:
            self._start(folder, url)
        assert {status for job in self._jobs for status in job.wait(1800)} == {0}, self._output()
        self._jobs = []

    def _output(self):
        return "\n".join(job.output[-4000:] for job in self._jobs)

    def _wait_for(self, update):
        """Returns the update that the run has reached."""
        deadline = time.monotonic() + 180
        while (reached := script.read_number(self._folder / "reached")) < update:
            assert all(job.processes[0].is_alive() for job in self._jobs), self._output()
            assert time.monotonic() < deadline, self._output()
            time.sleep(0.005)
        return reached

    def _plant(self, fault, update):
        # What a fault draws must not depend on how the last one happened to fall.
        draw = random.Random(self._random.random())
        script.write_number(self._folder / "limit", update)
        if self._jobs and (fault == "kill at the start" or (fault == "stopped rank" and len(self._jobs) == 1)):
            self._end("SIGTERM", lambda: self._signal(draw, signal.SIGTERM))
        if not self._jobs:
            self._restart(fault)
        if fault == "kill at the start":
            self._wait_until_it_has_a_trainer()
            time.sleep(draw.uniform(0, 0.3))
            self._end(fault, lambda: self._signal(draw, signal.SIGKILL))
            return
        reached = self._wait_for(update)
        script.write_number(self._folder / "limit", reached + _SLACK)
        time.sleep(draw.uniform(0, 0.4) if fault != "full disk" and "store" not in fault else 0)
        if "store" in fault:
            self._server.watcher = lambda *_: True
            self._wait_for(reached + _SLACK + 1)
            if fault != "store down":
                self._end(fault, lambda: self._signal(draw, signal.SIGKILL), then=self._end_the_outage)
            self._end_the_outage()
        elif fault == "full disk":
            self._end(fault, lambda: self._fill_the_disk(draw))
        else:
            number = {"SIGTERM": signal.SIGTERM, "stopped rank": signal.SIGSTOP}.get(fault, signal.SIGKILL)
            self._end(fault, lambda: self._signal(draw, number))
            if fault == "damaged checkpoint":
                self._damage(draw, update)

    def _end_the_outage(self):
        self._server.watcher = None

    def _wait_until_it_has_a_trainer(self):
        deadline = time.monotonic() + 180
        while "global batch" not in self._jobs[0].output:
            assert time.monotonic() < deadline, self._output()
            time.sleep(0.005)

    def _signal(self, draw, number):
        os.kill(draw.choice(self._jobs).processes[0].pid, number)

    def _fill_the_disk(self, draw):
        # Under DDP only rank 0 writes.
        victim = self._jobs[0] if self._layout[0] == "ddp" else draw.choice(self._jobs)
        psutil.Process(victim.processes[0].pid).rlimit(resource.RLIMIT_FSIZE, (3000, 3000))
        script.write_number(self._folder / "limit", script.read_number(self._folder / "reached") + _SLACK)

    def _end(self, fault, plant, then=lambda: None):
        """No launcher helps: all ranks must end by themselves, and none as if the run were finished."""
        began = time.monotonic()
        plant()
        then()
        statuses = [job.wait(120)[0] for job in self._jobs]
        seconds = time.monotonic() - began
        assert 0 not in statuses and (fault != "SIGTERM" or set(statuses) == {143}), (fault, statuses, self._output())
        assert seconds < LIMITS.get(fault, OTHER_LIMIT), (fault, seconds, self._output())
        self._result.longest[fault] = max(self._result.longest.get(fault, 0), seconds)
        self._jobs = []

    def _damage(self, draw, update):
        """Of the newest, once another one is sound."""
        folder = folder_at(self._folder / "newest")
        while len(sound := [path for path in folder.checkpoints() if not damage_of(path)]) < 2:
            script.write_number(self._folder / "limit", update := update + 1)
            self._restart("SIGTERM")
            self._wait_for(update)
            self._end("SIGTERM", lambda: self._signal(draw, signal.SIGTERM))
        path = draw.choice(sorted(sound[-1].iterdir()))
        data, place = path.read_bytes(), draw.randrange(path.stat().st_size)
        flipped = data[:place] + bytes([data[place] ^ 1 << draw.randrange(8)]) + data[place + 1 :]
        if (damaged := draw.choice([flipped, data[:place], None])) is None:
            path.unlink()
        else:
            path.write_bytes(damaged)

    def _logs_of(self, url, folder):
        (folder / "logs").mkdir()
        for key in self._server.keys(f"{url}/logs"):
            if key.startswith("events"):
                (folder / "logs" / key).write_bytes(self._server.client.cat_file(f"{url}/logs/{key}"))
        return Log(folder / "logs").scalars

    def _compare(self, unbroken):
        result, tolerance = self._result, 1e-4 if self._changes_layout else 0
        runs = [(self._folder, self._url), (unbroken, f"{self._url}/unbroken")]
        start = dict(Tied().named_parameters())
        weights, expected = (torch.load(folder / "weights.pt") for folder, _ in runs)
        result.error = update_error(start, weights, expected)
        assert result.error <= tolerance, result.error
        best, models = [Checkpoint(f"{url}/best").best_checkpoint for _, url in runs], [Tied(), Tied()]
        assert best[0].name == best[1].name, best
        for model, path in zip(models, best, strict=True):
            load_weights(model, path)
        assert update_error(start, *(dict(model.named_parameters()) for model in models)) <= tolerance
        logs, expected = (self._logs_of(url, folder) for folder, url in runs)
        result.updates = self._epochs * script.UPDATES_PER_EPOCH
        assert list(logs["train/loss"]) == list(range(1, result.updates + 1))
        for tag in ("train/loss", "train/grad_norm", "lr/group_0", "validation/loss"):
            assert logs[tag] == pytest.approx(expected[tag], rel=tolerance, abs=0), tag
        # What the kills have left is gone.
        assert len({key.partition("/")[0] for key in self._server.keys(f"{self._url}/best")}) == 2
        assert not list((self._folder / "newest").glob("*.partial"))
