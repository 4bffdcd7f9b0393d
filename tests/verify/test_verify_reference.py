"""verify's reference is a plain loop over the loader's batches, and it agrees only with proof."""

import json
import random

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from disttrain import create_supervised_trainer
from disttrain.verify.verdict import as_json, as_text
from tests.layouts import DDP, FSDP
from tests.support import CLASSES, TOKENS, Net, loader_of, ragged_data, sgd
from tests.verifying import precision, verified_on, verify_here


def train(model, wrong=False, loader=None, loss_fn=None):
    options = {"count_fn": len} if wrong else {}
    trainer = create_supervised_trainer(
        model, sgd(model, 0.1), loss_fn or nn.CrossEntropyLoss(), global_batch_size=16, skip_checks="all", **options
    )
    trainer.run(loader or loader_of(*ragged_data(48), 4))


class Drawing(Net):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.finish(self.layer(self.blocks, self.embed(x)))


def stochastic_depth(blocks, h):
    return h + blocks(h) * h.new_empty(len(h), 1, 1).bernoulli_(0.8)


RANDOM_LAYERS = {
    "stochastic depth": stochastic_depth,
    "checkpointed": lambda blocks, h: checkpoint(stochastic_depth, blocks, h, use_reentrant=False),
    "noise": lambda blocks, h: blocks(h + torch.randn_like(h) + torch.normal(h, 0.1).detach()),
    "a mask": lambda blocks, h: blocks(h * (torch.rand(h.shape[:2]) > 0.3)[..., None]),
    "a time step": lambda blocks, h: blocks(h + torch.randint(9, (len(h),))[:, None, None]),
    "LayerDrop": lambda blocks, h: blocks(h) * random.random(),
}


@pytest.mark.parametrize("layer", RANDOM_LAYERS)
def test_random_layers_are_proven_and_hide_no_wrong_count(layer):
    right, wrong = (verify_here(lambda w=w: train(Drawing(RANDOM_LAYERS[layer]), w), updates=2) for w in (False, True))
    assert right.outcome == "agree" and len(right.plain_checks) == 4, as_text(right)
    assert (wrong.outcome, wrong.difference.cause) == ("different", "count_fn"), as_text(wrong)


@pytest.mark.parametrize("how", ["mixed", "stored"])
def test_the_plain_check_of_a_bf16_run_is_in_float32(how):
    x, y = ragged_data(48)

    def script(error):
        model = Net().bfloat16() if how == "stored" else Net()
        count_fn = lambda y: (y != -100).sum() * (1 + error * (y[0, 0] % 2))  # noqa: E731
        trainer = create_supervised_trainer(
            model, sgd(model, 0.1), nn.CrossEntropyLoss(), global_batch_size=16, count_fn=count_fn, skip_checks="all"
        )
        trainer.run(loader_of(x.bfloat16() if how == "stored" else x, y, 4))

    with precision("bf16" if how == "mixed" else "no"):
        right = verify_here(lambda: script(0), updates=1)
    with precision("bf16" if how == "mixed" else "no"):
        wrong = verify_here(lambda: script(0.05), updates=1)
    assert right.outcome == "agree" and max(row.gradient_error for row in right.plain_checks) < 1e-5, as_text(right)
    assert wrong.outcome == "different", as_text(wrong)


def batch_norm(wrong=False):
    torch.manual_seed(0)
    train(nn.Sequential(nn.BatchNorm1d(TOKENS), Net()), wrong)


def centred(wrong=False):
    train(Drawing(lambda blocks, h: blocks(h - h.mean(0))), wrong)


def moving_buffer(wrong=False):
    model = Net()
    model.register_buffer("shift", torch.zeros(CLASSES, 1))
    model.register_forward_hook(lambda module, x, y_pred: y_pred + module.shift[0].add_(0.1) * y_pred.detach())
    train(model, wrong)


def ragged_loader(per_token):
    x, y = ragged_data(48)
    samples = [(x[n, :length], y[n, :length] if per_token else y[n, 0]) for n, length in enumerate((y != -100).sum(1))]

    def collate(samples):
        inputs, targets = zip(*samples, strict=True)
        return pad_sequence(inputs, True), pad_sequence(targets, True, -100) if per_token else torch.stack(targets)

    return DataLoader(samples, 2, collate_fn=collate)


def unmasked_pooling(wrong=False):
    model = Net()
    model.register_forward_hook(lambda module, x, y_pred: y_pred.mean(2))
    train(
        model,
        wrong,
        loader=ragged_loader(False),
        loss_fn=lambda p, y: nn.functional.cross_entropy(p, y, reduction="sum" if wrong else "mean"),
    )


@pytest.mark.parametrize("script", [batch_norm, centred, moving_buffer, unmasked_pooling])
def test_a_model_that_sees_its_batch_is_proven_by_its_own_batches(script):
    right = verify_here(script, updates=2)
    assert right.outcome == "agree" and right.depends_on_the_batch, as_text(right)
    assert "batch size is a part of this model" in as_text(right)
    assert verify_here(lambda: script(wrong=True), updates=2).outcome == "different"


@verified_on([DDP, FSDP], [batch_norm])
def test_batch_norm_agrees_on_several_ranks_with_its_statistics(verdict, script, layout):
    assert verdict.outcome == "agree" and not any("Buffers" in line for line in verdict.not_covered), as_text(verdict)


def test_ragged_outputs_that_depend_on_the_padding_are_no_proof_and_no_fault():
    verdict = verify_here(
        lambda: train(Drawing(lambda blocks, h: blocks(h + h.mean(1, True))), loader=ragged_loader(True))
    )
    assert json.loads(as_json(verdict))["verdict"] == "no proof" and "NO PROOF" in as_text(verdict), as_text(verdict)
    plain = verify_here(lambda: train(Net(), loader=ragged_loader(True)))
    assert plain.outcome == "agree" and plain.depends_on_the_batch is False
