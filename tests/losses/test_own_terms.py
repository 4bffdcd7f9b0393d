"""A term that the model itself reduces to one number is told if its items get unequal weights, and only then."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

from disttrain import create_supervised_evaluator, create_supervised_trainer
from disttrain.metrics import Loss
from tests.layouts import FSDP1, MAIN, ZERO3
from tests.ranks import on_ranks
from tests.support import Net, loader_of, ragged_data, sgd, told, update_error, weights_of

X, Y = ragged_data(48)
UNEQUAL = "The model computes a part of the loss itself.*count_fn"


def labelled(y):
    return (y != -100).sum()


def rows(scores, y):
    return scores.transpose(1, 2)[y != -100]


# Each is a mean over the labelled tokens, and ends in another of autograd's operations.
MEANS = {
    "nll_2d": functional.cross_entropy,
    "nll": lambda scores, y: functional.cross_entropy(rows(scores, y), y[y != -100]),
    "mean": lambda scores, y: rows(scores, y).square().mean(),
    "sum": lambda scores, y: rows(scores, y).square().sum() / labelled(y),
    "stack": lambda scores, y: torch.stack([rows(scores, y).square().mean()]).mean(),
    "mse": lambda scores, y: functional.mse_loss(rows(scores, y), 2 * rows(scores, y).detach()),
    "huber": lambda scores, y: functional.huber_loss(rows(scores, y), 2 * rows(scores, y).detach()),
    "smooth_l1": lambda scores, y: functional.smooth_l1_loss(rows(scores, y), 2 * rows(scores, y).detach()),
    "soft_margin": lambda scores, y: functional.soft_margin_loss(rows(scores, y), rows(scores, y).detach().sign()),
    "binary": lambda s, y: functional.binary_cross_entropy_with_logits(rows(s, y), rows(s, y).detach().sigmoid()),
}


def train(term, **options):
    """As torchvision's detectors do, the model takes the targets and returns only its terms."""
    model = Net()
    trainer = create_supervised_trainer(
        model,
        sgd(model),
        lambda terms, y: sum(terms.values()),
        global_batch_size=24,
        prepare_batch=lambda batch: (batch, {"labels": batch[1]}),
        model_fn=lambda model, batch: {"term": term(model(batch[0]), batch[1])},
        **options,
    )
    trainer.run(loader_of(X, Y, 4))


@pytest.mark.parametrize("name", MEANS)
def test_a_mean_over_other_items_is_told_until_count_fn_gives_them(name):
    term = MEANS[name]
    with told(UNEQUAL):
        train(term)
    with told():
        train(term, count_fn=lambda y: labelled(y["labels"]))


def test_terms_with_the_right_weights_are_silent():
    def mean_of_each_sample_s_mean(scores, y):
        return sum(functional.cross_entropy(one.T, labels) for one, labels in zip(scores, y, strict=True)) / len(y)

    with told():
        train(lambda scores, y: scores.square().mean())
        train(lambda scores, y: scores.square().sum() / len(y))
        train(mean_of_each_sample_s_mean, count_fn=lambda y: len(y["labels"]))


def test_a_temperature_and_a_penalty_on_the_weights_are_no_such_terms():
    model = Net()
    model.temperature = nn.Parameter(torch.zeros(1))
    trainer = create_supervised_trainer(
        model,
        sgd(model, 0.1),
        lambda out, y: functional.cross_entropy(out[0] / out[1], y) + 0.1 * out[2],
        global_batch_size=24,
        model_fn=lambda m, x: (m(x), m.temperature.exp().squeeze(), m.head.weight.square().sum()),
    )
    with told():
        trainer.run(loader_of(X, Y, 4))


def test_a_sum_among_the_outputs_that_the_loss_divides_is_silent():
    def loss_fn(outputs, y):
        return (outputs[0].square().sum() + outputs[1]) / len(y)

    model, options = Net(), {"model_fn": lambda model, x: (scores := model(x), scores.abs().sum())}
    with told():
        create_supervised_trainer(model, sgd(model, 0.01), loss_fn, global_batch_size=24, count_fn=len, **options).run(
            loader_of(X[:45], Y[:45], 4)
        )
        create_supervised_evaluator(model, {"loss": Loss(loss_fn, count_fn=len)}, **options).run(loader_of(X, Y, 4))


@on_ranks([*MAIN, FSDP1, ZERO3])
def test_a_language_model_s_own_loss(ranks):
    from transformers import LlamaConfig, LlamaForCausalLM

    def collate(sequences):
        labels = nn.utils.rnn.pad_sequence(sequences, batch_first=True, padding_value=-100)
        return {"input_ids": labels.clamp(min=0), "labels": labels}, labels

    def trained(**options):
        model = copy.deepcopy(plain)
        options |= {"global_batch_size": 12, "model_fn": lambda model, x: model(**x)}
        trainer = create_supervised_trainer(model, sgd(model, 0.1), lambda output, y: output.loss, **options)
        trainer.run(DataLoader(sequences, 3, collate_fn=collate))
        return weights_of(trainer)

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    plain = LlamaForCausalLM(LlamaConfig(vocab_size=31, initializer_range=0.2, **sizes))
    sequences = [torch.randint(31, (2 + index,)) for index in range(12)]
    with told(UNEQUAL):
        trained()
    with told():
        weights = trained(count_fn=lambda y: labelled(y[:, 1:]))
    start = copy.deepcopy(plain.state_dict())
    plain(**collate(sequences)[0]).loss.backward()
    sgd(plain, 0.1).step()
    assert update_error(start, weights, plain.state_dict()) < 1e-5
