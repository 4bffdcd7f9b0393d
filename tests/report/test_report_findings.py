"""The report flags what was planted in real training runs, and nothing in healthy ones."""

import copy
import itertools
import runpy
import sys
from collections import OrderedDict
from statistics import median

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW
from torch.optim import lr_scheduler as schedulers

from disttrain import Events, NonFiniteError, create_supervised_trainer
from disttrain.handlers import ActivationStatsHandler, TensorboardLogger
from disttrain.report.event_files import read_folder
from tests.launching import ROOT
from tests.layouts import FP16, SHIPPED
from tests.ranks import on_ranks
from tests.reporting import digits, findings_of, mlp, report_json, report_text, train
from tests.support import Net, loader_of, ragged_data, reference_run, sgd, toy_batches, toy_trainer, windows_of


def assert_quiet(folder):
    """No findings, and not for want of data."""
    report = report_json(folder)
    assert (report["findings"], report["notes"]) == ([], []), report_text(folder)
    assert report["layers"] and all(row["update_ratio"] is not None for row in report["layers"])
    return report


def warm_up_and_decay(optimizer, total):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min(n / 15, (total - n) / (total - 15)))


def tokens():
    x, y = digits()
    return (x * 16).long().view(-1, 8, 8)[:, 2:6:2].flatten(1), y


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.positions = nn.Parameter(torch.zeros(8, 16))
        self.embed = nn.Linear(8, 16)
        layers = [nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, norm_first=True) for _ in range(2)]
        self.layers = nn.Sequential(*layers)
        self.head = nn.Linear(16, 10)

    def forward(self, x):
        return self.head(self.layers(self.embed(x.view(-1, 8, 8)) + self.positions).mean(1))


def test_the_digits_example_is_quiet(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["digits.py"])
    runpy.run_path(str(ROOT / "examples" / "digits.py"), run_name="__main__")
    (events,) = tmp_path.rglob("*tfevents*")
    assert_quiet(events.parent)


@pytest.mark.parametrize("kind", [SGD, Adam])
def test_a_conv_net_with_biases_before_batch_norm_is_quiet(tmp_path, kind):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Unflatten(1, (1, 8, 8)),
        *(nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU()),
        *(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(128, 10)),
    )
    train(tmp_path, model, kind(model.parameters(), lr=0.1 if kind is SGD else 0.01))
    assert assert_quiet(tmp_path)["last_loss"] < 1


def test_a_transformer_with_warm_up_decay_and_clipping_is_quiet(tmp_path):
    model = Transformer()
    train(tmp_path, model, AdamW(model.parameters(), lr=0.01), lr_scheduler=warm_up_and_decay, max_grad_norm=2.0)
    assert assert_quiet(tmp_path)["last_loss"] < 2


@pytest.mark.parametrize("rate", [1e-2, 2e-5])
def test_lora_on_frozen_weights_is_quiet(tmp_path, rate):
    from peft import LoraConfig, get_peft_model
    from transformers import BertConfig, BertForSequenceClassification

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    base = BertForSequenceClassification(BertConfig(vocab_size=17, num_labels=10, **sizes))
    model = get_peft_model(base, LoraConfig(r=2, target_modules=["query", "value"], task_type="SEQ_CLS"))
    optimizer = AdamW([p for p in model.parameters() if p.requires_grad], lr=rate)
    options = {"lr_scheduler": warm_up_and_decay, "model_transform": lambda output: output.logits}
    train(tmp_path, model, optimizer, updates=30, every=1, data=tokens(), **options)
    report = assert_quiet(tmp_path)
    assert [row["first_grad_norm"] for row in report["layers"] if "lora_A" in row["name"]] == [0] * 4
    assert any("word_embeddings" in name for name in report["frozen_layers"])


@pytest.mark.parametrize("schedule", [None, warm_up_and_decay])
@pytest.mark.parametrize(("depth", "every"), [(0, 1), (0, 5), (2, 1)])
def test_a_last_layer_that_starts_at_zero_is_quiet(tmp_path, depth, every, schedule):
    model = mlp(depth, width=64)
    for parameter in model[-1].parameters():
        nn.init.zeros_(parameter)
    train(tmp_path, model, Adam(model.parameters(), lr=0.003), updates=20, every=every, lr_scheduler=schedule)
    assert_quiet(tmp_path)


def test_a_layer_that_starts_tiny_is_quiet(tmp_path):
    model = mlp()
    for parameter in model[-1].parameters():
        nn.init.normal_(parameter, std=1e-5)
    train(tmp_path, model, Adam(model.parameters(), lr=0.003), 30)
    assert_quiet(tmp_path)


def test_a_run_that_is_still_warming_up_is_not_called_slow(tmp_path):
    model = mlp()
    optimizer = SGD(model.parameters(), lr=0.01)
    train(tmp_path, model, optimizer, 20, lr_scheduler=torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: n / 1e4))
    report = report_json(tmp_path)
    assert not report["findings"] and "still rising" in report["notes"][0]


@on_ranks([layout for layout in FP16 if layout.config in ("cpu", "deepspeed_zero2")])
def test_the_search_for_a_loss_scale_is_quiet(ranks):
    model = Net()

    def large_loss(y_pred, y):
        return 1000 * nn.functional.cross_entropy(y_pred, y)

    trainer = train(ranks.tmp, model, sgd(model, 1e-4), 24, 2, data=ragged_data(128), loss_fn=large_loss)
    ranks.barrier()
    assert assert_quiet(ranks.tmp)["skipped_updates"] == trainer.state.skipped_updates >= 5


@pytest.mark.parametrize("kind", [SGD, Adam])
def test_deep_sigmoids_vanish(tmp_path, kind):
    model = mlp(10, nn.Sigmoid)
    train(tmp_path, model, kind(model.parameters(), lr=0.1 if kind is SGD else 0.001))
    found = findings_of(tmp_path)
    assert list(found) == ["vanishing"]
    assert found["vanishing"][:3] == ["0", "2", "4"] and "18" not in found["vanishing"]


def test_one_starved_layer_vanishes(tmp_path):
    model = mlp(3)
    model[2].register_forward_hook(lambda module, x, y: y.detach() + 1e-7 * (y - y.detach()) + x[0])
    train(tmp_path, model, SGD(model.parameters(), lr=0.1))
    assert findings_of(tmp_path) == {"vanishing": ["2"]}


def test_a_rate_that_diverges_explodes(tmp_path):
    model, (x, y) = mlp(activation=nn.Identity), digits()
    with pytest.raises(NonFiniteError):
        data = (x, nn.functional.one_hot(y).float())
        train(tmp_path, model, SGD(model.parameters(), lr=8.0), every=1, data=data, loss_fn=nn.MSELoss())
    found = findings_of(tmp_path)
    assert found["exploding"] and "incidents" in found
    assert not found.keys() & {"vanishing", "absent", "not_moving"}


def test_large_initial_weights_explode(tmp_path):
    model = mlp(12)
    for layer in model[::2]:
        nn.init.normal_(layer.weight)
    train(tmp_path, model, Adam(model.parameters(), lr=0.001), 30)
    assert list(findings_of(tmp_path)) == ["exploding"]


def test_a_detach_leaves_gradients_absent(tmp_path):
    model = mlp(3)
    model[3].register_forward_hook(lambda module, x, y: y.detach())
    train(tmp_path, model, Adam(model.parameters(), lr=0.003), 30)
    assert findings_of(tmp_path) == {"absent": ["0", "2"]}


def test_relus_that_die_in_the_run_are_found_with_the_moment(tmp_path):
    def kill(trainer):
        trainer.on(Events.ITERATION_STARTED(once=18))(lambda: trainer.weights.set("0.bias", torch.full([32], -50.0)))

    model = mlp()
    train(tmp_path, model, SGD(model.parameters(), lr=0.1), prepare=kill)
    (finding,) = report_json(tmp_path)["findings"]
    assert finding["kind"] == "absent"
    assert "of `0` and `2.weight` was exactly zero in every log from update 20 on" in finding["message"]


def test_a_layer_that_the_optimizer_lacks_does_not_move(tmp_path):
    model = mlp()
    train(tmp_path, model, Adam(model[2:].parameters(), lr=0.003), 30)
    assert findings_of(tmp_path) == {"not_moving": ["0"]}


def test_a_tiny_rate_moves_nothing(tmp_path):
    model = mlp()
    train(tmp_path, model, Adam(model.parameters(), lr=1e-7), 30)
    assert findings_of(tmp_path) == {"not_moving": ["0", "2", "4"]}


def test_a_huge_rate_under_adam_moves_everything_too_fast(tmp_path):
    model = mlp(activation=nn.Tanh)
    train(tmp_path, model, Adam(model.parameters(), lr=0.5))
    assert findings_of(tmp_path)["too_fast"] == ["0", "2", "4"]


@pytest.mark.parametrize(("decay", "seen_in"), [(0, "A single update"), (1.5, "A typical late update")])
def test_one_group_with_a_high_rate_moves_too_fast(tmp_path, decay, seen_in):
    model = mlp(activation=nn.Tanh)
    hasty = {"params": model[2].parameters(), "lr": 0.3, "weight_decay": decay, "betas": (0.0 if decay else 0.9, 0.999)}
    train(tmp_path, model, AdamW([hasty, {"params": model[::4].parameters()}], lr=0.001))
    (finding,) = report_json(tmp_path)["findings"]
    assert (finding["kind"], finding["layers"]) == ("too_fast", ["2"]) and finding["message"].startswith(seen_in)


def test_a_low_limit_clips_nearly_every_update(tmp_path):
    model = mlp()
    train(tmp_path, model, Adam(model.parameters(), lr=0.003), 30, max_grad_norm=0.01)
    (finding,) = report_json(tmp_path)["findings"]
    assert finding["kind"] == "clipping" and "100%" in finding["message"] and "to 0.01." in finding["message"]


def test_a_bad_sample_is_an_incident_with_its_index(tmp_path):
    model, (x, y) = mlp(), copy.deepcopy(digits())
    x[123] = torch.nan
    train(tmp_path, model, Adam(model.parameters(), lr=0.003), 57, every=1, data=(x, y))
    report = report_json(tmp_path)
    assert [finding["kind"] for finding in report["findings"]] == ["incidents"]
    assert [(incident["stage"], 123 in incident["indices"]) for incident in report["incidents"]] == [("input", True)]

    model = mlp()
    train(tmp_path, model, Adam(model.parameters(), lr=0.003), 57, every=1)
    assert findings_of(tmp_path) == {}, "the record is from a run that was replaced"


def test_updates_without_targets_are_many_skips(tmp_path):
    model, (x, y) = mlp(), digits()
    train(tmp_path, model, Adam(model.parameters(), lr=0.003), data=(x, y.where(torch.arange(len(y)) < 40, -100)))
    assert list(findings_of(tmp_path)) == ["skipping"]


def test_weights_that_the_optimizer_ruins_are_named(tmp_path):
    model = mlp()
    # A pixel that is always blank has no gradient, and without eps Adam divides 0 by 0.
    train(tmp_path, model, Adam(model.parameters(), lr=0.003, eps=0), 5, every=1)
    assert "0" in findings_of(tmp_path)["nonfinite_weights"]


class FaultyNet(Net):
    def finish(self, hidden):
        return (self.head(hidden) + 0 * self.gate(hidden)).transpose(1, 2)


@on_ranks(SHIPPED)
def test_every_layout_gives_the_report_of_plain_pytorch(ranks):
    model, (x, y), loss_fn = FaultyNet(), ragged_data(64), nn.CrossEntropyLoss()
    before = [{name: p.detach().double() for name, p in model.named_parameters()}]
    # An eighth update gets a NaN, and is skipped.
    expected = reference_run(model, sgd, loss_fn, windows_of(x, y, 8)[:7], max_grad_norm=0.05)
    before += [update.weights for update in expected]
    x[61] = torch.nan
    trainer = create_supervised_trainer(model, sgd(model), loss_fn, global_batch_size=8, max_grad_norm=0.05)
    with TensorboardLogger(ranks.tmp) as logger:
        logger.watch(trainer, norms_every=1)
        trainer.run(loader_of(x, y))
    ranks.barrier()

    def norm(tensors, layer):
        return torch.cat([tensors[f"{layer}.{part}"].flatten() for part in ("weight", "bias")]).norm().item()

    report = report_json(ranks.tmp)
    assert [(finding["kind"], finding["layers"]) for finding in report["findings"]] == [
        ("incidents", []),
        ("absent", ["gate"]),
    ]
    assert [(found["iteration"], found["indices"]) for found in report["incidents"]] == [(8, [60, 61])]
    assert (report["last_update"], report["skipped_updates"], report["notes"]) == (8, 1, [])
    assert report["last_loss"] == pytest.approx(expected[-1].loss, rel=1e-5)
    assert [row["name"] for row in report["layers"]] == ["embed", "blocks.0.fc", "blocks.1.fc", "gate", "head"]
    for row in report["layers"]:
        layer = row["name"]
        gradients = [norm(update.gradients, layer) for update in expected]
        steps = [{name: new[name] - old[name] for name in old} for old, new in itertools.pairwise(before)]
        ratios = [norm(step, layer) / norm(old, layer) for step, old in zip(steps, before, strict=False)]
        assert row["first_grad_norm"] == pytest.approx(gradients[0], rel=1e-4)
        assert row["max_grad_norm"] == pytest.approx(max(gradients), rel=1e-4)
        # Updates 4 to 7 are the later half of those applied. Weights are logged at the skipped one too.
        assert row["grad_norm"] == pytest.approx(median(gradients[3:]), rel=1e-4)
        assert row["weight_norm"] == pytest.approx(median(norm(before[n], layer) for n in (5, 6, 7, 7)), rel=1e-5)
        # The weight's and the bias's ratios are joined through norms from after the update.
        assert row["update_ratio"] == pytest.approx(median(ratios[3:]), rel=1e-2)


def rate_findings(folder, schedule, updates=300):
    trainer = toy_trainer(lr=0.1, lr_scheduler=schedule)
    with TensorboardLogger(folder) as logger:
        logger.watch(trainer, norms_every=None, histograms_every=None)
        trainer.run(toy_batches(*[[1]] * updates))
    return [finding["message"] for finding in report_json(folder)["findings"] if finding["kind"] == "learning_rate"]


@pytest.mark.parametrize(
    ("schedule", "numbers"),
    [
        (lambda o, n: schedulers.StepLR(o, 30), "from 0.1 to 0.0001 by update 91, and was 1e-10 at update 300"),
        (lambda o, n: schedulers.MultiStepLR(o, [30, 60, 80]), "by update 81"),
        (lambda o, n: schedulers.ExponentialLR(o, 0.9), "by update 67"),
        (lambda o, n: schedulers.PolynomialLR(o, 200), "to 0 by update 201"),
    ],
)
def test_a_schedule_that_was_meant_for_epochs_is_found(tmp_path, schedule, numbers):
    (message,) = rate_findings(tmp_path, schedule)
    assert numbers in message


@pytest.mark.parametrize(
    "schedule",
    [
        schedulers.CosineAnnealingLR,
        schedulers.PolynomialLR,
        lambda o, n: schedulers.PolynomialLR(o, n, power=4),
        lambda o, n: schedulers.OneCycleLR(o, 0.1, n),
        lambda o, n: schedulers.StepLR(o, int(0.3 * n)),
        lambda o, n: schedulers.CosineAnnealingWarmRestarts(o, 20),
    ],
)
def test_a_decay_that_fits_the_run_is_no_finding(tmp_path, schedule):
    assert rate_findings(tmp_path, schedule, updates=100) == []


def test_names_that_look_alike_have_a_row_each(tmp_path):
    names = ["a/b", "a%2Fb", "top10%"]
    model = nn.Sequential(OrderedDict({name: nn.Linear(64, 64) for name in names}))
    model.add_module("a", nn.Sequential(OrderedDict(b=nn.Linear(64, 64))))
    model.add_module("gate", nn.Linear(64, 10))
    model.gate_weight = nn.Parameter(torch.ones(3))
    train(tmp_path, model, sgd(model, 0.1), updates=1)
    rows = {row["name"]: row["weight_norm"] for row in report_json(tmp_path)["layers"]}
    sizes = {
        name: nn.utils.parameters_to_vector(model.get_submodule(name).parameters()).norm().item()
        for name in [*names, "a.b", "gate"]
    }
    assert rows == pytest.approx(sizes | {"gate_weight": 3**0.5}, rel=1e-5)
    assert {"weights_norm/a/b/weight", "weights_norm/top10%/bias"} <= read_folder(tmp_path).scalars.keys()


@pytest.mark.parametrize("lookalike", [False, True])
def test_a_slash_is_escaped_only_beside_a_lookalike(tmp_path, lookalike):
    model = nn.Sequential(OrderedDict({"a/b": nn.Linear(64, 64), "c/d": nn.Linear(64, 64)}))
    model.add_module("a" if lookalike else "e", nn.Sequential(OrderedDict(b=nn.Linear(64, 10, bias=False))))
    trainer = create_supervised_trainer(model, sgd(model, 0.1), nn.CrossEntropyLoss())
    with TensorboardLogger(tmp_path) as logger:
        logger.watch(trainer)
        logger.attach(trainer, ActivationStatsHandler(model, whitelist=["/"]), Events.ITERATION_COMPLETED)
        trainer.run([(torch.randn(2, 64), torch.tensor([0, 1]))])
    name = "a%2Fb" if lookalike else "a/b"
    expected = {f"weights_norm/{name}/bias", f"activations_mean/{name}", "weights_norm/c/d/bias"}
    assert expected <= read_folder(tmp_path).scalars.keys()
