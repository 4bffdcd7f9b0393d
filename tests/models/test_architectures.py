"""Transformers' models train as they are, on the shipped configs."""

import pytest
import torch

from disttrain import create_supervised_trainer
from tests.architectures import ARCHITECTURES, BATCH, WINDOW, check_exact, collator
from tests.layouts import BF16, CPU, DDP, FP16, FSDP, FSDP1, HSDP, ONE_SIM, SIM, ZERO1, ZERO2, ZERO3, ZERO3_TIGHT
from tests.ranks import on_ranks
from tests.support import record, sgd, warns

pytestmark = pytest.mark.slow

MATRIX = [CPU, DDP, FSDP, FSDP1, ZERO2, ZERO3]
_TIED = ["bert", "t5"]


def check(name, prepare=lambda model: model, **options):
    architecture = ARCHITECTURES[name]
    model = prepare(architecture.build())
    return check_exact(model, architecture.samples(), collator(architecture.sample), rate=architecture.rate, **options)


def units_of(trainer):
    kinds = ("FSDPModule", "FullyShardedDataParallel")
    return [m for m in trainer.backend.module.modules() if any(k.__name__ in kinds for k in type(m).__mro__)]


@on_ranks([*MATRIX, HSDP, ZERO1, ZERO3_TIGHT, ONE_SIM, SIM[2]], name=_TIED)
def test_tied_weights_and_embeddings(ranks, name):
    trainer = check(name, batch_size=2 if ranks.size == 3 else BATCH)
    model = trainer.model
    assert model.get_input_embeddings().weight is model.get_output_embeddings().weight
    if "sdp" in ranks.layout.config:
        assert len(units_of(trainer)) >= 3, "The blocks are no longer units of their own."


@on_ranks(MATRIX, name=[name for name in ARCHITECTURES if name not in _TIED])
def test_an_architecture(ranks, name):
    check(name)


@on_ranks([FSDP])
def test_untied_embeddings_keep_a_unit_of_their_own(ranks):
    trainer = check("llama")
    assert trainer.model.get_input_embeddings() in units_of(trainer)


def with_lora(model, **settings):
    from peft import LoraConfig, get_peft_model

    # By default one factor starts at zero, and the other gets no gradient at first.
    settings = {"target_modules": "all-linear", "init_lora_weights": False} | settings
    model = get_peft_model(model, LoraConfig(r=2, lora_alpha=2, **settings))
    # Full-size random adapters make training chaotic: plain fp32 then misses the bound too.
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data *= 0.3
    return model


def with_checkpointing(model):
    model.gradient_checkpointing_enable()
    return model


def with_reentrant_checkpointing(model):
    model.gradient_checkpointing_enable({"use_reentrant": True})
    return model


def with_both(model):
    return with_lora(with_checkpointing(model))


@on_ranks(MATRIX, name=["qwen3", "t5"], change=[with_lora, with_checkpointing, with_reentrant_checkpointing, with_both])
def test_adapters_and_gradient_checkpointing(ranks, name, change):
    check(name, change)


AROUND_A_TIE = {
    "head": {"modules_to_save": ["lm_head"]},
    "embeddings": {"modules_to_save": ["embed_tokens"]},
    "tokens": {"trainable_token_indices": [5, 7]},
    "adapted": {"target_modules": ["embed_tokens", "q_proj"]},
}


@on_ranks(MATRIX, kind=list(AROUND_A_TIE))
def test_peft_wraps_one_side_of_a_tie(ranks, kind):
    check("qwen3", lambda model: with_lora(model, **AROUND_A_TIE[kind]))


@on_ranks(BF16 + FP16, name=["gpt2", "bart"])
def test_mixed_precision(ranks, name):
    architecture = ARCHITECTURES[name]
    model, loader = architecture.build(), architecture.loader(count=WINDOW)
    with torch.no_grad():
        expected = model(**loader.collate_fn(architecture.samples(WINDOW))).loss.item()
    with warns():
        trainer = create_supervised_trainer(model, sgd(model, 0.01), global_batch_size=WINDOW)
        losses = record(trainer, "loss")
        trainer.run(loader)
    assert losses == pytest.approx([expected], rel=1e-2)
    shifted = name == "gpt2"
    assert trainer.window.global_count == sum((batch["labels"][:, shifted:] != -100).sum() for batch in loader)
