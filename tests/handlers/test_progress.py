"""The progress bar, with and without a terminal."""

import io
import math
import re
import time

from disttrain import Events, create_supervised_evaluator
from disttrain.handlers import ProgressBar
from tests.layouts import CPU, MAIN
from tests.ranks import on_ranks
from tests.support import toy_batches, toy_trainer


class Terminal(io.StringIO):
    def isatty(self):
        return True


def progress_lines(ranks):
    return [line for line in ranks.stdout.getvalue().split("\n") if line.startswith("epoch")]


@on_ranks(MAIN)
def test_without_a_terminal_rank_0_prints_plain_lines(ranks):
    trainer = toy_trainer()
    ProgressBar().attach(trainer)  # Replaced by the next.
    ProgressBar(line_seconds=1000).attach(trainer, state_attributes=["samples"])
    trainer.run(toy_batches(*[[2]] * 2 * ranks.size), max_epochs=2)
    lines = [re.sub(r"[\d.]+ samples/s, \d\d:\d\d", "SPEED", line) for line in progress_lines(ranks)]
    expected = [
        f"epoch 1/2, update 1/4: loss 0, grad norm 2, lr 1, samples {ranks.size}, SPEED left",
        f"epoch 2/2, update 4/4: loss -12, grad norm 2, lr 1, samples {ranks.size}, SPEED left",
    ]
    assert lines == (expected if ranks.rank == 0 else [])
    assert "\r" not in ranks.stdout.getvalue()


@on_ranks([CPU])
def test_speed_and_time_left_count_only_this_runs_updates(ranks):
    trainer, now = toy_trainer(), [0.0]
    trainer.run(toy_batches([1, 1]), max_epochs=10)
    trainer.add_event_handler(Events.ITERATION_STARTED, lambda: now.append(now[-1] + 20))
    ProgressBar().attach(trainer)
    real, time.perf_counter = time.perf_counter, lambda: now[-1]
    try:
        trainer.run(toy_batches([1, 1]), max_epochs=14)
    finally:
        time.perf_counter = real
    ends = [line.split(", ", 4)[-1] for line in progress_lines(ranks)]
    assert ends == [f"0.1 samples/s, {left} left" for left in ("01:00", "00:40", "00:20", "00:00")]


@on_ranks([CPU])
def test_a_terminal_gets_one_bar_that_shows_skipped_updates(ranks):
    trainer, screen = toy_trainer(), Terminal()
    ProgressBar(file=screen, ncols=120, dynamic_ncols=False).attach(trainer)
    trainer.run(toy_batches([1], [math.nan], [3]))
    assert re.match(
        r"epoch 1/1 100%\|.*\| 3/3, loss -3, grad norm 3, lr 1, 1 skipped, ", screen.getvalue().split("\r")[-1]
    )
    assert screen.getvalue().count("\n") == 1 and not progress_lines(ranks)


@on_ranks([CPU])
def test_an_evaluation_of_unknown_length_shows_no_time_left(ranks):
    evaluator = create_supervised_evaluator(toy_trainer().model)
    ProgressBar().attach(evaluator)
    evaluator.run(iter(toy_batches([1], [2])))
    assert re.fullmatch(r"epoch 1/1, iteration 1: [\d.]+ samples/s", progress_lines(ranks)[0])
