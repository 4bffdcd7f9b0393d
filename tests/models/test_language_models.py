"""The everyday recipe for a causal language model: padding-free batches, new tokens, adapters and exports."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

import disttrain
from disttrain import Events, create_supervised_evaluator, create_supervised_trainer
from disttrain.checkpoint import export_pretrained, load_weights
from disttrain.handlers import Checkpoint
from disttrain.metrics import Loss
from tests.layouts import BF16, CPU, FSDP, FSDP1, ZERO3, ZERO3_TIGHT
from tests.ranks import on_ranks
from tests.reference import copies_of, named_parameters, plain_updates
from tests.support import record, sgd, stops, update_error, warns, weights_of

VOCABULARY, WINDOW = 40, 8


def llama(tied=False):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(
        LlamaConfig(vocab_size=VOCABULARY, initializer_range=0.3, tie_word_embeddings=tied, **sizes)
    )


def documents(count=20, vocabulary=VOCABULARY):
    generator = torch.Generator().manual_seed(0)
    lengths = torch.randint(3, 12, (count,), generator=generator).tolist()
    return [{"input_ids": torch.randint(vocabulary, (n,), generator=generator).tolist()} for n in lengths]


def padded(samples):
    rows = [torch.tensor(sample["input_ids"]) for sample in samples]
    labels = torch.nn.utils.rnn.pad_sequence(rows, True, -100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": (labels >= 0).long(), "labels": labels}


def flattened(samples, batch_size=2):
    from transformers import DataCollatorWithFlattening

    return DataLoader(samples, batch_size, collate_fn=DataCollatorWithFlattening())


CUTS = {
    "plain": lambda loader, lengths: loader,
    "balanced": disttrain.balanced,
    "budget": lambda loader, lengths: disttrain.balanced(loader, lengths, max_tokens=20),
}


@on_ranks([CPU, FSDP, ZERO3], cut=CUTS)
def test_padding_free_batches_equal_padded_ones(ranks, cut):
    model, plain, samples = llama(), llama().double(), documents()
    windows = [padded(samples[n : n + WINDOW]) for n in range(0, len(samples), WINDOW)]
    start = copies_of(named_parameters(model))
    expected = list(plain_updates(named_parameters(plain), [sgd(plain, 0.1)], lambda x: plain(**x).loss, windows))
    trainer = create_supervised_trainer(model, sgd(model, 0.1), global_batch_size=WINDOW)
    seen, widths = record(trainer, "loss", "samples"), []
    trainer.add_event_handler(Events.FORWARD_COMPLETED, lambda: widths.append(trainer.state.micro_batch.y.numel()))
    trainer.run(CUTS[cut](flattened(samples), [len(sample["input_ids"]) for sample in samples]))
    assert [count for _, count in seen] == [8, 8, 4] and (cut != "budget" or max(widths) <= 20)
    assert [loss for loss, _ in seen] == pytest.approx([update.loss for update in expected], rel=1e-5)
    assert update_error(start, weights_of(trainer), expected[-1].weights) < 1e-5
    found = create_supervised_evaluator(model, {"loss": Loss()}).run(flattened(samples, 3)).metrics["loss"]
    assert found == pytest.approx(plain(**padded(samples)).loss.item(), rel=1e-5)
    assert model.config.use_cache is True


def test_a_budget_for_padding_free_batches_is_the_sum_of_their_lengths():
    model, samples = llama(), [{"input_ids": [1, 2] * n} for n in (8, 1, 1, 1)]
    trainer = create_supervised_trainer(model, sgd(model), global_batch_size=4)
    trainer.run(disttrain.balanced(flattened(samples), [16, 2, 2, 2], max_tokens=22))
    assert trainer.window.global_batches == 1


def test_a_model_that_lets_documents_see_each_other_stops():
    from transformers import BloomConfig, BloomForCausalLM

    model = BloomForCausalLM(
        BloomConfig(vocab_size=VOCABULARY, hidden_size=16, n_layer=1, n_head=2, initializer_range=0.3)
    )
    with stops("lets each see the one before"):
        create_supervised_trainer(model, sgd(model)).run(flattened(documents()))
    with stops("lets each see the one before"):
        create_supervised_evaluator(model, {"loss": Loss()}).run(flattened(documents()))


def test_padding_free_batches_never_grow_beyond_the_loader_s():
    model, lengths = llama(), [9, 2, 9, 2]
    trainer = create_supervised_trainer(model, sgd(model), global_batch_size=4)
    trainer.run(disttrain.balanced(flattened([{"input_ids": [1] * n} for n in lengths]), lengths))
    assert [micro.y.numel() for micro in trainer.window.local_batches] == [11, 11]


def assert_trains_like(model, plain, loss_of, bound=1e-5, **options):
    samples, start = documents(36), copies_of(named_parameters(model))
    windows = [padded(samples[n : n + 12]) for n in (0, 12, 24)]
    expected = list(plain_updates(named_parameters(plain), [sgd(plain, 0.1)], loss_of, windows))
    with warns():
        trainer = create_supervised_trainer(model, sgd(model, 0.1), global_batch_size=12, **options)
        trainer.run(DataLoader(samples, 2, collate_fn=padded))
    assert update_error(start, weights_of(trainer), expected[-1].weights) < bound


def hidden_states(model, batch):
    return model.model(batch["input_ids"], batch["attention_mask"]).last_hidden_state


def through_the_head(model, kind):
    def loss_fn(hidden, y):
        hidden, weight, y = hidden[:, :-1].flatten(0, 1), model.lm_head.weight, y[:, 1:].flatten()
        if kind == "fused" and hasattr(F, "linear_cross_entropy"):
            return F.linear_cross_entropy(hidden, weight, y)
        return F.cross_entropy(hidden @ weight.T, y)

    return loss_fn


@pytest.mark.per_backend
@on_ranks([layout for layout in BF16 if layout.config != "ddp"], kind=["fused", "product"], tied=[False, True])
def test_a_loss_that_applies_the_head_in_bf16(ranks, kind, tied):
    model, plain, batch = llama(tied), llama(tied).double(), padded(documents(4))
    loss_fn = through_the_head(model, kind)

    def loss_of(x):
        return through_the_head(plain, kind)(hidden_states(plain, x), x["labels"])

    assert_trains_like(model, plain, loss_of, 5e-2, loss_fn=loss_fn, model_fn=hidden_states)
    evaluator = create_supervised_evaluator(model, {"loss": Loss(loss_fn)}, model_fn=hidden_states)
    assert evaluator.run([batch]).metrics["loss"] == pytest.approx(loss_of(batch).item(), rel=2e-2)


def mixtral():
    from transformers import MixtralConfig, MixtralForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = MixtralConfig(
        vocab_size=VOCABULARY, num_hidden_layers=2, initializer_range=0.3, experts_implementation="eager", **sizes
    )
    return MixtralForCausalLM(config)


def experts_with_lora(modules):
    from peft import LoraConfig, get_peft_model

    targets = ["experts.gate_up_proj", "experts.down_proj"]
    lora = LoraConfig(r=2, target_modules=modules, target_parameters=targets, init_lora_weights=False)
    return get_peft_model(mixtral(), lora)


@pytest.mark.per_backend
@on_ranks([CPU, FSDP, ZERO3, ZERO3_TIGHT], modules=[[], ["q_proj"]])
def test_lora_on_the_weights_of_experts(ranks, modules):
    plain = experts_with_lora(modules).double()
    assert_trains_like(experts_with_lora(modules), plain, lambda x: plain(**x).loss)


@on_ranks([FSDP1])
def test_fsdp1_refuses_lora_on_the_weights_of_experts(ranks):
    model = experts_with_lora([])
    with stops("fsdp_version: 2"):
        create_supervised_trainer(model, sgd(model)).run(DataLoader(documents(), 2, collate_fn=padded))


@pytest.mark.per_backend
@on_ranks([FSDP, ZERO3, ZERO3_TIGHT], part=["experts", "gate."])
def test_only_a_part_of_the_expert_blocks_trains(ranks, part):
    """The first block's input then needs no gradient."""
    model, plain = mixtral(), mixtral().double()
    for name, parameter in (*model.named_parameters(), *plain.named_parameters()):
        parameter.requires_grad_(part in name)
    assert_trains_like(model, plain, lambda x: plain(**x).loss)


def with_lora(model, **settings):
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj"], **settings))


@pytest.mark.per_backend
@on_ranks([FSDP, FSDP1, ZERO3, ZERO3_TIGHT], tied=[False, True])
def test_trainable_tokens_on_padding_free_batches(ranks, tied):
    model, plain = (with_lora(llama(tied), trainable_token_indices=[3, 5]) for _ in range(2))
    samples, start = documents(36), copies_of(named_parameters(model))
    windows = [padded(samples[n : n + 12]) for n in (0, 12, 24)]
    plain.double()
    expected = list(plain_updates(named_parameters(plain), [sgd(plain, 0.1)], lambda x: plain(**x).loss, windows))
    trainer = create_supervised_trainer(model, sgd(model, 0.1), global_batch_size=12)
    trainer.run(flattened(samples))
    assert update_error(start, weights_of(trainer), expected[-1].weights) < 1e-5
    found = create_supervised_evaluator(model, {"loss": Loss()}).run(flattened(samples, 3)).metrics["loss"]
    assert found == pytest.approx(plain(**padded(samples)).loss.item(), rel=1e-5)


@on_ranks([FSDP, FSDP1])
def test_generate_outside_an_engine_names_predict(ranks):
    model = with_lora(llama())
    create_supervised_trainer(model, sgd(model))
    with stops("disttrain.predict"):
        model.generate(input_ids=torch.tensor([[1, 2]]), max_new_tokens=1)


def test_chunked_loss_refuses_a_head_with_trainable_tokens():
    with stops("plain nn.Linear"):
        disttrain.chunked_loss(with_lora(llama(tied=True), trainable_token_indices=[3]))


def assert_same_model(first, second, vocabulary):
    batch = padded(documents(4, vocabulary))
    assert first.eval()(**batch).loss.item() == pytest.approx(second.eval()(**batch).loss.item(), rel=1e-6)
    prompt = {"input_ids": batch["input_ids"][:1, :3], "max_new_tokens": 6, "do_sample": False}
    assert torch.equal(first.generate(**prompt), second.generate(**prompt))


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("added", [0, 3])
@pytest.mark.parametrize("kind", ["full", "lora", "lora_with_embeddings"])
@pytest.mark.parametrize("is_empty", [False, True])
@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings=True`")
def test_an_export_reloads_to_the_same_loss_and_generations(tmp_path, tied, added, kind, is_empty):
    from peft import PeftModel
    from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

    def resized(model):
        if added:
            model.resize_token_embeddings(VOCABULARY + added, mean_resizing=False)
        return model

    def adapted(model):
        saved = ["embed_tokens", "lm_head"] if kind == "lora_with_embeddings" else None
        return model if kind == "full" else with_lora(model, modules_to_save=saved)

    base = llama(tied)
    base.generation_config.eos_token_id = [2, 7]
    base.save_pretrained(folder := tmp_path / "base")
    if is_empty:
        with disttrain.empty_weights():
            model = adapted(resized(AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))))
    else:
        model = adapted(resized(AutoModelForCausalLM.from_pretrained(folder)))
    trainer = create_supervised_trainer(model, sgd(model, 0.1), weights=folder if is_empty else None)
    trainer.run(DataLoader(documents(8, VOCABULARY + added), 4, collate_fn=padded))
    export_pretrained(trainer, tmp_path / "out")
    if kind == "full":
        loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    else:
        loaded = PeftModel.from_pretrained(resized(AutoModelForCausalLM.from_pretrained(folder)), tmp_path / "out")
    assert_same_model(loaded, model, VOCABULARY + added)
    assert loaded.generation_config.eos_token_id == model.generation_config.eos_token_id == [2, 7]
    assert GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id == [2, 7]
    if kind == "lora" and not added:
        assert (tmp_path / "out" / "adapter_model.safetensors").stat().st_size < 1000


def test_the_script_s_generation_settings_win_over_the_folder_s(tmp_path):
    base = llama()
    base.generation_config.update(do_sample=True, temperature=0.6, eos_token_id=[2, 7])
    base.save_pretrained(tmp_path)
    model = llama()
    model.generation_config.eos_token_id = 9
    create_supervised_trainer(model, sgd(model), weights=tmp_path)
    assert (model.generation_config.temperature, model.generation_config.eos_token_id) == (0.6, 9)


def test_an_export_names_the_update_whose_weights_were_loaded(tmp_path, capsys):
    model = llama()
    trainer = create_supervised_trainer(model, sgd(model, 0.1))
    checkpoint = Checkpoint(tmp_path / "run").attach(trainer, Events.ITERATION_COMPLETED(once=2))
    trainer.run(DataLoader(documents(), 4, collate_fn=padded))
    load_weights(model, min(checkpoint.last_checkpoint.parent.glob("update-*")))
    export_pretrained(trainer, tmp_path / "out")
    assert "wrote the weights of update 2 " in capsys.readouterr().out
