"""Fine-tune a Hugging Face language model on the lines of a text file. Run it again to resume.

accelerate launch --config_file configs/fsdp.yaml examples/causal_lm.py --text book.txt [--lora 8]
"""

import argparse
import math
import unicodedata
from pathlib import Path

import torch
from torch.utils.data import DataLoader
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    get_linear_schedule_with_warmup,
)

from disttrain import Events, create_supervised_trainer, empty_weights
from disttrain.checkpoint import export_pretrained
from disttrain.handlers import Checkpoint, ProgressBar, TensorboardLogger, Validation


def read_lines(path: Path) -> list[str]:
    """The lines of a UTF-8 file that are not blank."""
    try:
        text = path.read_text(encoding="utf-8")
    except OSError as error:
        raise SystemExit(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise SystemExit(f"Line {line} of {path} is not UTF-8 ({error.reason}). Save the file as UTF-8.") from None
    if "\0" in text:
        raise SystemExit(f"{path} holds null bytes, so it is not plain text. Save it as UTF-8.")
    # Text that looks alike should give the same tokens. Joined files have byte order marks in the middle too.
    text = unicodedata.normalize("NFC", text.replace("\ufeff", "").replace("\xa0", " "))
    return [line.strip() for line in text.splitlines() if line.strip()]


def tokenize(lines: list[str], tokenizer, max_length: int) -> list[dict[str, list[int]]]:
    """A long line becomes several sequences. They overlap by one token, so that each token is a target once."""
    rows = [[*tokenizer.encode(line, verbose=False), tokenizer.eos_token_id] for line in lines]
    pieces = [row[i : i + max_length] for row in rows for i in range(0, len(row) - 1, max_length - 1)]
    return [{"input_ids": piece, "labels": piece} for piece in pieces]


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, required=True, help="one sample per line; every tenth is held out")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hub, or a folder")
    parser.add_argument("--out", type=Path, default=Path("runs/causal_lm"))
    parser.add_argument("--lora", type=int, metavar="RANK", help="train only low-rank adapters")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--lr", type=float, help="default: 5e-5, or 1e-3 with --lora")
    parser.add_argument("--max-grad-norm", type=float, default=30.0, help="above the usual norm, to cut only spikes")
    parser.add_argument("--max-length", type=int, default=128)
    parser.add_argument("--batch-size", type=int, default=4, help="per rank and forward pass")
    parser.add_argument("--global-batch-size", type=int, default=16)
    parser.add_argument("--save-every", type=int, default=200, metavar="UPDATES")
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> float:
    args = parse(argv)
    lines = read_lines(args.text.expanduser())
    if len(lines) < 2:
        raise SystemExit(f"{args.text} needs at least two lines of text: one to train on, and one to hold out.")
    config = AutoConfig.from_pretrained(args.model)
    if not 2 <= args.max_length <= (longest := getattr(config, "max_position_embeddings", math.inf)):
        raise SystemExit(f"{args.model} takes a --max-length from 2 to {longest}.")
    tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    # This collator pads the labels with -100. The one for language models would also hide each line's end.
    collator = DataCollatorForSeq2Seq(tokenizer)
    train_set = tokenize([line for i, line in enumerate(lines) if i % 10], tokenizer, args.max_length)
    train_loader = DataLoader(train_set, args.batch_size, shuffle=True, collate_fn=collator)
    validation_set = tokenize(lines[::10], tokenizer, args.max_length)
    validation_loader = DataLoader(validation_set, args.batch_size, collate_fn=collator)

    with empty_weights():
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        if args.lora:
            from peft import LoraConfig, get_peft_model

            model = get_peft_model(model, LoraConfig(r=args.lora, target_modules="all-linear", task_type="CAUSAL_LM"))
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    trainer = create_supervised_trainer(
        model,
        torch.optim.AdamW(trainable, lr=args.lr or (1e-3 if args.lora else 5e-5)),
        weights=args.model,
        seed=0,
        global_batch_size=args.global_batch_size,
        max_grad_norm=args.max_grad_norm,
        lr_scheduler=lambda optimizer, total: get_linear_schedule_with_warmup(optimizer, total // 10, total),
    )
    ProgressBar().attach(trainer)
    saves = Events.ITERATION_COMPLETED(every=args.save_every) | Events.COMPLETED
    Checkpoint(args.out / "checkpoints", only_trainable=bool(args.lora)).attach(trainer, saves)
    with TensorboardLogger(args.out) as logger:
        logger.watch(trainer)
        validation = Validation(validation_loader, logger=logger).attach(trainer)
        trainer.run(train_loader, max_epochs=args.epochs)

    export_pretrained(trainer, logger.log_dir / "model")
    if trainer.accelerator.is_main_process:
        tokenizer.save_pretrained(logger.log_dir / "model")
    perplexity = math.exp(validation.metrics["loss"])
    trainer.accelerator.print(f"held-out perplexity: {perplexity:.2f}")
    return perplexity


if __name__ == "__main__":
    main()
