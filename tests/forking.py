"""Real processes and real ranks without the cost of importing torch: they are forked from a server that has.

No launcher watches them, so a rank that ends did so by itself.
"""

import atexit
import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import torch.distributed as dist

from tests.launching import environment
from tests.third_party import VISION

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["tests.stoppable", "torch._dynamo", "disttrain.backends.fsdp.model", "deepspeed", "transformers", "s3fs"]
)

_FSDP = {"ACCELERATE_USE_FSDP": "true", "FSDP_AUTO_WRAP_POLICY": "TRANSFORMER_BASED_WRAP"}
_ZERO = {"ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_DEEPSPEED_ZERO3_INIT": "false"}
# What `accelerate launch` would set for the shipped configs.
_CONFIGS = {
    "cpu": {},
    "ddp": {},
    "fsdp": _FSDP | {"FSDP_VERSION": "2", "FSDP_RESHARD_AFTER_FORWARD": "true"},
    "fsdp1": _FSDP | {"FSDP_VERSION": "1"},
    **{f"deepspeed_zero{n}": _ZERO | {"ACCELERATE_DEEPSPEED_ZERO_STAGE": str(n)} for n in (1, 2, 3)},
}


class Forked:
    """Runs `function(*args, **kwargs)` on each rank. All output goes to one file."""

    def __init__(self, function, *args, config="cpu", ranks=1, **kwargs):
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name) / "output"
        self._log.touch()
        self.processes = [
            _CONTEXT.Process(target=_be_a_rank, args=(self._log, config, rank, ranks, function, args, kwargs))
            for rank in range(ranks)
        ]
        # A child inherits the path, but not the ops without which torchvision fails in any package that finds it.
        with patch.object(sys, "path", [folder for folder in sys.path if folder != VISION]):
            for process in self.processes:
                process.start()
        # Before multiprocessing's own exit hook, which would wait for the ranks of a failed test.
        atexit.register(self.kill)

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    def wait(self, timeout=120):
        """Each rank's exit status."""
        deadline = time.monotonic() + timeout
        for process in self.processes:
            process.join(max(0, deadline - time.monotonic()))
        statuses = [process.exitcode for process in self.processes]
        self.kill()
        assert None not in statuses, f"Still running after {timeout} s:\n{self.output}"
        return statuses

    def succeed(self):
        assert set(self.wait()) == {0}, self.output
        return self.output

    def kill(self):
        atexit.unregister(self.kill)
        for process in self.processes:
            process.kill()
            process.join()


def wait_for(text, read, timeout=180):
    deadline = time.monotonic() + timeout
    while text not in read():
        assert time.monotonic() < deadline, f"{text!r} never came:\n{read()}"
        time.sleep(0.05)


def _be_a_rank(log, config, rank, ranks, function, args, kwargs):
    os.setsid()
    multiprocessing.set_start_method(None, force=True)  # Loader workers start as in any script.
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.environ.update(environment(**_CONFIGS[config]))
    if ranks > 1:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
        dist.init_process_group("gloo", f"file://{log.with_name('store')}", rank=rank, world_size=ranks)
    try:
        function(*args, **kwargs)
    except KeyboardInterrupt:
        sys.exit(130)  # As a shell reports it.
    except Exception:
        sys.excepthook(*sys.exc_info())  # As the interpreter would; multiprocessing goes round it.
        sys.exit(1)
