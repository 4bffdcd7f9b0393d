"""Fine-tune a BERT-family classifier: which package of Python's standard library is a docstring from?

accelerate launch --config_file configs/fsdp.yaml examples/classify.py
"""

import argparse
import ast
import random
import sysconfig
from pathlib import Path

import torch
from torch.utils.data import DataLoader
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer, DataCollatorWithPadding

import disttrain
from disttrain.handlers import Validation
from disttrain.metrics import Accuracy

PACKAGES = ("asyncio", "email", "logging", "unittest")


def docstrings() -> list[tuple[str, int]]:
    """Each different docstring of a function or class, with the number of its package, shuffled."""
    found = {}
    for label, package in enumerate(PACKAGES):
        for file in sorted((Path(sysconfig.get_path("stdlib")) / package).glob("*.py")):
            for node in ast.walk(ast.parse(file.read_bytes())):
                if isinstance(node, (ast.FunctionDef, ast.ClassDef)) and (text := ast.get_docstring(node)):
                    found[text] = label
    return random.Random(0).sample(list(found.items()), len(found))


def main(argv: list[str] | None = None) -> float:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilbert-base-uncased", help="a name on the Hub, or a folder")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--samples", type=int, help="default: all")
    args = parser.parse_args(argv)

    tokenizer, samples = AutoTokenizer.from_pretrained(args.model), docstrings()[: args.samples]
    rows = [{**tokenizer(text, truncation=True, max_length=32), "labels": label} for text, label in samples]
    collator, held_out = DataCollatorWithPadding(tokenizer), len(rows) // 5

    config = AutoConfig.from_pretrained(args.model, num_labels=len(PACKAGES))
    with disttrain.empty_weights():
        model = AutoModelForSequenceClassification.from_config(config, dtype=torch.float32)
    # The file has no classifier, so that is initialised from the seed.
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    trainer = disttrain.create_supervised_trainer(model, optimizer, weights=args.model, global_batch_size=32, seed=0)
    validation = Validation(DataLoader(rows[:held_out], 32, collate_fn=collator), {"accuracy": Accuracy()})
    validation.attach(trainer)
    trainer.run(DataLoader(rows[held_out:], 16, shuffle=True, collate_fn=collator), max_epochs=args.epochs)
    return validation.metrics["loss"]


if __name__ == "__main__":
    main()
