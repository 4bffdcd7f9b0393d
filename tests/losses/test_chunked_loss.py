"""`chunked_loss` gives the updates of the model's own loss, without its logits."""

import copy
from dataclasses import replace

import pytest
import torch
from torch.utils.data import DataLoader

from disttrain import ConfigurationError, chunked_loss, create_supervised_evaluator, create_supervised_trainer
from disttrain.metrics import Loss
from tests.layouts import CPU, DDP, FSDP, FSDP1, ZERO1, ZERO2, ZERO3
from tests.models.test_language_models import VOCABULARY, documents, flattened, llama, padded, with_lora
from tests.ranks import on_ranks
from tests.reference import copies_of, named_parameters, plain_updates
from tests.support import Net, record, sgd, stops, update_error, weights_of

IN_BF16 = [replace(layout, precision="bf16") for layout in (CPU, FSDP, ZERO2, ZERO3)]
MODELS = {
    "tied": lambda: llama(tied=True),
    "untied": llama,
    "lora": lambda: with_lora(llama(tied=True), init_lora_weights=False),
    "saved_head": lambda: with_lora(llama(), modules_to_save=["lm_head"]),
}


def answers(samples):
    """Short samples have no label at all."""
    batch = padded(samples)
    batch["labels"][:, :5] = -100
    return batch


@pytest.mark.per_backend
@on_ranks([CPU, DDP, FSDP, FSDP1, ZERO1, ZERO2, ZERO3, *IN_BF16], kind=MODELS)
def test_the_updates_are_those_of_the_model_s_own_loss(ranks, kind):
    model, plain, samples = (
        chunked_loss(MODELS[kind](), max_logits=3 * VOCABULARY),
        MODELS[kind]().double(),
        documents(18),
    )
    samples[2:4], samples[16] = [{"input_ids": [1, 2, 3]}] * 2, {"input_ids": list(range(9))}
    start, windows = copies_of(named_parameters(model)), [answers(samples[n : n + 8]) for n in (0, 8, 16)]
    expected = list(plain_updates(named_parameters(plain), [sgd(plain, 0.05)], lambda x: plain(**x).loss, windows))
    trainer = create_supervised_trainer(model, sgd(model, 0.05), global_batch_size=8)
    losses, bound = record(trainer, "loss"), 1e-5 if ranks.layout.precision == "no" else 5e-2
    trainer.run(DataLoader(samples, 2, collate_fn=answers))
    assert losses == pytest.approx([update.loss for update in expected], rel=bound)
    # ZeRO rounds frozen weights to 16 bits.
    weights = (
        {name: found[name] for name in expected[0].gradients}
        for found in (start, weights_of(trainer), expected[-1].weights)
    )
    assert update_error(*weights) < bound
    found = create_supervised_evaluator(model, {"loss": Loss()}).run(DataLoader(samples, 3, collate_fn=answers))
    assert found.metrics["loss"] == pytest.approx(plain(**answers(samples)).loss.item(), rel=bound)


def test_a_copy_has_it_too_and_calls_without_labels_are_unchanged():
    model, plain, batch = copy.deepcopy(chunked_loss(llama())), llama(), padded(documents(3))
    output = model(**batch)
    assert output.logits is None and output.loss.item() == pytest.approx(plain(**batch).loss.item(), rel=1e-6)
    assert torch.equal(model(batch["input_ids"]).logits, plain(batch["input_ids"]).logits)


def test_no_tensor_has_more_logits_than_asked_for():
    model = llama()
    model.resize_token_embeddings(5000, mean_resizing=False)
    model.lm_head.requires_grad_(False), model.get_input_embeddings().requires_grad_(False)
    tokens = torch.randint(5000, (8, 50))
    with torch.profiler.profile(profile_memory=True) as profile:
        chunked_loss(model, max_logits=50_000)(input_ids=tokens, labels=tokens).loss.backward()
    sizes = [event.nbytes() for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    assert 4 * 50_000 <= max(sizes) <= 4 * 5000 * 16


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("Gemma2", {"head_dim": 8}, "scales or caps"),
        ("Granite", {"logits_scaling": 2.0}, "scales or caps"),
        ("Mixtral", {"output_router_logits": True}, "more than the cross-entropy"),
    ],
)
def test_a_model_with_another_loss_is_refused(name, settings, message):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = getattr(transformers, f"{name}Config")(vocab_size=VOCABULARY, num_hidden_layers=1, **sizes, **settings)
    model = chunked_loss(getattr(transformers, f"{name}ForCausalLM")(config))
    with pytest.raises(ConfigurationError, match=message):
        create_supervised_trainer(model, sgd(model)).run([padded(documents(2))])


def test_what_cannot_work_is_refused_at_once():
    from peft import LoraConfig, get_peft_model

    with pytest.raises(ConfigurationError, match="takes a causal language model"):
        chunked_loss(Net())
    with pytest.raises(ConfigurationError, match="a head that is a plain"):
        chunked_loss(get_peft_model(llama(), LoraConfig(target_modules=["lm_head"])))
    with pytest.raises(ConfigurationError, match="no logits for a loss_fn"):
        create_supervised_trainer(model := chunked_loss(llama()), sgd(model), torch.nn.CrossEntropyLoss())


def test_with_padding_free_batches():
    from transformers import BloomConfig, BloomForCausalLM

    model, samples = chunked_loss(llama()), documents(8)
    loss = create_supervised_trainer(model, sgd(model), global_batch_size=8).run(flattened(samples)).loss
    assert loss == pytest.approx(llama()(**padded(samples)).loss.item(), rel=1e-5)
    config = BloomConfig(vocab_size=VOCABULARY, hidden_size=16, n_layer=1, n_head=2, initializer_range=0.3)
    with stops("lets each see the one before"):
        create_supervised_trainer(model := chunked_loss(BloomForCausalLM(config)), sgd(model)).run(flattened(samples))
