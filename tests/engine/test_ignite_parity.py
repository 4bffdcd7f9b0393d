"""Where Ignite is right we give what it gives. test_migration.py shows where it is not."""

import ignite.engine
import ignite.handlers.tensorboard_logger
import ignite.metrics
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import disttrain
import disttrain.handlers
import disttrain.metrics
from tests.support import loader_of, sgd

BOTH = (ignite.engine, disttrain)
SHARED_EVENTS = [
    "STARTED", "EPOCH_STARTED", "ITERATION_STARTED", "ITERATION_COMPLETED", "EPOCH_COMPLETED", "TERMINATE", "COMPLETED",
]  # fmt: skip


def classifier():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Sequential(nn.Linear(8, 3)))


def batches(samples=48):
    generator = torch.Generator().manual_seed(1)
    return loader_of(torch.randn(samples, 6, generator=generator), torch.randint(3, (samples,), generator=generator), 4)


def trainer_of(library, model, **options):
    return library.create_supervised_trainer(model, sgd(model, 0.1, momentum=0.9), nn.CrossEntropyLoss(), **options)


@pytest.mark.parametrize(("accumulation", "samples"), [(1, 50), (3, 48)])
def test_the_weights_are_ignites(accumulation, samples):
    theirs, ours = models = [classifier(), classifier()]
    for library, model in zip(BOTH, models, strict=True):
        trainer_of(library, model, gradient_accumulation_steps=accumulation).run(batches(samples), max_epochs=2)
    assert not torch.allclose(ours[0].weight, classifier()[0].weight, atol=1e-3)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0 if accumulation == 1 else 1e-6)


def test_the_four_functions_get_ignites_arguments():
    def outputs(library):
        trainer = trainer_of(
            library,
            classifier(),
            prepare_batch=lambda batch, device, non_blocking: (batch[0].to(device) * 2, batch[1]),
            model_fn=lambda model, x: {"logits": model(x + 1)},
            model_transform=lambda output: output["logits"],
            output_transform=lambda x, y, y_pred, loss: (x, y, y_pred.detach(), loss.item()),
        )
        seen = []
        trainer.add_event_handler(library.Events.ITERATION_COMPLETED, lambda engine: seen.append(engine.state.output))
        trainer.run(batches())
        return seen

    torch.testing.assert_close(outputs(disttrain), outputs(ignite.engine))


def test_the_evaluators_metrics_are_ignites():
    def results(library, metrics):
        chosen = {"accuracy": metrics.Accuracy(), "loss": metrics.Loss(nn.CrossEntropyLoss())}
        return library.create_supervised_evaluator(classifier(), chosen).run(batches(50)).metrics

    assert results(disttrain, disttrain.metrics) == pytest.approx(results(ignite.engine, ignite.metrics))


def trace(library, *runs, terminate_at=None):
    engine, seen = library.Engine(lambda engine, batch: batch), []

    def note(name):
        seen.append((name, engine.state.epoch, engine.state.iteration, engine.state.epoch_length))
        if name == "ITERATION_COMPLETED":
            seen.append(("output", engine.state.output))

    for name in SHARED_EVENTS:
        engine.add_event_handler(library.Events[name], note, name)
    if terminate_at:
        engine.add_event_handler(library.Events.ITERATION_COMPLETED(once=terminate_at), lambda: engine.terminate())
    data = [10, 11, 12, 13, 14]
    for limits in runs:
        engine.run(data, **limits)
    return seen


@pytest.mark.parametrize(
    "runs",
    [
        [{}],
        [{"max_epochs": 2}],
        [{"max_iters": 10}],
        [{"max_epochs": 3, "epoch_length": 3}],
        [{"max_epochs": 2, "epoch_length": 7}],
        [{"max_epochs": 1}, {"max_epochs": 3}],
        [{"max_epochs": 2}, {"max_epochs": 2}],
    ],
    ids=str,
)
def test_events_and_counters_are_ignites(runs):
    assert trace(disttrain, *runs) == trace(ignite.engine, *runs)


def test_only_ignite_calls_it_termination_when_max_iters_ends_an_epoch_early():
    theirs, ours = (trace(library, {"max_iters": 7}) for library in BOTH)
    assert theirs.pop(-2) == ("TERMINATE", 2, 7, 5)
    assert ours == theirs


@pytest.mark.parametrize("iteration", [3, 5, 7])
def test_terminate_is_ignites(iteration):
    theirs, ours = (trace(library, {"max_epochs": 3}, terminate_at=iteration) for library in BOTH)
    assert ours == theirs


@pytest.mark.parametrize("event", ["ITERATION_COMPLETED", "EPOCH_STARTED"])
@pytest.mark.parametrize(
    "filters",
    [
        {"every": 4},
        {"once": 5},
        {"once": [2, 7]},
        {"before": 4},
        {"after": 6},
        {"after": 2, "before": 6},
        {"every": 3, "before": 9},
        {"every": 3, "after": 4},
        {"every": 2, "after": 2, "before": 7},
        {"event_filter": lambda engine, count: count in (1, 8)},
    ],
    ids=lambda filters: "-".join(filters),
)
def test_filters_are_ignites(event, filters):
    def moments(library):
        engine, seen = library.Engine(lambda engine, batch: None), []
        when = library.Events[event](**filters) | library.Events.COMPLETED
        engine.add_event_handler(when, lambda: seen.append((engine.state.epoch, engine.state.iteration)))
        engine.run([0, 1], max_epochs=10)
        return seen

    assert moments(disttrain) == moments(ignite.engine)


def logged_by(library, handlers, metrics, folder):
    model = classifier()
    optimizer = sgd(model, 0.1)
    trainer = library.create_supervised_trainer(model, optimizer, nn.CrossEntropyLoss())
    evaluator = library.create_supervised_evaluator(model, {"accuracy": metrics.Accuracy()})
    trainer.add_event_handler(library.Events.EPOCH_COMPLETED, lambda: evaluator.run(batches(20)))
    often = library.Events.ITERATION_COMPLETED(every=4)
    axis = {"global_step_transform": lambda *_: trainer.state.iteration} if library is ignite.engine else {}
    with handlers.TensorboardLogger(str(folder)) as logger:
        for handler in (
            handlers.GradsScalarHandler(model),
            handlers.GradsScalarHandler(model, reduction=torch.mean, tag="net"),
            handlers.WeightsScalarHandler(model, whitelist=["bias"]),
            handlers.GradsHistHandler(model, whitelist=lambda name, parameter: parameter.ndim == 2),
            handlers.WeightsHistHandler(model, tag="net"),
        ):
            logger.attach(trainer, log_handler=handler, event_name=often)
        logger.attach_opt_params_handler(trainer, event_name=often, optimizer=optimizer)
        logger.attach_output_handler(trainer, often, tag="training", output_transform=lambda loss: {"loss": loss})
        logger.attach_output_handler(
            evaluator, library.Events.EPOCH_COMPLETED, tag="validation", metric_names=["accuracy"], **axis
        )
        trainer.run(batches(), max_epochs=2)
    events = EventAccumulator(str(folder), {"scalars": 0, "histograms": 0}).Reload()
    found = {tag: [(e.step, e.value) for e in events.Scalars(tag)] for tag in events.Tags()["scalars"]}
    for tag in events.Tags()["histograms"]:
        values = [(e.step, e.histogram_value) for e in events.Histograms(tag)]
        found[tag] = [(step, h.num, h.min, h.max, h.sum, h.sum_squares) for step, h in values]
    return found


def test_tags_steps_and_values_are_ignites(tmp_path):
    theirs = logged_by(ignite.engine, ignite.handlers.tensorboard_logger, ignite.metrics, tmp_path / "ignite")
    ours = logged_by(disttrain, disttrain.handlers, disttrain.metrics, tmp_path / "disttrain")
    assert {"grads_norm/2/0/weight", "net/grads_mean/0/bias", "net/weights/0/bias", "lr/group_0"} <= theirs.keys()
    torch.testing.assert_close({tag: ours[tag] for tag in theirs}, theirs, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("argument", "value", "replacement"),
    [
        ("device", "cuda", "config file"),
        ("amp_mode", "amp", "--mixed_precision bf16"),
        ("scaler", True, "--mixed_precision fp16"),
        ("deterministic", True, "seed="),
        ("non_blocking", True, "leave it out"),
    ],
)
def test_arguments_that_we_do_not_take_name_their_replacement(argument, value, replacement):
    with pytest.raises(disttrain.ConfigurationError, match=f"{argument}.*{replacement}"):
        trainer_of(disttrain, classifier(), **{argument: value})
    with pytest.raises(disttrain.ConfigurationError, match=f"{argument}.*{replacement}"):
        disttrain.create_supervised_evaluator(classifier(), **{argument: value})
