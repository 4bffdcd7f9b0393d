"""`set_data`, `terminate_epoch`, `EXCEPTION_RAISED`, `state.times` and `state_dict`, also from one rank alone."""

import io
import time
import weakref
from contextlib import suppress

import ignite.engine as ignite
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

import disttrain
from disttrain import CheckpointError, ConfigurationError, Engine, Events, RankMismatchError, create_supervised_trainer
from disttrain.engine import controls
from disttrain.handlers import Checkpoint
from disttrain.metrics import Average
from disttrain.runtime import comm
from tests.forking import Forked
from tests.layouts import CPU, DDP, FSDP, MAIN, THREE_RANKS, ZERO3
from tests.ranks import on_ranks
from tests.resuming import assert_same_tensors
from tests.support import Net, loader_of, ragged_data, record, reference_run, sgd, update_error, warns, weights_of

LOSS = nn.CrossEntropyLoss()
FAMILIES = [*MAIN, ZERO3, *THREE_RANKS[:2], THREE_RANKS[4]]
SHARED = ("STARTED", "EPOCH_STARTED", "TERMINATE_SINGLE_EPOCH", "EPOCH_COMPLETED", "COMPLETED")


def history(library, script, **limits):
    """What a script sees of either library's engine."""
    seen = []
    engine = library.Engine(lambda engine, batch: seen.append(int(batch)))
    for name in SHARED:
        note = lambda engine, name=name, **_: seen.append((name, engine.state.epoch, engine.state.iteration))  # noqa: E731
        engine.add_event_handler(library.Events[name], note)
    script(engine, library.Events)
    engine.run(list(torch.arange(5)), **limits)
    return seen


def switches_within_an_epoch(engine, events):
    engine.add_event_handler(events.ITERATION_COMPLETED(once=7), lambda: engine.set_data(list(torch.arange(10, 15))))


def ends_epochs(engine, events):
    engine.add_event_handler(events.ITERATION_COMPLETED(once=2), lambda: engine.terminate_epoch())
    engine.add_event_handler(
        events.ITERATION_COMPLETED(once=9), lambda: engine.terminate_epoch(skip_epoch_completed=True)
    )


def goes_on_from_an_epoch(engine, events):
    engine.load_state_dict({"epoch": 1, "epoch_length": 5, "max_epochs": 3})


@pytest.mark.parametrize("script", [ends_epochs, goes_on_from_an_epoch])
def test_as_in_ignite(script):
    assert history(disttrain, script, max_epochs=3) == history(ignite, script, max_epochs=3)


def test_set_data_keeps_the_length_of_the_epoch_as_in_ignite():
    ours, theirs = (history(library, switches_within_an_epoch, max_epochs=2) for library in (disttrain, ignite))
    assert ours == theirs and ours[-5:-2] == [10, 11, 12]
    fixed = (
        history(library, switches_within_an_epoch, max_epochs=4, epoch_length=3) for library in (disttrain, ignite)
    )
    assert next(fixed) == next(fixed)


def trainer_of(model, **options):
    return create_supervised_trainer(model, sgd(model, momentum=0.5), LOSS, global_batch_size=12, seed=0, **options)


def check_windows(trainer, windows):
    expected = reference_run(Net(), lambda model: sgd(model, momentum=0.5), LOSS, windows)
    assert trainer.state.iteration == len(windows)
    assert update_error(Net().state_dict(), weights_of(trainer), expected[-1].weights) < 1e-5


def cut(data):
    return list(zip(data[0].split(12), data[1].split(12), strict=True))


FIRST, SECOND = ragged_data(45), ragged_data(17, seed=2)


class Stop(Exception):
    pass


def in_pieces(folder, attach, stops, event=Events.ITERATION_COMPLETED):
    """A script that is killed before each of the iterations in `stops`, and started again."""

    def stop():
        raise Stop

    for iteration in [*stops, 99]:
        trainer = trainer_of(Net())
        attach(trainer)
        Checkpoint(folder).attach(trainer, event)
        trainer.add_event_handler(Events.ITERATION_STARTED(once=iteration), stop)
        with suppress(Stop):
            trainer.run(loader_of(*FIRST), max_epochs=3)
    return trainer


@on_ranks(FAMILIES, stops=[[], [3, 4, 7]])
def test_the_last_rank_alone_ends_an_epoch(ranks, stops):
    def attach(trainer):
        if ranks.rank == ranks.size - 1:
            trainer.add_event_handler(Events.ITERATION_COMPLETED(once=[2, 6]), trainer.terminate_epoch)
        cuts.append(record(trainer, "iteration", event=Events.TERMINATE_SINGLE_EPOCH))

    cuts = []
    with warns():
        check_windows(in_pieces(ranks.tmp, attach, stops), cut(FIRST)[:2] + cut(FIRST) * 2)
    assert sorted({iteration for run in cuts for iteration in run}) == [2, 6]


@on_ranks(FAMILIES, stops=[[], [2, 3, 6, 7]])
def test_set_data_within_an_epoch_and_again_after_a_resume(ranks, stops):
    def attach(trainer):
        @trainer.on(Events.ITERATION_COMPLETED(once=1) | Events.STARTED)
        def switch():
            if trainer.state.iteration >= 1:
                trainer.set_data(loader_of(*SECOND))

    with warns():
        trainer = in_pieces(ranks.tmp, attach, stops)
    check_windows(trainer, cut(FIRST)[:1] + cut(SECOND) + cut(SECOND)[:1] + cut(SECOND) * 2)


@on_ranks([CPU, DDP], stops=[[], [3, 7]])
def test_other_data_for_each_epoch_resumes_from_an_epochs_end(ranks, stops):
    def attach(trainer):
        @trainer.on(Events.EPOCH_STARTED)
        def choose():
            trainer.set_data(loader_of(*(SECOND if trainer.state.epoch % 2 else FIRST)))

    with warns():
        trainer = in_pieces(ranks.tmp, attach, stops, Events.EPOCH_COMPLETED)
    check_windows(trainer, cut(SECOND) + cut(FIRST) + cut(SECOND))


def test_set_data_lets_go_of_the_earlier_data_and_follows_its_batch_size():
    trainer, iterators = trainer_of(Net()), []

    @trainer.on(Events.EPOCH_STARTED)
    def choose():
        iterators.append(weakref.ref(trainer.iterator))
        trainer.set_data(list(loader_of(*FIRST, batch_size=trainer.state.epoch + 1)))

    alive = []
    trainer.add_event_handler(Events.COMPLETED, lambda: alive.extend(iterator() is not None for iterator in iterators))
    with warns():
        trainer.run(loader_of(*FIRST, batch_size=12), max_epochs=3)
    check_windows(trainer, cut(FIRST) * 3)
    assert alive[1:] == [False, False]


def test_a_resume_that_forgets_set_data_stops(tmp_path):
    def attach(trainer):
        trainer.add_event_handler(Events.EPOCH_COMPLETED(once=1), lambda: trainer.set_data(loader_of(*SECOND)))

    with pytest.raises(CheckpointError, match=r"replaced its data with set_data after iteration 4.*handler of STARTED"):
        in_pieces(tmp_path, attach, [7], Events.EPOCH_COMPLETED)


@on_ranks([DDP, FSDP])
def test_set_data_on_one_rank_is_an_error_on_all(ranks):
    trainer = trainer_of(Net())
    if ranks.rank == 0:
        trainer.add_event_handler(Events.ITERATION_COMPLETED(once=2), lambda: trainer.set_data(loader_of(*SECOND)))
    with pytest.raises(RankMismatchError, match="rank 0: called it; rank 1: did not"):
        trainer.run(loader_of(*FIRST))
    with pytest.raises(ConfigurationError, match="during a run"):
        trainer.set_data([])


def test_a_schedule_follows_an_epoch_that_was_ended_early():
    trainer = trainer_of(Net(), lr_scheduler=lambda optimizer, total: lr_scheduler.LinearLR(optimizer, 1, 0, total))
    trainer.add_event_handler(Events.ITERATION_COMPLETED(once=1), trainer.terminate_epoch)
    rates = record(trainer, "learning_rates")
    trainer.run(loader_of(*FIRST), max_epochs=2)
    assert [rate for (rate,) in rates] == pytest.approx([0.5, 0.4, 0.3, 0.2, 0.1])


def shuffled(data):
    return DataLoader(list(zip(*data, strict=True)), 2, shuffle=True)


def cosine(optimizer, total):
    return lr_scheduler.CosineAnnealingLR(optimizer, total)


@on_ranks(MAIN, stop_after=[3, 4])
def test_the_first_rank_alone_saves_the_engine_and_the_last_alone_loads_it(ranks, stop_after):
    def build(model):
        return create_supervised_trainer(model, sgd(model), LOSS, global_batch_size=12, lr_scheduler=cosine, seed=3)

    unbroken, stopped = build(Net()), build(Net())
    unbroken.run(shuffled(FIRST), max_epochs=2)

    @stopped.on(Events.ITERATION_COMPLETED(once=stop_after))
    def save():
        if ranks.rank == 0:
            torch.save(stopped.state_dict(), ranks.tmp / "engine.pt")
        stopped.terminate()

    stopped.run(shuffled(FIRST), max_epochs=2)
    model = Net(seed=1)
    model.load_state_dict(weights_of(stopped))
    resumed = create_supervised_trainer(model, sgd(model), LOSS, global_batch_size=12, lr_scheduler=cosine, seed=9)
    if ranks.rank == ranks.size - 1:
        resumed.load_state_dict(torch.load(ranks.tmp / "engine.pt"))
        assert resumed.state.iteration == resumed.state_dict()["iteration"] == stop_after
    with warns():
        assert resumed.run(shuffled(FIRST)).iteration == 8
    assert_same_tensors(weights_of(resumed), weights_of(unbroken))


@on_ranks([CPU, DDP], limits=[{"max_epochs": 2}, {"max_epochs": 3, "epoch_length": 4}], is_sharded=[False, True])
def test_a_plain_engine_goes_on_in_a_stream(ranks, limits, is_sharded):
    class Stream:
        def __iter__(self):
            return iter(torch.arange(10)[:, None] + 100 * ranks.rank * is_sharded)

    def engine_of(seen):
        return Engine(lambda engine, batch: seen.append(batch.item()))

    data, expected, seen, stored = disttrain.sharded(Stream()) if is_sharded else Stream(), [], [], io.BytesIO()
    engine_of(expected).run(data, **limits)
    first = engine_of(seen)
    first.add_event_handler(Events.ITERATION_COMPLETED(once=7), first.terminate)
    first.run(data, **limits)
    torch.save(first.state_dict(), stored)
    second = engine_of(seen)
    second.load_state_dict(torch.load(io.BytesIO(stored.getvalue())))
    second.run(data)
    assert seen == expected


def test_ignites_states_within_an_epoch_and_between_epochs():
    seen = []
    engine = Engine(lambda engine, batch: seen.append(batch.item()) or 1.0)
    engine.run(list(torch.arange(3)))
    Average().attach(engine, "mean")
    engine.load_state_dict({"iteration": 4, "epoch_length": 3, "max_epochs": 2})
    with warns("'mean' has missed a part of this epoch"):
        engine.run(list(torch.arange(3)))
    engine.load_state_dict({"epoch": 2, "epoch_length": 2, "max_epochs": 3})
    engine.run(list(torch.arange(3)))
    assert seen == [0, 1, 2, 1, 2, 1, 2]


@on_ranks([CPU, DDP])
def test_bad_states_are_refused(ranks):
    engine = Engine(lambda engine, batch: None)
    for state, message in [([], "takes what state_dict"), ({"epoch": 1}, "epoch_length"), ({"max_epochs": 1}, "takes")]:
        with pytest.raises(ConfigurationError, match=message):
            engine.load_state_dict(state)
    if ranks.size > 1:
        engine.load_state_dict({"epoch": ranks.rank, "epoch_length": 2})
        with pytest.raises(RankMismatchError, match="loaded different states"):
            engine.run(list(torch.arange(4)))
    engine.add_event_handler(Events.STARTED, lambda: engine.load_state_dict({"epoch": 1, "epoch_length": 2}))
    with pytest.raises(ConfigurationError, match="under way"):
        engine.run(list(torch.arange(4)))


def test_times():
    engine, seen = Engine(lambda engine, batch: time.sleep(0.02)), []

    @engine.on(Events.EPOCH_STARTED | Events.EPOCH_COMPLETED)
    def look():
        seen.append(dict(engine.state.times))
        time.sleep(0.05)

    times = engine.run(list(torch.arange(2)), max_epochs=2).times
    assert seen[0] == {"EPOCH_COMPLETED": None, "COMPLETED": None} and seen[3]["COMPLETED"] is None
    assert seen[1]["EPOCH_COMPLETED"] >= 0.09 and seen[2]["EPOCH_COMPLETED"] >= seen[1]["EPOCH_COMPLETED"] + 0.05
    assert times[Events.COMPLETED.name] >= seen[2]["EPOCH_COMPLETED"] + times[Events.EPOCH_COMPLETED.name]


def failing_trainer(fails, event=Events.ITERATION_COMPLETED):
    trainer = trainer_of(Net())

    @trainer.on(event(once=2))
    def fail():
        if fails:
            raise Stop("no luck")

    return trainer


@on_ranks(MAIN, everywhere=[True, False])
def test_a_handler_ends_the_run_quietly_if_all_ranks_raised(ranks, everywhere):
    trainer, seen = failing_trainer(True), []
    if everywhere:
        trainer.add_event_handler(Events.EXCEPTION_RAISED, lambda error: seen.append(len(trainer.weights.norms())))
    if ranks.rank == 0:
        trainer.add_event_handler(ignite.Events.EXCEPTION_RAISED, lambda *given: seen.append(given), "more")
    assert trainer.run(loader_of(*FIRST)).iteration == 2
    if ranks.rank == 0:
        engine, error, more = seen.pop()
        assert (engine, str(error), more) == (trainer, "no luck", "more")
    assert seen == [10] * everywhere


@on_ranks([CPU, DDP])
def test_a_handler_that_raises_on_one_rank_ends_all(ranks):
    trainer = failing_trainer(True)

    @trainer.on(Events.EXCEPTION_RAISED)
    def pass_on(engine, error):
        if ranks.rank == 0:
            raise error

    with pytest.raises(Stop):
        trainer.run(loader_of(*FIRST))


def raises_on_rank_1(event, saves):
    controls.EXCEPTION_SECONDS = 0.5
    disttrain.create_accelerator()
    trainer = failing_trainer(comm.world.rank == 1, Events[event])

    @trainer.on(Events.EXCEPTION_RAISED)
    def swallow(error):
        print(f"rank {comm.world.rank} handles {error}", flush=True)
        if saves:
            trainer.full_state_dict()

    trainer.run(loader_of(*FIRST))


@pytest.mark.parametrize(
    ("config", "event", "saves"),
    [
        ("ddp", "FORWARD_COMPLETED", False),
        pytest.param("fsdp", "ITERATION_COMPLETED", True, marks=pytest.mark.slow),
        pytest.param("deepspeed_zero3", "FORWARD_COMPLETED", True, marks=pytest.mark.slow),
    ],
)
def test_an_exception_on_one_rank_cannot_be_swallowed_and_hangs_no_other(config, event, saves):
    job = Forked(raises_on_rank_1, event, saves, config=config, ranks=2)
    assert job.wait(60) == [1, 1]
    assert "rank 1 handles no luck" in job.output and "no handler of EXCEPTION_RAISED can keep rank 1" in job.output
    assert ("needs all ranks, but only some have raised" in job.output) == saves
