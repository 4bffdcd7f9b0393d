"""Logged weights and gradients equal those of plain float64 PyTorch, on every layout."""

import math

import numpy as np
import pytest
import torch
from torch import nn

from disttrain import ConfigurationError, Events, create_supervised_trainer
from disttrain.handlers import (
    GradsHistHandler,
    GradsScalarHandler,
    TensorboardLogger,
    WeightsHistHandler,
    WeightsScalarHandler,
)
from tests.event_logs import assert_histogram_of, logged_run, read_log
from tests.layouts import (
    BF16,
    CPU,
    DDP,
    DEVICES,
    DEVICES_LOW_PRECISION,
    FP16,
    MAIN,
    MAIN_DEVICES,
    NO_FLOAT64,
    SHIPPED,
    ZERO3_TIGHT,
)
from tests.ranks import on_ranks
from tests.support import Net, Toy, loader_of, ragged_data, sgd, toy_batches, toy_trainer

pytestmark = pytest.mark.per_backend

ALL = [*SHIPPED, ZERO3_TIGHT, *DEVICES, NO_FLOAT64]
NAMES = {name for name, _ in Net().named_parameters()}
HANDLERS = {
    "grads_norm": GradsScalarHandler,
    "grads": GradsHistHandler,
    "weights_norm": WeightsScalarHandler,
    "weights": WeightsHistHandler,
}


def attach_all(logger, trainer, model, event=Events.ITERATION_COMPLETED, **options):
    for kind in HANDLERS.values():
        logger.attach(trainer, kind(model, **options), event)


def assert_logged(log, kind, tensors_by_step, tag=""):
    """The log has the norm and histogram of exactly these tensors, at exactly these steps."""
    names = set(next(iter(tensors_by_step.values())))
    assert log.names(f"{tag}{kind}") == log.names(f"{tag}{kind}_norm") == names
    for name in names:
        norms = {step: tensors[name].norm().item() for step, tensors in tensors_by_step.items()}
        assert log.of(f"{tag}{kind}_norm", name) == pytest.approx(norms, rel=1e-4, abs=1e-7)
        assert log.of(f"{tag}{kind}", name).keys() == norms.keys()
        for step, histogram in log.of(f"{tag}{kind}", name).items():
            assert_histogram_of(histogram, tensors_by_step[step][name], tolerance=1e-3)


@pytest.mark.contract
@on_ranks(ALL, accumulation=[1, 3])
def test_logged_gradients_are_accumulated_reduced_and_unclipped(ranks, accumulation):
    def attach(logger, trainer, model):
        for kind in (GradsScalarHandler, GradsHistHandler):
            logger.attach(trainer, kind(model), Events.ITERATION_COMPLETED(every=2))
            logger.attach(trainer, kind(model, tag="epoch"), Events.EPOCH_COMPLETED)

    window = 2 * ranks.size * accumulation
    log, updates = logged_run(ranks, attach, window=window, samples=3 * window - 1, epochs=2, max_grad_norm=0.05)
    assert all(update.grad_norm > 0.1 for update in updates.values())
    assert_logged(log, "grads", {step: updates[step].gradients for step in (2, 4, 6)})
    assert_logged(log, "grads", {step: updates[step].gradients for step in (3, 6)}, tag="epoch/")
    assert log.scalars["grads_norm_total"] == pytest.approx({n: updates[n].grad_norm for n in (2, 4, 6)}, rel=1e-4)


@on_ranks([layout for layout in MAIN if not layout.is_zero])
def test_gradients_are_still_on_the_parameters_when_the_iteration_completes(ranks):
    trainer, seen = toy_trainer(size=2, global_batch_size=None), []

    @trainer.on(Events.ITERATION_COMPLETED)
    def look():
        gradient = trainer.model.w.grad
        seen.append((gradient.full_tensor() if ranks.layout.is_sharded else gradient).tolist())

    trainer.run(toy_batches(*[[[3, 4]]] * ranks.size, *[[[1, 2]]] * ranks.size))
    assert seen == [[3, 4], [1, 2]]


class PartlyIdle(Net):
    def __init__(self):
        super().__init__()
        self.embed.requires_grad_(False)
        self.unused = nn.Linear(3, 2)


@on_ranks(ALL)
def test_every_weight_is_logged_also_if_frozen_or_without_a_gradient(ranks):
    log, updates = logged_run(ranks, attach_all, PartlyIdle())
    assert {"embed.weight", "unused.bias"} <= log.names("weights")
    assert_logged(log, "weights", {step: update.weights for step, update in updates.items()})
    zeros = {"unused.weight": torch.zeros(2, 3), "unused.bias": torch.zeros(2)}
    assert_logged(log, "grads", {step: update.gradients | zeros for step, update in updates.items()})


@on_ranks(ALL)
def test_all_four_handlers_take_a_whitelist_of_substrings_or_a_function(ranks):
    def attach(logger, trainer, model):
        once = Events.ITERATION_COMPLETED(once=2)
        attach_all(logger, trainer, model, once, tag="list", whitelist=["fc.b", "gate"])
        # Under FSDP1 and ZeRO-3, a rank's own parameters are flat or empty.
        attach_all(logger, trainer, model, once, tag="function", whitelist=lambda name, p: p.shape == (7, 7))
        attach_all(logger, trainer, model.blocks[1], once, tag="part", whitelist=lambda name, p: name == "fc.weight")
        for kind in HANDLERS.values():
            for whitelist in (["attn"], lambda name, p: False):
                with pytest.raises(ConfigurationError, match=r"matches no parameter. Their names are embed.weight"):
                    kind(model, whitelist=whitelist)

    log, updates = logged_run(ranks, attach)
    chosen = {
        "list/": {name: name for name in ("blocks.0.fc.bias", "blocks.1.fc.bias", "gate.weight", "gate.bias")},
        "function/": {name: name for name in ("blocks.0.fc.weight", "blocks.1.fc.weight")},
        "part/": {"fc.weight": "blocks.1.fc.weight"},
    }
    for tag, names in chosen.items():
        for kind, tensors in (("grads", updates[2].gradients), ("weights", updates[2].weights)):
            assert_logged(log, kind, {2: {shown: tensors[name] for shown, name in names.items()}}, tag)
    assert not [tag for tag in log.scalars if "total" in tag]


@pytest.mark.contract
@on_ranks(ALL)
def test_per_parameter_and_total_norms_equal_numpys_for_any_p(ranks):
    labels = {1: "_1", 1.25: "_1.25", 1.5: "_1.5", 2: "", 3: "_3", 5: "_5", 10: "_10", "inf": "_inf"}

    def attach(logger, trainer, model):
        for p in labels:
            for kind in (GradsScalarHandler, WeightsScalarHandler):
                logger.attach(trainer, kind(model, norm_type=p), Events.ITERATION_COMPLETED)

    log, updates = logged_run(ranks, attach, samples=24, max_grad_norm=0.05)
    for kind, tensors in (("grads", updates[1].gradients), ("weights", updates[1].weights)):
        flat = {name: tensor.numpy().ravel() for name, tensor in tensors.items()}
        for p, label in labels.items():
            for name, values in flat.items():
                assert log.of(f"{kind}_norm{label}", name)[1] == pytest.approx(np.linalg.norm(values, float(p)), 2e-5)
            total = np.linalg.norm(np.concatenate(list(flat.values())), float(p))
            assert log.scalars[f"{kind}_norm{label}_total"][1] == pytest.approx(total, rel=1e-5)


@pytest.mark.parametrize("kind", [GradsScalarHandler, WeightsScalarHandler])
@pytest.mark.parametrize("norm_type", [0, -1, math.nan, -math.inf, "fro", "2", None, True])
def test_an_invalid_norm_type_is_refused_at_construction(kind, norm_type):
    with pytest.raises(ConfigurationError, match="norm_type must be"):
        kind(Net(), norm_type=norm_type)


def largest_row_sum(tensor):
    return tensor.reshape(len(tensor), -1).sum(1).max()


@on_ranks(ALL)
def test_other_reductions_equal_torchs_and_only_unknown_ones_gather(ranks):
    reductions = [torch.mean, torch.sum, torch.min, torch.max, torch.std, torch.var, torch.median, largest_row_sum]
    gathered = []

    def attach(logger, trainer, model):
        full = trainer.gradients.full
        trainer.gradients.full = lambda name: gathered.append(name) or full(name)
        for reduction in reductions:
            for kind in (GradsScalarHandler, WeightsScalarHandler):
                logger.attach(trainer, kind(model, reduction, whitelist=["weight"]), Events.ITERATION_COMPLETED)

    log, updates = logged_run(ranks, attach, samples=24)
    names = [name for name in NAMES if "weight" in name]
    assert sorted(gathered) == sorted(names * 2)
    for kind, tensors in (("grads", updates[1].gradients), ("weights", updates[1].weights)):
        for reduction in reductions:
            found = {name: log.of(f"{kind}_{reduction.__name__}", name)[1] for name in names}
            assert found == pytest.approx({name: reduction(tensors[name]).item() for name in names}, 1e-4, 1e-7)


@on_ranks(MAIN, depth=[1, 2])
def test_depth_groups_parameters_by_module(ranks, depth):
    log, updates = logged_run(ranks, lambda *args: attach_all(*args, depth=depth), samples=24)
    groups = ["embed", "gate", "head", *(["blocks"] if depth == 1 else ["blocks.0", "blocks.1"])]
    for kind, tensors in (("grads", updates[1].gradients), ("weights", updates[1].weights)):
        merged = {g: torch.cat([t.flatten() for name, t in tensors.items() if name.startswith(g)]) for g in groups}
        assert_logged(log, kind, {1: merged})


@on_ranks(MAIN + MAIN_DEVICES)
def test_gradients_are_logged_at_every_kind_of_later_event_and_after_edits(ranks):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(toy_batches(*[[step] for step in (1, 2, 3) for _ in range(ranks.size)]))

    events = {
        "computed": (Events.GRADIENTS_COMPUTED(event_filter=lambda engine, n: n == 2), {2: 20}),
        "clipped": (Events.GRADIENTS_CLIPPED(after=2), {3: 30}),
        "step": (Events.STEP_COMPLETED(before=3), {1: 10, 2: 20}),
        "filter": (Events.ITERATION_COMPLETED(event_filter=lambda engine, n: engine.state.grad_norm > 25), {3: 30}),
        "both": (Events.ITERATION_COMPLETED | Events.EPOCH_COMPLETED, {1: 10, 2: 20, 3: 30}),
        "epoch": (Events.EPOCH_COMPLETED, {3: 30}),
        "end": (Events.COMPLETED, {3: 30}),
    }
    trainer = toy_trainer(max_grad_norm=1.0)
    with TensorboardLogger(ranks.tmp) as logger:
        for tag, (event, _) in events.items():
            logger.attach(trainer, GradsScalarHandler(trainer.model, tag=tag), event)
        trainer.add_event_handler(Events.GRADIENTS_COMPUTED, lambda engine: engine.gradients.scale_(10))
        trainer.run(torch.utils.data.DataLoader(Stream(), batch_size=None))
    log = read_log(ranks)
    for tag, (_, expected) in events.items():
        assert log.scalars[f"{tag}/grads_norm/w"] == pytest.approx(expected), tag


@on_ranks([CPU])
def test_a_run_that_ends_unplanned_logs_no_stale_gradient(ranks):
    trainer = toy_trainer()
    with TensorboardLogger(ranks.tmp) as logger:
        logger.attach(trainer, GradsScalarHandler(trainer.model), Events.COMPLETED)
        trainer.add_event_handler(Events.ITERATION_COMPLETED(once=3), trainer.terminate)
        trainer.run(toy_batches([1], [2]), max_epochs=2)
    assert not read_log(ranks).scalars
    assert "GradsScalarHandler did not measure update 3" in ranks.stdout.getvalue()


class Frozen(Toy):
    def __init__(self, dtype=torch.float32, **values):
        super().__init__()
        for name, numbers in values.items():
            self.register_parameter(name, nn.Parameter(torch.tensor(numbers, dtype=dtype), requires_grad=False))


def run_toy(ranks, model, batches, **options):
    trainer = create_supervised_trainer(model, sgd(model, 1.0), lambda y_pred, y: y_pred.mean(), **options)
    with TensorboardLogger(ranks.tmp) as logger:
        attach_all(logger, trainer, model)
        logger.attach(trainer, GradsScalarHandler(model, torch.max), Events.ITERATION_COMPLETED)
        logger.watch(trainer, norms_every=1)
        trainer.run(batches)
    return read_log(ranks)


@pytest.mark.contract
@on_ranks(ALL)
def test_histograms_count_each_element_once_and_nan_and_inf_apart(ranks):
    model = Frozen(five=[1, 2, 3, 4, 5], one=[7], mixed=[1, math.nan, math.inf, 2], nans=[math.nan] * 3)
    log = run_toy(ranks, model, toy_batches([1]))
    for name, values in {"five": [1, 2, 3, 4, 5], "one": [7], "mixed": [1, 2]}.items():
        assert_histogram_of(log.of("weights", name)[1], values, tolerance=0)
    assert "nans" not in log.names("weights")
    assert {name: log.of("weights_nonfinite", name)[1] for name in log.names("weights_nonfinite")} == {
        "mixed": 2,
        "nans": 3,
    }


@on_ranks(ALL)
def test_shards_with_very_different_ranges_give_the_bins_of_one_process(ranks):
    cases = {
        "growing": [-1e-20, 0, 1e-12, 3e-9, -1e-3, 5.0, 70.0],
        "bunched": [1.001, 1.002, 1.0005, 0.999, 0.9995],
        "bunched_per_rank": [-1.001, -1.002, 3.001, 3.002],
    }
    model = Toy()
    for name, values in cases.items():
        model.register_parameter(name, nn.Parameter(torch.tensor(values)))
    log = run_toy(ranks, model, toy_batches([1]))
    for name, values in cases.items():
        assert_histogram_of(log.of("weights", name)[1], torch.tensor(values), tolerance=0)
    assert [sum(count > 0 for count in log.of("weights", name)[1].bucket) for name in cases] == [4, 5, 2]


@on_ranks(MAIN + MAIN_DEVICES)
def test_a_skipped_update_logs_its_nonfinite_gradients(ranks):
    log = run_toy(ranks, Toy(4), toy_batches([[1, math.nan, math.inf, 2]]))
    assert_histogram_of(log.of("grads", "w")[1], [1, 2], tolerance=0)
    assert log.scalars["grads_nonfinite/w"] == {1: 2}
    assert math.isnan(log.scalars["grads_norm/w"][1]) and math.isnan(log.scalars["grads_max/w"][1])


@on_ranks([CPU, DDP])
def test_bf16_and_empty_weights_keep_their_range(ranks):
    log = run_toy(ranks, Frozen(torch.bfloat16, wide=[1e-9, 2, 131072], empty=[]), toy_batches([1]))
    histogram = log.of("weights", "wide")[1]
    assert (histogram.num, histogram.min, histogram.max) == (3, pytest.approx(1e-9, rel=1e-2), 131072)
    assert log.names("weights") == {"w", "wide"} and log.scalars["weights_norm/empty"] == {1: 0}


@on_ranks([CPU, DDP])
def test_sparse_gradients_count_their_zeros(ranks):
    indices, y = torch.tensor([1, 1, 4, 7]), torch.arange(8.0).view(4, 2)
    model = nn.Embedding(10, 2, sparse=True, _weight=torch.ones(10, 2))
    dense = torch.ones(10, 2, requires_grad=True)
    nn.functional.mse_loss(dense[indices], y).backward()
    trainer = create_supervised_trainer(model, sgd(model), nn.MSELoss(), global_batch_size=4)
    with TensorboardLogger(ranks.tmp) as logger:
        attach_all(logger, trainer, model)
        trainer.run(loader_of(indices, y))
    assert_logged(read_log(ranks), "grads", {1: {"weight": dense.grad}})


class Tied(Net):
    def __init__(self):
        super().__init__()
        self.again = nn.Linear(7, 5)
        self.again.weight = self.head.weight

    def finish(self, hidden):
        return super().finish(hidden) + self.again(hidden.tanh()).transpose(1, 2)


@on_ranks(ALL)
def test_tied_weights_are_logged_and_counted_once(ranks):
    def attach(logger, trainer, model):
        attach_all(logger, trainer, model)
        attach_all(logger, trainer, model, tag="second", whitelist=["again.weight"])

    log, updates = logged_run(ranks, attach, Tied(), samples=24)
    assert_logged(log, "grads", {1: updates[1].gradients})
    assert_logged(log, "grads", {1: {"head.weight": updates[1].gradients["head.weight"]}}, "second/")
    assert log.scalars["grads_norm_total"][1] == pytest.approx(updates[1].grad_norm, rel=1e-5)


@pytest.mark.contract
@on_ranks(MAIN + BF16 + FP16 + DEVICES_LOW_PRECISION)
def test_a_gradient_of_3_4_logs_5_before_clipping_and_1_after_under_any_loss_scale(ranks):
    model = Toy(2)
    trainer = create_supervised_trainer(model, sgd(model, 1.0), lambda y_pred, y: y_pred.mean(), max_grad_norm=1.0)
    trainer.backend.loss_scale.load(1024.0, 0)
    with TensorboardLogger(ranks.tmp) as logger:
        logger.watch(trainer)
        trainer.run(toy_batches(*[[[3, 4]]] * ranks.size))
    log = read_log(ranks)
    for tag, value in {"train/grad_norm": 5, "grads_norm/w": 5, "train/grad_norm_clipped": 1}.items():
        assert log.scalars[tag] == pytest.approx({1: value}), tag
    assert_histogram_of(log.of("grads", "w")[1], [3, 4], tolerance=0)
    assert_histogram_of(log.of("weights", "w")[1], [-0.6, -0.8], tolerance=1e-2)
    assert log.scalars.get("train/loss_scale") == ({1: 1024} if ranks.layout.precision == "fp16" else None)


@on_ranks([CPU, DDP])
def test_a_compiled_model_and_one_that_is_not_trained_log_under_plain_names(ranks):
    model, teacher = Net(), Net(seed=5)
    compiled = torch.compile(model, backend="eager")
    early = GradsScalarHandler(compiled, whitelist=lambda name, p: name.startswith("head"))
    trainer = create_supervised_trainer(model, sgd(model), nn.CrossEntropyLoss())
    with TensorboardLogger(ranks.tmp) as logger:
        logger.attach(trainer, early, Events.ITERATION_COMPLETED)
        for kind in (WeightsScalarHandler, WeightsHistHandler):
            logger.attach(trainer, kind(teacher, tag="teacher"), Events.STARTED)
        with pytest.raises(ConfigurationError, match="does not train"):
            logger.attach(trainer, GradsHistHandler(teacher), Events.ITERATION_COMPLETED)
        trainer.run(loader_of(*ragged_data(4)))
    log = read_log(ranks)
    assert log.names("grads_norm") == {"head.weight", "head.bias"}
    assert_logged(log, "weights", {0: teacher.state_dict()}, "teacher/")
