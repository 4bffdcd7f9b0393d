"""Tiny Transformers models with uneven data, the library's own collators, and a float64 reference."""

import copy
import functools
import random
from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch
from torch.utils.data import DataLoader

from disttrain import create_supervised_evaluator, create_supervised_trainer
from disttrain.metrics import Loss
from tests.support import record, sgd, update_error, warns, weights_of

VOCABULARY, LONGEST = 31, 9
# The last window is short, and on two ranks it has a filler.
SAMPLES, BATCH, WINDOW = 31, 3, 12
RATE = 0.05


@functools.cache
def tokenizer():
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    words = ["<pad>", "<s>", "</s>", "<mask>", *(f"w{number}" for number in range(VOCABULARY - 4))]
    table = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<mask>"))
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "mask_token": "<mask>"}
    return PreTrainedTokenizerFast(tokenizer_object=table, **special)


def words(draw, length=None):
    return [draw.randrange(4, VOCABULARY) for _ in range((length or draw.randint(3, LONGEST)) - 1)] + [2]


def causal(draw):
    return {"input_ids": words(draw)}


def completion(draw):
    """Some prompts are empty, so the first label counts in some rows and not in others."""
    tokens, prompt = words(draw), draw.randrange(3)
    return {"input_ids": tokens, "labels": [-100] * prompt + tokens[prompt:]}


def masked(draw):
    tokens = words(draw)
    labels = [token if draw.random() < 0.3 else -100 for token in tokens]
    return {"input_ids": [3 if label > 0 else t for t, label in zip(tokens, labels, strict=True)], "labels": labels}


def translated(draw):
    return {"input_ids": words(draw), "labels": words(draw)}


def classified(draw):
    return {"input_ids": words(draw), "label": draw.randrange(3)}


def scored(draw):
    return {"input_ids": words(draw), "label": draw.random()}


def several_labels(draw):
    return {"input_ids": words(draw), "label": [float(draw.random() < 0.5) for _ in range(3)]}


def tagged(draw):
    tokens = words(draw)
    return {"input_ids": tokens, "labels": [draw.choice([-100, 0, 1, 2]) for _ in tokens]}


def answered(draw):
    """An answer that was cut off lies past the end. The loss depends on the padding, so there is none."""
    start = draw.randrange(LONGEST - 1) if draw.random() < 0.7 else LONGEST + 5
    return {"input_ids": words(draw, LONGEST), "start_positions": start, "end_positions": start + 1}


def chosen(draw):
    return {"input_ids": [words(draw, 5) for _ in range(3)], "label": draw.randrange(3)}


def noise(draw, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(draw.randrange(2**31)))


def pictured(draw):
    return {"pixel_values": noise(draw, 3, 16, 16), "label": draw.randrange(3)}


def padded_labels(draw):
    tokens = words(draw, draw.randint(2, 5))
    return tokens + [-100] * (5 - len(tokens))


def transcribed(draw):
    return {"input_features": noise(draw, 6, 20), "labels": padded_labels(draw)}


def spoken(draw):
    return {"input_values": noise(draw, 100), "labels": padded_labels(draw)}


def collator(sample):
    import transformers

    if sample is causal:
        return transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False)
    if sample in (completion, translated):
        return transformers.DataCollatorForSeq2Seq(tokenizer())
    if sample in (masked, tagged):
        return transformers.DataCollatorForTokenClassification(tokenizer())
    if sample in (classified, scored, several_labels):
        return transformers.DataCollatorWithPadding(tokenizer())
    return transformers.default_data_collator


@dataclass
class Architecture:
    model_class: str
    sample: Callable
    settings: dict
    # Where gradients are small, the weights must move further for fp32's rounding to stay within the bound.
    rate: float = RATE

    def build(self, **settings):
        """Without dropout, which one large batch would draw differently."""
        import transformers

        model_class = getattr(transformers, self.model_class)
        config = model_class.config_class(**self.settings | settings)
        for name, value in config.to_dict().items():
            if "drop" in name and isinstance(value, float):
                setattr(config, name, 0.0)
        torch.manual_seed(0)
        return model_class(config)

    def samples(self, count=SAMPLES):
        draw = random.Random(1)
        return [self.sample(draw) for _ in range(count)]

    def loader(self, batch_size=BATCH, count=SAMPLES):
        return DataLoader(self.samples(count), batch_size, collate_fn=collator(self.sample))


_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_BLOCKS = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
_TEXT = _TOKENS | _BLOCKS | {"initializer_range": 0.2, "max_position_embeddings": 64}
_GROUPED = _TEXT | {"num_key_value_heads": 1, "head_dim": 8}
_GPT2 = _TOKENS | {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 64, "initializer_range": 0.2}
_T5 = {"vocab_size": VOCABULARY, "d_model": 16, "d_ff": 24, "d_kv": 8, "num_layers": 2, "num_heads": 2}
_T5 |= {"decoder_start_token_id": 0}
_SIDES = {"layers": 2, "attention_heads": 2, "ffn_dim": 24}
_BART = {f"{side}_{name}": value for side in ("encoder", "decoder") for name, value in _SIDES.items()}
_BART |= _TOKENS | {"d_model": 16, "init_std": 0.2, "decoder_start_token_id": 1}
_DISTILBERT = _TOKENS | {"dim": 16, "hidden_dim": 24, "n_layers": 2, "n_heads": 2, "initializer_range": 0.2}
_CLASSES = {"num_labels": 3}
_IMAGE = _CLASSES | {"image_size": 16, "initializer_range": 0.2}
_VIT = _IMAGE | _BLOCKS | {"patch_size": 8}
_SWIN = _IMAGE | {"patch_size": 4, "embed_dim": 8, "depths": [1, 1], "num_heads": [1, 2], "window_size": 2}
_CONVNEXT = _IMAGE | {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1], "layer_scale_init_value": 0.5}
_WHISPER = _BART | {"num_mel_bins": 6, "max_source_positions": 10, "max_target_positions": 16}
_WHISPER |= {"begin_suppress_tokens": None}
_WAV2VEC2 = (
    _TOKENS | _BLOCKS | {"conv_dim": (8, 8), "conv_stride": (3, 2), "conv_kernel": (4, 3), "mask_time_prob": 0.0}
)
_WAV2VEC2 |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2, "initializer_range": 0.2}
_EXPERTS = _GROUPED | {"num_experts_per_tok": 2}

ARCHITECTURES = {
    "gpt2": Architecture("GPT2LMHeadModel", causal, _GPT2),
    "llama": Architecture("LlamaForCausalLM", completion, _GROUPED),
    "qwen3": Architecture("Qwen3ForCausalLM", causal, _GROUPED | {"tie_word_embeddings": True}),
    "gemma2": Architecture("Gemma2ForCausalLM", completion, _GROUPED),
    "gpt_neox": Architecture("GPTNeoXForCausalLM", causal, _TEXT),
    "opt": Architecture("OPTForCausalLM", causal, _TEXT | {"ffn_dim": 24, "word_embed_proj_dim": 8, "init_std": 0.2}),
    "bloom": Architecture("BloomForCausalLM", causal, _TOKENS | {"hidden_size": 16, "n_layer": 2, "n_head": 2}),
    "mamba": Architecture("MambaForCausalLM", causal, _TOKENS | {"hidden_size": 16, "num_hidden_layers": 2}),
    "mixtral": Architecture("MixtralForCausalLM", causal, _EXPERTS | {"num_local_experts": 4}),
    "qwen3_moe": Architecture("Qwen3MoeForCausalLM", causal, _EXPERTS | {"num_experts": 4, "moe_intermediate_size": 8}),
    "bert": Architecture("BertForMaskedLM", masked, _TEXT),
    "roberta": Architecture("RobertaForMaskedLM", masked, _TEXT),
    "albert": Architecture("AlbertForMaskedLM", masked, _TEXT | {"embedding_size": 8}),
    "modernbert": Architecture("ModernBertForMaskedLM", masked, _TEXT | {"cls_token_id": 1, "sep_token_id": 2}),
    "t5": Architecture("T5ForConditionalGeneration", translated, _T5),
    "mt5": Architecture("MT5ForConditionalGeneration", translated, _T5),
    "bart": Architecture("BartForConditionalGeneration", translated, _BART),
    "marian": Architecture("MarianMTModel", translated, _BART),
    "distilbert": Architecture("DistilBertForSequenceClassification", classified, _DISTILBERT | _CLASSES),
    "bart_classifier": Architecture("BartForSequenceClassification", classified, _BART | _CLASSES),
    "xlm_roberta": Architecture("XLMRobertaForSequenceClassification", scored, _TEXT | {"num_labels": 1}),
    "mpnet": Architecture("MPNetForSequenceClassification", several_labels, _TEXT | _CLASSES, rate=0.5),
    "electra": Architecture("ElectraForTokenClassification", tagged, _TEXT | _CLASSES | {"embedding_size": 8}),
    "deberta_v2": Architecture("DebertaV2ForTokenClassification", tagged, _TEXT | _CLASSES),
    "bert_answers": Architecture("BertForQuestionAnswering", answered, _TEXT),
    "roberta_choices": Architecture("RobertaForMultipleChoice", chosen, _TEXT),
    "vit": Architecture("ViTForImageClassification", pictured, _VIT),
    "swin": Architecture("SwinForImageClassification", pictured, _SWIN),
    "convnext": Architecture("ConvNextForImageClassification", pictured, _CONVNEXT),
    "dinov2": Architecture("Dinov2ForImageClassification", pictured, _VIT),
    "whisper": Architecture("WhisperForConditionalGeneration", transcribed, _WHISPER),
    "wav2vec2": Architecture("Wav2Vec2ForCTC", spoken, _WAV2VEC2 | {"ctc_loss_reduction": "mean"}),
    "hubert": Architecture("HubertForCTC", spoken, _WAV2VEC2 | {"ctc_loss_reduction": "sum"}),
}


def loss_in_float64(model, batch):
    return model(**{key: value.double() if value.is_floating_point() else value for key, value in batch.items()}).loss


def check_exact(model, samples, collate, batch_size=BATCH, rate=RATE, bound=1e-5, **options):
    """Train and evaluate without glue, and compare with plain PyTorch on one float64 batch per update."""
    reference, start = copy.deepcopy(model).double(), {n: p.detach().clone() for n, p in model.named_parameters()}
    if hasattr(reference, "set_experts_implementation"):
        reference.set_experts_implementation("eager")  # The grouped kernel has no float64.
    optimizer, expected = sgd(reference, rate), []
    for first in range(0, len(samples), WINDOW):
        optimizer.zero_grad()
        loss = loss_in_float64(reference, collate(copy.deepcopy(samples[first : first + WINDOW])))
        loss.backward()
        optimizer.step()
        expected.append(loss.item())
    with warns():
        loader = DataLoader(samples, batch_size, collate_fn=collate)
        trainer = create_supervised_trainer(model, sgd(model, rate), global_batch_size=WINDOW, **options)
        losses = record(trainer, "loss")
        trainer.run(loader)
        evaluated = create_supervised_evaluator(model, {"loss": Loss()}).run(loader).metrics["loss"]
    assert losses == pytest.approx(expected, rel=bound)
    error = update_error(start, weights_of(trainer), dict(reference.named_parameters()))
    assert error < bound, error
    assert evaluated == pytest.approx(loss_in_float64(reference.eval(), collate(samples)).item(), rel=bound)
    return trainer
