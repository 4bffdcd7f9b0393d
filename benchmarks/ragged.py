"""Ragged text, with `balanced` and without: 8 updates of 64 sequences of log-normal length, in batches of 8.

One process trains a small transformer against a hand-written loop. Two ranks fine-tune a pretrained model against
Transformers' Trainer under DDP, and with LoRA against a hand-written loop under FSDP. Every time includes creating the
trainer.
"""

import functools
import importlib
import os
import tempfile
from typing import Any

import torch
from accelerate.utils import extract_model_from_parallel
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from benchmarks.models import VOCABULARY, blocks
from benchmarks.timing import DEVICE, clock, interleave, milliseconds, print_table, ratio
from disttrain import balanced, create_accelerator, create_supervised_trainer

UPDATES, WINDOW, BATCH = 8, 64, 8
PRETRAINED = "sentence-transformers/all-MiniLM-L6-v2"
RANKS = int(os.environ.get("WORLD_SIZE", 1))
MEDIAN_LENGTH, SIGMA, LONGEST = (32, 0.8, 512) if RANKS == 1 else (16, 0.8, 256)

generator = torch.Generator().manual_seed(0)
drawn = MEDIAN_LENGTH * (SIGMA * torch.randn(UPDATES * WINDOW, generator=generator)).exp()
LENGTHS = drawn.long().clamp(4, LONGEST).tolist()
SAMPLES = [torch.randint(1, VOCABULARY, (length,), generator=generator) for length in LENGTHS]


class Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.blocks = blocks(layers=2, width=128)
        self.embed, self.head = nn.Embedding(VOCABULARY, 128), nn.Linear(128, 16)

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.embed(tokens)
        for block in self.blocks:
            hidden = block(hidden, src_key_padding_mask=tokens == 0)
        return self.head(hidden).transpose(1, 2)


def with_tags(samples: list[Tensor]) -> tuple[Tensor, Tensor]:
    tokens = pad_sequence(samples, batch_first=True)
    return tokens, (tokens % 16).masked_fill(tokens == 0, -100)


def by_hand() -> float:
    """It weights the batches by their tokens, so that its updates are ours."""
    model = Tagger().to(DEVICE)
    began, optimizer = clock(), torch.optim.AdamW(model.parameters())
    batches = iter(DataLoader(SAMPLES, BATCH, collate_fn=with_tags))
    for _ in range(UPDATES):
        window = [next(batches) for _ in range(WINDOW // BATCH)]
        targets = sum(int((y != -100).sum()) for _, y in window)
        optimizer.zero_grad()
        for x, y in window:
            (nn.functional.cross_entropy(model(x.to(DEVICE)), y.to(DEVICE), reduction="sum") / targets).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    seconds, trained["by hand"] = clock() - began, model
    return seconds


def ours(model: nn.Module, loss_fn: Any, collate: Any, settings: dict[str, Any] | None, **options: Any) -> float:
    began, loader = clock(), DataLoader(SAMPLES, BATCH, collate_fn=collate, shuffle=RANKS > 1)
    optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad], **options)
    trainer = create_supervised_trainer(model, optimizer, loss_fn, global_batch_size=WINDOW, max_grad_norm=1.0)
    trainer.run(loader if settings is None else balanced(loader, LENGTHS, **settings))
    seconds, trained["ours"] = clock() - began, model
    return seconds


def pretrained() -> nn.Module:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers.AutoModelForSequenceClassification.from_pretrained(PRETRAINED).train()


def with_classes(samples: list[Tensor]) -> dict[str, Tensor]:
    tokens = pad_sequence(samples, batch_first=True)
    return {"input_ids": tokens, "attention_mask": (tokens != 0).long(), "labels": tokens[:, 0] % 2}


def fine_tune(settings: dict[str, Any] | None) -> float:
    """With the Trainer's own optimizer settings."""
    return ours(pretrained(), None, with_classes, settings, lr=5e-5, weight_decay=0.0, fused=True)


def fine_tune_briefly() -> None:
    model = pretrained()
    create_supervised_trainer(model, torch.optim.AdamW(model.parameters())).run([with_classes(SAMPLES[:2])] * RANKS)
    # Accelerate imports DeepSpeed, if it is there, when the Trainer first unwraps a model.
    extract_model_from_parallel(model)


def with_their_trainer(**settings: Any) -> float:
    import transformers

    model, began = pretrained(), clock()
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder, num_train_epochs=1, gradient_accumulation_steps=WINDOW // BATCH // RANKS, save_strategy="no",
            report_to=[], disable_tqdm=True, use_cpu=DEVICE.type == "cpu", **settings,
        )  # fmt: skip
        transformers.Trainer(
            model, arguments, train_dataset=[{"input_ids": tokens} for tokens in SAMPLES],
            data_collator=lambda rows: with_classes([row["input_ids"] for row in rows]),
        ).train()  # fmt: skip
    return clock() - began


def with_lora() -> nn.Module:
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    return get_peft_model(pretrained(), LoraConfig(target_modules=["query", "value"], task_type="SEQ_CLS"))


def lora_by_hand() -> float:
    model, steps = with_lora(), WINDOW // BATCH // RANKS
    began, accelerator = clock(), create_accelerator(gradient_accumulation_steps=steps)
    loader = DataLoader(SAMPLES, BATCH, collate_fn=with_classes, shuffle=True)
    optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad])
    # Accelerate would shard the word embeddings twice, since they lie in a module that is a unit already.
    model.get_input_embeddings = lambda: None
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch).loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    return clock() - began


trained: dict[str, nn.Module] = {}
OURS = {"disttrain": None, "disttrain, `balanced`": {}}
if RANKS == 1:
    contenders = {"Hand-written loop": by_hand}
    for name, settings in OURS.items():
        contenders[name] = lambda settings=settings: ours(Tagger(), nn.CrossEntropyLoss(), with_tags, settings)
elif create_accelerator().distributed_type == "FSDP":
    contenders = {"disttrain, `balanced`": lambda: ours(with_lora(), None, with_classes, {})}
    contenders = {"Hand-written loop, LoRA": lora_by_hand} | contenders
    fine_tune_briefly()
else:
    contenders = {"Transformers' Trainer": with_their_trainer}
    contenders["Trainer, by length"] = lambda: with_their_trainer(train_sampling_strategy="group_by_length")
    contenders |= {name: functools.partial(fine_tune, found) for name, found in OURS.items() if found is not None}
    # A round takes minutes on a CPU, so only the imports are warmed up.
    importlib.import_module("transformers.trainer")
    fine_tune_briefly()
seconds = interleave(contenders, rounds=7) if RANKS == 1 else interleave(contenders, rounds=2, warms_up=False)
peer = next(iter(seconds.values()))
rows = [(name, milliseconds(values), ratio(peer, values)) for name, values in seconds.items()]
print_table(f"Ragged text on {RANKS} ranks", ("Trainer", "ms in all", "Times as fast"), rows)
if RANKS == 1:
    logits = [model(with_tags(SAMPLES[:BATCH])[0].to(DEVICE)) for model in trained.values()]
    print(f"\nThe two trained models' outputs differ by {(logits[0] - logits[1]).norm() / logits[0].norm():.0e}.")
