"""Trains until it is stopped, saving in the folder that it is given."""

import sys
import time

from disttrain import Events
from disttrain.handlers import Checkpoint
from tests.support import toy_batches, toy_trainer

trainer = toy_trainer()
Checkpoint(sys.argv[1]).attach(trainer, Events.COMPLETED)
trainer.add_event_handler(Events.ITERATION_COMPLETED(once=3), lambda: print("training"))


@trainer.on(Events.INTERRUPT)
def take_as_long_as_a_real_save():
    print("stopping")
    time.sleep(2)


trainer.run(toy_batches([1], [2]), max_epochs=10**9)
