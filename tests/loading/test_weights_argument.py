"""`weights=` fills each rank's shards with what from_pretrained or load_state_dict would load."""

import copy
import functools
import json
from collections import OrderedDict

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from disttrain import CheckpointError, ConfigurationError, create_supervised_trainer, empty_weights
from disttrain.handlers import Checkpoint
from tests.architectures import ARCHITECTURES, WINDOW, loss_in_float64
from tests.layouts import BF16, CPU, DDP, EVERY, FSDP, FSDP1, ONE_SIM, SIM, ZERO2, ZERO3
from tests.ranks import on_ranks
from tests.support import Net, loader_of, ragged_data, record, sgd, warns, weights_of

pytestmark = pytest.mark.per_backend

MATRIX = [CPU, DDP, FSDP, FSDP1, ZERO2, ZERO3]


def loaded(build, weights, **options):
    with empty_weights():
        model = build()
    return create_supervised_trainer(model, sgd(model, 0.01), weights=weights, **options)


def assert_holds(trainer, expected):
    found = weights_of(trainer) | {name: buffer.cpu() for name, buffer in trainer.model.named_buffers()}
    for name, tensor in [*expected.named_parameters(), *expected.named_buffers()]:
        assert torch.equal(found[name].float(), tensor.float()), name


def saved(ranks, model, **options):
    if ranks.rank == 0:
        model.save_pretrained(ranks.tmp / "base", **options)
    ranks.barrier()
    return ranks.tmp / "base"


@on_ranks([*EVERY, *BF16, ONE_SIM, *SIM])
def test_a_tied_model_from_several_files_of_another_type(ranks):
    architecture = ARCHITECTURES["qwen3"]
    source = architecture.build()
    folder = saved(ranks, copy.deepcopy(source).bfloat16(), max_shard_size="4KB")
    assert len(list(folder.glob("*.safetensors"))) > 1
    expected = type(source).from_pretrained(folder, dtype=torch.float32)
    with warns():
        trainer = loaded(lambda: type(source)(source.config), folder, global_batch_size=12)
        found = weights_of(trainer)
        losses = record(trainer, "loss")
        loader = architecture.loader(batch_size=1, count=12)
        trainer.run(loader)
    assert all(torch.equal(found[name], parameter) for name, parameter in expected.named_parameters())
    assert trainer.model.lm_head.weight is trainer.model.model.embed_tokens.weight
    first = loss_in_float64(expected.double(), loader.collate_fn(architecture.samples(12))).item()
    assert losses == pytest.approx([first], rel=1e-5 if ranks.layout.precision == "no" else 2e-2)


def check_architecture(folder, source):
    trainer = loaded(lambda: type(source)(source.config), folder)
    assert_holds(trainer, type(source).from_pretrained(folder))
    return trainer


@pytest.mark.slow
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_architecture_loads_as_from_pretrained_loads_it(tmp_path, caplog, name):
    source = ARCHITECTURES[name].build()
    source.save_pretrained(tmp_path)
    with caplog.at_level("INFO", "disttrain"):
        check_architecture(tmp_path, source)
    assert "not used" not in caplog.text


@on_ranks(MATRIX, name=["mixtral", "vit"])
def test_tensors_that_transformers_joins_or_renames(ranks, name):
    source = ARCHITECTURES[name].build(**{"num_local_experts": 12} if name == "mixtral" else {})
    folder = saved(ranks, source)
    from safetensors import safe_open

    assert set(safe_open(folder / "model.safetensors", "pt").keys()) - source.state_dict().keys()
    check_architecture(folder, source)


@on_ranks(MATRIX)
def test_a_new_head_is_initialised_and_announced(ranks):
    from transformers import BertForSequenceClassification

    source = ARCHITECTURES["bert"].build()
    folder = saved(ranks, source)
    found = weights_of(loaded(lambda: BertForSequenceClassification(source.config), folder, seed=1))
    assert all(torch.equal(found[f"bert.{name}"], tensor) for name, tensor in source.bert.named_parameters())
    assert not found["classifier.bias"].any() and 0.15 < found["bert.pooler.dense.weight"].std() < 0.25
    assert ranks.gather(found["classifier.weight"].tolist()) == [found["classifier.weight"].tolist()] * ranks.size
    if ranks.rank == 0:
        said = ranks.stdout.getvalue()
        assert "initialised afresh: bert.pooler.dense.weight, bert.pooler.dense.bias, classifier.weight" in said
        assert "not used: cls.predictions" in said


def test_one_of_berts_two_pretraining_heads(tmp_path):
    from transformers import BertForMaskedLM, BertForPreTraining

    config = ARCHITECTURES["bert"].build().config
    for first, second in [(BertForPreTraining, BertForMaskedLM), (BertForMaskedLM, BertForPreTraining)]:
        source = first(config)
        source.save_pretrained(tmp_path)
        found = loaded(functools.partial(second, config), tmp_path).model
        torch.testing.assert_close(found.cls.predictions.state_dict(), source.cls.predictions.state_dict())


@on_ranks(MATRIX, name=["qwen3", "distilbert"])
def test_adapters_start_as_peft_starts_them(ranks, name):
    from peft import LoraConfig, get_peft_model

    architecture = ARCHITECTURES[name]
    source = architecture.build()
    settings = {"task_type": "SEQ_CLS", "target_modules": ["q_lin"]} if name == "distilbert" else {}

    def build():
        return get_peft_model(type(source)(source.config), LoraConfig(r=2, **settings))

    trainer = loaded(build, saved(ranks, source), global_batch_size=WINDOW)
    found = weights_of(trainer)
    assert all(tensor.any() == ("lora_A" in name) for name, tensor in found.items() if "lora_" in name)
    losses, loader = record(trainer, "loss"), architecture.loader(count=WINDOW)
    trainer.run(loader)
    expected = loss_in_float64(source.double(), loader.collate_fn(architecture.samples(WINDOW)))
    assert losses == pytest.approx([expected.item()], rel=1e-5)


def test_adapters_that_are_added_later_are_refused(tmp_path):
    from peft import LoraConfig, get_peft_model

    source = ARCHITECTURES["llama"].build()
    source.save_pretrained(tmp_path)
    with empty_weights():
        model = type(source)(source.config)
    model = get_peft_model(model, LoraConfig(r=2))
    with pytest.raises(ConfigurationError, match=r"lora_A.* with any adapters, inside"):
        create_supervised_trainer(model, sgd(model), weights=tmp_path)


def test_a_backbone_inside_a_module_of_the_users(tmp_path):
    from transformers import BertModel

    source = ARCHITECTURES["bert"].build()
    source.save_pretrained(tmp_path)

    def around(*names):
        bodies = {name: BertModel(source.config, add_pooling_layer=False) for name in names}
        return lambda: nn.ModuleDict({"head": nn.Linear(16, 2), **bodies})

    encoder = loaded(around("text"), tmp_path).model["text"]
    assert all(torch.equal(encoder.get_parameter(name), tensor) for name, tensor in source.bert.named_parameters())
    with pytest.raises(CheckpointError, match="fits query, passage alike"):
        loaded(around("query", "passage"), tmp_path)
    save_file(Net().state_dict(), tmp_path / "net.safetensors")
    found = loaded(lambda: nn.Sequential(Net(seed=1), nn.Linear(4, 2)), tmp_path / "net.safetensors").model
    assert torch.equal(found[0].head.weight, Net().head.weight)


def layers(**widths):
    return lambda: nn.Sequential(OrderedDict({name: nn.Linear(2, width) for name, width in widths.items()}))


@on_ranks([CPU, FSDP, ZERO3])
def test_a_misfit_is_named_and_the_model_stays_usable(ranks):
    source = ARCHITECTURES["llama"].build()
    folder = saved(ranks, source)
    for change, fault in [
        ({"num_hidden_layers": 3}, r"it lacks model\.layers\.2\.self_attn\.q_proj\.weight; .* and 5 more"),
        ({"num_hidden_layers": 1}, r"the model lacks model\.layers\.1\."),
        ({"intermediate_size": 8}, r"model\.layers\.0\.mlp\.gate_proj\.weight is \[24, 16\] there but \[8, 16\] here"),
    ]:
        config = ARCHITECTURES["llama"].build(**change).config
        with empty_weights():
            model = type(source)(config)
        optimizer = sgd(model)
        with pytest.raises(CheckpointError, match=fault):
            create_supervised_trainer(model, optimizer, weights=folder)
    skipped = ["model.layers.0.mlp", "model.layers.1.mlp"]
    found = weights_of(create_supervised_trainer(model, optimizer, weights=folder, skip_weights=skipped))
    assert torch.equal(found["lm_head.weight"], source.lm_head.weight)
    assert 0.1 < found["model.layers.0.mlp.up_proj.weight"].std() < 0.3


def test_only_the_last_children_of_a_plain_model_count_as_heads(tmp_path):
    file = tmp_path / "weights.safetensors"
    state = layers(a=2, c=2, old=3)().state_dict()
    save_file(state, file)
    assert torch.equal(loaded(layers(a=2, c=2, new=5), file).model.c.weight, state["c.weight"])
    with pytest.raises(CheckpointError, match=r"it lacks b\.weight; it lacks b\.bias"):
        loaded(layers(a=2, b=2, c=2), file)
    with pytest.raises(CheckpointError, match=r"No tensor of .* fits this Sequential. It holds a\.bias"):
        loaded(layers(x=2), file)
    with pytest.raises(CheckpointError, match="skip_weights names 'typo'"):
        loaded(layers(a=2), file, skip_weights="typo")
    save_file({key: value for key, value in state.items() if key != "c.bias"}, file)
    with pytest.raises(CheckpointError, match=r"it lacks c\.bias"):
        loaded(layers(a=2, c=2), file)
    save_file(state | {"a.weight": torch.ones(2, 2, dtype=torch.int8)}, file)
    with pytest.raises(CheckpointError, match=r"a\.weight is torch\.int8 there"):
        loaded(layers(a=2), file)


def test_files_that_cannot_be_read_say_why(tmp_path):
    def refused(weights, message):
        with pytest.raises(CheckpointError, match=message):
            loaded(Net, weights)

    refused(tmp_path / "absent", "does not exist")
    refused("absent.safetensors", "does not exist")
    torch.save({}, tmp_path / "pytorch_model.bin")
    refused(tmp_path, r"neither a checkpoint nor model\.safetensors")
    refused(tmp_path / "pytorch_model.bin", "is a pickle")
    (tmp_path / "config.json").write_text("{}")
    refused(tmp_path / "config.json", "no index of weights")
    index = {"weight_map": {"head.weight": "second.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index), encoding="utf-8-sig")
    refused(tmp_path, r"second\.safetensors cannot be read")
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    refused(tmp_path, "git-lfs")


class Normed(Net):
    def __init__(self, **options):
        super().__init__(**options)
        self.norm = nn.BatchNorm1d(4)
        self.notes = {"calls": 0}

    def forward(self, x):
        self.notes["calls"] += 1
        return super().forward(self.norm(x))

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, state):
        self.notes = state


@on_ranks(MATRIX, is_empty=[True, False])
def test_a_checkpoint_of_ours(ranks, is_empty):
    first = Normed()
    trainer = create_supervised_trainer(first, sgd(first), nn.CrossEntropyLoss(), skip_checks="all")
    Checkpoint(ranks.tmp / "run").attach(trainer)
    trainer.run(loader_of(*ragged_data(8)))
    expected = weights_of(trainer)
    if is_empty:
        second = loaded(lambda: Normed(seed=1), ranks.tmp / "run")
    else:
        model = Normed(seed=1)
        second = create_supervised_trainer(model, sgd(model), weights=str(ranks.tmp / "run"))
    assert all(torch.equal(tensor, expected[name]) for name, tensor in weights_of(second).items())
    assert torch.equal(second.model.norm.running_mean, first.norm.running_mean) and second.model.notes == first.notes


def test_buffers_on_the_meta_device_are_loaded_or_refused(tmp_path):
    source = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    source(torch.randn(5, 2))
    save_file(source.state_dict(), tmp_path / "model.safetensors")
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    assert_holds(create_supervised_trainer(model, sgd(model), weights=tmp_path), source)
    source = ARCHITECTURES["llama"].build()
    source.save_pretrained(tmp_path / "llama")
    with torch.device("meta"):
        model = type(source)(source.config)
    with pytest.raises(ConfigurationError, match="inv_freq is on the meta device, and no file holds it"):
        create_supervised_trainer(model, sgd(model), weights=tmp_path / "llama")


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind, name",
    [
        ("AutoModelForCausalLM", "distilbert/distilgpt2"),
        ("AutoModelForSeq2SeqLM", "google-t5/t5-small"),
        ("AutoModelForMaskedLM", "google-bert/bert-base-uncased"),
        ("AutoModel", "distilbert/distilbert-base-uncased"),
    ],
)
def test_a_model_on_the_hub(kind, name):
    import transformers

    expected = getattr(transformers, kind).from_pretrained(name)
    assert_holds(loaded(lambda: getattr(transformers, kind).from_config(expected.config), name), expected)


def test_a_name_whose_weights_are_in_several_files(tmp_path, monkeypatch):
    from huggingface_hub import constants

    # The Hub's cache as a download leaves it, on a machine that has since gone offline.
    source, repository, commit = ARCHITECTURES["qwen3"].build(), tmp_path / "models--team--model", "a" * 40
    source.save_pretrained(repository / "snapshots" / commit, max_shard_size="4KB")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_holds(loaded(lambda: type(source)(source.config), "team/model"), source)
    min((repository / "snapshots" / commit).glob("*.safetensors")).unlink()
    with pytest.raises(CheckpointError, match="could not be fetched from the Hub"):
        loaded(lambda: type(source)(source.config), "team/model")


@on_ranks([ZERO3])
def test_a_model_that_deepspeed_partitions_as_it_is_built(ranks):
    import deepspeed

    save_file(Net().state_dict(), file := ranks.tmp / f"{ranks.rank}.safetensors")

    def build():
        with deepspeed.zero.Init(dtype=torch.float32):
            return Net(seed=1)

    assert_holds(loaded(build, file), Net())
