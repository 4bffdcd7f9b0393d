"""`predict` gives each sample's output once and in order."""

import copy
import weakref

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import disttrain
from disttrain import ConfigurationError, DisttrainError, Events, create_supervised_trainer, predict
from tests.architectures import ARCHITECTURES
from tests.layouts import BF16, CPU, DDP, EVERY, FSDP, FSDP1, HSDP, ONE_SIM, SIM, ZERO2, ZERO3, ZERO3_TIGHT
from tests.ranks import on_ranks
from tests.support import Net, loader_of, ragged_data, sgd, weights_of

pytestmark = pytest.mark.per_backend

SHARDING = [FSDP, FSDP1, ZERO3]


def trainer_of(model, **options):
    return create_supervised_trainer(model, sgd(model), nn.CrossEntropyLoss(), **options)


def plain_copy(trainer):
    model = Net()
    model.load_state_dict(weights_of(trainer))
    return model


@on_ranks([*EVERY, *BF16, ONE_SIM, *SIM])
def test_each_sample_once_and_in_order_in_the_middle_of_training(ranks):
    x, y = ragged_data(13)
    trainer, undisturbed = trainer_of(Net()), trainer_of(Net())
    tolerance, seen = 1e-6 if ranks.layout.precision == "no" else 2e-2, []

    @trainer.on(Events.ITERATION_COMPLETED)
    def look():
        expected = plain_copy(trainer)(x).detach()
        seen.append(predict(trainer.model, loader_of(x, y, 3)))
        if ranks.rank == 0:
            torch.testing.assert_close(torch.stack(seen[-1]), expected, rtol=0, atol=tolerance)

    for engine in (trainer, undisturbed):
        engine.run(loader_of(x, y), max_iters=2)
    assert [len(outputs) for outputs in seen] == [0 if ranks.rank else 13] * 2 and trainer.model.training
    assert all(torch.equal(tensor, weights_of(undisturbed)[name]) for name, tensor in weights_of(trainer).items())


def generate(model, x):
    """Each batch ends after another number of tokens."""
    length = int(x["input_ids"].sum()) % 5 + 1
    return model.generate(
        x["input_ids"], attention_mask=x["attention_mask"], min_new_tokens=length, max_new_tokens=length
    )


def with_lora(model):
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model, LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM"))


@on_ranks([CPU, DDP, ZERO2, *SHARDING, HSDP, ZERO3_TIGHT], name=["t5", "qwen3", "lora"], shard=[True, False])
def test_generating_to_different_lengths(ranks, name, shard):
    architecture = ARCHITECTURES["qwen3" if name == "lora" else name]
    model = with_lora(architecture.build()) if name == "lora" else architecture.build()
    plain, loader = copy.deepcopy(model).eval(), architecture.loader(batch_size=1, count=5)
    expected = [generate(plain, batch)[0].tolist() for batch in loader]
    trainer = create_supervised_trainer(model, sgd(model, 0.01))
    found = predict(model, loader, model_fn=generate, shard=shard)
    assert [tokens.tolist() for tokens in found] == ([] if ranks.rank else expected)
    assert trainer.run(loader).loss > 0


@on_ranks(SHARDING)
def test_ranks_may_call_different_parts_and_the_scripts_hooks_run(ranks):
    x, y = ragged_data(7)
    model, plain = Net(), Net()
    for net in (model, plain):
        net.head.register_forward_hook(lambda module, inputs, output: output + 1)
    trainer_of(model)

    def branching(net, x):
        hidden = net.embed(x)
        for _ in range(int(x.abs().sum()) % 3):
            hidden = net.blocks[int(hidden.sum() > 0)](hidden)
        return net.finish(hidden)

    found = predict(model, loader_of(x, y, 1), model_fn=branching)
    of_a_part = predict(model.embed, DataLoader(x, 2))
    if ranks.rank == 0:
        torch.testing.assert_close(found, [branching(plain, row[None])[0] for row in x])
        torch.testing.assert_close(torch.stack(of_a_part), plain.embed(x))


@on_ranks([CPU, FSDP, ZERO3])
def test_a_frozen_model_and_one_without_a_trainer(ranks):
    x, _ = ragged_data(5)
    for model in (disttrain.frozen(Net()), Net(seed=ranks.rank)):
        found = predict(model, DataLoader([(row,) for row in x], 2))
        if ranks.rank == 0:
            torch.testing.assert_close(torch.stack(found), Net()(x))


@on_ranks([CPU, FSDP])
def test_a_callback_gets_the_batches_and_none_is_kept(ranks):
    x, y = ragged_data(21)
    sizes, alive, most_alive = [], [], []

    def take(outputs):
        sizes.append(len(outputs))
        alive.extend(map(weakref.ref, outputs))
        most_alive.append(sum(output() is not None for output in alive))

    assert predict(trainer_of(Net()).model, loader_of(x, y), callback=take) == []
    assert sizes == ([] if ranks.rank else [2] * 10 + [1]) and max(most_alive, default=0) <= 2 * ranks.size
    with pytest.raises(DisttrainError, match="callback: ZeroDivisionError"):
        predict(Net(), loader_of(x, y), callback=lambda outputs: 1 / 0)


def test_dicts_tuples_and_lists_are_split():
    architecture = ARCHITECTURES["gpt2"]
    model, loader = architecture.build(), architecture.loader(count=4)
    found = predict(model, loader, model_fn=lambda model, x: model(**x, output_hidden_states=True))
    first = model(**next(iter(loader)), output_hidden_states=True)
    assert len(found) == 4 and found[1].keys() == {"logits", "hidden_states"}
    torch.testing.assert_close(found[1]["hidden_states"], tuple(layer[1] for layer in first.hidden_states))
    rows = DataLoader(torch.arange(3.0).view(3, 1), 2)
    found = predict(
        nn.Identity(), rows, model_transform=lambda x: ([f"row {v:.0f}" for v in x[:, 0]], x.sum(), x.numpy())
    )
    assert found == [("row 0", None, [0]), ("row 1", None, [1]), ("row 2", None, [2])]


@on_ranks([CPU, DDP])
def test_what_cannot_be_returned_in_order_is_refused(ranks):
    x, y = ragged_data(6)
    for loader, options, message in [
        (loader_of(x, y, shuffle=True), {}, "shuffle=False"),
        (loader_of(x, y, 4, drop_last=True), {}, "drop_last=False"),
        (loader_of(x, y), {"model_transform": torch.flatten}, "has 40 rows, but the batch has 2 samples"),
        (loader_of(x, y), {"model_transform": torch.sum}, "nothing per sample"),
    ]:
        with pytest.raises(ConfigurationError, match=message):
            predict(Net(), loader, **options)


@on_ranks([*SHARDING, *BF16[2:4], BF16[-1]], kind=["compiled", "normed"])
def test_a_compiled_model_and_running_statistics(ranks, kind):
    x, y = ragged_data(8)
    plain = nn.Sequential(nn.BatchNorm1d(4), Net()) if kind == "normed" else Net()
    model = copy.deepcopy(plain) if kind == "normed" else torch.compile(Net(), backend="eager")
    trainer = trainer_of(model, skip_checks="all")
    trainer.run(loader_of(x, y))
    state, found = trainer.full_state_dict(), predict(model, loader_of(x, y, 3))
    if ranks.rank == 0:
        plain.load_state_dict(state)
        tolerance = 1e-6 if ranks.layout.precision == "no" else 3e-2
        torch.testing.assert_close(torch.stack(found), plain.eval()(x), rtol=0, atol=tolerance)
