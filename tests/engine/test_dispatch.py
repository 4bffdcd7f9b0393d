"""Handlers on some ranks only, handles, and Ignite's events."""

from types import SimpleNamespace

import pytest

from disttrain import ConfigurationError, Engine, Events, RankMismatchError, create_supervised_evaluator
from tests.layouts import DDP, FSDP, ZERO2, ZERO3
from tests.ranks import on_ranks
from tests.support import record, toy_batches, toy_trainer

IN_AN_UPDATE = [event for event in list(Events)[2:11] if event is not Events.STEP_SKIPPED]


@on_ranks([DDP, FSDP, ZERO2])
def test_handlers_on_rank_0_that_only_look_like_collectives_run(ranks):
    trainer, logged = toy_trainer(gradient_accumulation_steps=2), []
    wandb = SimpleNamespace(run=SimpleNamespace(log=logged.append))
    own = SimpleNamespace(weights=SimpleNamespace(norms=list), full_state_dict=dict)
    if ranks.rank == 0:
        for event in IN_AN_UPDATE:
            trainer.add_event_handler(event, lambda: wandb.run.log(trainer.state.iteration))
            trainer.add_event_handler(event(every=2), lambda: (own.weights.norms(), own.full_state_dict()))
    # The second update has one batch, and three fillers.
    trainer.run(toy_batches([1], [1], [1], [1], [3]))
    assert logged == ([1] * 11 + [2] * 8 if ranks.rank == 0 else [])
    assert trainer.weights.full("w").item() == pytest.approx(-4)


@on_ranks([DDP, FSDP, ZERO2, ZERO3], action=["evaluate", "view"])
def test_an_evaluation_or_a_view_on_one_rank_is_an_error_at_every_event(ranks, action):
    def alone(engine):
        evaluator.run(toy_batches([1])) if action == "evaluate" else engine.weights.full("w")

    for event in [*IN_AN_UPDATE, Events.STARTED, Events.EPOCH_STARTED, Events.EPOCH_COMPLETED, Events.COMPLETED]:
        trainer = toy_trainer(max_grad_norm=1)
        evaluator = create_supervised_evaluator(trainer.model)
        if ranks.rank == 0:
            trainer.add_event_handler(event, alone)
        with pytest.raises(RankMismatchError, match=r"rank 0: (start a run of Evaluator|gather w).* on every rank"):
            trainer.run(toy_batches([1]))


def test_a_handle_removes_only_what_it_attached():
    engine, seen = Engine(lambda engine, batch: batch), []

    def note(label):
        seen.append((label, engine.state.iteration))

    first = engine.add_event_handler(Events.ITERATION_COMPLETED | Events.STARTED, note, "first")
    engine.add_event_handler(Events.ITERATION_COMPLETED(every=2), note, "second")
    twins = [engine.add_event_handler(Events.COMPLETED, note, "twin") for _ in range(2)]
    for handle in (first, first, twins[0], twins[0]):
        handle.remove()
    engine.run(range(2))
    assert seen == [("second", 2), ("twin", 2)]
    engine.remove_event_handler(note, Events.COMPLETED | Events.ITERATION_COMPLETED)
    twins[1].remove()
    assert not engine.has_event_handler(note)


@pytest.mark.parametrize(
    "event",
    [
        lambda events: events.EPOCH_COMPLETED,
        lambda events: events.ITERATION_COMPLETED(every=4),
        lambda events: events.ITERATION_STARTED(once=[2, 7]),
        lambda events: events.ITERATION_COMPLETED(every=2, after=2, before=7),
        lambda events: events.EPOCH_STARTED(event_filter=lambda engine, event: event == 2),
        lambda events: events.STARTED | events.EPOCH_COMPLETED(every=2) | events.COMPLETED,
    ],
)
def test_ignite_s_events_fire_as_in_ignite(event):
    import ignite.engine

    ours, theirs = Engine(lambda engine, batch: batch), ignite.engine.Engine(lambda engine, batch: batch)
    seen = [record(engine, "iteration", event=event(ignite.engine.Events)) for engine in (ours, theirs)]
    for engine in (ours, theirs):
        engine.run(range(3), max_epochs=3)
    assert seen[0] == seen[1] != []


def test_ignite_s_events_join_ours_and_the_rest_is_told():
    import ignite.engine
    import ignite.metrics

    class Custom(ignite.engine.EventEnum):
        BACKWARD_COMPLETED = "backward_completed"

    engine, theirs = Engine(lambda engine, batch: batch), ignite.engine.Events
    seen = record(engine, "iteration", event=Events.STARTED | theirs.ITERATION_COMPLETED(every=2))
    engine.run(range(3))
    assert seen == [0, 2]
    refused = {
        "GET_BATCH_STARTED": lambda: engine.on(theirs.STARTED | theirs.GET_BATCH_STARTED)(print),
        "GET_BATCH_COMPLETED. Use ITERATION_STARTED": lambda: engine.on(theirs.GET_BATCH_COMPLETED(every=2))(print),
        "subclass disttrain.EventEnum": lambda: engine.fire_event(Custom.BACKWARD_COMPLETED),
        "Accuracy cannot attach itself": lambda: ignite.metrics.Accuracy().attach(engine, "accuracy"),
    }
    for message, action in refused.items():
        with pytest.raises(ConfigurationError, match=message):
            action()
