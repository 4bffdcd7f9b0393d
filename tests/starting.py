"""Forked ranks that start their own process group, from the variables and the store that a launcher gives them."""

import os
import socket

import torch.distributed as dist

from tests.forking import Forked


class Launcher:
    """Its store lasts over several attempts, as torchrun's does."""

    def __init__(self):
        listener = socket.create_server(("127.0.0.1", 0))
        self._port = listener.getsockname()[1]
        self._store = dist.TCPStore("127.0.0.1", self._port, is_master=True, master_listen_fd=listener.detach())
        self._attempt = 0

    def start(self, function, *args, config="ddp", ranks=2, **variables):
        """A `Forked` for each rank. A list as a variable gives each rank its own value."""
        shared = {
            **{"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": self._port, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks},
            **{"TORCHELASTIC_USE_AGENT_STORE": True, "TORCHELASTIC_RESTART_COUNT": self._attempt},
        }
        self._attempt += 1
        jobs = []
        for rank in range(ranks):
            own = {name: value[rank] if isinstance(value, list) else value for name, value in variables.items()}
            environment = own if config == "cpu" else shared | {"RANK": rank, "LOCAL_RANK": rank} | own
            jobs.append(Forked(_with_variables, environment, function, args, config=config))
        return jobs

    def run(self, function, *args, timeout=120, **settings):
        """Run `function(*args)`, which must succeed, on each rank, and return each one's output."""
        jobs = self.start(function, *args, **settings)
        try:
            for job in jobs:
                assert job.wait(timeout) == [0], job.output
            return [job.output for job in jobs]
        finally:
            for job in jobs:
                job.kill()


def launch(function, *args, **settings):
    return Launcher().run(function, *args, **settings)


def _with_variables(variables, function, args):
    os.environ.update({name: str(value) for name, value in variables.items()})
    function(*args)
