"""Chat tuning of SmolLM2-135M-Instruct with LoRA, beside Transformers' Trainer, on the same updates.

The lengths are log-normal as in ragged.py, and the last third of each sample has labels. Each time includes creating
the trainer.
"""

import importlib
import os
import resource
import tempfile
from typing import Any

import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch.nn.utils import parameters_to_vector
from torch.utils.data import DataLoader

import disttrain
from benchmarks.timing import DEVICE, clock, interleave, milliseconds, print_table, ratio

NAME, UPDATES, WINDOW, BATCH, RATE = "HuggingFaceTB/SmolLM2-135M-Instruct", 4, 64, 8, 5e-5
generator = torch.Generator().manual_seed(0)
LENGTHS = (16 * (0.8 * torch.randn(UPDATES * WINDOW, generator=generator)).exp()).long().clamp(4, 256).tolist()
TOKENS = [torch.randint(3, 49_000, (length,), generator=generator).tolist() for length in LENGTHS]
ROWS = [{"input_ids": ids, "labels": [-100] * (2 * len(ids) // 3) + ids[2 * len(ids) // 3 :]} for ids in TOKENS]
collator = transformers.DataCollatorForSeq2Seq(transformers.AutoTokenizer.from_pretrained(NAME))
# By trainer, the process's peak memory after its first run, and how far it has moved the adapters.
peaks: dict[str, float] = {}
moves: dict[str, torch.Tensor] = {}


def ours(model: Any) -> None:
    optimizer = torch.optim.AdamW(trainable(model), RATE, weight_decay=0, fused=True)
    trainer = disttrain.create_supervised_trainer(
        disttrain.chunked_loss(model),
        optimizer,
        global_batch_size=WINDOW,
        max_grad_norm=1.0,
        lr_scheduler=lambda optimizer, total: transformers.get_scheduler("linear", optimizer, 0, total),
    )
    trainer.run(disttrain.balanced(DataLoader(ROWS, BATCH, collate_fn=collator), LENGTHS))


def theirs(model: Any) -> None:
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            num_train_epochs=1,
            gradient_accumulation_steps=WINDOW // BATCH // int(os.environ["WORLD_SIZE"]),
            train_sampling_strategy="sequential",
            save_strategy="no",
            disable_tqdm=True,
            use_cpu=DEVICE.type == "cpu",
        )
        transformers.Trainer(model, arguments, collator, ROWS).train()


def trainable(model: Any) -> list[torch.nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def seconds_of(train: Any) -> float:
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    torch.manual_seed(0)
    model = get_peft_model(model, LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"))
    start, began = parameters_to_vector(trainable(model)).detach(), clock()
    train(model)
    seconds = clock() - began
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    peaks.setdefault(train.__name__, torch.cuda.max_memory_allocated() if DEVICE.type == "cuda" else host)
    moves[train.__name__] = parameters_to_vector(trainable(model)).detach().cpu() - start
    return seconds


disttrain.create_accelerator()
importlib.import_module("transformers.trainer")
transformers.logging.disable_progress_bar()
# Ours goes first, since a process's peak never falls.
contenders = {"disttrain": lambda: seconds_of(ours), "Transformers' Trainer": lambda: seconds_of(theirs)}
seconds = interleave(contenders, rounds=2, warms_up=False)
peer = seconds["Transformers' Trainer"]
rows = [
    (name, milliseconds(values), ratio(peer, values), f"{peak / 2**30:.2f}")
    for (name, values), peak in zip(seconds.items(), peaks.values(), strict=True)
]
print_table("Chat tuning", ("Trainer", "ms in all", "Times as fast", "Rank 0's peak, GiB"), rows)
print(f"\nThe two updates differ by {(moves['ours'] - moves['theirs']).norm() / moves['theirs'].norm():.0e}.")
