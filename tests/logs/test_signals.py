"""The signals of `watch` and the opt-in ones, each against its own plain computation."""

import copy
import math
import time

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from disttrain import ConfigurationError, Events, create_supervised_evaluator, create_supervised_trainer
from disttrain.handlers import ActivationStatsHandler, NoiseScaleHandler, TensorboardLogger, UpdateRatioHandler
from tests.event_logs import logged_run, read_log
from tests.layouts import BF16, CPU, DDP, DEVICES, DEVICES_FP16, FP16, FSDP1, MAIN, NO_FLOAT64, SHIPPED, ZERO3_TIGHT
from tests.ranks import on_ranks
from tests.support import Block, Net, Toy, loader_of, ragged_data, sgd, toy_batches, toy_trainer, windows_of

ALL = [*SHIPPED, ZERO3_TIGHT, *DEVICES, NO_FLOAT64]


def adamw(model):
    rest = [parameter for name, parameter in model.named_parameters() if "embed" not in name]
    return torch.optim.AdamW([{"params": model.embed.parameters(), "lr": 0.01}, {"params": rest}], lr=0.05)


def watched(ranks, trainer, data, **options):
    with TensorboardLogger(ranks.tmp) as logger:
        logger.watch(trainer, **options)
        trainer.run(data)
    return read_log(ranks)


def per_update(ranks, *values):
    """Toy batches that give each update one of these gradients."""
    return toy_batches(*[[value] for value in values for _ in range(ranks.size)])


@on_ranks(ALL)
def test_watch_logs_the_one_process_numbers_at_its_intervals(ranks):
    def loss_fn(y_pred, y):
        entropy = nn.functional.cross_entropy(y_pred, y)
        return {"loss": entropy, "half": entropy / 2}

    def decay(optimizer, total):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / total)

    def attach(logger, trainer, model):
        logger.watch(trainer, norms_every=4, histograms_every=5)
        logger.attach_opt_params_handler(trainer, Events.ITERATION_COMPLETED, trainer.optimizer, tag="after")
        logger.attach_opt_params_handler(trainer, Events.ITERATION_STARTED, trainer.optimizer, tag="before")

    start, limit = Net().state_dict(), 0.2
    options = {"make_optimizer": adamw, "loss_fn": loss_fn, "lr_scheduler": decay, "max_grad_norm": limit}
    log, updates = logged_run(ranks, attach, epochs=2, **options)
    clipped = {step: update.grad_norm > limit for step, update in updates.items()}
    assert set(clipped.values()) == {True, False}, [update.grad_norm for update in updates.values()]
    rates = {step: 1 - (step - 1) / 6 for step in updates}
    expected = {
        "train/loss": {step: update.loss for step, update in updates.items()},
        "train/loss/half": {step: update.loss / 2 for step, update in updates.items()},
        "train/grad_norm": {step: update.grad_norm for step, update in updates.items()},
        "train/grad_norm_clipped": {step: min(update.grad_norm, limit) for step, update in updates.items()},
        "train/skipped_updates": dict.fromkeys(updates, 0),
        "train/clipped_share": {
            last: sum(clipped[step] for step in range(first, last + 1)) / (last + 1 - first)
            for first, last in ((1, 1), (2, 4), (5, 6))
        },
        "grads_norm_total": {step: updates[step].grad_norm for step in (1, 4, 6)},
    }
    for prefix in ("", "before/", "after/"):
        for group, rate in enumerate((0.01, 0.05)):
            expected[f"{prefix}lr/group_{group}"] = {step: rate * factor for step, factor in rates.items()}
    weights = {0: start} | {step: update.weights for step, update in updates.items()}
    for name in start:
        expected[f"update_ratio/{name.replace('.', '/')}"] = {
            n: ((weights[n][name] - weights[n - 1][name]).norm() / weights[n - 1][name].norm()).item()
            for n in (1, 4, 6)
        }
    for tag, values in expected.items():
        assert log.scalars[tag] == pytest.approx(values, rel=1e-3 if "ratio" in tag else 1e-4), tag
    assert list(log.of("weights_norm", "head.bias")) == [1, 4, 6]
    assert list(log.of("grads", "head.bias")) == list(log.of("weights", "head.bias")) == [1, 5, 6]


@on_ranks(MAIN)
def test_the_log_shows_a_skipped_update_and_invents_no_value(ranks):
    trainer = toy_trainer(lr=0.0, max_grad_norm=2.0)
    trainer.weights.set("w", torch.ones(1))
    log = watched(ranks, trainer, per_update(ranks, 1, math.nan, 3))
    assert log.scalars["train/loss"] == pytest.approx({1: 1, 2: math.nan, 3: 3}, nan_ok=True)
    assert log.scalars["train/skipped_updates"] == {1: 0, 2: 1, 3: 1}
    assert log.scalars["train/grad_norm_clipped"] == pytest.approx({1: 1, 3: 2})
    assert log.scalars["train/clipped_share"] == {1: 0, 3: 1}
    assert [path.name for path in (ranks.tmp / "incidents").glob("*.json")] == ["update-00000002.json"]


@on_ranks(MAIN)
def test_the_norm_after_clipping_by_value_is_measured(ranks):
    log = watched(ranks, toy_trainer(size=2, max_grad_value=4.0), per_update(ranks, [3, 9], [1, 1], [0, -7]))
    assert log.scalars["train/grad_norm_clipped"] == pytest.approx({1: 5, 3: 4})


@on_ranks(FP16 + DEVICES_FP16)
def test_the_loss_scale_is_logged_when_an_overflow_lowers_it(ranks):
    trainer = toy_trainer(size=2)
    trainer.backend.loss_scale.load(1024.0, 0)
    trainer.add_event_handler(
        Events.GRADIENTS_COMPUTED(once=[2, 3]), lambda: trainer.gradients.apply_(lambda g: g.fill_(math.inf))
    )
    log = watched(ranks, trainer, per_update(ranks, *[[1, 1]] * 4))
    # DeepSpeed lets the first overflow pass before it halves.
    lowered = (1024, 512) if ranks.layout.is_zero else (512, 256)
    assert log.scalars["train/loss_scale"] == {1: 1024, 2: lowered[0], 3: lowered[1], 4: lowered[1]}
    assert log.scalars["train/skipped_updates"] == {1: 0, 2: 1, 3: 2, 4: 2}


@on_ranks([CPU, DDP])
def test_speed_waiting_and_memory_follow_the_slowest_and_largest_rank(ranks):
    x, y = ragged_data(24)
    is_last, marks = ranks.rank == ranks.size - 1, []

    def slow_collate(samples):
        time.sleep(0.05 * is_last)
        return torch.utils.data.default_collate(samples)

    model = Net()
    trainer = create_supervised_trainer(model, sgd(model), nn.CrossEntropyLoss(), global_batch_size=8)
    trainer.add_event_handler(Events.ITERATION_STARTED, lambda: time.sleep(0.1))
    with TensorboardLogger(ranks.tmp) as logger:
        logger.watch(trainer, histograms_every=None)
        trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: marks.append(time.perf_counter()))
        trainer.run(loader_of(x, y, collate_fn=slow_collate))
    log = {tag: values[3] for tag, values in read_log(ranks).scalars.items() if 3 in values}
    wait, seconds = 0.05 * 4 / ranks.size, max(ranks.gather(marks[2] - marks[0]))
    assert 0.99 * wait <= log["speed/data_wait_seconds"] <= seconds / 2 - 0.09
    assert 0.9 * 16 / seconds <= log["speed/samples_per_second"] <= 8 / (0.099 + wait)
    targets_per_sample = (y[8:] != -100).sum().item() / 16
    assert log["speed/targets_per_second"] == pytest.approx(log["speed/samples_per_second"] * targets_per_sample, 1e-5)
    process = pytest.importorskip("resource").getrusage(0).ru_maxrss / 1024
    assert log["memory/peak_mb"] == pytest.approx(max(ranks.gather(process)), rel=0.05)


@on_ranks(ALL)
def test_a_sampled_update_ratio_is_the_same_on_any_layout_and_near_the_exact_one(ranks):
    def attach(logger, trainer, model):
        for tag, options in {"part": {"max_elements": 2000}, "modules": {"depth": 1}}.items():
            handler = UpdateRatioHandler(model, tag, **options)
            # Two attachments of one handler must not share its copy of the weights.
            logger.attach(trainer, handler, Events.EPOCH_COMPLETED)
            logger.attach(trainer, handler, Events.STEP_COMPLETED)

    before = Net(width=40).state_dict()
    log, updates = logged_run(ranks, attach, Net(width=40), samples=24)
    change = {name: (updates[1].weights[name] - before[name]).flatten() for name in before}
    name = "blocks.1.fc.weight"
    # The small tensors take 606 elements; the two of 1,600 may have 697 each, so every third is taken.
    sampled = (change[name][::3].norm() / before[name].flatten()[::3].norm()).item()
    assert log.of("part/update_ratio", name)[1] == pytest.approx(sampled, rel=1e-4)
    assert sampled == pytest.approx((change[name].norm() / before[name].norm()).item(), rel=0.1)
    sizes = [torch.cat([t[n].flatten() for n in t if n.startswith("blocks")]).norm() for t in (change, before)]
    assert log.scalars["modules/update_ratio/blocks"][1] == pytest.approx((sizes[0] / sizes[1]).item(), rel=1e-4)


class Recomputing(Net):
    def __init__(self):
        super().__init__()
        self.relu = nn.ReLU()

    def forward(self, x):
        hidden = self.relu(self.embed(x))
        return self.finish(self.blocks[1](checkpoint(self.blocks[0], hidden, use_reentrant=False)))


@on_ranks(ALL)
def test_activation_statistics_cover_the_global_batch_once(ranks):
    twin, outputs = Recomputing().double(), {}

    def attach(logger, trainer, model):
        logger.attach(trainer, ActivationStatsHandler(model), Events.ITERATION_COMPLETED(after=1))
        blocks = ActivationStatsHandler(model, "blocks", lambda name, module: isinstance(module, Block))
        logger.attach(trainer, blocks, Events.EPOCH_COMPLETED)

    log, updates = logged_run(ranks, attach, Recomputing())
    leaves = {"embed", "relu", "blocks.0.fc", "blocks.1.fc", "gate", "head"}
    assert log.names("activations_mean") == leaves and log.names("blocks/activations_std") == {"blocks.0", "blocks.1"}
    for name in leaves:
        twin.get_submodule(name).register_forward_hook(lambda m, args, out, name=name: outputs.update({name: out}))
    # The third window is short, so some ranks run fillers.
    for step in (2, 3):
        twin.load_state_dict(updates[step - 1].weights)
        twin(windows_of(*ragged_data(), 24)[step - 1][0].double())
        for name, out in outputs.items():
            stats = {"mean": out.mean(), "std": out.std(correction=0), "max_abs": out.abs().max()}
            for stat, value in (stats | {"zero_share": (out == 0).double().mean()}).items():
                assert log.of(f"activations_{stat}", name)[step] == pytest.approx(value.item(), 1e-4, 1e-6), name
    assert list(log.of("activations_mean", "relu")) == [2, 3]


@on_ranks([CPU])
def test_activations_of_a_compiled_model_count_nan_apart_and_ignore_an_evaluation(ranks):
    model = nn.Sequential(nn.Identity(), nn.Linear(2, 1))
    compiled = torch.compile(model, backend="eager")
    trainer = create_supervised_trainer(compiled, sgd(model), lambda y_pred, y: y_pred.mean())
    evaluator = create_supervised_evaluator(model)
    trainer.add_event_handler(Events.BACKWARD_COMPLETED, lambda: evaluator.run(toy_batches([[100, 100]])))
    with TensorboardLogger(ranks.tmp) as logger:
        logger.attach(trainer, ActivationStatsHandler(compiled), Events.ITERATION_COMPLETED(once=2))
        trainer.run(toy_batches([[1, 1]], [[1, 3], [math.nan, 5]]))
    log = read_log(ranks)
    assert log.scalars["activations_mean/0"] == {2: 3} and log.scalars["activations_nonfinite/0"] == {2: 1}
    assert not any(module._forward_hooks for module in model)


def noise_scale_by_hand(model, batches):
    """From each batch's own mean gradient, as the weighted spread around the mean of all."""
    gradients, counts = [], torch.tensor([(y != -100).sum() for _, y in batches], dtype=torch.float64)
    for x, y in batches:
        parts = torch.autograd.grad(nn.functional.cross_entropy(model(x.double()), y), model.parameters())
        gradients.append(torch.cat([part.flatten() for part in parts]))
    shares, gradients = counts / counts.sum(), torch.stack(gradients)
    mean = shares @ gradients
    variance = shares @ (gradients - mean).square().sum(1) / (len(batches) - 1)
    return (variance * sum(len(x) for x, _ in batches) / (mean @ mean - variance)).item()


@on_ranks(ALL + BF16 + FP16)
def test_the_noise_scale_of_ragged_batches_equals_a_plain_computation(ranks):
    x, y = ragged_data(21)  # Eleven batches, so one rank runs a filler.
    y = y.clamp(max=1)  # Something to learn.
    model = Net()
    expected = noise_scale_by_hand(copy.deepcopy(model).double(), windows_of(x, y, 2))
    trainer = create_supervised_trainer(model, sgd(model), nn.CrossEntropyLoss(), global_batch_size=24)
    trainer.backend.loss_scale.load(256.0, 0)
    trainer.add_event_handler(Events.GRADIENTS_COMPUTED, lambda: trainer.gradients.scale_(0.5))
    with TensorboardLogger(ranks.tmp) as logger:
        logger.attach(trainer, NoiseScaleHandler(), Events.ITERATION_COMPLETED)
        trainer.run(loader_of(x, y))
    tolerance = {"no": 1e-4, "fp16": 0.02, "bf16": 0.1}[ranks.layout.precision]
    assert read_log(ranks).scalars["train/noise_scale"] == pytest.approx({1: expected}, rel=tolerance)


@on_ranks(MAIN)
def test_the_noise_scale_finds_a_known_value(ranks):
    # A sample's gradient is the sample: 400 elements of mean 1 and variance 25, so the scale is 25.
    x = 1 + 5 * torch.randn(960, 400, generator=torch.Generator().manual_seed(0))
    trainer = toy_trainer(size=400, global_batch_size=96)
    with TensorboardLogger(ranks.tmp) as logger:
        logger.attach(trainer, NoiseScaleHandler(smoothing=1), Events.ITERATION_COMPLETED)
        trainer.run(loader_of(x, torch.zeros(960), batch_size=24))
    assert read_log(ranks).scalars["train/noise_scale"][10] == pytest.approx(25, rel=0.06)


class Twice(Net):
    reentrant = False

    def forward(self, x):
        hidden = self.embed(x)
        for block in (*self.blocks, self.blocks[0]):
            hidden = checkpoint(block, hidden, use_reentrant=True) if self.reentrant else block(hidden)
        return self.finish(hidden)


@on_ranks(ALL)
def test_the_noise_scale_of_a_module_that_runs_twice_is_right_or_refused(ranks):
    x, y = ragged_data(24)
    y = y.clamp(max=1)
    model = Twice()
    expected = noise_scale_by_hand(copy.deepcopy(model).double(), windows_of(x, y, 2))
    model.reentrant = ranks.layout == CPU
    trainer = create_supervised_trainer(model, sgd(model), nn.CrossEntropyLoss(), global_batch_size=24)
    with TensorboardLogger(ranks.tmp) as logger:
        logger.attach(trainer, NoiseScaleHandler(), Events.ITERATION_COMPLETED)
        if model.reentrant or ranks.layout.config == FSDP1.config:
            with pytest.raises(ConfigurationError, match="arrives in parts"):
                trainer.run(loader_of(x, y))
            return
        trainer.run(loader_of(x, y))
    assert read_log(ranks).scalars["train/noise_scale"] == pytest.approx({1: expected}, rel=1e-4)


@on_ranks([CPU])
def test_the_noise_scale_is_refused_with_one_batch_per_update(ranks):
    model = Toy()
    trainer = create_supervised_trainer(model, sgd(model), lambda y_pred, y: y_pred.mean())
    with TensorboardLogger(ranks.tmp) as logger:
        logger.attach(trainer, NoiseScaleHandler(), Events.ITERATION_COMPLETED(every=100))
        with pytest.raises(ConfigurationError, match="only one"):
            trainer.run(toy_batches([1], [2]))
    assert trainer.state.iteration == 0


@on_ranks([CPU])
def test_two_activation_handlers_leave_the_compiler_switched_on(ranks):
    def attach(logger, trainer, model):
        for tag in ("a", "b"):
            logger.attach(trainer, ActivationStatsHandler(model, tag), Events.ITERATION_COMPLETED)

    torch.compiler.reset()
    logged_run(ranks, attach)
    graphs = []
    torch.compile(lambda x: x + 1, backend=lambda graph, inputs: graphs.append(graph) or graph)(torch.ones(1))
    assert graphs
