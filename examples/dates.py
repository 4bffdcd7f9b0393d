"""Fine-tune t5-small to rewrite dates, and score what it generates.

accelerate launch --config_file configs/fsdp.yaml examples/dates.py
"""

import argparse
import datetime
import random

import torch
from torch.utils.data import DataLoader
from transformers import AutoConfig, AutoModelForSeq2SeqLM, AutoTokenizer, DataCollatorForSeq2Seq

import disttrain
from disttrain.checkpoint import export_pretrained

FORMATS = ("%B %d, %Y", "%A, %d %B %Y", "%d %b %Y", "in %Y, on %B %d")


def dates(count: int) -> list[tuple[str, str]]:
    """Pairs such as ("March 05, 1998", "1998 03 05"), each of another day."""
    draw = random.Random(0)
    days = [datetime.date(1950, 1, 1) + datetime.timedelta(n) for n in draw.sample(range(25_000), count)]
    return [(day.strftime(draw.choice(FORMATS)), day.strftime("%Y %m %d")) for day in days]


def generate(model: torch.nn.Module, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    return model.generate(batch["input_ids"], attention_mask=batch["attention_mask"], max_new_tokens=12)


def main(argv: list[str] | None = None) -> float:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="google-t5/t5-small", help="a name on the Hub, or a folder")
    parser.add_argument("--samples", type=int, default=2560)
    parser.add_argument("--out", default="runs/dates")
    args = parser.parse_args(argv)

    tokenizer, pairs = AutoTokenizer.from_pretrained(args.model), dates(args.samples)
    rows, held_out = [tokenizer(text, text_target=answer) for text, answer in pairs], args.samples // 20
    collator = DataCollatorForSeq2Seq(tokenizer)

    with disttrain.empty_weights():
        model = AutoModelForSeq2SeqLM.from_config(AutoConfig.from_pretrained(args.model), dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    trainer = disttrain.create_supervised_trainer(model, optimizer, weights=args.model, global_batch_size=32, seed=0)
    trainer.run(DataLoader(rows[held_out:], 16, shuffle=True, collate_fn=collator))

    outputs = disttrain.predict(model, DataLoader(rows[:held_out], 32, collate_fn=collator), model_fn=generate)
    export_pretrained(trainer, args.out, dtype=torch.bfloat16)
    # Only rank 0 has the outputs.
    texts = [tokenizer.decode(tokens, skip_special_tokens=True) for tokens in outputs]
    right = sum(text == answer for text, (_, answer) in zip(texts, pairs, strict=False)) / held_out
    trainer.accelerator.print(f"exact matches: {right:.3f}")
    return right


if __name__ == "__main__":
    main()
