"""Distil GPT-2 into distilgpt2, on the text of Python's language reference.

accelerate launch --config_file configs/fsdp.yaml examples/distil.py
"""

import argparse
from pydoc_data.topics import topics

import torch
from torch.utils.data import DataLoader
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import disttrain
from disttrain.metrics import Loss


def empty_model(name: str) -> torch.nn.Module:
    with disttrain.empty_weights():
        return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name, use_cache=False), dtype=torch.float32)


def divergence(logits: tuple[torch.Tensor, torch.Tensor], _: torch.Tensor) -> torch.Tensor:
    """From the teacher's distribution to the student's, as a mean over the tokens."""
    student, teacher = (part.flatten(0, 1).log_softmax(-1) for part in logits)
    return torch.nn.functional.kl_div(student, teacher, reduction="batchmean", log_target=True)


def main(argv: list[str] | None = None) -> tuple[float, float]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--teacher", default="openai-community/gpt2", help="a name on the Hub, or a folder")
    parser.add_argument("--student", default="distilbert/distilgpt2", help="one with the same vocabulary")
    parser.add_argument("--samples", type=int, default=360, help="of 32 tokens each")
    args = parser.parse_args(argv)

    text = " ".join(" ".join(topics.values()).split())
    tokens = AutoTokenizer.from_pretrained(args.teacher).encode(text, verbose=False)
    rows = [(row, row) for row in torch.tensor(tokens[: args.samples * 32]).view(-1, 32)]
    held_out = DataLoader(rows[::9], 4)

    teacher = disttrain.frozen(empty_model(args.teacher), weights=args.teacher)
    student = empty_model(args.student)

    def both(model: torch.nn.Module, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return model(x).logits, teacher(x).logits

    optimizer = torch.optim.AdamW(student.parameters(), lr=5e-5)
    trainer = disttrain.create_supervised_trainer(
        student, optimizer, divergence, model_fn=both, weights=args.student, global_batch_size=16, seed=0
    )
    evaluator = disttrain.create_supervised_evaluator(student, {"divergence": Loss(divergence)}, model_fn=both)
    before = evaluator.run(held_out).metrics["divergence"]
    trainer.run(DataLoader([row for number, row in enumerate(rows) if number % 9], 4, shuffle=True))
    after = evaluator.run(held_out).metrics["divergence"]
    trainer.accelerator.print(f"divergence per held-out token: {before:.3f} before, {after:.3f} after")
    return before, after


if __name__ == "__main__":
    main()
