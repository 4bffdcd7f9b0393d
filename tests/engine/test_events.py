"""Events, handlers, views and stopping."""

import copy
import json

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from disttrain import (
    ConfigurationError,
    DisttrainError,
    Engine,
    EventEnum,
    Events,
    RankMismatchError,
    create_supervised_evaluator,
    create_supervised_trainer,
)
from disttrain.handlers import Profiler
from tests.exactness import ALL, WINDOW
from tests.layouts import DDP, FSDP, MAIN, SHIPPED, ZERO2
from tests.ranks import on_ranks
from tests.support import (
    Net,
    distance,
    loader_of,
    ragged_data,
    record,
    reference_run,
    sgd,
    toy_batches,
    toy_trainer,
    weights_of,
    windows_of,
)


@on_ranks(MAIN)
def test_events_fire_after_forward_loss_and_backward_and_around_the_step(ranks):
    trainer, fired = toy_trainer(gradient_accumulation_steps=2, max_grad_norm=1), []
    for event in Events:
        trainer.add_event_handler(event, lambda engine, name: fired.append(name), event.name)
    trainer.run(toy_batches(*[[1]] * 2 * ranks.size))
    per_batch = ["FORWARD_COMPLETED", "LOSS_COMPUTED", "BACKWARD_COMPLETED"]
    per_update = ["ITERATION_STARTED", *per_batch * 2, "GRADIENTS_COMPUTED", "GRADIENTS_CLIPPED", "STEP_COMPLETED"]
    assert fired == ["STARTED", "EPOCH_STARTED", *per_update, "ITERATION_COMPLETED", "EPOCH_COMPLETED", "COMPLETED"]


@on_ranks(ALL)
def test_a_handler_reads_and_edits_gradients_before_clipping(ranks):
    x, y = ragged_data(WINDOW)
    model, loss_fn = Net(), nn.CrossEntropyLoss()
    (update,) = reference_run(model, sgd, loss_fn, windows_of(x, y, WINDOW))
    start = {name: p.detach().double() for name, p in model.named_parameters()}
    trainer = create_supervised_trainer(model, sgd(model), loss_fn, global_batch_size=WINDOW, max_grad_norm=1.0)
    replacement = torch.arange(35.0).view(5, 7)

    @trainer.on(Events.GRADIENTS_COMPUTED)
    def edit(engine):
        gradients = engine.gradients
        assert distance({name: gradients.full(name).cpu() for name in gradients.names()}, update.gradients) < 1e-6
        assert gradients.norms(3) == pytest.approx({n: g.norm(3).item() for n, g in update.gradients.items()}, rel=1e-5)
        gradients.set("head.weight", replacement)
        gradients.apply_(torch.Tensor.zero_, ["embed.bias"])
        gradients.scale_(2.0)

    state = trainer.run(loader_of(x, y))
    edited = update.gradients | {"head.weight": replacement.double(), "embed.bias": torch.zeros(7)}
    norm = torch.cat([gradient.flatten() for gradient in edited.values()]).norm().item()
    assert state.grad_norm == pytest.approx(2 * norm, rel=1e-5)
    assert distance(weights_of(trainer), {name: start[name] - 0.5 * edited[name] / norm for name in start}) < 1e-6


@on_ranks(ALL)
def test_edited_weights_are_the_ones_that_run(ranks):
    x, y = ragged_data(4)
    model, other = Net(), Net(seed=9)
    model.embed.requires_grad_(False)
    trainer, evaluator = (
        create_supervised_trainer(model, sgd(model), nn.CrossEntropyLoss()),
        create_supervised_evaluator(model),
    )
    evaluator.run([(x, y)] * ranks.size)
    for name, value in other.state_dict().items():
        trainer.weights.set(name, value)
    torch.testing.assert_close(evaluator.run([(x, y)] * ranks.size).output[0].cpu(), other(x))
    assert trainer.run([(x, y)]).loss == pytest.approx(nn.functional.cross_entropy(other(x), y).item(), rel=1e-5)


@on_ranks(MAIN)
def test_a_handler_may_replace_the_loss(ranks):
    trainer = toy_trainer()

    @trainer.on(Events.LOSS_COMPUTED)
    def triple(engine):
        engine.state.micro_batch.loss = 3 * engine.state.micro_batch.loss + 1

    assert trainer.run(toy_batches([2])).loss == 1 and trainer.weights.full("w").item() == -6


@on_ranks(SHIPPED, event=[Events.BACKWARD_COMPLETED, Events.GRADIENTS_COMPUTED])
def test_an_update_that_an_exception_ended_does_not_leak_into_the_next(ranks, event):
    trainer, data = toy_trainer(global_batch_size=8), toy_batches(*[[100]] * 8, *[[1]] * 8)
    with trainer.add_event_handler(event, lambda: 1 / 0), pytest.raises(ZeroDivisionError):
        trainer.run(data)
    if ranks.layout.is_sharded and not ranks.layout.is_zero and event is Events.BACKWARD_COMPLETED:
        with pytest.raises(DisttrainError, match="FSDP still holds its gradients"):
            trainer.run(data)
    else:
        trainer.run(data)
        assert trainer.weights.full("w").item() == pytest.approx(-1)


def test_gradients_are_refused_outside_their_event():
    trainer = toy_trainer()
    trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: trainer.gradients.norms())
    with pytest.raises(DisttrainError, match="GRADIENTS_COMPUTED"):
        trainer.run(toy_batches([1]))


@on_ranks(SHIPPED, event=[Events.ITERATION_STARTED, Events.BACKWARD_COMPLETED, Events.ITERATION_COMPLETED], at=[2, 4])
def test_one_rank_s_terminate_stops_all_after_the_same_update(ranks, event, at):
    trainer, data = toy_trainer(global_batch_size=12), toy_batches(*[[n // 12 + 1] for n in range(48)])
    ends = record(trainer, "iteration", event=Events.TERMINATE | Events.EPOCH_COMPLETED)
    if ranks.rank == ranks.size - 1:
        trainer.add_event_handler(event(once=at), trainer.terminate)
    assert trainer.run(data, max_epochs=2).iteration == at and ends == [at]
    # The next run goes on from there, and loses no batch.
    assert trainer.run(data, max_epochs=2).iteration == 8 and ends == [at, 4, 8]
    assert trainer.weights.full("w").item() == pytest.approx(-20)


@on_ranks([DDP, FSDP, ZERO2])
def test_a_handler_that_needs_all_ranks_but_is_on_one_is_named_at_the_start(ranks):
    trainer = toy_trainer()
    evaluator = create_supervised_evaluator(trainer.model)

    def validate():
        evaluator.run(toy_batches([1]))

    validate.needs_all_ranks = True
    if ranks.rank == 0:
        trainer.add_event_handler(Events.EPOCH_COMPLETED, validate)
        trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda engine: print(engine.state.loss))
    with pytest.raises(RankMismatchError, match="validate on EPOCH_COMPLETED needs all ranks"):
        trainer.run(toy_batches([1]))
    assert trainer.state.iteration == 0


@on_ranks([DDP, FSDP, ZERO2], event=[Events.GRADIENTS_COMPUTED, Events.ITERATION_COMPLETED, Events.COMPLETED])
def test_a_collective_on_one_rank_is_an_error_and_no_hang(ranks, event):
    trainer = toy_trainer()
    trainer.add_event_handler(event, lambda: ranks.rank or trainer.weights.full("w"))
    with pytest.raises(RankMismatchError, match="rank 0: gather w"):
        trainer.run(toy_batches([1]))


@on_ranks([DDP, FSDP, ZERO2])
def test_ranks_that_built_different_things_are_told(ranks):
    model = Net(width=7 + ranks.rank)
    with pytest.raises(RankMismatchError, match=r"embed\.weight, rank 0: \[7, 6\].*rank 1: \[8, 6\]"):
        create_supervised_trainer(model, sgd(model), nn.CrossEntropyLoss())
    with pytest.raises(RankMismatchError, match="differ in max_grad_norm"):
        toy_trainer(max_grad_norm=1 + ranks.rank).run(toy_batches([1]))
    with pytest.raises(RankMismatchError, match="differ in max_epochs"):
        toy_trainer().run(toy_batches([1]), max_epochs=1 + ranks.rank)


@on_ranks(MAIN)
def test_the_first_line_states_the_layout(ranks):
    toy_trainer(global_batch_size=12).run(toy_batches([1, 2]))
    name = {"cpu": "single process", "ddp": "DDP", "fsdp": "FSDP2"}.get(ranks.layout.config, "DeepSpeed ZeRO-2")
    layout = (
        "1 rank, cpu, fp32, global batch 12 = 1 x 6 x 2"
        if ranks.size == 1
        else "2 ranks, cpu, fp32, global batch 12 = 2 x 3 x 2"
    )
    printed = ranks.stdout.getvalue()
    assert printed == "" if ranks.rank else printed.startswith(f"disttrain: {name}, {layout}")


def test_handlers_take_arguments_and_can_be_removed():
    class Mine(EventEnum):
        TICK = "tick"

    engine, seen = Engine(lambda engine, batch: engine.fire_event(Mine.TICK)), []
    with engine.add_event_handler(Mine.TICK(every=2), lambda a, b: seen.append(a + b), 1, b=2):
        engine.run(range(4))
    engine.run(range(4))
    assert seen == [3, 3]
    with pytest.raises(ConfigurationError, match="cannot be called"):
        engine.add_event_handler(Events.STARTED, lambda a, b: None)


def test_run_continues_to_a_higher_limit_and_else_starts_again():
    seen = []
    engine, data = Engine(lambda engine, batch: seen.append(batch)), [1, 2, 3]
    assert engine.run(data, max_iters=2).iteration == 2
    assert engine.run(data, max_epochs=2).iteration == 6
    assert engine.run(data).iteration == 3
    assert seen == data * 3


@on_ranks([DDP])
def test_a_custom_step_gets_its_share_and_is_told_of_fillers(ranks):
    seen = []
    Engine(lambda engine, batch: seen.append((batch, engine.state.micro_batch.is_filler))).run([1, 2, 3])
    assert seen == [[(1, False), (3, False)], [(2, False), (2, True)]][ranks.rank]


@on_ranks(MAIN)
def test_a_custom_step_trains_a_model_that_it_prepared(ranks):
    losses = []

    def step(engine, batch):
        optimizer.zero_grad()
        loss = model(batch[0]).mean()
        engine.accelerator.backward(loss)
        optimizer.step()
        losses.append(loss.item())

    engine, model = Engine(step), nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    with pytest.MonkeyPatch.context() as patch:
        if ranks.layout == FSDP:  # prepare settles the wrapping policy, which the launch's other cases share.
            patch.setattr(engine.accelerator.state, "fsdp_plugin", copy.copy(engine.accelerator.state.fsdp_plugin))
        model, optimizer, _ = engine.accelerator.prepare(model, sgd(model, 1.0), DataLoader(range(2)))
    # The first update's gradient is 0.5 on any number of ranks, which is below DeepSpeed's own clip limit.
    engine.run(toy_batches(*([[0.5]] if ranks.size == 1 else [[0.25], [0.75]]), *[[1]] * ranks.size))
    assert losses == [0, -0.5]

    later = toy_trainer(gradient_accumulation_steps=2)
    later.run(toy_batches([3, 3]))
    assert later.weights.full("w").item() == -3, "A later trainer took over the limits that prepare filled in."


@on_ranks(MAIN)
def test_the_profiler_labels_the_phases_of_an_update(ranks):
    trainer = toy_trainer(gradient_accumulation_steps=2)
    Profiler(ranks.tmp, skip=1, updates=2).attach(trainer)
    trainer.run(toy_batches(*[[1]] * 8 * ranks.size))
    events = json.loads((ranks.tmp / f"rank-{ranks.rank}.json").read_text())["traceEvents"]
    labels = [
        event["name"][10:]
        for event in sorted(events, key=lambda e: e.get("ts", 0))
        if event["name"].startswith("disttrain/")
    ]
    update = ["data", *["forward", "loss", "backward"] * 2, "gradients", "clip", "step", "handlers"]
    assert labels == [*update, *update, "data"]
