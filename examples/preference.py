"""Preference tuning of distilgpt2: DPO per pair, plus the likelihood of the preferred text per token.

accelerate launch --config_file configs/fsdp.yaml examples/preference.py

The preferred texts are sentences of Python's language reference. In each rejected one, two words have changed places.
"""

import argparse
import random
import re
from pydoc_data.topics import topics

import torch
from torch.nn.functional import cross_entropy, logsigmoid
from torch.utils.data import DataLoader
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import disttrain
from disttrain.metrics import Loss

BETA = 0.5


def pairs(count: int) -> list[tuple[str, str]]:
    text = " ".join(" ".join(topics.values()).split())
    sentences = list(dict.fromkeys(re.findall(r"(?<=\. )[A-Z][a-z]*(?: [a-z]+,?){6,22}\.", text)))
    generator, found = random.Random(0), []
    for sentence in generator.sample(sentences, min(count, len(sentences))):
        words = sentence.split()
        first, second = generator.sample(range(1, len(words) - 1), 2)
        words[first], words[second] = words[second], words[first]
        found.append((sentence, " ".join(words)))
    return found


def empty_model(name: str) -> torch.nn.Module:
    # Dropout would make the policy differ from its reference before any training.
    config = AutoConfig.from_pretrained(name, use_cache=False, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
    with disttrain.empty_weights():
        return AutoModelForCausalLM.from_config(config, dtype=torch.float32)


def log_likelihoods(model: torch.nn.Module, tokens: torch.Tensor) -> torch.Tensor:
    """Of each token after the first. `tokens` is (pairs, 2, length), padded on the right."""
    logits = model(tokens.flatten(0, 1)).logits[:, :-1]
    return -cross_entropy(logits.flatten(0, 1), tokens[..., 1:].flatten(), reduction="none").view(len(tokens), 2, -1)


def two_terms(outputs: tuple[torch.Tensor, torch.Tensor], mask: torch.Tensor) -> dict[str, torch.Tensor]:
    policy, reference = outputs
    gains = ((policy - reference) * mask).sum(2)
    return {"nll": -policy[:, 0][mask[:, 0]].mean(), "dpo": -logsigmoid(BETA * (gains[:, 0] - gains[:, 1])).mean()}


def two_counts(mask: torch.Tensor) -> dict[str, torch.Tensor | int]:
    return {"nll": mask[:, 0].sum(), "dpo": len(mask)}


def main(argv: list[str] | None = None) -> tuple[dict[str, float], dict[str, float]]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2 on the Hub, or its folder")
    parser.add_argument("--pairs", type=int, default=240)
    args = parser.parse_args(argv)

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokenizer.pad_token = tokenizer.eos_token

    def collate(batch: list[tuple[str, str]]) -> tuple[torch.Tensor, torch.Tensor]:
        encoded = tokenizer([text for pair in batch for text in pair], padding=True, return_tensors="pt")
        tokens, mask = (encoded[key].view(len(batch), 2, -1) for key in ("input_ids", "attention_mask"))
        return tokens, mask[..., 1:].bool()

    data = pairs(args.pairs)
    held_out = DataLoader(data[: len(data) // 5], 4, collate_fn=collate)
    training = DataLoader(data[len(data) // 5 :], 4, shuffle=True, collate_fn=collate)

    reference = disttrain.frozen(empty_model(args.model), weights=args.model)
    policy = empty_model(args.model)

    def both(model: torch.nn.Module, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return log_likelihoods(model, tokens), log_likelihoods(reference, tokens)

    optimizer = torch.optim.AdamW(policy.parameters(), lr=3e-5)
    trainer = disttrain.create_supervised_trainer(
        policy,
        optimizer,
        two_terms,
        count_fn=two_counts,
        model_fn=both,
        weights=args.model,
        global_batch_size=16,
        seed=0,
    )
    metrics = {"loss": Loss(two_terms, count_fn=two_counts)}
    evaluator = disttrain.create_supervised_evaluator(policy, metrics, model_fn=both)
    before = evaluator.run(held_out).metrics
    trainer.run(training)
    after = evaluator.run(held_out).metrics
    for term in ("nll", "dpo"):
        key = f"loss/{term}"
        trainer.accelerator.print(f"held-out {term}: {before[key]:.3f} before, {after[key]:.3f} after")
    return before, after


if __name__ == "__main__":
    main()
