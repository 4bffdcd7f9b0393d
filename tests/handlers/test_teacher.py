"""The average as a frozen model. tests/supervised/test_features.py has the script that runs on every layout."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss

import disttrain
from disttrain import ConfigurationError, Events, create_supervised_evaluator, create_supervised_trainer
from disttrain.handlers import EMAHandler
from disttrain.metrics import Loss
from disttrain.shards.lazy import StandIn
from tests import features
from tests.features import EPOCHS, Normed, in_plain_torch
from tests.layouts import BF16, CPU, DDP, FSDP, FSDP1, HSDP, MAIN_DEVICES, ZERO1, ZERO2, ZERO3
from tests.ranks import on_ranks
from tests.resuming import Tied
from tests.support import Net, loader_of, ragged_data, sgd, update_error, warns, weights_of

pytestmark = pytest.mark.per_backend

FAMILIES = [CPU, DDP, FSDP, FSDP1, ZERO2, ZERO3]
LOSS = nn.CrossEntropyLoss()


@on_ranks([*FAMILIES, HSDP, ZERO1], shard=[True, False])
def test_the_teacher_is_sharded_where_the_model_is(ranks, shard):
    class Chosen(features.MeanTeacher):
        def attach(self, trainer):
            self.teacher = EMAHandler(trainer.model, 0.3).attach(trainer).teacher(shard=shard)

    expected, feature = in_plain_torch(Chosen), Chosen()
    trainer = feature.trainer()
    trainer.run(feature.loader(), max_epochs=EPOCHS)
    assert update_error(expected.start, weights_of(trainer), expected.weights) < 1e-5
    teacher = feature.teacher.train()
    assert isinstance(teacher.head.weight, StandIn) == (shard and ranks.layout.is_sharded)
    assert type(teacher) is Net and not teacher.training and not any(p.requires_grad for p in teacher.parameters())


class Recurrent(Net):
    def __init__(self):
        super().__init__()
        self.lstm, self.scale = nn.LSTM(7, 7, batch_first=True), nn.Parameter(torch.tensor(1.5))
        self.embed = nn.utils.parametrizations.weight_norm(self.embed)
        self.head.register_forward_hook(lambda module, inputs, output: self.scale * output)
        self.first = lambda x: self.blocks(self.embed(x))

    def forward(self, x):
        return self.finish(self.lstm(self.first(x))[0])


class Bert(nn.Module):
    _no_split_modules = ("BertLayer",)

    def __init__(self):
        super().__init__()
        from transformers import BertConfig, BertForTokenClassification

        torch.manual_seed(0)
        sizes = {"hidden_size": 6, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
        self.bert = BertForTokenClassification(BertConfig(vocab_size=9, num_labels=5, **sizes))
        self.bert.bert.embeddings.word_embeddings.requires_grad_(False)

    def forward(self, x):
        return self.bert(inputs_embeds=x).logits.transpose(1, 2)


@on_ranks([*FAMILIES, BF16[2], BF16[5], *MAIN_DEVICES], build=[Tied, Normed, Recurrent, Bert])
def test_it_computes_what_the_model_does_with_the_average_applied(ranks, build):
    if build is Recurrent and ranks.layout.precision != "no":
        build = functools.partial(Tied, dropout=0.5)  # The CPU has no LSTM in bf16.
    model, loader = build(), loader_of(*ragged_data(22))
    trainer = create_supervised_trainer(model, sgd(model, 0.2), LOSS, sync_batchnorm=True)
    ema = EMAHandler(model, 0.3).attach(trainer, event=Events.STEP_COMPLETED(every=2))
    trainer.add_event_handler(Events.ITERATION_COMPLETED(once=1), lambda: ema.teacher())
    trainer.run(loader, max_iters=4)

    def loss_of(module):
        return create_supervised_evaluator(module, {"loss": Loss(LOSS)}).run(loader).metrics["loss"]

    with ema.applied():
        expected = loss_of(model)
    tolerance = 1e-6 if ranks.layout.precision == "no" else 3e-3
    assert loss_of(ema.teacher()) == pytest.approx(expected, rel=tolerance) != pytest.approx(loss_of(model), rel=1e-5)
    assert len(disttrain.predict(ema.teacher(), loader)) == (0 if ranks.rank else 22)


class Byol(Net):
    def __init__(self):
        super().__init__()
        del self.gate
        self.head = nn.Linear(7, 7)

    def project(self, x):
        return self.blocks(self.embed(x))

    def forward(self, x):
        return self.head(self.project(x))


@on_ranks(FAMILIES)
def test_byol_calls_a_part_of_it_from_the_loss_with_a_rising_momentum(ranks):
    views = ragged_data(36)[0], ragged_data(36, seed=2)[0]
    plain = Byol().double()
    start, target, optimizer = copy.deepcopy(plain.state_dict()), copy.deepcopy(plain), sgd(plain)
    for number, (first, second) in enumerate(zip(*(view.double().split(12) for view in views), strict=True), 1):
        optimizer.zero_grad()
        mse_loss(plain(first), target.project(second).detach()).backward()
        optimizer.step()
        for average, weight in zip(target.parameters(), plain.parameters(), strict=True):
            average.data.lerp_(weight.data, 0.1 * number)

    model = Byol()
    with warns():
        trainer = create_supervised_trainer(
            model, sgd(model), lambda output, second: mse_loss(output, teacher.project(second)), global_batch_size=12
        )
        ema = EMAHandler(model).attach(trainer)
        teacher = ema.teacher()
        trainer.add_event_handler(Events.ITERATION_STARTED, lambda e: setattr(ema, "momentum", 0.1 * e.state.iteration))
        trainer.run(loader_of(*views))
    assert update_error(start, weights_of(trainer), plain.state_dict()) < 1e-5


def test_mistakes_are_named():
    model = Net()
    with pytest.raises(ConfigurationError, match=r"attach\(trainer\) first"):
        EMAHandler(model).teacher()
    teacher = EMAHandler(model).attach(create_supervised_trainer(model, sgd(model), LOSS)).teacher()
    with pytest.raises(ConfigurationError, match="an EMA's teacher"):
        create_supervised_trainer(teacher, torch.optim.SGD(teacher.parameters()), LOSS)
    scripted = torch.jit.script(nn.Linear(2, 2))
    with pytest.raises(ConfigurationError, match="TorchScript"):
        EMAHandler(scripted).attach(create_supervised_trainer(scripted, sgd(scripted), LOSS)).teacher()
