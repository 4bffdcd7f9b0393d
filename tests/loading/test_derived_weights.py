"""What the block computes from a weight comes out as if that weight had been loaded first."""

import copy
import re

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import disttrain
from disttrain import CheckpointError, ConfigurationError, empty_weights
from tests.architectures import ARCHITECTURES, WINDOW, loss_in_float64
from tests.layouts import CPU, FSDP, ZERO3
from tests.loading.test_weights_argument import MATRIX, assert_holds, loaded, saved
from tests.ranks import on_ranks
from tests.support import record, weights_of

pytestmark = pytest.mark.per_backend

ADAPTERS = {
    "dora": {"use_dora": True},
    "tied_head": {"modules_to_save": ["lm_head"]},
    "tokens": {"trainable_token_indices": [5, 7]},
}


@on_ranks(MATRIX, kind=list(ADAPTERS))
def test_adapters_that_start_from_the_loaded_weights(ranks, kind):
    from peft import LoraConfig, get_peft_model

    architecture = ARCHITECTURES["qwen3"]
    source = architecture.build()

    def adapted(model):
        return get_peft_model(model, LoraConfig(r=2, **ADAPTERS[kind]))

    trainer = loaded(lambda: adapted(type(source)(source.config)), saved(ranks, source), global_batch_size=WINDOW)
    found = weights_of(trainer) | {name: buffer.cpu() for name, buffer in trainer.model.named_buffers()}
    expected = adapted(copy.deepcopy(source))
    for name, tensor in [*expected.named_parameters(), *expected.named_buffers()]:
        assert "lora_A" in name or torch.allclose(found[name], tensor), name
    losses, loader = record(trainer, "loss"), architecture.loader(count=WINDOW)
    trainer.run(loader)
    first = loss_in_float64(source.double(), loader.collate_fn(architecture.samples(WINDOW)))
    assert losses == pytest.approx([first.item()], rel=1e-5)


def test_an_adapter_that_changes_the_weights_is_refused(tmp_path):
    from peft import LoraConfig, get_peft_model

    source = ARCHITECTURES["llama"].build()
    source.save_pretrained(tmp_path)
    with pytest.raises(ConfigurationError, match=r"lora_A.* is computed from .*q_proj"):
        loaded(
            lambda: get_peft_model(type(source)(source.config), LoraConfig(r=2, init_lora_weights="pissa")), tmp_path
        )


def test_a_saved_adapter_on_an_empty_base(tmp_path):
    from peft import LoraConfig, PeftModel, get_peft_model

    source = ARCHITECTURES["llama"].build()
    source.save_pretrained(tmp_path / "base")
    expected = get_peft_model(copy.deepcopy(source), LoraConfig(r=2, init_lora_weights=False))
    expected.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)

    def build():
        return PeftModel.from_pretrained(type(source)(source.config), tmp_path / "adapter", is_trainable=True)

    assert_holds(loaded(build, tmp_path / "base"), expected)


def check_resized(folder, source, added, **options):
    def build():
        model = type(source)(copy.deepcopy(source.config))
        model.resize_token_embeddings(source.config.vocab_size + added, **options)
        return model

    found = weights_of(loaded(build, folder, seed=0))
    for name, old in source.named_parameters():
        kept = min(len(old), len(found[name]))
        assert torch.equal(found[name][:kept], old[:kept]), name
    (name,) = (name for name, tensor in source.named_parameters() if tensor is source.get_input_embeddings().weight)
    assert len(found[name]) == source.config.vocab_size + added
    return found[name][source.config.vocab_size :]


@on_ranks(MATRIX, name=["qwen3", "llama"])
def test_new_tokens_start_at_the_mean_of_the_loaded_ones(ranks, name):
    source = ARCHITECTURES[name].build()
    new = check_resized(saved(ranks, source), source, 3)
    torch.testing.assert_close(new, source.get_input_embeddings().weight.mean(0).expand(3, -1), atol=1e-4, rtol=0)
    assert ranks.rank or "resized: model.embed_tokens.weight" in ranks.stdout.getvalue()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "bert", "t5"])
@pytest.mark.parametrize(("change", "by_mean"), [(5, False), (-4, False), (None, True)])
def test_other_ways_to_resize(tmp_path, name, change, by_mean):
    source = ARCHITECTURES[name].build()
    source.save_pretrained(tmp_path)
    # Twice the vocabulary makes the new rows a tensor of the old one's shape.
    new = check_resized(tmp_path, source, change or source.config.vocab_size, mean_resizing=by_mean)
    assert new.all()


def test_a_copied_layer_and_a_buffer(tmp_path):
    def build():
        model = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 1, 4), 2, enable_nested_tensor=False)
        for name in ("anchor", "edited"):
            model.register_buffer(name, model.layers[0].linear1.weight.detach() * 2, persistent=False)
        return model

    state = {key: value + 10 for key, value in build().state_dict().items()}
    save_file(state, tmp_path / "model.safetensors")
    with empty_weights():
        model = build()
    model.edited.fill_(3)
    disttrain.frozen(model, weights=tmp_path, skip_weights="layers.1")
    assert torch.equal(model.anchor, state["layers.0.linear1.weight"] * 2) and (model.edited == 3).all()
    assert 0 < model.layers[1].linear1.weight.abs().max() <= 0.5


@on_ranks([CPU, FSDP, ZERO3])
def test_a_tie_that_the_file_contradicts(ranks):
    source = ARCHITECTURES["qwen3"].build()
    source.lm_head.weight = nn.Parameter(source.lm_head.weight.detach().clone())
    save_file(source.state_dict(), file := ranks.tmp / f"{ranks.rank}.safetensors")
    assert_holds(loaded(lambda: type(source)(source.config), file), ARCHITECTURES["qwen3"].build())

    source.lm_head.weight.data[-1, -1] += 1
    save_file(source.state_dict(), file)
    with pytest.raises(CheckpointError, match=r"ties lm_head\.weight to model\.embed_tokens\.weight") as caught:
        loaded(lambda: type(source)(source.config), file)

    def as_advised():
        model = type(source)(source.config)
        exec(re.search(r"would: (.*clone\(\)\))", str(caught.value))[1], {"torch": torch, "model": model})
        return model

    assert_holds(loaded(as_advised, file), source)


def test_a_frozen_model_gets_no_random_head_unasked(tmp_path, caplog):
    source = ARCHITECTURES["llama"].build()
    source.model.save_pretrained(tmp_path)
    with empty_weights():
        model, other = type(source)(source.config), type(source)(source.config)
    with pytest.raises(CheckpointError, match=r"it lacks lm_head\.weight"):
        disttrain.frozen(model, weights=tmp_path)
    with caplog.at_level("INFO", "disttrain"):
        disttrain.frozen(model, weights=tmp_path, skip_weights="lm_head")
        disttrain.frozen(other)
    assert "initialised afresh: lm_head.weight" in caplog.text and "as no weights= are given" in caplog.text
