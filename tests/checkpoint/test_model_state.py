"""What a model holds beside its weights: buffers, modes, and the entries of its state-dict hooks."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from disttrain import CheckpointError, DisttrainWarning, Events, create_supervised_trainer
from disttrain.checkpoint import export_weights
from disttrain.handlers import Checkpoint
from tests.exactness import no_warning
from tests.layouts import CPU, DDP, FSDP, FSDP1, ZERO2, ZERO3
from tests.ranks import on_ranks
from tests.support import TOKENS, Net, loader_of, ragged_data, record, sgd

pytestmark = pytest.mark.per_backend

KINDS = [CPU, DDP, FSDP, FSDP1, ZERO2, ZERO3]


def trainer_of(model, **options):
    return create_supervised_trainer(model, sgd(model, 0.1), nn.CrossEntropyLoss(), **options)


class Remembering(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(0))
        self.register_buffer("constant", torch.tensor([10.0, 20.0, 30.0]))
        self.register_buffer("adjacency", torch.eye(TOKENS).to_sparse())
        self.register_buffer("counts", torch.zeros(9).to_sparse())
        self.register_buffer("last", None)
        self.register_buffer("repeated", torch.arange(3.0).expand(2, 3))

    def forward(self, x):
        self.seen = torch.cat([self.seen, x[:, 0, 0]])
        self.counts = self.counts + nn.functional.one_hot(torch.tensor(len(x)), 9).float().to_sparse()
        self.last = x
        return super().forward(torch.stack([torch.sparse.mm(self.adjacency, sample) for sample in x]))


@on_ranks(KINDS)
def test_buffers_that_grow_are_sparse_or_start_as_none(ranks):
    x, y = ragged_data(14)
    x[5:9] = torch.nan
    # With two ranks: unequal batches, a skipped update, equal batches, and a filler.
    sizes = [2, 3, 1, 3, 2, 2, 1]
    batches, original = list(zip(x.split(sizes), y.split(sizes), strict=True)), x.clone()
    mine = [0, 1, 4, 5, 6] if ranks.size == 1 else [0, 4, 6]

    def check(buffers):
        assert buffers["constant"].tolist() == [10, 20, 30] and buffers["repeated"].tolist() == [[0, 1, 2]] * 2
        assert torch.equal(buffers["seen"], torch.cat([batches[index][0][:, 0, 0] for index in mine]))
        assert torch.equal(buffers["last"], x[-1:])
        assert buffers["adjacency"].is_sparse and torch.equal(buffers["adjacency"].to_dense(), torch.eye(TOKENS))
        assert buffers["counts"].to_dense().tolist() == [[sizes[i] for i in mine].count(n) for n in range(9)]

    for resumed in (False, True):
        model = Remembering()
        trainer = trainer_of(model)
        Checkpoint(ranks.tmp / "saved").attach(trainer)
        updates = record(trainer, "iteration")
        trainer.run(batches)
        assert bool(updates) != resumed
        check(dict(model.named_buffers()))
        if whole := trainer.full_state_dict():
            check(whole)
    torch.testing.assert_close(x, original, equal_nan=True, rtol=0, atol=0)
    export_weights(trainer, ranks.tmp / "model.safetensors")
    assert load_file(ranks.tmp / "model.safetensors")["constant"].tolist() == [10, 20, 30]


def adding(model):
    def save(module, state, prefix, _):
        state[f"{prefix}calls"] = torch.tensor(model.calls)

    def load(module, state, prefix, *_):
        model.calls = state.pop(f"{prefix}calls").item()

    model.blocks[0].register_state_dict_post_hook(save)
    model.blocks[0].register_load_state_dict_pre_hook(load)


def renaming(model):
    model.register_state_dict_post_hook(lambda _, state, *__: state.update(output=state.pop("head.weight")))


def dropping(model):
    def drop(module, state, prefix, _):
        del state["embed.bias"], state["scale"]

    model.register_state_dict_post_hook(drop)


def deriving(model):
    def save(module, state, prefix, _):
        state[f"{prefix}norms"] = module.weight.norm(dim=1) * state[f"{prefix}bias"]

    model.blocks[1].fc.register_state_dict_post_hook(save)


@on_ranks(KINDS, hook=[adding, renaming, dropping, deriving])
def test_state_dict_hooks_shape_the_full_state_dict_and_exports(ranks, hook):
    def run(calls):
        model = build(calls)
        trainer = trainer_of(model)
        trainer.add_event_handler(Events.STEP_COMPLETED, lambda: model.scale.add_(1))
        Checkpoint(ranks.tmp / "saved").attach(trainer)
        trainer.run(loader_of(*ragged_data(2)))
        return trainer

    def build(calls):
        model = Net()
        model.register_buffer("scale", torch.zeros(2))
        model.calls = calls
        hook(model)
        return model

    trainer, plain = run(calls=7), build(calls=7)
    for name, parameter in plain.named_parameters():
        parameter.data = trainer.weights.full(name)
    plain.scale.add_(1)
    export_weights(trainer, ranks.tmp / "live.safetensors")
    export_weights(ranks.tmp / "saved", ranks.tmp / "saved.safetensors")
    resumed = run(calls=0)
    found = [trainer.full_state_dict(), resumed.full_state_dict()]
    assert resumed.model.scale.tolist() == [1, 1]
    if ranks.rank == 0:
        assert list(found[0]) == list(plain.state_dict())
        for state in [*found, *(load_file(ranks.tmp / f"{name}.safetensors") for name in ("live", "saved"))]:
            torch.testing.assert_close(state, dict(plain.state_dict()))


class Classifier(nn.Module):
    def __init__(self, folder):
        from transformers import BertConfig, BertModel

        super().__init__()
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        BertModel(BertConfig(vocab_size=9, **sizes)).save_pretrained(folder)
        self.bert, self.head = BertModel.from_pretrained(folder), nn.Linear(8, 2)

    def forward(self, x):
        return self.head(self.bert(x).pooler_output)


TEXT = [(torch.ones(2, 3, dtype=torch.long), torch.tensor([0, 1]))]


def test_a_pretrained_part_that_trains_in_eval_mode_warns(tmp_path):
    with pytest.warns(DisttrainWarning, match=r"bert has trainable .* dropout is off\. Call model\.train\(\)"):
        trainer_of(Classifier(tmp_path)).run(TEXT)


@pytest.mark.parametrize("choice", ["train", "frozen", "handler", "dropouts", "root", "skipped"])
def test_a_chosen_or_harmless_eval_mode_gets_no_warning(tmp_path, choice):
    model = Classifier(tmp_path)
    if choice in ("train", "handler", "dropouts"):
        model.train()
    for module in model.modules():
        if choice == "dropouts" and isinstance(module, nn.Dropout):
            module.eval()
    model.bert.requires_grad_(choice != "frozen")
    trainer = trainer_of(model.eval() if choice == "root" else model, skip_checks=["eval_mode"] * (choice == "skipped"))
    if choice == "handler":
        trainer.add_event_handler(Events.EPOCH_STARTED, lambda: model.bert.eval())
    with no_warning():
        trainer.run(TEXT)
    assert model.bert.training == (choice in ("train", "dropouts", "root"))


@on_ranks([CPU, DDP, FSDP, ZERO3], event=[Events.STARTED, Events.EPOCH_STARTED])
def test_batchnorm_that_a_handler_froze_stays_frozen(ranks, event):
    model = nn.Sequential(nn.BatchNorm1d(TOKENS), Net()).eval()
    trainer, modes = trainer_of(model), []
    trainer.add_event_handler(event, lambda: model[0].eval())
    # As a validation loop of the script's own leaves the model.
    trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: model.eval())
    trainer.add_event_handler(Events.FORWARD_COMPLETED, lambda: modes.append(model[1].training))
    with no_warning():
        trainer.run(loader_of(*ragged_data(8)), max_epochs=2)
    assert model[0].num_batches_tracked == 0 and modes and all(modes)


def test_batchnorm_stays_frozen_after_a_resume_within_the_epoch(tmp_path):
    for max_iters in (2, 4):
        model = nn.Sequential(nn.BatchNorm1d(TOKENS), Net())
        trainer = trainer_of(model)
        trainer.add_event_handler(Events.EPOCH_STARTED, lambda engine: engine.model[0].eval())
        Checkpoint(tmp_path).attach(trainer)
        updates = record(trainer, "iteration")
        trainer.run(loader_of(*ragged_data(12)), max_iters=max_iters)
    assert updates == [3, 4] and model[0].num_batches_tracked == 0


def train_normalised(folder, batch_size, max_epochs, frozen=False, prefer_script=None, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.BatchNorm1d(TOKENS), Net())
    trainer = trainer_of(model, global_batch_size=8, **options)
    trainer.add_event_handler(Events.EPOCH_STARTED, lambda: model[0].train(not frozen))
    trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: model.eval())
    Checkpoint(folder, prefer_script=prefer_script).attach(trainer)
    updates = record(trainer, "iteration")
    trainer.run(loader_of(*ragged_data(16), batch_size=batch_size), max_epochs=max_epochs)
    return updates, trainer.full_state_dict()


@on_ranks([CPU, DDP], prefer_script=[None, False])
def test_a_resume_stops_if_batchnorm_would_see_batches_of_another_size(ranks, prefer_script):
    train_normalised(ranks.tmp, 4, 1)
    with pytest.raises(CheckpointError, match=r"batches of 4.*BatchNorm.*batch_size=4"):
        train_normalised(ranks.tmp, 2, 2, prefer_script=prefer_script)
    assert train_normalised(ranks.tmp, 4, 2)[0] == [3, 4]


@pytest.mark.parametrize("consent", [{"prefer_script": True}, {"skip_checks": ["batchnorm"]}])
def test_a_script_can_ask_for_batchnorm_to_see_batches_of_another_size(tmp_path, consent):
    train_normalised(tmp_path, 4, 1)
    assert train_normalised(tmp_path, 2, 2, **consent)[0] == [3, 4]


def test_frozen_batchnorm_resumes_with_batches_of_any_size(tmp_path):
    train_normalised(tmp_path / "broken", 4, 1, frozen=True)
    updates, resumed = train_normalised(tmp_path / "broken", 2, 2, frozen=True)
    assert updates == [3, 4]
    torch.testing.assert_close(resumed, train_normalised(tmp_path / "whole", 4, 2, frozen=True)[1])


def test_batchnorm_can_be_frozen_in_a_later_epoch_after_a_handler_s_model_eval():
    model = nn.Sequential(nn.BatchNorm1d(TOKENS), Net())
    trainer = trainer_of(model)
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: model.eval())
    trainer.add_event_handler(Events.EPOCH_STARTED(once=2), lambda: model[0].eval())
    trainer.run(loader_of(*ragged_data(6)), max_epochs=3)
    assert model[0].num_batches_tracked == 3
