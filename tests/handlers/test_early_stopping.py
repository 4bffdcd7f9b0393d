import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from disttrain import ConfigurationError, Engine, Events, create_supervised_evaluator
from disttrain.handlers import Checkpoint, EarlyStopping
from tests.layouts import MAIN
from tests.ranks import on_ranks
from tests.support import record, toy_batches, toy_trainer


def updates_until_stopped(scores, patience, **options):
    engine = Engine(lambda engine, batch: None)
    stopper = EarlyStopping(patience, lambda engine: scores[engine.state.iteration - 1], engine, **options)
    stopper.attach(engine, Events.ITERATION_COMPLETED)
    return engine.run(list(range(len(scores)))).iteration


@given(
    st.lists(st.integers(1, 12).map(float), min_size=1, max_size=12),
    st.integers(1, 3),
    st.fixed_dictionaries(
        {
            "threshold": st.sampled_from([0.0, 0.25, 2.0]),
            "cumulative": st.booleans(),
            "threshold_mode": st.sampled_from(["abs", "rel"]),
            "mode": st.sampled_from(["min", "max"]),
        }
    ),
)
def test_it_stops_when_ignites_does(scores, patience, options):
    import ignite.engine
    import ignite.handlers

    peer = ignite.engine.Engine(lambda engine, batch: batch)
    stopper = ignite.handlers.EarlyStopping(patience, lambda engine: engine.state.output, peer, **options)
    peer.add_event_handler(ignite.engine.Events.ITERATION_COMPLETED, stopper)
    assert updates_until_stopped(scores, patience, **options) == peer.run(scores).iteration


@pytest.mark.parametrize(
    ("scores", "options", "expected"),
    [
        ([1, math.nan, math.nan, 5], {}, 3),
        ([math.nan, 1, 2, 3], {}, 4),
        ([-math.inf, 1, 2, 3], {"threshold": 0.1, "threshold_mode": "rel"}, 4),
        ([-10, -10.5, -9.5, 0], {"threshold": 0.1, "threshold_mode": "rel"}, 3),
        ([0, 1, 2, 3, 4], {"min_delta": 1.5}, 3),
        ([0, 1, 2, 3, 4], {"min_delta": 1.5, "cumulative_delta": True}, 5),
    ],
)
def test_unusual_scores_and_ignites_earlier_names(scores, options, expected):
    assert updates_until_stopped(scores, 2, **options) == expected


@on_ranks(MAIN)
def test_its_count_survives_a_resume_and_a_stopped_run_stays_stopped(ranks):
    scores = [1, 5, 4, 3, 2, 9, 9]

    def train(max_epochs, patience=3):
        trainer = toy_trainer()
        evaluator = create_supervised_evaluator(trainer.model)
        Checkpoint(ranks.tmp).attach(trainer, Events.EPOCH_COMPLETED)
        trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run(toy_batches([1])))
        stopper = EarlyStopping(patience, lambda _: scores[trainer.state.epoch - 1], trainer)
        evaluator.add_event_handler(Events.COMPLETED, stopper)
        epochs = record(trainer, "epoch")
        trainer.run(toy_batches([1]), max_epochs=max_epochs)
        return epochs

    assert [train(4), train(7), train(7), train(7, patience=4)] == [[1, 2, 3, 4], [5], [], [6, 7]]


def test_a_new_run_starts_a_new_count():
    engine = Engine(lambda engine, batch: batch)
    EarlyStopping(2, lambda engine: engine.state.output, engine).attach(engine, Events.ITERATION_COMPLETED)
    assert [engine.run(scores).iteration for scores in ([9, 8], [1, 2, 3])] == [2, 3]


@pytest.mark.parametrize(
    "mistake",
    [
        {"patience": 0},
        {"score_function": "loss"},
        {"score_function": lambda engine: None},
        {"trainer": None},
        {"threshold": -1},
        {"threshold_mode": "percent"},
        {"mode": "lowest"},
    ],
)
def test_mistakes_are_named(mistake):
    engine = Engine(lambda engine, batch: None)
    with pytest.raises(ConfigurationError, match=next(iter(mistake))):
        EarlyStopping(**{"patience": 1, "score_function": id, "trainer": engine} | mistake).attach(engine)
        engine.run([0])
