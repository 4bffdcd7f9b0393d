"""Trains exactly, then logs to a machine's own folder, and saves to and resumes from a shared one.

Usage: two_machines_run.py EXPECTED_CLASS_NAME LOCAL_FOLDER SHARED_FOLDER
"""

import os
import socket
import sys
from pathlib import Path

from disttrain.handlers import Checkpoint, TensorboardLogger
from tests.scripts.exact_run import train_exactly
from tests.support import toy_batches, toy_trainer, weights_of

wrapper, local, shared = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
assert socket.gethostbyname(socket.gethostname()) == "127.0.1.1"
train_exactly(wrapper)
print(f"gloo listens on {os.environ['GLOO_SOCKET_IFNAME']}")
data = toy_batches([1], [2], [3], [4])


def train(epochs):
    trainer = toy_trainer()
    Checkpoint(shared, background=True).attach(trainer)
    with TensorboardLogger(local / "logs") as logger:
        logger.watch(trainer)
        trainer.run(data, max_epochs=epochs)
    return trainer


train(1)
resumed, unbroken = train(2), toy_trainer()
unbroken.run(data, max_epochs=2)
assert all(value.equal(weights_of(unbroken)[name]) for name, value in weights_of(resumed).items())
