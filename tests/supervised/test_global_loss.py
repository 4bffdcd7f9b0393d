"""`global_loss`. tests/supervised/test_features.py has the scripts that run on every layout."""

import copy
import dataclasses
from collections import namedtuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import cross_entropy, normalize
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import disttrain
from disttrain import ConfigurationError, Events, create_supervised_evaluator, create_supervised_trainer, global_loss
from disttrain.handlers import ActivationStatsHandler, NoiseScaleHandler, TensorboardLogger
from disttrain.losses.joining import Joiner
from disttrain.metrics import Loss
from disttrain.runtime import rng
from tests import features
from tests.event_logs import read_log
from tests.exactness import ALL, check_against_reference
from tests.features import EPOCHS, Towers, in_plain_torch, info_nce
from tests.layouts import CPU, DDP, FSDP, FSDP1, MAIN, MAIN_DEVICES, THREE_RANKS, ZERO2, ZERO3
from tests.ranks import on_ranks
from tests.support import (
    Net,
    loader_of,
    ragged_data,
    record,
    reference_run,
    sgd,
    stops,
    update_error,
    warns,
    weights_of,
)

pytestmark = pytest.mark.per_backend

FAMILIES = [CPU, DDP, FSDP, FSDP1, ZERO2, ZERO3]
SIZES = [5, 3, 4, 2, 1, 6, 2, 3, 4, 1, 2]


def spread(output, y):
    """No weighting of the batches gives this."""
    return cross_entropy(output - output.mean(0), y) + output.std(0).mean()


@on_ranks([layout for layout in ALL if layout.device == "cpu"])
def test_dropout_and_ragged_batches_with_fillers(ranks):
    """The reference makes one graph of all batches, each with the masks of its place in the data."""
    x, y = ragged_data(sum(SIZES))
    batches, per_window = list(zip(x.split(SIZES), y.split(SIZES), strict=True)), 2 * ranks.size
    plain = Towers(dropout=0.3)
    start, optimizer = copy.deepcopy(plain.state_dict()), sgd(plain, 0.2, weight_decay=0.1)
    for first in range(0, len(batches), per_window):
        outputs = []
        for position, (inputs, _) in list(enumerate(batches))[first : first + per_window]:
            torch.manual_seed(rng.derive(7, "forward", 0, position))
            outputs.append(plain(inputs))
        pair = [torch.cat([output["pair"][side] for output in outputs]) for side in (0, 1)]
        optimizer.zero_grad()
        info_nce({"pair": pair, "scale": outputs[0]["scale"]}, pair[0]).backward()
        optimizer.step()

    model = Towers(dropout=0.3)
    with warns():
        trainer = create_supervised_trainer(
            model, sgd(model, 0.2, weight_decay=0.1), global_loss(info_nce), gradient_accumulation_steps=2, seed=7
        )
        trainer.run(batches)
    assert update_error(start, weights_of(trainer), plain.state_dict()) < 1e-5
    assert torch.equal(weights_of(trainer)["idle.weight"], start["idle.weight"])


@on_ranks(FAMILIES + THREE_RANKS[:2] + MAIN_DEVICES)
def test_one_batch_per_rank_runs_forward_once(ranks):
    feature, expected = features.Contrastive(), in_plain_torch(features.Contrastive)
    # That check runs a batch again if a module's attributes change, as they do under ZeRO-3.
    trainer, passes = feature.trainer(skip_checks=["replicas"]), []
    trainer.model.idle.register_forward_hook(lambda *_: passes.append(torch.is_grad_enabled()))
    trainer.run(loader_of(*ragged_data(), 24 // ranks.size), max_epochs=EPOCHS)
    assert passes == [True] * 6
    assert update_error(expected.start, weights_of(trainer), expected.weights) < 1e-5


@on_ranks(MAIN)
def test_the_loss_sees_the_window_once_in_the_datas_order_and_draws_alike(ranks):
    model, calls = Net(), []

    def loss_fn(output, y):
        calls.append((y["id"].tolist(), y["name"], torch.rand(()).item(), np.random.rand()))
        return output.std(0).mean()

    data = [(x, {"id": index, "name": f"n{index}"}) for index, x in enumerate(ragged_data(27)[0])]
    trainer = create_supervised_trainer(model, sgd(model), global_loss(loss_fn), global_batch_size=12, seed=0)
    trainer.run(DataLoader(data, 2))
    windows = [list(range(first, min(first + 12, 27))) for first in (0, 12, 24)]
    assert [call[:2] for call in calls] == [(ids, [f"n{index}" for index in ids]) for ids in windows]
    assert ranks.gather(calls) == [calls] * ranks.size and len({call[2] for call in calls}) == 3


class Stateful(Net):
    """It counts its batches in a buffer, iterates a spectral norm, edits its input, and recomputes a block."""

    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(()))
        self.head = nn.utils.parametrizations.spectral_norm(self.head)

    def forward(self, x):
        self.seen += 1
        return self.finish(checkpoint(self.blocks, self.embed(x.mul_(2)), use_reentrant=False))


@on_ranks([CPU, DDP, FSDP, ZERO2])
def test_the_first_pass_leaves_no_trace(ranks):
    model, (x, y) = Stateful(), ragged_data(48)
    start = {name: p.detach().clone() for name, p in model.named_parameters()}
    expected = reference_run(model, sgd, spread, list(zip(x.split(24), y.split(24), strict=True)))
    trainer = create_supervised_trainer(
        model, sgd(model), global_loss(spread), global_batch_size=24, skip_checks="replicas"
    )
    with TensorboardLogger(ranks.tmp) as logger:
        logger.attach(trainer, ActivationStatsHandler(model, whitelist=["embed"]), Events.ITERATION_COMPLETED(once=1))
        trainer.run(loader_of(x, y))
    assert update_error(start, weights_of(trainer), expected[-1].weights) < 1e-5
    assert model.seen == 24 // ranks.size
    embedded = 2 * x[:24] @ start["embed.weight"].T + start["embed.bias"]
    assert read_log(ranks).of("activations_mean", "embed") == {1: pytest.approx(embedded.mean().item(), rel=1e-4)}


class OwnGenerator(Net):
    def __init__(self, noisy):
        super().__init__()
        self.sources, self.noisy = (lambda generator: lambda: generator)(torch.Generator()), noisy

    def forward(self, x):
        return super().forward(x + self.noisy * 0.01 * torch.randn(x.shape, generator=self.sources()))


@on_ranks(MAIN)
def test_a_second_pass_that_differs_on_one_rank_is_refused_on_all(ranks):
    model = OwnGenerator(noisy=ranks.rank == ranks.size - 1)
    trainer = create_supervised_trainer(model, sgd(model), global_loss(spread), global_batch_size=8)
    start = weights_of(trainer)
    with pytest.raises(ConfigurationError, match=r"the two passes differ.*source of its own"):
        trainer.run(loader_of(*ragged_data()))
    assert all(torch.equal(weight, start[name]) for name, weight in weights_of(trainer).items())
    model.noisy = False
    assert trainer.run(loader_of(*ragged_data()), max_iters=3).skipped_updates == 0


def test_the_guard_can_be_switched_off():
    model = OwnGenerator(noisy=True)
    trainer = create_supervised_trainer(
        model, sgd(model), global_loss(spread), global_batch_size=8, skip_checks=["second_pass"]
    )
    assert trainer.run(loader_of(*ragged_data())).iteration == 7


@on_ranks([CPU, DDP])
def test_a_handler_that_adds_a_term_to_each_batch(ranks):
    class WithPenalty(nn.Module):
        def forward(self, output, y):
            return 0.5 * spread(output, y) + output.square().mean()

    model, (x, y) = Net(), ragged_data(45)
    start = copy.deepcopy(model.state_dict())
    expected = reference_run(model, sgd, WithPenalty(), list(zip(x.split(24), y.split(24), strict=True)))
    trainer = create_supervised_trainer(model, sgd(model), global_loss(spread), global_batch_size=24)

    @trainer.on(Events.LOSS_COMPUTED)
    def add_penalty(engine):
        micro = engine.state.micro_batch
        micro.loss = 0.5 * micro.loss + micro.y_pred.square().mean()

    losses = record(trainer, "loss")
    trainer.run(loader_of(x, y, 4))
    assert losses == pytest.approx([update.loss for update in expected], rel=1e-5)
    assert update_error(start, weights_of(trainer), expected[-1].weights) < 1e-5


@on_ranks([CPU, DDP], reduction=["mean", "sum"])
def test_a_loss_of_torch_is_a_global_loss_too(ranks, reduction):
    model, loss_fn = Net(), nn.CrossEntropyLoss(reduction=reduction)
    x, y = ragged_data(24)
    expected = loss_fn(model(x), y).item()
    trainer = create_supervised_trainer(model, sgd(model), global_loss(loss_fn), global_batch_size=24)
    assert trainer.run(loader_of(x, y)).loss == pytest.approx(expected, rel=1e-5)


@on_ranks([CPU, DDP, FSDP, ZERO3])
def test_clip_of_transformers(ranks):
    from transformers import CLIPConfig, CLIPModel

    def build():
        torch.manual_seed(0)
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        text = sizes | {"vocab_size": 20, "max_position_embeddings": 6, "eos_token_id": 2, "bos_token_id": 0}
        vision = sizes | {"image_size": 4, "patch_size": 2}
        return CLIPModel(CLIPConfig(text_config=text, vision_config=vision, projection_dim=6))

    def embed(model, x):
        output = model(input_ids=x[0], pixel_values=x[1])
        return output.text_embeds, output.image_embeds, model.logit_scale.exp()

    def loss_fn(output, y):
        logits, right = output[2] * output[0] @ output[1].T, torch.arange(len(output[0]))
        return (cross_entropy(logits, right) + cross_entropy(logits.T, right)) / 2

    generator = torch.Generator().manual_seed(0)
    words, images = torch.randint(3, 20, (20, 5), generator=generator), torch.randn(20, 3, 4, 4, generator=generator)
    plain = build().double()
    start, optimizer = copy.deepcopy(dict(plain.named_parameters())), sgd(plain, 0.003)
    for part in (slice(12), slice(12, 20)):
        optimizer.zero_grad()
        plain(input_ids=words[part], pixel_values=images[part].double(), return_loss=True).loss.backward()
        optimizer.step()
    model = build()
    trainer = create_supervised_trainer(
        model,
        sgd(model, 0.003),
        global_loss(loss_fn),
        global_batch_size=12,
        model_fn=embed,
        prepare_batch=lambda batch: (batch, None),
    )
    trainer.run(DataLoader(TensorDataset(words, images), 3))
    assert update_error(start, weights_of(trainer), dict(plain.named_parameters())) < 1e-5


@on_ranks([*MAIN, THREE_RANKS[0]], kind=[features.Contrastive])
def test_the_metric_sees_all_the_data_at_once(ranks, kind):
    model, (x, y) = Towers(), ragged_data()
    expected = info_nce(model(x), y).item()
    evaluator = create_supervised_evaluator(model, {"loss": Loss(global_loss(info_nce))})
    with warns():
        assert evaluator.run(loader_of(x, y)).metrics == {"loss": pytest.approx(expected, rel=1e-5)}


def test_a_coupled_loss_needs_no_mark():
    with warns():
        check_against_reference(Net(), loss_fn=spread)


# Each is a model_transform, and the message that it earns.
UNJOINABLE = {
    "time first": (lambda out: out.transpose(0, 1), r"y_pred has the shape \[5, 2, 4\] in a batch of 2"),
    "stacked views": (lambda out: torch.cat([out, out]), "two views as a pair"),
    "a mean": (lambda out: {"a": [out, out.mean()]}, r"gets y_pred\['a'\]\[1\] once.*differs between them"),
    "padding": (lambda out: out[:, :, : 1 + int(out[0, 0, 0] > out[1, 0, 0])], "pad all to one length"),
    "a number": (lambda out: (out, out[0, 0, 0].item()), r"y_pred\[1\] .* a float that differs"),
}


@on_ranks([CPU, DDP], name=list(UNJOINABLE))
def test_what_cannot_be_joined_is_refused(ranks, name):
    model, (transform, message) = Net(), UNJOINABLE[name]
    loss_fn = global_loss(lambda out, y: sum(t.sum() for t in disttrain.nested.tensors(out)))
    trainer = create_supervised_trainer(model, sgd(model), loss_fn, global_batch_size=24, model_transform=transform)
    with pytest.raises(ConfigurationError, match=message):
        trainer.run(loader_of(*ragged_data()))


class Keeping(Net):
    def forward(self, x):
        hidden = self.blocks(self.embed(x))
        self.kept = {"hidden": hidden.square().mean(), "input": self.side(x).mean(), "weights": self.side.weight.norm()}
        return self.finish(hidden)


@on_ranks(FAMILIES, kept=["hidden", "input", "weights"])
def test_an_activation_that_is_not_in_y_pred_stops(ranks, kept):
    model = Keeping()
    model.side = nn.Linear(6, 2)
    loss_fn = global_loss(lambda output, y: spread(output, y) + model.kept[kept])
    trainer = create_supervised_trainer(model, sgd(model), loss_fn, global_batch_size=12)
    with warns() if kept == "weights" else stops("a value from the model's forward pass that is not in y_pred"):
        trainer.run(loader_of(*ragged_data(24), 3))


@on_ranks([CPU, DDP], batch_size=[5])
def test_prototypes_with_as_many_rows_as_a_batch_stop(ranks, batch_size):
    model = Net()
    trainer = create_supervised_trainer(
        model,
        sgd(model),
        global_loss(lambda output, y: spread(output[0], y) + output[1].sum() + output[2].sum()),
        model_fn=lambda model, x: (model(x), 0 * model(x), model.head.weight * 1),
        global_batch_size=20,
    )
    with stops(r"joins y_pred\[2\] along the samples.*the same in every batch"):
        trainer.run(loader_of(*ragged_data(40), batch_size))


def test_bad_arguments(tmp_path):
    model = Net()
    with pytest.raises(ConfigurationError, match="function or a module instance"):
        global_loss(nn.MSELoss)
    for make in (lambda **given: create_supervised_trainer(model, sgd(model), **given), Loss):
        with pytest.raises(ConfigurationError, match="needs no count_fn"):
            make(loss_fn=global_loss(spread), count_fn=len)
    trainer = create_supervised_trainer(model, sgd(model), global_loss(spread), global_batch_size=8)
    with (
        TensorboardLogger(tmp_path) as logger,
        pytest.raises(ConfigurationError, match="compares the samples of all of them"),
    ):
        logger.attach(trainer, NoiseScaleHandler(), Events.ITERATION_COMPLETED)
        trainer.run(loader_of(*ragged_data()))


Pair = namedtuple("Pair", "left right")


@dataclasses.dataclass
class Output:
    pair: Pair
    normal: torch.distributions.Normal
    names: list
    boxes: list
    ids: np.ndarray
    kind: str = "the same"


def output_of(ids):
    rows = torch.tensor(ids, dtype=torch.float32)[:, None].expand(-1, 3)
    return Output(
        pair=Pair(normalize(rows + 1), {"none": None, "scale": torch.tensor(2.0)}),
        normal=torch.distributions.Normal(rows, rows + 1),
        names=[f"n{id}" for id in ids],
        boxes=[{"box": torch.full((7 + id % 2, 4), id)} for id in ids],
        ids=np.array(ids),
    )


@given(st.lists(st.integers(1, 4), min_size=1, max_size=5))
def test_joined_batches_are_the_one_batch(sizes):
    ids = torch.arange(sum(sizes))
    found = Joiner(sizes).join([output_of(part.tolist()) for part in ids.split(sizes)], "y_pred")
    expected = output_of(ids.tolist())
    assert (found.names, found.kind, found.ids.tolist()) == (expected.names, expected.kind, ids.tolist())
    torch.testing.assert_close(found.boxes, expected.boxes)
    torch.testing.assert_close((found.pair.left, found.pair.right), (expected.pair.left, expected.pair.right))
    assert found.normal.batch_shape == (len(ids), 3)
    torch.testing.assert_close(found.normal.entropy(), expected.normal.entropy())


def test_memory_is_that_of_one_batch_at_ten_times_the_window():
    from benchmarks.caching import Encoder, one_update, peak_bytes

    plain, short, long = (peak_bytes(one_update(Encoder(2, 64), *run)) for run in ((2, False), (2, True), (20, True)))
    assert plain > 2**22 and short < 1.05 * plain and long < 1.15 * plain


@pytest.mark.slow
def test_a_batch_of_4096_in_pieces_of_64():
    (x, y), model = ragged_data(4096), Towers()
    expected = reference_run(model, sgd, info_nce, [(x, y)])
    trainer = create_supervised_trainer(model, sgd(model), global_loss(info_nce), global_batch_size=4096)
    assert trainer.run(loader_of(x, y, 64)).loss == pytest.approx(expected[0].loss, rel=1e-5)
    assert update_error(Towers().state_dict(), weights_of(trainer), expected[0].weights) < 1e-5
